//! Nodes with their cards as bars, or very many of them as a heat map.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::cards::{Card, Portion};
use berth_model::changes::NodeState;
use berth_model::cluster_view::CardShares;
use berth_model::placement::CardCharge;
use maud::{Markup, html};

use crate::Picture;
use crate::parts::{Tone, badge, card_url, legend, model_name, node_url, number, percent};

/// Past either, it is a heat map.
const TILES_MAX: usize = 150;
const CARDS_MAX: usize = 1000;
/// A card with more shares shows those of each queue as one.
const SHARES_MAX: usize = 8;
const COLOURS: usize = 8;
/// A share narrower than this has no room for its queue's letters.
const LETTERED_FROM: f64 = 0.19;

pub fn fits_as_tiles(nodes: &[&NodeState]) -> bool {
    nodes.len() <= TILES_MAX
        && nodes.iter().map(|node| node.book.cards.len()).sum::<usize>() <= CARDS_MAX
}

pub fn allocated(node: &NodeState) -> f64 {
    node.book
        .cards
        .iter()
        .filter(|card| card.present)
        .fold(0.0, |sum, card| sum + 1.0 - f64::from(card.unallocated().usable_milli()) / 1000.0)
}

pub struct Map<'a> {
    picture: &'a Picture,
    shares: &'a CardShares,
    /// A report has no pages to link to.
    has_links: bool,
    faulty_nodes: BTreeSet<&'a str>,
    /// Each queue's colour and letters.
    marks: BTreeMap<&'a str, (usize, String)>,
}

impl<'a> Map<'a> {
    pub fn new(picture: &'a Picture, shares: &'a CardShares, has_links: bool) -> Self {
        let parents: BTreeSet<_> =
            picture.queues.iter().filter_map(|queue| queue.parent.as_deref()).collect();
        let mut queues: Vec<&str> =
            picture.queues.iter().map(|queue| queue.name.as_str()).collect();
        queues.sort_by_key(|name| parents.contains(name));
        let (mut marks, mut taken) = (BTreeMap::new(), BTreeSet::new());
        for (at, name) in queues.into_iter().enumerate() {
            let mut pairs = name
                .chars()
                .skip(1)
                .filter(char::is_ascii_alphanumeric)
                .map(|second| name.chars().take(1).chain([second]).collect::<String>());
            let letters = pairs
                .find(|own| taken.insert(own.clone()))
                .unwrap_or_else(|| if name.len() == 1 { name.to_owned() } else { at.to_string() });
            marks.insert(name, (at % COLOURS, letters));
        }
        Self {
            picture,
            shares,
            has_links,
            marks,
            faulty_nodes: picture.faults.iter().map(|fault| fault.node.as_str()).collect(),
        }
    }

    fn mark(&self, queue: &str) -> (usize, &str) {
        self.marks.get(queue).map_or((COLOURS - 1, "?"), |(colour, letters)| (*colour, letters))
    }

    pub fn has_fault(&self, node: &NodeState) -> bool {
        node.spec.is_silent
            || node.book.is_overbooked()
            || self.faulty_nodes.contains(node.spec.name.as_str())
    }

    pub fn is_held(&self, node: &NodeState) -> bool {
        self.picture.held.0.contains_key(&node.id)
    }

    pub fn flags(&self, node: &NodeState) -> Markup {
        html! {
            @if node.spec.is_silent { (badge(Tone::Bad, "not ready")) }
            @if node.book.is_overbooked() { (badge(Tone::Bad, "over capacity")) }
            @if node.spec.cordoned { (badge(Tone::Waiting, "cordoned")) }
            @if self.is_held(node) { (badge(Tone::Waiting, "room held")) }
        }
    }

