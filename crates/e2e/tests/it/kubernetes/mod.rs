//! Berth as the scheduler of a real API server, and beside a real kubelet.

mod admission;
mod autoscaling;
mod controllers;
mod day_two;
mod differential;
mod faults;
pub mod foreign;
mod kinds;
pub mod kubelet;
mod mirror;
mod pod_group;
mod scheduling;
mod takeover;
mod tenancy;
mod utilisation;
mod webhook;
