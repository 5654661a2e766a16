//! Says, with numbers, why no node fits.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_model::amounts::format_amount;
use berth_model::card_fit::any_fit;
use berth_model::cards::{CardRequest, Portion};
use berth_model::claim_fit::{DeviceObstacle, device_obstacle};
use berth_model::constraints::{Mismatch, Platform};
use berth_model::names;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;

use crate::capacity::FreeCapacity;
use crate::planner::Planner;
use crate::profiles::EligibleNodes;
use crate::request::{Request, group_by_shape};

/// A message lists this many obstacles, commonest first.
const OBSTACLES_SHOWN: usize = 6;
const AWAY_FROM_CLAIM: &str = "out of reach of the devices that its shared claim has";

/// How many nodes lack a resource, and the most that any of those nodes has free.
#[derive(Default)]
struct NodesLacking {
    nodes: usize,
    most_free: i128,
}

impl NodesLacking {
    fn add(&mut self, nodes: usize, free: i128) {
        self.nodes += nodes;
        self.most_free = self.most_free.max(free);
    }
}

/// What a pod's eligible nodes are short of.
#[derive(Default)]
struct Shortages<'a> {
    resources: BTreeMap<&'a str, NodesLacking>,
    /// For each container, the count of cards that fit its share.
    cards: BTreeMap<&'a CardRequest, NodesLacking>,
    largest_fragment: Portion,
    /// Nodes whose cards fit each container, but not all containers at once.
    cards_together: usize,
    over_capacity: usize,
    /// Nodes whose GPUs are devices of a slice, which no DeviceClass serves as `nvidia.com/gpu`.
    cards_need_claims: usize,
    /// What keeps the pod's claims from nodes, by its text, with the count of those nodes.
    devices: BTreeMap<String, (usize, DeviceObstacle)>,
    /// Nodes that have everything but cores to pin.
    without_cores: usize,
    /// Some node has the cards, but not the rest.
    has_cards: bool,
}

impl<'a> Shortages<'a> {
    fn add(&mut self, shape: &'a Shape, usage: &NodeUsage, free: &FreeCapacity, nodes: usize) {
        if !free.is_schedulable {
            self.over_capacity += nodes;
            return;
        }
        let is_claimed = |resource: &str| {
            shape.claims.as_ref().is_some_and(|it| it.serves(resource) && !usage.offers(resource))
        };
        for (resource, amount) in shape.resources.iter().filter(|(name, _)| !is_claimed(name)) {
            let left = match resource {
                names::CPU => Some(free.cpu.into()),
                names::MEMORY => Some(free.memory.into()),
                names::PODS => free.pods.map(i128::from),
                _ => usage.free(resource),
            };
            if let Some(left) = left.filter(|left| *left < amount) {
                self.resources.entry(resource).or_default().add(nodes, left);
            }
        }
        if let Some(obstacle) = shape.claims.as_ref().and_then(|it| device_obstacle(usage, it)) {
            return self.add_device_obstacle(obstacle);
        }
        if is_claimed(names::GPU) {
            self.has_cards = true;
            return;
        }
        if free.cards_need_claims && !shape.cards.is_empty() {
            self.cards_need_claims += nodes;
            return;
        }
        let cards = &free.cards;
        let fitting = |card_request: &CardRequest| {
            cards.iter().filter(|c| card_request.share.on(c.card_mib).within(c.free)).count()
        };
        if let Some(card_request) = shape
            .cards
            .iter()
            .find(|card_request| fitting(card_request) < card_request.count as usize)
        {
            self.cards.entry(card_request).or_default().add(nodes, fitting(card_request) as i128);
            self.largest_fragment = cards
                .iter()
                .fold(self.largest_fragment, |most_free, card| most_free.raised_to(card.free));
        } else if shape.cards.len() > 1 && any_fit(&shape.cards, cards).is_none() {
            self.cards_together += nodes;
        } else {
            self.has_cards = true;
            if shape.pins_cpu && usage.covers(&shape.resources) {
                self.without_cores += nodes;
            }
        }
    }

    fn add_device_obstacle(&mut self, obstacle: DeviceObstacle) {
        let known = self.devices.entry(obstacle.text.clone());
        let (nodes, merged) = known.or_insert_with(|| (0, obstacle.clone()));
        *nodes += 1;
        merged.merge(obstacle);
    }

    fn cause(&self, shape: &Shape) -> Option<Cause> {
        if self.has_cards {
            Some(Cause::InsufficientResources)
        } else if self.devices.values().any(|(_, obstacle)| obstacle.error.is_some()) {
            Some(Cause::SelectorError)
        } else if !self.devices.is_empty() && !shape.asks_for_gpus() {
            Some(Cause::InsufficientDevices)
        } else if self.cards_together
            + self.cards_need_claims
            + self.cards.len()
            + self.devices.len()
            > 0
        {
            Some(Cause::InsufficientGpu)
        } else {
            (self.over_capacity > 0).then_some(Cause::NodesUnavailable)
        }
    }

