//! Pods, as the watch shows them and as Berth parses them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_kube::resources::POD;
use berth_manifest::{
    Decoded, Metadata, PodContext, RelatedObjects, decode, decode_owner, items, text,
};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::error::FieldError;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::names;
use berth_model::node_info::is_device_id;
use berth_model::object::{Object, Spec};
use berth_model::pod::{LaneId, Outcome, PodDraft};
use berth_model::prebound::NamedCard;
use berth_model::reason::{Cause, Reason};
use berth_model::run::sanitize;
use berth_model::shape::Shape;
use berth_submission::MirroredPod;
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::Value;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{Node, OwnerRef, View, object_reference};
use crate::slim;

pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub version: String,
    pub created: String,
    pub manifest: String,
    pub node: Option<String>,
    /// The `berth.dev/devices` annotation.
    pub devices: Option<String>,
    pub outcome: Option<Outcome>,
    pub is_terminating: bool,
    /// Berth is the pod's scheduler.
    pub is_ours: bool,
    pub has_volume_claims: bool,
    pub owner: Option<OwnerRef>,
    /// The message of the `PodScheduled` condition, while that condition is false.
    pub unscheduled_message: Option<String>,
    pub parsed: Option<ParsedPod>,
    /// When Kubernetes last refused to evict the pod. The pod is not a victim while this is set.
    pub eviction_refused_at: Option<Instant>,
}

pub struct ParsedPod {
    pub lane: LaneId,
    pub queue_binding: Option<String>,
    /// Kept only while the pod has no node, or has a blocker.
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

    pub fn reference(&self, uid: Uuid) -> ObjectReference {
        object_reference(POD, &self.namespace, &self.name, &uid.to_string())
    }

    pub fn path(&self, subresource: &str) -> String {
        format!("{}/{subresource}", POD.path(&self.namespace, &self.name))
    }
}

/// A card of a running pod that the kubelet reports as unhealthy.
fn unhealthy_card(pod: &Value) -> Option<&str> {
    let status = Some(&pod["status"]).filter(|status| status["phase"] == "Running")?;
    let containers = items(&status["containerStatuses"]).iter();
    let resources = containers.flat_map(|container| items(&container["allocatedResourcesStatus"]));
    let mut cards = resources
        .filter(|resource| resource["name"] == names::GPU)
        .flat_map(|resource| items(&resource["resources"]));
    cards.find(|card| card["health"] == "Unhealthy")?["resourceID"].as_str()
}

impl View {
    /// `object` is `None` for a deletion.
    pub(super) fn apply_pod(&mut self, uid: Uuid, object: Option<Value>) {
        let mut before = self.pods.remove(&uid);
        if let Some(card) = object.as_ref().and_then(unhealthy_card) {
            self.changed.unhealthy_cards.insert(uid, card.to_owned());
        }
        let pod = object.and_then(|object| self.pod_from(object, before.as_mut()));
        if let Some(before) = &before
            && pod.as_ref().is_none_or(|pod| pod.outcome.is_some())
        {
            self.quotas.release(&before.namespace, uid);
        }
        fn stored_fields(pod: &Pod) -> impl PartialEq {
            (&pod.manifest, &pod.node, pod.outcome, pod.is_terminating)
        }
        if before.as_ref().map(stored_fields) != pod.as_ref().map(stored_fields) {
            self.changed.pods.insert(uid);
        }
        if before.is_some() || pod.is_some() {
            self.changed.pods_to_check.insert(uid);
        }
        if let Some(pod) = pod {
            self.pods.insert(uid, pod);
        }
    }

