//! `/pods`, and one pod.

use berth_api::Explanation;
use berth_manifest::{labels_in, render};
use berth_model::names;
use berth_model::pod::Outcome;
use berth_model::reason::counted;
use berth_model::records::{BindingRecord, EventRecord, PodRecord};

use maud::{Markup, html};
use serde::Deserialize;

use crate::parts::*;

use crate::{Page, Section, Viewer};

pub const PER_PAGE: usize = 50;
/// A label's or an annotation's value is cut to this length.
const VALUE_CHARACTERS: usize = 2000;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodsQuery {
    pub q: String,
    pub phase: String,
    pub namespace: String,
    pub queue: String,
    pub gang: String,
    /// The last pod of the page before, as `NAMESPACE/NAME`.
    pub after: String,
}

fn phase(pod: &PodRecord) -> Markup {
    match (pod.outcome, &pod.node) {
        (Some(Outcome::Succeeded), _) => badge(Tone::Plain, "Succeeded"),
        (Some(Outcome::Failed), _) => badge(Tone::Bad, "Failed"),
        (None, Some(_)) if pod.is_terminating => badge(Tone::Waiting, "Leaving"),
        (None, Some(_)) if pod.idle.is_some() => badge(Tone::Waiting, "Idle"),
        (None, Some(_)) => badge(Tone::Good, "Running"),
        (None, None) => badge(Tone::Waiting, "Waiting"),
    }
}

fn waiting_message(pod: &PodRecord) -> &str {
    pod.reason.as_ref().map_or("waiting its turn", |reason| &reason.message)
}

fn is_waiting(pod: &PodRecord) -> bool {
    pod.node.is_none() && pod.outcome.is_none()
}

fn cards_in_words(pod: &PodRecord) -> String {
    let cards: Vec<_> = pod.grants.iter().filter(|grant| grant.resource == names::GPU).collect();
    match cards[..] {
        [] => String::new(),
        [one] if one.milli == 0 => format!("{} MiB of a GPU", one.memory_mib),
        [one] if one.milli < 1000 => format!("{}% of a GPU", number(f64::from(one.milli) / 10.0)),
        _ => counted(
            cards.iter().map(|grant| &grant.id).collect::<std::collections::BTreeSet<_>>().len(),
            "GPU",
        ),
    }
}

/// A table of pods, each of which is given with its namespace.
pub(crate) fn list(pods: &[(String, PodRecord)]) -> Markup {
    if pods.is_empty() {
        return html! { p.quiet { "None that you may see." } };
    }
    let rows = html! {
        @for (namespace, pod) in pods {
            tr id={ "pod-" (pod.stored.uid) } {
                td { (pod_link(Some(&format!("{namespace}/{}", pod.name)))) }
                td { (phase(pod)) }
                td { (pod.submitted_by.as_deref().unwrap_or_default()) }
                td { (queue_link(&pod.queue)) }
                td { @if let Some(created) = &pod.stored.created { (utc(created)) } }
                td.n { @if let Some(seconds) = pod.run_seconds { (span(seconds)) } }
                td.why { @if let Some(node) = &pod.node { (node_link(node)) " " span.quiet { (cards_in_words(pod)) } } @else if is_waiting(pod) { (waiting_message(pod)) } }
            }
        }
    };
    table(
        &["Pod", "State", "Owner", "Queue", "Submitted", "#Ran for", "Where, or why it waits"],
        rows,
    )
}

