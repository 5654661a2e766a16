//! Calls to the gateway. Every call is safe to repeat, so one that fails on the way is tried again.

use std::io::Read;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use backon::{BlockingRetryable, ExponentialBuilder};
use berth_gateway::api::{self, Changed, Problem, Resource};
use berth_manifest::Document;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Agent, Body, SendBody};

use crate::up::DataDir;
use crate::{input, output};

/// How long a gateway that is restarting is waited for.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same, once a write may have been taken: its outcome is worth a longer wait.
const PATIENCE_IN_DOUBT: Duration = Duration::from_secs(20);
const CONNECT_WITHIN: Duration = Duration::from_secs(5);
const READ_STARTS_WITHIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The gateway, as http://HOST:PORT. Its token comes from BERTH_TOKEN
    #[arg(long, env = "BERTH_SERVER", value_name = "URL")]
    server: Option<String>,
    /// Talk to the `berth up` that keeps its data here [default: that of a plain `berth up`]
    #[arg(long, value_name = "D")]
    dir: Option<std::path::PathBuf>,
}

pub struct Client {
    agent: Agent,
    server: String,
    authorization: String,
}

enum Failure {
    Transport(ureq::Error),
    Answer(StatusCode, Problem),
}

impl Connection {
    pub fn client(&self) -> anyhow::Result<Client> {
        let server = self.server.clone().filter(|server| !server.is_empty() && self.dir.is_none());
        let token = std::env::var("BERTH_TOKEN").ok().filter(|token| !token.is_empty());
        if let Some((server, token)) = server.as_ref().zip(token.as_ref()) {
            return Client::new(server, token);
        }
        let dir = DataDir::new(self.dir.clone())?;
        match (server, dir.read_env()) {
            (None, Some((server, own))) => {
                Client::new(&server, &token.filter(|_| self.dir.is_none()).unwrap_or(own))
            }
            // The local token goes to no server but its own.
            (Some(server), Some((local, own))) if server == local => Client::new(&server, &own),
            (Some(server), _) => Err(anyhow!("{server} needs a token: set BERTH_TOKEN")),
            (None, None) => Err(anyhow!(
                "no Berth was found in {}: start one with `berth up --detach`, or set BERTH_SERVER and BERTH_TOKEN",
                dir.path().display()
            )),
        }
    }
}

