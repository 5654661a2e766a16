//! What an error means to a caller, so that the bus can report the errors of crates that do not
//! import it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The request is wrong, and a retry will not help.
    Invalid,
    NotFound,
    /// The sender is no longer the leader, or no longer its node's agent.
    Deposed,
    /// The request lost to a concurrent write. Retry.
    Busy,
    /// A dependency cannot be reached. The request may have worked, and is safe to repeat.
    Unavailable,
    /// A bug, or data that cannot be read.
    Internal,
}

pub trait Classify: std::error::Error + 'static {
    fn kind(&self) -> FailureKind;
}