/// If `pods` has more than [`PER_PAGE`], the page links to a next one.
pub fn search(
    viewer: &Viewer,
    query: &PodsQuery,
    pods: &[(String, PodRecord)],
    gang: Option<&BindingRecord>,
) -> Page {
    let filters = [
        ("q", &*query.q),
        ("phase", &query.phase),
        ("namespace", &query.namespace),
        ("queue", &query.queue),
        ("gang", &query.gang),
    ];
    let shown = &pods[..pods.len().min(PER_PAGE)];
    let last = shown
        .last()
        .filter(|_| pods.len() > PER_PAGE)
        .map(|(namespace, pod)| format!("{namespace}/{}", pod.name));
    let title = gang.map_or("Pods".to_owned(), |gang| format!("Gang {}", gang.binding.key));
    let body = html! {
        h1 { (title) }
        @if let Some(BindingRecord { binding, scheduled, waiting, .. }) = gang {
            div.tiles {
                (tile("Queue", queue_link(&binding.spec.queue), ""))
                (tile("Minimum", binding.spec.min_member, "start together, or none does"))
                (tile("Placed", scheduled, html! { @if let Some(key) = &binding.spec.topology.required { "within one " (key) } }))
                (tile("Waiting", waiting, ""))
            }
        }
        form.filter #filter action="/pods" {
            label { "Name or label" input type="search" name="q" value=(query.q) placeholder="train, or key=value"; }
            label { "Namespace" input name="namespace" value=(query.namespace); }
            label { "Queue" input name="queue" value=(query.queue); }
            label { "State" select name="phase" {
                @for (value, text) in [("", "any"), ("Pending", "Waiting"), ("Running", "Running"), ("Succeeded", "Succeeded"), ("Failed", "Failed")] {
                    option value=(value) selected[query.phase == value] { (text) }
                }
            } }
            @if !query.gang.is_empty() { input type="hidden" name="gang" value=(query.gang); }
            button { "Search" }
        }
        @if !pods.is_empty() { section #pods { (list(shown)) } }
        @else if filters.iter().any(|(_, value)| !value.is_empty()) || !query.after.is_empty() { p { "No pod matches. " a href="/pods" { "Show all" } } }
        @else {
            section.empty {
                h2 { "There are no pods yet" }
                @if viewer.may_write() { p { a href="/submit" { "Submit a manifest" } ", or run " code { "berth run --gpus 1 -- COMMAND" } } }
            }
        }
        p.actions #pages {
            @if !query.after.is_empty() { a.button href=(url("/pods", &filters)) { "First page" } }
            @if let Some(last) = &last { a.button rel="next" href=(url("/pods", &[&filters[..], &[("after", last)]].concat())) { "Next page" } }
        }
    };
    Page::live(Section::Pods, title, body)
}

pub struct PodView<'a> {
    pub namespace: &'a str,
    pub pod: &'a PodRecord,
    /// `None` while the explanation is being computed.
    pub explanation: Option<&'a Explanation>,
    pub events: &'a [EventRecord],
    /// The tail of the pod's output.
    pub output: &'a str,
    /// A trace's id is appended to this URL to make a link.
    pub trace_url: Option<&'a str>,
}

fn why_it_waits(pod: &PodRecord, found: Option<&Explanation>) -> Markup {
    let Some((explanation, reason)) =
        found.and_then(|explanation| Some((explanation, explanation.reason.as_ref()?)))
    else {
        return html! { p.lead { (waiting_message(pod)) } @if found.is_none() { p.quiet { "Working out who holds what it needs, and when it may start…" } } };
    };
    html! {
        p.lead { strong { (reason) ": " } (explanation.message) }
        dl {
            dt { "Waited" } dd { (span(explanation.waited_seconds)) }
            dt { "In line" }
            dd {
                (explanation.position) " of " (explanation.waiting_in_queue) " in " (queue_link(&explanation.queue))
                @if !explanation.queues_ahead.is_empty() { ", behind " (counted(explanation.queues_ahead.len(), "queue")) }
            }
            @for (index, remedy) in explanation.remedies.iter().enumerate() { dt { (if index == 0 { "To unblock it" } else { "or" }) } dd { (remedy) } }
            dt { "Starts" } dd { (time_until(explanation.starts_in_seconds)) @if let Some(node) = &explanation.starts_on { ", on " (node_link(node)) ", if nothing else arrives" } }
        }
        @if !explanation.blocking_pods.is_empty() {
            h3 { "What it needs is held by" @if explanation.blocking_pod_count > explanation.blocking_pods.len() { " " small { "the first " (explanation.blocking_pods.len()) " of " (explanation.blocking_pod_count) } } }
            (table(&["Pod", "Queue", "Node", "#GPUs", "#Priority", "Ends"], html! {
                @for blocker in &explanation.blocking_pods {
                    tr { td { (pod_link(blocker.pod.as_deref())) } td { (queue_link(&blocker.queue)) } td { (node_link(&blocker.node)) } td.n { (number(blocker.gpus)) } td.n { (blocker.priority) } td { (time_until(blocker.ends_in_seconds)) } }
                }
            }))
        }
    }
}

