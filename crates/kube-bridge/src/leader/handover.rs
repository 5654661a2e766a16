//! Pairs each new pod of a workload with a placeholder, whose place in line or whose room it takes.

use berth_model::HashMap;
use berth_submission::{MirroredPod, Predecessor};
use uuid::Uuid;

use super::Leader;

impl Leader<'_> {
    /// Sets the `predecessor` of each of `pods` that has one.
    pub(super) fn find_predecessors(&mut self, pods: &mut [MirroredPod]) {
        let mut spare = HashMap::default();
        let mut taken = Vec::new();
        for pod in pods {
            if let Some(&uid) = self.view.workloads.predecessors.get(&pod.uid) {
                pod.predecessor = Some(Predecessor { uid, hands_over_allocation: false });
                continue;
            }
            let seen = &self.view.pods[&pod.uid];
            let is_new = !seen.is_placeholder
                && seen.outcome.is_none()
                && !self.cache.digests.contains_key(&pod.uid);
            let Some(member_of) = seen.member_of().filter(|_| is_new) else { continue };
            let key = (member_of.workload, member_of.pod_set);
            let Some(uid) = spare.entry(key).or_insert_with(|| self.stored_placeholders(key)).pop()
            else {
                continue;
            };
            let hands_over_allocation = self.can_take_allocation(pod, uid);
            pod.predecessor = Some(Predecessor { uid, hands_over_allocation });
            self.view.workloads.predecessors.insert(pod.uid, uid);
            taken.push((member_of.workload, uid));
        }
        for (workload, uid) in taken {
            if let Some(workload) = self.view.workloads.by_uid.get_mut(&workload) {
                workload.placeholders.remove(&uid);
            }
            self.view.remove_placeholder(uid);
        }
    }

    /// Those of one pod set, with the placed ones last.
    fn stored_placeholders(&self, (workload, pod_set): (Uuid, usize)) -> Vec<Uuid> {
        let all = self
            .view
            .workloads
            .by_uid
            .get(&workload)
            .into_iter()
            .flat_map(|workload| &workload.placeholders);
        let of_set = all.filter(|(uid, position)| {
            **position == pod_set && self.cache.digests.contains_key(uid)
        });
        let mut uids: Vec<Uuid> = of_set.map(|(uid, _)| *uid).collect();
        uids.sort_by_key(|uid| self.cache.placed(uid).is_some());
        uids
    }

    /// A controller or a webhook may have made the pod differ from its template.
    fn can_take_allocation(&self, pod: &MirroredPod, placeholder: Uuid) -> bool {
        let Some(allocation) = self.cache.placed(&placeholder) else { return false };
        let old =
            self.view.pods.get(&placeholder).and_then(|pod| pod.parsed.as_ref()?.shape.as_ref());
        let node = self.view.nodes.get(&allocation.node).and_then(|node| node.spec.as_ref());
        let Some((old, node)) = old.zip(node) else { return false };
        let new = &pod.draft.shape;
        let has_same_neighbours = (new.attributes.inter_pod.is_none()
            || new.attributes.inter_pod == old.attributes.inter_pod)
            && (old.attributes.is_constrained_by(&old.attributes)
                || !new.attributes.is_constrained_by(&new.attributes))
            && self.view.repelling.values().all(|other| {
                old.attributes.is_constrained_by(other) || !new.attributes.is_constrained_by(other)
            });
        pod.draft.node.is_none()
            && new.blocker.is_none()
            && new.cards == old.cards
            && new.claims == old.claims
            && pod.draft.queue() == allocation.queue
            && new.constraints.check(node).is_ok()
            && has_same_neighbours
    }
}
