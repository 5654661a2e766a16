//! The admission webhook's server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use base64::Engine;
use berth_ledger::Ledger;
use berth_manifest::text;
use berth_model::error::FieldError;
use berth_model::rule::Rule;
use berth_model::{HashMap, limits};
use berth_rules::RuleSet;
use berth_runtime::{Shutdown, tls};
use berth_settings::{Identity, PodRouting, WebhookSettings};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;
use tokio::time::timeout;

use crate::admission::{Mutation, admit, revert_card_changes};

/// Well within the API server's timeout for a webhook.
const RULES_READ_TIMEOUT: Duration = Duration::from_secs(2);

struct Webhook {
    ledger: Ledger,
    pod_routing: PodRouting,
    /// The rules that were last read, by namespace. Cluster rules are under "".
    last_rules: Mutex<HashMap<String, Vec<Rule>>>,
}

impl Webhook {
    /// Falls back to the rules that were last read while Postgres is down, since a pod must still
    /// be routed.
    async fn rules(&self, namespace: &str) -> RuleSet {
        let read = timeout(RULES_READ_TIMEOUT, self.ledger.rules(Some(&[namespace]), None)).await;
        let mut last_rules = self.last_rules.lock();
        if let Ok(Ok(rules)) = read {
            last_rules.remove("");
            last_rules.remove(namespace);
            for rule in rules {
                last_rules
                    .entry(rule.namespace.clone().unwrap_or_default())
                    .or_default()
                    .push(rule);
            }
        } else {
            tracing::warn!("the rules cannot be read, so a pod gets those that were last known");
        }
        let known = ["", namespace].into_iter().filter_map(|scope| last_rules.get(scope));
        RuleSet::new(known.flatten().cloned())
    }

    /// `None` for a request that Berth does not mutate.
    async fn admit(&self, request: &Value) -> Option<Result<Mutation, FieldError>> {
        let pod = &request["object"];
        if request["kind"]["kind"] != "Pod" || !request["subResource"].is_null() {
            return None;
        }
        if !(pod["spec"].is_object() && pod["metadata"].is_object()) {
            return Some(Err(FieldError::new(
                "request.object",
                "must be a Pod, with metadata and a spec",
            )));
        }
        let namespace = text(&request["namespace"]);
        match text(&request["operation"]) {
            "CREATE" => {
                Some(admit(pod, namespace, &self.rules(namespace).await, &self.pod_routing))
            }
            "UPDATE" => Some(Ok(revert_card_changes(pod, &request["oldObject"]))),
            _ => None,
        }
    }
}

/// Binds the listener before returning. The returned future serves requests.
pub async fn listen(
    WebhookSettings { listen: address, cert_dir }: &WebhookSettings,
    ledger: Ledger,
    pod_routing: PodRouting,
    shutdown: Shutdown,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let state = Arc::new(Webhook { ledger, pod_routing, last_rules: Mutex::default() });
    state.rules("").await;
    let files = Identity { certificate: cert_dir.join("tls.crt"), key: cert_dir.join("tls.key") };
    let acceptor = TlsAcceptor::from(tls::server(files).context("webhook_cert_dir")?);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("webhook_listen: listening on {address}"))?;
    tracing::info!("the admission webhook is at https://{}/mutate", listener.local_addr()?);
    let listener = TlsListener::new(acceptor, listener)
        .tap_io(|stream| drop(stream.get_ref().0.set_nodelay(true)));
    let pod_routing =
        Router::new().route("/mutate", post(review)).route("/healthz", get(async || "ok\n"));
    let pod_routing =
        pod_routing.layer(DefaultBodyLimit::max(2 * limits::OBJECT_BYTES)).with_state(state);
    Ok(async move {
        if let Err(error) = axum::serve(listener, pod_routing)
            .with_graceful_shutdown(shutdown.cancelled_owned())
            .await
        {
            tracing::error!("serving the webhook: {error}");
        }
    })
}

async fn review(
    State(webhook): State<Arc<Webhook>>,
    Json(review): Json<Value>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let request = &review["request"];
    if !request["uid"].is_string() {
        return Err((
            StatusCode::BAD_REQUEST,
            "request.uid: is required; send an AdmissionReview".into(),
        ));
    }
    let mut response = json!({"uid": request["uid"], "allowed": true});
    if let Some(mutation) = webhook.admit(request).await {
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
    Ok(Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    ))
}
