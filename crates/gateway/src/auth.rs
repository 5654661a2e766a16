//! Who may call, and how often.

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use crate::Shared;
use crate::error::ApiError;

pub async fn require_token(
    State(gateway): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let refuse = |message| ApiError::new(StatusCode::UNAUTHORIZED, message);
    let given = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, token) =
        given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
            refuse("a token is needed: send the header `Authorization: Bearer TOKEN`")
        })?;
    let name = gateway
        .ledger
        .token_name(token.trim())
        .await?
        .ok_or_else(|| refuse("the token is not valid"))?;
    if gateway.rates.check_key(&name).is_err() {
        let message =
            format!("a token may make {} calls a second; slow down", gateway.calls_per_second);
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, message));
    }
    Ok(next.run(request).await)
}
