//! Evicting pods. An evicted pod keeps its capacity until it has stopped.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::error::FieldError;
use berth_model::pod::PodUid;
use berth_model::reason::counted;
use berth_model::run::RunId;
use berth_model::text::sanitize;

use super::overlay::Overlay;
use crate::allocation::{AllocationState, EvictionRecord};
use crate::rejection::Rejection;

impl Overlay<'_> {
    /// `preemptor` is the pod that the capacity is for.
    pub fn evict(&mut self, eviction: &Eviction, preemptor: Option<PodUid>) {
        let preemptor = preemptor.and_then(|uid| self.pod(uid));
        let record = EvictionRecord {
            at: self.now,
            cause: eviction.cause,
            message: eviction.message.clone(),
            preemptor_namespace: preemptor.map(|pod| pod.namespace.clone()),
            preemptor_name: preemptor.map(|pod| pod.name.clone()),
        };
        let deadline = self.now + eviction.grace;
        let Some(allocation) = self.allocation_mut(eviction.pod) else { return };
        allocation.state = AllocationState::Stopping { deadline };
        allocation.ends_at = allocation.ends_at.filter(|end| *end <= deadline);
        allocation.eviction = Some(Arc::new(record));
        if !eviction.cause.is_own_doing()
            && let Some(pod) = self.pod_mut(eviction.pod)
        {
            *pod.count_of(eviction.cause) += 1;
        }
    }

    /// Evicts `pods` and the rest of their gangs, for something that has happened to their node.
    pub fn evict_with_gangs(&mut self, pods: &[PodUid], cause: EvictionCause, message: &str) {
        let named: BTreeSet<PodUid> = pods.iter().copied().collect();
        for pod in self.placed_with_gangs(pods) {
            let Some(allocation) = self.allocation(pod) else { continue };
            let prefix = if named.contains(&pod) { "" } else { "its gang starts afresh, since " };
            let eviction = Eviction {
                pod,
                grace: allocation.meta.preemption.grace_period(),
                cause,
                message: sanitize(&format!("{prefix}{message}")),
            };
            self.evict(&eviction, None);
        }
    }

    /// Those of `pods` that are placed, and the placed members of their gangs. A pod that is
    /// already stopping takes nobody with it, and neither does a gang that needs only one member.
    pub fn placed_with_gangs(&self, pods: &[PodUid]) -> BTreeSet<PodUid> {
        let mut placed: BTreeSet<PodUid> =
            pods.iter().copied().filter(|pod| self.is_placed(*pod)).collect();
        let gangs: BTreeSet<_> =
            placed.iter().filter_map(|pod| self.pod(*pod)?.gang.as_deref()).collect();
        for gang in gangs {
            if self.state.bindings.get(gang).is_some_and(|binding| binding.spec.min_member > 1) {
                placed.extend(self.state.gang_members(gang).filter(|pod| self.is_placed(*pod)));
            }
        }
        placed
    }

    /// Accepted if it evicts any pod.
    pub fn drain(&mut self, node: &str, force: bool) -> Result<(), Rejection> {
        let placed = self.allocations_on(node).filter(|allocation| allocation.is_placed());
        let pods: Vec<PodUid> = placed.map(|allocation| allocation.owner.pod).collect();
        let victims =
            self.placed_with_gangs(&pods).into_iter().filter_map(|pod| self.allocation(pod));
        let protected = victims.filter(|victim| victim.meta.preemption.non_preemptible).count();
        if protected > 0 && !force {
            let cause = format!(
                "runs {} that may not be evicted, counting its pods' gangs; pass --force to evict those too",
                counted(protected, "pod")
            );
            return Err(FieldError::new("", cause).in_object(0, format!("Node {node}")).into());
        }
        let message = format!("node {node} is being drained");
        self.evict_with_gangs(&pods, EvictionCause::NodeDrained, &message);
        self.delta.accepted.push(!pods.is_empty());
        Ok(())
    }

    pub fn requeue_evicted(&mut self, runs: &[RunId]) {
        for run in runs {
            let state = self.allocation_of_run(*run).map(|allocation| &allocation.state);
            if let Some(AllocationState::Stopping { .. }) = state {
                self.requeue(run.pod);
            }
        }
    }

    /// The reservations that counted on these evictions end with them.
    pub fn cancel_evictions(&mut self, pods: &[PodUid]) {
        for uid in pods {
            let Some(record) = self.allocation(*uid).and_then(|row| row.eviction.clone()) else {
                continue;
            };
            let Some(pod) = self.pod_mut(*uid) else { continue };
            let count = pod.count_of(record.cause);
            *count = count.saturating_sub(1);
            let duration = pod.duration;
            if let Some(allocation) = self.allocation_mut(*uid) {
                allocation.state = AllocationState::Placed;
                allocation.eviction = None;
                allocation.ends_at = duration.map(|duration| allocation.started_at + duration);
            }
        }
        for (id, reservation) in &self.state.reservations {
            let counted_on_them = pods.iter().any(|pod| reservation.awaited_pods.contains(pod));
            if reservation.is_preemption && counted_on_them {
                self.delta.reservations.insert(*id, None);
            }
        }
        self.delta.raises_plan_version = true;
    }
}
