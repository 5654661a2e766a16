//! A connection to one gateway, and the requests that have one response.

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use anyhow::Context;
use berth_api::{self as api, Resource};
use berth_model::names::DEFAULT_NAMESPACE;
use berth_runtime::http::Trust;
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::RequestBuilder;
use ureq::typestate::{WithBody, WithoutBody};

use crate::failure::{Failure, body_of, check_status, read_all};
use crate::retry::{RETRY_TIMEOUT, retry};

/// Comes before the path of a gateway's local socket, in place of a URL.
pub const SOCKET_SCHEME: &str = "unix:";
/// How long the gateway may take to begin its response to a read.
pub(crate) const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Retries a request that fails on the way, and words its errors for a person at a terminal.
#[derive(Clone)]
pub struct Client {
    http: ureq::Agent,
    server: String,
    trust: Trust,
    /// The `Authorization` header, which is empty if there is no token.
    authorization: String,
    /// Where the token came from, for the message when the gateway refuses it.
    token_origin: &'static str,
    /// The gateway is asked for it when it is first needed, unless it has been given.
    default_namespace: OnceLock<Option<String>>,
    /// How long a read waits for a gateway that is away.
    patience: Duration,
}

impl Client {
    pub fn new(server: &str, token: &str, trust: &Trust) -> anyhow::Result<Self> {
        let authorization = berth_runtime::http::bearer(token)?;
        Ok(Self { authorization, ..Self::anonymous(server, trust)? })
    }

    /// A client for the routes that need no token.
    pub fn anonymous(server: &str, trust: &Trust) -> anyhow::Result<Self> {
        Ok(Self {
            http: berth_runtime::http::client(server, trust)?,
            server: server.trim_end_matches('/').to_owned(),
            trust: trust.clone(),
            authorization: String::new(),
            token_origin: "BERTH_TOKEN",
            default_namespace: OnceLock::new(),
            patience: RETRY_TIMEOUT,
        })
    }

    /// Acts as the Unix user of this process, in that user's namespace.
    pub fn local(socket: &Path) -> anyhow::Result<Self> {
        let client = Self {
            http: berth_runtime::http::socket_client(socket),
            server: format!("{SOCKET_SCHEME}{}", socket.display()),
            trust: Trust::default(),
            authorization: String::new(),
            token_origin: "as this machine's user",
            default_namespace: OnceLock::new(),
            patience: RETRY_TIMEOUT,
        };
        let api::Token { caller, .. } = client.get(api::WHOAMI)?;
        Ok(client.with_default_namespace(caller.namespaces.into_iter().next()))
    }

    pub fn with_token_origin(self, token_origin: &'static str) -> Self {
        Self { token_origin, ..self }
    }

    pub fn with_default_namespace(self, default_namespace: Option<String>) -> Self {
        Self { default_namespace: default_namespace.into(), ..self }
    }

    /// For following work that outlasts any outage.
    pub fn waiting_for_ever(self) -> Self {
        Self { patience: Duration::MAX, ..self }
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience
    }

    pub(crate) fn authorization(&self) -> &str {
        &self.authorization
    }

    pub fn is_local(&self) -> bool {
        self.server.starts_with(SOCKET_SCHEME)
    }

    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn trust(&self) -> &Trust {
        &self.trust
    }

    /// The namespace that takes the place of `default` for this user, if one does.
    pub fn default_namespace(&self) -> Option<&str> {
        // Any failure here is met again, and reported, by the request that the namespace is for.
        let of_token = || {
            let body = self.get_once(api::WHOAMI, &[], PROBE_TIMEOUT).ok()?;
            let api::Token { caller, .. } = serde_json::from_slice(&body).ok()?;
            caller.default_namespace().map(str::to_owned)
        };
        self.default_namespace.get_or_init(of_token).as_deref()
    }

    /// As [`Self::default_namespace`], for a request in which the gateway fills in the token's.
    pub fn known_namespace(&self) -> Option<&str> {
        self.default_namespace.get()?.as_deref()
    }

