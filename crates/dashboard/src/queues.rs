//! `/queues`, and one queue.

use std::collections::BTreeMap;

use berth_model::cluster_view::QueueSummary;
use berth_model::queue::QueueMode;
use berth_model::reason::counted;
use berth_model::records::UsageRecord;
use berth_simulator::InLine;
use maud::{Markup, html};

use crate::parts::*;
use crate::{Page, Picture, Section, Viewer};

pub const PERIODS: [&str; 3] = ["24h", "7d", "30d"];
/// Of one queue's own page.
pub const LINE_LENGTH: usize = 100;
const ROWS_MAX: usize = 600;
const LINES_SHOWN: usize = 20;
const HEADS_SHOWN: usize = 5;
const USERS_SHOWN: usize = 100;
const DEPTH_SHOWN: usize = 6;

pub type Lines = BTreeMap<String, Vec<InLine>>;

/// Each with its depth, parents first.
fn walk<'q>(queues: &'q [QueueSummary], top: Option<&str>) -> Vec<(usize, &'q QueueSummary)> {
    let mut children = BTreeMap::<Option<&str>, Vec<&QueueSummary>>::new();
    queues
        .iter()
        .for_each(|queue| children.entry(queue.parent.as_deref()).or_default().push(queue));
    let is_top =
        |queue: &&QueueSummary| top.map_or(queue.parent.is_none(), |top| queue.name == top);
    let (mut stack, mut rows): (Vec<_>, Vec<_>) =
        (queues.iter().filter(is_top).rev().map(|queue| (0, queue)).collect(), Vec::new());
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
    }
}

