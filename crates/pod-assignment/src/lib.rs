//! Applies assignment rules to new pods, and keeps track of which rules match each pod now. Any
//! number of replicas may run.

mod assign;
mod service;
mod tracker;

pub use assign::assign;
pub use service::start;
