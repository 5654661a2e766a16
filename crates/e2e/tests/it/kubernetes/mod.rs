//! Berth as the scheduler of a real API server, and beside a real kubelet.

mod differential;
mod faults;
pub mod foreign;
pub mod kubelet;
mod mirror;
mod scheduling;
mod tenancy;
mod webhook;
