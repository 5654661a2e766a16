//! The admission webhook's server.

use std::sync::{Arc, LazyLock};

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use base64::Engine;
use berth_kube::ROUTED_PATH;
use berth_model::limits;
use berth_runtime::metrics::{Labelled, register};
use berth_runtime::{Shutdown, tls};
use berth_settings::{Identity, WebhookSettings};
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value, json};
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;

use crate::review::Reviewer;

static REVIEWS: LazyLock<Labelled<1, Counter>> = LazyLock::new(|| {
    register(
        "webhook_reviews",
        "Objects that the admission webhook has answered for, by result",
        Labelled::default(),
    )
});

/// Binds the listener before returning. The returned future serves requests.
pub async fn listen(
    WebhookSettings { listen: address, cert_dir }: &WebhookSettings,
    reviewer: Reviewer,
    shutdown: Shutdown,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let files = Identity { certificate: cert_dir.join("tls.crt"), key: cert_dir.join("tls.key") };
    let acceptor = TlsAcceptor::from(tls::server(files).context("webhook_cert_dir")?);
    let listener = berth_runtime::network::listen(*address)
        .await
        .with_context(|| format!("webhook_listen: listening on {address}"))?;
    tracing::info!("the admission webhook is at https://{}/mutate", listener.local_addr()?);
    let listener = TlsListener::new(acceptor, listener)
        .tap_io(|stream| drop(stream.get_ref().0.set_nodelay(true)));
    let router = Router::new()
        .route("/mutate", post(|reviewer, body| review(reviewer, body, false)))
        .route(
            &format!("/mutate{ROUTED_PATH}"),
            post(|reviewer, body| review(reviewer, body, true)),
        )
        .route("/healthz", get(async || "ok\n"))
        .layer(DefaultBodyLimit::max(2 * limits::OBJECT_BYTES))
        .with_state(Arc::new(reviewer));
    Ok(async move {
        if let Err(error) =
            axum::serve(listener, router).with_graceful_shutdown(shutdown.cancelled_owned()).await
        {
            tracing::error!("serving the webhook: {error}");
        }
    })
}

async fn review(
    State(reviewer): State<Arc<Reviewer>>,
    Json(review): Json<Value>,
    is_labelled: bool,
) -> Result<Json<Value>, (StatusCode, String)> {
    let request = &review["request"];
    if !request["uid"].is_string() {
        return Err((
            StatusCode::BAD_REQUEST,
            "request.uid: is required; send an AdmissionReview".into(),
        ));
    }
    let mut response = json!({"uid": request["uid"], "allowed": true});
    if let Some(mutation) = reviewer.review(request, is_labelled).await {
        match mutation {
            Ok(mutation) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    base64::prelude::BASE64_STANDARD.encode(mutation.patch.to_string()).into();
                response["warnings"] = mutation.warnings.into();
            }
            Err(error) => {
                response["allowed"] = false.into();
                response["status"] = json!({"code": 422, "message": error.to_string()});
            }
        }
    }
    let result = if response["allowed"] == true { "allowed" } else { "refused" };
    REVIEWS.get_or_create(&[("result", result.to_owned())]).inc();
    Ok(Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    ))
}
