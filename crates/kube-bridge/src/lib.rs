//! Kubernetes objects in; bindings, evictions and status out.
//!
//! The leading replica keeps a [`view::View`] of Kubernetes and a cache of the ledger's allocations,
//! and acts on the differences between the two. So a new leader can start at any moment.

mod bridge;
mod interval;
mod leader;
mod pod_actions;
mod service;
mod slim;
mod snapshot;
mod status_writer;
mod view;
mod webhook;

pub use service::start;
pub use snapshot::{ClusterSnapshot, snapshot_cluster};
