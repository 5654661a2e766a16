//! Plans placements and commits them. Any number of replicas may run.
//!
//! [`Core`] decides, synchronously; `service` connects it to NATS and Postgres.

mod core;
mod observe;
mod service;
mod wire;

pub use crate::core::{Core, Effect, Event, Options};
pub use service::start;
