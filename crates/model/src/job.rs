//! Jobs, and which of their pods should exist.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{BindingSpec, Outcome, PodDraft};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub completions: u32,
    pub parallelism: u32,
    /// It gives up after more failures than this.
    pub backoff_limit: u32,
    pub suspended: bool,
    /// Set if it had already finished when it was submitted.
    #[serde(default)]
    pub outcome: Option<Outcome>,
    pub pod: PodDraft,
    /// The template as a Pod.
    pub pod_manifest: Box<RawValue>,
    /// Set if a label names its queue.
    pub binding: Option<JobBinding>,
}

impl JobSpec {
    /// How many pods it runs at once.
    pub fn width(&self) -> u32 {
        if self.suspended || self.outcome.is_some() {
            0
        } else {
            self.parallelism.min(self.completions)
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobBinding {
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
    next_index: u32,
    /// Indexes whose pod failed or was deleted.
    again: BTreeSet<u32>,
}

impl JobProgress {
    /// An active pod finished, or with no outcome was deleted.
    pub fn pod_ended(&mut self, index: u32, outcome: Option<Outcome>) {
        self.active = self.active.saturating_sub(1);
        self.succeeded += u32::from(outcome == Some(Outcome::Succeeded));
        self.failed += u32::from(outcome == Some(Outcome::Failed));
        if outcome != Some(Outcome::Succeeded) {
            self.again.insert(index);
        }
    }

    /// The indexes of the pods to create now, which from here on count as active.
    pub fn start(&mut self, job: &JobSpec) -> Vec<u32> {
        let mut indexes = Vec::new();
        while self.active < job.width() && self.failed <= job.backoff_limit {
            if let Some(index) = self.again.pop_first() {
                indexes.push(index);
            } else if self.next_index < job.completions {
                indexes.push(self.next_index);
                self.next_index += 1;
            } else {
                break;
            }
            self.active += 1;
        }
        indexes
    }

    pub fn outcome(&self, job: &JobSpec) -> Option<Outcome> {
        job.outcome
            .or((self.failed > job.backoff_limit).then_some(Outcome::Failed))
            .or((self.succeeded >= job.completions).then_some(Outcome::Succeeded))
    }
}

/// `JOB-INDEX`, or if that name has been found taken `clashes` times, `JOB-INDEX-rN`.
pub fn job_pod_name(job: &str, index: u32, clashes: u32) -> String {
    match clashes {
        0 => format!("{job}-{index}"),
        _ => format!("{job}-{index}-r{clashes}"),
    }
}
