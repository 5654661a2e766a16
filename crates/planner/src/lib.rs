//! Where a group of pods goes: which nodes, and which cards. Pure and deterministic.
//!
//! Nodes that look alike form a class, and each shape keeps its classes in a heap by cost, so a
//! decision scores only the classes that are new since that shape last asked. `docs/packing.md`
//! describes the policies.

mod cluster;
mod company;
mod deploy;
mod explain;
mod gang;
mod group;
mod holes;
mod index;
mod mix;
mod planner;
mod policy;
mod profiles;
mod room;
mod search;
mod stranded;
#[cfg(test)]
mod tests;
mod topology;

pub use company::{Company, Neighbourhood, ShutOut};
pub use deploy::{NodeCopies, Replicas};
pub use gang::{Alike, by_shape};
pub use group::{Excess, Places, Request};
pub use planner::{Choice, Planner};
pub use policy::Policy;
pub use stranded::{GpuUse, gpu_use_by_model};
pub use topology::Locality;
