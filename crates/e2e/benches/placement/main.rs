//! How fast Berth places a trace, as ratios measured in one run. Exits with 1 if one is missed.
//!
//! Run by `scripts/bench [PART...] [NODES.csv PODS.csv]`, which also builds the binary under test.
//! With no part, all parts run; with no files, a trace is generated.

mod admission;
mod agents;
mod backlog;
mod bare_sql;
mod cap;
mod cost;
mod dashboard;
mod decisions;
mod durable;
mod kubernetes;
mod largest;
mod reclaim;
mod recovery;
mod resources;
mod restarts;
mod scale;
mod slurm;
mod steady;
mod streams;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod tenants;

use std::process::ExitCode;

use support::trace::{self, Mix};

pub struct Trace {
    nodes: String,
    pods: String,
}

/// One row of the table: a result and its target.
pub struct Measurement {
    what: &'static str,
    measured: String,
    target: &'static str,
    is_met: bool,
}

impl Measurement {
    fn against(
        what: &'static str,
        (value, baseline): (f64, f64),
        unit: &str,
        target: &'static str,
        is_met: fn(f64) -> bool,
    ) -> Self {
        let places = if value < 10.0 { 2 } else { 0 };
        let measured = format!(
            "{value:.places$}{unit} against {baseline:.places$}{unit}, {:.2}x",
            value / baseline
        );
        Self { what, measured, target, is_met: is_met(value / baseline) }
    }
}

type Measure = fn(&Trace) -> Vec<Measurement>;

const PARTS: [(&str, Measure); 20] = [
    ("decisions", decisions::measure),
    ("durable", durable::measure),
    ("reclaim", |_| reclaim::measure()),
    ("backlog", backlog::measure),
    ("agents", |_| agents::measure()),
    ("cap", |_| cap::measure()),
    ("streams", |_| streams::measure()),
    ("slurm", |_| slurm::measure()),
    ("resources", resources::measure),
    ("kubernetes", |_| kubernetes::measure()),
    ("claims", |_| kubernetes::measure_claims()),
    ("admission", |_| admission::measure()),
    ("dashboard", |_| dashboard::measure()),
    ("scale", |_| scale::measure()),
    ("largest", |_| largest::measure()),
    ("tenants", |_| tenants::measure()),
    ("restarts", |_| restarts::measure()),
    ("latency", |_| steady::measure_latency()),
    ("churn", |_| steady::measure_churn()),
    ("recovery", |_| recovery::measure()),
];

fn main() -> ExitCode {
    let words = std::env::args().skip(1).filter(|word| word != "--bench");
    let (chosen, files): (Vec<String>, Vec<String>) =
        words.partition(|word| PARTS.iter().any(|(name, _)| name == word));
    let read = |path: &String| {
        std::fs::read_to_string(path).unwrap_or_else(|error| panic!("{path}: {error}"))
    };
    let trace = match &files[..] {
        [] => Trace { nodes: trace::nodes(1200), pods: trace::pods(9000, Mix::Lab) },
        [nodes, pods] => Trace { nodes: read(nodes), pods: read(pods) },
        _ => {
            eprintln!("usage: scripts/bench [PART...] [NODES.csv PODS.csv]");
            return ExitCode::from(2);
        }
    };

    let parts = PARTS
        .iter()
        .filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|word| word == name));
    let run = |(part, measure): &(&'static str, Measure)| {
        eprintln!("measuring: {part}");
        measure(&trace).into_iter().map(|measurement| (*part, measurement)).collect::<Vec<_>>()
    };
    let measurements: Vec<(&str, Measurement)> = parts.flat_map(run).collect();
    let mut table = comfy_table::Table::new();
    table
        .load_style(comfy_table::presets::ASCII_MARKDOWN)
        .set_header(["Part", "Measure", "Result", "Target", "Met"]);
    for (part, Measurement { what, measured, target, is_met }) in &measurements {
        table.add_row([
            *part,
            *what,
            measured.as_str(),
            *target,
            if *is_met { "yes" } else { "NO" },
        ]);
    }
    println!("{table}");
    if measurements.iter().all(|(_, measurement)| measurement.is_met) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
