//! Nodes that have an agent: joining, leases, failed cards and removal.

use std::sync::Arc;

use berth_model::allocation::EvictionCause;
use berth_model::node::NodeSpec;
use berth_model::node_info::{Lease, NodeInfo};
use berth_model::pod::{Outcome, PodUid};
use berth_model::request::Removal;
use berth_model::run::Report;
use berth_model::time::{Timestamp, format_span};
use berth_model::{HashSet, names};
use uuid::Uuid;

use super::overlay::Overlay;
use crate::agent::{AgentRow, LeaseStatus, LeaseTimeouts, not_the_agent};
use crate::allocation::{AllocationRow, AllocationState, Executor};
use crate::rejection::Rejection;

impl Overlay<'_> {
    pub fn report_node(&mut self, node: &str, report: &Report) -> Result<(), Rejection> {
        let before = self.state.agents.get(node);
        let agent = agent_after(before, report, self.now)?;
        let has_new_info = before.is_none_or(|before| before.info != agent.info);
        let has_new_lease = before.is_some_and(|before| before.lease != agent.lease);
        if has_new_info || has_new_lease || report.machine.is_some() {
            let mut spec = match self.state.node_specs.get(node) {
                Some(spec) => NodeSpec::clone(spec),
                None => {
                    self.delta.new_nodes.push(node.to_owned());
                    NodeSpec { name: node.to_owned(), ..NodeSpec::default() }
                }
            };
            if let Some(before) = before.filter(|_| !spec.is_mirrored()) {
                for key in before.info.labels(node).keys() {
                    spec.labels.remove(key);
                }
            }
            self.update_node(spec, &agent);
        }
        if has_new_info {
            self.evict_from_failed_cards(node, &agent.info);
        }
        if before.is_none() {
            self.delta.follow_ups.joined_nodes.push(node.to_owned());
        }
        if let Some(metrics) = &report.metrics {
            self.delta.node_metrics.insert(node.to_owned(), metrics.clone());
        }
        self.delta.agents.insert(node.to_owned(), Some(agent));
        Ok(())
    }

    fn update_node(&mut self, spec: NodeSpec, agent: &AgentRow) {
        let spec = agent.applied_to(spec);
        let inventory = agent.inventory_of(&spec);
        self.delta.follow_ups.usage.nodes.push((spec.name.clone(), Some(inventory)));
        self.delta.node_specs.insert(spec.name.clone(), Arc::new(spec));
    }

    fn pods_on(&self, node: &str, is_wanted: impl Fn(&AllocationRow) -> bool) -> Vec<PodUid> {
        let wanted = self.allocations_on(node).filter(|allocation| is_wanted(allocation));
        wanted.map(|allocation| allocation.owner.pod).collect()
    }

    fn evict_from_failed_cards(&mut self, node: &str, info: &NodeInfo) {
        for (resource, id, why) in info.failed_gpus() {
            let pods = self.pods_on(node, |allocation| {
                let mut grants = allocation.placement.grants.iter();
                allocation.executor != Executor::None
                    && grants.any(|grant| grant.resource == resource && grant.id == id)
            });
            let kind = if resource == names::GPU { "card" } else { "MIG instance" };
            let message = format!("{kind} {id} of node {node} has failed: {why}");
            self.evict_with_gangs(&pods, EvictionCause::DeviceFailed, &message);
        }
    }

    pub fn check_leases(
        &mut self,
        nodes: &[String],
        heartbeats: &[(String, Uuid)],
        timeouts: LeaseTimeouts,
    ) {
        let state = self.state;
        let batch: HashSet<(&str, Option<Uuid>)> = heartbeats
            .iter()
            .map(|(node, instance_id)| (node.as_str(), Some(*instance_id)))
            .collect();
        for node in nodes {
            let Some((agent, spec)) = state.agents.get(node).zip(state.node_specs.get(node)) else {
                continue;
            };
            // A kubelet's pods go on running without the agent.
            let pods = self.pods_on(node, |allocation| allocation.executor == Executor::Agent);
            let status = LeaseStatus {
                lease: agent.lease,
                last_heartbeat: agent.last_heartbeat,
                is_in_batch: batch.contains(&(node.as_str(), agent.instance_id)),
                has_pods: !pods.is_empty(),
            };
            let Some(lease) = state.heartbeat_window.next_lease(status, timeouts) else { continue };
            let agent = AgentRow { lease, ..agent.clone() };
            self.update_node(NodeSpec::clone(spec), &agent);
            self.delta.agents.insert(node.clone(), Some(agent));
            if lease == Lease::Lost {
                let silence = format_span(timeouts.lost_after.as_secs_f64());
                let message = format!("node {node} has been silent for {silence}");
                self.evict_with_gangs(&pods, EvictionCause::NodeLost, &message);
                for pod in pods {
                    self.requeue(pod);
                }
            }
        }
    }

    pub fn adopt_pods(&mut self, nodes: &[String]) {
        for node in nodes {
            for pod in self.pods_on(node, |allocation| allocation.executor == Executor::None) {
                if let Some(allocation) = self.allocation_mut(pod) {
                    allocation.executor = Executor::Agent;
                }
            }
        }
    }

    /// Nobody is left to report that their deleted pods have stopped. An agent that still runs joins again.
    pub fn remove_agents(&mut self, nodes: &[String]) {
        for node in nodes {
            let is_deleted =
                |row: &AllocationRow| matches!(row.state, AllocationState::Deleted { .. });
            for pod in self.pods_on(node, is_deleted) {
                self.release(pod);
            }
            self.delta.agents.insert(node.clone(), None);
        }
    }

    /// Whether pods still run on the nodes is checked later, when their usage is locked.
    pub fn remove_nodes(&mut self, removals: Vec<Removal>) {
        for removal in removals {
            let node = &removal.key.name;
            if removal.force {
                for pod in self.pods_on(node, |_| true) {
                    self.finish(pod, Outcome::Failed);
                }
            }
            self.remove_agents(std::slice::from_ref(node));
            self.delta.follow_ups.usage.removed_nodes.push(removal);
        }
    }
}

/// On one machine the newest agent wins. Another machine must wait for the node to fall silent.
fn agent_after(
    before: Option<&AgentRow>,
    report: &Report,
    now: Timestamp,
) -> Result<AgentRow, Rejection> {
    let machine = match (before, &report.machine) {
        (None, None) => return Err(Rejection::NotJoined),
        (Some(before), Some(machine))
            if before.machine != *machine && before.lease == Lease::Ready =>
        {
            let why = "an agent on another machine is running as this node";
            return Err(Rejection::OtherAgent(why.to_owned()));
        }
        (_, Some(machine)) => machine,
        (Some(before), None) if before.instance_id == Some(report.instance_id) => &before.machine,
        (Some(before), None) => {
            return Err(not_the_agent(before.instance_id, &before.machine, report.instance_id));
        }
    };
    let info = match (&report.info, before) {
        (Some(info), _) => Arc::new(info.clone()),
        (None, Some(before)) => before.info.clone(),
        (None, None) => return Err(Rejection::NotJoined),
    };
    Ok(AgentRow {
        machine: machine.clone(),
        instance_id: if report.is_shutting_down { None } else { Some(report.instance_id) },
        lease: if report.is_shutting_down { Lease::Silent } else { Lease::Ready },
        last_heartbeat: now,
        info,
    })
}
