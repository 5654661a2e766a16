//! Holds, and the room that they leave to everyone else.
//!
//! A newcomer to a held node must fit there now, and also beside the held group once that starts.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::{Allocation, Admission};
use berth_model::batch::Group;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_model::HashMap;

use super::view::View;

#[derive(Default)]
pub struct Holds {
    by_id: BTreeMap<PodUid, Arc<Reservation>>,
    of_pod: HashMap<PodUid, Arc<Reservation>>,
    on_node: BTreeMap<NodeId, Vec<Arc<Reservation>>>,
    /// Those that have [`Reservation::member_attributes`], as few do.
    with_presences: BTreeSet<PodUid>,
}

pub fn nodes_of(hold: &Reservation) -> BTreeSet<NodeId> {
    hold.placements().map(|placement| placement.node).collect()
}

/// Whether `claim` was let into the room while `hold` stood, so that the hold waits for it too.
pub fn has_entered(claim: &Allocation, hold: &Reservation) -> bool {
    let may_enter = match claim.terms.entry {
        Admission::Backfill => true,
        Admission::Override => !hold.is_preemption,
        Admission::Placed | Admission::Fact => false,
    };
    may_enter && claim.started >= hold.made
}

/// If `claim` is backfill in the room of `hold`, when it counts as having overrun.
pub fn overruns_at(claim: &Allocation, hold: &Reservation) -> Option<Millis> {
    /// A pod that ends on time may be reported a moment late.
    const SLACK: Millis = 1000;
    let is_backfill = claim.terms.entry == Admission::Backfill
        && has_entered(claim, hold)
        && hold.placements().any(|at| at.node == claim.placement.node);
    claim.ends.filter(|_| is_backfill).map(|ends| ends + SLACK)
}

impl Holds {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.by_id.values()
    }

    pub fn of(&self, pod: PodUid) -> Option<&Arc<Reservation>> {
        self.of_pod.get(&pod)
    }

    pub fn on(&self, node: NodeId) -> &[Arc<Reservation>] {
        self.on_node.get(&node).map_or(&[], Vec::as_slice)
    }

    /// The other groups' holds whose ports and anti-affinity `group` must keep clear of.
    pub fn expected_beside(&self, group: &Group) -> Vec<&Reservation> {
        let is_own = |id: PodUid| group.members.iter().any(|member| member.uid == id);
        let others = self.with_presences.iter().filter(|id| !is_own(**id));
        others.map(|id| &*self.by_id[id]).collect()
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.on_node.keys().copied()
    }
}

impl View {
    /// It replaces any of the same id.
    pub fn add_hold(&mut self, hold: Arc<Reservation>) {
        self.end_hold(hold.id());
        self.count_hold(&hold, 1);
        self.holds.of_pod.extend(hold.members.iter().map(|(pod, _)| (*pod, hold.clone())));
        for node in nodes_of(&hold) {
            self.holds.on_node.entry(node).or_default().push(hold.clone());
            self.show_unheld_room(node);
        }
        if !hold.member_attributes.is_empty() {
            self.holds.with_presences.insert(hold.id());
        }
        self.holds.by_id.insert(hold.id(), hold);
    }

    pub fn end_hold(&mut self, id: PodUid) -> Option<Arc<Reservation>> {
        let hold = self.holds.by_id.remove(&id)?;
        self.holds.with_presences.remove(&id);
        self.count_hold(&hold, -1);
        hold.members.iter().for_each(|(pod, _)| drop(self.holds.of_pod.remove(pod)));
        for node in nodes_of(&hold) {
            let others = self.holds.on_node.entry(node).or_default();
            others.retain(|other| other.id() != id);
            if others.is_empty() {
                self.holds.on_node.remove(&node);
            }
            self.show_unheld_room(node);
        }
        Some(hold)
    }

    pub fn show_unheld_room(&mut self, node: NodeId) {
        self.show_room(node, |_| false);
    }

    /// Shows the planner a node's room, less what the holds there need, but for those `ignored`.
    pub fn show_room(&mut self, id: NodeId, ignored: impl Fn(&Reservation) -> bool) {
        let holds = self.holds.on(id);
        if holds.is_empty() {
            self.true_books
                .remove(&id)
                .into_iter()
                .for_each(|book| self.planner.set_book(id, book));
            return;
        }
        let Some(node) = self.planner.node(id) else { return };
        let mut book = self.true_books.entry(id).or_insert_with(|| node.book.clone()).clone();
        let heeded: Vec<&Reservation> = holds.iter().map(|hold| &**hold).filter(|h| !ignored(h)).collect();
        if !heeded.is_empty() {
            book.narrow_to(&self.book_at_start(node, &heeded));
        }
        self.planner.set_book(id, book);
    }

    /// A node as it will be once `holds` have started.
    fn book_at_start(&self, node: &NodeState, holds: &[&Reservation]) -> NodeUsage {
        let mut book = self.true_book(node).clone();
        for claim in self.claims.on(node.id) {
            let is_gone_for = |hold: &&Reservation| {
                hold.awaits.contains(&claim.pod)
                    || has_entered(claim, hold)
                    || claim
                        .ends
                        .zip(hold.starts)
                        .is_some_and(|(ends, starts)| self.now < ends && ends <= starts)
            };
            if claim.leaves.is_some() || holds.iter().any(is_gone_for) {
                book.remove(&claim.placement);
            }
        }
        let placements = holds.iter().flat_map(|hold| hold.placements());
        placements.filter(|at| at.node == node.id).for_each(|placement| book.add(placement));
        book
    }

    /// Whether `hold`, beside the others, still has the room that it was promised.
    pub fn is_sound(&self, hold: &Reservation) -> bool {
        let is_as_planned = |id, generation| {
            self.planner.node(id).is_some_and(|node| node.book.generation == generation)
        };
        hold.placements().all(|placement| is_as_planned(placement.node, placement.generation))
            && nodes_of(hold).into_iter().filter_map(|id| self.planner.node(id)).all(|node| {
                let others = self.holds.on(node.id).iter().map(|other| &**other);
                let holds: Vec<&Reservation> =
                    others.filter(|other| other.id() != hold.id()).chain([hold]).collect();
                !self.book_at_start(node, &holds).is_overbooked()
            })
    }

    /// A node as it will be once the evictions already made have played out.
    pub fn book_after_evictions<'a>(&'a self, node: &'a NodeState) -> Cow<'a, NodeUsage> {
        let mut book = Cow::Borrowed(self.true_book(node));
        for claim in self.claims.on(node.id).iter().filter(|claim| claim.is_leaving) {
            book.to_mut().remove(&claim.placement);
        }
        for hold in self.holds.on(node.id).iter().filter(|hold| hold.is_preemption) {
            let here = hold.placements().filter(|placement| placement.node == node.id);
            here.for_each(|placement| book.to_mut().add(placement));
        }
        book
    }
}
