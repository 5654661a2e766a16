//! What must hold after every step. It counts from the workload's own numbers, not from the books.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::allocation::{Allocation, EvictionCause};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reservation::Reservation;
use berth_model::run::RunId;
use berth_model::placement::Placement;

use super::agent::Agent;
use super::ledger::{ClaimRow, Model, node_id};
use super::workload::{CARDS, CORES, GUARANTEES, LIMITS, Rule, Workload, number_in};

pub type Verdict = Result<(), String>;

pub fn ensure(holds: bool, otherwise: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(otherwise()) }
}

/// What it has seen, so that it can tell what a step has added.
#[derive(Default)]
pub struct Checker {
    claims: BTreeSet<RunId>,
    victims: BTreeSet<RunId>,
    holds: BTreeMap<PodUid, Arc<Reservation>>,
    /// How many pods that spread have ever started on each node.
    spread: BTreeMap<NodeId, usize>,
    /// Those that have had a pod. A plan may be older than any other node.
    known_nodes: BTreeSet<NodeId>,
    journal: usize,
}

fn id_of(row: &ClaimRow) -> RunId {
    RunId { pod: row.claim.pod, attempt: row.attempt }
}

fn fit_together<'a>(
    workload: &Workload,
    pods: impl Iterator<Item = (&'a str, &'a Placement)>,
) -> Verdict {
    let (mut cards, mut cores) = (BTreeMap::new(), BTreeMap::new());
    for (name, placement) in pods {
        let (group, node) = (workload.group_of(name), placement.node);
        ensure(placement.cards.len() == group.cards, || format!("{name} lacks a card"))?;
        for card in &placement.cards {
            let milli = cards.entry((node, card.slot)).or_insert(0);
            *milli += group.milli_of_each;
            ensure(*milli <= 1000 && (card.slot as usize) < CARDS, || {
                format!("{name} overbooks a card")
            })?;
        }
        let cores = cores.entry(node).or_insert(0);
        *cores += group.cores;
        ensure(*cores <= CORES, || format!("{name} overbooks a node's cores"))?;
    }
    Ok(())
}

/// Room is freed only when its pod is gone, whatever becomes of the control plane.
pub fn running_pods_have_their_room(model: &Model, agents: &[Agent], now: u64) -> Verdict {
    let mut running = agents.iter().flat_map(|agent| &agent.runs).filter(|(_, run)| run.ends > now);
    running.try_for_each(|(id, run)| {
        let is_its_own =
            |row: &ClaimRow| row.attempt == id.attempt && row.claim.placement == run.placement;
        ensure(model.claims.get(&id.pod).is_some_and(is_its_own), || {
            format!("{} still runs, and its room has been freed", run.name)
        })
    })
}

impl Checker {
    pub fn check(&mut self, workload: &Workload, model: &Model) -> Verdict {
        if std::mem::replace(&mut self.journal, model.journal.len()) == self.journal {
            return Ok(());
        }
        let claims = || model.claims.values();
        fit_together(workload, claims().map(|row| (row.name.as_str(), &row.claim.placement)))?;
        for (queues, limit) in LIMITS {
            let groups = claims().map(|row| workload.group_of(&row.name));
            let counted = groups.filter(|group| queues.contains(&group.queue));
            let used: u32 = counted.map(|group| group.cards as u32 * group.milli_of_each).sum();
            ensure(used <= limit, || format!("{queues:?} are past their limit"))?;
        }
        rivals_are_apart(workload, model)?;
        guarantees_can_be_served(workload, model)?;
        let mut spreading = Vec::new();
        let before = std::mem::replace(&mut self.holds, model.holds.clone());
        let is_new =
            |hold: &&Arc<Reservation>| before.get(&hold.id()).is_none_or(|old| !Arc::ptr_eq(old, hold));
        let takers: Vec<_> =
            model.holds.values().filter(is_new).filter(|hold| hold.is_preemption).collect();
        takers.iter().try_for_each(|hold| will_fit(workload, model, hold))?;
        for row in claims() {
            if self.claims.insert(id_of(row)) {
                may_start(workload, model, row)?;
                self.known_nodes.insert(row.claim.placement.node);
                if workload.group_of(&row.name).rule == Some(Rule::Spread) {
                    *self.spread.entry(row.claim.placement.node).or_default() += 1;
                    spreading.push(row);
                }
            }
            if row.evicted_for.is_some() && self.victims.insert(id_of(row)) {
                may_be_evicted(workload, row, !takers.is_empty())?;
            }
        }
        for row in &spreading {
            self.keeps_its_spread(workload, model, row, &spreading)?;
        }
        let held = model.holds.values().flat_map(|hold| &hold.members).map(|(uid, _)| *uid);
        let held: Vec<PodUid> = held.collect();
        ensure(BTreeSet::from_iter(&held).len() == held.len(), || "a pod has two holds".into())
    }

    /// Pods end at any moment, so the emptiest node is counted with all that it has ever had.
    fn keeps_its_spread(
        &self,
        workload: &Workload,
        model: &Model,
        row: &ClaimRow,
        new: &[&ClaimRow],
    ) -> Verdict {
        // A pod that selects one node spreads over that one alone, so it may have joined `row` there.
        let is_bound = |row: &ClaimRow| workload.group_of(&row.name).only_on.is_some();
        let is_beside = |other: &&ClaimRow| {
            other.stays()
                && other.claim.placement.node == row.claim.placement.node
                && workload.group_of(&other.name).rule == Some(Rule::Spread)
                && !(is_bound(other) && new.iter().any(|new| id_of(new) == id_of(other)))
        };
        let ever_on = |node| self.spread.get(node).copied().unwrap_or(0);
        let fewest = self.known_nodes.iter().map(ever_on).min().unwrap();
        ensure(
            is_bound(row) || model.claims.values().filter(is_beside).count() <= fewest + 1,
            || format!("{} starts past its maxSkew", row.name),
        )
    }
}

