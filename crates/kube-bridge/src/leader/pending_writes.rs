//! The writes to ResourceClaims that have been sent, and that the watch has yet to show.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use berth_manifest::dra::ClaimKey;
use berth_model::HashMap;
use berth_model::dra::ClaimAllocation;
use uuid::Uuid;

/// An API server gives up on a request after a minute.
const LANDS_WITHIN: Duration = Duration::from_secs(90);

pub struct PendingWrite {
    pub pod: Uuid,
    pub node: String,
    pub claim: ClaimAllocation,
    /// When the write was last known to be under way.
    pub active_at: Instant,
}

#[derive(Default)]
pub struct PendingWrites {
    by_claim: HashMap<ClaimKey, PendingWrite>,
    by_node: HashMap<String, BTreeSet<ClaimKey>>,
}

impl PendingWrites {
    pub fn get(&self, key: &ClaimKey) -> Option<&PendingWrite> {
        self.by_claim.get(key)
    }

    pub fn on_node(&self, node: &str) -> impl Iterator<Item = (&ClaimKey, &ClaimAllocation)> {
        self.by_node.get(node).into_iter().flatten().map(|key| (key, &self.by_claim[key].claim))
    }

    pub fn insert(&mut self, key: ClaimKey, write: PendingWrite) {
        self.remove(&key);
        self.by_node.entry(write.node.clone()).or_default().insert(key.clone());
        self.by_claim.insert(key, write);
    }

    pub fn remove(&mut self, key: &ClaimKey) {
        let Some(PendingWrite { node, .. }) = self.by_claim.remove(key) else { return };
        if self.by_node.get_mut(&node).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
            self.by_node.remove(&node);
        }
    }

    /// Forgets the claim's write, if it is the pod's.
    pub fn settle(&mut self, key: &ClaimKey, pod: Uuid) {
        if self.get(key).is_some_and(|write| write.pod == pod) {
            self.remove(key);
        }
    }

    /// Forgets the writes that got no answer, once they can no longer take effect.
    pub fn expire(&mut self, is_in_flight: impl Fn(Uuid) -> bool) {
        let mut expired = Vec::new();
        for (key, write) in &mut self.by_claim {
            if is_in_flight(write.pod) {
                write.active_at = Instant::now();
            } else if write.active_at.elapsed() > LANDS_WITHIN {
                expired.push(key.clone());
            }
        }
        expired.iter().for_each(|key| self.remove(key));
    }
}
