//! Who is calling.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use berth_ledger::Token;
use berth_model::access::{Caller, TokenRole};
use sha2::{Digest, Sha256};

use crate::error::ApiError;
use crate::listen::PeerUid;
use crate::login::SECRET_PREFIX;
use crate::rates::Fingerprint;
use crate::{Gateway, Shared};

/// A caller whose token has been checked.
#[derive(Clone)]
pub struct Session {
    pub token: Arc<Token>,
    pub proof: Proof,
}

#[derive(Clone)]
pub enum Proof {
    Bearer(Arc<str>),
    /// A browser's, which only pages take.
    Cookie(Arc<str>),
    /// The uid at the other end of the local socket, as the kernel gives it.
    Peer(u32),
}

impl Proof {
    pub fn bearer(secret: &str) -> Self {
        Self::Bearer(secret.trim().into())
    }

    fn fingerprint(&self) -> Fingerprint {
        match self {
            Self::Bearer(secret) | Self::Cookie(secret) => Sha256::digest(&**secret).into(),
            // No header holds a line end, so no secret has this fingerprint.
            Self::Peer(uid) => Sha256::digest(format!("\n{uid}")).into(),
        }
    }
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
    pub async fn check_again(&self, gateway: &Gateway) -> Result<(), ApiError> {
        gateway.valid_token(&self.proof).await.map(drop)
    }
}

pub async fn require_token(
    State(gateway): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let local = || request.extensions().get().map(|PeerUid(uid)| Proof::Peer(*uid));
    let proof =
        bearer_in(request.headers()).map(Proof::bearer).or_else(local).ok_or_else(|| {
            ApiError::unauthorized(
                "a token is needed: send the header `Authorization: Bearer TOKEN`",
            )
        })?;
    let session = gateway.authenticate(proof, peer, request.uri().path()).await?;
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
        proof: Proof,
        peer: SocketAddr,
        path: &str,
    ) -> Result<Session, ApiError> {
        let fingerprint = proof.fingerprint();
        self.rates.admit(fingerprint, peer.ip(), path)?;
        let token = self.valid_token(&proof).await.inspect_err(|error| {
            if error.status == StatusCode::UNAUTHORIZED {
                self.rates.distrust(fingerprint);
            }
        })?;
        self.rates.remember(fingerprint, &token.caller);
        berth_runtime::trace::Span::current().set("user.name", token.caller.name.clone());
        Ok(Session { token: Arc::new(token), proof })
    }

    async fn find_token(&self, proof: &Proof) -> Result<Option<Token>, ApiError> {
        Ok(match proof {
            Proof::Peer(uid) => Some(self.sign_in_peer(*uid).await?),
            Proof::Cookie(secret) => match self.ledger.token_of_session(secret).await? {
                Some(token) => Some(self.with_present_groups(token).await?),
                None => None,
            },
            Proof::Bearer(secret) if secret.starts_with(SECRET_PREFIX) => {
                self.ledger.token_of_session(secret).await?
            }
            Proof::Bearer(secret) => match &self.service_accounts {
                Some(accounts) if accounts.may_have_issued(secret) => {
                    accounts.review(secret).await?
                }
                _ => self.ledger.find_token(secret).await?,
            },
        })
    }

    async fn valid_token(&self, proof: &Proof) -> Result<Token, ApiError> {
        let mut found = self.find_token(proof).await?;
        // A restore may have brought this token back, or taken away one from the settings.
        if found.as_ref().is_none_or(|token| token.is_unchecked) {
            self.revocations.check(&self.ledger).await?;
            found = self.find_token(proof).await?;
        }
        let why = match (found, proof) {
            (None, Proof::Cookie(_)) => "the session has ended; sign in again",
            (None, Proof::Bearer(secret)) if secret.starts_with(SECRET_PREFIX) => {
                "the login has ended; run `berth login` again"
            }
            (None, _) => "the token is not valid",
            (Some(token), _) if token.is_revoked => "the token has been revoked",
            (Some(token), _) if token.is_expired => "the token has expired",
            (Some(token), _) if token.is_suspended => {
                "the token is suspended, since the database was restored; an administrator can run `berth token resume`"
            }
            (Some(token), _) => return Ok(token),
        };
        Err(ApiError::unauthorized(why))
    }
}
