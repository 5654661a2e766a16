//! A simulation, as one page that needs nothing else.

use berth_model::reason::counted;
use berth_simulator::{Report, Scene, Waits};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::chart::{by_model, over_time, total_of};
use crate::map::{Map, fits_as_tiles};
use crate::parts::*;
use crate::{Picture, STYLE, queues};

pub struct Run {
    pub policy: &'static str,
    pub report: Report,
    pub scene: Scene,
}

fn waits(by: &str, groups: &[(String, Waits)]) -> Markup {
    let rows = html! {
        @for (name, own) in groups {
            tr { th scope="row" { (name) } td.n { (own.pods) } td.n { (own.still_waiting) } @for wait in [own.mean, own.p99] { td.n { (span(wait)) } } td.n { (own.evictions) } }
        }
    };
    table(&[by, "#Pods", "#Still waiting", "#Mean wait", "#99th percentile", "#Evictions"], rows)
}

type Figure = (&'static str, fn(&Report) -> String);

const FIGURES: [Figure; 9] = [
    ("GPUs allocated at the peak", |own| {
        number(total_of(&own.gpus).total - total_of(&own.gpus).idle)
    }),
    ("Idle at the peak", |own| number(total_of(&own.gpus).idle)),
    ("Stranded at the peak", |own| number(total_of(&own.gpus).stranded)),
    ("Allocated on average", |own| percent(own.mean_allocated, total_of(&own.gpus).total)),
    ("Mean wait", |own| {
        let (sum, pods) = own.waits_by_queue.iter().fold((0.0, 0), |(sum, pods), (_, own)| {
            (sum + own.mean * own.pods as f64, pods + own.pods)
        });
        span(sum / pods.max(1) as f64)
    }),
    ("Pods still waiting", |own| own.waiting.to_string()),
    ("Evictions", |own| own.evictions.to_string()),
    ("GPU-hours lost to them", |own| number(own.gpu_hours_lost)),
    ("Time simulated", |own| span(own.seconds)),
];

fn column(Run { policy, report, scene }: Run) -> Markup {
    let mut picture = Picture { nodes: scene.nodes, queues: scene.queues, ..Picture::default() };
    picture.nodes.sort_by_cached_key(|node| crate::natural_order(&node.spec.name));
    let (map, nodes) =
        (Map::new(&picture, &scene.shares, false), picture.nodes.iter().collect::<Vec<_>>());
    let is_heat = !fits_as_tiles(&nodes);
    html! {
        section {
            h2 { "With the " (policy) " policy " small { "at its peak, " (span(report.peak_at)) " in" } }
            (by_model(&report.gpus))
            h3 { "Cluster map" }
            (map.legend(is_heat))
            (if is_heat { map.heat(&nodes) } else { map.tiles(&nodes) })
            h3 { "Queues" }
            (queues::tree(&picture.queues, None, false))
            h3 { "Waits, over the whole run" }
            (waits("Queue", &report.waits_by_queue))
            (waits("Size", &report.waits_by_size))
            @if !report.reasons.is_empty() {
                (table(&["Reason", "#Pods", "For example"], html! {
                    @for own in report.reasons.iter().take(5) { tr { th scope="row" { (own.cause.to_string()) } td.n { (own.pods) } td.why { (own.example) } } }
                }))
            }
        }
    }
}

/// There is at least one run.
pub fn page(runs: Vec<Run>) -> String {
    let Report { nodes, running, waiting, finished, .. } = runs[0].report;
    let headings: Vec<String> = runs.iter().map(|run| format!("#{}", run.policy)).collect();
    let headings: Vec<&str> =
        ["Policy"].into_iter().chain(headings.iter().map(String::as_str)).collect();
    let figures = html! { @for (name, figure) in FIGURES { tr { th scope="row" { (name) } @for run in &runs { td.n { (figure(&run.report)) } } } } };
    let course =
        over_time(&runs.iter().map(|run| (run.policy, &run.scene.samples[..])).collect::<Vec<_>>());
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
                    section { h2 { "Over time" } (course) }
                    div.columns { @for run in runs { (column(run)) } }
                }
            }
        }
    };
    page.into_string()
}
