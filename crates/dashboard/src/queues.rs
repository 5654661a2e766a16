//! `/queues`, and one queue.

use std::collections::BTreeMap;

use berth_model::cluster_view::QueueSummary;
use berth_model::queue::QueueMode;
use berth_model::reason::counted;
use berth_model::records::UsageRecord;
use berth_simulator::PendingPod;
use maud::{Markup, html};

use crate::parts::*;
use crate::{ClusterState, Page, Section, Viewer};

pub const PERIODS: [&str; 3] = ["24h", "7d", "30d"];
/// How many pending pods the page of one queue lists.
pub const PENDING_PODS_MAX: usize = 100;
const ROWS_MAX: usize = 600;
const QUEUES_WITH_PODS_SHOWN: usize = 20;
const PODS_SHOWN_PER_QUEUE: usize = 5;
const USAGE_ROWS_SHOWN: usize = 100;
const DEPTH_SHOWN: usize = 6;

pub type PendingByQueue = BTreeMap<String, Vec<PendingPod>>;

/// The queues at or below `root`, each with its depth, parents first.
fn flatten_tree<'q>(
    queues: &'q [QueueSummary],
    root: Option<&str>,
) -> Vec<(usize, &'q QueueSummary)> {
    let mut children = BTreeMap::<Option<&str>, Vec<&QueueSummary>>::new();
    for queue in queues {
        children.entry(queue.parent.as_deref()).or_default().push(queue);
    }
    let is_root =
        |queue: &&QueueSummary| root.map_or(queue.parent.is_none(), |root| queue.name == root);
    let mut stack: Vec<_> = queues.iter().filter(is_root).rev().map(|queue| (0, queue)).collect();
    let mut rows = Vec::new();
    while let Some((depth, queue)) = stack.pop() {
        rows.push((depth, queue));
        stack.extend(
            children
                .get(&Some(queue.name.as_str()))
                .into_iter()
                .flatten()
                .rev()
                .map(|child| (depth + 1, *child)),
        );
    }
    rows
}

fn flags(queue: &QueueSummary) -> Markup {
    html! {
        @if queue.mode != QueueMode::Active { " " (badge(Tone::Waiting, &format!("{:?}", queue.mode).to_lowercase())) }
        @if queue.is_closed { " " (badge(Tone::Bad, "closed")) }
        @if queue.is_over_budget { " " (badge(Tone::Bad, "over budget")) }
        @if let Some(standing) = queue.standing { " " small title="What its weight is scaled by for its past usage" { "standing " (number(standing)) } }
    }
}

pub(crate) fn tree(queues: &[QueueSummary], root: Option<&str>, has_links: bool) -> Markup {
    let rows = flatten_tree(queues, root);
    let largest = rows
        .iter()
        .flat_map(|(_, queue)| [queue.guarantee, queue.share, queue.used])
        .fold(1.0, f64::max);
    // A limit far beyond all else would squash the rest.
    let scale = rows
        .iter()
        .filter_map(|(_, queue)| queue.limit)
        .filter(|limit| *limit <= 3.0 * largest)
        .fold(largest, f64::max)
        * 1.03;
    let body = html! {
        @for (depth, queue) in rows.iter().take(ROWS_MAX) {
            @let guaranteed_use = queue.used.min(queue.guarantee);
            tr {
                th class={ "d" (depth.min(&DEPTH_SHOWN)) } scope="row" { a href=[has_links.then(|| queue_url(&queue.name))] { (queue.name) } (flags(queue)) }
                td.picture {
                    svg.bar.tall aria-hidden="true" {
                        rect.promised width=(percent(queue.guarantee, scale)) height="100%" {}
                        rect.used y="25%" width=(percent(guaranteed_use, scale)) height="50%" {}
                        @if queue.used > guaranteed_use { rect.borrowed y="25%" x=(percent(guaranteed_use, scale)) width=(percent(queue.used - guaranteed_use, scale)) height="50%" {} }
                        @if let Some(limit) = queue.limit.filter(|limit| *limit <= scale) { rect.limit x=(percent(limit, scale)) width="3" height="100%" {} }
                        @if queue.share > 0.0 { circle.share cx=(percent(queue.share, scale)) cy="50%" r="4" {} }
                    }
                }
                @for value in [queue.guarantee, queue.share, queue.used, queue.used - guaranteed_use] { td.n { (number(value)) } }
                td.n { (queue.limit.map_or("none".to_owned(), number)) }
                td.n { (queue.running) }
                td.n { (queue.waiting) }
            }
        }
    };
    html! {
        (table(&["Queue", "GPUs", "#Guaranteed", "#Fair share", "#In use", "#Borrowed", "#Limit", "#Running", "#Waiting"], body))
        @if rows.len() > ROWS_MAX { p.quiet { "And " (counted(rows.len() - ROWS_MAX, "more queue")) ". Each queue's own page shows those below it." } }
        div.legends {
            (legend(&[("promised", "guarantee"), ("used", "in use"), ("borrowed", "borrowed")]))
            ul.legend { li { svg aria-hidden="true" { circle.share cx="50%" cy="50%" r="4" {} } "fair share" } li { svg aria-hidden="true" { rect.limit x="45%" width="3" height="100%" {} } "limit" } }
        }
    }
}

