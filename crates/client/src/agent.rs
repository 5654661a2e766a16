//! An agent's requests. Each is tried once: the agent decides what to retry, and for how long.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use berth_model::inputs::{Attachment, RunInputs};
use berth_model::run::{DesiredState, Report, ReportResponse, RunId};
use berth_runtime::http::{Trust, bearer};
use serde::de::DeserializeOwned;
use ureq::http::Response;
use uuid::Uuid;

const TOKEN_CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// Enough for the largest attachment on a slow link.
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(600);
/// Longer than the gateway keeps a long poll for the desired state open.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("{0}")]
    Unreachable(String),
    /// The token does not work, or not for this node.
    #[error("{0}")]
    Denied(String),
    /// Another agent process acts for this node.
    #[error("{0}")]
    OtherAgent(String),
    #[error("the node has not joined")]
    NotJoined,
    /// The request is invalid or too large, so sending it again will not help.
    #[error("{0}")]
    Refused(String),
}

pub struct TokenCheck {
    pub result: Result<(), AgentError>,
    /// To the second. `None` if the gateway did not answer.
    pub gateway_time: Option<SystemTime>,
}

#[derive(Clone)]
pub struct AgentClient {
    http: ureq::Agent,
    /// The URL under which this node's routes lie.
    base_url: String,
    authorization: String,
    token_file: Option<PathBuf>,
    /// Distinguishes this process from any other that acts for the node.
    instance_id: Uuid,
}

impl AgentClient {
    pub fn new(server: &str, token: &str, trust: &Trust, node: &str) -> anyhow::Result<Self> {
        Ok(Self {
            http: berth_runtime::http::client(server, trust)?,
            base_url: format!("{}/v1/agents/{node}", server.trim_end_matches('/')),
            authorization: bearer(token)?,
            token_file: None,
            instance_id: Uuid::now_v7(),
        })
    }

    /// The file is read for each request, since Kubernetes rotates the token in it.
    pub fn with_token_file(self, token_file: Option<PathBuf>) -> Self {
        Self { token_file, ..self }
    }

    /// A long poll, which also renews the node's lease. Returns once the desired state differs
    /// from the version that is `known`, or with `None` after a while.
    pub fn desired_state(&self, known: &str) -> Result<Option<DesiredState>, AgentError> {
        parse(self.poll(known, LONG_POLL_TIMEOUT))
    }

    /// Whether the token may act for the node. A poll from an instance that has not joined is
    /// refused, but only after its token has been accepted, so this disturbs no running agent.
    pub fn check_token(&self) -> TokenCheck {
        let response = self.poll("", TOKEN_CHECK_TIMEOUT);
        let date = response.as_ref().ok().and_then(|response| response.headers().get("date"));
        let gateway_time =
            date.and_then(|date| httpdate::parse_http_date(date.to_str().ok()?).ok());
        let result = match parse::<serde::de::IgnoredAny>(response) {
            Ok(_) | Err(AgentError::NotJoined | AgentError::OtherAgent(_)) => Ok(()),
            Err(error) => Err(error),
        };
        TokenCheck { result, gateway_time }
    }

    fn poll(&self, known: &str, timeout: Duration) -> Result<Response<ureq::Body>, ureq::Error> {
        let request = self
            .http
            .get(format!("{}/orders", self.base_url))
            .header("authorization", self.authorization())
            .query("process", self.instance_id.to_string())
            .query("known", known);
        request.config().timeout_global(Some(timeout)).build().call()
    }

    pub fn report(&self, report: &Report) -> Result<ReportResponse, AgentError> {
        let json = serde_json::to_vec(&Report { instance_id: self.instance_id, ..report.clone() });
        self.post("report", "application/json", &json.expect("a report has only string keys"))
    }

    /// Sends a run's log from the offset `start`. Returns the offset to send from next.
    pub fn send_output(&self, run: RunId, start: u64, lines: &[u8]) -> Result<u64, AgentError> {
        self.post(&format!("output?run={run}&start={start}"), "application/x-ndjson", lines)
    }

    /// The values of the Secrets and ConfigMaps that a run's pod names, and its submitter's variables.
    pub fn inputs(&self, run: RunId) -> Result<RunInputs, AgentError> {
        parse(self.fetch(&format!("inputs?run={run}")))
    }

    pub fn attachment(&self, run: RunId, kind: Attachment) -> Result<Vec<u8>, AgentError> {
        body_of(self.fetch(&format!("attachment?run={run}&kind={}", kind.name())))
    }

    pub fn send_result(&self, run: RunId, result: &[u8]) -> Result<(), AgentError> {
        let request = self
            .http
            .post(format!("{}/result?run={run}", self.base_url))
            .header("authorization", self.authorization());
        body_of(request.config().timeout_global(Some(TRANSFER_TIMEOUT)).build().send(result))
            .map(drop)
    }

    fn fetch(&self, route: &str) -> Result<Response<ureq::Body>, ureq::Error> {
        let request = self
            .http
            .get(format!("{}/{route}", self.base_url))
            .header("authorization", self.authorization());
        let config = request.config().timeout_recv_response(Some(LONG_POLL_TIMEOUT));
        config.timeout_global(Some(TRANSFER_TIMEOUT)).build().call()
    }

    fn post<T: DeserializeOwned>(
        &self,
        route: &str,
        content_type: &str,
        body: &[u8],
    ) -> Result<T, AgentError> {
        let request = self
            .http
            .post(format!("{}/{route}", self.base_url))
            .header("authorization", self.authorization())
            .content_type(content_type);
        parse(request.config().timeout_global(Some(REQUEST_TIMEOUT)).build().send(body))
    }

    fn authorization(&self) -> String {
        let in_file = self.token_file.as_ref().and_then(|file| std::fs::read_to_string(file).ok());
        in_file.and_then(|token| bearer(&token).ok()).unwrap_or_else(|| self.authorization.clone())
    }
}

fn parse<T: DeserializeOwned>(
    response: Result<Response<ureq::Body>, ureq::Error>,
) -> Result<T, AgentError> {
    let body = body_of(response)?;
    let json = if body.is_empty() { &b"null"[..] } else { &body };
    serde_json::from_slice(json)
        .map_err(|_| AgentError::Unreachable("it does not answer as Berth does".into()))
}

fn body_of(response: Result<Response<ureq::Body>, ureq::Error>) -> Result<Vec<u8>, AgentError> {
    let unreachable = |error: ureq::Error| AgentError::Unreachable(error.to_string());
    let (head, body) = response.map_err(unreachable)?.into_parts();
    let body = body.into_with_config().read_to_vec().map_err(unreachable)?;
    if head.status.is_success() {
        return Ok(body);
    }
    let problem: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let message = problem["message"]
        .as_str()
        .map_or_else(|| format!("it answered {}", head.status), str::to_owned);
    Err(match head.status.as_u16() {
        401 | 403 => AgentError::Denied(message),
        409 => AgentError::OtherAgent(message),
        410 => AgentError::NotJoined,
        400 | 413 | 422 => AgentError::Refused(message),
        _ => AgentError::Unreachable(message),
    })
}
