//! Errors as HTTP responses.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use berth_api::Problem;
use berth_bus::{CallError, Code, Failure};
use berth_model::error::Refusal;

/// Longer than any error message that axum makes.
const MESSAGE_BYTES_MAX: usize = 1 << 16;

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub problem: Box<Problem>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, problem: Box::new(Problem { message: message.to_string(), refusal: None }) }
    }

    pub fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn unauthorized(message: impl ToString) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn unavailable(message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn too_many(message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    pub fn of_code(code: Code, message: impl ToString) -> Self {
        let status = match code {
            Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            Code::Invalid | Code::NoLabel => StatusCode::BAD_REQUEST,
            // A write can only fail to find its staged parts, which a retry stages again.
            Code::NotFound | Code::Unavailable | Code::Busy | Code::Deposed => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, message)
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let status = if refusal.error.forbidden {
            StatusCode::FORBIDDEN
        } else {
            StatusCode::UNPROCESSABLE_ENTITY
        };
        let problem = Problem { message: refusal.to_string(), refusal: Some(refusal) };
        Self { status, problem: Box::new(problem) }
    }
}

impl From<berth_ledger::Error> for ApiError {
    fn from(error: berth_ledger::Error) -> Self {
        let failure = Failure::from(error);
        Self::of_code(failure.code(), failure.message)
    }
}

impl From<CallError> for ApiError {
    fn from(error: CallError) -> Self {
        Self::of_code(error.code(), error)
    }
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        let code = match error.status {
            StatusCode::NOT_FOUND => Code::NotFound,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            status if status.is_client_error() => Code::Invalid,
            _ => Code::Internal,
        };
        Self::new(code, error.problem.message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        if self.status.is_server_error() {
            berth_runtime::trace::Span::current().fail(&self.problem.message);
        }
        let mut response = (self.status, Json(self.problem)).into_response();
        let extra_header = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some((header::RETRY_AFTER, "1"))
            }
            _ => None,
        };
        if let Some((name, value)) = extra_header {
            response.headers_mut().insert(name, header::HeaderValue::from_static(value));
        }
        response
    }
}

/// Turns the errors that axum makes, such as for a bad query or method, into a [`Problem`] too.
pub async fn as_problem(response: Response) -> Response {
    let is_json =
        response.headers().get(header::CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let (head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, MESSAGE_BYTES_MAX).await.unwrap_or_default();
    let message = if text.is_empty() {
        head.status.to_string()
    } else {
        String::from_utf8_lossy(&text).into_owned()
    };
    let mut response = ApiError::new(head.status, message).into_response();
    if let Some(allowed) = head.headers.get(header::ALLOW) {
        response.headers_mut().insert(header::ALLOW, allowed.clone());
    }
    response
}
