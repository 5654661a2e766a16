//! For each kind of pod with claims, what it would cost on each node. A class does not record its
//! nodes' devices, so each node is searched, and searched again only once it has changed.

use std::sync::Arc;

use berth_model::HashMap;
use berth_model::claim_fit::DeviceRank;
use berth_model::shape::{FitKey, Shape};

/// About 24 MB. Past this the scores start again, which costs time but changes no answer.
const ENTRIES_MAX: usize = 250_000;

/// Field order is the ranking: the lowest wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct DeviceScore {
    pub rank: DeviceRank,
    pub cost: i64,
    /// Of nodes that the policy holds equal, the fullest is taken.
    pub free_gpu_milli: u32,
}

#[derive(Clone, Copy)]
pub struct Scored {
    /// See [`crate::cluster::Cluster::revision_of`].
    pub revision: u64,
    /// `None` if the pod does not fit.
    pub score: Option<DeviceScore>,
}

#[derive(Default)]
pub struct DeviceScores(HashMap<FitKey, Vec<Option<Scored>>>);

impl DeviceScores {
    /// By the node's position. None of the pod's shared claims may be booked anywhere.
    pub fn of(&mut self, shape: &Shape, nodes: usize) -> &mut [Option<Scored>] {
        if self.0.len() * nodes > ENTRIES_MAX {
            self.0.clear();
        }
        // Until a claim is booked, which claim it is makes no difference.
        let mut anonymous = shape.clone();
        let is_shared = shape.claims.iter().any(|it| it.unallocated_shared().next().is_some());
        if let Some(claims) = anonymous.claims.as_mut().filter(|_| is_shared) {
            for claim in &mut Arc::make_mut(claims).claims {
                claim.shared.take_if(|_| claim.allocated.is_none());
            }
        }
        self.0.entry(anonymous.fit_key()).or_insert_with(|| vec![None; nodes])
    }
}
