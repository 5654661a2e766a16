//! Pods, as seen and as Berth understands them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_ledger::MirroredPod;
use berth_manifest::{Around, Decoded, Said, Surroundings, decode, decode_owner, items, text};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::error::FieldError;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::node_info::is_device_id;
use berth_model::object::{Object, Spec};
use berth_model::pod::{LaneId, Outcome, PodDraft};
use berth_model::prebound::NamedCard;
use berth_model::reason::{Cause, Reason};
use berth_model::run::sanitize;
use berth_model::shape::Shape;
use berth_model::names;
use serde_json::Value;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{Node, OwnerRef, View};
use crate::slim;

pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub version: String,
    pub created: String,
    pub manifest: String,
    pub node: Option<String>,
    /// Its `berth.dev/devices` annotation.
    pub devices: Option<String>,
    pub outcome: Option<Outcome>,
    pub is_terminating: bool,
    pub is_ours: bool,
    pub has_claims: bool,
    pub owner: Option<OwnerRef>,
    /// Its `PodScheduled` condition, while that is false.
    pub condition: Option<Box<Value>>,
    pub understood: Option<Understood>,
    /// When Kubernetes last refused to evict it. It is no victim while this is set.
    pub refused_at: Option<Instant>,
}

pub struct Understood {
    pub lane: LaneId,
    pub binding: Option<String>,
    /// Kept only while it has no node, or lacks something.
    pub shape: Option<Arc<Shape>>,
}

impl Pod {
    fn named_cards(&self) -> Vec<NamedCard> {
        let annotation = self.devices.as_deref().filter(|_| self.is_ours && self.node.is_some());
        let mut named: Vec<NamedCard> =
            annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        named.retain(|card| is_device_id(&card.id));
        named
    }

    pub fn reference(&self, uid: Uuid) -> Value {
        serde_json::json!({"apiVersion": "v1", "kind": "Pod", "namespace": self.namespace, "name": self.name, "uid": uid})
    }

    pub fn path(&self, subresource: &str) -> String {
        format!("{}/{subresource}", berth_kube::resources::POD.path(&self.namespace, &self.name))
    }
}

impl View {
    /// Another scheduler's pod counts only once it has a node.
    pub(super) fn take_pod(&mut self, uid: Uuid, object: Option<Value>) {
        let mut before = self.pods.remove(&uid);
        let pod = object.and_then(|object| {
            let (metadata, given) =
                (&object["metadata"], |value: &Value| value.as_str().map(str::to_owned));
            let is_ours =
                self.takes_all_pods || object["spec"]["schedulerName"] == names::SCHEDULER;
            // News from before a bind can come after the bind's answer.
            let (node, devices) = match (given(&object["spec"]["nodeName"]), &before) {
                (None, Some(before)) => (before.node.clone(), before.devices.clone()),
                // Its containers keep their cards, whatever is done to the annotation.
                (node, Some(before)) if before.node.is_some() => (node, before.devices.clone()),
                (node, _) => (node, given(&metadata["annotations"][names::DEVICES])),
            };
            let is_terminating = metadata["deletionTimestamp"].is_string();
            let is_unscheduled =
                |own: &&Value| own["type"] == "PodScheduled" && own["status"] == "False";
            (node.is_some() || is_ours && !is_terminating).then_some(())?;
            let has_claims = Surroundings::claims_of(&object).next().is_some();
            Some(Pod {
                namespace: text(&metadata["namespace"]).to_owned(),
                name: text(&metadata["name"]).to_owned(),
                version: text(&metadata["resourceVersion"]).to_owned(),
                created: text(&metadata["creationTimestamp"]).to_owned(),
                outcome: Outcome::of_phase(text(&object["status"]["phase"])),
                has_claims,
                owner: OwnerRef::of(&object).filter(|_| is_ours),
                condition: items(&object["status"]["conditions"])
                    .iter()
                    .find(is_unscheduled)
                    .cloned()
                    .map(Box::new),
                understood: before.as_mut().and_then(|before| before.understood.take()),
                refused_at: before.as_ref().and_then(|before| before.refused_at),
                node,
                devices,
                is_terminating,
                is_ours,
                manifest: slim::pod(object),
            })
        });
        if let Some(before) = &before
            && pod.as_ref().is_none_or(|pod| pod.outcome.is_some())
        {
            self.quotas.release(&before.namespace, uid);
        }
        fn gist(pod: &Pod) -> impl PartialEq {
            (&pod.manifest, &pod.node, pod.outcome, pod.is_terminating)
        }
        if before.as_ref().map(gist) != pod.as_ref().map(gist) {
            self.changed.pods.insert(uid);
        }
        self.changed.has_writes.extend((before.is_some() || pod.is_some()).then_some(uid));
        self.pods.extend(pod.map(|pod| (uid, pod)));
    }