    /// `None` for an unbound pod that is another scheduler's, or is terminating.
    fn pod_from(&self, object: Value, before: Option<&mut Pod>) -> Option<Pod> {
        let metadata = &object["metadata"];
        let string = |value: &Value| value.as_str().map(str::to_owned);
        let is_ours =
            self.schedules_all_pods || object["spec"]["schedulerName"] == names::SCHEDULER;
        let (node, devices) = match (string(&object["spec"]["nodeName"]), &before) {
            // A watch event from before a bind can arrive after the bind's response.
            (None, Some(before)) => (before.node.clone(), before.devices.clone()),
            // A bound pod's containers keep their cards, whatever is done to the annotation.
            (node, Some(before)) if before.node.is_some() => (node, before.devices.clone()),
            (node, _) => (node, string(&metadata["annotations"][names::DEVICES])),
        };
        let is_terminating = metadata["deletionTimestamp"].is_string();
        if node.is_none() && (!is_ours || is_terminating) {
            return None;
        }
        let unscheduled_message = items(&object["status"]["conditions"])
            .iter()
            .find(|condition| condition["type"] == "PodScheduled" && condition["status"] == "False")
            .map(|condition| text(&condition["message"]).to_owned());
        let has_volume_claims = RelatedObjects::volume_claims_of(&object).next().is_some();
        Some(Pod {
            namespace: text(&metadata["namespace"]).to_owned(),
            name: text(&metadata["name"]).to_owned(),
            version: text(&metadata["resourceVersion"]).to_owned(),
            created: text(&metadata["creationTimestamp"]).to_owned(),
            outcome: Outcome::of_phase(text(&object["status"]["phase"])),
            has_volume_claims,
            owner: OwnerRef::of(&object).filter(|_| is_ours),
            unscheduled_message,
            eviction_refused_at: before.as_ref().and_then(|before| before.eviction_refused_at),
            parsed: before.and_then(|before| before.parsed.take()),
            node,
            devices,
            is_terminating,
            is_ours,
            manifest: slim::pod(object),
        })
    }

    /// Records a successful bind. The ledger already has the allocation, so the pod is stored again
    /// only if a disruption budget may now cover it.
    pub fn mark_bound(&mut self, uid: Uuid, node: String, devices: Option<String>) {
        let Some(pod) = self.pods.get_mut(&uid).filter(|pod| pod.node.is_none()) else { return };
        pod.node = Some(node);
        pod.devices = devices;
        if let Some(parsed) = &mut pod.parsed {
            parsed.shape = None;
        }
        if self.related.has_budgets_in(&pod.namespace) {
            self.changed.pods.insert(uid);
        }
    }

