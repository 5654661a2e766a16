//! A bounded backtracking search for the devices of all of a pod's claims on one node.

use std::collections::BTreeMap;

use super::allocation::DeviceResult;
use super::availability::Availability;
use super::candidates::{Candidate, candidates, rejections};
use super::device::NodeDevices;
use super::request::{Alternative, ConstraintKind, DeviceConstraint, DeviceRequest};
use crate::limits;

/// Each look at a device is a step. A pod that fits nowhere pays this on every node.
pub(crate) const STEPS_MAX: usize = 10_000;

/// What a queue has left of each resource that its limit names.
pub(crate) type Headroom = BTreeMap<String, i128>;

/// A claim that has yet to be allocated.
#[derive(Clone)]
pub(crate) struct Wanted<'a> {
    pub requests: Vec<&'a DeviceRequest>,
    pub constraints: &'a [DeviceConstraint],
}

pub(crate) struct Found {
    /// For each claim, sorted.
    pub results: Vec<Vec<DeviceResult>>,
    /// How many alternatives were passed over.
    pub fallbacks: usize,
    /// See [`Availability::loss`].
    pub loss: i128,
    /// How many of the devices that could have served are still free.
    pub spare: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    NoFit,
    GaveUp,
}

/// An alternative that the node has enough devices for, if they are free.
struct Feasible<'a> {
    claim: usize,
    /// The position among the request's alternatives.
    rank: usize,
    alternative: &'a Alternative,
    constraints: Vec<&'a Constraint<'a>>,
    candidates: Vec<Candidate>,
    needed: usize,
}

/// A constraint, with its attribute looked up once for each of the node's devices.
struct Constraint<'a> {
    spec: &'a DeviceConstraint,
    /// For each device, the position of the first with the same value. `None` if it has no value.
    values: Vec<Option<usize>>,
    /// Whether no other device has the device's value.
    is_unique: Vec<bool>,
}

impl<'a> Constraint<'a> {
    fn on(node: &NodeDevices, spec: &'a DeviceConstraint) -> Self {
        let attributes =
            Vec::from_iter(node.devices.iter().map(|it| it.attribute(&spec.attribute)));
        let first_with = |value| attributes.iter().position(|other| *other == Some(value));
        let values: Vec<_> = attributes.iter().map(|value| first_with((*value)?)).collect();
        let count = |value| values.iter().filter(|other| *other == value).count();
        let is_unique = values.iter().map(|value| value.is_some() && count(value) == 1).collect();
        Self { spec, values, is_unique }
    }

    fn treats_alike(&self, one: usize, other: usize) -> bool {
        self.values[one] == self.values[other] || (self.is_unique[one] && self.is_unique[other])
    }
}

#[derive(Clone, Copy)]
struct Pick<'s> {
    of: &'s Feasible<'s>,
    candidate: &'s Candidate,
    loss: i128,
}

struct Search<'s> {
    availability: Availability<'s>,
    headroom: Headroom,
    /// The alternatives that devices are being picked for.
    chosen: Vec<&'s Feasible<'s>>,
    picks: Vec<Pick<'s>>,
    steps: usize,
}

