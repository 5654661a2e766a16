//! Placeholders: the pods that a suspended workload will have, which wait and are placed in their stead.
//!
//! A placeholder's UID follows from its workload's, so a new leader finds it in the ledger.

use std::collections::BTreeMap;

use berth_manifest::dra::ClaimReferences;
use berth_manifest::{items, text};
use berth_model::error::FieldError;
use berth_model::{HashSet, names};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::workloads::{PodSet, State, Workload};
use super::{OwnerRef, Pod, View};
use crate::slim;

/// An edit of the template's resources makes new placeholders, since the old ones' room would not do.
fn placeholder_uid(workload: Uuid, set: &PodSet, index: u32) -> Uuid {
    let resources: Value = berth_manifest::containers_of(&set.pod)
        .map(|container| container["resources"].clone())
        .collect();
    let claims = set.pod["spec"].get("resourceClaims").map(Value::to_string);
    let digest = Sha256::new()
        .chain_update(workload)
        .chain_update(index.to_be_bytes())
        .chain_update(&set.role)
        .chain_update(resources.to_string())
        .chain_update(text(&set.pod["metadata"]["annotations"][names::GPU_SHARES]))
        .chain_update(claims.unwrap_or_default())
        .finalize();
    Uuid::from_slice(&digest[..16]).expect("16 bytes")
}

impl View {
    /// A pod of one pod set, as admission would leave it.
    pub(super) fn placeholder_pod(
        &self,
        workload: &berth_manifest::Workload,
        position: usize,
    ) -> Result<Value, FieldError> {
        let source = workload.source;
        let mut pod = workload.pod(position, source.name())?;
        pod["metadata"]["ownerReferences"][0]["uid"] = source.object["metadata"]["uid"].clone();
        pod["metadata"]["annotations"][names::PLACEHOLDER_FOR] =
            format!("{}/{}", source.kind.kind, source.name()).into();
        pod["spec"]["schedulerName"] = names::SCHEDULER.into();
        // The claim of an ephemeral volume is made only for a pod.
        if let Some(Value::Array(volumes)) = pod["spec"].get_mut("volumes") {
            volumes.retain(|volume| volume["ephemeral"].is_null());
        }
        // Kubernetes tolerates the taint of a resource that a pod asks for, where it is set up to.
        let asks_for_cards = berth_manifest::containers_of(&pod)
            .any(|container| !container["resources"]["limits"][names::GPU].is_null());
        if asks_for_cards {
            let mut tolerations = items(&pod["spec"]["tolerations"]).to_vec();
            tolerations
                .push(json!({"key": names::GPU, "operator": "Exists", "effect": "NoSchedule"}));
            pod["spec"]["tolerations"] = tolerations.into();
        }
        let in_template = |error| workload.template_error(position, error);
        let mutation = berth_rules::admit(&pod, source.namespace(), &self.policies.rules, false)
            .map_err(in_template)?;
        json_patch::patch(&mut pod, &mutation.patch)
            .map_err(|error| in_template(FieldError::new("", error.to_string())))?;
        Ok(pod)
    }

    pub(super) fn update_placeholders(
        &mut self,
        uid: Uuid,
        workload: &mut Workload,
        before: Option<Workload>,
        is_stored: &dyn Fn(&Uuid) -> bool,
    ) {
        let state = workload.description.state;
        let (old, old_sets) = match before {
            // Its pods replace the placeholders that it was resumed with, and no more are made.
            Some(before) if state == State::Running => {
                workload.placeholders = before.placeholders;
                return;
            }
            Some(before) => (before.placeholders, before.description.pod_sets),
            None => (BTreeMap::new(), Vec::new()),
        };
        let is_waiting = state == State::Queued && workload.backs_off_until.is_none();
        let mut ended = self.take_ended_members(uid, is_stored);
        let has_live_pods = self.live_members(uid).next().is_some();
        let sets = workload.description.pod_sets.iter().enumerate();
        for (position, set) in sets.filter(|_| is_waiting || state == State::Running) {
            for index in 0..set.placeholders {
                let placeholder = placeholder_uid(uid, set, index);
                let exists = old.contains_key(&placeholder) || is_stored(&placeholder);
                if !exists {
                    // Each waits for a pod of the last run to end, and takes its place in line.
                    match ended.get_mut(&position).and_then(Vec::pop).filter(|_| is_waiting) {
                        Some(pod) => drop(self.workloads.predecessors.insert(placeholder, pod)),
                        None if is_waiting && !has_live_pods => {}
                        None => continue,
                    }
                }
                workload.placeholders.insert(placeholder, position);
                if !old.contains_key(&placeholder) || old_sets.get(position) != Some(set) {
                    let role =
                        (workload.description.pod_sets.len() > 1).then_some(set.role.as_str());
                    let prefix = format!("{}-{}", workload.kind.kind.to_lowercase(), workload.name);
                    let index = index.to_string();
                    let name = Vec::from_iter(
                        [prefix.as_str()].into_iter().chain(role).chain([index.as_str()]),
                    )
                    .join(".");
                    self.insert_placeholder((uid, workload), placeholder, name, set.pod.clone());
                }
            }
        }
        for placeholder in
            old.into_keys().filter(|placeholder| !workload.placeholders.contains_key(placeholder))
        {
            self.remove_placeholder(placeholder);
        }
    }

    /// The workload's pods that have finished or gone, but that the ledger still has, by pod set.
    fn take_ended_members(
        &mut self,
        workload: Uuid,
        is_stored: &dyn Fn(&Uuid) -> bool,
    ) -> BTreeMap<usize, Vec<Uuid>> {
        let mut ended = BTreeMap::<usize, Vec<Uuid>>::new();
        let Some(members) =
            self.workloads.members.get_mut(&workload).filter(|members| !members.is_empty())
        else {
            return ended;
        };
        let replaced: HashSet<&Uuid> = self.workloads.predecessors.values().collect();
        members.retain(|uid, position| {
            let pod = self.pods.get(uid);
            if pod.is_none_or(|pod| pod.outcome.is_some())
                && is_stored(uid)
                && !replaced.contains(uid)
            {
                ended.entry(*position).or_default().push(*uid);
            }
            pod.is_some()
        });
        ended
    }

    fn insert_placeholder(
        &mut self,
        (workload_uid, workload): (Uuid, &Workload),
        uid: Uuid,
        name: String,
        mut object: Value,
    ) {
        object["metadata"]["name"] = name.as_str().into();
        let owner = self.owners.live(workload_uid);
        let has_volume_claims =
            berth_manifest::RelatedObjects::volume_claims_of(&object).next().is_some();
        let pod = Pod {
            namespace: text(&object["metadata"]["namespace"]).to_owned(),
            name,
            version: owner.map(|owner| owner.first_version.clone()).unwrap_or_default(),
            created: workload.created.clone(),
            scheduler: names::SCHEDULER.to_owned(),
            is_ours: true,
            is_placeholder: true,
            has_volume_claims,
            claims: ClaimReferences::of(&object, &Value::Null),
            owner: OwnerRef::of(&object),
            manifest: slim::pod(object),
            ..Pod::default()
        };
        self.claims.replace_pod(uid, self.pods.get(&uid), Some(&pod));
        self.pods.insert(uid, pod);
        self.changed.pods.insert(uid);
    }

    /// The caller has taken it out of its workload.
    pub fn remove_placeholder(&mut self, uid: Uuid) {
        self.claims.replace_pod(uid, self.pods.remove(&uid).as_ref(), None);
        self.repelling.remove(&uid);
        self.changed.pods.insert(uid);
    }
}
