//! Allocated ResourceClaims that no pod in the ledger accounts for. Their devices are held on their
//! nodes, and those that Berth has left behind are freed.

use std::time::{Duration, Instant};

use berth_manifest::dra::ClaimKey;
use berth_model::HashMap;
use berth_model::reason::Reason;
use uuid::Uuid;

use super::Leader;
use super::waits::needs_nodes;
use crate::claim_calls::{Undo, release_all};
use crate::interval::Interval;
use crate::pod_actions::ActionResult;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct ClaimHolds {
    /// When each allocated claim was last seen with a pod.
    last_used: HashMap<ClaimKey, Instant>,
    sweep_interval: Interval,
}

impl Default for ClaimHolds {
    fn default() -> Self {
        Self { last_used: HashMap::default(), sweep_interval: Interval::new(SWEEP_INTERVAL) }
    }
}

impl Leader<'_> {
    /// Whether the ledger has the claim's devices with some pod, or soon will.
    pub(super) fn is_accounted_for(&self, key: &ClaimKey) -> bool {
        let Some(claim) = self.view.related.devices.claim(key) else { return false };
        let pods = self.view.claims.users_of(key).chain(claim.owner);
        let mut booked =
            pods.filter_map(|uid| self.cache.allocations.get(&uid)).flat_map(|it| &it.claims);
        self.view.has_bound_user(key)
            || booked.any(|booked| Some(&booked.results) == claim.results.as_ref())
    }

    pub(super) fn check_claims(&mut self) {
        for key in std::mem::take(&mut self.view.claims.deleted) {
            self.pending_writes.remove(&key);
        }
        let mut keys = std::mem::take(&mut self.view.claims.changed);
        let is_sweep = self.claim_holds.sweep_interval.tick();
        if is_sweep {
            keys.extend(self.view.related.devices.allocated_claims().cloned());
            self.pending_writes.expire(|pod| self.actions.is_in_flight(pod));
        }
        for key in keys {
            let claim = self.view.related.devices.claim(&key);
            let Some(claim) = claim.filter(|claim| claim.results.is_some()) else {
                self.claim_holds.last_used.remove(&key);
                continue;
            };
            for pod in claim.reserved_for() {
                self.pending_writes.settle(&key, pod);
            }
            if self.is_accounted_for(&key) {
                self.view.related.devices.set_held(&key, false);
                self.claim_holds.last_used.insert(key, Instant::now());
                continue;
            }
            // Kubernetes frees a claim just after its last pod. Until then the next pod's write waits.
            let last_used = self.claim_holds.last_used.get(&key);
            let is_overdue = |at: &Instant| at.elapsed() > self.bridge.settings.bind_deadline;
            self.view.related.devices.set_held(&key, last_used.is_none_or(is_overdue));
            if is_sweep {
                self.free_if_left_behind(&key);
            }
        }
    }

    /// A restored ledger, or a deposed leader's late write, leaves a claim reserved in vain.
    fn free_if_left_behind(&mut self, key: &ClaimKey) {
        let Some(claim) = self.view.related.devices.claim(key) else { return };
        let left_behind = claim.reserved_for().find_map(|uid| {
            let pod = self.view.pods.get(&uid).filter(|pod| pod.outcome.is_none())?;
            let is_referred_to = pod.claims.keys().any(|other| other == key);
            let is_extended = claim.owner == Some(uid) && claim.is_for_extended_resources;
            let is_in_vain = match pod.node {
                Some(_) => is_extended && !is_referred_to,
                None => !self.cache.allocations.contains_key(&uid),
            };
            is_in_vain.then_some((uid, if is_extended { Undo::Object } else { Undo::Reservation }))
        });
        if let Some((uid, undo)) = left_behind {
            self.free_claim(uid, key, undo);
        }
    }

    /// A claim that is allocated, and that nobody reserves, ties a waiting pod to one node.
    pub(super) fn free_unreserved_claims(&mut self, waits: &HashMap<Uuid, Reason>) {
        for (uid, _) in waits.iter().filter(|(_, reason)| needs_nodes(reason.cause)) {
            let is_unreserved = |key: &&ClaimKey| {
                let claim = self.view.related.devices.claim(key);
                claim.is_some_and(|claim| claim.results.is_some() && claim.consumers.is_empty())
                    && !self.is_accounted_for(key)
            };
            let unreserved = self.view.pods[uid].claims.keys().find(is_unreserved).cloned();
            if let Some(key) = unreserved {
                self.free_claim(*uid, &key, Undo::Allocation);
            }
        }
    }

    fn free_claim(&mut self, uid: Uuid, key: &ClaimKey, undo: Undo) {
        let pod = &self.view.pods[&uid];
        // kube-scheduler may be allocating the claims of a pod whose gates Berth has lifted.
        let is_left_to_berth = pod.scheduler != "default-scheduler" || pod.has_kueue_gate;
        if !(pod.is_ours && is_left_to_berth) || self.actions.is_in_flight(uid) {
            return;
        }
        let message = format!("the devices of its ResourceClaim {} were given back", key.name);
        let may_be_bound = pod.node.is_none() && !pod.is_placeholder;
        let void_bind = may_be_bound.then(|| pod.void_bind(uid, &message));
        let claims = vec![(key.clone(), undo)];
        let api = self.bridge.api.clone();
        self.actions.start_one(uid, async move {
            release_all(&api, uid, claims, void_bind).await.map(|()| ActionResult::RetryLater)
        });
    }
}