/// Finds devices for `claims`, within `headroom`. Each request gets its first
/// alternative with which all the claims fit.
pub(crate) fn search<'a>(
    availability: Availability,
    gpus_are_plugins: bool,
    claims: &[Wanted<'a>],
    headroom: Headroom,
) -> Result<Found, Failure> {
    let node = availability.node;
    let constraints_of = |wanted: &Wanted<'a>| {
        Vec::from_iter(wanted.constraints.iter().map(|spec| Constraint::on(node, spec)))
    };
    let constraints: Vec<_> = claims.iter().map(constraints_of).collect();
    let mut requests = Vec::new();
    for (claim, wanted) in claims.iter().enumerate() {
        for request in &wanted.requests {
            let mut feasible = Vec::new();
            for (rank, alternative) in request.alternatives.iter().enumerate() {
                let rejections =
                    rejections(node, gpus_are_plugins, alternative).map_err(|_| Failure::NoFit)?;
                let Some((mut candidates, needed)) = candidates(node, &rejections, alternative)
                else {
                    continue;
                };
                let constraints = constraints[claim].iter();
                let constraints: Vec<_> =
                    constraints.filter(|each| each.spec.covers(request, alternative)).collect();
                candidates.retain(|candidate| {
                    constraints.iter().all(|each| each.values[candidate.device].is_some())
                });
                if candidates.len() < needed {
                    continue;
                }
                feasible.push(Feasible {
                    claim,
                    rank,
                    alternative,
                    constraints,
                    candidates,
                    needed,
                });
            }
            if feasible.is_empty() {
                return Err(Failure::NoFit);
            }
            requests.push(feasible);
        }
    }
    let (fixed, open): (Vec<_>, Vec<_>) = requests.iter().partition(|each| each.len() == 1);
    let chosen = fixed.into_iter().flatten().collect();
    let mut search = Search { availability, headroom, chosen, picks: Vec::new(), steps: 0 };
    if search.choose_alternatives(&open)? {
        Ok(search.found(claims.len()))
    } else {
        Err(Failure::NoFit)
    }
}

impl<'s> Search<'s> {
    /// `open` has the requests whose alternative is still to be chosen. On success the picks stay.
    fn choose_alternatives(&mut self, open: &[&'s Vec<Feasible<'s>>]) -> Result<bool, Failure> {
        if !self.serve(0)? {
            return Ok(false);
        }
        let Some((request, later)) = open.split_first() else { return Ok(true) };
        while !self.picks.is_empty() {
            self.unpick();
        }
        for alternative in *request {
            self.chosen.push(alternative);
            if self.choose_alternatives(later)? {
                return Ok(true);
            }
            self.chosen.pop();
        }
        Ok(false)
    }

    fn step(&mut self, count: usize) -> Result<(), Failure> {
        self.steps += count;
        if self.steps > STEPS_MAX { Err(Failure::GaveUp) } else { Ok(()) }
    }

    /// Picks devices for the chosen alternatives from `position` on.
    fn serve(&mut self, position: usize) -> Result<bool, Failure> {
        self.step(1)?;
        let Some(&of) = self.chosen.get(position) else { return Ok(true) };
        let in_claim = self.picks.iter().filter(|pick| pick.of.claim == of.claim).count();
        if in_claim + of.needed > limits::DEVICES_PER_CLAIM {
            return Ok(false);
        }
        self.pick_among(position, &Vec::from_iter(&of.candidates), of.needed)
    }

