//! Plans placements and commits them, and answers for resources. Any number of replicas may run.
//!
//! [`Core`] decides, synchronously; `service` connects it to NATS, Postgres and resource plugins.

mod core;
mod observe;
mod placer;
mod plugins;
mod resources;
mod service;
mod wire;

pub use crate::core::{Allowance, Core, Effect, Event, Options};
pub use service::start;
