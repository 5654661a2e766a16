//! Installs, reconciles, upgrades and removes Berth in a cluster, as a GPUManager specifies.
//!
//! Each pass reads the live objects and writes what differs. The operator keeps no state that
//! matters, so it can be killed at any step.

mod cluster;
mod compare;
mod kubeconfig;
mod names;
mod object;
mod operations;
mod preview;
mod reconcile;
mod render;
mod rollout;
mod secrets;
mod service;
mod spec;
mod status;

pub use cluster::{Cluster, FakeCluster};
pub use operations::{Failure, Operations};
pub use preview::{diff, render, uninstall};
pub use reconcile::Reconciler;
pub use service::run;
pub use spec::Manager;
