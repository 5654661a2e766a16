//! When work that has stopped is run again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::is_default;

/// The same as Kubernetes has for a Job whose pods fail.
const BACKOFF_MIN: Duration = Duration::from_secs(10);
const BACKOFF_MAX: Duration = Duration::from_secs(360);

/// The pause before a retry that follows `earlier` others. The first has none, since the rest of a
/// gang would sit idle meanwhile.
pub fn backoff(earlier: u32) -> Option<Duration> {
    let doublings = earlier.checked_sub(1)?;
    Some((BACKOFF_MIN * (1 << doublings.min(16))).min(BACKOFF_MAX))
}

/// What follows the end of a pod's run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryPolicy {
    /// How many failures are followed by another run.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub requeue: Requeue,
    /// Its success ends its gang.
    #[serde(skip_serializing_if = "is_default")]
    pub leads_gang: bool,
}

/// When a pod returns to its queue with no failure counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Requeue {
    Never,
    #[default]
    OnEviction,
    OnEvictionOrTimeLimit,
}

/// One rule of a Job's `podFailurePolicy`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailureRule {
    pub action: FailureAction,
    /// `None` for any container.
    pub container: Option<String>,
    pub exit_codes: Vec<i32>,
    /// The rule is for every code but those listed.
    pub is_negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureAction {
    FailJob,
    FailIndex,
    Ignore,
    Count,
}

impl FailureRule {
    /// As on Kubernetes, no rule matches a container that succeeded.
    pub fn matches(&self, container: &str, code: i32) -> bool {
        code != 0
            && self.container.as_ref().is_none_or(|name| name == container)
            && self.exit_codes.contains(&code) != self.is_negated
    }
}
