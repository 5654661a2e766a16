//! Turns arrivals, exits and the allocator's plans into commands to the ledger.

use std::cmp::Reverse;
use std::sync::Arc;

use berth_lifecycle::command::{PodExit, Workload};
use berth_lifecycle::pod::{PodTemplate, WorkloadId};
use berth_lifecycle::{Command, Delta};
use berth_model::batch::Plan;
use berth_model::job::JobProgress;
use berth_model::object::Spec;
use berth_model::pod::{Outcome, PodUid};
use berth_model::run::RunId;

use super::{ExitCause, ScheduledExit, Submission, World};

impl ScheduledExit {
    fn report(self) -> (RunId, PodExit) {
        let exit = match self.cause {
            ExitCause::Completed => PodExit::Finished(Outcome::Succeeded),
            ExitCause::GraceExpired => PodExit::Stopped,
        };
        (RunId { pod: PodUid::numbered(self.pod), attempt: self.attempt }, exit)
    }
}

impl World<'_> {
    /// Runs one transaction, and keeps its journal entry for the cores' next notification.
    pub(super) fn apply(&mut self, command: Command) -> Vec<Delta> {
        let applied = self.ledger.run(command, self.now);
        let applied =
            applied.expect("the lifecycle rejects none of the commands that a simulation sends");
        self.pending_changes.touched.merge(applied.journal.touched);
        applied.deltas
    }

    pub(super) fn submit_due_work(&mut self) {
        let mut workloads = Vec::new();
        let mut single_pods = Vec::new();
        while let Some(submission) = self.submissions.pop_front_if(|next| next.at <= self.now) {
            let arrival = &self.scenario.arrivals[submission.source];
            match &arrival.object.spec {
                Spec::Job(spec) if !submission.is_drawn => {
                    let job = self.job_row(submission.source, spec, JobProgress::default());
                    let namespace = &arrival.object.key.namespace;
                    self.dependencies.record_submission(
                        WorkloadId::Job(job.uid),
                        namespace,
                        &spec.gates,
                    );
                    workloads.push(Workload::Job(Box::new(job)));
                }
                _ => {
                    let name = arrival.object.key.name.clone();
                    let template = Arc::new(PodTemplate {
                        duration: submission.duration,
                        ..arrival.template()
                    });
                    workloads.push(Workload::Pod { name, template, trace: None });
                    single_pods.push(submission);
                }
            }
        }
        if workloads.is_empty() {
            return;
        }
        self.last_activity = self.now;
        self.budgets.record_progress(self.now);
        let deltas = self.apply(Command::Submit(workloads));
        self.record_deltas(deltas, single_pods);
    }

    /// Reports every run whose work or grace period is over, as an executor would.
    pub(super) fn exit_due_runs(&mut self) {
        let mut due = Vec::new();
        while self.next_exit().is_some_and(|at| at <= self.now)
            && let Some(Reverse(exit)) = self.exits.pop()
        {
            due.push(exit);
        }
        if due.is_empty() {
            return;
        }
        let mut deltas = self.apply(Command::Exit(due.iter().map(|exit| exit.report()).collect()));
        for exit in due {
            // A run can have two exits due, of which the ledger has taken the first.
            if self.pods[exit.pod].is_running(exit.attempt) {
                self.record_end(exit.pod);
            }
        }
        let follow_ups = deltas.split_off(1);
        self.record_deltas(follow_ups, Vec::new());
    }

    /// Records the pods that arrive, and those that a Job's deadline stops. `single_pods` are the
    /// submissions of the new pods that belong to no Job, in order.
    pub(super) fn record_deltas(&mut self, deltas: Vec<Delta>, single_pods: Vec<Submission>) {
        let mut single_pods = single_pods.into_iter();
        for delta in deltas {
            for pod in delta.new_pods {
                let submission = match pod.row.job {
                    Some(index) => {
                        Submission::as_written(self.scenario, PodUid(index.job.0).number())
                    }
                    None => single_pods.next().expect("a pod with no Job was submitted singly"),
                };
                self.record_arrival(pod, submission);
            }
            for (uid, template) in delta.templates {
                self.pods[uid.number()].lane = template.lane.clone();
                self.pending_changes.pods.push(uid.number());
            }
            for job in delta.jobs.into_values().flatten() {
                if let Some(outcome) = job.final_outcome() {
                    self.dependencies.record_end(PodUid(job.uid.0).number(), outcome);
                }
            }
            for pod in delta.finished_pods {
                self.record_end(pod.uid.number());
            }
            for allocation in delta.allocations.into_values() {
                let number = allocation.owner.pod.number();
                if let Some(at) = allocation.grace_ends_at() {
                    self.schedule_exit(number, at, ExitCause::GraceExpired);
                    self.pending_changes.pods.push(number);
                    self.pending_changes.allocations.push(number);
                    self.record_allocation(*allocation);
                } else {
                    self.record_prebound(*allocation);
                }
            }
        }
    }

    /// Returns, for each group, whether the ledger accepted the group.
    pub(super) fn commit(&mut self, plan: Plan) -> Vec<bool> {
        let Delta { accepted, allocations, .. } = self.apply(Command::Commit(&plan)).swap_remove(0);
        if let Some(refused) = accepted.iter().position(|is_accepted| !is_accepted) {
            panic!(
                "with no rival, a plan must pass the ledger's check: {:?}",
                plan.groups[refused]
            );
        }
        for allocation in allocations.into_values() {
            self.record_allocation(*allocation);
        }
        for group in plan.groups {
            for reservation in group.new_reservations() {
                self.notify_if_ended(reservation);
            }
            let preemptor =
                group.reservation.as_ref().map(|reservation| reservation.first_pod().number());
            for eviction in group.evictions {
                self.record_eviction(eviction, preemptor);
            }
        }
        accepted
    }
}
