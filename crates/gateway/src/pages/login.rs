//! Authenticates browsers. A page accepts a bearer token, or a session cookie that stands for one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{ConnectInfo, FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::{Extension, Form, Json};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use berth_api::{self as api, LoginLink};
use berth_dashboard::{Viewer, forms};
use berth_model::access::TokenRole;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::ErrorPage;
use crate::auth::{AuthMethod, Authenticated, bearer_in};
use crate::error::ApiError;
use crate::listen::IsTls;
use crate::login::new_secret;
use crate::{Gateway, GatewayState};

const COOKIE: &str = "berth_session";
const SESSION_LASTS: Duration = Duration::from_secs(7 * 24 * 3600);
const LINK_LASTS: Duration = Duration::from_secs(3600);
const ACTION: &str = "see the dashboard";

/// An authenticated request for a page.
pub struct PageRequest {
    pub auth: Authenticated,
    pub viewer: Viewer,
}

impl PageRequest {
    /// Every handler of a posted form must call this.
    pub fn check_csrf(&self, csrf: &str) -> Result<(), ApiError> {
        let expected = self.viewer.csrf.as_ref();
        if expected.is_some_and(|expected| Sha256::digest(expected) != Sha256::digest(csrf)) {
            return Err(ApiError::forbidden(
                "the form is not from a page of this sign-in; load the page again",
            ));
        }
        Ok(())
    }
}

/// A browser's address and scheme, which are known before it is authenticated.
pub struct Browser {
    pub address: SocketAddr,
    host: String,
    is_secure: bool,
}

impl FromRequestParts<Arc<Gateway>> for Browser {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Response> {
        let ConnectInfo(address) = ConnectInfo::from_request_parts(parts, gateway)
            .await
            .map_err(IntoResponse::into_response)?;
        let text = |name| parts.headers.get(name).and_then(|value| value.to_str().ok());
        Ok(Self {
            address,
            host: text("host").unwrap_or_default().to_owned(),
            is_secure: parts.extensions.get::<IsTls>().is_some()
                || text("x-forwarded-proto") == Some("https"),
        })
    }
}

impl Browser {
    /// The gateway's origin, as the browser sees it.
    pub fn origin(&self) -> String {
        format!("{}://{}", if self.is_secure { "https" } else { "http" }, self.host)
    }

