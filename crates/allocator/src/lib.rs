//! Plans placements and commits them, and answers for resources. Any number of replicas may run.
//!
//! [`berth_scheduler::allocator::Core`] decides; this crate connects it to NATS, Postgres and
//! resource plugins.

mod observe;
mod placer;
mod plugin_worker;
mod plugins;
mod resources;
mod service;
mod start;
mod wire;

pub use start::start;
