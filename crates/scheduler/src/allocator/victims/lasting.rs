//! When a queue's work may be evicted whatever its age, so that shares converge.
//!
//! Work that ends gives up its room by itself, and the queue with the lowest level goes next. Only
//! an excess that is made of lasting work needs an eviction at any cost.

use berth_fairness::{LeafId, QueueTree, Shortage};
use berth_model::HashMap;
use berth_model::amounts::Amounts;
use berth_model::time::Timestamp;

use crate::allocator::allocations::Running;
use crate::allocator::lost_work::{FairShareWait, WAIT_MAX};
use crate::allocator::view::View;

pub struct Deadlines {
    of_group: Timestamp,
    /// The queues that are above the group's only with their recent work, and when the first of
    /// that work will count as lasting.
    postponed: HashMap<LeafId, Timestamp>,
}

impl Deadlines {
    /// `tree` counts the group's `charge` already, and is left unchanged.
    pub fn new(
        view: &View,
        tree: &mut QueueTree,
        preemptor: LeafId,
        charge: &Amounts,
        wait: FairShareWait,
    ) -> Self {
        let mut postponed: HashMap<LeafId, Timestamp> = HashMap::default();
        if wait.deadline > view.now {
            return Self { of_group: wait.deadline, postponed };
        }
        let lasting_from = |running: &Running| running.started_at + WAIT_MAX;
        let others = view.allocations.all().filter(|it| it.leaf != preemptor && !it.is_terminating);
        let recent: Vec<&Running> = others.filter(|it| lasting_from(it) > view.now).collect();
        for running in &recent {
            let first = postponed.entry(running.leaf).or_insert(Timestamp::MAX);
            *first = lasting_from(running).min(*first);
        }

        let count_recent = |tree: &mut QueueTree, sign| {
            for running in &recent {
                let non_preemptible = running.meta.preemption.non_preemptible;
                tree.charge(running.leaf, &running.placement.charge(), non_preemptible, sign);
            }
        };
        count_recent(tree, -1);
        postponed.retain(|leaf, _| {
            tree.reclaim_reason(preemptor, charge, &Shortage::default(), *leaf).is_none()
        });
        count_recent(tree, 1);
        Self { of_group: wait.deadline, postponed }
    }

    /// The earliest that the group may evict work of any age from the queue `leaf`.
    pub fn of(&self, leaf: LeafId) -> Timestamp {
        self.postponed.get(&leaf).copied().unwrap_or(self.of_group)
    }
}
