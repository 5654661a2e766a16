//! The model's commit: each group of a plan is checked again, and done whole or not at all.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::allocation::Allocation;
use berth_model::batch::{Plan, PlannedGroup};
use berth_model::pod::{Outcome, PodUid};

use super::journal::Entry;
use super::model::{ClaimRow, Model};

impl Model {
    /// For each group, whether it was done. `None` if another now leads.
    pub fn commit(&mut self, epoch: i64, plan: &Plan) -> Option<Vec<bool>> {
        if epoch != self.epoch {
            return None;
        }
        let unplaced = self.pods.iter().filter(|(uid, _)| !self.claims.contains_key(uid));
        let mut waiting: BTreeSet<PodUid> =
            unplaced.filter(|(_, pod)| pod.outcome.is_none()).map(|(uid, _)| *uid).collect();
        let (mut done, mut entry, mut is_new_edition) = (Vec::new(), Entry::default(), false);
        let stands: Vec<bool> =
            plan.groups.iter().map(|group| self.premises_hold(plan, group)).collect();
        for (group, stands) in plan.groups.iter().zip(stands) {
            let may_rest_on_failure =
                done.contains(&false) && (group.hold.is_some() || !group.evictions.is_empty());
            let is_valid = plan.edition == self.edition
                && !may_rest_on_failure
                && stands
                && self.may_evict_and_hold(group, &waiting)
                && group.members.iter().all(|(member, _)| waiting.remove(&member.uid));
            let passes = is_valid && self.books.try_allocate(group);
            self.refusals_for_room += usize::from(is_valid && !passes);
            if passes {
                self.carry_out(group, &mut entry);
                is_new_edition |= !group.only_places();
            }
            done.push(passes);
        }
        self.edition += i64::from(is_new_edition);
        self.journal.extend(done.contains(&true).then_some(Entry { claims: true, ..entry }));
        Some(done)
    }

    fn premises_hold(&self, plan: &Plan, group: &PlannedGroup) -> bool {
        let staying = || self.claims.values().filter(|row| row.stays()).map(|row| &row.claim);
        let is_enough = group.terms.gang.as_ref().filter(|_| group.size() > 0).is_none_or(|gang| {
            let placed = staying().filter(|claim| claim.terms.gang == group.terms.gang).count();
            let members =
                self.pods.values().filter(|pod| pod.queued.lane.gang() == group.terms.gang);
            let succeeded = members.filter(|pod| pod.outcome == Some(Outcome::Succeeded)).count();
            placed + succeeded + group.size() >= self.bindings[gang].spec.min_member as usize
        });
        let mut unknown = staying().filter(|claim| !plan.known_pods.contains(&claim.pod));
        is_enough
            && !unknown
                .any(|claim| group.preempted_nodes().any(|node| node == claim.placement.node))
    }

    fn may_evict_and_hold(&self, group: &PlannedGroup, waiting: &BTreeSet<PodUid>) -> bool {
        let mut held = group.hold.iter().flat_map(|hold| &hold.members);
        held.all(|(uid, at)| {
            waiting.contains(uid) && self.books.nodes[&at.node].generation == at.generation
        }) && group
            .evictions
            .iter()
            .all(|own| self.claims.get(&own.pod).is_some_and(ClaimRow::stays))
    }

    fn carry_out(&mut self, group: &PlannedGroup, entry: &mut Entry) {
        for (member, placement) in &group.members {
            let pod = &self.pods[&member.uid];
            let claim = Arc::new(Allocation {
                pod: member.uid,
                queue: group.queue.clone(),
                placement: placement.clone(),
                terms: group.meta_of(member),
                started: self.clock,
                ends: pod.queued.duration.map(|duration| self.clock + duration),
                leaves: None,
            });
            entry.note(&claim);
            entry.churn.started += 1;
            let (name, attempt) = (pod.name.clone(), pod.attempt);
            self.claims.insert(member.uid, ClaimRow { claim, name, attempt, evicted_for: None });
        }
        group.evictions.iter().for_each(|eviction| self.evict(eviction, entry));
        for id in group.ended_reservations.iter().copied().chain(group.hold.iter().map(|hold| hold.id())) {
            for (uid, placement) in self.holds.remove(&id).iter().flat_map(|gone| &gone.members) {
                entry.pods.insert(*uid);
                entry.freed_nodes.insert(placement.node);
            }
            entry.holds.insert(id);
        }
        if let Some(hold) = &group.hold {
            entry.pods.extend(hold.members.iter().map(|(uid, _)| *uid));
            self.holds.insert(hold.id(), hold.clone());
        }
    }
}
