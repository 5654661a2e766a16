//! Pods of Kubernetes. It is the truth about them, so they are recorded and never refused.

use std::collections::BTreeSet;

use berth_model::allocation::Admission;
use berth_model::dra::ClaimAllocation;
use berth_model::pod::{Lane, Outcome, PodUid};

use super::overlay::Overlay;
use crate::allocation::{AllocationRow, AllocationState};
use crate::command::MirroredPod;
use crate::pod::{NameClash, NewPod, PodTemplate};

/// Whether a pod that another scheduler placed has since been found to be of another queue, or to
/// be Berth's to evict.
fn is_taken_over(allocation: &AllocationRow, lane: &Lane) -> bool {
    allocation.meta.admission == Admission::Prebound
        && allocation.is_placed()
        && (*allocation.queue != lane.queue || allocation.meta.preemption != lane.shape.preemption)
}

impl Overlay<'_> {
    pub fn remove_mirrored(&mut self, gone: &[PodUid], present: &[(PodUid, Option<Outcome>)]) {
        let mut removed = gone.to_vec();
        for (uid, outcome) in present {
            if outcome.is_none() && self.pod(*uid).is_some_and(|pod| pod.outcome.is_some()) {
                removed.push(*uid);
            }
        }
        for uid in removed {
            self.delete(uid);
            self.release(uid);
        }
    }

    pub fn mirror(&mut self, pods: Vec<MirroredPod>) {
        for pod in pods {
            let prebound_before = self.delta.follow_ups.usage.prebound.len();
            if self.pod(pod.uid).is_some() {
                self.update_mirrored(&pod);
            } else {
                self.create_mirrored(&pod);
            }
            if pod.is_terminating {
                self.mark_terminating(pod.uid, &pod.template.lane);
                if let Some(prebound) =
                    self.delta.follow_ups.usage.prebound.get_mut(prebound_before)
                {
                    prebound.is_terminating = true;
                }
            }
        }
    }

    pub fn create_mirrored(&mut self, pod: &MirroredPod) -> &mut NewPod {
        let created = self.create_pod(pod.uid, pod.name.clone(), &pod.template);
        // A pod that runs off Kubernetes keeps its name.
        created.if_name_is_taken = NameClash::Use(format!("{}.{}", pod.name, pod.uid.0));
        created
    }

    fn update_mirrored(&mut self, MirroredPod { uid, template, .. }: &MirroredPod) {
        self.set_template(*uid, template.clone());
        if let Some(outcome) = template.outcome {
            return self.finish(*uid, outcome);
        }
        let Some(node) = &template.node else { return };
        match self.allocation(*uid) {
            Some(allocation)
                if self.is_bound_as_allocated(allocation, node, template)
                    && !is_taken_over(allocation, &template.lane) =>
            {
                // The kubelet has decided any resize, so it is recorded whether or not it fits.
                let resources = &template.lane.shape.resources;
                let gang = template.lane.gang();
                if (allocation.placement.resources != *resources || allocation.meta.gang != gang)
                    && let Some(allocation) = self.allocation_mut(*uid)
                {
                    allocation.placement.resources = resources.clone();
                    allocation.meta.gang = gang;
                }
            }
            Some(_) => {
                self.requeue(*uid);
                self.allocate_if_prebound(*uid, template);
            }
            None => self.allocate_if_prebound(*uid, template),
        }
    }

    /// False if Kubernetes has the pod on another node, or on other cards or devices.
    fn is_bound_as_allocated(
        &self,
        allocation: &AllocationRow,
        node: &str,
        template: &PodTemplate,
    ) -> bool {
        let grants = allocation.placement.grants.iter().filter(|grant| grant.claim.is_none());
        let granted: BTreeSet<_> = grants.map(|grant| (&grant.container, &grant.id)).collect();
        let named: BTreeSet<_> =
            template.named_cards.iter().map(|card| (&card.container, &card.id)).collect();
        self.state.node_ids.get(node) == Some(&allocation.placement.node)
            && (named.is_empty() || named == granted)
            && ClaimAllocation::are_among(&template.allocated_claims, &allocation.placement.claims)
    }

    pub fn mark_terminating(&mut self, uid: PodUid, lane: &Lane) {
        let deadline = self.now + lane.shape.preemption.grace_period();
        if self.is_placed(uid)
            && let Some(allocation) = self.allocation_mut(uid)
        {
            allocation.state = AllocationState::Stopping { deadline };
        }
    }
}
