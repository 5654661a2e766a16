//! The admission webhook's server.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Context;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use base64::Engine;
use berth_ledger::Ledger;
use berth_model::limits;
use berth_rules::RuleSet;
use berth_runtime::settings::{Identity, Routes};
use berth_runtime::{Shutdown, describe, tls};
use serde_json::{Value, json};
use tls_listener::TlsListener;
use tls_listener::rustls::TlsAcceptor;

use crate::admission::admit;

/// It listens when this returns, and serves while the future runs.
pub async fn listen(
    (address, folder): &(SocketAddr, PathBuf),
    state: (Ledger, Routes),
    shutdown: Shutdown,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let files = Identity { certificate: folder.join("tls.crt"), key: folder.join("tls.key") };
    let acceptor = TlsAcceptor::from(tls::server(files).context("webhook_cert_dir")?);
    let listener = tokio::net::TcpListener::bind(address)
        .await
        .with_context(|| format!("webhook_listen: listening on {address}"))?;
    tracing::info!("the admission webhook is at https://{}/mutate", listener.local_addr()?);
    let listener = TlsListener::new(acceptor, listener)
        .tap_io(|stream| drop(stream.get_ref().0.set_nodelay(true)));
    let routes =
        Router::new().route("/mutate", post(review)).route("/healthz", get(async || "ok\n"));
    let routes = routes.layer(DefaultBodyLimit::max(2 * limits::OBJECT_BYTES)).with_state(state);
    Ok(async move {
        if let Err(error) =
            axum::serve(listener, routes).with_graceful_shutdown(shutdown.cancelled_owned()).await
        {
            tracing::error!("serving the webhook: {error}");
        }
    })
}

async fn review(
    State((ledger, routes)): State<(Ledger, Routes)>,
    Json(review): Json<Value>,
) -> Result<Json<Value>, (StatusCode, String)> {
    let (request, pod) = (&review["request"], &review["request"]["object"]);
    if !request["uid"].is_string() {
        return Err((
            StatusCode::BAD_REQUEST,
            "request.uid: is required; send an AdmissionReview".into(),
        ));
    }
    let mut response = json!({"uid": request["uid"], "allowed": true});
    if request["kind"]["kind"] == "Pod"
        && request["operation"] == "CREATE"
        && request["subResource"].is_null()
    {
        let rules = ledger
            .rules(Some(&[berth_manifest::text(&request["namespace"])]), None)
            .await
            .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, describe(&error)))?;
        let admitted = match pod["spec"].is_object() && pod["metadata"].is_object() {
            true => admit(
                pod,
                berth_manifest::text(&request["namespace"]),
                &RuleSet::new(rules),
                &routes,
            ),
            false => Err(berth_model::Fault::new(
                "request.object",
                "must be a Pod, with metadata and a spec",
            )),
        };
        match admitted {
            Ok(admitted) => {
                response["patchType"] = "JSONPatch".into();
                response["patch"] =
                    base64::prelude::BASE64_STANDARD.encode(admitted.patch.to_string()).into();
                response["warnings"] = admitted.warnings.into();
            }
            Err(fault) => {
                (response["allowed"], response["status"]) =
                    (false.into(), json!({"code": 422, "message": fault.to_string()}))
            }
        }
    }
    Ok(Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    ))
}
