//! A Job, and which of its pods should exist.

use std::sync::Arc;
use std::time::Duration;

use berth_model::job::{JobProgress, JobSpec};
use berth_model::pod::Outcome;
use berth_model::time::Timestamp;

use crate::pod::{JobUid, PodTemplate};

/// The same as Kubernetes has for a Job whose pods fail.
const BACKOFF_MIN: Duration = Duration::from_secs(10);
const BACKOFF_MAX: Duration = Duration::from_secs(360);

#[derive(Clone, Debug)]
pub struct JobRow {
    pub uid: JobUid,
    pub name: String,
    pub spec: Arc<JobSpec>,
    pub template: Arc<PodTemplate>,
    /// A W3C traceparent, if the Job's first pods are followed in a trace.
    pub trace: Option<String>,
    pub progress: JobProgress,
}

/// One of a Job's active pods has finished, or with no outcome was deleted.
#[derive(Clone, Copy, Debug)]
pub struct EndedIndex {
    pub index: u32,
    pub outcome: Option<Outcome>,
}

impl JobRow {
    /// When the Job's back-off ends or its deadline comes, whichever is first.
    pub fn due_at(&self) -> Option<Timestamp> {
        self.progress.retry_at.into_iter().chain(self.progress.deadline(&self.spec)).min()
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.progress.outcome(&self.spec)
    }

    /// Counts the pods that have ended, and gives the indexes of the pods to create now.
    pub(crate) fn advance(&mut self, ended: &[EndedIndex], now: Timestamp) -> Vec<u32> {
        for pod in ended {
            self.count(*pod);
        }
        self.check_deadline(now);
        let has_failure = ended.iter().any(|pod| pod.outcome == Some(Outcome::Failed));
        self.progress.retry_at = self.progress.retry_at.filter(|at| *at > now);
        if has_failure && self.outcome().is_none() && self.progress.retry_at.is_none() {
            self.back_off(now);
        }
        if self.progress.retry_at.is_some() { Vec::new() } else { self.start_indexes() }
    }

    fn count(&mut self, EndedIndex { index, outcome }: EndedIndex) {
        let progress = &mut self.progress;
        progress.active = progress.active.saturating_sub(1);
        match outcome {
            Some(Outcome::Succeeded) => {
                progress.succeeded += 1;
                progress.failures.remove(&index);
                progress.retries = 0;
            }
            Some(Outcome::Failed) => {
                progress.failed += 1;
                *progress.failures.entry(index).or_default() += 1;
                progress.retry_indexes.insert(index);
            }
            None => {
                progress.retry_indexes.insert(index);
            }
        }
    }

    /// The deadline's clock stops while the Job is suspended, and starts anew when it resumes.
    fn check_deadline(&mut self, now: Timestamp) {
        let progress = &mut self.progress;
        progress.started_at =
            if self.spec.suspended { None } else { progress.started_at.or(Some(now)) };
        if progress.deadline(&self.spec).is_some_and(|deadline| deadline <= now) {
            progress.deadline_exceeded = true;
        }
    }

    /// The first retry has no pause, since the rest of a gang would sit idle meanwhile.
    fn back_off(&mut self, now: Timestamp) {
        if let Some(doublings) = self.progress.retries.checked_sub(1) {
            let pause = BACKOFF_MIN * (1 << doublings.min(16));
            self.progress.retry_at = Some(now + pause.min(BACKOFF_MAX));
        }
        self.progress.retries += 1;
    }

    fn start_indexes(&mut self) -> Vec<u32> {
        let mut indexes = Vec::new();
        if self.outcome() == Some(Outcome::Failed) {
            return indexes;
        }
        let progress = &mut self.progress;
        while progress.active < self.spec.max_active() {
            if let Some(index) = progress.retry_indexes.pop_first() {
                indexes.push(index);
            } else if progress.next_index < self.spec.completions {
                indexes.push(progress.next_index);
                progress.next_index += 1;
            } else {
                break;
            }
            progress.active += 1;
        }
        indexes
    }
}
