//! Where a group of pods goes: which nodes, and which cards. Pure and deterministic.
//!
//! Nodes that look alike form a class, and each shape keeps its classes in a heap by cost, so a
//! decision scores only the classes that are new since the shape's last decision. `docs/packing.md`
//! describes the policies.

mod capacity;
mod claims;
mod cluster;
mod defrag;
mod deploy;
mod device_scores;
mod explain;
mod fragments;
mod gang;
mod group;
mod index;
mod inter_pod;
mod inter_pod_placement;
mod mix;
mod movable_cards;
mod moves;
mod planner;
mod policy;
mod profiles;
mod ranking;
mod request;
mod search;
mod stranded;
#[cfg(test)]
mod tests;
mod topology;

pub use defrag::{Defragmentation, defragment};
pub use deploy::NodeCopies;
pub use group::QuotaExcess;
pub use inter_pod::{InterPodState, PodIndex};
pub use inter_pod_placement::InterPodBlocker;
pub use moves::{Movable, MoveRequest, Moves};
pub use planner::{Choice, Planner};
pub use policy::Policy;
pub use request::{Locality, Placements, Replicas, Request, ShapeGroup, group_by_shape};
pub use stranded::{GpuUsage, gpu_usage_by_model};
