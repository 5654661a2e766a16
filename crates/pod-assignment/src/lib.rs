//! Applies assignment rules to new pods, on Kubernetes as its admission webhook, and keeps track of which rules match each pod now. Any
//! number of replicas may run.

mod admission;
mod assigner;
mod service;
mod tracker;
mod webhook;

pub use service::start;
