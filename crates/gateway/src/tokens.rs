//! Making, listing, revoking and resuming tokens.

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_api::{self as api, NewToken, Token};
use berth_ledger::ADMIN_TOKEN_NAME;
use berth_manifest::{check_name, check_short_name};
use berth_model::access::{Caller, TokenRole};
use berth_model::accounts::{check_account, check_login};
use berth_model::error::FieldError;
use berth_model::limits;

use crate::GatewayState;
use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::login::username_in;

/// Begins every token, so that a scanner for leaked secrets can recognise one.
const PREFIX: &str = "berth_";

fn token_body(token: &berth_ledger::Token) -> Token {
    let state = match token {
        _ if token.is_revoked => "revoked",
        _ if token.is_expired => "expired",
        _ if token.is_suspended => "suspended",
        _ => "active",
    };
    Token {
        caller: token.caller.clone(),
        state: state.to_owned(),
        created: token.created.clone(),
        expires: token.expires.clone(),
        secret: None,
    }
}

fn require_administrator(auth: &Authenticated) -> Result<&str, ApiError> {
    Ok(&auth.require(&[TokenRole::Administrator], "manage tokens")?.name)
}

fn check(new: &NewToken) -> Result<(), FieldError> {
    check_name("name", &new.name)?;
    for namespace in &new.namespaces {
        check_short_name("namespaces", namespace)?;
    }
    for queue in &new.queues {
        check_name("queues", queue)?;
    }
    if let Some(node) = &new.node {
        check_name("node", node)?;
    }
    if let Some(account) = &new.user {
        check_account(account).map_err(|cause| FieldError::new("user", cause))?;
    }
    let is_user = new.role == TokenRole::User;
    let is_node = new.role == TokenRole::Node;
    let lifetimes = 1..=limits::DURATION.as_secs();
    let checks = [
        (is_user && new.namespaces.is_empty(), "namespaces", "the role user needs at least one"),
        (
            !(is_user || new.role == TokenRole::Viewer || new.namespaces.is_empty()),
            "namespaces",
            "can be set only for the roles user and viewer",
        ),
        (!is_user && !new.queues.is_empty(), "queues", "only a user has any"),
        (
            new.user.is_some() && !is_user && new.role != TokenRole::Administrator,
            "user",
            "only a user or an administrator runs work",
        ),
        (is_node != new.node.is_some(), "node", "is given for the role node, and for no other"),
        (
            new.expires_in_seconds.is_some_and(|seconds| !lifetimes.contains(&seconds)),
            "expiresInSeconds",
            "must be 1 second to 100 years",
        ),
    ];
    checks
        .into_iter()
        .find(|(is_wrong, ..)| *is_wrong)
        .map_or(Ok(()), |(_, field, cause)| Err(FieldError::new(field, cause)))
}

fn check_not_admin(name: &str) -> Result<(), ApiError> {
    let message =
        "the token \"admin\" comes from the gateway's setting admin_token; change it there";
    if name == ADMIN_TOKEN_NAME {
        Err(ApiError::new(StatusCode::CONFLICT, message))
    } else {
        Ok(())
    }
}

/// Makes a token. Its secret is in this answer, and is kept nowhere.
#[utoipa::path(post, path = api::TOKENS, operation_id = "create_token", responses((status = OK, body = Token)))]
pub async fn create(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Json(new): Json<NewToken>,
) -> Result<Json<Token>, ApiError> {
    let actor = require_administrator(&auth)?;
    check(&new).map_err(|error| ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, error))?;
    check_not_admin(&new.name)?;
    let NewToken { name, role, namespaces, queues, node, user, expires_in_seconds } = new;
    let caller = Caller { name, role, namespaces, queues, node, account: user };
    let secret = format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()));
    let created = gateway
        .ledger
        .create_token(actor, &caller, &secret, expires_in_seconds.map(Duration::from_secs))
        .await?;
    let taken = || {
        ApiError::new(
            StatusCode::CONFLICT,
            format!(
                "a token named {:?} is active; revoke it first, or choose another name",
                caller.name
            ),
        )
    };
    let token = token_body(&created.ok_or_else(taken)?);
    tracing::info!(by = actor, name = caller.name, role = role.name(), "token created");
    Ok(Json(Token { secret: Some(secret), ..token }))
}

/// Every token, without its secret.
#[utoipa::path(get, path = api::TOKENS, operation_id = "list_tokens", responses((status = OK, body = Vec<Token>)))]
pub async fn list(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<Vec<Token>>, ApiError> {
    require_administrator(&auth)?;
    Ok(Json(gateway.ledger.tokens().await?.iter().map(token_body).collect()))
}

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct RevokeOptions {
    /// Let another person sign in under this name, and have its namespace and its files.
    #[serde(default)]
    release: bool,
}

/// Revokes a token, at once and on every gateway. Its watches end within a second or two.
#[utoipa::path(delete, path = "/v1/tokens/{name}", operation_id = "revoke_token", params(RevokeOptions), responses((status = OK, body = Token)))]
pub async fn revoke(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path(name): Path<String>,
    Query(RevokeOptions { release }): Query<RevokeOptions>,
) -> Result<Json<Token>, ApiError> {
    let actor = require_administrator(&auth)?;
    if username_in(&name).is_none_or(|username| check_login(username).is_err()) {
        check_name("name", &name).map_err(ApiError::bad_request)?;
    }
    check_not_admin(&name)?;
    let revoked = gateway.ledger.revoke_token(actor, &name).await?;
    let token =
        revoked.ok_or_else(|| ApiError::not_found(format!("no token is named {name:?}")))?;
    gateway.revocations.sync(&gateway.ledger).await?;
    if release {
        gateway.ledger.release_name(&name).await?;
    }
    tracing::info!(by = actor, name, release, "token revoked");
    Ok(Json(token_body(&token)))
}

/// Lets the tokens that a restore suspended work again, and gives them.
#[utoipa::path(post, path = api::RESUMED_TOKENS, operation_id = "resume_tokens", responses((status = OK, body = Vec<Token>)))]
pub async fn resume(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
) -> Result<Json<Vec<Token>>, ApiError> {
    let resumed = gateway.ledger.resume_tokens(require_administrator(&auth)?).await?;
    Ok(Json(resumed.iter().map(token_body).collect()))
}

/// The token that makes this call.
#[utoipa::path(get, path = api::WHOAMI, responses((status = OK, body = Token)))]
pub async fn whoami(Extension(auth): Extension<Authenticated>) -> Json<Token> {
    Json(token_body(&auth.token))
}