    /// The ledger has this already, so it need not be told, but for a budget that now covers the pod.
    pub fn note_bound(&mut self, uid: Uuid, node: String, devices: Option<String>) {
        let Some(pod) = self.pods.get_mut(&uid).filter(|pod| pod.node.is_none()) else { return };
        (pod.node, pod.devices) = (Some(node), devices);
        pod.understood.iter_mut().for_each(|own| own.shape = None);
        self.changed.pods.extend(self.surroundings.has_budgets_in(&pod.namespace).then_some(uid));
    }

    /// With the warnings for a pod that is new and waits. `None` while its owners are being fetched.
    pub fn read_pod(&mut self, uid: Uuid) -> Option<(MirroredPod, Vec<FieldError>)> {
        let pod = self.pods.get_mut(&uid)?;
        let parsed = || serde_json::from_str::<Value>(&pod.manifest).unwrap_or_default();
        let Some(owners) = self.owners.objects(&pod.namespace, pod.owner.as_ref()) else {
            // A pod that runs is charged meanwhile, or one that waits could take its part of the quota.
            let runs = pod.node.is_some() && pod.outcome.is_none();
            if runs && self.quotas.bounds(&pod.namespace) {
                let (draft, ..) = read(pod, parsed(), &[], &self.surroundings).ok()?;
                let micros = most_gpu_micros(&draft.shape, &self.nodes);
                self.quotas.charge(&pod.namespace, uid, micros, true);
            }
            return None;
        };
        let manifest = parsed();
        let applied = text(&manifest["metadata"]["annotations"][names::APPLIED_RULES])
            .split(',')
            .filter(|own| !own.is_empty());
        let applied = applied.map(sanitize).collect();
        let (mut draft, mut notes) = match read(pod, manifest, &owners, &self.surroundings) {
            Ok((draft, implied, notes)) => {
                let own = implied
                    .iter()
                    .find(|binding| pod.is_ours && draft.binding() == Some(&binding.key.name));
                own.into_iter().for_each(|binding| self.catalog.imply(binding));
                (draft, notes)
            }
            Err(fault) => (unreadable(pod, &fault, &self.surroundings), Vec::new()),
        };
        if !pod.is_ours {
            (draft.binding, Arc::make_mut(&mut draft.shape).preemption.non_preemptible) = (None, true);
        }
        (draft.node, draft.named_cards, draft.outcome) =
            (pod.node.clone(), pod.named_cards(), pod.outcome);
        draft.assignment.applied = applied;
        if self.quotas.bounds(&pod.namespace) && pod.outcome.is_none() {
            let micros = most_gpu_micros(&draft.shape, &self.nodes);
            if let Some(reason) =
                self.quotas.charge(&pod.namespace, uid, micros, pod.node.is_some())
            {
                Arc::make_mut(&mut draft.shape).blocker.get_or_insert(reason);
            }
        }

        let lane = draft.lane(&pod.namespace).id;
        let shape =
            (pod.node.is_none() || draft.shape.blocker.is_some()).then(|| draft.shape.clone());
        let is_new = pod
            .understood
            .replace(Understood { lane, binding: draft.binding.clone(), shape })
            .is_none();
        notes.retain(|note| {
            is_new
                && pod.node.is_none()
                && !note.field.is_empty()
                && !note.cause.starts_with("unknown field")
        });
        let rest = format!(
            "{:?}",
            (
                pod.outcome,
                pod.is_terminating,
                draft.priority,
                &draft.priority_class,
                draft.duration_millis
            )
        );
        let digest = Sha256::new()
            .chain_update(&pod.manifest)
            .chain_update(lane.0)
            .chain_update(rest)
            .finalize();
        let mirrored = MirroredPod {
            uid,
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            manifest: pod.manifest.clone(),
            draft,
            is_terminating: pod.is_terminating,
            digest: Uuid::from_slice(&digest[..16]).expect("16 bytes"),
        };
        Some((mirrored, notes))
    }
}