fn pairs(map: &serde_json::Value) -> Markup {
    let all = labels_in(map);
    html! {
        @if all.is_empty() { p.quiet { "None." } }
        dl.pairs { @for (key, value) in all.iter().take(200) { dt { (key) } dd { (value.chars().take(VALUE_CHARACTERS).collect::<String>()) } } }
    }
}

pub fn pod(
    viewer: &Viewer,
    PodView { namespace, pod, explanation, events, output, trace_url }: PodView,
) -> Page {
    let object = render::pod(pod);
    let title = format!("{namespace}/{}", pod.name);
    let rules = |names: &[String]| names.join(", ");
    let command = berth_manifest::command_of(&object);
    let job = pod
        .job_index
        .and(object["metadata"]["labels"][names::JOB_NAME_LABEL].as_str())
        .unwrap_or(&pod.name);
    let body = html! {
        div.heading {
            h1 { (title) " " (phase(pod)) }
            @if viewer.may_write() && !pod.is_mirrored { div.actions { a.button.danger href={ (pod_url(namespace, &pod.name)) "/delete" } { "Delete…" } } }
        }
        @if is_waiting(pod) { section.reason #why { h2 { "Why it waits" } (why_it_waits(pod, explanation)) } }
        @if let Some(idle) = pod.idle { section.reason #idle { h2 { "Its GPUs are idle" } p { (idle.warning()) } } }
        section id="facts" {
            dl {
                @if !command.is_empty() { dt { "Command" } dd { code { (command_line(&command)) } } }
                @if let Some(owner) = &pod.submitted_by { dt { "Owner" } dd { (owner) } }
                dt { "Job" } dd { a href=(job_url(namespace, job)) { (job) } }
                dt { "Queue" } dd { (queue_link(&pod.queue)) }
                @if let Some(gang) = &pod.binding { dt { "Gang" } dd { a href=(url("/pods", &[("namespace", namespace), ("gang", gang)])) { (gang) } } }
                @if let Some(node) = &pod.node { dt { "Node" } dd { (node_link(node)) } }
                dt { "Priority" } dd { (pod.priority) }
                @if pod.evictions > 0 { dt { "Evicted" } dd { (counted(pod.evictions, "time")) } }
                @if pod.moves > 0 { dt { "Moved" } dd { (counted(pod.moves, "time")) } }
                @if !pod.assignment.applied.is_empty() { dt { "Rules that changed it" } dd { (rules(&pod.assignment.applied)) } }
                @if !pod.assignment.matching.is_empty() { dt { "Rules that match it now" } dd { (rules(&pod.assignment.matching)) } }
                @if let Some(id) = &pod.trace_id {
                    dt { "Trace" } dd { a href=[trace_url.map(|base| format!("{base}{id}"))] rel="noreferrer" { code { (id) } } }
                }
            }
        }
        @if let Some(node) = pod.node.as_ref().filter(|_| !pod.grants.is_empty()) {
            section #cards {
                h2 { "Cards" }
                (table(&["Container", "Device", "#Compute", "#MiB"], html! {
                    @for grant in &pod.grants {
                        tr {
                            td { (grant.holder()) }
                            td { @if grant.resource == names::GPU { a href=(card_url(node, &grant.id)) { (grant.id) } } @else { (grant.resource) " " (grant.id) } }
                            td.n { (number(f64::from(grant.milli) / 10.0)) "%" }
                            td.n { (grant.memory_mib) }
                        }
                    }
                }))
            }
        }
        @if pod.node.is_some() || !output.is_empty() {
            section #output {
                h2 { "Output" }
                @if pod.is_mirrored { p.quiet { "Kubernetes has it: " code { "kubectl logs -n " (namespace) " " (pod.name) } } }
                @else if output.is_empty() { p.quiet { "It has printed nothing." } }
                @else { div.output tabindex="0" { pre { (output) } } p.quiet { "These are its last lines. " code { "berth logs" } " gives all." } }
            }
        }
        section #timeline {
            h2 { "Timeline" }
            ol.timeline { @for event in events { li { (utc(&event.time)) strong { (event.reason) } span { (event.message) } } } }
        }
        section #metadata {
            h2 { "Labels" } (pairs(&object["metadata"]["labels"]))
            h2 { "Annotations" } (pairs(&object["metadata"]["annotations"]))
        }
    };
    Page::live(Section::Pods, title, body)
}
