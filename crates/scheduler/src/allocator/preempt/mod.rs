//! Finds the cheapest victims whose capacity lets a whole group start.
//!
//! Members take nodes one at a time, each where its victims cost least. Then every victim is spared
//! that the group can do without, however the group is arranged.

mod cheapest;

use std::borrow::Cow;
use std::collections::BTreeSet;

use berth_fairness::{QueueTree, ReclaimReason};
use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::amounts::Amounts;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_model::{HashMap, HashSet};
use berth_planner::{InterPodState, Placements, Planner, Request, group_by_shape};

use super::allocations::Running;
use super::eviction_cost::{EvictionCost, VictimClass};
use super::lost_work::FairShareWait;
use super::request::{GroupRequest, RequiredMembers, device_limits, quota_under, total_charge};
use super::victims::{Victim, Victims, total_cost};
use super::view::View;

/// See [`raise_to_claimed`].
const CHARGES_TRIED: usize = 3;
/// The most candidates that a search takes all at once, after failing one member at a time.
const TAKEN_AT_ONCE_MAX: usize = 256;
/// Larger gangs are not searched for anew as each victim is spared.
const MEMBERS_SEARCHED_MAX: usize = 16;
/// Bounds victims times members in the sparing pass. Past the bound, each node's victims are still
/// as few as that node needs.
const SPARING_MAX: usize = 4_000_000;

pub struct Preemption {
    pub evictions: Vec<Eviction>,
    /// Where the members go once the victims have gone.
    pub placements: Placements,
}

#[derive(Default)]
pub struct SearchResult {
    pub preemption: Option<Preemption>,
    /// Whether the group may evict any pod at all.
    pub had_candidates: bool,
    /// See [`Victims::unprotected_at`].
    pub unprotected_at: Option<Timestamp>,
    /// See [`Victims::worthwhile_at`].
    pub worthwhile_at: Option<Timestamp>,
    pub effort: usize,
}

/// `reservation` is the group's. `excluded_nodes` are reserved for groups that it may not override.
pub fn find_preemption(
    view: &View,
    tree: &mut QueueTree,
    request: &GroupRequest,
    reservation: Option<&Reservation>,
    excluded_nodes: &HashSet<NodeId>,
    wait: FairShareWait,
) -> SearchResult {
    let nodes = view.planner.nodes();
    let levels = view.planner.domains(request.locality());
    let mut models: Vec<Option<&str>> = Vec::new();
    if tree.has_model_quota(request.leaf) {
        let named = nodes.iter().map(|node| &*node.usage.model).filter(|model| !model.is_empty());
        models.extend(named.collect::<BTreeSet<_>>().into_iter().map(Some));
    }
    models.push(None);

    let mut result = SearchResult::default();
    let mut best_cost = None;
    for model in models {
        let is_open = |node: &&NodeState| {
            !excluded_nodes.contains(&node.id)
                && model.is_none_or(|model| *node.usage.model == *model)
        };
        let card_mib = |node: &&NodeState| node.usage.cards.first().map(|card| card.memory_mib);
        let Some(largest) = nodes.iter().filter(is_open).max_by_key(card_mib) else { continue };
        let mut charge = request.charge_on(model.unwrap_or_default(), &largest.usage);
        for _ in 0..CHARGES_TRIED {
            let victims = Victims::new(view, tree, request, charge.clone(), reservation, wait);
            let mut search = VictimSearch::new(view, request, victims);
            let domains = levels.iter().map(|level| {
                let open = |domain: &Vec<usize>| {
                    domain.iter().map(|index| &nodes[*index]).filter(is_open).collect()
                };
                level.iter().map(open).collect()
            });
            let found = search.best_of(domains.collect());
            result.had_candidates |= search.had_candidates;
            result.effort += search.effort;
            result.unprotected_at =
                result.unprotected_at.into_iter().chain(search.victims.unprotected_at).min();
            result.worthwhile_at =
                result.worthwhile_at.into_iter().chain(search.victims.worthwhile_at).min();
            let Some((cost, preemption)) = found else { break };
            if raise_to_claimed(&mut charge, &preemption.placements) {
                continue;
            }
            if best_cost.is_none_or(|best| cost < best) {
                best_cost = Some(cost);
                result.preemption = Some(preemption);
            }
            break;
        }
    }
    result
}

/// What claims cost is known only once they have devices, and the right to reclaim depends on it.
/// Returns whether `placements` cost more than `charge`, so that the search must be repeated.
fn raise_to_claimed(charge: &mut Amounts, placements: &Placements) -> bool {
    if placements.iter().all(|(_, placement)| placement.claims.is_empty()) {
        return false;
    }
    let before = charge.clone();
    charge.raise_to(&total_charge(placements));
    *charge != before
}

