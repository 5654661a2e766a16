//! Authenticates each request.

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
use crate::job_credentials as credentials;
use crate::listen::PeerUid;
use crate::login::SECRET_PREFIX;
use crate::rate_limits::Fingerprint;
use crate::{Gateway, GatewayState};

/// A caller whose token has been checked.
#[derive(Clone)]
pub struct Authenticated {
    pub token: Arc<Token>,
    pub auth_method: AuthMethod,
}

#[derive(Clone)]
pub enum AuthMethod {
    Bearer(Arc<str>),
    /// A browser's session, which only the dashboard accepts.
    Cookie(Arc<str>),
    /// The uid at the other end of the local socket, as the kernel gives it.
    Peer(u32),
}

impl AuthMethod {
    pub fn bearer(secret: &str) -> Self {
        Self::Bearer(secret.trim().into())
    }

    fn fingerprint(&self) -> Fingerprint {
        match self {
            Self::Bearer(secret) | Self::Cookie(secret) => Sha256::digest(&**secret).into(),
            // No header can contain a newline, so no secret has this fingerprint.
            Self::Peer(uid) => Sha256::digest(format!("\n{uid}")).into(),
        }
    }
}

impl Authenticated {
    pub fn caller(&self) -> &Caller {
        &self.token.caller
    }

    pub fn require(&self, roles: &[TokenRole], action: &str) -> Result<&Caller, ApiError> {
        let Caller { name, role, .. } = self.caller();
        if roles.contains(role) {
            Ok(self.caller())
        } else {
            Err(ApiError::forbidden(format!(
                "token {name:?} has the role {}, which may not {action}",
                role.name()
            )))
        }
    }

    /// The caller, for acting on jobs. An administrator's job has no say over other people's.
    pub fn as_controller(&self) -> Caller {
        let mut caller = self.caller().clone();
        if self.token.run.is_some() && caller.is_administrator() {
            caller.role = TokenRole::User;
        }
        caller
    }

    /// Requires a token that may read every namespace.
    pub fn require_all_namespaces(&self, action: &str) -> Result<(), ApiError> {
        let caller = self.require(&[TokenRole::Administrator, TokenRole::Viewer], action)?;
        if caller.namespaces.is_empty() {
            Ok(())
        } else {
            Err(ApiError::forbidden(format!(
                "token {:?} is limited to some namespaces, so may not {action}",
                caller.name
            )))
        }
    }

    /// Checks the token again, for a stream that may outlive it.
    pub async fn revalidate(&self, gateway: &Gateway) -> Result<(), ApiError> {
        gateway.valid_token(&self.auth_method).await.map(drop)
    }
}

pub async fn require_token(
    State(gateway): GatewayState,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let local = || request.extensions().get().map(|PeerUid(uid)| AuthMethod::Peer(*uid));
    let auth_method =
        bearer_in(request.headers()).map(AuthMethod::bearer).or_else(local).ok_or_else(|| {
            ApiError::unauthorized(
                "a token is needed: send the header `Authorization: Bearer TOKEN`",
            )
        })?;
    let auth = gateway.authenticate(auth_method, peer, request.uri().path()).await?;
    if auth.token.run.is_some() {
        credentials::check_route(&auth.token, request.method(), request.uri().path())?;
    }
    request.extensions_mut().insert(auth);
    Ok(next.run(request).await)
}

pub fn bearer_in(headers: &HeaderMap) -> Option<&str> {
    let (scheme, secret) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(secret)
}

impl Gateway {
    pub async fn authenticate(
        &self,
        auth_method: AuthMethod,
        peer: SocketAddr,
        path: &str,
    ) -> Result<Authenticated, ApiError> {
        let fingerprint = auth_method.fingerprint();
        self.rate_limits.admit(fingerprint, peer.ip(), path)?;
        let token = self.valid_token(&auth_method).await.inspect_err(|error| {
            if error.status == StatusCode::UNAUTHORIZED {
                self.rate_limits.distrust(fingerprint);
            }
        })?;
        self.rate_limits.remember(fingerprint, &token.caller);
        berth_runtime::trace::Span::current().set("user.name", token.caller.name.clone());
        Ok(Authenticated { token: Arc::new(token), auth_method })
    }

    async fn find_token(&self, auth_method: &AuthMethod) -> Result<Option<Token>, ApiError> {
        Ok(match auth_method {
            AuthMethod::Peer(uid) => Some(self.log_in_peer(*uid).await?),
            AuthMethod::Cookie(secret) => match self.ledger.token_of_session(secret).await? {
                Some(token) => Some(self.with_current_groups(token).await?),
                None => None,
            },
            AuthMethod::Bearer(secret) if secret.starts_with(SECRET_PREFIX) => {
                self.ledger.token_of_session(secret).await?
            }
            AuthMethod::Bearer(secret) if secret.starts_with(credentials::SECRET_PREFIX) => {
                self.ledger.token_of_job(secret).await?
            }
            AuthMethod::Bearer(secret) => match &self.service_accounts {
                Some(accounts) if accounts.may_have_issued(secret) => {
                    accounts.review(secret).await?
                }
                _ => self.ledger.find_token(secret).await?,
            },
        })
    }

    async fn valid_token(&self, auth_method: &AuthMethod) -> Result<Token, ApiError> {
        let mut found = self.find_token(auth_method).await?;
        // A restore may have brought this token back, or taken away one from the settings.
        if found.as_ref().is_none_or(|token| token.is_unchecked) {
            self.revocations.sync(&self.ledger).await?;
            found = self.find_token(auth_method).await?;
        }
        let message = match (found, auth_method) {
            (None, AuthMethod::Cookie(_)) => "the session has ended; sign in again",
            (None, AuthMethod::Bearer(secret)) if secret.starts_with(SECRET_PREFIX) => {
                "the login has ended; run `berth login` again"
            }
            (None, AuthMethod::Bearer(secret))
                if secret.starts_with(credentials::SECRET_PREFIX) =>
            {
                "the job that this credential belongs to has ended"
            }
            (None, _) => "the token is not valid",
            (Some(token), _) if token.is_revoked => "the token has been revoked",
            (Some(token), _) if token.is_expired && token.run.is_none() => "the token has expired",
            (Some(token), _) if token.is_suspended => {
                "the token is suspended, since the database was restored; an administrator can run `berth token resume`"
            }
            (Some(token), _) => return Ok(token),
        };
        Err(ApiError::unauthorized(message))
    }
}
