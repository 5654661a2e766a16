//! Draws nodes as tiles with a bar for each card, or as a heat map if there are too many.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::cards::{Card, CardCharge, Portion};
use berth_model::changes::NodeState;
use berth_model::cluster_view::CardShares;
use maud::{Markup, html};

use crate::ClusterState;
use crate::parts::{Tone, badge, card_url, legend, model_name, node_url, number, percent};

/// With more nodes or more cards than these limits, the map is a heat map.
const TILES_MAX: usize = 150;
const CARDS_MAX: usize = 1000;
/// A card with more shares than this shows one sum for each queue.
const SHARES_MAX: usize = 8;
const COLOURS: usize = 8;
/// A share narrower than this fraction of a card is too small for its queue's letters.
const LABELLED_SHARE_MIN: f64 = 0.19;

pub fn fits_as_tiles(nodes: &[&NodeState]) -> bool {
    nodes.len() <= TILES_MAX
        && nodes.iter().map(|node| node.usage.cards.len()).sum::<usize>() <= CARDS_MAX
}

pub fn allocated(node: &NodeState) -> f64 {
    node.usage
        .cards
        .iter()
        .filter(|card| card.present)
        .fold(0.0, |sum, card| sum + 1.0 - f64::from(card.unallocated().usable_milli()) / 1000.0)
}

pub struct Map<'a> {
    cluster: &'a ClusterState,
    shares: &'a CardShares,
    /// A report has no pages to link to.
    has_links: bool,
    faulty_nodes: BTreeSet<&'a str>,
    /// Each queue's colour and letters.
    queue_styles: BTreeMap<&'a str, (usize, String)>,
}

impl<'a> Map<'a> {
    pub fn new(cluster: &'a ClusterState, shares: &'a CardShares, has_links: bool) -> Self {
        let parents: BTreeSet<_> =
            cluster.queues.iter().filter_map(|queue| queue.parent.as_deref()).collect();
        let mut queues: Vec<&str> =
            cluster.queues.iter().map(|queue| queue.name.as_str()).collect();
        queues.sort_by_key(|name| parents.contains(name));
        let mut queue_styles = BTreeMap::new();
        let mut taken = BTreeSet::new();
        for (at, name) in queues.into_iter().enumerate() {
            let mut pairs = name
                .chars()
                .skip(1)
                .filter(char::is_ascii_alphanumeric)
                .map(|second| name.chars().take(1).chain([second]).collect::<String>());
            let letters = pairs
                .find(|pair| taken.insert(pair.clone()))
                .unwrap_or_else(|| if name.len() == 1 { name.to_owned() } else { at.to_string() });
            queue_styles.insert(name, (at % COLOURS, letters));
        }
        Self {
            cluster,
            shares,
            has_links,
            queue_styles,
            faulty_nodes: cluster.faults.iter().map(|fault| fault.node.as_str()).collect(),
        }
    }

    fn queue_style(&self, queue: &str) -> (usize, &str) {
        self.queue_styles
            .get(queue)
            .map_or((COLOURS - 1, "?"), |(colour, letters)| (*colour, letters))
    }

    pub fn has_fault(&self, node: &NodeState) -> bool {
        node.spec.is_not_ready
            || node.usage.is_overbooked()
            || self.faulty_nodes.contains(node.spec.name.as_str())
    }

    pub fn has_reservation(&self, node: &NodeState) -> bool {
        self.cluster.reserved.0.contains_key(&node.id)
    }

    pub fn flags(&self, node: &NodeState) -> Markup {
        html! {
            @if node.spec.is_not_ready { (badge(Tone::Bad, "not ready")) }
            @if node.usage.is_overbooked() { (badge(Tone::Bad, "over capacity")) }
            @if node.spec.cordoned { (badge(Tone::Waiting, "cordoned")) }
            @if self.has_reservation(node) { (badge(Tone::Waiting, "room held")) }
        }
    }

