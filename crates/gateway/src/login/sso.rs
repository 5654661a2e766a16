//! Single sign-on, and its routes for the device flow of `berth login`. The dashboard has the
//! routes for browsers.
//!
//! These routes need no token, so each takes a permit, and counts against its caller's address.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Json;
use axum::extract::{ConnectInfo, State};
use berth_api::{self as api, DeviceGrant, DeviceLogin, DevicePoll};

use super::provider::PollResult;
use super::{Person, Provider, SECRET_PREFIX, new_secret};
use crate::concurrency::Permit;
use crate::error::ApiError;
use crate::{Gateway, GatewayState};

pub const CONCURRENT_MAX: usize = 32;
pub const PER_ADDRESS: usize = 8;

impl Gateway {
    pub fn provider_for(&self, peer: SocketAddr) -> Result<(&Provider, Permit), ApiError> {
        let provider = self.provider.as_ref().ok_or_else(|| {
            ApiError::not_found("this gateway has no single sign-on; its setting is oidc_issuer")
        })?;
        self.rate_limits.admit(Default::default(), peer.ip(), "")?;
        let permit = self.sso_requests.try_acquire(&peer.ip().to_string());
        Ok((provider, permit.ok_or_else(|| ApiError::too_many("too many are signing in at once"))?))
    }

    /// Opens a session for `person`, which `secret` then names.
    pub async fn open_session(&self, person: Person, secret: &str) -> Result<(), ApiError> {
        let token = self.log_in(person).await?;
        tracing::info!(name = token.caller.name, role = token.caller.role.name(), "signed in");
        Ok(self.ledger.open_session(secret, &token.digest, false, self.login.session_ttl).await?)
    }
}

pub fn provider_error(error: anyhow::Error) -> ApiError {
    let cause = berth_model::text::sanitize(&berth_runtime::describe(&*error));
    ApiError::forbidden(format!("the sign-on provider did not sign you in: {cause}"))
}

/// Begins a sign-in by the device flow.
#[utoipa::path(post, path = api::DEVICE_LOGINS, responses((status = OK, body = DeviceLogin), (status = "4XX", body = api::Problem)))]
pub async fn begin_on_device(
    State(gateway): GatewayState,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
) -> Result<Json<DeviceLogin>, ApiError> {
    let (provider, _permit) = gateway.provider_for(peer)?;
    let grant = provider.begin_on_device().await.map_err(provider_error)?;
    let complete = grant.verification_uri_complete().map(|url| url.secret().clone());
    Ok(Json(DeviceLogin {
        url: complete.unwrap_or_else(|| grant.verification_uri().to_string()),
        user_code: grant.user_code().secret().clone(),
        interval_seconds: grant.interval().as_secs(),
        expires_in_seconds: grant.expires_in().as_secs(),
        grant: serde_json::to_string(&grant).map_err(berth_ledger::Error::from)?,
    }))
}

/// Asks whether the person has approved a sign-in by the device flow.
#[utoipa::path(post, path = api::DEVICE_LOGIN_POLLS, responses((status = OK, body = DevicePoll), (status = "4XX", body = api::Problem)))]
pub async fn poll(
    State(gateway): GatewayState,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Json(DeviceGrant { grant }): Json<DeviceGrant>,
) -> Result<Json<DevicePoll>, ApiError> {
    let (provider, _permit) = gateway.provider_for(peer)?;
    let grant = serde_json::from_str(&grant)
        .map_err(|_| ApiError::bad_request("grant: is not one that this gateway gave"))?;
    let (secret, interval) = match provider.poll(&grant).await.map_err(provider_error)? {
        PollResult::Pending(interval) => (None, interval),
        PollResult::Done(person) => {
            let secret = format!("{SECRET_PREFIX}{}", new_secret());
            gateway.open_session(person, &secret).await?;
            (Some(secret), Duration::ZERO)
        }
    };
    Ok(Json(DevicePoll { secret, interval_seconds: interval.as_secs() }))
}
