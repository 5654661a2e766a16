//! The volumes that other pods have attached, or are about to be given.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::constraints::NodeSelectorTerm;
use berth_model::inter_pod::{PodAttributes, Storage, VolumeSource};
use berth_model::node::NodeSpec;
use berth_model::{HashMap, HashSet};

use super::failure::{FilterFailure, rules_of};

/// The other pods' volumes that matter to one pod.
#[derive(Clone, Default)]
pub struct VolumeConflicts {
    /// By node, how many pods use each (driver, volume).
    volumes: HashMap<String, BTreeMap<(String, String), i64>>,
    /// By node, the volumes that preemptors will attach.
    reserved_volumes: HashMap<String, BTreeSet<(String, String)>>,
    /// By node, the pods that this pod cannot share a disk with.
    disk_conflicts: HashMap<String, i64>,
    exclusive_claim_users: i64,
}

impl VolumeConflicts {
    pub fn count(&mut self, ours: &Storage, theirs: &Storage, node: &NodeSpec, pods: i64) {
        for volume in theirs.attachments.iter().filter(|_| !ours.attachments.is_empty()) {
            *self
                .volumes
                .entry(node.name.clone())
                .or_default()
                .entry(volume.clone())
                .or_default() += pods;
        }
        self.count_clashes(ours, theirs, node, pods);
    }

    /// Counts a preemptor that has yet to start.
    pub fn count_reserved(&mut self, ours: &Storage, theirs: &Storage, node: &NodeSpec) {
        if !ours.attachments.is_empty() {
            let on_node = self.reserved_volumes.entry(node.name.clone()).or_default();
            on_node.extend(theirs.attachments.iter().cloned());
        }
        self.count_clashes(ours, theirs, node, 1);
    }

    fn count_clashes(&mut self, ours: &Storage, theirs: &Storage, node: &NodeSpec, pods: i64) {
        let clashes = |(disk, only_reads): &(String, bool)| {
            theirs.disks.iter().any(|(other, other_only_reads)| {
                other == disk && !(*only_reads && *other_only_reads)
            })
        };
        if ours.disks.iter().any(clashes) {
            *self.disk_conflicts.entry(node.name.clone()).or_default() += pods;
        }
        if ours.exclusive_claims.iter().any(|claim| theirs.exclusive_claims.contains(claim)) {
            self.exclusive_claim_users += pods;
        }
    }

    pub fn check(&self, ours: &Storage, node: &NodeSpec) -> Result<(), FilterFailure> {
        if self.exclusive_claim_users > 0 {
            return Err(FilterFailure::ExclusiveClaim);
        }
        if self.disk_conflicts.get(&node.name).is_some_and(|pods| *pods > 0) {
            return Err(FilterFailure::Disk);
        }
        for (driver, limit) in node.attach_limits.iter().filter(|_| !ours.attachments.is_empty()) {
            let is_of_driver = |(of_driver, _): &&(String, String)| of_driver == driver;
            let wanted: BTreeSet<_> = ours.attachments.iter().filter(is_of_driver).collect();
            let fits_beside =
                |others: &BTreeSet<_>| others.union(&wanted).count() <= others.len().max(*limit);
            let on_node = self.volumes.get(&node.name).into_iter().flatten();
            let in_use = on_node.filter(|(_, pods)| **pods > 0).map(|(volume, _)| volume);
            let mut attached: BTreeSet<_> = in_use.filter(is_of_driver).collect();
            if !fits_beside(&attached) {
                return Err(FilterFailure::AttachLimit);
            }
            // A second check, since sharing a preemptor's volume is free only once it is attached.
            if let Some(reserved) = self.reserved_volumes.get(&node.name) {
                attached.extend(reserved.iter().filter(is_of_driver));
                if !fits_beside(&attached) {
                    return Err(FilterFailure::AttachLimit);
                }
            }
        }
        Ok(())
    }
}

/// The nodes that can reach the volume of a claim.
#[derive(Clone)]
enum VolumeTopology {
    Existing(Vec<NodeSelectorTerm>),
    ProvisioningOn(String),
}

/// The volumes that the unbound claims of placed pods are assumed to get.
#[derive(Clone, Default)]
pub struct AssumedVolumes {
    taken: HashSet<String>,
    of_claim: HashMap<String, VolumeTopology>,
}

impl AssumedVolumes {
    pub fn take(&mut self, pod: &PodAttributes, node: &NodeSpec) {
        for claim in &rules_of(pod).storage.unbound {
            if self.of_claim.contains_key(&claim.claim) {
                continue;
            }
            let topology = match claim.source_on(node, |volume| self.taken.contains(volume)) {
                Some(VolumeSource::Volume(name, terms)) => {
                    self.taken.insert(name.to_owned());
                    VolumeTopology::Existing(terms.to_vec())
                }
                _ => VolumeTopology::ProvisioningOn(node.name.clone()),
            };
            self.of_claim.insert(claim.claim.clone(), topology);
        }
    }

    pub fn check(&self, ours: &Storage, node: &NodeSpec) -> Result<(), FilterFailure> {
        let mut chosen = Vec::new();
        let unmet = ours.unbound.iter().position(|claim| match self.of_claim.get(&claim.claim) {
            Some(VolumeTopology::Existing(terms)) => !NodeSelectorTerm::any_matches(terms, node),
            Some(VolumeTopology::ProvisioningOn(name)) => *name != node.name,
            None => {
                let source = claim.source_on(node, |volume| {
                    self.taken.contains(volume) || chosen.contains(&volume)
                });
                if let Some(VolumeSource::Volume(name, _)) = source {
                    chosen.push(name);
                }
                source.is_none()
            }
        });
        unmet.map_or(Ok(()), |position| Err(FilterFailure::NoVolume(position)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attaching(volumes: &[&str]) -> Storage {
        let attachment = |volume: &&str| ("driver".to_owned(), (*volume).to_owned());
        Storage { attachments: volumes.iter().map(attachment).collect(), ..Storage::default() }
    }

    #[test]
    fn a_pod_must_fit_the_attach_limit_both_now_and_beside_a_preemptor() {
        let node =
            NodeSpec { attach_limits: [("driver".to_owned(), 2)].into(), ..NodeSpec::default() };
        for (attached, reserved, wanted, fits) in [
            (&["a"][..], &[][..], "b", true),
            (&["a"], &["c"], "b", false),
            (&["a"], &["c"], "c", true),
            (&["a", "b"], &["c"], "a", true),
            (&["a", "b"], &["c"], "c", false),
        ] {
            let ours = attaching(&[wanted]);
            let mut conflicts = VolumeConflicts::default();
            conflicts.count(&ours, &attaching(attached), &node, 1);
            conflicts.count_reserved(&ours, &attaching(reserved), &node);
            let result = conflicts.check(&ours, &node);
            assert_eq!(result.is_ok(), fits, "{wanted} beside {attached:?} and {reserved:?}");
        }
    }
}
