//! Silent and lost nodes, and the rule that a lost node alone is excused from: capacity is freed
//! only when its pod is gone.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_lifecycle::State;
use berth_model::node_info::Lease;
use berth_model::run::RunId;
use berth_model::time::Timestamp;

use super::step::{Allocated, Check, Step, ensure};
use crate::faults::agent::Agent;
use crate::faults::nodes::{self, LEASE_TIMEOUTS};

/// A jump of the clock that is too small to look like an outage counts as silence.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Leases {
    lost_nodes: BTreeSet<usize>,
    /// The runs that a node had when it was lost. They go on until its agent is back.
    stale_runs: BTreeSet<RunId>,
}

impl Leases {
    pub fn check(&mut self, step: &Step, agents: &[Agent], now: Timestamp) -> Check {
        let lease_of = |node: usize| step.state.agents[&nodes::name(node)].lease;
        for pod in step.started() {
            ensure(lease_of(pod.node) == Lease::Ready, || {
                format!("{} starts on a node that is not ready", pod.name)
            })?;
        }
        for (node, agent) in agents.iter().enumerate() {
            if lease_of(node) != Lease::Lost {
                self.lost_nodes.remove(&node);
                continue;
            }
            ensure(step.allocated().all(|pod| pod.node != node), || {
                format!("node {node} is lost, and keeps a pod")
            })?;
            if self.lost_nodes.insert(node) {
                let silence = now.since(agent.last_heartbeat);
                ensure(silence + CLOCK_TOLERANCE >= LEASE_TIMEOUTS.lost_after, || {
                    format!("node {node} is lost after only {silence:?}")
                })?;
                for pod in step.ended().filter(|pod| pod.node == node) {
                    self.stale_runs.insert(pod.row.owner);
                    is_requeued_with_its_gang(step, pod)?;
                }
            }
        }
        Ok(())
    }

    pub fn check_live_runs(&self, state: &State, agents: &[Agent], now: Timestamp) -> Check {
        for (id, run) in agents.iter().flat_map(|agent| &agent.runs) {
            let allocation = state.allocation_of(id.pod);
            let is_allocated =
                allocation.is_some_and(|row| row.owner == *id && row.placement == run.placement);
            ensure(is_allocated || run.ends_at <= now || self.stale_runs.contains(id), || {
                format!("{} still runs, and its capacity has been freed", run.name)
            })?;
        }
        Ok(())
    }
}

fn is_requeued_with_its_gang(step: &Step, lost: &Allocated) -> Check {
    let name = &lost.name;
    if let Some(pod) = step.state.pod(lost.row.owner.pod).filter(|pod| pod.failure.is_none()) {
        ensure(pod.outcome.is_none() && pod.attempt > lost.row.owner.attempt, || {
            format!("{name} has lost its node, and is not requeued")
        })?;
    }
    let breaks_gang = lost.row.is_placed() && step.group(lost).min_member() > 1;
    ensure(!breaks_gang || step.placed().all(|pod| pod.group != lost.group), || {
        format!("{name} has lost its node, and its gang runs on")
    })
}
