//! How a pod ends: it finishes, is requeued, must fail, or is deleted.

use std::sync::Arc;

use berth_model::allocation::EvictionCause;
use berth_model::names;
use berth_model::pod::{Outcome, PodUid};
use berth_model::run::{RunId, RunStatus};
use berth_model::time::Timestamp;

use super::overlay::Overlay;
use crate::allocation::{AllocationRow, AllocationState, EndedAllocation, Executor};
use crate::command::PodExit;
use crate::job::EndedIndex;
use crate::pod::{FinishedPod, PodRow};

impl Overlay<'_> {
    /// Decides what becomes of a pod whose run has ended. The agent's supervisor has already applied
    /// `restartPolicy`, so no container will restart. A pod of Kubernetes is finished by `mirror.rs`
    /// instead, with the kubelet's outcome.
    pub fn exit(&mut self, run: RunId, exit: PodExit) {
        use AllocationState::{Deleted, Placed, Stopping};
        let Some(allocation) = self.allocation_of_run(run) else { return };
        let cause = allocation.eviction.as_ref().map(|record| record.cause);
        match (&allocation.state, exit) {
            (Deleted { .. }, _) => self.release(run.pod),
            // A program that saves its work and asks to be requeued may then exit with 0.
            _ if cause == Some(EvictionCause::Requeued) => self.requeue(run.pod),
            (Placed, PodExit::Finished(Outcome::Failed)) => self.retry_or_fail(run.pod),
            // Work that is done counts, even in a grace period.
            (Placed | Stopping { .. }, PodExit::Finished(Outcome::Succeeded)) => {
                self.finish(run.pod, Outcome::Succeeded);
            }
            // An evicted pod that fails meanwhile has likely lost its card or its gang.
            (Stopping { .. }, PodExit::Finished(Outcome::Failed)) => self.requeue(run.pod),
            (Placed | Stopping { .. }, PodExit::Stopped) => self.requeue(run.pod),
        }
    }

    pub fn exit_runs(&mut self, exits: &[(RunId, PodExit)]) {
        for (run, exit) in exits {
            self.exit(*run, *exit);
        }
    }

    /// With no executor to report it, a pod exits by the clock.
    pub fn expire(&mut self, pods: &[PodUid]) {
        for pod in pods {
            let Some(allocation) = self.allocation(*pod) else { continue };
            let exit = match (allocation.executor, allocation.ends_at, allocation.grace_ends_at()) {
                (Executor::None, Some(end), _) if end <= self.now => {
                    PodExit::Finished(Outcome::Succeeded)
                }
                (Executor::None, None, Some(deadline)) if deadline <= self.now => PodExit::Stopped,
                _ => continue,
            };
            self.exit(allocation.owner, exit);
        }
    }

    /// Frees the pod's capacity and keeps its record. A pod that has finished stays as it is.
    pub fn finish(&mut self, uid: PodUid, outcome: Outcome) {
        if self.pod(uid).is_none_or(|pod| pod.outcome.is_some()) {
            return;
        }
        let Some(pod) = self.pod_mut(uid) else { return };
        let follows_leader = pod.failure.take_if(|(reason, _)| reason == names::LEADER_SUCCEEDED);
        let outcome = if follows_leader.is_some() { Outcome::Succeeded } else { outcome };
        pod.outcome = Some(outcome);
        pod.gates.retry_at = None;
        pod.gates.begin_at = None;
        let problem = pod.failure.clone();
        if outcome == Outcome::Succeeded && pod.retry_policy.leads_gang && pod.gang.is_some() {
            self.delta.follow_ups.ended_gang_members.push(uid);
        }

        let allocation = self.allocation(uid);
        let mut status = allocation.and_then(|row| row.status.as_deref().cloned());
        if outcome == Outcome::Failed && problem.is_some() {
            status =
                Some(RunStatus { outcome: Some(outcome), problem, ..status.unwrap_or_default() });
        } else if follows_leader.is_some() {
            status =
                status.map(|status| RunStatus { outcome: Some(outcome), problem: None, ..status });
        }
        let finished = FinishedPod {
            uid,
            outcome,
            node: allocation.map(|row| row.placement.node),
            started_at: allocation.map(|row| row.started_at),
            queue: allocation.map(|row| row.queue.clone()),
            grants: allocation.map(|row| row.placement.grants.clone()),
            status,
        };
        self.delta.finished_pods.push(finished);
        self.notify_gang_and_job(uid);
        self.release(uid);
    }

    /// Frees the pod's capacity. The pod waits again, unless it may not start again and so fails.
    pub fn requeue(&mut self, uid: PodUid) {
        self.fail_or_demote_if_idle(uid);
        self.forbid_requeue_if_asked(uid);
        if self.pod(uid).is_some_and(|pod| pod.is_recovered || pod.failure.is_some()) {
            self.finish(uid, Outcome::Failed);
        }
        if self.allocation(uid).is_none() {
            return;
        }
        self.release(uid);
        let now = self.now;
        if let Some(pod) = self.pod_mut(uid) {
            pod.attempt += 1;
            pod.queued_at = now;
        }
    }

    /// Fails a pod for a cause that is not its own. One with an executor gets its grace period first.
    pub fn fail(&mut self, uid: PodUid, reason: &str, message: &str) {
        if self.pod(uid).is_none_or(|pod| pod.outcome.is_some() || pod.failure.is_some()) {
            return;
        }
        if let Some(pod) = self.pod_mut(uid) {
            pod.failure = Some((reason.to_owned(), message.to_owned()));
        }
        if !self.ask_executor_to_stop(uid, |deadline| AllocationState::Stopping { deadline }) {
            self.finish(uid, Outcome::Failed);
        }
    }

    /// The pod's row goes at once, but its capacity stays taken until its executor has stopped it.
    pub fn delete(&mut self, uid: PodUid) {
        let Some(pod) = self.pod(uid).cloned() else { return };
        if pod.outcome.is_none() {
            self.notify_gang_and_job(uid);
        }
        let PodRow { namespace, name, .. } = pod;
        let deleted = |deadline| AllocationState::Deleted { deadline, namespace, name: Some(name) };
        if !self.ask_executor_to_stop(uid, deleted) {
            self.release(uid);
        }
        self.delta.pods.insert(uid, None);
    }

    pub fn delete_all(&mut self, pods: impl IntoIterator<Item = PodUid>) {
        for pod in pods {
            self.delete(pod);
        }
    }

    /// False if nothing runs the pod. A grace period that has begun is not made longer.
    fn ask_executor_to_stop(
        &mut self,
        pod: PodUid,
        state: impl FnOnce(Timestamp) -> AllocationState,
    ) -> bool {
        if self.allocation(pod).is_none_or(|allocation| allocation.executor == Executor::None) {
            return false;
        }
        let now = self.now;
        let Some(allocation) = self.allocation_mut(pod) else { return false };
        let grace = allocation.meta.preemption.grace_period();
        allocation.state = state(allocation.grace_ends_at().unwrap_or(now + grace));
        allocation.ends_at = None;
        true
    }

    /// The pod has just finished, or with no outcome is being deleted. It still has its allocation.
    fn notify_gang_and_job(&mut self, uid: PodUid) {
        let pod = self.pod(uid).filter(|pod| pod.gang.is_some() || pod.job.is_some());
        let Some(pod) = pod.cloned() else { return };
        let was_running = self.allocation(uid).is_some_and(|row| row.eviction.is_none());
        if let Some(gang) = &pod.gang
            && was_running
            && pod.outcome != Some(Outcome::Succeeded)
        {
            self.delta.gangs_that_lost_members.insert(Arc::unwrap_or_clone(gang.clone()));
            // A Job, or a controller on Kubernetes, replaces its own pods.
            let has_controller = pod.job.is_some() || pod.is_mirrored;
            if pod.outcome.is_some() && pod.failure.is_none() && !has_controller {
                self.delta.follow_ups.ended_gang_members.push(pod.uid);
            }
        }
        if let Some(job) = pod.job {
            let status = self.allocation(uid).and_then(|allocation| allocation.status.as_ref());
            let containers = status.into_iter().flat_map(|status| &status.containers);
            let exit_codes = containers.filter_map(|container| {
                Some((container.name.clone(), container.exit.as_ref()?.code))
            });
            let ended = EndedIndex {
                index: job.index,
                outcome: pod.outcome,
                is_cancelled: pod.failure.is_some_and(|(reason, _)| reason == names::CANCELLED),
                exit_codes: exit_codes.collect(),
            };
            self.delta.follow_ups.jobs_to_advance.entry(job.job).or_default().push(ended);
        }
    }

    /// Ends the pod's allocation, if it has one.
    pub fn release(&mut self, uid: PodUid) {
        let Some(row) = self.allocation(uid).cloned() else { return };
        let pod = self.pod(uid);
        let namespace = match (&row.state, pod) {
            (AllocationState::Deleted { namespace, .. }, _) => namespace.clone(),
            (_, pod) => pod.map(|pod| pod.namespace.clone()).unwrap_or_default(),
        };
        let has_succeeded = pod.is_some_and(|pod| pod.outcome == Some(Outcome::Succeeded));
        let lost_work = if has_succeeded { None } else { lost_to_eviction(&row) };
        self.delta.allocations.remove(&row.id);
        let ended = EndedAllocation { row, namespace, lost_work };
        self.delta.ended_allocations.insert(ended.row.id, Box::new(ended));
    }
}

fn lost_to_eviction(allocation: &AllocationRow) -> Option<std::time::Duration> {
    let eviction = allocation.eviction.as_ref().filter(|record| !record.cause.is_own_doing())?;
    let ran = eviction.at.since(allocation.started_at);
    Some(allocation.meta.preemption.unsaved(ran))
}
