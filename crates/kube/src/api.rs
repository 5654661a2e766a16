//! Calls to one API server.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde::Serialize;
use serde_json::Value;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status. 0 means no response, and then the call may have worked.
    pub code: u16,
    pub message: String,
}

impl ApiError {
    /// Whether the failure is an outage or throttling, and not a rejection of the call.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, 0 | 401 | 502..=504)
            || (self.code == 429 && !self.message.contains("disruption budget"))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self { code: status.code, message: berth_model::text::sanitize(&status.message) }
            }
            other => Self { code: 0, message: berth_runtime::describe(&other) },
        }
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    method: Method,
    pub path: String,
    content_type: &'static str,
    body: Vec<u8>,
}

impl Call {
    pub fn get(path: String) -> Self {
        Self { method: Method::GET, path, content_type: "application/json", body: Vec::new() }
    }

    pub fn create(path: String, object: impl Serialize) -> Self {
        Self { method: Method::POST, body: encode(object), ..Self::get(path) }
    }

    pub fn delete(path: String, options: impl Serialize) -> Self {
        Self { method: Method::DELETE, body: encode(options), ..Self::get(path) }
    }

    fn patch(path: String, content_type: &'static str, body: Value) -> Self {
        Self { method: Method::PATCH, path, content_type, body: encode(body) }
    }

    /// A JSON merge patch. A `metadata.resourceVersion` in the patch is a precondition.
    pub fn merge(path: String, patch: Value) -> Self {
        Self::patch(path, "application/merge-patch+json", patch)
    }

    /// Like [`Self::merge`], but lists such as conditions are merged by their keys.
    pub fn strategic_merge(path: String, patch: Value) -> Self {
        Self::patch(path, "application/strategic-merge-patch+json", patch)
    }

    /// Replaces the status of the object at `path`.
    pub fn set_status(path: String, status: Value) -> Self {
        let patch = serde_json::json!([{"op": "add", "path": "/status", "value": status}]);
        Self::patch(path + "/status", "application/json-patch+json", patch)
    }

    /// Replaces the spec of the object at `path`.
    pub fn set_spec(path: String, spec: Value) -> Self {
        let patch = serde_json::json!([{"op": "add", "path": "/spec", "value": spec}]);
        Self::patch(path, "application/json-patch+json", patch)
    }

    /// Server-side apply, taking back the fields that others have changed.
    pub fn apply(path: String, manager: &str, object: Value) -> Self {
        Self::patch(
            format!("{path}?fieldManager={manager}&force=true"),
            "application/apply-patch+yaml",
            object,
        )
    }
}

/// A null is sent as no body.
fn encode(body: impl Serialize) -> Vec<u8> {
    let json = serde_json::to_vec(&body).expect("Kubernetes objects have only string keys");
    if json == b"null" { Vec::new() } else { json }
}

#[derive(Clone)]
pub struct Api {
    /// Retries after a 429, once the delay that the server names has passed.
    pub(crate) retrying: Client,
    non_retrying: Client,
}

impl Api {
    /// With no file, uses `KUBECONFIG`, the user's kubeconfig or the pod's service account. Makes
    /// no call.
    pub async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = kubeconfig else {
            return Self::from_config(
                Config::infer()
                    .await
                    .context("finding a cluster; pass --kubeconfig or set KUBECONFIG")?,
            );
        };
        let read = async { Self::from_kubeconfig(Kubeconfig::read_from(file)?).await };
        read.await.with_context(|| format!("reading the kubeconfig {}", file.display()))
    }

    /// The caller has made sure that `text` names no command and no file.
    pub async fn from_text(text: &str) -> anyhow::Result<Self> {
        Self::from_kubeconfig(Kubeconfig::from_yaml(text)?).await
    }

    async fn from_kubeconfig(kubeconfig: Kubeconfig) -> anyhow::Result<Self> {
        Self::from_config(
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?,
        )
    }

    fn from_config(mut config: Config) -> anyhow::Result<Self> {
        if berth_runtime::http::is_loopback(&config.cluster_url) {
            config.proxy_url = None;
        }
        config.connect_timeout = Some(Duration::from_secs(5));
        config.default_retry = true;
        let retrying = config.clone().try_into()?;
        config.default_retry = false;
        Ok(Self { retrying, non_retrying: config.try_into()? })
    }

    pub async fn send(&self, call: &Call) -> Result<Value, ApiError> {
        send(&self.retrying, call).await
    }

    /// Does not retry after a 429, which for an eviction usually means a disruption budget.
    pub async fn send_once(&self, call: &Call) -> Result<Value, ApiError> {
        send(&self.non_retrying, call).await
    }

    /// The `resourceVersion` that the object has after the call.
    pub async fn version_after(&self, call: &Call) -> Result<String, ApiError> {
        Ok(berth_manifest::text(&self.send(call).await?["metadata"]["resourceVersion"]).to_owned())
    }

    /// `None` if the object does not exist.
    pub async fn find(&self, path: String) -> Result<Option<Value>, ApiError> {
        match self.send(&Call::get(path)).await {
            Err(ApiError { code: 404, .. }) => Ok(None),
            found => found.map(Some),
        }
    }
}

async fn send(client: &Client, call: &Call) -> Result<Value, ApiError> {
    let request = http::Request::builder()
        .method(call.method.clone())
        .uri(&call.path)
        .header(http::header::CONTENT_TYPE, call.content_type)
        .header(http::header::USER_AGENT, concat!("berth/", env!("CARGO_PKG_VERSION")))
        .body(call.body.clone())
        .map_err(|error| ApiError { code: 400, message: error.to_string() })?;
    match tokio::time::timeout(CALL_TIMEOUT, client.request(request)).await {
        Ok(response) => Ok(response?),
        Err(_) => {
            Err(ApiError { code: 0, message: "the API server did not answer in time".into() })
        }
    }
}
