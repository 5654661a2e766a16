//! The reply to a request that failed.

use berth_runtime::failure::{Classify, FailureKind};

use crate::{Code, Failure};

impl Failure {
    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code: code.into(), message: message.to_string() }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(Code::Invalid, message)
    }
}

impl<E: Classify> From<E> for Failure {
    fn from(error: E) -> Self {
        from_error(error.kind(), &error)
    }
}

/// Internal errors are also logged, since the caller can do nothing about them.
fn from_error(kind: FailureKind, error: &(dyn std::error::Error + 'static)) -> Failure {
    let message = berth_runtime::describe(error);
    let code = match kind {
        FailureKind::Invalid => Code::Invalid,
        FailureKind::NotFound => Code::NotFound,
        FailureKind::Deposed => Code::Deposed,
        FailureKind::Busy => Code::Busy,
        FailureKind::Unavailable => Code::Unavailable,
        FailureKind::Internal => {
            tracing::error!("{message}");
            Code::Internal
        }
    };
    Failure::new(code, message)
}
