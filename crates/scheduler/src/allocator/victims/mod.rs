//! Whom one group may evict, what that would cost, and the victims chosen so far.

mod reclaim;

use std::sync::Arc;

use berth_fairness::{Ceiling, Right, Seat, Shortage, Tree, Wealth};
use berth_model::amounts::Amounts;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, HashSet, names};

use self::reclaim::UseByPriority;
use super::asking::Asking;
use super::claims::{Running, size_of};
use super::cost::Waited;
use super::held_room::overruns_at;
use super::loss::{Ground, Loss, Preference};
use super::view::View;

/// A lone pod, an elastic member, or a whole gang.
#[derive(Clone)]
pub struct Victim<'v> {
    pub claims: Vec<&'v Running>,
    pub loss: Loss,
    pub right: Option<Right>,
    charge: Amounts,
}

impl Victim<'_> {
    fn gang(&self) -> Option<&BindingKey> {
        self.claims[0].terms.gang.as_deref()
    }
}

struct Gang<'v> {
    staying: Vec<&'v Running>,
    minimum: usize,
    priority: i32,
    has_fixed: bool,
    /// Of all of it.
    work: Loss,
    worthwhile_at: Millis,
    /// How many of it are among the victims.
    taken: usize,
}

/// The ground on which a queue might lose, and its [`Tree::slack`].
type Loser = (Right, Option<Amounts>);

pub struct Victims<'v> {
    view: &'v View,
    asking: &'v Asking<'v>,
    /// It is charged `ask`, and not the victims taken.
    tree: &'v mut Tree,
    ask: Amounts,
    /// Of `ask`.
    size: i128,
    own_hold: Option<&'v Reservation>,
    waited: Waited,
    /// Before any victim is taken.
    first_ceilings: Vec<Ceiling>,
    /// The distinct ones met so far, and each node's position among them.
    shortages: (Vec<Shortage>, HashMap<NodeId, usize>),
    /// The queues that might lose to it, for each shortage, as first found.
    losers: HashMap<(Seat, usize), Option<Loser>>,
    /// See [`Self::use_up_to_each_priority`]. Empty until a search needs it, as few do.
    use_up_to: UseByPriority,
    gangs: HashMap<&'v BindingKey, Gang<'v>>,
    pub taken: Vec<Victim<'v>>,
    taken_pods: HashSet<PodUid>,
    taken_use: UseByPriority,
    /// How many of them each disruption budget covers.
    disrupted: HashMap<&'v str, u32>,
    /// When the first pod that only its minimum run time protects loses that.
    pub unprotected_at: Option<Millis>,
    /// When the first pod that is too costly to evict for a fair share may be worth it.
    pub worthwhile_at: Option<Millis>,
}

impl Drop for Victims<'_> {
    fn drop(&mut self) {
        self.spare_from(0);
        self.tree.charge(self.asking.seat, &self.ask, false, -1);
    }
}

impl<'v> Victims<'v> {
    pub fn new(
        (view, tree): (&'v View, &'v mut Tree),
        asking: &'v Asking<'v>,
        ask: Amounts,
        own_hold: Option<&'v Reservation>,
        waited: Waited,
    ) -> Self {
        let first_ceilings = asking.ceilings(tree, false);
        tree.charge(asking.seat, &ask, false, 1);
        Self {
            view,
            asking,
            tree,
            size: size_of(ask.get(names::GPU), ask.get(names::CPU)),
            ask,
            own_hold,
            waited,
            first_ceilings,
            shortages: (vec![Shortage::default()], HashMap::default()),
            losers: HashMap::default(),
            use_up_to: UseByPriority::new(),
            gangs: HashMap::default(),
            taken: Vec::new(),
            taken_pods: HashSet::default(),
            taken_use: UseByPriority::new(),
            disrupted: HashMap::default(),
            unprotected_at: None,
            worthwhile_at: None,
        }
    }

