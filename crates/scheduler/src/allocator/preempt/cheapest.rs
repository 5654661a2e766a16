//! Gives each member in turn the node that costs least to clear.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use berth_fairness::Seat;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::shape::Shape;
use berth_model::placement::Placement;
use berth_model::HashSet;
use berth_planner::by_shape;

use crate::allocator::claims::Running;
use crate::allocator::clearing::{clear, fits, gpu_shortfall, is_large_enough};
use crate::allocator::loss::{Ground, Loss, Preference};
use crate::allocator::neighbours::in_conflict;

use super::Hunt;

/// Of queues whose victims cost the same, this many are compared for each member.
const QUEUES_COMPARED: usize = 8;

/// How one node could be cleared for one member.
struct Offer<'v> {
    rank: Preference,
    node: NodeId,
    claims: Vec<&'v Running>,
}

/// For each queue that may lose, its nodes by the least that they could cost.
type Leads = BTreeMap<Seat, BinaryHeap<Reverse<(Loss, NodeId)>>>;

impl<'v> Hunt<'v> {
    pub(super) fn member_by_member(&mut self, domain: &[&'v NodeState]) -> bool {
        let shapes = self.members.1.clone();
        by_shape(&shapes).into_iter().all(|alike| {
            self.weighed.clear();
            let (accepted, mut roomy, mut leads) = self.survey(domain, alike.shape);
            alike.members.into_iter().all(|member| {
                let shape = shapes[member];
                loop {
                    let Some(&id) = roomy.last() else {
                        let offer = self.best_offer(&mut leads, shape);
                        let Some(eased) = offer.and_then(|offer| self.take(&offer.claims)) else {
                            return false;
                        };
                        roomy.extend(eased.into_iter().filter(|id| accepted.contains(id)));
                        continue;
                    };
                    let node = self.view.planner.node(id).expect("it is in the domain");
                    let is_welcome =
                        self.company.as_ref().is_none_or(|own| own.admits(shape, &node.spec));
                    let Some(placement) =
                        Placement::on(id, &self.book_of(node), shape).filter(|_| is_welcome)
                    else {
                        roomy.pop();
                        continue;
                    };
                    self.book_mut(id).into_iter().for_each(|book| book.add(&placement));
                    self.company.iter_mut().for_each(|company| company.seat(shape, &node.spec));
                    self.places.push((member, placement));
                    return true;
                }
            })
        })
    }

    /// The nodes that a shape accepts, those that have room for it, and where victims could make some.
    fn survey(
        &mut self,
        domain: &[&'v NodeState],
        shape: &Shape,
    ) -> (HashSet<NodeId>, Vec<NodeId>, Leads) {
        let (mut accepted, mut roomy, mut leads) = (HashSet::default(), Vec::new(), Leads::new());
        let (gpu_milli, mut least) = (shape.gpu_milli(), Vec::<(Seat, Loss)>::new());
        for node in domain.iter().rev().filter(|node| is_large_enough(&node.book, shape)) {
            if shape.constraints.judge(&node.spec).is_err() {
                continue;
            }
            accepted.insert(node.id);
            let book = self.book_of(node);
            roomy.extend(fits(&book, shape).then_some(node.id));
            let (claims, mut shortfall) =
                (self.view.claims.on(node.id), gpu_shortfall(&book, gpu_milli));
            self.effort += 1 + claims.len();
            for claim in claims {
                let Some(loss) = self.victims.least_loss(claim) else { continue };
                self.had_candidates = true;
                shortfall -= claim.gpu_milli;
                match least.iter_mut().find(|(seat, _)| *seat == claim.seat) {
                    Some((_, least)) => *least = loss.min(*least),
                    None => least.push((claim.seat, loss)),
                }
            }
            for (seat, loss) in least.drain(..).filter(|_| shortfall <= 0) {
                leads.entry(seat).or_default().push(Reverse((loss, node.id)));
            }
        }
        (accepted, roomy, leads)
    }

    /// Each queue offers what it would give up first, and the cheapest of those is taken. The group's
    /// own queue loses only if no other will do.
    fn best_offer(&mut self, leads: &mut Leads, shape: &Shape) -> Option<Offer<'v>> {
        leads.retain(|_, nodes| !nodes.is_empty());
        let hope = |(seat, nodes): (&Seat, &BinaryHeap<Reverse<(Loss, NodeId)>>)| {
            let Reverse((loss, _)) = *nodes.peek()?;
            let wealth = (loss.ground == Ground::Reclaim).then(|| self.victims.wealth_of(*seat));
            Some((Preference::new(loss, wealth), *seat))
        };
        let mut hopes: Vec<_> = leads.iter().filter_map(hope).collect();
        hopes.sort_unstable();
        let (mut best, mut compared) = (None::<Offer>, 0);
        for (hope, seat) in hopes {
            let is_settled = |best: &Offer| {
                best.rank <= hope || (compared >= QUEUES_COMPARED && best.rank.cost <= hope.cost)
            };
            if best.as_ref().is_some_and(is_settled) {
                break;
            }
            let Some(offer) = self.best_offer_among(leads.get_mut(&seat)?, shape) else { continue };
            compared += 1;
            best = best.filter(|best| best.rank <= offer.rank).or(Some(offer));
        }
        best
    }

    /// A node is weighed only once its lower bound comes to the top.
    fn best_offer_among(
        &mut self,
        nodes: &mut BinaryHeap<Reverse<(Loss, NodeId)>>,
        shape: &Shape,
    ) -> Option<Offer<'v>> {
        loop {
            let Reverse((bound, node)) = nodes.pop()?;
            match self.weighed.get(&node) {
                Some(None) => continue,
                Some(Some(loss)) if *loss > bound => {
                    nodes.push(Reverse((*loss, node)));
                    continue;
                }
                _ => {}
            }
            let offer = self.offer_on(node, shape);
            self.weighed.insert(node, offer.as_ref().map(|offer| offer.rank.loss));
            let Some(offer) = offer else { continue };
            let entry = Reverse((offer.rank.loss, offer.node));
            nodes.push(entry);
            if nodes.peek() == Some(&entry) {
                return Some(offer);
            }
        }
    }

