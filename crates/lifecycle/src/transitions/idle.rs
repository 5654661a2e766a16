//! Pods whose GPUs are idle: their mark, and what follows from giving way.

use berth_model::allocation::EvictionCause;
use berth_model::idle::{Idle, IdleAction, IdlePolicy};
use berth_model::names;
use berth_model::pod::PodUid;
use berth_model::run::RunId;

use super::overlay::Overlay;

impl Overlay<'_> {
    pub fn mark_idle(&mut self, runs: &[(RunId, Option<IdlePolicy>)]) {
        for &(run, policy) in runs {
            let Some(allocation) = self.allocation_of_run(run).filter(|row| row.is_placed()) else {
                continue;
            };
            let before = allocation.meta.idle;
            let found_at = before.map_or(self.now, |idle| idle.found_at);
            let idle = policy.map(|policy| Idle { found_at, policy });
            if idle != before
                && let Some(allocation) = self.allocation_mut(run.pod)
            {
                allocation.meta.idle = idle;
            }
        }
    }

    /// The mark of a pod that has been evicted for idling.
    pub fn evicted_as_idle(&self, uid: PodUid) -> Option<Idle> {
        let allocation = self.allocation(uid)?;
        allocation.meta.idle.filter(|_| {
            allocation.eviction.as_ref().is_some_and(|record| record.cause == EvictionCause::Idle)
        })
    }

    /// A pod that gave way would otherwise take its room straight back, by its priority or its
    /// queue's guarantee.
    pub fn fail_or_demote_if_idle(&mut self, uid: PodUid) {
        let Some(idle) = self.evicted_as_idle(uid) else { return };
        if let Some(pod) = self.pod_mut(uid)
            && idle.policy.action == IdleAction::Stop
            && !pod.is_mirrored
        {
            let message = format!("{}, and other work waited for its room", idle.policy.describe());
            pod.failure.get_or_insert((names::IDLE.to_owned(), message));
        } else if let Some(gates) = self.gates_mut(uid) {
            gates.was_idle = true;
        }
    }
}
