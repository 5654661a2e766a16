//! Who is calling, and how often they may.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use berth_ledger::{Ledger, Token};
use berth_model::{Caller, HashMap, TokenRole};
use governor::{DefaultKeyedRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::error::ApiError;
use crate::{Gateway, Shared};

pub const AGENT_ROUTES: &str = "/v1/agents/";
/// Past this many, the senders that have gone quiet are forgotten.
const SENDERS_KEPT: usize = 10_000;
/// More than the largest cluster has nodes. Past it, a sixteenth of them are forgotten.
const TOKENS_KEPT: usize = 500_000;

/// A caller whose token has been checked.
#[derive(Clone)]
pub struct Session {
    pub token: Arc<Token>,
    pub secret: Arc<str>,
    pub proof: Proof,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Proof {
    Token,
    /// A browser's, which only pages take.
    Cookie,
}

impl Session {
    pub fn caller(&self) -> &Caller {
        &self.token.caller
    }

    pub fn require(&self, roles: &[TokenRole], deed: &str) -> Result<&Caller, ApiError> {
        let Caller { name, role, .. } = self.caller();
        match roles.contains(role) {
            true => Ok(self.caller()),
            false => Err(ApiError::forbidden(format!(
                "token {name:?} has the role {}, which may not {deed}",
                role.name()
            ))),
        }
    }

    /// For what tells of every namespace.
    pub fn require_overview(&self, deed: &str) -> Result<(), ApiError> {
        let caller = self.require(&[TokenRole::Administrator, TokenRole::Viewer], deed)?;
        match caller.namespaces.is_empty() {
            true => Ok(()),
            false => Err(ApiError::forbidden(format!(
                "token {:?} is held to some namespaces, so may not {deed}",
                caller.name
            ))),
        }
    }

    /// For a call that lasts, and so may outlive its token.
    pub async fn check_again(&self, ledger: &Ledger) -> Result<(), ApiError> {
        valid_token(ledger, &self.secret, self.proof).await.map(drop)
    }
}

fn unauthorized(message: &str) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, message)
}

async fn valid_token(ledger: &Ledger, secret: &str, proof: Proof) -> Result<Token, ApiError> {
    let found = match proof {
        Proof::Token => ledger.find_token(secret).await?,
        Proof::Cookie => ledger.token_of_session(secret).await?,
    };
    match found {
        None if proof == Proof::Cookie => Err(unauthorized("the session has ended; sign in again")),
        None => Err(unauthorized("the token is not valid")),
        Some(token) if token.is_revoked => Err(unauthorized("the token has been revoked")),
        Some(token) if token.is_expired => Err(unauthorized("the token has expired")),
        Some(token) => Ok(token),
    }
}

type Fingerprint = [u8; 32];

#[derive(Clone, PartialEq, Eq, Hash)]
enum Sender {
    Token(Fingerprint),
    /// One node's output. Any number of agents may share an administrator's token.
    Agent(Fingerprint, String),
    /// Tokens that have not worked yet share their address's allowance.
    Address(IpAddr),
}

enum SpeaksFor {
    NoNode,
    Node(String),
    AnyNode,
}

/// Asked before Postgres is, so that no flood of calls, valid or not, gets that far.
pub struct Rates {
    per_second: NonZeroU32,
    limiter: DefaultKeyedRateLimiter<Sender>,
    known: Mutex<HashMap<Fingerprint, SpeaksFor>>,
}

impl Rates {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self {
            per_second,
            limiter: RateLimiter::keyed(Quota::per_second(per_second)),
            known: Mutex::default(),
        }
    }

    /// One that is forgotten shares its address's allowance for one call.
    fn remember(&self, token: Fingerprint, caller: &Caller) {
        let speaks_for = match caller.node.clone() {
            _ if caller.speaks_for_any_node() => SpeaksFor::AnyNode,
            Some(node) => SpeaksFor::Node(node),
            None => SpeaksFor::NoNode,
        };
        let mut known = self.known.lock();
        if known.len() >= TOKENS_KEPT {
            known.retain(|other, _| !(other[0] ^ token[0]).is_multiple_of(16));
        }
        known.insert(token, speaks_for);
    }

    pub fn admit(&self, token: Fingerprint, address: IpAddr, path: &str) -> Result<(), ApiError> {
        if self.limiter.len() > SENDERS_KEPT {
            self.limiter.retain_recent();
        }
        let of_agent = path.strip_prefix(AGENT_ROUTES).and_then(|rest| rest.split_once('/'));
        let is_its_node = |speaks_for: &SpeaksFor, node: &str| match speaks_for {
            SpeaksFor::NoNode => false,
            SpeaksFor::Node(allowed) => allowed == node,
            SpeaksFor::AnyNode => true,
        };
        let sender = match (self.known.lock().get(&token), of_agent) {
            (Some(speaks_for), Some((node, route))) if is_its_node(speaks_for, node) => match route
            {
                // An agent makes one of each at a time, and its lease and its pods' ends hang on them.
                "orders" | "report" => return Ok(()),
                _ => Sender::Agent(token, node.to_owned()),
            },
            (Some(_), _) => Sender::Token(token),
            (None, _) => Sender::Address(address),
        };
        self.limiter.check_key(&sender).map_err(|_| {
            ApiError::too_many(format!(
                "a token may make {} calls a second; slow down",
                self.per_second
            ))
        })
    }
}

pub async fn require_token(
    State(gateway): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let secret = bearer_in(request.headers()).ok_or_else(|| {
        unauthorized("a token is needed: send the header `Authorization: Bearer TOKEN`")
    })?;
    let session = gateway.authenticate(secret, Proof::Token, peer, request.uri().path()).await?;
    request.extensions_mut().insert(session);
    Ok(next.run(request).await)
}

pub fn bearer_in(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret)
}

impl Gateway {
    pub async fn authenticate(
        &self,
        secret: &str,
        proof: Proof,
        peer: SocketAddr,
        path: &str,
    ) -> Result<Session, ApiError> {
        let secret: Arc<str> = secret.trim().into();
        let fingerprint = Sha256::digest(&*secret).into();
        self.rates.admit(fingerprint, peer.ip(), path)?;
        let token = valid_token(&self.ledger, &secret, proof).await.inspect_err(|error| {
            // One that has been revoked is exempt from no limit.
            if error.status == StatusCode::UNAUTHORIZED {
                self.rates
                    .known
                    .lock()
                    .entry(fingerprint)
                    .and_modify(|known| *known = SpeaksFor::NoNode);
            }
        })?;
        self.rates.remember(fingerprint, &token.caller);
        berth_runtime::trace::Span::current().set("user.name", token.caller.name.clone());
        Ok(Session { token: Arc::new(token), secret, proof })
    }
}
