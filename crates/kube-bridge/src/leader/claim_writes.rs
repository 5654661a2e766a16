//! What a placed pod's ResourceClaims still need before its bind.
//!
//! The API server accepts one device in two claims. So a claim is written only once its devices are
//! free of every claim that Kubernetes shows, and of every write that is on its way.

use std::time::{Duration, Instant};

use berth_kube::resources::RESOURCE_CLAIM;
use berth_ledger::MirroredAllocation;
use berth_manifest::dra::{ClaimKey, ResourceClaim, extended_claim_spec, extended_claim_status};
use berth_model::dra::{
    Alternative, Bookings, ClaimAllocation, DeviceResult, ExtendedRequest, PodClaims,
};
use berth_model::limits;
use berth_model::shape::Shape;
use serde_json::Value;
use uuid::Uuid;

use super::Leader;
use super::pending_writes::PendingWrite;
use crate::claim_calls::{Reserve, Undo, extended_claim, extended_claim_key};

/// A write that the watch has not shown by then is sent again.
const RESEND_AFTER: Duration = Duration::from_secs(2);

/// Of several claims' states, the last in this order is the pod's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum ClaimState {
    Reserved,
    Unwritten,
    /// Another write to the claim is on its way.
    Busy,
    /// Says what has yet to happen in Kubernetes.
    Awaited(&'static str),
    /// Says why the placement is of no use.
    Void(&'static str),
}

fn is_extended(claim: &ClaimAllocation) -> bool {
    claim.name.is_empty()
}

/// The requests that the claim of a pod's extended resources stands for.
fn extended_requests<'s>(shape: &'s Shape, claim: &ClaimAllocation) -> Vec<&'s ExtendedRequest> {
    let all = shape.claims.iter().flat_map(|claims| &claims.extended);
    all.filter(|extended| claim.replaces.contains(&extended.resource)).collect()
}

/// Whether the allocation has just the claims that the pod has now.
fn has_same_claims(allocation: &MirroredAllocation, wanted: Option<&PodClaims>) -> bool {
    let booked = allocation.claims.iter().filter(|claim| !is_extended(claim));
    let mut wanted: Vec<_> =
        wanted.iter().flat_map(|all| &all.claims).map(|it| (&it.name, it.shared)).collect();
    wanted.sort();
    booked.map(|claim| (&claim.name, claim.shared)).eq(wanted)
}

