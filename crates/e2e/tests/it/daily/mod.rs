//! A researcher's day: streams into jobs, inputs, batch work and the Python package.

mod batch;
mod direct_writes;
mod inputs;
mod jobs;
mod manifests;
mod python;
mod streams;

use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::eventually;

fn report(cluster: &Cluster, name: &str) -> Value {
    cluster.run(&format!("report {name} -o json")).json()
}

/// Gives the job's report.
#[track_caller]
fn until_state(cluster: &Cluster, name: &str, state: &str) -> Value {
    eventually(&format!("{name} is {state}"), || {
        Some(report(cluster, name)).filter(|report| report["state"] == state)
    })
}
