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
use berth_model::access::TokenRole;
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

/// Where a browser calls from, and how, before it is known whose it is.
pub struct Visitor {
    pub address: SocketAddr,
    host: String,
    is_secure: bool,
}

impl FromRequestParts<Arc<Gateway>> for Visitor {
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

impl Visitor {
    /// The gateway, as the browser has it.
    pub fn origin(&self) -> String {
        format!("{}://{}", if self.is_secure { "https" } else { "http" }, self.host)
    }

    pub fn cookie(&self, name: &'static str, value: String) -> Cookie<'static> {
        let cookie = Cookie::build((name, value)).path("/").http_only(true);
        cookie.same_site(SameSite::Lax).secure(self.is_secure).build()
    }

    pub fn signed_in(&self, secret: String, next: &str) -> Response {
        // Anything else could lead to another site.
        let is_own = next.starts_with('/')
            && !next.starts_with("//")
            && next.bytes().all(|c| c.is_ascii_graphic() && c != b'\\');
        let jar = CookieJar::new().add(self.cookie(COOKIE, secret));
        (jar, Redirect::to(if is_own { next } else { "/" })).into_response()
    }
}

fn asking(gateway: &Gateway, status: StatusCode, problem: Option<&str>, next: &str) -> Response {
    let sign_on = gateway.provider.as_ref().map(|_| {
        let next: String = url::form_urlencoded::byte_serialize(next.as_bytes()).collect();
        format!("/login/sso?next={next}")
    });
    let page = forms::sign_in(problem, next, sign_on.as_deref());
    (status, [(header::WWW_AUTHENTICATE, "Bearer")], Html(page.render(None))).into_response()
}

fn refusal(gateway: &Gateway, error: ApiError, next: &str) -> Response {
    match error.status {
        StatusCode::UNAUTHORIZED => {
            asking(gateway, error.status, Some(&error.problem.message), next)
        }
        _ => Problem(error).into_response(),
    }
}

async fn admit(gateway: &Gateway, proof: Proof, peer: SocketAddr) -> Result<Session, ApiError> {
    let session = gateway.authenticate(proof, peer, "").await?;
    session.require(&TokenRole::PEOPLE, DEED)?;
    Ok(session)
}

impl FromRequestParts<Arc<Gateway>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        gateway: &Arc<Gateway>,
    ) -> Result<Self, Response> {
        let visitor = Visitor::from_request_parts(parts, gateway).await?;
        let jar = CookieJar::from_headers(&parts.headers);
        let next = if parts.method == "GET" { parts.uri.to_string() } else { "/".to_owned() };
        let (proof, csrf) = match (bearer_in(&parts.headers), jar.get(COOKIE).map(Cookie::value)) {
            (Some(token), _) => (Proof::bearer(token), None),
            (None, Some(secret)) => {
                let csrf = Sha256::new().chain_update("csrf").chain_update(secret).finalize();
                (Proof::Cookie(secret.into()), Some(hex::encode(csrf)))
            }
            (None, None) => return Err(asking(gateway, StatusCode::UNAUTHORIZED, None, &next)),
        };
        let session = admit(gateway, proof, visitor.address).await;
        let session = session.map_err(|error| refusal(gateway, error, &next))?;
        Ok(Self { viewer: Viewer { caller: session.caller().clone(), csrf }, session })
    }
}

pub fn new_secret() -> String {
    hex::encode(rand::random::<[u8; 24]>())
}

/// A link that signs a browser in to the dashboard, as this token.
#[utoipa::path(post, path = api::SIGN_IN_LINKS, responses((status = OK, body = SignInLink)))]
pub async fn link(
    State(gateway): Shared,
    Extension(session): Extension<Session>,
) -> Result<Json<SignInLink>, ApiError> {
    session.require(&TokenRole::PEOPLE, DEED)?;
    let code = new_secret();
    gateway.ledger.open_session(&code, &session.token.digest, true, LINK_LASTS).await?;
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
    visitor: Visitor,
    visit: Result<Visit, Response>,
    Query(Given { code, .. }): Query<Given>,
) -> Result<Response, Problem> {
    if code.is_empty() {
        return Ok(asking(&gateway, StatusCode::OK, None, "/"));
    }
    let secret = new_secret();
    gateway.rates.admit(Default::default(), visitor.address.ip(), "")?;
    Ok(match gateway.ledger.exchange_link(&code, &secret, SESSION_LASTS).await? {
        true => visitor.signed_in(secret, "/"),
        false if visit.is_ok() => Redirect::to("/").into_response(),
        false => asking(
            &gateway,
            StatusCode::UNAUTHORIZED,
            Some("that link has been used, or is over an hour old"),
            "/",
        ),
    })
}

pub async fn by_token(
    State(gateway): Shared,
    visitor: Visitor,
    headers: HeaderMap,
    Form(Given { token, next, .. }): Form<Given>,
) -> Result<Response, Problem> {
    // Another site must not sign the reader in as somebody else.
    let host = &visitor.host;
    let is_foreign = match (headers.get("sec-fetch-site"), headers.get(header::ORIGIN)) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, origin) => {
            origin.is_some_and(|own| !own.as_bytes().ends_with(format!("://{host}").as_bytes()))
        }
    };
    if is_foreign {
        return Err(ApiError::forbidden("sign in from Berth's own page").into());
    }
    let session = match admit(&gateway, Proof::bearer(&token), visitor.address).await {
        Ok(session) => session,
        Err(error) => return Ok(refusal(&gateway, error, &next)),
    };
    let secret = new_secret();
    gateway.ledger.open_session(&secret, &session.token.digest, false, SESSION_LASTS).await?;
    Ok(visitor.signed_in(secret, &next))
}

pub async fn out(
    State(gateway): Shared,
    jar: CookieJar,
    visit: Visit,
    Form(Given { csrf, .. }): Form<Given>,
) -> Result<Response, Problem> {
    visit.check(&csrf)?;
    if let Proof::Cookie(secret) = &visit.session.proof {
        gateway.ledger.close_session(secret).await?;
    }
    Ok((jar.remove(Cookie::build(COOKIE).path("/")), Redirect::to("/login")).into_response())
}
