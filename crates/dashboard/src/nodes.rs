//! `/nodes`, and one node or card.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::amounts::format_amount;
use berth_model::changes::NodeState;
use berth_model::cluster_view::CardShares;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::reason::counted;
use berth_model::records::PodRecord;
use maud::{Markup, html};
use serde::Deserialize;

use crate::map::{Map, allocated, fits_as_tiles};
use crate::parts::*;
use crate::{ClusterState, Page, Section, Viewer, overview, pods};

const NODES_PER_PAGE: usize = 6000;
const LABELS_OFFERED: usize = 100;
/// With more groups than this, their headings would take up more of the page than the nodes.
const GROUPS_MAX: usize = 600;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MapQuery {
    /// Part of a name, or labels as `KEY=VALUE`, with spaces between.
    q: String,
    /// A label's key.
    group: String,
    /// `idle`, `held` or `faults`.
    show: String,
    page: usize,
}

impl MapQuery {
    fn matching<'p>(&self, cluster: &'p ClusterState) -> Vec<&'p NodeState> {
        let no_shares = CardShares::default();
        let map = Map::new(cluster, &no_shares, true);
        let matches = |node: &&NodeState| {
            let has = |word: &str| match word.split_once('=') {
                Some((key, value)) => node.spec.labels.get(key).map_or("", String::as_str) == value,
                None => node.spec.name.contains(&word.to_lowercase()),
            };
            self.q.split_whitespace().all(has)
                && match self.show.as_str() {
                    "idle" => allocated(node) < node.usage.present_cards() as f64,
                    "held" => map.has_reservation(node),
                    "faults" => map.has_fault(node),
                    _ => true,
                }
        };
        cluster.nodes.iter().filter(matches).collect()
    }

    /// The nodes whose cards the page will draw. A heat map draws none.
    pub fn tiled_nodes(&self, cluster: &ClusterState) -> Vec<NodeId> {
        let nodes = self.matching(cluster);
        if !fits_as_tiles(&nodes) {
            return Vec::new();
        }
        nodes.iter().map(|node| node.id).collect()
    }

    fn url(&self, q: &str, page: usize) -> String {
        let page = if page == 0 { String::new() } else { page.to_string() };
        url(
            "/nodes",
            &[("q", q.trim()), ("group", &self.group), ("show", &self.show), ("page", &page)],
        )
    }
}

fn allocation_summary(nodes: &[&NodeState]) -> Markup {
    let (used, cards) = nodes.iter().fold((0.0, 0), |(used, cards), node| {
        (used + allocated(node), cards + node.usage.present_cards())
    });
    html! { (counted(nodes.len(), "node")) ", " (number(used)) " of " (counted(cards, "GPU")) " allocated" }
}

pub fn map(viewer: &Viewer, cluster: &ClusterState, shares: &CardShares, query: &MapQuery) -> Page {
    let nodes = query.matching(cluster);
    let map = Map::new(cluster, shares, true);
    let is_heat = !fits_as_tiles(&nodes);
    let mut groups = BTreeMap::<&str, Vec<&NodeState>>::new();
    let shown = nodes.chunks(NODES_PER_PAGE).nth(query.page).unwrap_or_default();
    for node in shown {
        let value = node.spec.labels.get(&query.group).map_or("", String::as_str);
        groups.entry(value).or_default().push(node);
    }
    let is_grouped = !query.group.is_empty() && groups.len() <= GROUPS_MAX;
    if !is_grouped {
        groups = [("", shown.to_vec())].into();
    }
    let keys: BTreeSet<&String> = cluster
        .nodes
        .iter()
        .step_by(cluster.nodes.len() / 500 + 1)
        .flat_map(|node| node.spec.labels.keys())
        .collect();
    let body = html! {
        (patterns())
        h1 { "Cluster map" }
        @if cluster.nodes.is_empty() { (overview::first_steps(viewer)) } @else {
            form.filter #filter action="/nodes" {
                label { "Name or label" input type="search" name="q" value=(query.q) placeholder="gpu-1, or key=value"; }
                label { "Group by label" input name="group" value=(query.group) list="labels"; }
                datalist #labels { @for key in keys.into_iter().take(LABELS_OFFERED) { option value=(key) {} } }
                label { "Show" select name="show" {
                    @for (value, text) in [("", "all nodes"), ("idle", "with idle GPUs"), ("held", "with room held"), ("faults", "with faults")] {
                        option value=(value) selected[query.show == value] { (text) }
                    }
                } }
                button { "Filter" }
            }
            p #count { (allocation_summary(&nodes)) "." @if is_heat { " Narrow the filter, or pick a group, to see their cards." } }
            @if !is_grouped && !query.group.is_empty() { p.quiet { "That label has too many values to group by." } }
            (map.legend(is_heat))
            @for (value, nodes) in &groups {
                @if is_grouped {
                    h2.group {
                        a href=(query.url(&format!("{} {}={value}", query.q, query.group), 0)) { (if value.is_empty() { "without that label" } else { value }) }
                        " " small { (allocation_summary(nodes)) }
                    }
                }
                (if is_heat { map.heat_map(nodes) } else { map.tiles(nodes) })
            }
            @if nodes.len() > (query.page.saturating_add(1)).saturating_mul(NODES_PER_PAGE) { p { a.button href=(query.url(&query.q, query.page + 1)) { "Next page" } } }
        }
    };
    Page::live(Section::Nodes, "Cluster map", body)
}