    pub fn card(&self, node: &NodeState, card_index: usize, card: &Card) -> Markup {
        let size = |charge: &CardCharge| {
            Portion { milli: charge.milli, memory_mib: charge.memory_mib }
                .quota_micros(card.memory_mib) as f64
                / 1e6
        };
        let mut shares: Vec<(&str, f64)> = self
            .shares
            .on(node.id, card_index)
            .map(|(queue, charge)| (&**queue, size(charge)))
            .collect();
        if shares.len() > SHARES_MAX {
            let mut sums = BTreeMap::new();
            for (queue, size) in shares.drain(..) {
                *sums.entry(queue).or_default() += size;
            }
            shares.extend(sums);
        }
        // Shares of compute and of memory may add up to more than the card.
        let whole = shares.iter().map(|(_, size)| size).sum::<f64>().max(1.0);
        let reserved = self
            .cluster
            .reserved
            .on(node.id, card_index)
            .fold(0.0, |sum, (_, charge)| sum + size(charge))
            .min(1.0);
        let fault = self
            .cluster
            .faults
            .iter()
            .find(|fault| fault.card == *card.id && fault.node == node.spec.name);
        let mut words: Vec<String> =
            shares.iter().map(|(queue, size)| format!("{queue} {}", percent(*size, 1.0))).collect();
        if reserved > 0.0 {
            words.push(format!("{} held", percent(reserved, 1.0)));
        }
        if let Some(fault) = fault {
            words.push(fault.why.clone());
        } else if !card.present {
            words.push("gone".to_owned());
        }
        let label = format!(
            "{}: {}",
            card.id,
            if words.is_empty() { "idle".to_owned() } else { words.join(", ") }
        );
        let starts =
            shares.iter().scan(0.0, |next, (_, size)| Some(std::mem::replace(next, *next + size)));
        let bar = html! {
            svg role="img" {
                title { (label) }
                @for ((queue, size), start) in shares.iter().zip(starts.clone()) {
                    rect class={ "q" (self.queue_style(queue).0) } x=(percent(start, whole)) width=(percent(*size, whole)) height="100%" {}
                }
                @if reserved > 0.0 { rect.hatched x=(percent(1.0 - reserved, 1.0)) width=(percent(reserved, 1.0)) height="100%" {} }
                @for ((queue, size), start) in shares.iter().zip(starts) {
                    @if size / whole >= LABELLED_SHARE_MIN && card.present { text x=(percent(start + size / 2.0, whole)) y="50%" { (self.queue_style(queue).1) } }
                }
                @if !card.present { text.fault x="50%" y="50%" { "✕ out" } }
            }
        };
        html! { a.card.out[!card.present] href=[self.has_links.then(|| card_url(&node.spec.name, &card.id))] { (bar) } }
    }

    /// The cards to draw, each with its index. An absent card is drawn if it has a fault or is still
    /// in use.
    pub fn cards_of<'n>(&self, node: &'n NodeState) -> Vec<(usize, &'n Card)> {
        let is_shown = |card: &Card| {
            card.present
                || !card.is_idle()
                || self
                    .cluster
                    .faults
                    .iter()
                    .any(|fault| fault.card == *card.id && fault.node == node.spec.name)
        };
        node.usage.cards.iter().enumerate().filter(|(_, card)| is_shown(card)).collect()
    }

    pub fn tiles(&self, nodes: &[&NodeState]) -> Markup {
        html! {
            div.nodes {
                @for node in nodes {
                    @let cards = self.cards_of(node);
                    div.node {
                        div.name {
                            a href=[self.has_links.then(|| node_url(&node.spec.name))] { (node.spec.name) }
                            @if !cards.is_empty() { span { (number(allocated(node))) "/" (node.usage.present_cards()) } }
                        }
                        small { (if cards.is_empty() { "no GPUs" } else { model_name(node.spec.gpu_model()) }) " " (self.flags(node)) }
                        div.cards { @for (card_index, card) in cards { (self.card(node, card_index, card)) } }
                    }
                }
            }
        }
    }

    /// The heat map's cells are left out of the tab order: the keyboard reaches nodes by the
    /// filter.
    pub fn heat_map(&self, nodes: &[&NodeState]) -> Markup {
        html! {
            div.heat {
                @for node in nodes {
                    @let used = allocated(node);
                    @let cards = node.usage.present_cards();
                    @let level = if cards == 0 { "none".to_owned() } else { format!("h{}", (used / cards as f64 * 5.0 - 1e-9).ceil().max(0.0) as u8 + u8::from(used >= cards as f64)) };
                    @let sign = if self.has_fault(node) { "✕" } else if node.spec.cordoned { "–" } else if self.has_reservation(node) { "◔" } else { "" };
                    a class=(level) href=[self.has_links.then(|| node_url(&node.spec.name))] tabindex="-1" title={ (node.spec.name) " " (number(used)) "/" (cards) } { (sign) }
                }
            }
        }
    }

    pub fn legend(&self, is_heat: bool) -> Markup {
        if is_heat {
            return html! {
                p.quiet { "Each square is a node, filled as far as its GPUs are allocated. ✕ has a fault, – is cordoned, ◔ has room held, and a dotted one has no GPUs." }
            };
        }
        let queues: BTreeSet<&str> =
            self.shares.0.values().flatten().map(|(queue, _)| &**queue).collect();
        html! {
            div.legends {
                ul.legend { @for queue in queues { @let (colour, letters) = self.queue_style(queue); li { b class={ "q" (colour) } { (letters) } (queue) } } }
                (legend(&[("hatched", "held for a waiting group"), ("free", "idle")]))
            }
        }
    }
}
