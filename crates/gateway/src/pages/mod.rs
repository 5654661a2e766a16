//! The dashboard's routes. A page shows only what the caller could read through the API, and an
//! action calls the API's handler.

mod actions;
mod cache;
mod jobs;
pub mod login;
mod page_data;
mod sso;
mod views;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{get, post};
use berth_dashboard::{Page, forms};
pub use page_data::Dashboard;

use self::login::PageRequest;
use crate::Gateway;
use crate::error::ApiError;

/// Enough for a pasted manifest, as a form encodes it.
const FORM_BYTES_MAX: usize = 2 << 20;
/// Sent by a page that refreshes itself.
const LIVE_HEADER: &str = "berth-live";
const HEADERS: [(&str, &str); 4] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
];

pub fn router(gateway: &Arc<Gateway>) -> Router<Arc<Gateway>> {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, kind)], text))
    };
    Router::new()
        .route("/", get(views::overview))
        .route("/nodes", get(views::map))
        .route("/nodes/{name}", get(views::node))
        .route("/nodes/{name}/cards/{id}", get(views::card))
        .route("/nodes/{name}/{action}", get(actions::confirm_drain).post(actions::maintain))
        .route("/queues", get(views::queues))
        .route("/queues/{name}", get(views::queues))
        .route("/queues/{name}/{action}", post(actions::set_queue_mode))
        .route("/reservations", get(views::reservations))
        .route("/usage.csv", get(views::usage))
        .route("/jobs", get(jobs::list))
        .route("/jobs/{namespace}/{name}", get(jobs::report))
        .route("/pods", get(views::pods))
        .route("/pods/{namespace}/{name}", get(views::pod))
        .route(
            "/pods/{namespace}/{name}/delete",
            get(actions::confirm_delete).post(actions::delete),
        )
        .route("/submit", get(actions::editor).post(actions::submit))
        .route("/login", get(login::by_link).post(login::by_token))
        .route("/login/sso", get(sso::begin_in_browser))
        .route(sso::CALLBACK_PATH, get(sso::finish_in_browser))
        .route("/logout", post(login::log_out))
        .route("/assets/style.css", asset("text/css; charset=utf-8", berth_dashboard::STYLE))
        .route("/assets/live.js", asset("text/javascript; charset=utf-8", berth_dashboard::SCRIPT))
        .route("/assets/icon.svg", asset("image/svg+xml", berth_dashboard::ICON))
        .route_layer(DefaultBodyLimit::max(FORM_BYTES_MAX))
        .route_layer(middleware::from_fn_with_state(gateway.clone(), guard))
}

/// Adds the security headers. Once refreshes have used up their budget they get "nothing new", so
/// that no number of open pages slows placement.
async fn guard(gateway: crate::GatewayState, request: Request, next: Next) -> Response {
    let is_live = request.headers().contains_key(LIVE_HEADER);
    let budget = &gateway.dashboard.refresh_budget;
    let mut response = if request.uri().to_string().contains("%00") {
        ErrorPage(ApiError::bad_request("a name cannot hold a NUL character")).into_response()
    } else if !is_live {
        next.run(request).await
    } else if let Some(_permit) = budget.try_spend() {
        next.run(request).await
    } else {
        StatusCode::NO_CONTENT.into_response()
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// An error, as a page.
pub struct ErrorPage(ApiError);

impl<E: Into<ApiError>> From<E> for ErrorPage {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for ErrorPage {
    fn into_response(self) -> Response {
        let ApiError { status, problem } = self.0;
        (
            status,
            Html(
                forms::problem(status.canonical_reason().unwrap_or("Error"), &problem.message)
                    .render(None),
            ),
        )
            .into_response()
    }
}

type PageResult = Result<Html<String>, ErrorPage>;

impl PageRequest {
    fn show(&self, page: Page) -> PageResult {
        Ok(Html(page.render(Some(&self.viewer))))
    }
}
