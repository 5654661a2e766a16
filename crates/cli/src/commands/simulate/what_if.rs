//! Compares a live cluster's future as it is, and with some changes.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_model::reason::counted;
use berth_simulator::{Options, Report, Scenario, Waits, World};
use serde_json::json;

use crate::output::{self, number, span};

pub fn compare(
    scenarios: [Scenario; 2],
    options: Options,
    length: Option<Duration>,
    as_json: bool,
) -> anyhow::Result<()> {
    let mut worlds = scenarios.each_ref().map(|scenario| {
        let bar = output::progress("simulating", scenario.pods());
        World::new(scenario, options).run(length, |pods| bar.set_position(pods))
    });
    let longest = worlds.iter().map(World::elapsed).max().unwrap_or_default();
    for world in &mut worlds {
        world.extend_to(longest);
    }
    let reports = worlds.map(|world| world.report());

    if as_json {
        let [before, after] = reports.each_ref().map(|report| {
            json!({
                "waiting": report.waiting,
                "evictions": report.evictions,
                "gpuHoursLost": report.gpu_hours_lost,
                "meanAllocatedGpus": report.mean_allocated,
                "queues": report.waits_by_queue.iter().cloned().collect::<BTreeMap<_, _>>(),
            })
        });
        return output::print_json(
            &json!({"seconds": reports[0].seconds, "before": before, "after": after}),
        );
    }
    output::print(text(&reports))
}

fn before_and_after<T>(pair: &[T; 2], show: impl Fn(&T) -> String) -> String {
    let [before, after] = pair.each_ref().map(show);
    if before == after { before } else { format!("{before} -> {after}") }
}

fn text(reports: &[Report; 2]) -> String {
    let mut queues: BTreeMap<&str, [Waits; 2]> = BTreeMap::new();
    for (side, report) in reports.iter().enumerate() {
        for (queue, waits) in &report.waits_by_queue {
            queues.entry(queue).or_default()[side] = waits.clone();
        }
    }
    let totals = [
        ["Nodes:".to_owned(), before_and_after(reports, |report| report.nodes.to_string())],
        [
            "GPUs allocated, on average:".to_owned(),
            before_and_after(reports, |report| number(report.mean_allocated)),
        ],
        [
            "Pods waiting at the end:".to_owned(),
            before_and_after(reports, |report| report.waiting.to_string()),
        ],
        ["Evictions:".to_owned(), before_and_after(reports, |report| report.evictions.to_string())],
        [
            "GPU-hours of work lost:".to_owned(),
            before_and_after(reports, |report| number(report.gpu_hours_lost)),
        ],
    ];
    let rows = queues.iter().map(|(queue, waits)| {
        [
            (*queue).to_owned(),
            before_and_after(waits, |side| side.pods.to_string()),
            before_and_after(waits, |side| side.still_waiting.to_string()),
            before_and_after(waits, |side| span(side.mean.round())),
            before_and_after(waits, |side| span(side.p99.round())),
            before_and_after(waits, |side| side.evictions.to_string()),
        ]
    });
    let header = ["QUEUE", "PODS-THAT-WAIT", "STILL-WAITING", "MEAN-WAIT", "P99-WAIT", "EVICTIONS"];
    format!(
        "The next {} of the cluster's {}: as it is -> with the changes.\n\n{}\n\n{}",
        span(reports[0].seconds.round()),
        counted(reports[0].running + reports[0].waiting + reports[0].finished, "pod"),
        output::table(&[], totals),
        if queues.is_empty() {
            "No pod waits either way.".to_owned()
        } else {
            output::table(&header, rows)
        },
    )
}
