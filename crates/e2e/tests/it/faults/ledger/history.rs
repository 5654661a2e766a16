//! Writes in words, for traces and for telling what a seed has exercised.

use berth_lifecycle::allocation::AllocationState;
use berth_lifecycle::{Delta, State};
use berth_model::batch::Plan;
use berth_model::pod::PodUid;
use berth_model::run::{RunEvent, RunId};

/// A deleted pod is known by name only while it has an allocation.
pub fn pod_name(state: &State, uid: PodUid) -> &str {
    match (state.pod(uid), state.allocation_of(uid).map(|allocation| &allocation.state)) {
        (Some(pod), _) => &pod.name,
        (None, Some(AllocationState::Deleted { name: Some(name), .. })) => name,
        (None, _) => "?",
    }
}

pub fn of_report(state: &State, run: RunId, event: &RunEvent) -> String {
    let is_current = state.allocation_of(run.pod).is_some_and(|allocation| allocation.owner == run);
    let what = match event {
        RunEvent::Status(status) if status.was_stopped => "Stopped",
        RunEvent::Status(status) => status.outcome.map_or("Running", |outcome| outcome.phase()),
        RunEvent::Rejected(_) => "Rejected",
        RunEvent::Unlisted(_) => "Unlisted",
        RunEvent::DevicesAllocated(_) => "DevicesAllocated",
    };
    format!("{}{} {what}", if is_current { "" } else { "stale " }, pod_name(state, run.pod))
}

pub fn of_leases(delta: &Delta) -> Vec<String> {
    let mut lines = Vec::new();
    for (node, agent) in &delta.agents {
        lines.push(format!("{node} is {}", agent.as_ref().unwrap().lease.name()));
    }
    if !delta.ended_allocations.is_empty() {
        lines.push(format!("a lost node's {} allocations end", delta.ended_allocations.len()));
    }
    lines
}

pub fn of_plan(state: &State, plan: &Plan) -> String {
    let name = |uid: PodUid| pod_name(state, uid);
    let mut groups = Vec::new();
    for group in &plan.groups {
        let mut steps = Vec::new();
        for (member, placement) in &group.members {
            steps.push(format!("{} on {}", name(member.uid), state.node_name(placement.node)));
        }
        if plan.is_outside_batch() {
            steps.push("with seats".to_owned());
        }
        for eviction in &group.evictions {
            steps.push(format!("{} {:?}", name(eviction.pod), eviction.cause));
        }
        for id in &group.ended_reservations {
            steps.push(format!("unreserve {}", name(PodUid(id.0))));
        }
        for (uid, placement) in
            group.reservation.iter().flat_map(|reservation| &reservation.members)
        {
            steps.push(format!("reserve {} on {}", name(*uid), state.node_name(placement.node)));
        }
        groups.push(steps.join(", "));
    }
    groups.join("; ")
}
