//! How one attempt at a request can fail.

use std::io::{ErrorKind, Read};

use anyhow::anyhow;
use berth_api::Problem;
use ureq::Body;
use ureq::http::{Response, StatusCode};

pub(crate) enum Failure {
    Transport(ureq::Error),
    Response(StatusCode, Problem),
}

impl Failure {
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Transport(error) if is_tls_error(error) => false,
            Self::Transport(error) => matches!(
                error,
                ureq::Error::Io(_) | ureq::Error::ConnectionFailed | ureq::Error::Protocol(_)
            ),
            Self::Response(status, _) => matches!(status.as_u16(), 429 | 502..=504),
        }
    }

    /// Whether a write that failed in this way may have taken effect all the same.
    pub(crate) fn may_have_committed(&self) -> bool {
        match self {
            Self::Transport(error) if is_tls_error(error) => false,
            Self::Transport(ureq::Error::Io(error)) => error.kind() != ErrorKind::ConnectionRefused,
            Self::Transport(error) => matches!(error, ureq::Error::Protocol(_)),
            Self::Response(status, _) => status.is_server_error(),
        }
    }

    pub(crate) fn explain(self, server: &str, token_origin: &str) -> anyhow::Error {
        match self {
            Self::Transport(error) if is_tls_error(&error) => anyhow!(
                "no secure connection to {server} ({error}); if its certificate has a private authority, pass --ca-file, or the --ca that `berth address` prints"
            ),
            Self::Transport(error) => anyhow!(
                "cannot reach Berth at {server} ({error}); is it running? `berth up` starts it"
            ),
            Self::Response(StatusCode::UNAUTHORIZED, problem) => {
                anyhow!("{server}: {} ({token_origin})", problem.message)
            }
            Self::Response(StatusCode::UNPROCESSABLE_ENTITY, problem) => {
                Refused(problem.message).into()
            }
            Self::Response(_, problem) => anyhow!(problem.message),
        }
    }
}

/// The gateway has refused a request for its content, and has changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

fn is_tls_error(error: &ureq::Error) -> bool {
    matches!(error, ureq::Error::Io(error) if error.kind() == ErrorKind::InvalidData)
}

/// The unread body of a successful response.
pub(crate) fn check_status(response: Result<Response<Body>, ureq::Error>) -> Result<Body, Failure> {
    let (head, body) = response.map_err(Failure::Transport)?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    // A proxy's error page is no `Problem`.
    let problem = serde_json::from_slice(&read_all(body)?).unwrap_or_else(|_| Problem {
        message: format!("the server answered {}", head.status),
        refusal: None,
    });
    Err(Failure::Response(head.status, problem))
}

/// The whole body of a successful response.
pub(crate) fn body_of(response: Result<Response<Body>, ureq::Error>) -> Result<Vec<u8>, Failure> {
    read_all(check_status(response)?)
}

pub(crate) fn read_all(body: Body) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    body.into_reader().read_to_end(&mut bytes).map_err(|error| Failure::Transport(error.into()))?;
    Ok(bytes)
}