type Domain<'v> = Vec<&'v NodeState>;

/// Victims that let the group start in one topology domain.
struct Solution<'v> {
    domain: Domain<'v>,
    victims: Vec<Victim<'v>>,
    placements: Placements,
}

impl Solution<'_> {
    fn cost(&self) -> EvictionCost {
        total_cost(&self.victims)
    }
}

struct VictimSearch<'v> {
    view: &'v View,
    request: &'v GroupRequest<'v>,
    victims: Victims<'v>,
    members: RequiredMembers<'v>,
    /// The usage of the nodes that victims have left, or members have taken.
    usages: HashMap<NodeId, NodeUsage>,
    /// The members placed so far, by position in `members`.
    placements: Placements,
    /// The last cost of fitting the current shape on each node. `None` if no victims would do.
    node_costs: HashMap<NodeId, Option<EvictionCost>>,
    /// Which devices the members' claims may get. No limit, if any will do.
    device_quota: QueueUsage,
    had_candidates: bool,
    effort: usize,
    /// The inter-pod state before this search takes any victim, if inter-pod rules apply.
    initial_inter_pod: Option<InterPodState>,
    /// The inter-pod state without the victims taken, and with the members placed.
    inter_pod: Option<InterPodState>,
}

impl<'v> VictimSearch<'v> {
    fn new(view: &'v View, request: &'v GroupRequest<'v>, victims: Victims<'v>) -> Self {
        Self {
            view,
            request,
            victims,
            members: request.required_members(),
            usages: HashMap::default(),
            placements: Placements::new(),
            node_costs: HashMap::default(),
            device_quota: QueueUsage::default(),
            had_candidates: false,
            effort: 0,
            initial_inter_pod: view.inter_pod_after_evictions(request),
            inter_pod: None,
        }
    }

    /// A preferred domain wins only if it costs no more victims than a wider one.
    fn best_of(&mut self, levels: Vec<Vec<Domain<'v>>>) -> Option<(EvictionCost, Preemption)> {
        let mut by_level = Vec::new();
        for level in levels {
            let solutions = level.into_iter().filter_map(|domain| self.solve(domain));
            if let Some(cheapest) = solutions.min_by_key(Solution::cost) {
                by_level.push(cheapest);
            }
        }
        let min_cost = by_level.iter().map(Solution::cost).min()?;
        let Solution { domain, victims, placements } =
            by_level.into_iter().find(|solution| solution.cost().is_no_worse_than(min_cost))?;
        if !self.victims.take_victims(victims) {
            return None;
        }
        let mut placements = self.spare_needless_victims(&domain, placements);
        for (member, _) in &mut placements {
            *member = self.members.indexes[*member];
        }
        let evictions =
            self.victims.taken.iter().flat_map(|victim| self.evictions_of(victim)).collect();
        Some((total_cost(&self.victims.taken), Preemption { evictions, placements }))
    }

