//! The writes that an allocator commits, and the news that the cores hear of all writes.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use berth_allocator as allocator;
use berth_model::allocation::Allocation;
use berth_model::batch::PlannedGroup;
use berth_model::changes::{Changes, NodeState, QueueState, Churn};
use berth_model::inter_pod::ChangedPods;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_queue_binding as queues;

use super::{Departure, Evicted, World};

/// What has been written since the cores last heard.
#[derive(Default)]
pub struct Unheard {
    pub nodes: BTreeSet<NodeId>,
    pub queues: BTreeSet<Arc<str>>,
    pub pods: Vec<usize>,
    /// The pods among those whose claims changed.
    pub claims: Vec<usize>,
    pub holds: BTreeSet<PodUid>,
    pub neighbours: ChangedPods,
    pub ended: u64,
}

impl World<'_> {
    pub(super) fn commit(&mut self, group: PlannedGroup) {
        assert!(
            self.books.try_allocate(&group),
            "with no rival, a plan must pass the ledger's check: {group:?}"
        );
        self.unheard.queues.extend((!group.members.is_empty()).then(|| group.queue.clone()));
        for (member, placement) in &group.members {
            self.start(member.uid.number(), placement.clone(), group.meta_of(member));
        }
        let taker = group.hold.as_ref().map(|hold| hold.id().number());
        for eviction in group.evictions {
            let (number, leaves) = (eviction.pod.number(), self.now + eviction.grace);
            let pod = &mut self.pods[number];
            let claim = pod
                .claim
                .take()
                .filter(|claim| claim.leaves.is_none())
                .expect("a victim is placed");
            pod.claim = Some(Arc::new(Allocation { leaves: Some(leaves), ..Allocation::clone(&claim) }));
            pod.preemptions += 1;
            pod.keep_checkpoint(self.now - claim.started);
            self.departures.push(Reverse((leaves, Departure::Requeues, number, pod.attempt)));
            self.unheard.pods.push(number);
            self.evicted.push(Evicted { at: self.now, claim, eviction, taker });
        }
        for id in group.ended_reservations.into_iter().chain(group.hold.as_ref().map(|hold| hold.id())) {
            let gone = self.holds.remove(&id);
            self.unheard
                .nodes
                .extend(gone.iter().flat_map(|hold| hold.placements()).map(|at| at.node));
            self.unheard.holds.insert(id);
        }
        self.holds.extend(group.hold.map(|hold| (hold.id(), hold)));
    }

    pub(crate) fn queue_state(&self, name: &str) -> Option<QueueState> {
        Some(QueueState {
            name: name.to_owned(),
            spec: self.scenario.start.catalog.queues.get(name)?.clone(),
            used: self.books.queues[name].used.clone(),
            is_over_budget: self.budgets.is_over(name),
        })
    }

    /// What both cores hear of.
    fn news(&self, unheard: &Unheard, rest: Changes) -> Changes {
        let nodes = unheard.nodes.iter().filter_map(|&id| {
            let spec = self.scenario.start.nodes.get(id.0 as usize)?.spec.clone()?;
            Some(NodeState { id, spec, book: self.books.nodes[&id].clone() })
        });
        Changes {
            now: self.now,
            nodes: nodes.collect(),
            queues: unheard.queues.iter().filter_map(|name| self.queue_state(name)).collect(),
            holds: unheard.holds.iter().filter_map(|id| self.holds.get(id).cloned()).collect(),
            removed_reservations: unheard
                .holds
                .iter()
                .filter(|id| !self.holds.contains_key(id))
                .copied()
                .collect(),
            churn: Churn { started: 0, ended: unheard.ended },
            neighbours: unheard.neighbours.clone(),
            has_writes: true,
            ..rest
        }
    }

    pub(super) fn spread_news(&mut self, rest: Changes) {
        let unheard = std::mem::take(&mut self.unheard);
        let mut changes = self.news(&unheard, rest);
        let (held, gone): (Vec<usize>, _) =
            unheard.claims.iter().partition(|pod| self.pods[**pod].claim.is_some());
        self.allocator.step(allocator::Event::Changed(Changes {
            claims: held.into_iter().filter_map(|pod| self.pods[pod].claim.clone()).collect(),
            removed_allocations: gone.into_iter().map(PodUid::numbered).collect(),
            ..changes.clone()
        }));
        changes.freed_queues = changes.queues.iter().map(|queue| queue.name.clone()).collect();
        changes.pods = unheard.pods.iter().map(|number| self.queued(*number)).collect();
        self.tell_queues(queues::Event::Changed(changes));
    }

    /// The allocator knows what it did.
    pub(super) fn tell_queues_of_commit(&mut self) {
        let unheard = std::mem::take(&mut self.unheard);
        let pods = unheard.pods.iter().map(|number| self.queued(*number)).collect();
        let changes = self.news(&unheard, Changes { pods, ..Changes::default() });
        self.tell_queues(queues::Event::Changed(changes));
    }
}
