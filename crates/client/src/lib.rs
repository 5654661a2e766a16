//! Calls to the gateway. Every call is safe to repeat, so one that fails on the way is tried again.

mod connection;
mod login;
mod logs;
mod watch;

use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use backon::{BlockingRetryable, ExponentialBuilder};
use berth_api::{self as api, Changed, Problem, Resource};
use berth_manifest::Document;
use berth_runtime::http::Trust;
use serde::de::DeserializeOwned;
use ureq::http::{Response, StatusCode};
use ureq::{Agent, Body, SendBody};

pub use self::connection::{Connection, TrustArgs};
pub use self::login::Login;
pub use self::logs::write_output;
pub use self::watch::Objects;
use crate::{input, output};

/// Before the path of a gateway's local socket, in place of a URL.
const SOCKET_SCHEME: &str = "unix:";
/// How long a gateway that is restarting is waited for.
const PATIENCE: Duration = Duration::from_secs(5);
/// The same, once a write may have been taken: its outcome is worth a longer wait.
const PATIENCE_IN_DOUBT: Duration = Duration::from_secs(20);
const READ_STARTS_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    server: String,
    pub trust: Trust,
    /// Empty if it has no token.
    authorization: String,
    /// Where the token came from, to say when it is refused.
    token_origin: &'static str,
    /// The namespace to use when none is given, if it is not `default`.
    pub namespace: Option<String>,
}

enum Failure {
    Transport(ureq::Error),
    Answer(StatusCode, Problem),
}

impl Client {
    pub fn new(server: &str, token: &str, trust: &Trust) -> anyhow::Result<Self> {
        let authorization = berth_runtime::http::bearer(token)?;
        Ok(Self { authorization, ..Self::anonymous(server, trust)? })
    }

    /// For the routes that need no token.
    pub fn anonymous(server: &str, trust: &Trust) -> anyhow::Result<Self> {
        Ok(Self {
            agent: berth_runtime::http::client(server, trust)?,
            server: server.trim_end_matches('/').to_owned(),
            trust: trust.clone(),
            authorization: String::new(),
            token_origin: "BERTH_TOKEN",
            namespace: None,
        })
    }

    /// As whoever runs this command, in their own namespace.
    pub fn local(socket: &Path) -> anyhow::Result<Self> {
        let client = Self {
            agent: berth_runtime::http::socket_client(socket),
            server: format!("{SOCKET_SCHEME}{}", socket.display()),
            trust: Trust::default(),
            authorization: String::new(),
            token_origin: "as this machine's user",
            namespace: None,
        };
        let api::Token { holder, .. } = client.get(api::WHOAMI)?;
        Ok(Self { namespace: holder.namespaces.into_iter().next(), ..client })
    }

    pub fn is_local(&self) -> bool {
        self.server.starts_with(SOCKET_SCHEME)
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn with_token_origin(self, token_origin: &'static str) -> Self {
        Self { token_origin, ..self }
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.get_with(path, &[])
    }

    pub fn get_with<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        self.parse(
            &self
                .repeat(false, || self.try_get(path, query, READ_STARTS_WITHIN))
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

    pub fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl serde::Serialize,
    ) -> anyhow::Result<T> {
        let json = serde_json::to_vec(body)?;
        let post = || {
            let request =
                self.agent.post(self.url(path)).header("authorization", &self.authorization);
            body_of(request.content_type("application/json").send(&json))
        };
        self.parse(&self.repeat(false, post).map_err(|failure| self.explain(failure))?)
    }

    pub fn delete<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let delete = || {
            body_of(
                self.agent
                    .delete(self.url(path))
                    .header("authorization", &self.authorization)
                    .call(),
            )
        };
        self.parse(&self.repeat(false, delete).map_err(|failure| self.explain(failure))?)
    }

    pub fn namespace_or<'a>(&'a self, given: &'a Option<String>) -> &'a str {
        given
            .as_deref()
            .or(self.namespace.as_deref())
            .unwrap_or(berth_model::names::DEFAULT_NAMESPACE)
    }

    /// The same, for objects that come from no file.
    pub fn change_objects(
        &self,
        path: &str,
        objects: &[serde_json::Value],
    ) -> anyhow::Result<Changed> {
        let origin = berth_manifest::Origin { file: "".into(), line: None, item: None };
        let document = |object: &serde_json::Value| Document {
            origin: origin.clone(),
            json: object.to_string(),
        };
        self.change(path, &objects.iter().map(document).collect::<Vec<_>>())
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
        format!("{}{path}", if self.is_local() { "http://127.0.0.1" } else { &self.server })
    }

    fn try_get(
        &self,
        path: &str,
        query: &[(&str, &str)],
        within: Duration,
    ) -> Result<Vec<u8>, Failure> {
        body_of(
            self.request(path, query).config().timeout_recv_response(Some(within)).build().call(),
        )
    }

    fn request(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> ureq::RequestBuilder<ureq::typestate::WithoutBody> {
        self.agent
            .get(self.url(path))
            .query_pairs(query.iter().copied())
            .header("authorization", &self.authorization)
    }

    fn repeat<T>(
        &self,
        is_write: bool,
        call: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.repeat_within(PATIENCE, is_write, call)
    }

    fn repeat_within<T>(
        &self,
        mut patience: Duration,
        is_write: bool,
        call: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let mut first_failure = None;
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
            Failure::Transport(error) if is_about_tls(&error) => anyhow!(
                "no secure connection to {} ({error}); if its certificate has a private authority, pass --ca-file, or the --ca that `berth address` prints",
                self.server
            ),
            Failure::Transport(error) => anyhow!(
                "cannot reach Berth at {} ({error}); is it running? `berth up` starts it",
                self.server
            ),
            Failure::Answer(StatusCode::UNAUTHORIZED, problem) => {
                anyhow!("{}: {} ({})", self.server, problem.message, self.token_origin)
            }
            Failure::Answer(_, problem) => anyhow!(problem.message),
        }
    }
}

impl Failure {
    fn is_transient(&self) -> bool {
        match self {
            Self::Transport(error) if is_about_tls(error) => false,
            Self::Transport(error) => matches!(
                error,
                ureq::Error::Io(_) | ureq::Error::ConnectionFailed | ureq::Error::Protocol(_)
            ),
            Self::Answer(status, _) => matches!(status.as_u16(), 429 | 502..=504),
        }
    }

    fn leaves_doubt(&self) -> bool {
        match self {
            Self::Transport(error) if is_about_tls(error) => false,
            Self::Transport(ureq::Error::Io(error)) => {
                error.kind() != std::io::ErrorKind::ConnectionRefused
            }
            Self::Transport(error) => matches!(error, ureq::Error::Protocol(_)),
            Self::Answer(status, _) => status.is_server_error(),
        }
    }
}

fn is_about_tls(error: &ureq::Error) -> bool {
    matches!(error, ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData)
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
