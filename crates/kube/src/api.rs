//! Calls to one API server.

use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use http::Method;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// 0 if there was no answer, and then the call may have worked.
    pub code: u16,
    pub message: String,
}

impl ApiError {
    /// It says nothing against the call.
    pub fn is_transient(&self) -> bool {
        matches!(self.code, 0 | 401 | 502..=504)
            || (self.code == 429 && !self.message.contains("disruption budget"))
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => {
                Self { code: status.code, message: berth_model::run::sanitize(&status.message) }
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
    body: Value,
}

impl Call {
    pub fn get(path: String) -> Self {
        Self { method: Method::GET, path, content_type: "application/json", body: Value::Null }
    }

    pub fn create(path: String, body: Value) -> Self {
        Self { method: Method::POST, body, ..Self::get(path) }
    }

    pub fn delete(path: String, options: Value) -> Self {
        Self { method: Method::DELETE, body: options, ..Self::get(path) }
    }

    fn patch(path: String, content_type: &'static str, body: Value) -> Self {
        Self { method: Method::PATCH, path, content_type, body }
    }

    /// A `metadata.resourceVersion` in it is a precondition.
    pub fn merge(path: String, patch: Value) -> Self {
        Self::patch(path, "application/merge-patch+json", patch)
    }

    /// The same, but lists such as conditions are merged by their keys.
    pub fn merge_by_key(path: String, patch: Value) -> Self {
        Self::patch(path, "application/strategic-merge-patch+json", patch)
    }

    /// Of the object at `path`.
    pub fn set_status(path: String, status: Value) -> Self {
        let patch = serde_json::json!([{"op": "add", "path": "/status", "value": status}]);
        Self::patch(path + "/status", "application/json-patch+json", patch)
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

#[derive(Clone)]
pub struct Api {
    /// It waits as long as a 429 says, and calls again.
    pub(crate) patient: Client,
    prompt: Client,
}

impl Api {
    /// With no file, by `KUBECONFIG`, the user's own file, or the pod's account. Nothing is sent.
    pub async fn connect(kubeconfig: Option<&Path>) -> anyhow::Result<Self> {
        let Some(file) = kubeconfig else {
            return Self::with(
                Config::infer()
                    .await
                    .context("finding a cluster; pass --kubeconfig or set KUBECONFIG")?,
            );
        };
        let read = async { Self::of(Kubeconfig::read_from(file)?).await };
        read.await.with_context(|| format!("reading the kubeconfig {}", file.display()))
    }

    /// The caller has made sure that `text` names no command and no file.
    pub async fn from_text(text: &str) -> anyhow::Result<Self> {
        Self::of(Kubeconfig::from_yaml(text)?).await
    }

    async fn of(kubeconfig: Kubeconfig) -> anyhow::Result<Self> {
        Self::with(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?)
    }

    fn with(mut config: Config) -> anyhow::Result<Self> {
        if berth_runtime::http::is_loopback(&config.cluster_url) {
            config.proxy_url = None;
        }
        (config.connect_timeout, config.default_retry) = (Some(Duration::from_secs(5)), true);
        let patient = config.clone().try_into()?;
        config.default_retry = false;
        Ok(Self { patient, prompt: config.try_into()? })
    }

    pub async fn send(&self, call: &Call) -> Result<Value, ApiError> {
        send(&self.patient, call).await
    }

    /// For an eviction, whose 429 is usually an answer.
    pub async fn send_once(&self, call: &Call) -> Result<Value, ApiError> {
        send(&self.prompt, call).await
    }

    /// `None` if it is not there.
    pub async fn find(&self, path: String) -> Result<Option<Value>, ApiError> {
        match self.send(&Call::get(path)).await {
            Err(ApiError { code: 404, .. }) => Ok(None),
            found => found.map(Some),
        }
    }
}

async fn send(client: &Client, call: &Call) -> Result<Value, ApiError> {
    let body = if call.body.is_null() { Vec::new() } else { call.body.to_string().into_bytes() };
    let request = http::Request::builder()
        .method(call.method.clone())
        .uri(&call.path)
        .header(http::header::CONTENT_TYPE, call.content_type)
        .header(http::header::USER_AGENT, concat!("berth/", env!("CARGO_PKG_VERSION")))
        .body(body)
        .map_err(|error| ApiError { code: 400, message: error.to_string() })?;
    match tokio::time::timeout(ANSWER_WITHIN, client.request(request)).await {
        Ok(answer) => Ok(answer?),
        Err(_) => {
            Err(ApiError { code: 0, message: "the API server did not answer in time".into() })
        }
    }
}
