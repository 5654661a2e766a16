//! The largest input that one call takes, and the smallest that it refuses, with memory and time capped.

use std::time::Instant;

use serde_json::json;

use crate::Measurement;
use crate::support::capped::Capped;
use crate::support::objects::*;
use crate::support::trace::{self, Mix};
use crate::support::{Cap, CommandOutput, run, simulate_within};

const CAP: Cap = Cap { gib: 4, cpu_seconds: 300 };

fn at_and_over_limit(
    what: &'static str,
    (limit, refusal): (usize, &str),
    input: impl Fn(usize) -> String,
    submit: impl Fn(&str) -> CommandOutput,
) -> Measurement {
    let attempt = |size: usize| {
        let input = input(size);
        let started = Instant::now();
        let output = submit(&input);
        eprintln!("{what}, {size}: {}", output.stderr.trim());
        (started.elapsed().as_secs_f64(), output)
    };
    let (refused, over) = attempt(limit + 1);
    let (taken, at) = attempt(limit);
    Measurement {
        what,
        measured: format!("taken in {taken:.1} s; one more is refused in {refused:.1} s"),
        target: "within 4 GiB",
        is_met: (at.code, over.code) == (Some(0), Some(1)) && over.stderr.contains(refusal),
    }
}

/// Pods in YAML, which expand to `bytes` bytes as lines of JSON.
fn aliased(bytes: usize) -> String {
    const PODS: usize = 256;
    let word = "x".repeat(64 << 10);
    let document = |at: usize| {
        let with = |last: &str| {
            let words = [vec![word.as_str(); 31], vec![last]].concat();
            let main = container("main", "").with(json!({"args": words}));
            lines(&[pod(&format!("p-{at}"), "").containers(&[main])])
        };
        let size = bytes / PODS + usize::from(at < bytes % PODS);
        let json = with(&"y".repeat(size - with("").len()));
        let quoted = format!("{word:?}");
        let yaml = json.replace(&quoted, " *w ").replacen("*w", &format!("&w {quoted}"), 1);
        format!("--- # pod {at}\n{yaml}")
    };
    (0..PODS).map(document).collect()
}

pub fn measure() -> Vec<Measurement> {
    let objects = (500_000, "500000 objects");
    let many = |count| trace::pods(count, Mix::Lab);
    let one = lines(&[pod("p", "")]);
    let simulate = |input: &str| simulate_within(CAP, &[], input);
    let spaced = |bytes| one.clone() + &" ".repeat(bytes - one.len());
    let mut measurements = vec![
        at_and_over_limit("`simulate`, 500,000 objects", objects, many, simulate),
        at_and_over_limit("`simulate`, 256 MiB of files", (256 << 20, "256 MiB"), spaced, simulate),
    ];
    let cluster = &Capped::start(CAP, &[]);
    let call = |command| move |input: &str| run(&mut cluster.command(command), input);
    measurements.extend([
        at_and_over_limit("`apply`, 500,000 objects", objects, many, call("apply -f -")),
        at_and_over_limit("`delete`, 500,000 objects", objects, many, call("delete -f -")),
        at_and_over_limit(
            "`apply`, 512 MiB expanded",
            (512 << 20, "512 MiB"),
            aliased,
            call("apply -f -"),
        ),
    ]);
    measurements
}
