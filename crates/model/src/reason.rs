//! Why a pod waits.

use serde::{Deserialize, Serialize};

/// The kind of thing that blocks a pod: the `reason` of its `PodScheduled` condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Cause {
    /// Not looked at yet.
    Queued,
    SchedulingGated,
    UnsupportedConstraint,
    QueueNotFound,
    QueueNotAllowed,
    QueueClosed,
    QueueLimit,
    BindingNotFound,
    GangIncomplete,
    GangDoesNotFit,
    NoNodes,
    NodeMismatch,
    UntoleratedTaint,
    NodesUnavailable,
    InsufficientResources,
    InsufficientGpu,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Reason {
    pub cause: Cause,
    pub message: String,
}

impl Reason {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl std::str::FromStr for Cause {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// "1 node", "2 nodes".
pub fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    let plural = if count == "1" { "" } else { "s" };
    format!("{count} {noun}{plural}")
}
