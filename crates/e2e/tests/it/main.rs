//! Berth, tested through its binary. `simulated` needs no servers; `live` starts a real Postgres and
//! a real NATS for each test, and fails if they are not installed.

mod daily;
mod dashboard;
mod dra;
mod faults;
mod fuzzed;
mod gpus;
mod isolation;
mod kubernetes;
mod limits;
mod live;
mod manual;
mod node;
mod operator;
mod pinned;
mod project;
mod resources;
mod simulated;
mod slurm;
mod support;