/// A share that names memory is the largest part of the cluster's smallest card.
fn most_gpu_micros(shape: &Shape, nodes: &BTreeMap<String, Node>) -> i128 {
    let whole = i128::from(shape.cards.iter().map(|ask| ask.count).sum::<u32>()) * MICROS_PER_GPU;
    if shape.takes_whole_cards() {
        return shape.gpu_micros_on(Shape::VAST_CARD_MIB);
    }
    let card_mib = |node: &Node| {
        text(&node.manifest["metadata"]["labels"][names::GPU_MEMORY_LABEL]).parse().ok()
    };
    let smallest = nodes.values().filter_map(card_mib).filter(|mib| *mib > 0).min();
    shape.gpu_micros_on(smallest.unwrap_or(1)).min(whole)
}

fn draft_of(Decoded { object, .. }: Decoded) -> PodDraft {
    match object.spec {
        Spec::Pod(draft) => draft,
        _ => unreachable!("its kind is Pod"),
    }
}

/// With the bindings that it and its owners describe.
fn read(
    pod: &Pod,
    manifest: Value,
    owners: &[&Value],
    surroundings: &Surroundings,
) -> Result<(PodDraft, Vec<Object>, Vec<FieldError>), FieldError> {
    let (mut inherited, mut implied) = (Said::default(), Vec::new());
    for owner in owners {
        let whose = |fault: FieldError| {
            FieldError::new(
                "",
                format!("its {} {}: {fault}", text(&owner["kind"]), owner["metadata"]["name"]),
            )
        };
        let (said, binding) = decode_owner(owner, surroundings).map_err(whose)?;
        inherited.inherit(&said);
        implied.extend(binding);
    }
    let guard = match pod.refused_at {
        Some(_) => Some(DisruptionBudget { budget: format!("{}/(refused)", pod.namespace), allowed: 0 }),
        None => {
            (pod.is_ours && pod.node.is_some()).then(|| surroundings.guard(&manifest)).flatten()
        }
    };
    let amend = |around: &mut Around| {
        around.inherit_first(inherited);
        around.guard = guard;
    };
    let mut decoded = decode(0, manifest, surroundings, amend).map_err(|refusal| refusal.fault)?;
    let (own, notes) = (decoded.implied.take(), std::mem::take(&mut decoded.notes));
    Ok((draft_of(decoded), own.into_iter().chain(implied).collect(), notes))
}

/// It waits, and says why. If it runs already, it is charged all that can be made out.
fn unreadable(pod: &Pod, fault: &FieldError, surroundings: &Surroundings) -> PodDraft {
    let bare = slim::bare_pod(serde_json::from_str(&pod.manifest).unwrap_or_default());
    let mut draft = decode(0, bare, surroundings, |_| {}).map(draft_of).unwrap_or_default();
    let shape = Arc::make_mut(&mut draft.shape);
    Arc::make_mut(&mut shape.resources).set(names::PODS, 1);
    shape.blocker =
        Some(Reason::new(Cause::NotAdmitted, sanitize(&format!("Berth cannot read it: {fault}"))));
    draft
}