    pub fn cookie(&self, name: &'static str, value: String) -> Cookie<'static> {
        let cookie = Cookie::build((name, value)).path("/").http_only(true);
        cookie.same_site(SameSite::Lax).secure(self.is_secure).build()
    }

    pub fn signed_in(&self, secret: String, next: &str) -> Response {
        // Any `next` but a plain local path could lead to another site.
        let is_local = next.starts_with('/')
            && !next.starts_with("//")
            && next.bytes().all(|c| c.is_ascii_graphic() && c != b'\\');
        let jar = CookieJar::new().add(self.cookie(COOKIE, secret));
        (jar, Redirect::to(if is_local { next } else { "/" })).into_response()
    }
}

fn login_form(
    gateway: &Gateway,
    status: StatusCode,
    problem: Option<&str>,
    next: &str,
) -> Response {
    let sso_url = gateway.provider.as_ref().map(|_| {
        let next: String = url::form_urlencoded::byte_serialize(next.as_bytes()).collect();
        format!("/login/sso?next={next}")
    });
    let page = forms::login(problem, next, sso_url.as_deref());
    (status, [(header::WWW_AUTHENTICATE, "Bearer")], Html(page.render(None))).into_response()
}

fn error_response(gateway: &Gateway, error: ApiError, next: &str) -> Response {
    match error.status {
        StatusCode::UNAUTHORIZED => {
            login_form(gateway, error.status, Some(&error.problem.message), next)
        }
        _ => ErrorPage(error).into_response(),
    }
}

async fn authenticate_person(
    gateway: &Gateway,
    auth_method: AuthMethod,
    peer: SocketAddr,
) -> Result<Authenticated, ApiError> {
    let auth = gateway.authenticate(auth_method, peer, "").await?;
    auth.require(&TokenRole::PEOPLE, ACTION)?;
    Ok(auth)
}

impl FromRequestParts<Arc<Gateway>> for PageRequest {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Response> {
        let browser = Browser::from_request_parts(parts, gateway).await?;
        let jar = CookieJar::from_headers(&parts.headers);
        let next = if parts.method == "GET" { parts.uri.to_string() } else { "/".to_owned() };
        let (auth_method, csrf) =
            match (bearer_in(&parts.headers), jar.get(COOKIE).map(Cookie::value)) {
                (Some(token), _) => (AuthMethod::bearer(token), None),
                (None, Some(secret)) => {
                    let csrf = Sha256::new().chain_update("csrf").chain_update(secret).finalize();
                    (AuthMethod::Cookie(secret.into()), Some(hex::encode(csrf)))
                }
                (None, None) => {
                    return Err(login_form(gateway, StatusCode::UNAUTHORIZED, None, &next));
                }
            };
        let auth = authenticate_person(gateway, auth_method, browser.address).await;
        let auth = auth.map_err(|error| error_response(gateway, error, &next))?;
        Ok(Self { viewer: Viewer { caller: auth.caller().clone(), csrf }, auth })
    }
}

/// A link that signs a browser in to the dashboard, as this token.
#[utoipa::path(post, path = api::LOGIN_LINKS, responses((status = OK, body = LoginLink)))]
pub async fn link(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<LoginLink>, ApiError> {
    auth.require(&TokenRole::PEOPLE, ACTION)?;
    let code = new_secret();
    gateway.ledger.open_session(&code, &auth.token.digest, true, LINK_LASTS).await?;
    Ok(Json(LoginLink { path: format!("/login?code={code}") }))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LoginFields {
    code: String,
    token: String,
    next: String,
    csrf: String,
}

pub async fn by_link(
    State(gateway): GatewayState,
    browser: Browser,
    request: Result<PageRequest, Response>,
    Query(LoginFields { code, .. }): Query<LoginFields>,
) -> Result<Response, ErrorPage> {
    if code.is_empty() {
        return Ok(login_form(&gateway, StatusCode::OK, None, "/"));
    }
    let secret = new_secret();
    gateway.rate_limits.admit(Default::default(), browser.address.ip(), "")?;
    if gateway.ledger.exchange_link(&code, &secret, SESSION_LASTS).await? {
        return Ok(browser.signed_in(secret, "/"));
    }
    if request.is_ok() {
        return Ok(Redirect::to("/").into_response());
    }
    let problem = "that link has been used, or is over an hour old";
    Ok(login_form(&gateway, StatusCode::UNAUTHORIZED, Some(problem), "/"))
}

pub async fn by_token(
    State(gateway): GatewayState,
    browser: Browser,
    headers: HeaderMap,
    Form(LoginFields { token, next, .. }): Form<LoginFields>,
) -> Result<Response, ErrorPage> {
    // Another site must not sign the reader in as somebody else.
    let host = &browser.host;
    let is_foreign = match (headers.get("sec-fetch-site"), headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, origin) => origin
            .is_some_and(|origin| !origin.as_bytes().ends_with(format!("://{host}").as_bytes())),
    };
    if is_foreign {
        return Err(ApiError::forbidden("sign in from Berth's own page").into());
    }
    let auth =
        match authenticate_person(&gateway, AuthMethod::bearer(&token), browser.address).await {
            Ok(auth) => auth,
            Err(error) => return Ok(error_response(&gateway, error, &next)),
        };
    let secret = new_secret();
    gateway.ledger.open_session(&secret, &auth.token.digest, false, SESSION_LASTS).await?;
    Ok(browser.signed_in(secret, &next))
}

pub async fn log_out(
    State(gateway): GatewayState,
    jar: CookieJar,
    request: PageRequest,
    Form(LoginFields { csrf, .. }): Form<LoginFields>,
) -> Result<Response, ErrorPage> {
    request.check_csrf(&csrf)?;
    if let AuthMethod::Cookie(secret) = &request.auth.auth_method {
        gateway.ledger.close_session(secret).await?;
    }
    Ok((jar.remove(Cookie::build(COOKIE).path("/")), Redirect::to("/login")).into_response())
}
