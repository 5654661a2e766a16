//! How soon placement resumes after a fault. A broken invariant ends the run.

use crate::support::cluster::Cluster;
use crate::support::faults::{Containers, Ordeal, put_through};
use crate::{Finding, median};

fn finding(what: &'static str, mut ordeal: Ordeal) -> Finding {
    ordeal.recoveries.sort_by_key(|(_, took)| std::cmp::Reverse(*took));
    eprintln!("the slowest recoveries: {:.1?}", &ordeal.recoveries[..10]);
    let seconds: Vec<f64> = ordeal.recoveries.iter().map(|(_, took)| took.as_secs_f64()).collect();
    let (slowest, pods) = (seconds[0], ordeal.acknowledged_pods);
    Finding {
        what,
        measured: format!(
            "median {:.1} s, slowest {slowest:.1} s; {pods} pods, none lost",
            median(seconds)
        ),
        target: "within 5 s",
        is_met: slowest <= 5.0,
    }
}

pub fn measure() -> Vec<Finding> {
    let of_processes = put_through(&Cluster::start_with(2, &[]), 144, 2);
    let of_containers = put_through(&Containers::start().expect("Docker runs"), 68, 2);
    vec![
        finding("Placement resumes, after each of 144 faults of processes", of_processes),
        finding("The same, after each of 68 faults among containers", of_containers),
    ]
}
