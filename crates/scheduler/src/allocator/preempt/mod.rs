//! Finds the victims of least loss whose room lets a whole group start.
//!
//! Members take nodes one at a time, each where it costs least. Then every victim is given back
//! that the group can do without, however it is arranged.

mod cheapest;

use std::borrow::Cow;
use std::collections::BTreeSet;

use berth_fairness::{Right, Tree};
use berth_model::allocation::{Eviction, EvictionCause};
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_model::{HashMap, HashSet};
use berth_planner::{Company, Places, Planner, Request, by_shape};

use super::asking::{Asking, quota_under, total_charge};
use super::claims::Running;
use super::cost::Waited;
use super::loss::{Ground, Loss};
use super::victims::{Victim, Victims};
use super::view::View;

/// With no more candidates than this, a group that fails one member at a time starts from all of them.
const TAKEN_AT_ONCE_MAX: usize = 256;
/// Larger gangs are not searched for anew as each victim is given back.
const MEMBERS_SEARCHED_MAX: usize = 16;
/// Victims times members. Past it, each node's victims are still as few as that node needs.
const SPARING_MAX: usize = 4_000_000;

#[derive(Default)]
pub struct Outcome {
    /// With the members' places once those are gone.
    pub found: Option<(Vec<Eviction>, Places)>,
    /// Whether it may evict anyone at all.
    pub had_candidates: bool,
    pub unprotected_at: Option<Millis>,
    /// When the first pod that was too costly to evict may be worth it.
    pub worthwhile_at: Option<Millis>,
    pub effort: usize,
}

/// `barred` nodes are held for groups that it may not override.
pub fn preempt(
    (view, tree): (&View, &mut Tree),
    asking: &Asking,
    own_hold: Option<&Reservation>,
    barred: &HashSet<NodeId>,
    waited: Waited,
) -> Outcome {
    let (nodes, levels) = (view.planner.nodes(), view.planner.domains(asking.locality()));
    let mut models: Vec<Option<&str>> = Vec::new();
    if tree.minds_models(asking.seat) {
        let named =
            nodes.iter().map(|node| Some(&*node.book.model).filter(|model| !model.is_empty()));
        models.extend(named.flatten().collect::<BTreeSet<_>>().into_iter().map(Some));
    }
    models.push(None);

    let (mut outcome, mut best) = (Outcome::default(), None);
    for model in models {
        let is_open = |node: &&NodeState| {
            !barred.contains(&node.id) && model.is_none_or(|model| *node.book.model == *model)
        };
        let card_mib = |node: &&NodeState| node.book.cards.first().map(|card| card.memory_mib);
        let Some(largest) = nodes.iter().filter(is_open).max_by_key(card_mib) else { continue };
        let ask = asking.charge_on(model.unwrap_or_default(), &largest.book);
        let mut hunt =
            Hunt::new(view, asking, Victims::new((view, tree), asking, ask, own_hold, waited));
        let domains = levels.iter().map(|level| {
            level
                .iter()
                .map(|domain| domain.iter().map(|at| &nodes[*at]).filter(is_open).collect())
                .collect()
        });
        if let Some((loss, found)) = hunt.best_of(domains.collect())
            && best.is_none_or(|best| loss < best)
        {
            (best, outcome.found) = (Some(loss), Some(found));
        }
        outcome.had_candidates |= hunt.had_candidates;
        outcome.effort += hunt.effort;
        outcome.unprotected_at =
            outcome.unprotected_at.into_iter().chain(hunt.victims.unprotected_at).min();
        outcome.worthwhile_at =
            outcome.worthwhile_at.into_iter().chain(hunt.victims.worthwhile_at).min();
    }
    outcome
}

type Domain<'v> = Vec<&'v NodeState>;

struct Hunt<'v> {
    view: &'v View,
    asking: &'v Asking<'v>,
    victims: Victims<'v>,
    /// Indexes in the group, and shapes.
    members: (Vec<usize>, Vec<&'v Shape>),
    /// The nodes that victims have left, or members have taken.
    books: HashMap<NodeId, NodeUsage>,
    /// By position in `members`.
    places: Places,
    /// What room for the shape in hand last cost on a node, if any victims made it.
    weighed: HashMap<NodeId, Option<Loss>>,
    had_candidates: bool,
    effort: usize,
    /// If other pods matter: those that stay whatever this group does, and those that stay in this search.
    staying: Option<Company>,
    company: Option<Company>,
}

impl<'v> Hunt<'v> {
    fn new(view: &'v View, asking: &'v Asking<'v>, victims: Victims<'v>) -> Self {
        let (members, books, places) = (asking.least_members(), HashMap::default(), Vec::new());
        Self {
            view,
            asking,
            victims,
            members,
            books,
            places,
            weighed: HashMap::default(),
            had_candidates: false,
            effort: 0,
            staying: view.company_after_evictions(asking),
            company: None,
        }
    }