impl Client {
    pub fn new(server: &str, token: &str) -> anyhow::Result<Self> {
        let uri = server
            .parse::<Uri>()
            .ok()
            .filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let uri = uri.with_context(|| {
            format!("the server {server:?} is not a URL of the form http://HOST:PORT")
        })?;
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_WITHIN));
        if uri
            .host()
            .is_some_and(|host| ["localhost", "[::1]"].contains(&host) || host.starts_with("127."))
        {
            config = config.proxy(None);
        }
        let (server, authorization) =
            (server.trim_end_matches('/').to_owned(), format!("Bearer {}", token.trim()));
        Ok(Self { agent: config.build().into(), server, authorization })
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.parse(
            &self
                .repeat(false, || self.try_get(path, &[], READ_STARTS_WITHIN))
                .map_err(|failure| self.explain(failure))?,
        )
    }

    /// One quick try.
    pub fn probe(&self) -> Option<api::Status> {
        serde_json::from_slice(&self.try_get(api::STATUS, &[], Duration::from_secs(3)).ok()?).ok()
    }

    /// A `List`, as JSON.
    pub fn list(&self, resource: Resource, query: &[(&str, &str)]) -> anyhow::Result<Vec<u8>> {
        let path = format!("/v1/{}", resource.plural());
        self.repeat(false, || self.try_get(&path, query, READ_STARTS_WITHIN))
            .map_err(|failure| self.explain(failure))
    }

    pub fn post<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let post = || {
            body_of(
                self.agent
                    .post(self.url(path))
                    .header("authorization", &self.authorization)
                    .send_empty(),
            )
        };
        self.parse(&self.repeat(false, post).map_err(|failure| self.explain(failure))?)
    }

    /// Sends an apply or a delete, and shows its warnings.
    pub fn change(&self, path: &str, documents: &[Document]) -> anyhow::Result<Changed> {
        let lines: Vec<u8> = documents
            .iter()
            .flat_map(|document| [document.json.as_bytes(), b"\n"])
            .collect::<Vec<_>>()
            .concat();
        let (call, bar) =
            (uuid::Uuid::now_v7().to_string(), output::progress("sending", lines.len() as u64));
        let mut may_have_worked = false;
        let sent = self.repeat(true, || {
            bar.reset();
            let request =
                self.agent.post(self.url(path)).header("authorization", &self.authorization);
            let request =
                request.header(api::CALL_ID_HEADER, &call).header("content-length", lines.len());
            let request =
                request.content_type("application/x-ndjson").header("expect", "100-continue");
            let answer =
                body_of(request.send(SendBody::from_reader(&mut bar.wrap_read(&lines[..]))));
            may_have_worked |= answer.as_ref().is_err_and(Failure::leaves_doubt);
            answer
        });
        drop(bar);
        let changed: Changed = match sent {
            Ok(body) => self.parse(&body)?,
            Err(Failure::Answer(_, Problem { refusal: Some(refusal), .. })) => {
                anyhow::bail!(input::locate(documents, &refusal))
            }
            Err(failure) if may_have_worked => {
                anyhow::bail!(
                    "{}; the call took effect either whole or not at all, and is safe to repeat",
                    self.explain(failure)
                )
            }
            Err(failure) => return Err(self.explain(failure)),
        };
        input::warn(documents, &changed.warnings);
        Ok(changed)
    }

    fn url(&self, path: &str) -> String {
        format!("{}{path}", self.server)
    }

    fn try_get(
        &self,
        path: &str,
        query: &[(&str, &str)],
        within: Duration,
    ) -> Result<Vec<u8>, Failure> {
        let request = self
            .agent
            .get(self.url(path))
            .query_pairs(query.iter().copied())
            .header("authorization", &self.authorization);
        body_of(request.config().timeout_recv_response(Some(within)).build().call())
    }

    fn repeat(
        &self,
        is_write: bool,
        call: impl FnMut() -> Result<Vec<u8>, Failure>,
    ) -> Result<Vec<u8>, Failure> {
        let (mut first_failure, mut patience) = (None, PATIENCE);
        let is_worth_repeating = |failure: &Failure| {
            if is_write && failure.leaves_doubt() {
                patience = PATIENCE_IN_DOUBT;
            }
            failure.is_transient()
                && first_failure.get_or_insert_with(Instant::now).elapsed() < patience
        };
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(20))
            .with_max_delay(Duration::from_millis(250))
            .with_jitter()
            .without_max_times();
        call.retry(pauses).when(is_worth_repeating).call()
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> anyhow::Result<T> {
        serde_json::from_slice(body)
            .with_context(|| format!("{} does not answer as Berth does", self.server))
    }

    fn explain(&self, failure: Failure) -> anyhow::Error {
        match failure {
            Failure::Transport(error) => anyhow!(
                "cannot reach Berth at {} ({error}); is it running? `berth up` starts it",
                self.server
            ),
            Failure::Answer(StatusCode::UNAUTHORIZED, problem) => {
                anyhow!("{}: {} (BERTH_TOKEN)", self.server, problem.message)
            }
            Failure::Answer(_, problem) => anyhow!(problem.message),
        }
    }
}

impl Failure {
    fn is_transient(&self) -> bool {
        match self {
            Self::Transport(error) => matches!(
                error,
                ureq::Error::Io(_) | ureq::Error::ConnectionFailed | ureq::Error::Protocol(_)
            ),
            Self::Answer(status, _) => matches!(status.as_u16(), 429 | 502..=504),
        }
    }

    fn leaves_doubt(&self) -> bool {
        match self {
            Self::Transport(ureq::Error::Io(error)) => {
                error.kind() != std::io::ErrorKind::ConnectionRefused
            }
            Self::Transport(error) => matches!(error, ureq::Error::Protocol(_)),
            Self::Answer(status, _) => status.is_server_error(),
        }
    }
}

fn body_of(response: Result<Response<Body>, ureq::Error>) -> Result<Vec<u8>, Failure> {
    let (head, body) = response.map_err(Failure::Transport)?.into_parts();
    let mut bytes = Vec::new();
    body.into_reader().read_to_end(&mut bytes).map_err(|error| Failure::Transport(error.into()))?;
    if head.status.is_success() {
        return Ok(bytes);
    }
    let foreign =
        |_| Problem { message: format!("the server answered {}", head.status), refusal: None };
    Err(Failure::Answer(head.status, serde_json::from_slice(&bytes).unwrap_or_else(foreign)))
}
