//! What keeps a pod or a Job from being scheduled for now: other jobs, a hold, a throttle or a time.

use serde::{Deserialize, Serialize};

use crate::outcome::Outcome;
use crate::reason::{Cause, Reason};
use crate::time::Timestamp;
use crate::{is_default, names};

/// More names than this are counted in a reason, and not listed.
const NAMES_SHOWN: usize = 3;

/// What another job must do first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Condition {
    /// Also met by a job that ends unstarted.
    Start,
    End,
    Success,
    Failure,
}

impl Condition {
    pub const ALL: [Self; 4] = [Self::Success, Self::End, Self::Failure, Self::Start];

    pub fn annotation(self) -> &'static str {
        match self {
            Self::Start => names::AFTER_START,
            Self::End => names::AFTER_ANY,
            Self::Success => names::AFTER,
            Self::Failure => names::AFTER_FAILURE,
        }
    }

    fn verb(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::End => "end",
            Self::Success => "succeed",
            Self::Failure => "fail",
        }
    }

    fn is_met_by(self, outcome: Option<Outcome>) -> bool {
        match self {
            Self::Start | Self::End => true,
            Self::Success => outcome == Some(Outcome::Succeeded),
            Self::Failure => outcome == Some(Outcome::Failed),
        }
    }
}

/// On a job of the same namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Dependency {
    pub name: String,
    pub condition: Condition,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gates {
    /// Those that are still open. A job whose start is awaited has no other.
    #[serde(skip_serializing_if = "is_default")]
    pub dependencies: Vec<Dependency>,
    /// One dependency that is met is enough.
    #[serde(skip_serializing_if = "is_default")]
    pub needs_any: bool,
    /// It waits, and does not fail, once its dependencies can no longer be met.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_waiting: bool,
    /// Why they can no longer be met.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_dependency: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub is_held: bool,
    /// Its array runs as many earlier tasks as it may.
    #[serde(skip_serializing_if = "is_default")]
    pub is_throttled: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub begin_at: Option<Timestamp>,
    /// The end of a pod's back-off.
    #[serde(skip_serializing_if = "is_default")]
    pub retry_at: Option<Timestamp>,
    /// The pod has given way for idling. It may start again, but evicts nobody to do so.
    #[serde(skip_serializing_if = "is_default")]
    pub was_idle: bool,
}

impl Gates {
    /// False if that changes nothing.
    pub fn set_held(&mut self, is_held: bool) -> bool {
        std::mem::replace(&mut self.is_held, is_held) != is_held
    }

    pub fn are_open(&self) -> bool {
        self.reason().is_none()
    }

    /// When the clock next opens one of the gates.
    pub fn due_at(&self) -> Option<Timestamp> {
        self.begin_at.into_iter().chain(self.retry_at).min()
    }

    /// `None` if the gates are open.
    pub fn reason(&self) -> Option<Reason> {
        if self.is_held {
            Some(Reason::new(Cause::Held, "it is held, until `berth release`"))
        } else if let Some(message) = &self.failed_dependency {
            Some(Reason::new(Cause::DependencyNeverSatisfied, message))
        } else if !self.dependencies.is_empty() {
            Some(Reason::new(Cause::Dependency, format!("it needs {}", self.awaited())))
        } else if self.begin_at.is_some() {
            Some(Reason::new(Cause::BeginTime, "the time at which it may begin has not come"))
        } else if self.is_throttled {
            Some(Reason::new(Cause::Throttled, "its array runs as many tasks as it may"))
        } else {
            let message = "it has failed, and is run again after a pause";
            self.retry_at.map(|_| Reason::new(Cause::BackOff, message))
        }
    }

    fn awaited(&self) -> String {
        let describe =
            |Dependency { name, condition }: &Dependency| format!("{name} to {}", condition.verb());
        let mut awaited = Vec::from_iter(self.dependencies.iter().take(NAMES_SHOWN).map(describe));
        if self.dependencies.len() > NAMES_SHOWN {
            awaited.push(format!("{} more", self.dependencies.len() - NAMES_SHOWN));
        }
        awaited.join(if self.needs_any { ", or " } else { ", and " })
    }

    /// The job `name` has ended, or with no outcome has started or was deleted. The error says why
    /// the gates can now never open.
    pub fn end_dependency(&mut self, name: &str, outcome: Option<Outcome>) -> Result<(), String> {
        let ended = self.dependencies.extract_if(.., |other| other.name == name);
        let (met, unmet): (Vec<_>, Vec<_>) =
            ended.partition(|ended| ended.condition.is_met_by(outcome));
        if self.needs_any && !met.is_empty() {
            self.dependencies.clear();
            return Ok(());
        }
        let has_other_chances = self.needs_any && !self.dependencies.is_empty();
        let Some(unmet) = unmet.first().filter(|_| !has_other_chances) else { return Ok(()) };
        let message = match outcome {
            Some(_) => {
                format!("it was to run after {name}, which did not {}", unmet.condition.verb())
            }
            None => format!("it was to run after {name}, which was deleted"),
        };
        if !self.keeps_waiting {
            return Err(message);
        }
        self.failed_dependency.get_or_insert(message);
        Ok(())
    }
}