pub(crate) fn tree(queues: &[QueueSummary], top: Option<&str>, has_links: bool) -> Markup {
    let rows = walk(queues, top);
    let most =
        rows.iter().flat_map(|(_, own)| [own.guarantee, own.share, own.used]).fold(1.0, f64::max);
    // A limit far beyond all else would squash the rest.
    let scale = rows
        .iter()
        .filter_map(|(_, own)| own.limit)
        .filter(|limit| *limit <= 3.0 * most)
        .fold(most, f64::max)
        * 1.03;
    let body = html! {
        @for (depth, queue) in rows.iter().take(ROWS_MAX) {
            @let own = queue.used.min(queue.guarantee);
            tr {
                th class={ "d" (depth.min(&DEPTH_SHOWN)) } scope="row" { a href=[has_links.then(|| queue_url(&queue.name))] { (queue.name) } (flags(queue)) }
                td.picture {
                    svg.bar.tall aria-hidden="true" {
                        rect.promised width=(percent(queue.guarantee, scale)) height="100%" {}
                        rect.used y="25%" width=(percent(own, scale)) height="50%" {}
                        @if queue.used > own { rect.borrowed y="25%" x=(percent(own, scale)) width=(percent(queue.used - own, scale)) height="50%" {} }
                        @if let Some(limit) = queue.limit.filter(|limit| *limit <= scale) { rect.limit x=(percent(limit, scale)) width="3" height="100%" {} }
                        @if queue.share > 0.0 { circle.share cx=(percent(queue.share, scale)) cy="50%" r="4" {} }
                    }
                }
                @for value in [queue.guarantee, queue.share, queue.used, queue.used - own] { td.n { (number(value)) } }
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

fn line(viewer: &Viewer, pods: &[InLine]) -> Markup {
    let rows = html! {
        @for (at, pod) in pods.iter().enumerate() {
            @let is_seen = viewer.may_see(&pod.namespace);
            tr {
                td.n { (at + 1) }
                td { (pod_link(is_seen.then(|| format!("{}/{}", pod.namespace, pod.name)).as_deref())) }
                @if is_seen {
                    td.n { (number(pod.gpus)) }
                    td.n { (pod.priority) }
                    td.n { (span(pod.waited_seconds)) }
                    td { (start(pod.starts_in_seconds)) }
                    td.why { (pod.message.as_deref().unwrap_or_default()) }
                } @else { td colspan="5" {} }
            }
        }
    };
    table(&["#Place", "Pod", "#GPUs", "#Priority", "#Waited", "Starts", "Why it waits"], rows)
}

pub(crate) fn start(in_seconds: Option<f64>) -> String {
    match in_seconds {
        Some(..0.5) => "at once".to_owned(),
        Some(seconds) => format!("in about {}", span(seconds)),
        None => "unknown".to_owned(),
    }
}

pub struct QueuesView<'a> {
    pub picture: &'a Picture,
    /// Only this queue, and those below it.
    pub top: Option<&'a QueueSummary>,
    /// These two are `None` while they are being worked out.
    pub lines: Option<&'a Lines>,
    pub usage: Option<&'a [UsageRecord]>,
    pub period: &'a str,
}

pub fn page(
    viewer: &Viewer,
    QueuesView { picture, top, lines, usage, period }: QueuesView,
) -> Page {
    let name = top.map(|queue| queue.name.as_str());
    let (here, rows) = (name.map_or("/queues".to_owned(), queue_url), walk(&picture.queues, name));
    let within: std::collections::BTreeSet<&str> =
        rows.iter().map(|(_, queue)| queue.name.as_str()).collect();
    let is_within = |queue: &str| top.is_none() || within.contains(queue);
    let mut users: Vec<&UsageRecord> =
        usage.into_iter().flatten().filter(|own| is_within(&own.queue)).collect();
    users.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours));
    let title = name.map_or("Queues".to_owned(), |name| format!("Queue {name}"));
    let body = html! {
        (patterns())
        div.heading {
            h1 { (title) }
            @if let Some(queue) = top {
                div.actions {
                    a.button href=(url("/pods", &[("queue", &queue.name)])) { "Its pods" }
                    @if viewer.caller.is_administrator() && !queue.is_mirrored {
                        @let (action, text) = if queue.mode == QueueMode::Active { ("pause", "Pause") } else { ("resume", "Resume") };
                        (viewer.form(&format!("{here}/{action}"), html! { button { (text) } }))
                    }
                }
            }
        }
        @if let Some(parent) = top.and_then(|queue| queue.parent.as_ref()) { p { "Below " (queue_link(parent)) "." } }
        section #tree { (tree(&picture.queues, name, true)) }
        section #lines {
            h2 { "In line" }
            @if rows.iter().all(|(_, queue)| queue.waiting == 0) { p.quiet { "Nothing waits." } }
            @else if let Some(lines) = lines {
                @for (queue, pods) in lines.iter().filter(|(queue, _)| is_within(queue)).take(LINES_SHOWN) {
                    @let shown = if name == Some(queue) { pods.len() } else { pods.len().min(HEADS_SHOWN) };
                    h3 { (queue_link(queue)) @if shown < pods.len() || shown == LINE_LENGTH { " " small { "the first " (shown) } } }
                    (line(viewer, &pods[..shown]))
                }
                p.quiet { "Starts are estimates: they hold if nothing else arrives and every duration is kept." }
            } @else { p.quiet { "Working out the lines…" } }
        }
        section #usage {
            div.heading {
                h2 { "GPU-hours" }
                div.actions { (choices(&here, "period", period, &PERIODS)) a.button href=(url("/usage.csv", &[("period", period)])) download { "Download CSV" } }
            }
            @if usage.is_none() { p.quiet { "Adding them up…" } } @else if users.is_empty() { p.quiet { "No GPUs were allocated in that time." } } @else {
                (table(&["Queue", "Namespace", "Model", "#GPU-hours", "#Lost to eviction"], html! {
                    @for own in users.iter().take(USERS_SHOWN) { tr { td { (own.queue) } td { (own.namespace) } td { (model_name(&own.model)) } td.n { (number(own.gpu_hours)) } td.n { (number(own.lost_gpu_hours)) } } }
                }))
            }
        }
    };
    Page::live(Section::Queues, title, body)
}
