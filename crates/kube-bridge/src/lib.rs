//! Kubernetes objects in; bindings, evictions and status out.
//!
//! The leading replica keeps a [`view::View`] of Kubernetes and a cache of the ledger's allocations,
//! and acts on the differences between the two. So a new leader can start at any moment.

mod annotations;
mod bridge;
mod claim_calls;
mod conditions;
mod finalizer;
mod headroom;
mod interval;
mod leader;
mod metrics;
mod pod_actions;
mod service;
mod slim;
mod snapshot;
mod status_writer;
mod takeover;
mod victims;
mod view;
mod webhook;

pub use service::start;
pub use snapshot::{ClusterSnapshot, snapshot_cluster};
pub use takeover::{NotAdopted, Takeover};