fn pending_table(viewer: &Viewer, pods: &[PendingPod]) -> Markup {
    let rows = html! {
        @for (index, pod) in pods.iter().enumerate() {
            @let is_visible = viewer.may_see(&pod.namespace);
            tr {
                td.n { (index + 1) }
                td { (pod_link(is_visible.then(|| format!("{}/{}", pod.namespace, pod.name)).as_deref())) }
                @if is_visible {
                    td.n { (number(pod.gpus)) }
                    td.n { (pod.priority) }
                    td.n { (span(pod.waited_seconds)) }
                    td { (time_until(pod.starts_in_seconds)) }
                    td.why { (pod.message.as_deref().unwrap_or_default()) }
                } @else { td colspan="5" {} }
            }
        }
    };
    table(&["#Place", "Pod", "#GPUs", "#Priority", "#Waited", "Starts", "Why it waits"], rows)
}

pub struct QueuesView<'a> {
    pub cluster: &'a ClusterState,
    /// If set, the page shows only this queue and its descendants.
    pub root: Option<&'a QueueSummary>,
    /// `pending` and `usage` are `None` while they are being computed.
    pub pending: Option<&'a PendingByQueue>,
    pub usage: Option<&'a [UsageRecord]>,
    pub period: &'a str,
}

pub fn page(
    viewer: &Viewer,
    QueuesView { cluster, root, pending, usage, period }: QueuesView,
) -> Page {
    let name = root.map(|queue| queue.name.as_str());
    let page_url = name.map_or("/queues".to_owned(), queue_url);
    let rows = flatten_tree(&cluster.queues, name);
    let within: std::collections::BTreeSet<&str> =
        rows.iter().map(|(_, queue)| queue.name.as_str()).collect();
    let is_within = |queue: &str| root.is_none() || within.contains(queue);
    let mut records: Vec<&UsageRecord> =
        usage.into_iter().flatten().filter(|record| is_within(&record.queue)).collect();
    records.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
    let title = name.map_or("Queues".to_owned(), |name| format!("Queue {name}"));
    let body = html! {
        (patterns())
        div.heading {
            h1 { (title) }
            @if let Some(queue) = root {
                div.actions {
                    a.button href=(url("/pods", &[("queue", &queue.name)])) { "Its pods" }
                    @if viewer.caller.is_administrator() && !queue.is_mirrored {
                        @let (action, text) = if queue.mode == QueueMode::Active { ("pause", "Pause") } else { ("resume", "Resume") };
                        (viewer.form(&format!("{page_url}/{action}"), html! { button { (text) } }))
                    }
                }
            }
        }
        @if let Some(parent) = root.and_then(|queue| queue.parent.as_ref()) { p { "Below " (queue_link(parent)) "." } }
        section #tree { (tree(&cluster.queues, name, true)) }
        section id="lines" {
            h2 { "In line" }
            @if rows.iter().all(|(_, queue)| queue.waiting == 0) { p.quiet { "Nothing waits." } }
            @else if let Some(pending) = pending {
                @for (queue, pods) in pending.iter().filter(|(queue, _)| is_within(queue)).take(QUEUES_WITH_PODS_SHOWN) {
                    @let shown = if name == Some(queue) { pods.len() } else { pods.len().min(PODS_SHOWN_PER_QUEUE) };
                    h3 { (queue_link(queue)) @if shown < pods.len() || shown == PENDING_PODS_MAX { " " small { "the first " (shown) } } }
                    (pending_table(viewer, &pods[..shown]))
                }
                p.quiet { "Starts are estimates: they assume that nothing else arrives and that no pod overruns its duration." }
            } @else { p.quiet { "Working out the lines…" } }
        }
        section #usage {
            div.heading {
                h2 { "GPU-hours" }
                div.actions { (choices(&page_url, "period", period, &PERIODS)) a.button href=(url("/usage.csv", &[("period", period)])) download { "Download CSV" } }
            }
            @if usage.is_none() { p.quiet { "Adding them up…" } } @else if records.is_empty() { p.quiet { "No GPUs were allocated in that time." } } @else {
                (table(&["Queue", "Namespace", "Model", "#GPU-hours", "#Lost to eviction", "#Busy"], html! {
                    @for record in records.iter().take(USAGE_ROWS_SHOWN) { tr { td { (record.queue) } td { (record.namespace) } td { (model_name(&record.model)) } td.n { (number(record.gpu_hours)) } td.n { (number(record.lost_gpu_hours)) } td.n { @if record.measured_gpu_hours > 0.0 { (percent(record.used_gpu_hours, record.measured_gpu_hours)) } @else { "not measured" } } } }
                }))
            }
        }
    };
    Page::live(Section::Queues, title, body)
}
