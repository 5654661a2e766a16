//! Jobs, and which of their pods should exist.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::pod::{Outcome, PodDraft};
use crate::queue::BindingSpec;
use crate::time::Timestamp;
use crate::is_default;

/// Kubernetes' own, for a Job whose pods fail.
const BACKOFF_MIN: Millis = 10_000;
const BACKOFF_MAX: Millis = 360_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub completions: u32,
    pub parallelism: u32,
    /// It gives up after more failures than this.
    pub backoff_limit: u32,
    pub suspended: bool,
    /// It fails this long after it was submitted or last resumed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "deadline_millis")]
    pub deadline: Option<Millis>,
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
    pub fn max_active(&self) -> u32 {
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
    #[serde(rename = "again")]
    retry_indexes: BTreeSet<u32>,
    /// How often each index that has yet to succeed has failed.
    #[serde(skip_serializing_if = "is_default")]
    failures: BTreeMap<u32, u32>,
    /// The retries since a pod last succeeded. Pods that fail during one pause count as one.
    #[serde(skip_serializing_if = "is_default")]
    retries: u32,
    /// While it backs off, when it may make pods again.
    #[serde(skip_serializing_if = "is_default")]
    pub retry_at: Option<Millis>,
    /// When it was submitted or last resumed.
    #[serde(skip_serializing_if = "is_default")]
    started_at: Option<Millis>,
    /// It has failed by its deadline.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "is_overdue")]
    pub deadline_exceeded: bool,
}

impl JobProgress {
    /// An active pod finished, or with no outcome was deleted.
    pub fn pod_ended(&mut self, index: u32, outcome: Option<Outcome>) {
        self.active = self.active.saturating_sub(1);
        self.succeeded += u32::from(outcome == Some(Outcome::Succeeded));
        self.failed += u32::from(outcome == Some(Outcome::Failed));
        if outcome == Some(Outcome::Succeeded) {
            self.failures.remove(&index);
            self.retries = 0;
            return;
        }
        self.retry_indexes.insert(index);
        if outcome == Some(Outcome::Failed) {
            *self.failures.entry(index).or_default() += 1;
        }
    }

    /// Ends a pause that is over, and begins one if a pod has just failed. The first retry has none,
    /// since the rest of a gang sits idle meanwhile.
    pub fn back_off(&mut self, has_failure: bool, now: Millis) {
        self.retry_at = self.retry_at.filter(|at| *at > now);
        if has_failure && self.retry_at.is_none() {
            let pause = |doublings: u32| (BACKOFF_MIN << doublings.min(16)).min(BACKOFF_MAX);
            self.retry_at = self.retries.checked_sub(1).map(|doublings| now + pause(doublings));
            self.retries += 1;
        }
    }

    /// Starts the clock of its deadline, or stops that while it is suspended, and fails it once due.
    pub fn keep_time(&mut self, job: &JobSpec, now: Millis) {
        self.started_at = (!job.suspended).then_some(self.started_at.unwrap_or(now));
        self.deadline_exceeded |= self.deadline(job).is_some_and(|deadline| deadline <= now);
    }

    /// When it will fail, unless it ends before.
    pub fn deadline(&self, job: &JobSpec) -> Option<Millis> {
        let deadline = self.started_at? + job.deadline?;
        self.outcome(job).is_none().then_some(deadline)
    }

    pub fn failures_of(&self, index: u32) -> u32 {
        self.failures.get(&index).copied().unwrap_or(0)
    }

    /// The indexes of the pods to create now, which from here on count as active.
    pub fn start(&mut self, job: &JobSpec) -> Vec<u32> {
        let mut indexes = Vec::new();
        while self.active < job.max_active() && !self.has_failed(job) {
            if let Some(index) = self.retry_indexes.pop_first() {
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

    fn has_failed(&self, job: &JobSpec) -> bool {
        self.deadline_exceeded || self.failed > job.backoff_limit
    }

    pub fn outcome(&self, job: &JobSpec) -> Option<Outcome> {
        job.outcome
            .or(self.has_failed(job).then_some(Outcome::Failed))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_six_minutes_and_a_success_ends_them() {
        let mut progress = JobProgress::default();
        let fail_at = |progress: &mut JobProgress, now| {
            progress.pod_ended(0, Some(Outcome::Failed));
            progress.back_off(true, now);
            progress.retry_at.map_or(0, |at| (at - now) / 1000)
        };
        let pauses: Vec<_> = (0..9).map(|hour| fail_at(&mut progress, hour * 3_600_000)).collect();
        assert_eq!(pauses, [0, 10, 20, 40, 80, 160, 320, 360, 360]);
        progress.pod_ended(1, Some(Outcome::Succeeded));
        assert_eq!(fail_at(&mut progress, 9 * 3_600_000), 0);
        assert_eq!(progress.failures_of(0), 10);
    }
}
