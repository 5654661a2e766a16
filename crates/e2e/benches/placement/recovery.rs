//! How soon placement resumes after a fault. A broken invariant ends the run.

use crate::support::cluster::Cluster;
use crate::support::faults::{Containers, FaultReport, run_with_faults};
use crate::{Measurement, median};

fn measurement(what: &'static str, mut report: FaultReport) -> Measurement {
    report.recoveries.sort_by_key(|(_, took)| std::cmp::Reverse(*took));
    eprintln!("the slowest recoveries: {:.1?}", &report.recoveries[..10]);
    let seconds: Vec<f64> = report.recoveries.iter().map(|(_, took)| took.as_secs_f64()).collect();
    let slowest = seconds[0];
    let pods = report.acknowledged_pods;
    Measurement {
        what,
        measured: format!(
            "median {:.1} s, slowest {slowest:.1} s; {pods} pods, none lost",
            median(seconds)
        ),
        target: "within 5 s",
        is_met: slowest <= 5.0,
    }
}

pub fn measure() -> Vec<Measurement> {
    let of_processes = run_with_faults(&Cluster::start_with(2, &[]), 144, 2);
    let of_containers = run_with_faults(&Containers::start().expect("Docker runs"), 68, 2);
    vec![
        measurement("Placement resumes, after each of 144 faults of processes", of_processes),
        measurement("The same, after each of 68 faults among containers", of_containers),
    ]
}
