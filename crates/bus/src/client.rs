//! The connection, and requests.

use std::sync::Arc;
use std::time::Duration;

use async_nats::{
    ConnectOptions, HeaderMap, Request, RequestErrorKind, ServerAddr, SubscribeError,
};
use berth_runtime::trace::{self, Span};
use berth_settings::{Endpoint, NatsSecurity};
use percent_encoding::percent_decode_str;
use prost::Message;

use crate::install::Install;
use crate::subjects::{FAILURE_HEADER, INSTALL_HEADER};
use crate::{Call, Code, Failure};

/// A frozen server is noticed after a few unanswered pings.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// The time lost when the first server tried is gone.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// async-nats's default back-off would stay away for seconds after a short outage.
const RECONNECT_DELAY_MAX: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Bus {
    pub(crate) client: async_nats::Client,
    pub(crate) install: Option<Arc<Install>>,
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    // The URL is left out, since it holds the password.
    #[error("the NATS URL is not valid; write it as nats://USER:PASSWORD@HOST:PORT")]
    Url,
    #[error("nats_credentials_file is not a NATS .creds file")]
    Credentials,
    #[error("connecting to NATS")]
    Connect(#[from] async_nats::ConnectError),
}

impl ConnectError {
    /// Whether the server may simply not be up yet.
    pub fn is_transient(&self) -> bool {
        use async_nats::ConnectErrorKind::{Dns, Io, TimedOut};
        matches!(self, Self::Connect(error) if matches!(error.kind(), Dns | Io | TimedOut))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("no {0} is running")]
    NoResponder(&'static str),
    /// The request may have worked.
    #[error("{0} did not answer")]
    NoAnswer(&'static str),
    #[error("{service}: {}", failure.message)]
    Failed { service: &'static str, failure: Failure },
}

impl CallError {
    pub fn code(&self) -> Code {
        match self {
            Self::NoResponder(_) | Self::NoAnswer(_) => Code::Unavailable,
            Self::Failed { failure, .. } => failure.code(),
        }
    }
}

impl Bus {
    /// The URL may list a cluster's servers, separated by commas. Once connected, the client
    /// reconnects for ever.
    pub async fn connect(
        endpoint: &Endpoint,
        security: &NatsSecurity,
        name: &str,
    ) -> Result<Self, ConnectError> {
        let servers: Result<Vec<ServerAddr>, _> =
            endpoint.url.expose().split(',').map(|url| url.trim().parse()).collect();
        let servers = servers.map_err(|_| ConnectError::Url)?;
        let options = security_options(&servers, endpoint, security)?
            .name(name)
            .ping_interval(PING_INTERVAL)
            .connection_timeout(CONNECT_TIMEOUT)
            .reconnect_delay_callback(|attempts| {
                (Duration::from_millis(20) * attempts.saturating_sub(1).min(100) as u32)
                    .min(RECONNECT_DELAY_MAX)
            })
            .event_callback(|event| async move {
                match event {
                    async_nats::Event::ClientError(error) => tracing::debug!("NATS: {error}"),
                    event => tracing::info!("NATS: {event}"),
                }
            });
        Ok(Self { client: options.connect(servers).await?, install: None })
    }

    /// The same connection, for a service of the install `id`.
    pub async fn for_install(&self, id: String) -> Result<Self, SubscribeError> {
        let install = Install::start(&self.client, id).await?;
        Ok(Self { client: self.client.clone(), install: Some(Arc::new(install)) })
    }

    /// Empty for a caller that is not a service.
    pub fn install_id(&self) -> &str {
        self.install.as_ref().map_or("", |install| &install.id)
    }

    /// The headers that every message carries.
    pub(crate) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(install) = &self.install {
            headers.insert(INSTALL_HEADER, install.id.as_str());
        }
        headers
    }

    pub(crate) fn is_foreign(&self, headers: Option<&HeaderMap>) -> bool {
        self.install.as_ref().is_some_and(|install| install.is_foreign(headers))
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == async_nats::connection::State::Connected
    }

    /// The request carries the current span's context, if there is one.
    pub async fn call<C: Call>(
        &self,
        request: &C,
        deadline: Duration,
    ) -> Result<C::Reply, CallError> {
        let service = C::service();
        let failed = |failure| CallError::Failed { service, failure };
        let mut headers = self.headers();
        if let Some(traceparent) = Span::current().traceparent() {
            headers.insert(trace::HEADER, traceparent);
        }
        let message =
            Request::new().payload(request.encode_to_vec().into()).headers(headers).timeout(None);
        // While the server is down async-nats's timeout does not fire.
        let reply =
            match tokio::time::timeout(deadline, self.client.send_request(C::SUBJECT, message))
                .await
            {
                Ok(Ok(reply)) => reply,
                Ok(Err(error)) if error.kind() == RequestErrorKind::NoResponders => {
                    return Err(CallError::NoResponder(service));
                }
                Ok(Err(error)) if error.kind() == RequestErrorKind::MaxPayloadExceeded => {
                    return Err(failed(Failure::invalid(error)));
                }
                Ok(Err(_)) | Err(_) => return Err(CallError::NoAnswer(service)),
            };
        let unreadable =
            |error| Failure::new(Code::Internal, format!("its answer cannot be read: {error}"));
        if reply.headers.is_some_and(|headers| headers.get(FAILURE_HEADER).is_some()) {
            return Err(failed(Failure::decode(reply.payload).unwrap_or_else(unreadable)));
        }
        C::Reply::decode(reply.payload).map_err(|error| failed(unreadable(error)))
    }
}

fn security_options(
    servers: &[ServerAddr],
    endpoint: &Endpoint,
    security: &NatsSecurity,
) -> Result<ConnectOptions, ConnectError> {
    // The servers that a cluster advertises have no scheme, and must not be reached in the clear.
    let needs_tls = servers.iter().any(ServerAddr::tls_required)
        || security.ca_file.is_some()
        || security.identity.is_some();
    let mut options = ConnectOptions::new().require_tls(needs_tls);
    let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let file_password = endpoint.password.as_ref().map(|password| password.expose().to_owned());
    options = match (
        servers[0].username().map(decoded),
        file_password.or(servers[0].password().map(decoded)),
    ) {
        (Some(user), Some(password)) => options.user_and_password(user, password),
        (Some(token), None) | (None, Some(token)) => options.token(token),
        (None, None) => options,
    };
    if let Some(credentials) = &security.credentials {
        options =
            options.credentials(credentials.expose()).map_err(|_| ConnectError::Credentials)?;
    }
    if let Some(path) = &security.ca_file {
        options = options.add_root_certificates(path.clone());
    }
    if let Some(identity) = security.identity.clone() {
        options = options.add_client_certificate(identity.certificate, identity.key);
    }
    Ok(options)
}
