//! Jobs, and the timer for their `activeDeadlineSeconds`.
//!
//! Within one instant a simulation handles exits first and deadlines second, so a pod that ends
//! exactly at its Job's deadline is still replaced. The lifecycle would check the deadline along
//! with the exit, so the ledger's copy of a Job gets its deadline only when the timer fires.

use std::sync::Arc;

use berth_lifecycle::Command;
use berth_lifecycle::command::PodExit;
use berth_lifecycle::job::JobRow;
use berth_lifecycle::pod::JobUid;
use berth_model::job::{JobProgress, JobSpec};
use berth_model::object::Spec;
use berth_model::pod::PodUid;
use berth_model::time::Timestamp;

use super::World;

/// A Job's UID is its position in the scenario's arrivals, so Jobs advance in the input's order.
pub(super) fn job_uid(source: usize) -> JobUid {
    JobUid(PodUid::numbered(source).0)
}

impl World<'_> {
    /// Sets the Job's timer, and returns the Job's row for the ledger.
    pub(super) fn start_job(
        &mut self,
        source: usize,
        spec: &JobSpec,
        mut progress: JobProgress,
    ) -> JobRow {
        let arrival = &self.scenario.arrivals[source];
        let mut spec = spec.clone();
        if !spec.suspended {
            progress.started_at.get_or_insert(self.now);
        }
        if let Some(deadline) = progress.deadline(&spec).filter(|deadline| *deadline > self.now) {
            self.job_deadlines.insert((deadline, source));
            spec.deadline = None;
        }
        JobRow {
            uid: job_uid(source),
            name: arrival.object.key.name.clone(),
            spec: Arc::new(spec),
            template: Arc::new(arrival.template()),
            trace: None,
            progress,
        }
    }

    /// Discards the deadlines of Jobs that have ended.
    pub(super) fn next_job_deadline(&mut self) -> Option<Timestamp> {
        while let Some(&(deadline, source)) = self.job_deadlines.first() {
            if self.ledger.state.jobs[&job_uid(source)].outcome().is_none() {
                return Some(deadline);
            }
            self.job_deadlines.pop_first();
        }
        None
    }

    pub(super) fn fail_overdue_jobs(&mut self) {
        let mut failed_pods = Vec::new();
        while self.next_job_deadline().is_some_and(|deadline| deadline <= self.now)
            && let Some((_, source)) = self.job_deadlines.pop_first()
        {
            failed_pods.extend(self.enforce_deadline(source));
        }
        failed_pods.sort_unstable();
        for pod in failed_pods {
            self.record_end(pod.number());
        }
    }

    /// Returns the pods that have failed.
    fn enforce_deadline(&mut self, source: usize) -> Vec<PodUid> {
        let Spec::Job(spec) = &self.scenario.arrivals[source].object.spec else {
            return Vec::new();
        };
        let job = job_uid(source);
        let mut deltas =
            self.apply(Command::UpdateJob { job, spec: Arc::new(JobSpec::clone(spec)) });

        // On a node with an agent the pods have only been asked to stop. Here they stop at once.
        let state = &self.ledger.state;
        let stopping = state.pods_of_job(job).filter_map(|pod| state.allocation_of(pod));
        let exits: Vec<_> =
            stopping.map(|allocation| (allocation.owner, PodExit::Stopped)).collect();
        if !exits.is_empty() {
            deltas.extend(self.apply(Command::Exit(exits)));
        }
        deltas.iter().flat_map(|delta| &delta.finished_pods).map(|pod| pod.uid).collect()
    }
}
