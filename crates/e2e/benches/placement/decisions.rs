//! One decision through the index, against a scan of every node.

use std::time::{Duration, Instant};

use berth_manifest::{Input, Intake, ReadOptions};
use berth_model::changes::Churn;
use berth_planner::Policy;
use berth_simulator::{Scenario, Workload};

use crate::{Measurement, Trace, median};

const SEEDS: u64 = 5;

fn scenario(trace: &Trace) -> Scenario {
    let mut input = Input::default();
    let mut intake = Intake::default();
    for csv in [&trace.nodes, &trace.pods] {
        berth_manifest::read("the trace", csv.as_bytes(), ReadOptions::default(), &mut input)
            .unwrap();
    }
    let objects = input
        .documents
        .iter()
        .filter_map(|document| intake.admit(document.json.as_bytes()).unwrap());
    Scenario::new(objects.collect()).unwrap()
}

struct Run {
    /// Mean time for a decision through the index.
    index_micros: f64,
    /// Mean time for a decision by full scan.
    scan_micros: f64,
    /// Decisions for which the index and the scan found different costs.
    mismatches: usize,
}

fn fill(workload: &Workload, seed: u64) -> Run {
    let pods = workload.fill_order(seed);
    // Both passes allocate what the index chooses, so they meet the same states.
    let pass = |by_scan: bool| {
        let mut planner = workload.planner(Policy::Room, seed);
        let mut spent = Duration::ZERO;
        let decide = |shape: &&berth_model::shape::Shape| {
            let started = Instant::now();
            planner.record_arrivals(shape, 1);
            let timed = if by_scan { planner.choose_by_scan(shape) } else { planner.choose(shape) };
            spent += started.elapsed();
            let cost = timed.as_ref().map(|choice| choice.cost);
            if let Some(choice) = if by_scan { planner.choose(shape) } else { timed } {
                planner.allocate(&choice.placement);
                planner.record_churn(Churn { started: 1, ended: 0 });
            }
            cost
        };
        let costs: Vec<Option<i64>> = pods.iter().map(decide).collect();
        (spent.as_secs_f64() * 1e6 / pods.len() as f64, costs)
    };
    let (index_micros, chosen) = pass(false);
    let (scan_micros, least) = pass(true);
    let mismatches = chosen.iter().zip(&least).filter(|(chosen, least)| chosen != least).count();
    Run { index_micros, scan_micros, mismatches }
}

pub fn measure(trace: &Trace) -> Vec<Measurement> {
    let scenario = scenario(trace);
    let workload = Workload::of(&scenario).unwrap();
    let runs: Vec<_> = (1..=SEEDS).map(|seed| fill(&workload, seed)).collect();
    let index = median(runs.iter().map(|run| run.index_micros).collect());
    let scan = median(runs.iter().map(|run| run.scan_micros).collect());
    let differing: usize = runs.iter().map(|run| run.mismatches).sum();
    vec![
        Measurement {
            what: "A decision: index against full scan",
            measured: format!("{index:.1} µs against {scan:.1} µs, {:.1}x", scan / index),
            target: "10x",
            is_met: scan >= 10.0 * index,
        },
        Measurement {
            what: "Decisions that missed the least cost",
            measured: differing.to_string(),
            target: "0",
            is_met: differing == 0,
        },
    ]
}
