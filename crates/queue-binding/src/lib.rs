//! Accepts work durably, and decides who goes next. One replica leads and the others stand by;
//! all of them publish requests and answer look-ups.
//!
//! [`berth_scheduler::queueing::Core`] decides; `dispatch` connects it to NATS and Postgres.

mod budgets;
mod dispatch;
mod gauges;
mod idle;
mod leader;
mod lookups;
mod notices;
mod past_usage;
mod service;
mod wire;

pub use service::start;