    fn pick_among(
        &mut self,
        position: usize,
        candidates: &[&'s Candidate],
        needed: usize,
    ) -> Result<bool, Failure> {
        if needed == 0 {
            return self.serve(position + 1);
        }
        self.step(candidates.len())?;
        let of = self.chosen[position];
        let devices = &self.availability.node.devices;
        let allowed = candidates.iter().filter(|candidate| self.allows(of, candidate));
        let mut ranked: Vec<Pick> = allowed
            .map(|candidate| {
                let loss = self.availability.loss(candidate.device, candidate.share.as_ref());
                Pick { of, candidate, loss }
            })
            .collect();
        // Of equal losses the smallest device goes first, which leaves the large ones.
        ranked.sort_by_cached_key(|pick| {
            let capacities = devices[pick.candidate.device].capacity.values();
            (pick.loss, capacities.map(|capacity| capacity.value).max())
        });
        let order: Vec<&Candidate> = ranked.iter().map(|pick| pick.candidate).collect();
        for at in 0..(order.len() + 1).saturating_sub(needed) {
            if order[..at].iter().any(|tried| self.are_alike(tried.device, order[at].device)) {
                continue;
            }
            self.step(1)?;
            self.charge(ranked[at], 1);
            self.picks.push(ranked[at]);
            if self.pick_among(position, &order[at + 1..], needed - 1)? {
                return Ok(true);
            }
            self.unpick();
        }
        Ok(false)
    }

    fn allows(&self, of: &Feasible, candidate: &Candidate) -> bool {
        let Candidate { device: position, share } = candidate;
        let device = &self.availability.node.devices[*position];
        let in_claim = || self.picks.iter().filter(|pick| pick.of.claim == of.claim);
        let is_repeated =
            share.is_none() && in_claim().any(|pick| pick.candidate.device == *position);
        let meets = |constraint: &&Constraint| {
            let is_covered =
                |pick: &&Pick| pick.of.constraints.iter().any(|it| std::ptr::eq(*it, *constraint));
            in_claim().filter(is_covered).all(|pick| {
                let is_equal =
                    constraint.values[pick.candidate.device] == constraint.values[*position];
                is_equal == (constraint.spec.kind == ConstraintKind::Match)
            })
        };
        let is_within_quota = || {
            let charge = device.charge(&of.alternative.class, share.as_ref());
            self.headroom.iter().all(|(resource, &left)| charge.get(resource) <= left.max(0))
        };
        let can_be_had = of.alternative.has_admin_access
            || (self.availability.is_free(*position, share.as_ref())
                && (self.headroom.is_empty() || is_within_quota()));
        can_be_had && !is_repeated && of.constraints.iter().all(meets)
    }

    /// Whether nothing in this search can tell two devices apart, so that trying one is enough.
    fn are_alike(&self, one: usize, other: usize) -> bool {
        let Availability { node, usage, .. } = &self.availability;
        let (a, b) = (&node.devices[one], &node.devices[other]);
        let is_picked = |device| self.picks.iter().any(|pick| pick.candidate.device == device);
        let treats_alike = |of: &&Feasible| {
            let could_take = |device| of.candidates.iter().any(|each| each.device == device);
            could_take(one) == could_take(other)
                && of.constraints.iter().all(|constraint| constraint.treats_alike(one, other))
        };
        (&a.draws, &a.kind, a.is_shareable) == (&b.draws, &b.kind, b.is_shareable)
            && (!a.is_shareable || a.capacity == b.capacity)
            && usage[one] == usage[other]
            && !is_picked(one)
            && !is_picked(other)
            && self.chosen.iter().all(treats_alike)
    }

    fn unpick(&mut self) {
        if let Some(pick) = self.picks.pop() {
            self.charge(pick, -1);
        }
    }

    fn charge(&mut self, Pick { of, candidate, .. }: Pick, sign: i64) {
        if of.alternative.has_admin_access {
            return;
        }
        let share = candidate.share.as_ref();
        self.availability.take(candidate.device, share, sign);
        if !self.headroom.is_empty() {
            let device = &self.availability.node.devices[candidate.device];
            let charge = device.charge(&of.alternative.class, share);
            for (resource, left) in &mut self.headroom {
                *left -= charge.get(resource) * i128::from(sign);
            }
        }
    }

    fn found(self, claims: usize) -> Found {
        let mut results = vec![Vec::new(); claims];
        for Pick { of, candidate, .. } in &self.picks {
            results[of.claim].push(DeviceResult {
                request: of.alternative.name.clone(),
                device: self.availability.node.devices[candidate.device].id.clone(),
                class: of.alternative.class.clone(),
                has_admin_access: of.alternative.has_admin_access,
                share: candidate.share.clone(),
            });
        }
        results.iter_mut().for_each(|results| results.sort());
        let candidates = self.chosen.iter().flat_map(|of| &of.candidates);
        let is_free =
            |each: &&Candidate| self.availability.is_free(each.device, each.share.as_ref());
        Found {
            results,
            fallbacks: self.chosen.iter().map(|of| of.rank).sum(),
            loss: self.picks.iter().map(|pick| pick.loss).sum(),
            spare: candidates.filter(is_free).count(),
        }
    }
}