    /// Tries each method in turn, and leaves no victim taken.
    fn solve(&mut self, domain: Domain<'v>) -> Option<Solution<'v>> {
        let methods: [fn(&mut Self, &[&'v NodeState]) -> bool; 4] = [
            Self::member_by_member,
            Self::within_device_limits,
            Self::same_queue_first,
            Self::all_at_once,
        ];
        for method in methods {
            self.inter_pod.clone_from(&self.initial_inter_pod);
            let is_solved = method(self, &domain)
                && self.free_quota()
                && self.satisfies_inter_pod()
                && self.keeps_shared_claims_whole();
            self.usages.clear();
            let victims = self.victims.spare_from(0);
            let placements = std::mem::take(&mut self.placements);
            if is_solved {
                return Some(Solution { domain, victims, placements });
            }
        }
        None
    }

    fn inter_pod_without_victims(&self) -> Option<InterPodState> {
        let mut inter_pod = self.initial_inter_pod.clone()?;
        for running in self.victims.taken.iter().flat_map(|victim| &victim.allocations) {
            self.view.count_pod(&mut inter_pod, running, -1);
        }
        Some(inter_pod)
    }

    /// A victim may be the very pod that a member's affinity needs.
    fn satisfies_inter_pod(&self) -> bool {
        let members = self
            .placements
            .iter()
            .map(|(member, placement)| (self.members.shapes[*member], placement));
        self.inter_pod_without_victims()
            .is_none_or(|inter_pod| self.view.planner.satisfies_inter_pod(inter_pod, members))
    }

    fn keeps_shared_claims_whole(&self) -> bool {
        let placements = self.placements.iter();
        let members = placements.map(|(member, it)| (self.members.shapes[*member], it));
        self.view.planner.keeps_shared_claims_whole(members)
    }

    fn usage_of(&self, node: &'v NodeState) -> Cow<'_, NodeUsage> {
        self.usages
            .get(&node.id)
            .map_or_else(|| self.view.usage_after_evictions(node), Cow::Borrowed)
    }

    fn usage_mut(&mut self, id: NodeId) -> Option<&mut NodeUsage> {
        let view = self.view;
        let node = view.planner.node(id)?;
        Some(self.usages.entry(id).or_insert_with(|| view.usage_after_evictions(node).into_owned()))
    }

    /// The pods of the victims taken, from the victim at `position` on.
    fn taken_from(&self, position: usize) -> Vec<&'v Running> {
        self.victims.taken[position..]
            .iter()
            .flat_map(|victim| &victim.allocations)
            .copied()
            .collect()
    }

    /// Takes `allocations` as victims, and returns the nodes on which capacity is freed.
    fn take(&mut self, allocations: &[&'v Running]) -> Option<Vec<NodeId>> {
        let before = self.victims.taken.len();
        if !self.victims.take(allocations) {
            return None;
        }
        let taken = self.taken_from(before);
        for running in &taken {
            if let Some(usage) = self.usage_mut(running.placement.node) {
                usage.remove(&running.placement);
            }
            if let Some(inter_pod) = &mut self.inter_pod {
                self.view.count_pod(inter_pod, running, -1);
            }
        }
        Some(taken.into_iter().map(|running| running.placement.node).collect())
    }

    /// The pods among `allocations` that might be evicted, cheapest first.
    fn candidates(&mut self, allocations: impl Iterator<Item = &'v Running>) -> Vec<&'v Running> {
        let candidates = self.victims.cheapest_first(allocations.inspect(|_| self.effort += 1));
        self.had_candidates |= !candidates.is_empty();
        candidates
    }

    /// The cheapest victims may have devices of a kind that the group's queue may have no more of.
    fn within_device_limits(&mut self, domain: &[&'v NodeState]) -> bool {
        if self.members.shapes.iter().all(|shape| shape.claims.is_none()) {
            return false;
        }
        self.device_quota = device_limits(&quota_under(&self.victims.ceilings()));
        let is_solved = !self.device_quota.limit.is_empty() && self.member_by_member(domain);
        self.device_quota = QueueUsage::default();
        is_solved
    }

    /// Evicting lower priorities in the group's queue can entitle the group to reclaim the rest.
    fn same_queue_first(&mut self, domain: &[&'v NodeState]) -> bool {
        let allocations = &self.view.allocations;
        let leaf = self.request.leaf;
        if allocations
            .lowest_priority(leaf)
            .is_none_or(|lowest| lowest >= self.request.group.priority)
        {
            return false;
        }
        let in_queue = self.candidates(allocations.all().filter(|running| running.leaf == leaf));
        for running in in_queue.iter().take(TAKEN_AT_ONCE_MAX) {
            self.take(&[running]);
        }
        self.victims.invalidate_reclaimable();
        let is_solved = !in_queue.is_empty() && self.member_by_member(domain);
        self.victims.invalidate_reclaimable();
        is_solved
    }

    /// Takes every candidate, since members of different shapes may fit only in another arrangement.
    fn all_at_once(&mut self, domain: &[&'v NodeState]) -> bool {
        if group_by_shape(&self.members.shapes).len() == 1 {
            return false;
        }
        let view = self.view;
        let candidates =
            self.candidates(domain.iter().flat_map(|node| view.allocations.on(node.id)));
        if candidates.is_empty() || candidates.len() > TAKEN_AT_ONCE_MAX {
            return false;
        }
        for running in candidates {
            self.take(&[running]);
        }
        let without_victims = |node: &&'v NodeState| NodeState {
            id: node.id,
            spec: node.spec.clone(),
            usage: self.usage_of(node).into_owned(),
        };
        let unlimited = QueueUsage::default();
        let shapes = &self.members.shapes;
        let request = Request {
            inter_pod: self.inter_pod.as_ref(),
            ..Request::new(&unlimited, shapes, shapes.len())
        };
        let Some(placements) = Planner::scratch(domain.iter().map(without_victims)).place(request)
        else {
            return false;
        };
        self.placements = placements;
        true
    }

    /// Takes further victims, wherever they run, while a ceiling is too low.
    fn free_quota(&mut self) -> bool {
        let total = total_charge(&self.placements);
        let mut candidates = None;
        loop {
            let ceilings = self.victims.ceilings();
            let Some(exceeded) =
                ceilings.iter().find(|ceiling| total.get(&ceiling.resource) > ceiling.left)
            else {
                return true;
            };
            let candidates =
                candidates.get_or_insert_with(|| self.candidates(self.view.allocations.all()));
            let taken = candidates.iter().position(|running| {
                self.victims.eviction_raises(exceeded, running) && self.victims.take(&[running])
            });
            let Some(taken) = taken else { return false };
            candidates.remove(taken);
        }
    }

    /// Spares the dearest victims first. Returns the members' placements, given the victims left.
    fn spare_needless_victims(
        &mut self,
        domain: &[&'v NodeState],
        mut placements: Placements,
    ) -> Placements {
        let view = self.view;
        self.victims.merge_and_sort();
        let taken = self.taken_from(0);
        let touched: HashSet<NodeId> = taken
            .iter()
            .map(|running| running.placement.node)
            .chain(placements.iter().map(|(_, placement)| placement.node))
            .collect();
        let shapes = self.members.shapes.clone();
        let shape_groups = group_by_shape(&shapes);
        let is_useful = |node: &NodeState| {
            touched.contains(&node.id)
                || (shape_groups.len() > 1
                    && shape_groups.iter().any(|same_shape| same_shape.shape.might_fit(node)))
        };
        let mut scratch =
            Planner::scratch(domain.iter().filter(|node| is_useful(node)).map(|node| {
                let usage = view.usage_after_evictions(node).into_owned();
                NodeState { id: node.id, spec: node.spec.clone(), usage }
            }));
        for running in taken {
            scratch.release(&running.placement);
        }
        let mut inter_pod = self.inter_pod_without_victims();

        for position in (0..self.victims.taken.len()).rev().take(SPARING_MAX / shapes.len()) {
            let allocations = self.victims.taken[position].allocations.clone();
            for running in &allocations {
                scratch.allocate(&running.placement);
                if let Some(inter_pod) = &mut inter_pod {
                    view.count_pod(inter_pod, running, 1);
                }
            }
            let is_spared = self.victims.spare_if(position, |victims| {
                let quota = quota_under(&victims.ceilings());
                let request = Request {
                    may_search: shapes.len() <= MEMBERS_SEARCHED_MAX,
                    inter_pod: inter_pod.as_ref(),
                    ..Request::new(&quota, &shapes, shapes.len())
                };
                let Some(rearranged) = scratch.dry_run(request) else { return false };
                placements = rearranged;
                true
            });
            if is_spared {
                continue;
            }
            for running in &allocations {
                scratch.release(&running.placement);
                if let Some(inter_pod) = &mut inter_pod {
                    view.count_pod(inter_pod, running, -1);
                }
            }
        }
        placements
    }

    fn evictions_of(&self, victim: &Victim<'v>) -> Vec<Eviction> {
        let group = self.request.group;
        let queue = &group.queue;
        let victim_queue = &victim.allocations[0].queue;
        let (cause, message) = match (victim.cost.class, victim.reclaim_reason) {
            (VictimClass::Idle, _) => {
                let policy =
                    victim.allocations[0].meta.idle.map(|idle| idle.policy).unwrap_or_default();
                (
                    EvictionCause::Idle,
                    format!("{}, and work of queue \"{queue}\" needs its room", policy.describe()),
                )
            }
            (VictimClass::Overrun, _) => (
                EvictionCause::Overran,
                "it ran past its duration, in room that is held for another".to_owned(),
            ),
            (VictimClass::Priority, _) => (
                EvictionCause::Preempted,
                format!("work of priority {} in queue \"{queue}\" needs its room", group.priority),
            ),
            (VictimClass::Reclaim, Some(ReclaimReason::Guarantee)) => (
                EvictionCause::Reclaimed,
                format!(
                    "queue \"{queue}\" takes back its guarantee, which queue \"{victim_queue}\" borrowed"
                ),
            ),
            (VictimClass::Reclaim, _) => (
                EvictionCause::Reclaimed,
                format!(
                    "queue \"{victim_queue}\" is above its fair share, and queue \"{queue}\" is below its own"
                ),
            ),
        };
        victim
            .allocations
            .iter()
            .map(|running| self.view.eviction_of(running, cause, &message))
            .collect()
    }
}
