//! Jobs and their progress.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::is_default;
use crate::pod::{Outcome, PodDraft};
use crate::queue::BindingSpec;
use crate::time::{Timestamp, as_optional_millis};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub completions: u32,
    pub parallelism: u32,
    /// The Job fails after more pod failures than this.
    pub backoff_limit: u32,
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
}

impl JobProgress {
    /// When the Job will fail, unless it ends before.
    pub fn deadline(&self, job: &JobSpec) -> Option<Timestamp> {
        let deadline = self.started_at? + job.deadline?;
        self.outcome(job).is_none().then_some(deadline)
    }

    fn has_failed(&self, job: &JobSpec) -> bool {
        self.deadline_exceeded || self.failed > job.backoff_limit
    }

    pub fn outcome(&self, job: &JobSpec) -> Option<Outcome> {
        job.outcome
            .or(self.has_failed(job).then_some(Outcome::Failed))
            .or((self.succeeded >= job.completions).then_some(Outcome::Succeeded))
    }
}
