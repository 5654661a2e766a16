//! Jobs and their progress.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::gates::Gates;
use crate::indexes::Indexes;
use crate::is_default;
use crate::names;
use crate::pod::{Outcome, PodDraft};
use crate::queue::BindingSpec;
use crate::retries::FailureRule;
use crate::text::sanitize;
use crate::time::{Timestamp, as_optional_millis};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub completions: u32,
    pub parallelism: u32,
    /// The Job fails after more pod failures than this.
    pub backoff_limit: u32,
    /// An index fails for good after more failures than this, and the others go on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backoff_limit_per_index: Option<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub max_failed_indexes: Option<u32>,
    /// The first that matches a failed pod decides.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failure_rules: Vec<FailureRule>,
    /// As many as `completions`. Empty if they count from 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub indexes: Indexes,
    /// As submitted. [`JobProgress::gates`] has what is left of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gates: Gates,
    pub suspended: bool,
    /// The Job fails this long after being submitted or last resumed.
    #[serde(
        skip_serializing_if = "Option::is_none",
        rename = "deadline_millis",
        default,
        with = "as_optional_millis"
    )]
    pub deadline: Option<Duration>,
    /// Set if the Job had already finished when submitted.
    #[serde(default)]
    pub outcome: Option<Outcome>,
    pub pod: PodDraft,
    /// The template as a Pod.
    pub pod_manifest: Box<RawValue>,
    /// Set if a label names the Job's queue.
    pub binding: Option<ImpliedBinding>,
}

impl JobSpec {
    /// How many pods the Job runs at once.
    pub fn max_active(&self) -> u32 {
        if self.suspended || self.outcome.is_some() {
            0
        } else {
            self.parallelism.min(self.completions)
        }
    }
}

/// A QueueBinding that no document declares, but that the labels of a Job or pod imply.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImpliedBinding {
    pub name: String,
    pub spec: BindingSpec,
    pub manifest: Box<RawValue>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobProgress {
    /// Pods that wait or run.
    pub active: u32,
    pub succeeded: u32,
    pub failed: u32,
    /// How many indexes have been started.
    pub next_index: u32,
    /// Indexes whose pod failed or was deleted.
    #[serde(rename = "again")]
    pub retry_indexes: BTreeSet<u32>,
    /// How often each index that has yet to succeed has failed.
    #[serde(skip_serializing_if = "is_default")]
    pub failures: BTreeMap<u32, u32>,
    /// The retries since a pod last succeeded. Pods that fail during one pause count as one.
    #[serde(skip_serializing_if = "is_default")]
    pub retries: u32,
    /// During a back-off, when the Job may create pods again.
    #[serde(skip_serializing_if = "is_default")]
    pub retry_at: Option<Timestamp>,
    /// When the Job was submitted or last resumed.
    #[serde(skip_serializing_if = "is_default")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default", rename = "is_overdue")]
    pub deadline_exceeded: bool,
    /// The Job creates no pods until these are open.
    #[serde(skip_serializing_if = "is_default")]
    pub gates: Gates,
    /// The indexes that are not run again.
    #[serde(skip_serializing_if = "is_default")]
    pub failed_indexes: Indexes,
    /// With `backoffLimitPerIndex`, the indexes that back off, and until when.
    #[serde(skip_serializing_if = "is_default")]
    pub paused_indexes: BTreeMap<u32, Timestamp>,
    /// A reason and a message, if the Job was failed other than by a count or its deadline.
    #[serde(skip_serializing_if = "is_default")]
    pub failure: Option<(String, String)>,
}

impl JobProgress {
    /// When the Job will fail, unless it ends before.
    pub fn deadline(&self, job: &JobSpec) -> Option<Timestamp> {
        let deadline = self.started_at? + job.deadline?;
        self.outcome(job).is_none().then_some(deadline)
    }

    /// A reason and a message, once the Job has failed.
    pub fn cause_of_failure(&self, job: &JobSpec) -> Option<(String, String)> {
        let lost = self.failed_indexes.count();
        let is_gang_short = job
            .binding
            .as_ref()
            .is_some_and(|binding| binding.spec.min_member > job.completions.saturating_sub(lost));
        let indexes = || {
            let noun = if lost == 1 { "index" } else { "indexes" };
            format!("{noun} {} failed", sanitize(&self.failed_indexes.to_string()))
        };
        let (reason, message) = if self.failure.is_some() {
            return self.failure.clone();
        } else if self.deadline_exceeded {
            (names::DEADLINE_EXCEEDED, "its Job ran past its activeDeadlineSeconds".to_owned())
        } else if self.failed > job.backoff_limit {
            let message = format!("more pods failed than its backoffLimit, {}", job.backoff_limit);
            ("BackoffLimitExceeded", message)
        } else if job.max_failed_indexes.is_some_and(|most| lost > most) {
            ("MaxFailedIndexesExceeded", indexes())
        } else if lost > 0 && (self.succeeded + lost >= job.completions || is_gang_short) {
            ("FailedIndexes", indexes())
        } else {
            return None;
        };
        Some((reason.to_owned(), message))
    }

    /// The Job's outcome, once its last pod has stopped too.
    pub fn final_outcome(&self, job: &JobSpec) -> Option<Outcome> {
        self.outcome(job).filter(|_| self.active == 0)
    }

    pub fn outcome(&self, job: &JobSpec) -> Option<Outcome> {
        job.outcome
            .or(self.cause_of_failure(job).map(|_| Outcome::Failed))
            .or((self.succeeded >= job.completions).then_some(Outcome::Succeeded))
    }
}
