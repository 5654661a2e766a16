//! The largest input that one call takes, and the least more, with memory and time capped.

use std::time::Instant;

use serde_json::json;

use crate::Finding;
use crate::support::capped::Capped;
use crate::support::objects::*;
use crate::support::trace::{self, Mix};
use crate::support::{Cap, Ran, run, simulate_within};

const CAP: Cap = Cap { gib: 4, cpu_seconds: 300 };

fn both_sides(
    what: &'static str,
    (limit, refusal): (usize, &str),
    input: impl Fn(usize) -> String,
    give: impl Fn(&str) -> Ran,
) -> Finding {
    let [(refused, over), (taken, at)] = [limit + 1, limit].map(|size| {
        let (input, started) = (input(size), Instant::now());
        let ran = give(&input);
        eprintln!("{what}, {size}: {}", ran.stderr.trim());
        (started.elapsed().as_secs_f64(), ran)
    });
    Finding {
        what,
        measured: format!("taken in {taken:.1} s; one more is refused in {refused:.1} s"),
        target: "within 4 GiB",
        is_met: (at.code, over.code) == (Some(0), Some(1)) && over.stderr.contains(refusal),
    }
}

/// Pods in YAML, which come to that many bytes as lines of JSON.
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
        let (json, quoted) = (with(&"y".repeat(size - with("").len())), format!("{word:?}"));
        let yaml = json.replace(&quoted, " *w ").replacen("*w", &format!("&w {quoted}"), 1);
        format!("--- # pod {at}\n{yaml}")
    };
    (0..PODS).map(document).collect()
}

pub fn measure() -> Vec<Finding> {
    let (objects, many) = ((500_000, "500000 objects"), |count| trace::pods(count, Mix::Lab));
    let (one, simulate) = (lines(&[pod("p", "")]), |input: &str| simulate_within(CAP, &[], input));
    let spaced = |bytes| one.clone() + &" ".repeat(bytes - one.len());
    let mut findings = vec![
        both_sides("`simulate`, 500,000 objects", objects, many, simulate),
        both_sides("`simulate`, 256 MiB of files", (256 << 20, "256 MiB"), spaced, simulate),
    ];
    let cluster = &Capped::start(CAP, &[]);
    let call = |command| move |input: &str| run(&mut cluster.command(command), input);
    findings.extend([
        both_sides("`apply`, 500,000 objects", objects, many, call("apply -f -")),
        both_sides("`delete`, 500,000 objects", objects, many, call("delete -f -")),
        both_sides(
            "`apply`, 512 MiB expanded",
            (512 << 20, "512 MiB"),
            aliased,
            call("apply -f -"),
        ),
    ]);
    findings
}
