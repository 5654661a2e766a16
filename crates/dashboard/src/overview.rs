//! The overview page, at `/`.

use berth_model::cluster_view::Sample;
use berth_model::reason::counted;
use maud::html;

use crate::chart::{by_model, over_time, total_of};
use crate::parts::*;
use crate::{ClusterState, Page, Section, Viewer};

pub const PERIODS: [&str; 3] = ["1h", "24h", "7d"];
const ROWS_SHOWN: usize = 10;

pub struct Overview<'a> {
    pub cluster: &'a ClusterState,
    pub samples: &'a [Sample],
    pub period: &'a str,
    /// Services that are down, and what is off on Kubernetes.
    pub problems: Vec<String>,
    pub running: i64,
    pub waiting: i64,
}

pub fn first_steps(viewer: &Viewer) -> maud::Markup {
    html! {
        section.empty {
            h2 { "There are no nodes yet" }
            @if viewer.caller.is_administrator() {
                dl {
                    dt { "Try an example lab" } dd { code { "berth example | berth apply -f -" } }
                    dt { "Add a machine" } dd { code { "berth join NAME" } }
                    dt { "Schedule a Kubernetes cluster" } dd { code { "berth up --kubeconfig FILE" } }
                }
            } @else { p { "An administrator can add some. Pods that you submit will wait until then." } }
        }
    }
}

pub fn page(
    viewer: &Viewer,
    Overview { cluster, samples, period, problems, running, waiting }: Overview,
) -> Page {
    let all = total_of(&cluster.gpus);
    let not_ready: Vec<_> = cluster.nodes.iter().filter(|node| node.spec.is_not_ready).collect();
    let mut waiting_queues: Vec<_> = cluster
        .queues
        .iter()
        .filter(|queue| {
            queue.waiting > 0
                && cluster
                    .queues
                    .iter()
                    .all(|child| child.waiting == 0 || child.parent.as_ref() != Some(&queue.name))
        })
        .collect();
    waiting_queues.sort_by(|a, b| (b.demand - b.used).total_cmp(&(a.demand - a.used)));
    let waiting_gpus = cluster
        .queues
        .iter()
        .filter(|queue| queue.parent.is_none())
        .fold(0.0, |sum, queue| sum + queue.demand - queue.used);
    let is_healthy = problems.is_empty() && not_ready.is_empty() && cluster.faults.is_empty();
    let body = html! {
        (patterns())
        h1 { "Overview" }
        @if !is_healthy {
            section.trouble #trouble {
                h2 { "Needs attention" }
                ul {
                    @for problem in &problems { li { (problem) } }
                    @for node in not_ready.iter().take(ROWS_SHOWN) { li { "Node " (node_link(&node.spec.name)) " is not ready, and takes no new pods." } }
                    @for fault in cluster.faults.iter().take(ROWS_SHOWN) {
                        li { "Card " a href=(card_url(&fault.node, &fault.card)) { (fault.card) } " of " (fault.node) " is out of service: " (fault.why) }
                    }
                    @if not_ready.len().max(cluster.faults.len()) > ROWS_SHOWN { li { a href="/nodes?show=faults" { "All the nodes with faults" } } }
                }
            }
        }
        @if cluster.nodes.is_empty() { (first_steps(viewer)) }
        div.tiles #tiles {
            (tile("GPUs allocated", number(all.total - all.idle), html! { (percent(all.total - all.idle, all.total)) " of " (number(all.total)) }))
            (tile("Idle", number(all.idle), html! { (number(all.stranded)) " of them stranded" }))
            (tile("Pods running", html! { a href="/pods?phase=Running" { (running) } }, html! { "on " (counted(cluster.nodes.len(), "node")) }))
            (tile("Pods waiting", html! { a href="/pods?phase=Pending" { (waiting) } }, html! { "for " (counted(number(waiting_gpus), "GPU")) }))
            (tile("Health", badge(if is_healthy { Tone::Good } else { Tone::Bad }, if is_healthy { "healthy" } else { "faults" }), html! {
                (not_ready.len()) " not ready, " (counted(cluster.faults.len(), "card")) " out"
            }))
        }
        @if !cluster.gpus.is_empty() { section #models { h2 { "GPUs by model" } (by_model(&cluster.gpus)) } }
        section #time {
            div.heading { h2 { "Over time" } (choices("/", "period", period, &PERIODS)) }
            (over_time(&[("", samples)]))
        }
        @if !waiting_queues.is_empty() {
            section #demand {
                h2 { "Waiting demand" }
                (table(&["Queue", "#Pods waiting", "#GPUs asked", "#GPUs in use", "#Fair share"], html! {
                    @for queue in waiting_queues.iter().take(ROWS_SHOWN) {
                        tr { td { (queue_link(&queue.name)) } td.n { (queue.waiting) } @for value in [queue.demand - queue.used, queue.used, queue.share] { td.n { (number(value)) } } }
                    }
                }))
            }
        }
    };
    Page::live(Section::Overview, "Overview", body)
}
