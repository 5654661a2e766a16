//! A simulation's report, as one self-contained HTML page.

use berth_model::reason::counted;
use berth_simulator::{ClusterView, Report, Waits};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::chart::{by_model, over_time, total_of};
use crate::map::{Map, fits_as_tiles};
use crate::parts::*;
use crate::{ClusterState, STYLE, queues};

pub struct PolicyResult {
    pub policy: &'static str,
    pub report: Report,
    pub cluster: ClusterView,
}

fn waits(by: &str, groups: &[(String, Waits)]) -> Markup {
    let rows = html! {
        @for (name, group) in groups {
            tr { th scope="row" { (name) } td.n { (group.pods) } td.n { (group.still_waiting) } @for wait in [group.mean, group.p99] { td.n { (span(wait)) } } td.n { (group.evictions) } }
        }
    };
    table(&[by, "#Pods", "#Still waiting", "#Mean wait", "#99th percentile", "#Evictions"], rows)
}

type Figure = (&'static str, fn(&Report) -> String);

const FIGURES: [Figure; 9] = [
    ("GPUs allocated at the peak", |report| {
        number(total_of(&report.gpus).total - total_of(&report.gpus).idle)
    }),
    ("Idle at the peak", |report| number(total_of(&report.gpus).idle)),
    ("Stranded at the peak", |report| number(total_of(&report.gpus).stranded)),
    ("Allocated on average", |report| percent(report.mean_allocated, total_of(&report.gpus).total)),
    ("Mean wait", |report| {
        let (sum, pods) = report.waits_by_queue.iter().fold((0.0, 0), |(sum, pods), (_, waits)| {
            (sum + waits.mean * waits.pods as f64, pods + waits.pods)
        });
        span(sum / pods.max(1) as f64)
    }),
    ("Pods still waiting", |report| report.waiting.to_string()),
    ("Evictions", |report| report.evictions.to_string()),
    ("GPU-hours lost to them", |report| number(report.gpu_hours_lost)),
    ("Time simulated", |report| span(report.seconds)),
];

fn column(PolicyResult { policy, report, cluster }: PolicyResult) -> Markup {
    let mut state =
        ClusterState { nodes: cluster.nodes, queues: cluster.queues, ..ClusterState::default() };
    state.nodes.sort_by_cached_key(|node| crate::natural_order(&node.spec.name));
    let map = Map::new(&state, &cluster.shares, false);
    let nodes = state.nodes.iter().collect::<Vec<_>>();
    let is_heat = !fits_as_tiles(&nodes);
    html! {
        section {
            h2 { "With the " (policy) " policy " small { "at its peak, " (span(report.peak_at)) " in" } }
            (by_model(&report.gpus))
            h3 { "Cluster map" }
            (map.legend(is_heat))
            (if is_heat { map.heat_map(&nodes) } else { map.tiles(&nodes) })
            h3 { "Queues" }
            (queues::tree(&state.queues, None, false))
            h3 { "Waits, over the whole run" }
            (waits("Queue", &report.waits_by_queue))
            (waits("Size", &report.waits_by_size))
            @if !report.reasons.is_empty() {
                (table(&["Reason", "#Pods", "For example"], html! {
                    @for reason in report.reasons.iter().take(5) { tr { th scope="row" { (reason.cause.to_string()) } td.n { (reason.pods) } td.why { (reason.example) } } }
                }))
            }
        }
    }
}

/// `runs` must not be empty.
pub fn page(results: Vec<PolicyResult>) -> String {
    let Report { nodes, running, waiting, finished, .. } = results[0].report;
    let headings: Vec<String> = results.iter().map(|run| format!("#{}", run.policy)).collect();
    let headings: Vec<&str> =
        ["Policy"].into_iter().chain(headings.iter().map(String::as_str)).collect();
    let figures = html! { @for (name, figure) in FIGURES { tr { th scope="row" { (name) } @for run in &results { td.n { (figure(&run.report)) } } } } };
    let charts = over_time(
        &results.iter().map(|run| (run.policy, &run.cluster.samples[..])).collect::<Vec<_>>(),
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Simulation · Berth" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                main.wide {
                    (patterns())
                    h1 { "Simulation of " (counted(running + waiting + finished, "pod")) " on " (counted(nodes, "node")) }
                    section { (table(&headings, figures)) }
                    section { h2 { "Over time" } (charts) }
                    div.columns { @for run in results { (column(run)) } }
                }
            }
        }
    };
    page.into_string()
}
