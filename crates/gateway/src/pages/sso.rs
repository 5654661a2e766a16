//! Single sign-on in a browser, by the authorization code flow.

use axum::extract::{Query, State};
use axum::response::{IntoResponse, Redirect, Response};
use axum_extra::extract::cookie::{Cookie, CookieJar};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Deserialize;

use super::ErrorPage;
use super::login::Browser;
use crate::GatewayState;
use crate::error::ApiError;
use crate::login::sso::provider_error;
use crate::login::{Attempt, new_secret};

pub const CALLBACK_PATH: &str = "/login/callback";
const ATTEMPT_COOKIE: &str = "berth_sign_on";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct SsoQuery {
    next: String,
    code: String,
    state: String,
    error: String,
}

pub async fn begin_in_browser(
    State(gateway): GatewayState,
    browser: Browser,
    Query(SsoQuery { next, .. }): Query<SsoQuery>,
) -> Result<Response, ErrorPage> {
    let (provider, _permit) = gateway.provider_for(browser.address)?;
    // The provider sends the browser only to an address that is registered with it.
    let redirect = format!("{}{CALLBACK_PATH}", browser.origin());
    let (url, attempt) = provider.begin_in_browser(redirect).await.map_err(provider_error)?;
    let carried = serde_json::to_vec(&(attempt, next)).map_err(berth_ledger::Error::from)?;
    let cookie = browser.cookie(ATTEMPT_COOKIE, BASE64_URL_SAFE_NO_PAD.encode(carried));
    Ok((CookieJar::new().add(cookie), Redirect::to(&url)).into_response())
}

pub async fn finish_in_browser(
    State(gateway): GatewayState,
    browser: Browser,
    jar: CookieJar,
    Query(SsoQuery { code, state, error, .. }): Query<SsoQuery>,
) -> Result<Response, ErrorPage> {
    let (provider, _permit) = gateway.provider_for(browser.address)?;
    let carried = jar.get(ATTEMPT_COOKIE).and_then(|cookie| {
        let json = BASE64_URL_SAFE_NO_PAD.decode(cookie.value()).ok()?;
        serde_json::from_slice::<(Attempt, String)>(&json).ok()
    });
    let (attempt, next) = carried
        .filter(|(attempt, _)| attempt.state == state)
        .ok_or_else(|| ApiError::forbidden("this browser did not begin that sign-in; try again"))?;
    if !error.is_empty() {
        return Err(provider_error(anyhow::anyhow!(error)).into());
    }
    let person = provider.finish_in_browser(attempt, code).await.map_err(provider_error)?;
    let secret = new_secret();
    gateway.open_session(person, &secret).await?;
    let jar = jar.remove(Cookie::build(ATTEMPT_COOKIE).path("/"));
    Ok((jar, browser.signed_in(secret, &next)).into_response())
}