impl Leader<'_> {
    /// `None` until Kubernetes has made a template's claim.
    fn key_of(&self, uid: Uuid, claim: &ClaimAllocation) -> Option<ClaimKey> {
        let pod = &self.view.pods[&uid];
        if is_extended(claim) {
            let attempt = self.cache.allocations[&uid].attempt;
            return Some(extended_claim_key(&pod.namespace, &pod.name, uid, attempt));
        }
        pod.claims.key_of(&claim.name).cloned()
    }

    pub(super) fn claim_state(&self, uid: Uuid, shape: &Shape) -> ClaimState {
        let allocation = &self.cache.allocations[&uid];
        if !has_same_claims(allocation, shape.claims.as_deref()) {
            return ClaimState::Void("a pod's ResourceClaims have changed, or cannot be used");
        }
        if allocation.claims.is_empty() {
            return ClaimState::Reserved;
        }
        if !self.view.is_listed(RESOURCE_CLAIM) {
            return ClaimState::Awaited("ResourceClaims could not be watched");
        }
        let each = allocation.claims.iter().map(|claim| self.state_of_claim(uid, shape, claim));
        each.fold(self.state_of_devices(uid), ClaimState::max)
    }

    fn state_of_claim(&self, uid: Uuid, shape: &Shape, booked: &ClaimAllocation) -> ClaimState {
        const NOT_MADE: ClaimState = ClaimState::Awaited("a pod's ResourceClaim was not made");
        let Some(key) = self.key_of(uid, booked) else { return NOT_MADE };
        match self.view.related.devices.claim(&key) {
            None if !is_extended(booked) => return NOT_MADE,
            Some(claim) if claim.is_being_deleted => {
                return ClaimState::Void("a pod's ResourceClaim is being deleted");
            }
            Some(claim) if booked.shared.is_none() && claim.owner != Some(uid) => return NOT_MADE,
            Some(claim @ ResourceClaim { results: Some(results), .. }) => {
                if *results != booked.results {
                    return ClaimState::Void("a pod's ResourceClaim was given other devices");
                } else if claim.reserved_for().any(|consumer| consumer == uid) {
                    return ClaimState::Reserved;
                } else if claim.consumers.len() >= limits::PODS_PER_CLAIM {
                    return ClaimState::Awaited("a ResourceClaim had no room for another pod");
                }
            }
            _ if !self.still_suits(uid, shape, booked, &key) => {
                return ClaimState::Void("the devices no longer suit a pod's ResourceClaim");
            }
            _ => {}
        }
        match self.pending_writes.get(&key) {
            Some(write) if write.pod != uid || write.active_at.elapsed() < RESEND_AFTER => {
                ClaimState::Busy
            }
            _ => ClaimState::Unwritten,
        }
    }

    /// A class, a template, a slice or a taint may have changed since the devices were chosen.
    fn still_suits(
        &self,
        uid: Uuid,
        shape: &Shape,
        booked: &ClaimAllocation,
        key: &ClaimKey,
    ) -> bool {
        let devices = &self.view.related.devices;
        let suit = |alternatives: Vec<&Alternative>| {
            let node = devices.devices_of(&self.cache.allocations[&uid].node);
            booked.results.is_empty()
                || node.is_some_and(|node| node.suit(&booked.results, &alternatives))
        };
        if is_extended(booked) {
            let requests = extended_requests(shape, booked);
            return suit(requests.iter().flat_map(|it| &it.request.alternatives).collect());
        }
        devices.spec_of(key).is_ok_and(|spec| {
            booked.chosen_for == Some(spec.digest()) && suit(spec.alternatives().collect())
        })
    }

    /// Whether other claims have the devices that the pod's claims are to get.
    fn state_of_devices(&self, uid: Uuid) -> ClaimState {
        let allocation = &self.cache.allocations[&uid];
        let devices = &self.view.related.devices;
        let Some(node) = devices.devices_of(&allocation.node) else { return ClaimState::Reserved };
        let mut keys = Vec::new();
        let mut wanted = Vec::new();
        for booked in &allocation.claims {
            let key = self.key_of(uid, booked);
            let claim = key.as_ref().and_then(|key| devices.claim(key));
            // A shared claim keeps what it has, whatever else has it too.
            if booked.shared.is_none() || claim.is_none_or(|claim| claim.results.is_none()) {
                keys.extend(key);
                wanted.push(booked);
            }
        }
        let mut shown = devices.claims_on(&allocation.node);
        shown.retain(|key| !keys.contains(key));
        let bookings_of = |counts: &dyn Fn(&ClaimKey) -> bool| {
            let mut bookings = Bookings::default();
            let claims =
                shown.iter().filter(|key| counts(key)).filter_map(|key| devices.claim(key));
            claims.filter_map(ResourceClaim::booking).for_each(|claim| bookings.add(&claim, 1));
            bookings
        };
        let mut all = bookings_of(&|_| true);
        for (key, claim) in self.pending_writes.on_node(&allocation.node) {
            if !keys.contains(key) && !shown.contains(key) {
                all.add(claim, 1);
            }
        }
        let is_lasting = |key: &ClaimKey| devices.is_held(key) || self.is_accounted_for(key);
        if node.have_room_for(wanted.clone(), Some(&all)) {
            ClaimState::Reserved
        } else if node.have_room_for(wanted, Some(&bookings_of(&is_lasting))) {
            ClaimState::Awaited("the last ResourceClaim of a pod's device was not deallocated")
        } else {
            ClaimState::Void("a pod's device is gone, or another ResourceClaim has it")
        }
    }

    /// The writes that the pod's claims lack, which are recorded as on their way. `None` if another
    /// pod has just begun to write one of them.
    pub(super) fn begin_claim_writes(&mut self, uid: Uuid) -> Option<Vec<Reserve>> {
        let pod = &self.view.pods[&uid];
        let allocation = &self.cache.allocations[&uid];
        let devices = &self.view.related.devices;
        let mut writes = Vec::new();
        for booked in &allocation.claims {
            let key = self.key_of(uid, booked)?;
            let reserve = |claim: &ResourceClaim| {
                let status = claim.results.is_none().then(|| {
                    devices.allocation_status(
                        claim,
                        &booked.results,
                        &allocation.node,
                        Uuid::now_v7,
                    )
                });
                Reserve::new(key.clone(), claim, (&pod.name, uid), status)
            };
            let mut reserve = match devices.claim(&key) {
                Some(claim) if claim.reserved_for().any(|consumer| consumer == uid) => continue,
                Some(claim) => reserve(claim),
                None => {
                    let requests = extended_requests(pod.parsed.as_ref()?.shape.as_ref()?, booked);
                    let object =
                        extended_claim(&key, &pod.name, uid, extended_claim_spec(&requests));
                    reserve(&ResourceClaim::read(&key, &object)).after_creating(object)
                }
            };
            let pending = self.pending_writes.get(&key);
            if pending.is_some_and(|write| write.pod != uid) {
                return None;
            }
            reserve.is_retry = pending.is_some();
            writes.push((reserve, booked.clone()));
        }
        let recorded = writes.into_iter().map(|(reserve, claim)| {
            let node = allocation.node.clone();
            let write = PendingWrite { pod: uid, node, claim, active_at: Instant::now() };
            self.pending_writes.insert(reserve.key.clone(), write);
            reserve
        });
        Some(recorded.collect())
    }

    /// The pod's claims that are not among `writes`, each with its devices.
    pub(super) fn claims_written_earlier(
        &self,
        uid: Uuid,
        writes: &[Reserve],
    ) -> Vec<(ClaimKey, Vec<DeviceResult>)> {
        let booked = self.cache.allocations[&uid].claims.iter();
        let all = booked.filter_map(|it| Some((self.key_of(uid, it)?, it.results.clone())));
        all.filter(|(key, _)| writes.iter().all(|write| write.key != *key)).collect()
    }

    /// The pod's `status.extendedResourceClaimStatus`, if a claim stands for some of its resources.
    pub(super) fn extended_status(&self, uid: Uuid) -> Option<Value> {
        let booked = self.cache.allocations[&uid].claims.iter().find(|claim| is_extended(claim))?;
        let shape = self.view.pods[&uid].parsed.as_ref()?.shape.as_ref()?;
        let name = self.key_of(uid, booked)?.name;
        Some(extended_claim_status(&name, &extended_requests(shape, booked)))
    }

    /// The claims that may have been written for the pod's placement.
    pub(super) fn claims_to_undo(&self, uid: Uuid) -> Vec<(ClaimKey, Undo)> {
        let claims = self.cache.allocations.get(&uid).into_iter().flat_map(|it| &it.claims);
        let undone = claims.filter_map(|booked| {
            let undo = match booked.shared {
                _ if is_extended(booked) => Undo::Object,
                Some(_) => Undo::Reservation,
                None => Undo::Allocation,
            };
            Some((self.key_of(uid, booked)?, undo))
        });
        undone.collect()
    }
}