    /// Also returns the warnings for a new, unbound pod. `None` while the pod's owners are being fetched.
    pub fn parse_pod(&mut self, uid: Uuid) -> Option<(MirroredPod, Vec<FieldError>)> {
        let pod = self.pods.get_mut(&uid)?;
        let manifest = || serde_json::from_str::<Value>(&pod.manifest).unwrap_or_default();
        let Some(owners) = self.owners.objects(&pod.namespace, pod.owner.as_ref()) else {
            // A running pod is charged meanwhile, or a pending pod could take its part of the quota.
            let is_running = pod.node.is_some() && pod.outcome.is_none();
            if is_running && self.quotas.has_limit(&pod.namespace) {
                let decoded = decode_pod(pod, manifest(), &[], &self.related).ok()?;
                let micros = most_gpu_micros(&decoded.draft.shape, &self.nodes);
                self.quotas.charge(&pod.namespace, uid, micros, true);
            }
            return None;
        };
        let manifest = manifest();
        let applied_rules = text(&manifest["metadata"]["annotations"][names::APPLIED_RULES])
            .split(',')
            .filter(|rule| !rule.is_empty())
            .map(sanitize)
            .collect();
        let DecodedPod { mut draft, implied_queue_bindings, mut warnings } =
            decode_pod(pod, manifest, &owners, &self.related).unwrap_or_else(|error| DecodedPod {
                draft: unparsable_draft(pod, &error, &self.related),
                implied_queue_bindings: Vec::new(),
                warnings: Vec::new(),
            });
        if !pod.is_ours {
            draft.binding = None;
            Arc::make_mut(&mut draft.shape).preemption.non_preemptible = true;
        } else if let Some(binding) =
            implied_queue_bindings.iter().find(|binding| draft.binding() == Some(&binding.key.name))
        {
            self.catalog.imply(binding);
        }
        draft.node = pod.node.clone();
        draft.named_cards = pod.named_cards();
        draft.outcome = pod.outcome;
        draft.assignment.applied = applied_rules;
        if self.quotas.has_limit(&pod.namespace) && pod.outcome.is_none() {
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
        let is_new = pod.parsed.is_none();
        pod.parsed = Some(ParsedPod { lane, queue_binding: draft.binding.clone(), shape });
        warnings.retain(|warning| {
            is_new
                && pod.node.is_none()
                && !warning.field.is_empty()
                && !warning.cause.starts_with("unknown field")
        });
        let mirrored = MirroredPod {
            uid,
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            manifest: pod.manifest.clone(),
            digest: digest(pod, &draft, lane),
            draft,
            is_terminating: pod.is_terminating,
        };
        Some((mirrored, warnings))
    }
}

/// Covers all that the ledger stores of a pod. Digests are stored too, so a change to this text
/// makes the next leader rewrite every pod.
fn digest(pod: &Pod, draft: &PodDraft, lane: LaneId) -> Uuid {
    let duration_millis = draft.duration.map(|duration| duration.as_millis());
    let rest = format!(
        "{:?}",
        (pod.outcome, pod.is_terminating, draft.priority, &draft.priority_class, duration_millis)
    );
    let digest = Sha256::new()
        .chain_update(&pod.manifest)
        .chain_update(lane.0)
        .chain_update(rest)
        .finalize();
    Uuid::from_slice(&digest[..16]).expect("16 bytes")
}

/// The most GPU that the pod could be charged. A share given as memory is the largest fraction on
/// the cluster's smallest card.
fn most_gpu_micros(shape: &Shape, nodes: &BTreeMap<String, Node>) -> i128 {
    let whole =
        i128::from(shape.cards.iter().map(|request| request.count).sum::<u32>()) * MICROS_PER_GPU;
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

struct DecodedPod {
    draft: PodDraft,
    /// The QueueBindings that the pod and its owners imply, nearest first.
    implied_queue_bindings: Vec<Object>,
    warnings: Vec<FieldError>,
}

fn decode_pod(
    pod: &Pod,
    manifest: Value,
    owners: &[&Value],
    related: &RelatedObjects,
) -> Result<DecodedPod, FieldError> {
    let mut inherited = Metadata::default();
    let mut owner_queue_bindings = Vec::new();
    for owner in owners {
        let in_owner = |error: FieldError| {
            FieldError::new(
                "",
                format!("its {} {}: {error}", text(&owner["kind"]), owner["metadata"]["name"]),
            )
        };
        let (metadata, binding) = decode_owner(owner, related).map_err(in_owner)?;
        inherited.inherit(&metadata);
        if let Some(binding) = binding {
            owner_queue_bindings.push(binding);
        }
    }
    let disruption_budget = if pod.eviction_refused_at.is_some() {
        Some(DisruptionBudget { budget: format!("{}/(refused)", pod.namespace), allowed: 0 })
    } else if pod.is_ours && pod.node.is_some() {
        related.disruption_budget(&manifest)
    } else {
        None
    };
    let amend = |context: &mut PodContext| {
        context.inherit_from_owner(inherited);
        context.disruption_budget = disruption_budget;
    };
    let mut decoded = decode(0, manifest, related, amend).map_err(|refusal| refusal.error)?;
    Ok(DecodedPod {
        implied_queue_bindings: decoded
            .implied_binding
            .take()
            .into_iter()
            .chain(owner_queue_bindings)
            .collect(),
        warnings: std::mem::take(&mut decoded.warnings),
        draft: draft_of(decoded),
    })
}

/// A pod that cannot be parsed stays pending, with the error as its reason. If the pod is already
/// running, it is charged for the resources that can be read.
fn unparsable_draft(pod: &Pod, error: &FieldError, related: &RelatedObjects) -> PodDraft {
    let bare = slim::bare_pod(serde_json::from_str(&pod.manifest).unwrap_or_default());
    let mut draft = decode(0, bare, related, |_| {}).map(draft_of).unwrap_or_default();
    let shape = Arc::make_mut(&mut draft.shape);
    Arc::make_mut(&mut shape.resources).set(names::PODS, 1);
    shape.blocker =
        Some(Reason::new(Cause::NotAdmitted, sanitize(&format!("Berth cannot read it: {error}"))));
    draft
}