fn rivals_are_apart(workload: &Workload, model: &Model) -> Verdict {
    for rule in [Rule::HostPort, Rule::AntiAffinity] {
        let mut taken = BTreeSet::new();
        for row in
            model.claims.values().filter(|row| workload.group_of(&row.name).rule == Some(rule))
        {
            ensure(taken.insert(row.claim.placement.node), || {
                format!("{} shares a node, against its {rule:?}", row.name)
            })?;
        }
    }
    Ok(())
}

/// Beyond their own guarantees, pods that cannot be evicted hold only what is promised to nobody.
fn guarantees_can_be_served(workload: &Workload, model: &Model) -> Verdict {
    let mut beyond_reach = 0;
    for (queue, guaranteed) in GUARANTEES {
        // A deleted pod's room comes back within its grace period, as a victim's does.
        let staying = model.claims.values().filter(|row| row.stays());
        let groups = staying.map(|row| workload.group_of(&row.name));
        let fixed = groups.filter(|group| group.non_preemptible && group.queue == queue);
        let held: u32 = fixed.map(|group| group.cards as u32 * group.milli_of_each).sum();
        beyond_reach += held.max(guaranteed);
    }
    ensure(beyond_reach as usize <= workload.nodes * CARDS * 1000, || {
        let fixed = model.claims.values().filter(|row| workload.group_of(&row.name).non_preemptible);
        let held = fixed.map(|row| {
            (&row.name, workload.group_of(&row.name).queue, row.claim.placement.gpu_micros)
        });
        format!(
            "pods that cannot be evicted hold room that is guaranteed to others: {:?}",
            Vec::from_iter(held)
        )
    })
}

/// How many of the pod's group have neither ended nor been deleted.
fn unfinished_with(model: &Model, pod: &str) -> usize {
    let members = model.pods.values().filter(|other| number_in(&other.name) == number_in(pod));
    members.filter(|other| other.outcome.is_none()).count()
}

fn may_start(workload: &Workload, model: &Model, row: &ClaimRow) -> Verdict {
    let (name, group) = (&row.name, workload.group_of(&row.name));
    ensure(group.only_on.is_none_or(|node| node_id(node) == row.claim.placement.node), || {
        format!("{name} is on a node that it does not select")
    })?;
    let peers = model.claims.values().filter(|other| number_in(&other.name) == number_in(name));
    // One that was evicted by the very commit that placed it has started with its gang too.
    let started = peers.filter(|other| other.stays() || !row.stays()).count();
    let ended = group.size - unfinished_with(model, name);
    ensure(started + ended >= group.minimum, || format!("{name} starts without its gang"))
}

fn may_be_evicted(workload: &Workload, row: &ClaimRow, has_taker: bool) -> Verdict {
    use EvictionCause::{Overran, Preempted, Reclaimed};
    if !matches!(row.evicted_for, Some(Preempted | Reclaimed | Overran)) {
        return Ok(());
    }
    let name = &row.name;
    ensure(!workload.group_of(name).non_preemptible, || format!("{name} may not be evicted"))?;
    ensure(has_taker, || format!("{name} was evicted, and its room is held for nobody"))
}

/// Once the victims have gone, and the pods whose durations end before then.
fn will_fit(workload: &Workload, model: &Model, hold: &Reservation) -> Verdict {
    // A commit that is late puts off its pods' ends, and the end of its victims' grace, alike.
    let lateness = |claim: &Allocation| {
        if claim.started == model.clock { model.clock.saturating_sub(hold.made) } else { 0 }
    };
    let ends_first = |claim: &Allocation| {
        claim.ends.zip(hold.starts).is_some_and(|(ends, starts)| ends <= starts + lateness(claim))
    };
    let staying = model.claims.values().filter(|row| row.stays() && !ends_first(&row.claim));
    let staying = staying.map(|row| (row.name.as_str(), &row.claim.placement));
    let takers = hold.members.iter().map(|(uid, at)| (model.pods[uid].name.as_str(), at));
    fit_together(workload, staying.chain(takers))
        .map_err(|why| format!("after its evictions, {why}"))
}

/// What has yet to be done. A gang that has lost too many members can never start.
pub fn work_left(workload: &Workload, model: &Model) -> Vec<String> {
    let could_start = |pod: &str| {
        let members = model.pods.values().filter(|other| number_in(&other.name) == number_in(pod));
        members.filter(|other| other.outcome != Some(berth_model::pod::Outcome::Failed)).count()
            >= workload.group_of(pod).minimum
    };
    let waiting = model.pods.values().filter(|pod| pod.outcome.is_none() && could_start(&pod.name));
    let claims = model.claims.values().map(|row| format!("the claim of {}", row.name));
    let holds = model.holds.values().map(|hold| format!("a hold: {}", hold.note));
    waiting.map(|pod| pod.name.clone()).chain(claims).chain(holds).collect()
}