    fn obstacles(&self, shape: &Shape) -> Vec<(usize, String)> {
        let resources = self.resources.iter().map(|(&resource, shortage)| {
            let needs = format_amount(resource, shape.resources.get(resource));
            let most_free = format_amount(resource, shortage.most_free);
            let text = match resource {
                names::PODS => "with no room for more pods (needs 1, most free 0)".to_owned(),
                names::GPU_SLOT if shortage.most_free == 0 => {
                    format!("with no {resource} free (a share needs Berth's agent on the node)")
                }
                _ => format!("with insufficient {resource} (needs {needs}, most free {most_free})"),
            };
            (shortage.nodes, text)
        });
        let cards = self.cards.iter().map(|(card_request, shortage)| {
            let fragment = self.largest_fragment;
            let most_free = match (card_request.share.milli, card_request.share.memory_mib) {
                _ if card_request.share.is_whole() || shortage.most_free > 0 => {
                    shortage.most_free.to_string()
                }
                (_, None) => format!("{} gpu-milli", fragment.milli),
                (None, _) => format!("{} MiB", fragment.memory_mib),
                _ => format!("{} gpu-milli, {} MiB", fragment.milli, fragment.memory_mib),
            };
            (
                shortage.nodes,
                format!(
                    "with insufficient {} (needs {card_request}, most free {most_free})",
                    names::GPU
                ),
            )
        });
        let together = format!("without GPU room for all {} containers at once", shape.cards.len());
        let beside = if shape.cards.is_empty() { "" } else { " on the NUMA node of its cards" };
        let cpu = format_amount(names::CPU, shape.resources.get(names::CPU));
        let rest = [
            (self.without_cores, format!("without free cores to pin {cpu} cpu{beside}")),
            (self.cards_together, together),
            (self.cards_need_claims, "whose GPUs only a ResourceClaim can get".to_owned()),
            (self.over_capacity, "already over capacity".to_owned()),
        ];
        let devices = self.devices.values().map(|(nodes, obstacle)| (*nodes, obstacle.to_string()));
        devices.chain(cards).chain(resources).chain(rest).filter(|(nodes, _)| *nodes > 0).collect()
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
        Mismatch::Platform => {
            "of Kubernetes, which runs only pods that are created there".to_owned()
        }
        Mismatch::Flavor => "of none of its queue's flavors".to_owned(),
        Mismatch::Volume => "out of reach of its volumes (their node affinity)".to_owned(),
        Mismatch::ResourceClaim => AWAY_FROM_CLAIM.to_owned(),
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
        Mismatch::NotReady => "not ready (its agent is silent, or cannot start pods)".to_owned(),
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
    /// Explains a shape that fits no node.
    pub(crate) fn explain_pod(&mut self, shape: &Shape) -> Reason {
        self.cluster.refresh();
        let eligible = self.cluster.eligible(&shape.constraints);
        let total = self.cluster.nodes.len();
        if total == 0 {
            return Reason::new(Cause::NoNodes, "the cluster has 0 nodes");
        }
        let mut shortages = Shortages::default();
        let booked = self.nodes_of_shared_claims(shape);
        for (free, nodes) in self.cluster.capacities_of(&eligible) {
            // Nodes of one class may differ in their devices.
            for alike in nodes.chunks(if shape.claims.is_some() { 1 } else { nodes.len() }) {
                let node = &self.cluster.nodes[alike[0]];
                if booked.iter().all(|id| *id == node.id) {
                    shortages.add(shape, &node.usage, free, alike.len());
                } else {
                    shortages.add_device_obstacle(DeviceObstacle::new(AWAY_FROM_CLAIM.to_owned()));
                }
            }
        }
        let mismatches = self.mismatches(&eligible);
        let cause = shortages.cause(shape).unwrap_or(match mismatches.last_key_value() {
            Some((Mismatch::Plugin, _)) => Cause::InsufficientResources,
            Some((Mismatch::Taint(_), _)) => Cause::UntoleratedTaint,
            Some((Mismatch::Cordoned | Mismatch::NotReady, _)) => Cause::NodesUnavailable,
            _ => Cause::NodeMismatch,
        });

        let mut obstacles = shortages.obstacles(shape);
        obstacles
            .extend(mismatches.iter().map(|(mismatch, nodes)| (*nodes, describe(mismatch, shape))));
        obstacles.sort_by_key(|(nodes, _)| Reverse(*nodes));
        let shown =
            obstacles.iter().take(OBSTACLES_SHOWN).map(|(nodes, text)| format!("{nodes} {text}"));
        let more = if obstacles.len() > OBSTACLES_SHOWN { "; and more" } else { "" };
        Reason::new(
            cause,
            format!("0/{total} nodes fit: {}{more}", shown.collect::<Vec<_>>().join("; ")),
        )
    }

    fn mismatches(&self, eligible: &EligibleNodes) -> BTreeMap<Mismatch, usize> {
        let column = match eligible {
            EligibleNodes::Listed(listed) => return listed.mismatches.clone(),
            EligibleNodes::Column(column) => self.cluster.profiles.column(*column),
        };
        let mut nodes_by_profile = vec![0; column.len()];
        for class in &self.cluster.classes {
            nodes_by_profile[class.profile as usize] += class.nodes.len();
        }
        let mut mismatches = BTreeMap::new();
        for (result, nodes) in column.iter().zip(nodes_by_profile) {
            if let Err(mismatch) = result {
                *mismatches.entry(mismatch.clone()).or_default() += nodes;
            }
        }
        mismatches
    }

    /// Allocates as many members as fit, explains the first that does not, and releases them all.
    pub(crate) fn explain_gang(&mut self, request: Request) -> Reason {
        let mut allocated = Vec::new();
        let mut obstacle = None;
        for group in group_by_shape(request.members) {
            for _ in group.members.iter().take(request.min_members - allocated.len()) {
                let Some(choice) = self.choose(group.shape) else {
                    obstacle = obstacle.or_else(|| Some(self.explain_pod(group.shape)));
                    break;
                };
                self.allocate(&choice.placement);
                allocated.push(choice.placement);
            }
        }
        for placement in allocated.iter().rev() {
            self.release(placement);
        }
        let mut message = format!(
            "{} must start together, and there is room for {}",
            counted(request.min_members, "pod"),
            allocated.len()
        );
        if let Some(next) = obstacle {
            message += &format!("; for the next, {}", next.message);
        }
        Reason::new(Cause::GangDoesNotFit, message)
    }
}
