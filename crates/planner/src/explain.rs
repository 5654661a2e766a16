//! Says, with numbers, why no node fits.

use std::collections::BTreeMap;

use berth_model::amounts::format_amount;
use berth_model::card_fit::any_fit;
use berth_model::cards::CardRequest;
use berth_model::constraints::{Mismatch, Platform};
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use berth_model::names;

use crate::Planner;
use crate::gang::by_shape;
use crate::group::Request;
use crate::profiles::Reach;
use crate::room::Room;

/// A message lists this many obstacles, commonest first.
const OBSTACLES_SHOWN: usize = 6;

/// How many nodes lack something, and the most of it that any of them has.
#[derive(Default)]
struct Shortage {
    nodes: usize,
    most: i128,
}

impl Shortage {
    fn add(&mut self, nodes: usize, free: i128) {
        self.nodes += nodes;
        self.most = self.most.max(free);
    }
}

/// What the nodes that a pod accepts are short of.
#[derive(Default)]
struct Shortages<'a> {
    resources: BTreeMap<&'a str, Shortage>,
    /// For each container, the cards that would do.
    cards: BTreeMap<&'a CardRequest, Shortage>,
    largest_hole: berth_model::cards::Portion,
    cards_together: usize,
    overbooked: usize,
    /// Nodes that have all but the cores to pin.
    without_cores: usize,
    /// Some node has the cards, but not the rest.
    has_cards: bool,
}

impl<'a> Shortages<'a> {
    fn add(&mut self, shape: &'a Shape, (book, room): (&NodeUsage, &Room), nodes: usize) {
        if !room.open {
            self.overbooked += nodes;
            return;
        }
        for (resource, amount) in shape.resources.iter() {
            let free = match resource {
                names::CPU => Some(room.cpu.into()),
                names::MEMORY => Some(room.memory.into()),
                names::PODS => room.pods.map(i128::from),
                _ => book.free(resource),
            };
            if let Some(free) = free.filter(|free| *free < amount) {
                self.resources.entry(resource).or_default().add(nodes, free);
            }
        }
        let cards = &room.cards;
        let fitting = |ask: &CardRequest| {
            cards.iter().filter(|c| ask.share.on(c.card_mib).within(c.free)).count()
        };
        if let Some(ask) = shape.cards.iter().find(|ask| fitting(ask) < ask.count as usize) {
            self.cards.entry(ask).or_default().add(nodes, fitting(ask) as i128);
            self.largest_hole =
                cards.iter().fold(self.largest_hole, |most, card| most.raised_to(card.free));
        } else if shape.cards.len() > 1 && any_fit(&shape.cards, cards).is_none() {
            self.cards_together += nodes;
        } else {
            self.has_cards = true;
            self.without_cores +=
                if shape.pins_cpu && book.covers(&shape.resources) { nodes } else { 0 };
        }
    }

    fn cause(&self) -> Option<Cause> {
        if self.has_cards {
            Some(Cause::InsufficientResources)
        } else if self.cards_together > 0 || !self.cards.is_empty() {
            Some(Cause::InsufficientGpu)
        } else {
            (self.overbooked > 0).then_some(Cause::NodesUnavailable)
        }
    }

    fn obstacles(&self, shape: &Shape) -> Vec<(usize, String)> {
        let resources = self.resources.iter().map(|(&resource, shortage)| {
            let [needs, most] =
                [shape.resources.get(resource), shortage.most].map(|n| format_amount(resource, n));
            let text = match resource {
                names::PODS => "with no room for more pods (needs 1, most free 0)".to_owned(),
                names::GPU_SLOT if shortage.most == 0 => {
                    format!("with no {resource} free (a share needs Berth's agent on the node)")
                }
                _ => format!("with insufficient {resource} (needs {needs}, most free {most})"),
            };
            (shortage.nodes, text)
        });
        let cards = self.cards.iter().map(|(ask, shortage)| {
            let hole = self.largest_hole;
            let most = match (ask.share.milli, ask.share.memory_mib) {
                _ if ask.share.is_whole() || shortage.most > 0 => shortage.most.to_string(),
                (_, None) => format!("{} gpu-milli", hole.milli),
                (None, _) => format!("{} MiB", hole.memory_mib),
                _ => format!("{} gpu-milli, {} MiB", hole.milli, hole.memory_mib),
            };
            (
                shortage.nodes,
                format!("with insufficient {} (needs {ask}, most free {most})", names::GPU),
            )
        });
        let together = format!("without GPU room for all {} containers at once", shape.cards.len());
        let beside = if shape.cards.is_empty() { "" } else { " on the NUMA node of its cards" };
        let cpu = format_amount(names::CPU, shape.resources.get(names::CPU));
        let rest = [
            (self.without_cores, format!("without free cores to pin {cpu} cpu{beside}")),
            (self.cards_together, together),
            (self.overbooked, "already over capacity".to_owned()),
        ];
        cards.chain(resources).chain(rest).filter(|(nodes, _)| *nodes > 0).collect()
    }
}

