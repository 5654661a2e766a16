//! The simulated nodes, which are known by number, and their leases.

use std::time::Duration;

use berth_lifecycle::agent::LeaseTimeouts;
use berth_model::accounts::NodeAccounts;
use berth_model::names;
use berth_model::node_info::{DeviceInfo, NodeInfo};
use uuid::Uuid;

pub const CARDS: u32 = 4;
pub const CARD_MIB: u32 = 40_000;
pub const CORES: u32 = 16;
pub const NUMA_NODES: u32 = 2;
pub const MEMORY_GIB: u32 = 64;
/// How many volumes of the limited driver a node can attach.
pub const ATTACH_LIMIT: u32 = 2;
/// A resource plugin has this many licence seats on each node, and `SEATS_IN_ALL` over all nodes.
pub const SEATS: u32 = 2;
pub const SEATS_IN_ALL: u32 = 3;
pub const PLUGIN: &str = "licence";
/// A node of Kubernetes, with free cards that no pod here may have.
pub const KUBERNETES_NODE: usize = 9;
pub const LEASE_TIMEOUTS: LeaseTimeouts =
    LeaseTimeouts { silent_after: Duration::from_secs(3), lost_after: Duration::from_secs(7) };

pub fn name(node: usize) -> String {
    format!("n{node}")
}

pub fn number(name: &str) -> usize {
    name[1..].parse().unwrap()
}

pub fn zone(node: usize) -> usize {
    node / 2
}

pub fn gpu_model(node: usize) -> &'static str {
    if node == 1 { "H100" } else { "A100" }
}

pub fn numa_node_of_card(slot: u32) -> u32 {
    slot / (CARDS / NUMA_NODES)
}

pub fn numa_node_of_core(core: u32) -> u32 {
    core / (CORES / NUMA_NODES)
}

pub fn agent_process(node: usize) -> Uuid {
    Uuid::from_u128(node as u128 + 1)
}

pub fn info(node: usize, accounts: NodeAccounts) -> NodeInfo {
    let card = |slot| DeviceInfo {
        id: format!("card-{slot}"),
        model: gpu_model(node).to_owned(),
        memory_mib: CARD_MIB,
        numa: Some(numa_node_of_card(slot)),
        ..DeviceInfo::default()
    };
    let capacity =
        [(names::CPU, i128::from(CORES) * 1000), (names::MEMORY, i128::from(MEMORY_GIB) << 30)];
    NodeInfo {
        capacity: capacity.into_iter().collect(),
        cores: (0..CORES).map(|core| (core, Some(numa_node_of_core(core)))).collect(),
        runs_processes: true,
        runs_containers: true,
        accounts,
        devices: [(names::GPU.to_owned(), (0..CARDS).map(card).collect())].into(),
        ..NodeInfo::default()
    }
}
