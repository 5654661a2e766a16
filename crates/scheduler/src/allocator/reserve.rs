//! Finds the room that will free soonest, to hold for a group that has waited long.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use berth_model::amounts::Amounts;
use berth_model::batch::Group;
use berth_model::changes::NodeState;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reason::counted;
use berth_model::reservation::Reservation;
use berth_model::shape::Shape;
use berth_model::time::Timestamp;
use berth_model::usage::{NodeUsage, QueueUsage};
use berth_model::placement::Placement;
use berth_model::{HashMap, HashSet, names};
use berth_planner::{Company, Places, Request, by_shape};

use super::asking::{Asking, total_charge};
use super::claims::Running;
use super::clearing::{clear, gpu_shortfall, is_large_enough};
use super::held_room::{has_entered, nodes_of};
use super::neighbours::in_conflict;
use super::view::View;

/// Field order is the ranking. A known end beats an unknown one, and few unknown ones beat many.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Wait {
    unknown: usize,
    last_end: Millis,
}

impl Wait {
    /// A pod that has overrun could end at any time.
    fn and(self, claim: &Running, now: Millis) -> Self {
        match claim.frees.filter(|at| *at >= now || claim.is_leaving) {
            Some(end) => Self { last_end: self.last_end.max(end), ..self },
            None => Self { unknown: self.unknown + 1, ..self },
        }
    }

    fn of<'a>(claims: impl IntoIterator<Item = &'a Running>, now: Millis) -> Self {
        claims.into_iter().fold(Self::default(), |wait, claim| wait.and(claim, now))
    }

    /// For a hold that stands.
    pub fn left_for(view: &View, hold: &Reservation) -> Self {
        let neighbours = nodes_of(hold).into_iter().flat_map(|node| view.claims.on(node));
        let awaited =
            neighbours.filter(|claim| hold.awaits.contains(&claim.pod) || has_entered(claim, hold));
        Self::of(awaited, view.now)
    }

    pub fn end(self) -> Option<Millis> {
        (self.unknown == 0).then_some(self.last_end)
    }
}

pub struct Reservation {
    wait: Wait,
    places: Places,
    awaits: Vec<PodUid>,
}

impl Reservation {
    /// With no `starts` yet.
    pub fn into_hold(self, view: &View, asking: &Asking) -> Reservation {
        let hold = asking.hold_on(self.places, view.now);
        let note = format!("room is held for it on {}", place_of(view, &hold));
        Reservation { awaits: self.awaits.into_iter().collect(), note, ..hold }
    }
}

/// "node a", or "3 nodes".
pub fn place_of(view: &View, hold: &Reservation) -> String {
    let nodes = nodes_of(hold);
    match nodes.first().and_then(|id| view.planner.node(*id)).filter(|_| nodes.len() == 1) {
        Some(node) => format!("node {}", node.spec.name),
        None => counted(nodes.len(), "node"),
    }
}

/// Whether `ask` may be held too. One group always may.
pub fn is_within_bound(view: &View, ask: &Amounts) -> bool {
    let part = |charge: &Amounts, resource| {
        charge.get(resource) as f64 / view.capacity.amounts.get(resource).max(1) as f64
    };
    let share = |charge: &Amounts| match part(charge, names::GPU) {
        0.0 => part(charge, names::CPU).max(part(charge, names::MEMORY)),
        of_gpus => of_gpus,
    };
    let reserved =
        || view.holds.all().filter(|hold| !hold.is_preemption).flat_map(|hold| hold.placements());
    reserved().next().is_none()
        || reserved().map(|at| share(&at.charge())).sum::<f64>() + share(ask)
            <= view.options.hold_percent / 100.0
}

pub fn in_the_way(view: &mut View, group: &Group) -> Option<Vec<PodUid>> {
    let asking = Asking::new(view, group)?;
    Some(soonest(view, &asking, &QueueUsage::default(), true, None)?.awaits)
}

/// On nodes that are held for nobody else, unless `anywhere`. It may pass over what does not beat `standing`.
pub fn soonest(
    view: &mut View,
    asking: &Asking,
    quota: &QueueUsage,
    anywhere: bool,
    standing: Option<Wait>,
) -> Option<Reservation> {
    let (members, shapes) = asking.least_members();
    let domains = view.planner.domains(asking.locality()).pop()?;
    view.effort += 4 * view.planner.nodes().len();
    let held: HashSet<NodeId> = view.holds.nodes().filter(|_| !anywhere).collect();
    let is_open = |id| !held.contains(&id);
    let found = domains.into_iter().filter_map(|domain| {
        let nodes = domain.into_iter().map(|at| &view.planner.nodes()[at]);
        let nodes: Vec<&NodeState> = nodes.filter(|node| is_open(node.id)).collect();
        let (books, awaits, company) =
            (HashMap::default(), HashSet::default(), asking.company.clone());
        Drain { view, quota, standing, books, awaits, company }.plan(&nodes, &shapes)
    });
    let found = found.filter(|found| quota.exceeded(&total_charge(&found.places)).is_none());
    if let Some(found) = found.min_by_key(|found| found.wait) {
        let places = found.places.into_iter().map(|(at, place)| (members[at], place)).collect();
        return Some(Reservation { places, ..found });
    }
    // Unlike members may fit only as they would in an empty cluster.
    let alone = Request { company: None, ..asking.request(quota) };
    let places = (by_shape(&shapes).len() > 1).then(|| view.empty_cluster().try_out(alone))??;
    let nodes: std::collections::BTreeSet<NodeId> = places.iter().map(|(_, at)| at.node).collect();
    let claims = || nodes.iter().flat_map(|node| view.claims.on(*node));
    nodes.iter().all(|node| is_open(*node)).then(|| Reservation {
        wait: Wait::of(claims(), view.now),
        awaits: claims().map(|claim| claim.pod).collect(),
        places,
    })
}

