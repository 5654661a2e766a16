//! Accepts work durably, and decides who goes next. One replica leads and the others stand by;
//! all of them publish calls and answer look-ups.
//!
//! [`Core`] decides, synchronously; `dispatch` connects it to NATS and Postgres.

mod budgets;
mod core;
mod dispatch;
mod gauges;
mod leader;
mod manager;
mod service;
mod wire;

pub use crate::core::{Core, Effect, Event};
pub use service::start;
