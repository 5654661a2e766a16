//! Installs Berth in a cluster, keeps it as its GPUManager says, upgrades it and takes it away.
//!
//! Each pass reads what is there and writes what differs. It remembers nothing that matters, so it
//! can be killed at any step.

mod cluster;
mod compare;
mod kubeconfig;
mod operations;
mod preview;
mod reconcile;
mod render;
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

/// The field manager, and the value of [`MANAGED_BY`].
const OPERATOR: &str = "berth-operator";
const MANAGED_BY: &str = "app.kubernetes.io/managed-by";
/// The name of the GPUManager that an object belongs to.
const OWNER: &str = "berth.dev/gpu-manager";