    /// A preferred domain wins only if it costs no more victims than a wider one.
    fn best_of(&mut self, levels: Vec<Vec<Domain<'v>>>) -> Option<(Loss, (Vec<Eviction>, Places))> {
        let mut by_level = Vec::new();
        for level in levels {
            let found =
                level.into_iter().filter_map(|domain| Some((self.search(&domain)?, domain)));
            by_level.extend(found.min_by_key(|((victims, _), _)| Loss::of(victims)));
        }
        let least = by_level.iter().map(|((victims, _), _)| Loss::of(victims)).min()?;
        let ((victims, places), domain) =
            by_level.into_iter().find(|((victims, _), _)| Loss::of(victims).is_like(least))?;
        self.victims.take_victims(victims).then_some(())?;
        let places = self.spare_the_needless(&domain, places);
        let evictions =
            self.victims.taken.iter().flat_map(|victim| self.evictions_of(victim)).collect();
        let places = places.into_iter().map(|(at, place)| (self.members.0[at], place)).collect();
        Some((Loss::of(&self.victims.taken), (evictions, places)))
    }

    /// Leaves no victim taken.
    fn search(&mut self, domain: &[&'v NodeState]) -> Option<(Vec<Victim<'v>>, Places)> {
        let ways: [fn(&mut Self, &[&'v NodeState]) -> bool; 3] =
            [Self::member_by_member, Self::own_queue_first, Self::all_at_once];
        ways.into_iter().find_map(|way| {
            self.company.clone_from(&self.staying);
            let is_found = way(self, domain) && self.make_quota() && self.suits();
            self.books.clear();
            let found = (self.victims.spare_from(0), std::mem::take(&mut self.places));
            is_found.then_some(found)
        })
    }

    fn company_without_victims(&self) -> Option<Company> {
        let mut company = self.staying.clone()?;
        let gone = self.victims.taken.iter().flat_map(|victim| &victim.claims);
        gone.for_each(|claim| self.view.count_in(&mut company, claim, -1));
        Some(company)
    }

    /// A victim may be the very pod that a member needs beside it.
    fn suits(&self) -> bool {
        let places = self.places.iter().map(|(member, at)| (self.members.1[*member], at));
        self.company_without_victims()
            .is_none_or(|company| self.view.planner.suits(company, places))
    }

    fn book_of(&self, node: &'v NodeState) -> Cow<'_, NodeUsage> {
        self.books.get(&node.id).map_or_else(|| self.view.book_after_evictions(node), Cow::Borrowed)
    }

    fn book_mut(&mut self, id: NodeId) -> Option<&mut NodeUsage> {
        let (view, node) = (self.view, self.view.planner.node(id)?);
        Some(self.books.entry(id).or_insert_with(|| view.book_after_evictions(node).into_owned()))
    }

    /// Gives the nodes that are left with more room.
    fn take(&mut self, claims: &[&'v Running]) -> Option<Vec<NodeId>> {
        let before = self.victims.taken.len();
        self.victims.take(claims).then_some(())?;
        let gone = self.victims.taken[before..].iter().flat_map(|victim| victim.claims.clone());
        let gone: Vec<&Running> = gone.collect();
        for claim in &gone {
            self.book_mut(claim.placement.node)
                .into_iter()
                .for_each(|book| book.remove(&claim.placement));
            self.company.iter_mut().for_each(|company| self.view.count_in(company, claim, -1));
        }
        Some(gone.into_iter().map(|claim| claim.placement.node).collect())
    }

    /// Least loss first.
    fn candidates(&mut self, claims: impl Iterator<Item = &'v Running>) -> Vec<&'v Running> {
        let candidates = self.victims.in_order(claims.inspect(|_| self.effort += 1));
        self.had_candidates |= !candidates.is_empty();
        candidates
    }

    /// Giving up its own queue's lower priorities can bring it within its right to reclaim the rest.
    fn own_queue_first(&mut self, domain: &[&'v NodeState]) -> bool {
        let (view, seat) = (self.view, self.asking.seat);
        if view.claims.lowest_priority(seat).is_none_or(|low| low >= self.asking.group.priority) {
            return false;
        }
        let own = self.candidates(view.claims.all().filter(|claim| claim.seat == seat));
        own.iter().take(TAKEN_AT_ONCE_MAX).for_each(|claim| drop(self.take(&[claim])));
        self.victims.reconsider();
        let is_found = !own.is_empty() && self.member_by_member(domain);
        self.victims.reconsider();
        is_found
    }

    /// For unlike members, which may fit only in some other arrangement.
    fn all_at_once(&mut self, domain: &[&'v NodeState]) -> bool {
        if by_shape(&self.members.1).len() == 1 {
            return false;
        }
        let view = self.view;
        let candidates = self.candidates(domain.iter().flat_map(|node| view.claims.on(node.id)));
        if candidates.is_empty() || candidates.len() > TAKEN_AT_ONCE_MAX {
            return false;
        }
        candidates.iter().for_each(|claim| drop(self.take(&[claim])));
        let with_book = |node: &&'v NodeState| NodeState {
            id: node.id,
            spec: node.spec.clone(),
            book: self.book_of(node).into_owned(),
        };
        let (unlimited, shapes) = (Default::default(), &self.members.1);
        let request = Request {
            company: self.company.as_ref(),
            ..Request::new(&unlimited, shapes, shapes.len())
        };
        let places = Planner::scratch(domain.iter().map(with_book)).place(request);
        places.map(|places| self.places = places).is_some()
    }

    /// Takes further victims, wherever they run, while a ceiling is too low.
    fn make_quota(&mut self) -> bool {
        let (total, mut candidates) = (total_charge(&self.places), None);
        loop {
            let ceilings = self.victims.ceilings();
            let Some(low) = ceilings.iter().find(|own| total.get(&own.resource) > own.left) else {
                return true;
            };
            let candidates =
                candidates.get_or_insert_with(|| self.candidates(self.view.claims.all()));
            let mut is_taken = |claim: &&'v Running| {
                self.victims.relieves(low, claim) && self.victims.take(&[claim])
            };
            match candidates.iter().position(&mut is_taken) {
                Some(at) => drop(candidates.remove(at)),
                None => return false,
            }
        }
    }

    /// Dearest first. Gives the members' places among the victims that are left.
    fn spare_the_needless(&mut self, domain: &[&'v NodeState], mut places: Places) -> Places {
        self.victims.line_up();
        let gone: Vec<&Running> =
            self.victims.taken.iter().flat_map(|victim| victim.claims.clone()).collect();
        let used = gone
            .iter()
            .map(|claim| claim.placement.node)
            .chain(places.iter().map(|(_, at)| at.node));
        let (used, shapes): (HashSet<NodeId>, _) = (used.collect(), self.members.1.clone());
        let kinds = by_shape(&shapes);
        let mut scratch = Planner::scratch(domain.iter().filter_map(|node| {
            let has_room =
                || kinds.len() > 1 && kinds.iter().any(|alike| alike.shape.might_fit(node));
            let book = (used.contains(&node.id) || has_room())
                .then(|| self.view.book_after_evictions(node))?;
            Some(NodeState { id: node.id, spec: node.spec.clone(), book: book.into_owned() })
        }));
        gone.iter().for_each(|claim| scratch.release(&claim.placement));
        let (view, mut company) = (self.view, self.company_without_victims());
        let count = |company: &mut Option<Company>, claims: &[&Running], sign| {
            company
                .iter_mut()
                .for_each(|own| claims.iter().for_each(|claim| view.count_in(own, claim, sign)));
        };

        for position in (0..self.victims.taken.len()).rev().take(SPARING_MAX / shapes.len()) {
            let claims = self.victims.taken[position].claims.clone();
            claims.iter().for_each(|claim| scratch.book(&claim.placement));
            count(&mut company, &claims, 1);
            let is_spared = self.victims.spare_if(position, |victims| {
                let quota = quota_under(&victims.ceilings());
                let is_thorough = shapes.len() <= MEMBERS_SEARCHED_MAX;
                let request = Request {
                    is_thorough,
                    company: company.as_ref(),
                    ..Request::new(&quota, &shapes, shapes.len())
                };
                scratch.try_out(request).map(|other| places = other).is_some()
            });
            if !is_spared {
                count(&mut company, &claims, -1);
                claims.iter().for_each(|claim| scratch.release(&claim.placement));
            }
        }
        places
    }

    fn evictions_of(&self, victim: &Victim<'v>) -> Vec<Eviction> {
        let (group, loser) = (self.asking.group, &victim.claims[0].queue);
        let queue = &group.queue;
        let (cause, message) = match (victim.loss.ground, victim.right) {
            (Ground::Overrun, _) => (
                EvictionCause::Overran,
                "it ran past its duration, in room that is held for another".to_owned(),
            ),
            (Ground::Priority, _) => (
                EvictionCause::Preempted,
                format!("work of priority {} in queue \"{queue}\" needs its room", group.priority),
            ),
            (_, Some(Right::Guarantee)) => (
                EvictionCause::Reclaimed,
                format!(
                    "queue \"{queue}\" takes back its guarantee, which queue \"{loser}\" borrowed"
                ),
            ),
            _ => (
                EvictionCause::Reclaimed,
                format!(
                    "queue \"{loser}\" is above its fair share, and queue \"{queue}\" is below its own"
                ),
            ),
        };
        let eviction = |claim: &&Running| Eviction {
            pod: claim.pod,
            grace: self.view.grace_of(claim),
            cause,
            message: message.clone(),
        };
        victim.claims.iter().map(eviction).collect()
    }
}