pub struct NodeView<'a> {
    pub cluster: &'a ClusterState,
    pub node: &'a NodeState,
    pub shares: &'a CardShares,
    /// The node's pods that the viewer may see, each with its namespace.
    pub pods: &'a [(String, PodRecord)],
}

pub fn node(viewer: &Viewer, NodeView { cluster, node, shares, pods }: NodeView) -> Page {
    let map = Map::new(cluster, shares, true);
    let name = &node.spec.name;
    let usage = &node.usage;
    let cards = map.cards_of(node);
    let page_url = node_url(name);
    let body = html! {
        (patterns())
        div.heading {
            h1 { "Node " (name) " " (map.flags(node)) }
            @if viewer.caller.is_administrator() && !node.spec.is_mirrored() {
                div.actions {
                    @let (action, text) = if node.spec.cordoned { ("uncordon", "Uncordon") } else { ("cordon", "Cordon") };
                    (viewer.form(&format!("{page_url}/{action}"), html! { button { (text) } }))
                    a.button.danger href={ (page_url) "/drain" } { "Drain…" }
                }
            }
        }
        @if !cards.is_empty() {
            section #cards {
                h2 { "Cards " small { (model_name(node.spec.gpu_model())) } }
                (table(&["Card", "Shares", "#Compute allocated", "#Memory allocated"], html! {
                    @for (card_index, card) in cards {
                        tr {
                            td { a href=(card_url(name, &card.id)) { (card.id) } }
                            td.picture { (map.card(node, card_index, card)) }
                            td.n { (card.used.milli / 10) "%" }
                            td.n { @if card.memory_mib > 0 { (card.used.memory_mib) " of " (card.memory_mib) " MiB" } @else { "unknown" } }
                        }
                    }
                }))
                (map.legend(false))
            }
        }
        section #resources {
            h2 { "Resources" }
            (table(&["Resource", "Use", "#Allocated", "#Capacity"], html! {
                @for (resource, capacity) in usage.capacity.iter().filter(|(resource, capacity)| *capacity > 0 && *resource != names::GPU) {
                    @let used = usage.used.get(resource);
                    tr {
                        th scope="row" { (resource) }
                        td.picture { svg.bar aria-hidden="true" { rect.free width="100%" height="100%" {} rect.used width=(percent(used as f64, capacity as f64)) height="100%" {} } }
                        td.n { (format_amount(resource, used)) }
                        td.n { (format_amount(resource, capacity)) }
                    }
                }
            }))
        }
        section #pods { h2 { "Pods" } (pods::list(pods)) }
        section #labels {
            h2 { "Labels and taints" }
            ul.chips {
                @for (key, value) in &node.spec.labels { li { a href=(url("/nodes", &[("q", &format!("{key}={value}"))])) { (key) "=" (value) } } }
                @for taint in &node.spec.taints { li { "taint " (taint.to_string()) } }
            }
            @if node.spec.labels.is_empty() && node.spec.taints.is_empty() { p.quiet { "None." } }
        }
    };
    Page::live(Section::Nodes, format!("Node {name}"), body)
}

/// `None` if the node has no such card.
pub fn card(NodeView { cluster, node, shares, pods }: NodeView, id: &str) -> Option<Page> {
    let map = Map::new(cluster, shares, true);
    let name = &node.spec.name;
    let fault = cluster.faults.iter().find(|fault| fault.node == *name && fault.card == id);
    let found = node.usage.cards.iter().enumerate().find(|(_, card)| *card.id == *id);
    if found.is_none() && fault.is_none() {
        return None;
    }
    let grants = pods.iter().flat_map(|(namespace, pod)| {
        pod.grants.iter().filter(|grant| grant.id == id).map(move |grant| (namespace, pod, grant))
    });
    let grants: Vec<_> = grants.collect();
    let body = html! {
        (patterns())
        h1 { "Card " (id) " of " (node_link(name)) }
        @if let Some(fault) = fault { p.trouble { (badge(Tone::Bad, "out of service")) " " (fault.why) } }
        @if let Some((card_index, card)) = found {
            section #bar { div.large { (map.card(node, card_index, card)) } (map.legend(false)) }
            div.tiles {
                (tile("Model", model_name(node.spec.gpu_model()), ""))
                (tile("Compute allocated", html! { (card.used.milli / 10) "%" }, ""))
                (tile("Memory allocated", html! { @if card.memory_mib > 0 { (card.used.memory_mib) " MiB" } @else { "unknown" } }, html! { @if card.memory_mib > 0 { "of " (card.memory_mib) } }))
            }
        }
        section #pods {
            h2 { "Pods on it" }
            @if grants.is_empty() { p.quiet { "None that you may see." } } @else {
                (table(&["Pod", "Container", "Queue", "#Compute", "#MiB"], html! {
                    @for (namespace, pod, grant) in grants {
                        tr { td { (pod_link(Some(&format!("{namespace}/{}", pod.name)))) } td { (grant.holder()) } td { (queue_link(&pod.queue)) } td.n { (number(f64::from(grant.milli) / 10.0)) "%" } td.n { (grant.memory_mib) } }
                    }
                }))
            }
        }
    };
    Some(Page::live(Section::Nodes, format!("Card {id}"), body))
}
