//! Berth as the scheduler of a real API server, and beside a real kubelet.

mod differential;
mod faults;
mod foreign;
mod kubelet;
mod mirror;
mod scheduling;
mod webhook;