    fn gang(&mut self, key: &'v Arc<BindingKey>) -> &mut Gang<'v> {
        let (view, waited, size) = (self.view, self.waited, self.size);
        self.gangs.entry(key).or_insert_with(|| {
            let staying: Vec<_> =
                view.claims.of_gang(key).filter(|own| own.leaves.is_none()).collect();
            let binding = view.bindings.get(key);
            let priorities = staying.iter().map(|claim| claim.terms.priority);
            Gang {
                minimum: binding.map_or(1, |binding| binding.spec.min_member as usize),
                priority: priorities.chain(binding.and_then(|own| own.priority)).max().unwrap_or(0),
                has_fixed: staying.iter().any(|claim| claim.terms.preemption.non_preemptible),
                work: Loss::of_work(&staying, view.now),
                worthwhile_at: waited.may_evict_at(size, &staying, view.now),
                staying,
                taken: 0,
            }
        })
    }

    /// Its gang's highest, within its queue's cap.
    fn priority_of(&mut self, claim: &'v Running) -> i32 {
        let priority = match &claim.claim.terms.gang {
            Some(key) => self.gang(key).priority,
            None => claim.terms.priority,
        };
        priority.min(self.tree.max_priority(claim.seat).unwrap_or(i32::MAX))
    }

    /// The least that evicting `claim` could cost, if it might be evicted at all.
    pub fn least_loss(&mut self, claim: &'v Running) -> Option<Loss> {
        let (asking, terms) = (self.asking, &claim.claim.terms);
        let is_overrun = self
            .own_hold
            .and_then(|hold| overruns_at(claim, hold))
            .is_some_and(|at| at <= self.view.now);
        let (ground, right) = match claim.seat {
            _ if is_overrun => (Ground::Overrun, None),
            _ if asking.preemption.never_preempts => return None,
            seat if seat == asking.seat => (Ground::Priority, None),
            _ => (Ground::Reclaim, Some(self.right_to(claim)?)),
        };
        if asking.spares_often_evicted(claim) && !is_overrun && right != Some(Right::Guarantee) {
            return None;
        }
        let is_own_gang = terms.gang.is_some() && terms.gang == asking.group.gang;
        if terms.preemption.non_preemptible
            || claim.leaves.is_some()
            || is_own_gang
            || terms.attributes.guard.as_ref().is_some_and(|guard| self.disruptions_left(guard) <= 0)
            || self.taken_pods.contains(&claim.pod)
        {
            return None;
        }
        let (is_elastic, whole) = terms.gang.as_ref().map_or((false, None), |key| {
            let gang = self.gang(key);
            let is_elastic = gang.staying.len() > gang.minimum + gang.taken;
            (
                is_elastic,
                (!is_elastic && gang.minimum > 1).then_some((gang.work, gang.worthwhile_at)),
            )
        });
        let priority = self.priority_of(claim);
        if ground == Ground::Priority && priority >= asking.group.priority {
            return None;
        }
        let protected_until = claim.started + self.tree.min_run_time(claim.seat);
        if !is_overrun && protected_until > self.view.now.max(claim.started) {
            self.unprotected_at = self.unprotected_at.into_iter().chain([protected_until]).min();
            return None;
        }
        let is_too_costly = right.is_some_and(|right| self.minds_cost(right, claim.seat))
            && !match whole {
                Some((_, time)) => self.is_worth_from(time),
                None => self.is_worth(&[claim]),
            };
        if is_too_costly {
            return None;
        }
        let mut loss =
            whole.map_or_else(|| Loss::of_work(&[claim], self.view.now), |(work, _)| work);
        (loss.ground, loss.stops_a_group, loss.priority) = (ground, !is_elastic, Some(priority));
        Some(loss)
    }

    fn disruptions_left(&self, guard: &DisruptionBudget) -> i64 {
        i64::from(guard.allowed)
            - i64::from(self.disrupted.get(&*guard.budget).copied().unwrap_or(0))
    }

    /// Those of `claims` that might be evicted, the cheapest first. Of a gang, only as many as it can
    /// spare are elastic, and each of the rest costs all of it.
    pub fn in_order(&mut self, claims: impl Iterator<Item = &'v Running>) -> Vec<&'v Running> {
        let mut ranked: Vec<_> =
            claims.filter_map(|claim| Some((self.least_loss(claim)?, claim))).collect();
        ranked.sort_by_key(|(loss, _)| *loss);
        let mut lost: HashMap<&BindingKey, usize> = HashMap::default();
        for (loss, claim) in &mut ranked {
            let Some(key) = claim.claim.terms.gang.as_deref() else { continue };
            let (gang, lost) = (&self.gangs[key], lost.entry(key).or_default());
            *lost += 1;
            loss.stops_a_group = gang.staying.len() < gang.minimum + gang.taken + *lost;
            if loss.stops_a_group && gang.minimum > 1 {
                *loss = loss.with_work(gang.work);
            }
        }
        ranked.sort_by_key(|(loss, _)| *loss);
        // Each queue's pods stay in its own order, so one counts as costly as any that must go first.
        let mut costliest: HashMap<Seat, i128> = HashMap::default();
        let preference = |(loss, claim): (Loss, &'v Running)| {
            let wealth = (loss.ground == Ground::Reclaim).then(|| self.wealth_of(claim.seat));
            let mut preference = Preference::new(loss, wealth);
            let cost = costliest.entry(claim.seat).or_default();
            *cost = preference.cost.max(*cost);
            preference.cost = *cost;
            (preference, claim)
        };
        let mut merged: Vec<_> = ranked.into_iter().map(preference).collect();
        merged.sort_by_key(|(preference, _)| *preference);
        merged.into_iter().map(|(_, claim)| claim).collect()
    }

    /// Whether `claim` could be evicted, were it the only one.
    pub fn may_lose_alone(&mut self, claim: &'v Running) -> bool {
        self.weigh(&[claim]).is_some()
    }

    /// How the loss of `claims`, and of the gangs that they would break, ranks. `None` if that is
    /// more than may be taken.
    pub fn weigh(&mut self, claims: &[&'v Running]) -> Option<Preference> {
        let before = self.taken.len();
        self.take(claims).then(|| {
            let reclaimed = self.taken[before..].iter().filter(|victim| victim.right.is_some());
            let poorest = reclaimed.map(|victim| self.wealth_of(victim.claims[0].seat)).min();
            let loss = Loss::of(&self.taken[before..]);
            self.spare_from(before);
            Preference::new(loss, poorest)
        })
    }

    pub fn wealth_of(&self, seat: Seat) -> (Wealth, Wealth) {
        self.tree.wealth_beside(seat, self.asking.seat)
    }

    /// Adds `claims`, and the gangs that they would break, to the victims: all of them or none.
    pub fn take(&mut self, claims: &[&'v Running]) -> bool {
        self.victims_for(claims).is_some_and(|victims| self.take_victims(victims))
    }

    fn victims_for(&mut self, claims: &[&'v Running]) -> Option<Vec<Victim<'v>>> {
        let mut victims: Vec<Victim<'v>> = Vec::new();
        for claim in claims {
            let mut loss = self.least_loss(claim)?;
            let mut members = vec![*claim];
            if let Some(key) = &claim.claim.terms.gang {
                let lost =
                    claims.iter().filter(|other| other.terms.gang.as_ref() == Some(key)).count();
                let gang = &self.gangs[&**key];
                loss.stops_a_group = gang.staying.len() < gang.minimum + gang.taken + lost;
                if loss.stops_a_group && gang.minimum > 1 {
                    if gang.has_fixed {
                        return None;
                    }
                    if victims.iter().any(|victim| victim.gang() == Some(key)) {
                        continue;
                    }
                    let others = gang.staying.iter().filter(|other| other.pod != claim.pod);
                    members.extend(others.filter(|other| !self.taken_pods.contains(&other.pod)));
                }
            }
            let loss = loss.with_work(Loss::of_work(&members, self.view.now));
            let mut charge = QueueUsage::default();
            members.iter().for_each(|member| charge.add(&member.placement));
            victims.push(Victim { claims: members, loss, right: None, charge: charge.used });
        }
        Some(victims)
    }

    pub fn take_victims(&mut self, mut victims: Vec<Victim<'v>>) -> bool {
        // Its own queue's first, which adds to its right. Then the smallest, while their queues borrow.
        victims.sort_by_key(|victim| (victim.loss.ground == Ground::Reclaim, victim.loss.size));
        let before = self.taken.len();
        for mut victim in victims {
            if victim.loss.ground == Ground::Reclaim {
                victim.right = self.reclaim(&victim);
                if victim.right.is_none() {
                    self.spare_from(before);
                    return false;
                }
            } else {
                self.tree.charge(victim.claims[0].seat, &victim.charge, false, -1);
            }
            self.count(&victim, true);
            let mut guards =
                victim.claims.iter().filter_map(|claim| claim.terms.attributes.guard.as_ref());
            let breaks_budget = guards.any(|guard| self.disruptions_left(guard) < 0);
            self.taken.push(victim);
            if breaks_budget {
                self.spare_from(before);
                return false;
            }
        }
        true
    }

    fn count(&mut self, victim: &Victim<'v>, is_taken: bool) {
        for claim in &victim.claims {
            let by = if is_taken { 1 } else { -1 };
            let priority = self.priority_of(claim);
            let taken_use = self.taken_use.entry((claim.seat, priority)).or_default();
            taken_use.add_all(&claim.placement.charge(), by as i128);
            if let Some(key) = &claim.claim.terms.gang {
                let gang = self.gang(key);
                gang.taken = gang.taken.saturating_add_signed(by);
            }
            if let Some(guard) = &claim.claim.terms.attributes.guard {
                let pods = self.disrupted.entry(&guard.budget).or_default();
                *pods = pods.saturating_add_signed(by as i32);
            }
            if is_taken {
                self.taken_pods.insert(claim.pod)
            } else {
                self.taken_pods.remove(&claim.pod)
            };
        }
    }

    /// Gives back the victims from a position on.
    pub fn spare_from(&mut self, position: usize) -> Vec<Victim<'v>> {
        let spared = self.taken.split_off(position);
        spared.iter().for_each(|victim| self.restore(victim));
        spared
    }

    fn restore(&mut self, victim: &Victim<'v>) {
        self.tree.charge(victim.claims[0].seat, &victim.charge, false, 1);
        self.count(victim, false);
    }

    /// Judges every queue afresh, since the victims taken have changed who is richer.
    pub fn reconsider(&mut self) {
        self.losers.clear();
    }

    /// Puts the victims in order of loss, with the elastic members of a broken gang folded into it.
    pub fn line_up(&mut self) {
        let mut whole: HashMap<&BindingKey, usize> = HashMap::default();
        for victim in std::mem::take(&mut self.taken) {
            let key = victim.claims[0].claim.terms.gang.as_deref();
            let is_broken = |gang: &Gang| gang.minimum > 1 && gang.taken == gang.staying.len();
            let broken = key.filter(|key| is_broken(&self.gangs[key]));
            match broken.map(|key| *whole.entry(key).or_insert(self.taken.len())) {
                Some(at) if at < self.taken.len() => {
                    let first = &mut self.taken[at];
                    // The tree counts a charge by what it holds, so the parts go back and the sum comes off.
                    let seat = first.claims[0].seat;
                    self.tree.charge(seat, &first.charge, false, 1);
                    self.tree.charge(victim.claims[0].seat, &victim.charge, false, 1);
                    first.charge.add_all(&victim.charge, 1);
                    self.tree.charge(seat, &first.charge, false, -1);
                    first.loss = first.loss.and(victim.loss);
                    first.claims.extend(victim.claims);
                }
                _ => self.taken.push(victim),
            }
        }
        self.taken.sort_by_key(|victim| victim.loss);
    }

    /// Gives one victim back if `is_enough` still holds, and the others may still be taken.
    pub fn spare_if(&mut self, position: usize, is_enough: impl FnOnce(&mut Self) -> bool) -> bool {
        let victim = self.taken.remove(position);
        self.restore(&victim);
        let may_spare =
            (victim.loss.ground == Ground::Reclaim || self.still_has_right()) && is_enough(self);
        if !may_spare {
            self.tree.charge(victim.claims[0].seat, &victim.charge, false, -1);
            self.count(&victim, true);
            self.taken.insert(position, victim);
        }
        may_spare
    }

    fn still_has_right(&mut self) -> bool {
        let is_reclaimed = |victim: &Victim| victim.loss.ground == Ground::Reclaim;
        if !self.taken.iter().any(is_reclaimed) {
            return true;
        }
        let victims = self.spare_from(0);
        let has_right = self.take_victims(victims.clone());
        self.spare_from(0);
        for victim in &victims {
            self.tree.charge(victim.claims[0].seat, &victim.charge, false, -1);
            self.count(victim, true);
        }
        self.taken = victims;
        has_right
    }

    /// What its queue will have left for it once the victims are gone.
    pub fn ceilings(&mut self) -> Vec<Ceiling> {
        let seat = self.asking.seat;
        self.tree.charge(seat, &self.ask, false, -1);
        let ceilings = self.asking.ceilings(self.tree, false);
        self.tree.charge(seat, &self.ask, false, 1);
        ceilings
    }

    pub fn relieves(&self, ceiling: &Ceiling, claim: &Running) -> bool {
        self.tree.relieves(ceiling, claim.seat) && claim.placement.amount(&ceiling.resource) > 0
    }
}
