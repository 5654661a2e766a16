//! Jobs, judged from the pods that come and go, and not from the ledger's count of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_lifecycle::State;
use berth_lifecycle::pod::PodRow;
use berth_model::pod::{Outcome, PodUid};
use berth_model::time::Timestamp;

use super::step::{Check, Step, ensure};
use crate::faults::workload::{Group, Job, Workload};

const BACKOFF_MIN: Duration = Duration::from_secs(10);

/// The Jobs that have been submitted, by group.
#[derive(Default)]
pub struct Jobs(BTreeMap<usize, Observed>);

#[derive(Default)]
struct Observed {
    deadline: Option<Timestamp>,
    seen_pods: BTreeSet<PodUid>,
    finished_pods: BTreeSet<PodUid>,
    succeeded_indexes: BTreeSet<usize>,
    failures: usize,
    /// A pod has failed since the last success, so the next failure must start a back-off.
    has_retried: bool,
    backing_off_since: Option<Timestamp>,
    /// As the ledger has it.
    outcome: Option<Outcome>,
}

impl Jobs {
    pub fn check(&mut self, step: &Step) -> Check {
        for row in step.state.jobs.values() {
            let group = step.workload.group_of(&row.name);
            let job = group.job.unwrap();
            let observed = self.0.entry(group.number).or_insert_with(|| Observed {
                deadline: job.deadline.map(|deadline| step.clock + deadline),
                ..Observed::default()
            });
            let pods = step
                .state
                .pods()
                .filter(|pod| step.workload.group_of(&pod.name).number == group.number);
            let pods = Vec::from_iter(pods);
            let checked = (observed.count(job, &pods, step.clock))
                .and_then(|()| observed.check_outcome(job, row.outcome(), step.clock))
                .and_then(|()| observed.check_active_pods(group, &pods, step.state));
            checked.map_err(|why| format!("Job {}: {why}", row.name))?;
        }
        Ok(())
    }

    /// For just after the Jobs' timer has fired.
    pub fn check_deadlines(&self, workload: &Workload, state: &State, clock: Timestamp) -> Check {
        for row in state.jobs.values() {
            let deadline = self.0[&workload.group_of(&row.name).number].deadline;
            ensure(
                row.outcome().is_some() || deadline.is_none_or(|deadline| clock < deadline),
                || format!("Job {} goes on past its deadline", row.name),
            )?;
        }
        Ok(())
    }

    pub fn unfinished(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter(|(_, observed)| observed.outcome.is_none()).map(|(group, _)| *group)
    }
}

impl Observed {
    fn count(&mut self, job: Job, pods: &[&PodRow], clock: Timestamp) -> Check {
        let failures_before = self.failures;
        let mut has_new_pod = false;
        for pod in pods {
            ensure(index_of(pod) < job.completions, || format!("{} is one too many", pod.name))?;
            has_new_pod |= self.seen_pods.insert(pod.uid);
            match pod.outcome.filter(|_| self.finished_pods.insert(pod.uid)) {
                Some(Outcome::Succeeded) => {
                    let is_first = self.succeeded_indexes.insert(index_of(pod));
                    ensure(is_first, || format!("the index of {} succeeds twice", pod.name))?;
                    self.has_retried = false;
                }
                Some(Outcome::Failed) => self.failures += 1,
                None => {}
            }
        }
        ensure(!has_new_pod || self.outcome.is_none(), || {
            "it has ended, and makes a pod".to_owned()
        })?;

        if let Some(since) = self.backing_off_since.take_if(|_| has_new_pod) {
            ensure(clock >= since + BACKOFF_MIN, || "it cuts a back-off short".to_owned())?;
        } else if self.failures > failures_before && self.backing_off_since.is_none() {
            ensure(!(has_new_pod && self.has_retried), || "it does not back off".to_owned())?;
            self.has_retried = true;
            self.backing_off_since = (!has_new_pod).then_some(clock);
        }
        Ok(())
    }

    fn check_outcome(&mut self, job: Job, outcome: Option<Outcome>, clock: Timestamp) -> Check {
        let is_complete = self.succeeded_indexes.len() == job.completions;
        let is_past_limit = self.failures > job.backoff_limit;
        let is_past_deadline = self.deadline.is_some_and(|deadline| deadline <= clock);
        let is_right = match outcome {
            _ if self.outcome.is_some() => outcome == self.outcome,
            Some(Outcome::Succeeded) => is_complete,
            Some(Outcome::Failed) => is_past_limit || is_past_deadline,
            None => !is_complete && !is_past_limit,
        };
        self.outcome = outcome;
        ensure(is_right, || {
            let succeeded = &self.succeeded_indexes;
            format!(
                "it is {outcome:?}, with {} failures and the successes {succeeded:?}",
                self.failures
            )
        })
    }

    fn check_active_pods(&self, group: &Group, pods: &[&PodRow], state: &State) -> Check {
        let mut indexes = BTreeSet::new();
        for pod in pods.iter().filter(|pod| pod.outcome.is_none()) {
            let index = index_of(pod);
            ensure(indexes.insert(index) && !self.succeeded_indexes.contains(&index), || {
                format!("{} repeats an index that is active or has succeeded", pod.name)
            })?;
            let is_stopping = state.allocation_of(pod.uid).is_some_and(|row| !row.is_placed());
            ensure(self.outcome.is_none() || is_stopping, || {
                format!("it has ended, and keeps {}", pod.name)
            })?;
        }
        ensure(indexes.len() <= group.size, || "it is past its parallelism".to_owned())
    }
}

fn index_of(pod: &PodRow) -> usize {
    pod.name.split('-').nth(1).unwrap().parse().unwrap()
}
