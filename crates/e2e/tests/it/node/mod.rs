//! The agent, its device manager, and the pods that it runs.

pub mod containers;
mod endings;
mod faults;
mod manager;
mod output;
mod partitions;
mod plugins;
mod readiness;
mod running;
