//! The routes of single sign-on: the device flow for `berth login`, and the code flow for browsers.
//!
//! They need no token, so each takes a turn, and counts against its caller's address.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Json;
use axum::extract::{ConnectInfo, Query, State};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::cookie::{Cookie, CookieJar};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Deserialize;

use super::provider::{Attempt, Polled};
use super::{Person, Provider, SECRET_PREFIX};
use crate::api::{self, DeviceGrant, DeviceLogin, DevicePoll};
use crate::error::ApiError;
use crate::pages::Problem;
use crate::pages::sign_in::{Visitor, new_secret};
use crate::turns::Turn;
use crate::{Gateway, Shared};

pub const AT_ONCE: usize = 32;
pub const PER_ADDRESS: usize = 8;
pub const CALLBACK_PATH: &str = "/login/callback";
const ATTEMPT_COOKIE: &str = "berth_sign_on";

impl Gateway {
    fn provider_for(&self, peer: SocketAddr) -> Result<(&Provider, Turn), ApiError> {
        let provider = self.provider.as_ref().ok_or_else(|| {
            ApiError::not_found("this gateway has no single sign-on; its setting is oidc_issuer")
        })?;
        self.rates.admit(Default::default(), peer.ip(), "")?;
        let turn = self.sign_ons.try_take(&peer.ip().to_string());
        Ok((provider, turn.ok_or_else(|| ApiError::too_many("too many are signing in at once"))?))
    }

    /// Makes `secret` stand for the person.
    async fn open_login(&self, person: Person, secret: &str) -> Result<(), ApiError> {
        let token = self.sign_in(person).await?;
        tracing::info!(name = token.caller.name, role = token.caller.role.name(), "signed in");
        Ok(self.ledger.open_session(secret, &token.digest, false, self.login.lasts).await?)
    }
}

fn refusal(error: anyhow::Error) -> ApiError {
    let cause = berth_model::run::sanitize(&berth_runtime::describe(&*error));
    ApiError::forbidden(format!("the sign-on provider did not sign you in: {cause}"))
}

/// Begins a sign-in by the device flow.
#[utoipa::path(post, path = api::DEVICE_LOGINS, responses((status = OK, body = DeviceLogin), (status = "4XX", body = api::Problem)))]
pub async fn begin_on_device(
    State(gateway): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
) -> Result<Json<DeviceLogin>, ApiError> {
    let (provider, _turn) = gateway.provider_for(peer)?;
    let grant = provider.begin_on_device().await.map_err(refusal)?;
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
    State(gateway): Shared,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    Json(DeviceGrant { grant }): Json<DeviceGrant>,
) -> Result<Json<DevicePoll>, ApiError> {
    let (provider, _turn) = gateway.provider_for(peer)?;
    let grant = serde_json::from_str(&grant)
        .map_err(|_| ApiError::bad_request("grant: is not one that this gateway gave"))?;
    let (secret, interval) = match provider.poll(&grant).await.map_err(refusal)? {
        Polled::Pending(interval) => (None, interval),
        Polled::Done(person) => {
            let secret = format!("{SECRET_PREFIX}{}", new_secret());
            gateway.open_login(person, &secret).await?;
            (Some(secret), Duration::ZERO)
        }
    };
    Ok(Json(DevicePoll { secret, interval_seconds: interval.as_secs() }))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Given {
    next: String,
    code: String,
    state: String,
    error: String,
}

pub async fn begin_in_browser(
    State(gateway): Shared,
    visitor: Visitor,
    Query(Given { next, .. }): Query<Given>,
) -> Result<Response, Problem> {
    let (provider, _turn) = gateway.provider_for(visitor.address)?;
    // The provider sends the browser only to an address that is registered with it.
    let redirect = format!("{}{CALLBACK_PATH}", visitor.origin());
    let (url, attempt) = provider.begin_in_browser(redirect).await.map_err(refusal)?;
    let carried = serde_json::to_vec(&(attempt, next)).map_err(berth_ledger::Error::from)?;
    let cookie = visitor.cookie(ATTEMPT_COOKIE, BASE64_URL_SAFE_NO_PAD.encode(carried));
    Ok((CookieJar::new().add(cookie), Redirect::to(&url)).into_response())
}

pub async fn finish_in_browser(
    State(gateway): Shared,
    visitor: Visitor,
    jar: CookieJar,
    Query(Given { code, state, error, .. }): Query<Given>,
) -> Result<Response, Problem> {
    let (provider, _turn) = gateway.provider_for(visitor.address)?;
    let carried = jar.get(ATTEMPT_COOKIE).and_then(|cookie| {
        let json = BASE64_URL_SAFE_NO_PAD.decode(cookie.value()).ok()?;
        serde_json::from_slice::<(Attempt, String)>(&json).ok()
    });
    let (attempt, next) = carried
        .filter(|(attempt, _)| attempt.state == state)
        .ok_or_else(|| ApiError::forbidden("this browser did not begin that sign-in; try again"))?;
    if !error.is_empty() {
        return Err(refusal(anyhow::anyhow!(error)).into());
    }
    let person = provider.finish_in_browser(attempt, code).await.map_err(refusal)?;
    let secret = new_secret();
    gateway.open_login(person, &secret).await?;
    let jar = jar.remove(Cookie::build(ATTEMPT_COOKIE).path("/"));
    Ok((jar, visitor.signed_in(secret, &next)).into_response())
}