struct Drain<'v> {
    view: &'v View,
    quota: &'v QueueUsage,
    standing: Option<Wait>,
    /// The nodes that members have taken.
    books: HashMap<NodeId, NodeUsage>,
    awaits: HashSet<PodUid>,
    company: Option<Company>,
}

impl<'v> Drain<'v> {
    fn plan(mut self, nodes: &[&'v NodeState], shapes: &[&Shape]) -> Option<Reservation> {
        let (mut places, mut awaited) = (Places::new(), Vec::new());
        for alike in by_shape(shapes) {
            let (shape, asks) =
                (alike.shape, (alike.shape.gpu_milli(), alike.shape.resources.get(names::CPU)));
            let bounded = nodes.iter().enumerate().filter_map(|(at, node)| {
                let wait = self.wait_at_least(node, asks)?;
                is_large_enough(&node.book, shape).then_some(Reverse((wait, at)))
            });
            let mut leads: BinaryHeap<_> = bounded.collect();
            for member in alike.members {
                let (node, claims) = loop {
                    let Reverse((_, at)) = leads.pop()?;
                    let Some(claims) = self.clearing(nodes[at], shapes[member]) else { continue };
                    let entry = Reverse((Wait::of(claims.iter().copied(), self.view.now), at));
                    leads.push(entry);
                    if leads.peek() == Some(&entry) {
                        break (nodes[at], claims);
                    }
                };
                let book =
                    self.books.entry(node.id).or_insert_with(|| self.view.true_book(node).clone());
                claims.iter().for_each(|claim| book.remove(&claim.placement));
                let placement = Placement::on(node.id, book, shape)?;
                book.add(&placement);
                places.push((member, placement));
                if let Some(company) = &mut self.company {
                    claims.iter().for_each(|claim| self.view.count_in(company, claim, -1));
                    company.seat(shapes[member], &node.spec);
                }
                self.awaits.extend(claims.iter().map(|claim| claim.pod));
                awaited.extend(claims);
            }
        }
        let awaits = awaited.iter().map(|claim| claim.pod).collect();
        Some(Reservation { wait: Wait::of(awaited, self.view.now), places, awaits })
    }

    fn book_of(&self, node: &'v NodeState) -> &NodeUsage {
        self.books.get(&node.id).unwrap_or_else(|| self.view.true_book(node))
    }

    /// Soonest to end first.
    fn staying(&self, node: NodeId) -> impl Iterator<Item = &'v Running> {
        let claims = self.view.claims.on(node);
        let overrun = claims
            .iter()
            .take_while(|claim| claim.frees.is_some_and(|at| at < self.view.now))
            .count();
        let claims = claims[overrun..].iter().chain(&claims[..overrun]);
        claims.filter(|claim| self.awaits.is_empty() || !self.awaits.contains(&claim.pod))
    }

    /// Going only by the sums of GPU and CPU.
    fn wait_at_least(&self, node: &'v NodeState, (gpu_milli, cpu): (i128, i128)) -> Option<Wait> {
        let (book, mut claims, mut wait) =
            (self.book_of(node), self.staying(node.id), Wait::default());
        if gpu_milli > 1000 * book.cards.len() as i128 {
            return None;
        }
        let (mut gpu_milli, mut cpu) = (gpu_shortfall(book, gpu_milli), cpu);
        // The CPU is dearer to look up, and most nodes are ruled out before that.
        let mut free_cpu = None;
        while gpu_milli > 0
            || cpu > *free_cpu.get_or_insert_with(|| book.free(names::CPU).unwrap_or(0))
        {
            let claim = claims.next()?;
            (gpu_milli, cpu) = (gpu_milli - claim.gpu_milli, cpu - claim.cpu);
            wait = wait.and(claim, self.view.now);
            if self.standing.is_some_and(|standing| wait > standing) {
                return None;
            }
        }
        Some(wait)
    }

    fn clearing(&mut self, node: &'v NodeState, shape: &Shape) -> Option<Vec<&'v Running>> {
        shape.constraints.judge(&node.spec).ok()?;
        let card_mib = node.book.cards.first().map_or(0, |card| card.memory_mib);
        if self
            .quota
            .gpu_budget(&node.book.model)
            .is_some_and(|left| shape.gpu_micros_on(card_mib) > left)
        {
            return None;
        }
        if self.company.is_none() {
            return clear(self.book_of(node), shape, self.staying(node.id));
        }
        let (mut claims, mut book): (Vec<_>, _) =
            (self.staying(node.id).collect(), self.book_of(node).clone());
        let mut gone = in_conflict(self.company.as_mut()?, (shape, &node.spec), &claims)?;
        gone.iter().for_each(|claim| book.remove(&claim.placement));
        claims.retain(|claim| gone.iter().all(|other| other.pod != claim.pod));
        gone.extend(clear(&book, shape, claims)?);
        Some(gone)
    }
}
