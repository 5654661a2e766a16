//! The volumes that other pods have attached, or are about to be given.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::constraints::NodeSelectorTerm;
use berth_model::inter_pod::{PodAttributes, Storage, VolumeSource};
use berth_model::node::NodeSpec;
use berth_model::{HashMap, HashSet};

use super::outlook::{Objection, manners_of};

/// As they bear on one pod.
#[derive(Clone, Default)]
pub struct Attached {
    /// By node, how many pods use each (driver, volume).
    volumes: HashMap<String, BTreeMap<(String, String), i64>>,
    /// By node, the pods that it cannot share a disk with.
    disk_holders: HashMap<String, i64>,
    claim_holders: i64,
}

impl Attached {
    pub fn count(&mut self, own: &Storage, theirs: &Storage, node: &NodeSpec, pods: i64) {
        for volume in theirs.attachments.iter().filter(|_| !own.attachments.is_empty()) {
            *self
                .volumes
                .entry(node.name.clone())
                .or_default()
                .entry(volume.clone())
                .or_default() += pods;
        }
        let clashes = |(disk, only_reads): &(String, bool)| {
            theirs.disks.iter().any(|(other, too)| other == disk && !(*only_reads && *too))
        };
        if own.disks.iter().any(clashes) {
            *self.disk_holders.entry(node.name.clone()).or_default() += pods;
        }
        if own.exclusive_claims.iter().any(|claim| theirs.exclusive_claims.contains(claim)) {
            self.claim_holders += pods;
        }
    }

    pub fn judge(&self, own: &Storage, node: &NodeSpec) -> Result<(), Objection> {
        if self.claim_holders > 0 {
            return Err(Objection::SoleClaim);
        }
        if self.disk_holders.get(&node.name).is_some_and(|pods| *pods > 0) {
            return Err(Objection::Disk);
        }
        for (driver, limit) in node.attach_limits.iter().filter(|_| !own.attachments.is_empty()) {
            let there = self.volumes.get(&node.name).into_iter().flatten();
            let there = there.filter(|((own, _), pods)| own == driver && **pods > 0);
            let mut all: BTreeSet<_> = there.map(|(volume, _)| volume).collect();
            let before = all.len();
            all.extend(own.attachments.iter().filter(|(own, _)| own == driver));
            if all.len() > before.max(*limit) {
                return Err(Objection::AttachLimit);
            }
        }
        Ok(())
    }
}

#[derive(Clone)]
enum Whereabouts {
    Within(Vec<NodeSelectorTerm>),
    BeingMadeOn(String),
}

/// What the unbound claims of placed pods will get.
#[derive(Clone, Default)]
pub struct Supplies {
    taken: HashSet<String>,
    of_claim: HashMap<String, Whereabouts>,
}

impl Supplies {
    pub fn take(&mut self, pod: &PodAttributes, node: &NodeSpec) {
        for claim in &manners_of(pod).storage.unbound {
            if self.of_claim.contains_key(&claim.claim) {
                continue;
            }
            let whereabouts = match claim.supply(node, |volume| self.taken.contains(volume)) {
                Some(VolumeSource::Volume(name, terms)) => {
                    self.taken.insert(name.to_owned());
                    Whereabouts::Within(terms.to_vec())
                }
                _ => Whereabouts::BeingMadeOn(node.name.clone()),
            };
            self.of_claim.insert(claim.claim.clone(), whereabouts);
        }
    }

    pub fn judge(&self, own: &Storage, node: &NodeSpec) -> Result<(), Objection> {
        let mut chosen = Vec::new();
        let unmet = own.unbound.iter().position(|claim| match self.of_claim.get(&claim.claim) {
            Some(Whereabouts::Within(terms)) => !NodeSelectorTerm::any_matches(terms, node),
            Some(Whereabouts::BeingMadeOn(name)) => *name != node.name,
            None => {
                let supply =
                    claim.supply(node, |own| self.taken.contains(own) || chosen.contains(&own));
                if let Some(VolumeSource::Volume(name, _)) = supply {
                    chosen.push(name);
                }
                supply.is_none()
            }
        });
        unmet.map_or(Ok(()), |at| Err(Objection::NoVolume(at)))
    }
}
