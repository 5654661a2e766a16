//! Running a pod again, under its own name, after it has failed, at its time limit, or on request.

use berth_model::allocation::EvictionCause;
use berth_model::names;
use berth_model::pod::{Outcome, PodUid};
use berth_model::retries::{Requeue, backoff};
use berth_model::run::RunStatus;

use super::overlay::Overlay;
use crate::pod::WorkloadId;

impl Overlay<'_> {
    /// A gang starts afresh as a whole, and uses one retry however many of its members fail.
    pub fn retry_or_fail(&mut self, uid: PodUid) {
        let Some(pod) = self.pod(uid).cloned() else { return };
        let status = self.allocation(uid).and_then(|allocation| allocation.status.clone());
        let is_at_time_limit =
            status.as_ref().is_some_and(|status| status.has_problem(names::DEADLINE_EXCEEDED));

        if is_at_time_limit && pod.retry_policy.requeue == Requeue::OnEvictionOrTimeLimit {
            let message = format!("pod {} reached its time limit", pod.name);
            self.evict_with_gangs(&[uid], EvictionCause::TimeLimit, &message);
        } else if pod.retries < pod.retry_policy.retries {
            for member in self.placed_with_gangs(&[uid]) {
                if let Some(member) = self.pod_mut(member) {
                    member.retries = pod.retries + 1;
                }
            }
            let retry_at = backoff(pod.retries).map(|pause| self.now + pause);
            if let Some(gates) = self.gates_mut(uid) {
                gates.retry_at = retry_at;
            }
            let (_, cause) = RunStatus::cause_of_failure(status.as_deref());
            let message = format!(
                "pod {} failed, and gets retry {} of {}: {cause}",
                pod.name,
                pod.retries + 1,
                pod.retry_policy.retries
            );
            self.evict_with_gangs(&[uid], EvictionCause::Retried, &message);
        } else {
            return self.finish(uid, Outcome::Failed);
        }
        self.requeue(uid);
    }

    /// Accepted for each pod that will run again, whatever has begun to stop it.
    pub fn requeue_on_request(&mut self, workloads: &[WorkloadId], message: &str) {
        let mut pods = Vec::new();
        for workload in workloads {
            let running = match *workload {
                WorkloadId::Pod(uid) => self.allocation(uid).and(self.pod(uid)),
                WorkloadId::Job(_) => None,
            };
            let requeued = running
                .filter(|pod| pod.failure.is_none() && pod.retry_policy.requeue != Requeue::Never)
                .map(|pod| pod.uid);
            self.delta.accepted.push(requeued.is_some());
            pods.extend(requeued);
        }
        self.evict_with_gangs(&pods, EvictionCause::Requeued, message);
    }

    /// Marks a pod that has begun, and may not begin again, so that it fails where another would
    /// be requeued.
    pub fn forbid_requeue_if_asked(&mut self, uid: PodUid) {
        let Some((pod, allocation)) = self.pod(uid).zip(self.allocation(uid)) else { return };
        let has_begun =
            allocation.status.as_ref().is_some_and(|status| !status.containers.is_empty());
        let is_retry =
            allocation.eviction.as_ref().is_some_and(|record| record.cause.is_own_doing());
        if pod.retry_policy.requeue != Requeue::Never || !has_begun || is_retry {
            return;
        }
        let why =
            allocation.eviction.as_ref().map_or("its node stopped it", |record| &record.message);
        let failure =
            (names::EVICTED.to_owned(), format!("it was evicted, and is not requeued: {why}"));
        if let Some(pod) = self.pod_mut(uid) {
            pod.failure.get_or_insert(failure);
        }
    }
}