fn describe(mismatch: &Mismatch, shape: &Shape) -> String {
    let constraints = &shape.constraints;
    match mismatch {
        Mismatch::Plugin => {
            let plugins: Vec<&str> = shape.plugins.keys().map(String::as_str).collect();
            format!("with no capacity in resource plugin {}", plugins.join(" or "))
        }
        Mismatch::Platform if constraints.platform == Platform::Kubernetes => {
            "outside Kubernetes".to_owned()
        }
        Mismatch::Platform => "of Kubernetes, which runs only pods that are created there".to_owned(),
        Mismatch::Volume => "out of reach of its volumes (their node affinity)".to_owned(),
        Mismatch::NoRoot => {
            "whose agent is not root, and so cannot run processes as their submitter".to_owned()
        }
        Mismatch::NoAccount => {
            let account = constraints.runs_as.as_ref().and_then(|runs_as| runs_as.account.as_ref());
            format!("without the account {}", account.map_or("", String::as_str))
        }
        Mismatch::Model => {
            let refused = constraints.models.refused.iter().map(|model| format!("not {model}"));
            let all: Vec<String> =
                constraints.models.wanted.iter().cloned().chain(refused).take(6).collect();
            format!("with another GPU model ({})", all.join(", "))
        }
        Mismatch::Silent => "not ready (its agent is silent, or cannot start pods)".to_owned(),
        Mismatch::Cordoned => "cordoned (unschedulable)".to_owned(),
        Mismatch::Taint(taint) => format!("with untolerated taint {taint}"),
        Mismatch::Selector => {
            let pairs =
                constraints.selector.iter().take(4).map(|(key, value)| format!("{key}={value}"));
            format!("not matching its node selector ({})", pairs.collect::<Vec<_>>().join(", "))
        }
        Mismatch::Affinity => {
            let terms = constraints.required.iter().take(2).map(|term| {
                let all =
                    term.on_labels.iter().chain(&term.on_name).take(3).map(ToString::to_string);
                all.collect::<Vec<_>>().join(" and ")
            });
            format!("not matching its node affinity ({})", terms.collect::<Vec<_>>().join(", or "))
        }
    }
}

impl Planner {
    /// For a shape that does not fit.
    pub(crate) fn explain_pod(&mut self, shape: &Shape) -> Reason {
        self.cluster.settle();
        let reach = self.cluster.reach(&shape.constraints);
        let total = self.cluster.nodes.len();
        if total == 0 {
            return Reason::new(Cause::NoNodes, "the cluster has 0 nodes");
        }
        let mut shortages = Shortages::default();
        for (room, nodes) in self.cluster.rooms_in(&reach) {
            shortages.add(shape, (&self.cluster.nodes[nodes[0]].book, room), nodes.len());
        }
        let mismatches = self.mismatches(&reach);
        let cause = shortages.cause().unwrap_or(match mismatches.last_key_value() {
            Some((Mismatch::Plugin, _)) => Cause::InsufficientResources,
            Some((Mismatch::Taint(_), _)) => Cause::UntoleratedTaint,
            Some((Mismatch::Cordoned | Mismatch::Silent, _)) => Cause::NodesUnavailable,
            _ => Cause::NodeMismatch,
        });

        let mut obstacles = shortages.obstacles(shape);
        obstacles
            .extend(mismatches.iter().map(|(mismatch, nodes)| (*nodes, describe(mismatch, shape))));
        obstacles.sort_by_key(|(nodes, _)| std::cmp::Reverse(*nodes));
        let shown =
            obstacles.iter().take(OBSTACLES_SHOWN).map(|(nodes, text)| format!("{nodes} {text}"));
        let more = if obstacles.len() > OBSTACLES_SHOWN { "; and more" } else { "" };
        Reason::new(
            cause,
            format!("0/{total} nodes fit: {}{more}", shown.collect::<Vec<_>>().join("; ")),
        )
    }

    fn mismatches(&self, reach: &Reach) -> BTreeMap<Mismatch, usize> {
        let column = match reach {
            Reach::Pinned(pinned) => return pinned.mismatches.clone(),
            Reach::Column(column) => self.cluster.profiles.column(*column),
        };
        let mut nodes_by_profile = vec![0; column.len()];
        for class in &self.cluster.classes {
            nodes_by_profile[class.profile as usize] += class.nodes.len();
        }
        let mut mismatches = BTreeMap::new();
        for (judgement, nodes) in column.iter().zip(nodes_by_profile) {
            if let Err(mismatch) = judgement {
                *mismatches.entry(mismatch.clone()).or_default() += nodes;
            }
        }
        mismatches
    }

    /// Books as many members as fit, and tells what stops the first that does not.
    pub(crate) fn explain_gang(&mut self, request: Request) -> Reason {
        let mut booked = Vec::new();
        let mut obstacle = None;
        for alike in by_shape(request.members) {
            for _ in alike.members.iter().take(request.need - booked.len()) {
                let Some(choice) = self.choose(alike.shape) else {
                    obstacle = obstacle.or_else(|| Some(self.explain_pod(alike.shape)));
                    break;
                };
                self.book(&choice.placement);
                booked.push(choice.placement);
            }
        }
        booked.iter().rev().for_each(|placement| self.release(placement));
        let mut message = format!(
            "{} must start together, and there is room for {}",
            counted(request.need, "pod"),
            booked.len()
        );
        message.extend(obstacle.map(|next| format!("; for the next, {}", next.message)));
        Reason::new(Cause::GangDoesNotFit, message)
    }
}
