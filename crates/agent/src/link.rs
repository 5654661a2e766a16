//! An agent's calls to the gateway. Each blocks, and is safe to repeat.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use backon::ExponentialBuilder;
use berth_model::run::{DesiredState, Report, ReportResponse, RunId};
use berth_runtime::http::{Trust, bearer};
use berth_settings::AgentSettings;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use uuid::Uuid;

const CALL_WITHIN: Duration = Duration::from_secs(15);
const GOODBYE_WITHIN: Duration = Duration::from_secs(1);
/// Longer than the gateway holds a call for orders.
const ORDERS_WITHIN: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("{0}")]
    Unreachable(String),
    /// The token does not work, or not for this node.
    #[error("{0}")]
    Denied(String),
    #[error("{0}")]
    OtherAgent(String),
    #[error("the node has not joined")]
    NotJoined,
    /// Sending it again will not help.
    #[error("{0}")]
    Refused(String),
}

#[derive(Clone)]
pub struct Link {
    http: ureq::Agent,
    routes: String,
    authorization: String,
    /// It is read for each call, since Kubernetes replaces the token in it.
    token_file: Option<PathBuf>,
    /// Tells this process from any other that speaks for the node.
    process: Uuid,
}

pub(crate) fn pauses() -> ExponentialBuilder {
    let pauses = ExponentialBuilder::new().with_min_delay(Duration::from_millis(20));
    pauses.with_max_delay(Duration::from_millis(500)).with_jitter().without_max_times()
}

impl Link {
    /// With the node's name, and the gateway's URL.
    pub(crate) fn of(settings: &AgentSettings) -> anyhow::Result<(Self, String, String)> {
        let server = settings.server.clone().context(
            "the setting server (BERTH_SERVER) is required; `berth join` prints the whole command",
        )?;
        let token = settings.token.as_ref().context(
            "the setting token (BERTH_TOKEN) is required; `berth join` prints the whole command",
        )?;
        let name = settings.node_name.clone().unwrap_or_else(crate::host::node_name);
        berth_manifest::check_name("node_name", &name)?;
        let link = Self::new(&server, token.expose(), &settings.trust, &name)?;
        Ok((Self { token_file: settings.token_file.clone(), ..link }, name, server))
    }

    pub(crate) async fn say_goodbye(&self) {
        let link = self.clone();
        let goodbye = tokio::task::spawn_blocking(move || {
            link.report(&Report { is_leaving: true, ..Report::default() })
        });
        let _ = tokio::time::timeout(GOODBYE_WITHIN, goodbye).await;
    }

    pub fn new(server: &str, token: &str, trust: &Trust, node: &str) -> anyhow::Result<Self> {
        Ok(Self {
            http: berth_runtime::http::client(server, trust)?,
            routes: format!("{}/v1/agents/{node}", server.trim_end_matches('/')),
            authorization: bearer(token)?,
            token_file: None,
            process: Uuid::now_v7(),
        })
    }

    fn authorization(&self) -> String {
        let in_file = self.token_file.as_ref().and_then(|file| std::fs::read_to_string(file).ok());
        in_file.and_then(|token| bearer(&token).ok()).unwrap_or_else(|| self.authorization.clone())
    }

    /// Returns once they differ from those `known`, or with `None` after a while. It renews the lease.
    pub fn orders(&self, known: &str) -> Result<Option<DesiredState>, LinkError> {
        let request = self
            .http
            .get(format!("{}/orders", self.routes))
            .header("authorization", self.authorization());
        let request = request.query("process", self.process.to_string()).query("known", known);
        answer(request.config().timeout_global(Some(ORDERS_WITHIN)).build().call())
    }

    pub fn report(&self, report: &Report) -> Result<ReportResponse, LinkError> {
        let json = serde_json::to_vec(&Report { process: self.process, ..report.clone() });
        self.post("report", "application/json", &json.expect("a report has only string keys"))
    }

    /// Gives the offset from which to go on.
    pub fn output(&self, id: RunId, start: u64, lines: &[u8]) -> Result<u64, LinkError> {
        self.post(&format!("output?run={id}&start={start}"), "application/x-ndjson", lines)
    }

    fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        kind: &str,
        body: &[u8],
    ) -> Result<T, LinkError> {
        let request = self
            .http
            .post(format!("{}/{route}", self.routes))
            .header("authorization", self.authorization());
        answer(
            request
                .content_type(kind)
                .config()
                .timeout_global(Some(CALL_WITHIN))
                .build()
                .send(body),
        )
    }
}

fn answer<T: DeserializeOwned>(
    response: Result<Response<ureq::Body>, ureq::Error>,
) -> Result<T, LinkError> {
    let unreachable = |error: ureq::Error| LinkError::Unreachable(error.to_string());
    let (head, body) = response.map_err(unreachable)?.into_parts();
    let body = body.into_with_config().read_to_vec().map_err(unreachable)?;
    if head.status.is_success() {
        let json = if body.is_empty() { &b"null"[..] } else { &body };
        return serde_json::from_slice(json)
            .map_err(|_| LinkError::Unreachable("it does not answer as Berth does".into()));
    }
    let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let message = problem["message"]
        .as_str()
        .map_or_else(|| format!("it answered {}", head.status), str::to_owned);
    Err(match head.status.as_u16() {
        401 | 403 => LinkError::Denied(message),
        409 => LinkError::OtherAgent(message),
        410 => LinkError::NotJoined,
        400 | 413 | 422 => LinkError::Refused(message),
        _ => LinkError::Unreachable(message),
    })
}