    pub fn card(&self, node: &NodeState, slot: usize, card: &Card) -> Markup {
        let size = |own: &CardCharge| {
            Portion { milli: own.milli, memory_mib: own.memory_mib }.quota_micros(card.memory_mib)
                as f64
                / 1e6
        };
        let mut shares: Vec<(&str, f64)> =
            self.shares.on(node.id, slot).map(|(queue, charge)| (&**queue, size(charge))).collect();
        if shares.len() > SHARES_MAX {
            let mut sums = BTreeMap::new();
            shares.drain(..).for_each(|(queue, size)| *sums.entry(queue).or_default() += size);
            shares.extend(sums);
        }
        // Shares of compute and of memory may add up to more than the card.
        let whole = shares.iter().map(|(_, size)| size).sum::<f64>().max(1.0);
        let held = self
            .picture
            .held
            .on(node.id, slot)
            .fold(0.0, |sum, (_, charge)| sum + size(charge))
            .min(1.0);
        let fault = self
            .picture
            .faults
            .iter()
            .find(|fault| fault.card == card.id && fault.node == node.spec.name);
        let mut words: Vec<String> =
            shares.iter().map(|(queue, size)| format!("{queue} {}", percent(*size, 1.0))).collect();
        words.extend((held > 0.0).then(|| format!("{} held", percent(held, 1.0))));
        words.extend(
            fault.map(|fault| fault.why.clone()).or((!card.present).then(|| "gone".to_owned())),
        );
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
                    rect class={ "q" (self.mark(queue).0) } x=(percent(start, whole)) width=(percent(*size, whole)) height="100%" {}
                }
                @if held > 0.0 { rect.hatched x=(percent(1.0 - held, 1.0)) width=(percent(held, 1.0)) height="100%" {} }
                @for ((queue, size), start) in shares.iter().zip(starts) {
                    @if size / whole >= LETTERED_FROM && card.present { text x=(percent(start + size / 2.0, whole)) y="50%" { (self.mark(queue).1) } }
                }
                @if !card.present { text.fault x="50%" y="50%" { "✕ out" } }
            }
        };
        html! { a.card.out[!card.present] href=[self.has_links.then(|| card_url(&node.spec.name, &card.id))] { (bar) } }
    }

    /// With those that are out of service, or gone and still in use.
    pub fn cards_of<'n>(&self, node: &'n NodeState) -> Vec<(usize, &'n Card)> {
        let is_shown = |card: &Card| {
            card.present
                || !card.is_idle()
                || self
                    .picture
                    .faults
                    .iter()
                    .any(|own| own.card == card.id && own.node == node.spec.name)
        };
        node.book.cards.iter().enumerate().filter(|(_, card)| is_shown(card)).collect()
    }

    pub fn tiles(&self, nodes: &[&NodeState]) -> Markup {
        html! {
            div.nodes {
                @for node in nodes {
                    @let cards = self.cards_of(node);
                    div.node {
                        div.name {
                            a href=[self.has_links.then(|| node_url(&node.spec.name))] { (node.spec.name) }
                            @if !cards.is_empty() { span { (number(allocated(node))) "/" (node.book.present_cards()) } }
                        }
                        small { (if cards.is_empty() { "no GPUs" } else { model_name(node.spec.gpu_model()) }) " " (self.flags(node)) }
                        div.cards { @for (slot, card) in cards { (self.card(node, slot, card)) } }
                    }
                }
            }
        }
    }

    /// Its cells are left out of the order of tabbing: the keyboard reaches nodes by the filter.
    pub fn heat(&self, nodes: &[&NodeState]) -> Markup {
        html! {
            div.heat {
                @for node in nodes {
                    @let (used, cards) = (allocated(node), node.book.present_cards());
                    @let level = if cards == 0 { "none".to_owned() } else { format!("h{}", (used / cards as f64 * 5.0 - 1e-9).ceil().max(0.0) as u8 + u8::from(used >= cards as f64)) };
                    @let sign = if self.has_fault(node) { "✕" } else if node.spec.cordoned { "–" } else if self.is_held(node) { "◔" } else { "" };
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
                ul.legend { @for queue in queues { @let (colour, letters) = self.mark(queue); li { b class={ "q" (colour) } { (letters) } (queue) } } }
                (legend(&[("hatched", "held for a waiting group"), ("free", "idle")]))
            }
        }
    }
}