    fn offer_on(&mut self, id: NodeId, shape: &Shape) -> Option<Offer<'v>> {
        let (mut claims, node) =
            (self.victims.in_order(self.view.claims.on(id).iter()), self.view.planner.node(id)?);
        self.effort += 20 * claims.len();
        let mut book = self.book_of(node).into_owned();
        if let Some(company) = &mut self.company {
            let mut gone = in_conflict(company, (shape, &node.spec), &claims)?;
            if !gone.is_empty() {
                gone.iter().for_each(|claim| book.remove(&claim.placement));
                claims.retain(|claim| gone.iter().all(|other| other.pod != claim.pod));
                gone.extend(clear(&book, shape, claims)?);
                return self.best_way(id, vec![gone]);
            }
        }
        let mut ways = vec![clear(&book, shape, claims.iter().copied())?];
        let shortfall = gpu_shortfall(&book, shape.gpu_milli());
        let large = claims.iter().filter(|claim| claim.gpu_milli >= shortfall);
        ways.extend(large.filter_map(|claim| clear(&book, shape, [*claim])));
        ways.dedup_by_key(|way| way.iter().map(|claim| claim.pod).collect::<Vec<_>>());
        self.best_way(id, ways).or_else(|| {
            // The cheapest were more than their queues may lose: go by what they may.
            let before = self.victims.taken.len();
            let mut smallest = claims.clone();
            smallest.retain(|claim| self.victims.may_lose_alone(claim));
            let by_loss = clear(&book, shape, smallest.iter().copied())?;
            smallest.retain(|claim| self.victims.take(&[claim]));
            self.victims.spare_from(before);
            self.best_way(id, [by_loss].into_iter().chain(clear(&book, shape, smallest)).collect())
        })
    }

    fn best_way(&mut self, node: NodeId, ways: Vec<Vec<&'v Running>>) -> Option<Offer<'v>> {
        let mut of_queue: BTreeMap<Seat, Offer> = BTreeMap::new();
        for claims in ways {
            let Some(seat) = claims.last().map(|claim| claim.seat) else { continue };
            let Some(rank) = self.victims.weigh(&claims) else { continue };
            if of_queue.get(&seat).is_none_or(|known| rank.loss < known.rank.loss) {
                of_queue.insert(seat, Offer { rank, node, claims });
            }
        }
        of_queue.into_values().min_by_key(|offer| offer.rank)
    }
}