    /// The namespace that was `given`, or else the default.
    pub fn namespace_or_default<'a>(&'a self, given: &'a Option<String>) -> &'a str {
        given.as_deref().or_else(|| self.default_namespace()).unwrap_or(DEFAULT_NAMESPACE)
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.get_with(path, &[])
    }

    pub fn get_with<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        self.parse(&self.get_bytes(path, query)?)
    }

    /// A `List`, as JSON.
    pub fn list(&self, resource: Resource, query: &[(&str, &str)]) -> anyhow::Result<Vec<u8>> {
        self.get_bytes(&format!("/v1/{}", resource.plural()), query)
    }

    pub fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<T> {
        self.parse(&self.post_json(path, &serde_json::to_vec(body)?)?)
    }

    /// A POST that has no body.
    pub fn post_with<T: DeserializeOwned>(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> anyhow::Result<T> {
        self.parse(&self.send(&mut || {
            body_of(self.post_request(path).query_pairs(query.iter().copied()).send_empty())
        })?)
    }

    pub fn delete<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        self.parse(&self.send(&mut || {
            let request = self.http.delete(self.url(path));
            body_of(request.header("authorization", &self.authorization).call())
        })?)
    }

    /// The cluster's status, from one quick try.
    pub fn probe(&self) -> Option<api::Status> {
        serde_json::from_slice(&self.get_once(api::STATUS, &[], PROBE_TIMEOUT).ok()?).ok()
    }

    /// A new link that signs one browser in to the dashboard.
    pub fn login_link(&self) -> anyhow::Result<String> {
        let api::LoginLink { path } = self.post(api::LOGIN_LINKS, &())?;
        if self.is_local() {
            let address: api::Address = self.get(api::ADDRESS)?;
            return Ok(format!("{}{path}", address.local));
        }
        Ok(format!("{}{path}", self.server))
    }

    fn get_bytes(&self, path: &str, query: &[(&str, &str)]) -> anyhow::Result<Vec<u8>> {
        self.send(&mut || self.get_once(path, query, RESPONSE_TIMEOUT))
    }

    pub(crate) fn get_once(
        &self,
        path: &str,
        query: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<Vec<u8>, Failure> {
        read_all(self.open_get(path, query, timeout)?)
    }

    /// The unread body of one try.
    pub(crate) fn open_get(
        &self,
        path: &str,
        query: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<ureq::Body, Failure> {
        let config = self.get_request(path, query).config();
        check_status(config.timeout_recv_response(Some(timeout)).build().call())
    }

    fn post_json(&self, path: &str, json: &[u8]) -> anyhow::Result<Vec<u8>> {
        self.send(&mut || {
            body_of(self.post_request(path).content_type("application/json").send(json))
        })
    }

    fn send(
        &self,
        attempt: &mut dyn FnMut() -> Result<Vec<u8>, Failure>,
    ) -> anyhow::Result<Vec<u8>> {
        retry(self.patience, attempt).map_err(|failure| self.explain(failure))
    }

    fn url(&self, path: &str) -> String {
        let base = if self.is_local() { "http://127.0.0.1" } else { &self.server };
        format!("{base}{path}")
    }

    pub(crate) fn get_request(
        &self,
        path: &str,
        query: &[(&str, &str)],
    ) -> RequestBuilder<WithoutBody> {
        self.http
            .get(self.url(path))
            .query_pairs(query.iter().copied())
            .header("authorization", &self.authorization)
    }

    pub(crate) fn post_request(&self, path: &str) -> RequestBuilder<WithBody> {
        self.http.post(self.url(path)).header("authorization", &self.authorization)
    }

    pub(crate) fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> anyhow::Result<T> {
        serde_json::from_slice(body).with_context(|| self.not_berth())
    }

    pub(crate) fn not_berth(&self) -> String {
        format!("{} does not answer as Berth does", self.server)
    }

    pub(crate) fn explain(&self, failure: Failure) -> anyhow::Error {
        failure.explain(&self.server, self.token_origin)
    }
}
