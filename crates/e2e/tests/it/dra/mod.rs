//! Dynamic Resource Allocation, in simulations and on a real API server.

mod checker;
mod differential;
mod eviction;
mod examples;
mod faults;
mod live;
mod simulated;
