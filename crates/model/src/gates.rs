//! What keeps a pod or a Job from being scheduled for now: other jobs, a hold, or a back-off.

use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::outcome::Outcome;
use crate::reason::{Cause, Reason};
use crate::time::Timestamp;

/// More names than this are counted in a reason, and not listed.
const NAMES_SHOWN: usize = 3;

/// A job of the same namespace that must end first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dependency {
    pub name: String,
    pub needs_success: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gates {
    /// Those that have yet to end.
    #[serde(skip_serializing_if = "is_default")]
    pub dependencies: Vec<Dependency>,
    #[serde(skip_serializing_if = "is_default")]
    pub is_held: bool,
    /// The end of a pod's back-off.
    #[serde(skip_serializing_if = "is_default")]
    pub retry_at: Option<Timestamp>,
}

impl Gates {
    /// False if that changes nothing.
    pub fn set_held(&mut self, is_held: bool) -> bool {
        std::mem::replace(&mut self.is_held, is_held) != is_held
    }

    pub fn are_open(&self) -> bool {
        is_default(self)
    }

    /// `None` if the gates are open.
    pub fn reason(&self) -> Option<Reason> {
        if self.is_held {
            return Some(Reason::new(Cause::Held, "it is held, until `berth release`"));
        }
        if self.dependencies.is_empty() {
            let message = "it has failed, and is run again after a pause";
            return self.retry_at.map(|_| Reason::new(Cause::BackOff, message));
        }
        let describe = |Dependency { name, needs_success }: &Dependency| {
            format!("{name} to {}", if *needs_success { "succeed" } else { "end" })
        };
        let mut awaited = Vec::from_iter(self.dependencies.iter().take(NAMES_SHOWN).map(describe));
        if self.dependencies.len() > NAMES_SHOWN {
            awaited.push(format!("{} more", self.dependencies.len() - NAMES_SHOWN));
        }
        Some(Reason::new(Cause::Dependency, format!("it needs {}", awaited.join(", and "))))
    }

    /// The job `name` has ended, or with no outcome was deleted. The error says why the gates can
    /// now never open.
    pub fn end_dependency(&mut self, name: &str, outcome: Option<Outcome>) -> Result<(), String> {
        let needs_success =
            self.dependencies.iter().any(|other| other.name == name && other.needs_success);
        self.dependencies.retain(|other| other.name != name);
        match outcome {
            Some(Outcome::Failed) if needs_success => {
                Err(format!("it was to run after {name}, which did not succeed"))
            }
            None if needs_success => Err(format!("it was to run after {name}, which was deleted")),
            _ => Ok(()),
        }
    }
}
