//! Who is looking. A page takes the bearer token, or a cookie that stands for one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{ConnectInfo, FromRequestParts, Query, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{Html, IntoResponse, Redirect, Response};
use axum::{Extension, Form, Json};
use axum_extra::extract::cookie::{Cookie, CookieJar, SameSite};
use berth_dashboard::{Viewer, forms};
use berth_model::TokenRole;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Problem;
use crate::api::{self, SignInLink};
use crate::auth::{Proof, Session, bearer_in};
use crate::error::ApiError;
use crate::listen::IsTls;
use crate::{Gateway, Shared};

const COOKIE: &str = "berth_session";
const SESSION_LASTS: Duration = Duration::from_secs(7 * 24 * 3600);
const LINK_LASTS: Duration = Duration::from_secs(3600);
const DEED: &str = "see the dashboard";

pub struct Visit {
    pub session: Session,
    pub viewer: Viewer,
}

impl Visit {
    /// For each form that is posted.
    pub fn check(&self, csrf: &str) -> Result<(), ApiError> {
        match self
            .viewer
            .csrf
            .as_ref()
            .is_none_or(|own| Sha256::digest(own) == Sha256::digest(csrf))
        {
            true => Ok(()),
            false => Err(ApiError::forbidden(
                "the form is not from a page of this sign-in; load the page again",
            )),
        }
    }
}

fn asking(status: StatusCode, problem: Option<&str>, next: &str) -> Response {
    (
        status,
        [(header::WWW_AUTHENTICATE, "Bearer")],
        Html(forms::sign_in(problem, next).render(None)),
    )
        .into_response()
}

fn refusal(error: ApiError, next: &str) -> Response {
    match error.status {
        StatusCode::UNAUTHORIZED => asking(error.status, Some(&error.problem.message), next),
        _ => Problem(error).into_response(),
    }
}

async fn admit(
    gateway: &Gateway,
    secret: &str,
    proof: Proof,
    peer: SocketAddr,
) -> Result<Session, ApiError> {
    let session = gateway.authenticate(secret, proof, peer, "").await?;
    session.require(&TokenRole::PEOPLE, DEED)?;
    Ok(session)
}

impl FromRequestParts<Arc<Gateway>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Response> {
        let ConnectInfo(peer) = ConnectInfo::from_request_parts(parts, gateway)
            .await
            .map_err(IntoResponse::into_response)?;
        let (jar, next) = (
            CookieJar::from_headers(&parts.headers),
            if parts.method == "GET" { parts.uri.to_string() } else { "/".to_owned() },
        );
        let (secret, proof) = match (bearer_in(&parts.headers), jar.get(COOKIE)) {
            (Some(token), _) => (token, Proof::Token),
            (None, Some(cookie)) => (cookie.value(), Proof::Cookie),
            (None, None) => return Err(asking(StatusCode::UNAUTHORIZED, None, &next)),
        };
        let session =
            admit(gateway, secret, proof, peer).await.map_err(|error| refusal(error, &next))?;
        let csrf = (proof == Proof::Cookie).then(|| {
            hex::encode(Sha256::new().chain_update("csrf").chain_update(secret).finalize())
        });
        Ok(Self { viewer: Viewer { caller: session.caller().clone(), csrf }, session })
    }
}

fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

fn signed_in(secret: String, (is_tls, headers): (bool, &HeaderMap), next: &str) -> Response {
    let is_secure = is_tls || headers.get("x-forwarded-proto").is_some_and(|own| own == "https");
    let cookie = Cookie::build((COOKIE, secret))
        .path("/")
        .http_only(true)
        .same_site(SameSite::Lax)
        .secure(is_secure);
    // Anything else could lead to another site.
    let is_own = next.starts_with('/')
        && !next.starts_with("//")
        && next.bytes().all(|c| c.is_ascii_graphic() && c != b'\\');
    (CookieJar::new().add(cookie), Redirect::to(if is_own { next } else { "/" })).into_response()
}

/// A link that signs a browser in to the dashboard, as this token.
#[utoipa::path(post, path = api::SIGN_IN_LINKS, responses((status = OK, body = SignInLink)))]
pub async fn link(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
) -> Result<Json<SignInLink>, ApiError> {
    session.require(&TokenRole::PEOPLE, DEED)?;
    let code = new_secret();
    gateway.ledger.open_session(&code, &session.secret, true, LINK_LASTS).await?;
    Ok(Json(SignInLink { path: format!("/login?code={code}") }))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Given {
    code: String,
    token: String,
    next: String,
    csrf: String,
}

pub async fn by_link(
    State(gateway): Shared,
    (ConnectInfo(peer), tls, headers): (
        ConnectInfo<SocketAddr>,
        Option<Extension<IsTls>>,
        HeaderMap,
    ),
    visit: Result<Visit, Response>,
    Query(Given { code, .. }): Query<Given>,
) -> Result<Response, Problem> {
    if code.is_empty() {
        return Ok(asking(StatusCode::OK, None, "/"));
    }
    let secret = new_secret();
    gateway.rates.admit(Default::default(), peer.ip(), "")?;
    Ok(match gateway.ledger.exchange_link(&code, &secret, SESSION_LASTS).await? {
        true => signed_in(secret, (tls.is_some(), &headers), "/"),
        false if visit.is_ok() => Redirect::to("/").into_response(),
        false => asking(
            StatusCode::UNAUTHORIZED,
            Some("that link has been used, or is over an hour old"),
            "/",
        ),
    })
}

pub async fn by_token(
    State(gateway): Shared,
    (ConnectInfo(peer), tls, headers): (
        ConnectInfo<SocketAddr>,
        Option<Extension<IsTls>>,
        HeaderMap,
    ),
    Form(Given { token, next, .. }): Form<Given>,
) -> Result<Response, Problem> {
    // Another site must not sign the reader in as somebody else.
    let host = headers.get(header::HOST).and_then(|own| own.to_str().ok()).unwrap_or_default();
    let is_foreign = match (headers.get("sec-fetch-site"), headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, origin) => {
            origin.is_some_and(|own| !own.as_bytes().ends_with(format!("://{host}").as_bytes()))
        }
    };
    if is_foreign {
        return Err(ApiError::forbidden("sign in from Berth's own page").into());
    }
    let (session, secret) = (admit(&gateway, &token, Proof::Token, peer).await, new_secret());
    match session {
        Ok(session) => {
            gateway.ledger.open_session(&secret, &session.secret, false, SESSION_LASTS).await?
        }
        Err(error) => return Ok(refusal(error, &next)),
    }
    Ok(signed_in(secret, (tls.is_some(), &headers), &next))
}

pub async fn out(
    State(gateway): Shared,
    jar: CookieJar,
    visit: Visit,
    Form(Given { csrf, .. }): Form<Given>,
) -> Result<Response, Problem> {
    visit.check(&csrf)?;
    gateway.ledger.close_session(&visit.session.secret).await?;
    Ok((jar.remove(Cookie::build(COOKIE).path("/")), Redirect::to("/login")).into_response())
}
