//! How soon placement resumes after a fault. A broken invariant ends the run.

use crate::support::faults::put_through;
use crate::{Finding, median};

const FAULTS: usize = 200;

pub fn measure() -> Vec<Finding> {
    let mut ordeal = put_through(FAULTS, 2);
    ordeal.recoveries.sort_by_key(|(_, took)| std::cmp::Reverse(*took));
    eprintln!("the slowest recoveries: {:.1?}", &ordeal.recoveries[..10]);
    let seconds: Vec<f64> = ordeal.recoveries.iter().map(|(_, took)| took.as_secs_f64()).collect();
    let slowest = seconds[0];
    vec![Finding {
        what: "Placement resumes, after each of 200 faults",
        measured: format!(
            "median {:.1} s, slowest {slowest:.1} s; {} pods, none lost",
            median(seconds),
            ordeal.acknowledged_pods
        ),
        target: "within 5 s",
        is_met: slowest <= 5.0,
    }]
}
