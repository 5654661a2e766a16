//! Installs, reconciles, upgrades and removes Berth in a cluster, as a GPUManager specifies.
//!
//! Each pass reads the live objects and writes what differs. The operator keeps no state that
//! matters, so it can be killed at any step.

mod cluster;
mod commands;
mod compare;
mod kubeconfig;
mod names;
mod object;
mod operations;
mod reconcile;
mod render;
mod rollout;
mod secrets;
mod service;
mod spec;
mod status;

pub use cluster::{Cluster, FakeCluster};
pub use commands::{diff, render, uninstall};
pub use operations::{Failure, Operations};
pub use reconcile::Reconciler;
pub use service::run;
pub use spec::GpuManager;

/// The entry points return boxed futures, so that a caller does not compile their bodies again.
type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
