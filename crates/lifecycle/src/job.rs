//! A Job, and which of its pods should exist.

use std::sync::Arc;

use berth_model::job::{JobProgress, JobSpec};
use berth_model::pod::Outcome;
use berth_model::retries::{FailureAction, backoff};
use berth_model::time::Timestamp;

use crate::pod::{JobUid, PodTemplate};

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
#[derive(Clone, Debug, Default)]
pub struct EndedIndex {
    pub index: u32,
    pub outcome: Option<Outcome>,
    pub is_cancelled: bool,
    /// How each container last ended, by name.
    pub exit_codes: Vec<(String, i32)>,
}

impl JobRow {
    /// When the Job's back-off ends or its deadline comes, whichever is first.
    pub fn due_at(&self) -> Option<Timestamp> {
        let progress = &self.progress;
        let paused = progress.paused_indexes.values().copied();
        let begins = progress.gates.begin_at.filter(|_| self.outcome().is_none());
        paused.chain(progress.retry_at).chain(begins).chain(progress.deadline(&self.spec)).min()
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.progress.outcome(&self.spec)
    }

    pub fn final_outcome(&self) -> Option<Outcome> {
        self.progress.final_outcome(&self.spec)
    }

    /// Counts the pods that have ended, and gives the indexes of the pods to create now.
    pub(crate) fn advance(&mut self, ended: &[EndedIndex], now: Timestamp) -> Vec<u32> {
        for pod in ended {
            self.count(pod, now);
        }
        self.progress.gates.begin_at.take_if(|at| *at <= now);
        self.check_deadline(now);
        let is_failure =
            |pod: &EndedIndex| pod.outcome == Some(Outcome::Failed) && !pod.is_cancelled;
        let has_failure =
            self.spec.backoff_limit_per_index.is_none() && ended.iter().any(is_failure);
        let over = self.progress.paused_indexes.extract_if(.., |_, until| *until <= now);
        self.progress.retry_indexes.extend(over.map(|(index, _)| index));
        self.progress.retry_at = self.progress.retry_at.filter(|at| *at > now);
        if has_failure && self.outcome().is_none() && self.progress.retry_at.is_none() {
            self.progress.retry_at = backoff(self.progress.retries).map(|pause| now + pause);
            self.progress.retries += 1;
        }
        if self.progress.retry_at.is_some() || !self.progress.gates.are_open() {
            return Vec::new();
        }
        self.start_indexes()
    }

    fn count(&mut self, pod: &EndedIndex, now: Timestamp) {
        let index = pod.index;
        let progress = &mut self.progress;
        progress.active = progress.active.saturating_sub(1);
        match pod.outcome {
            Some(Outcome::Succeeded) => {
                progress.succeeded += 1;
                progress.failures.remove(&index);
                progress.retries = 0;
            }
            Some(Outcome::Failed) => self.count_failure(pod, now),
            None => {
                progress.retry_indexes.insert(index);
            }
        }
    }

    fn count_failure(&mut self, pod: &EndedIndex, now: Timestamp) {
        let index = pod.index;
        let has_job_ended = self.outcome().is_some();
        let action = if pod.is_cancelled { FailureAction::FailIndex } else { self.action_for(pod) };
        let progress = &mut self.progress;
        if has_job_ended {
            // The pod was stopped with its Job, whose cause of failure must stay as it is.
            progress.failure = progress.cause_of_failure(&self.spec);
            progress.failed += 1;
            return;
        }
        if action != FailureAction::Ignore {
            progress.failed += u32::from(!pod.is_cancelled);
            *progress.failures.entry(index).or_default() += 1;
        }
        let failures = progress.failures.get(&index).copied().unwrap_or(0);
        match (action, self.spec.backoff_limit_per_index) {
            (FailureAction::FailJob, _) => {
                let message =
                    format!("the exit code of index {index} matches its podFailurePolicy");
                progress.failure = Some(("PodFailurePolicy".to_owned(), message));
            }
            (_, limit)
                if action == FailureAction::FailIndex
                    || limit.is_some_and(|limit| failures > limit) =>
            {
                progress.failures.remove(&index);
                progress.failed_indexes.insert(index);
            }
            (_, Some(_)) => {
                // A failure that is ignored has no count to bound it, so it always pauses.
                let earlier =
                    if action == FailureAction::Ignore { failures.max(1) } else { failures - 1 };
                progress.paused_indexes.insert(index, now + backoff(earlier).unwrap_or_default());
            }
            (_, None) => {
                progress.retry_indexes.insert(index);
            }
        }
    }

    fn action_for(&self, pod: &EndedIndex) -> FailureAction {
        let matching = self.spec.failure_rules.iter().find(|rule| {
            pod.exit_codes.iter().any(|(container, code)| rule.matches(container, *code))
        });
        matching.map_or(FailureAction::Count, |rule| rule.action)
    }

    /// The deadline's clock starts once the gates first open. It stops while the Job is suspended,
    /// and starts anew when it resumes.
    fn check_deadline(&mut self, now: Timestamp) {
        let progress = &mut self.progress;
        let is_stopped =
            self.spec.suspended || (progress.started_at.is_none() && !progress.gates.are_open());
        progress.started_at = if is_stopped { None } else { progress.started_at.or(Some(now)) };
        if progress.deadline(&self.spec).is_some_and(|deadline| deadline <= now) {
            progress.deadline_exceeded = true;
        }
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
                indexes.push(
                    self.spec.indexes.nth(progress.next_index).unwrap_or(progress.next_index),
                );
                progress.next_index += 1;
            } else {
                break;
            }
            progress.active += 1;
        }
        indexes
    }
}
