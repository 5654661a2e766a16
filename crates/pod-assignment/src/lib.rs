//! Applies assignment rules to new pods, on Kubernetes as an admission webhook, and tracks which
//! rules match each pod now. Any number of replicas may run.

mod assigner;
mod review;
mod service;
mod tracker;
mod webhook;

pub use service::start;
