//! What one step has changed, in the workload's terms.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_lifecycle::State;
use berth_lifecycle::allocation::AllocationRow;
use berth_model::run::RunId;
use berth_model::time::Timestamp;

use crate::faults::ledger::pod_name;
use crate::faults::nodes;
use crate::faults::workload::{Group, Workload};

pub type Check = Result<(), String>;

pub fn ensure(is_true: bool, otherwise: impl FnOnce() -> String) -> Check {
    if is_true { Ok(()) } else { Err(otherwise()) }
}

/// A pod with an allocation.
pub struct Allocated {
    pub name: String,
    pub group: usize,
    pub node: usize,
    pub row: AllocationRow,
    /// How long after its plan it was committed. Its allocator expects its end that much too early.
    pub commit_delay: Duration,
}

pub type Allocations = BTreeMap<RunId, Allocated>;

pub fn allocations(workload: &Workload, state: &State) -> Allocations {
    let allocated = |row: &AllocationRow| {
        let name = pod_name(state, row.owner.pod);
        Allocated {
            name: name.to_owned(),
            group: workload.group_of(name).number,
            node: nodes::number(state.node_name(row.placement.node)),
            row: row.clone(),
            commit_delay: Duration::ZERO,
        }
    };
    state.allocations().map(|row| (row.owner, allocated(row))).collect()
}

/// In the processes' time.
#[derive(Clone, Copy)]
pub struct StepTimes {
    /// When the state was read that the step's placements rest on.
    pub planned_at: Timestamp,
    pub now: Timestamp,
}

pub struct Step<'a> {
    pub workload: &'a Workload,
    pub state: &'a State,
    pub clock: Timestamp,
    pub times: StepTimes,
    pub before: &'a Allocations,
    pub after: &'a Allocations,
}

impl<'a> Step<'a> {
    pub fn group(&self, pod: &Allocated) -> &'a Group {
        &self.workload.groups[pod.group]
    }

    pub fn allocated(&self) -> impl Iterator<Item = &'a Allocated> + use<'a> {
        self.after.values()
    }

    /// The pods that have not been asked to stop.
    pub fn placed(&self) -> impl Iterator<Item = &'a Allocated> + use<'a> {
        self.allocated().filter(|pod| pod.row.is_placed())
    }

    pub fn is_new(&self, pod: &Allocated) -> bool {
        !self.before.contains_key(&pod.row.owner)
    }

    pub fn started(&self) -> impl Iterator<Item = &'a Allocated> {
        self.allocated().filter(|pod| self.is_new(pod))
    }

    /// As they were before the step.
    pub fn ended(&self) -> impl Iterator<Item = &'a Allocated> {
        self.before.values().filter(|pod| !self.after.contains_key(&pod.row.owner))
    }

    pub fn evicted(&self) -> impl Iterator<Item = &'a Allocated> {
        self.allocated().filter(|pod| {
            let before = self.before.get(&pod.row.owner);
            pod.row.eviction.is_some() && before.is_none_or(|before| before.row.eviction.is_none())
        })
    }
}
