//! Why a command is not carried out.

use berth_model::error::{FieldError, Refusal};

/// A rejected command changes nothing, and its transaction must roll back.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejection {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("the node has not joined, or has been deleted")]
    NotJoined,
    #[error("{0}")]
    OtherAgent(String),
    #[error("another call wrote the same object at the same time")]
    Raced,
}

/// Why Berth's own commands may not change an object.
pub fn mirrored_from_kubernetes() -> FieldError {
    FieldError::new("", "is mirrored from Kubernetes; change it there, as with kubectl")
}
