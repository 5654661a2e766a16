//! Times every request, and starts or continues a trace for each write.

use std::sync::LazyLock;
use std::time::Instant;

use axum::extract::{MatchedPath, Request};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::Response;
use berth_runtime::metrics::{self, Labelled};
use berth_runtime::trace::{self, Span, SpanKind};
use prometheus_client::metrics::histogram::Histogram;

static REQUESTS: LazyLock<Labelled<3, Histogram>> = LazyLock::new(|| {
    let family = Labelled::new_with_constructor(metrics::latency);
    metrics::register("http_request_seconds", "Time until the gateway begins its answer", family)
});

pub async fn observe(request: Request, next: Next) -> Response {
    // No text that a caller chooses may become a metric's label or a span's name.
    let route =
        request.extensions().get::<MatchedPath>().map_or("other", MatchedPath::as_str).to_owned();
    let is_write = [Method::POST, Method::DELETE].contains(request.method());
    let method = if is_write || request.method() == Method::GET {
        request.method().to_string()
    } else {
        "other".to_owned()
    };
    let parent = request.headers().get(trace::HEADER).and_then(|value| value.to_str().ok());
    let span =
        if parent.is_some() || (is_write && !route.starts_with(crate::rate_limits::AGENT_ROUTES)) {
            Span::from_traceparent(parent.unwrap_or_default())
                .child(format!("{method} {route}"), SpanKind::Server)
        } else {
            Span::default()
        };

    let started = Instant::now();
    let response = span.instrument(next.run(request)).await;
    let status = response.status().as_u16();
    span.set("http.request.method", method.clone()).set("http.route", route.clone());
    span.set("http.response.status_code", i64::from(status));
    let labels = [("method", method), ("route", route), ("status", status.to_string())];
    REQUESTS.get_or_create(&labels).observe(started.elapsed().as_secs_f64());
    response
}
