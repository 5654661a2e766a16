//! A pod as the ledger stores it, with what its owners and its queue add.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_manifest::{Decoded, PodContext, RelatedObjects, binding_object, decode, text};
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::error::FieldError;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::names;
use berth_model::object::{Object, Spec};
use berth_model::pod::{LaneId, PodDraft};
use berth_model::reason::{Cause, Reason};
use berth_model::shape::Shape;
use berth_model::text::sanitize;
use berth_submission::MirroredPod;
use serde_json::Value;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::catalog::gang_key;
use super::inheritance::Inheritance;
use super::pods::{Membership, ParsedPod};
use super::{Node, Pod, View};
use crate::slim;

#[derive(Default)]
struct DecodedPod {
    draft: PodDraft,
    /// The QueueBinding that the pod or its workload implies, if the pod names it.
    implied_binding: Option<Object>,
    /// The topology that the pod's workload requires.
    required_topology: Option<String>,
    member_of: Option<Membership>,
    is_adopted: bool,
    warnings: Vec<FieldError>,
}

impl View {
    /// Also returns the warnings for a new, unbound pod. `None` while the pod's owners are being fetched.
    pub fn parse_pod(&mut self, uid: Uuid) -> Option<(MirroredPod, Vec<FieldError>)> {
        let pod = self.pods.get(&uid)?;
        let manifest = serde_json::from_str::<Value>(&pod.manifest).unwrap_or_default();
        if !self.owners.are_known(&pod.namespace, pod.owner.as_ref(), pod.is_ours) {
            // A running pod is charged meanwhile, or a pending pod could take its part of the quota.
            let is_running = pod.node.is_some() && pod.outcome.is_none();
            if is_running && self.quotas.has_limit(&pod.namespace) {
                let decoded = self.decode_pod(uid, manifest, Inheritance::default()).ok()?;
                let micros = most_gpu_micros(&decoded.draft.shape, &self.nodes);
                self.quotas.charge(&pod.namespace, uid, micros, true);
            }
            return None;
        }
        let applied_rules = text(&manifest["metadata"]["annotations"][names::APPLIED_RULES])
            .split(',')
            .filter(|rule| !rule.is_empty())
            .map(sanitize)
            .collect();
        let decoded = self
            .inheritance(pod, &manifest["metadata"]["labels"])
            .and_then(|inheritance| self.decode_pod(uid, manifest, inheritance));
        let DecodedPod {
            mut draft,
            implied_binding,
            required_topology,
            member_of,
            is_adopted,
            mut warnings,
        } = decoded.unwrap_or_else(|error| DecodedPod {
            draft: unparsable_draft(pod, &error, &self.related),
            member_of: pod.member_of(),
            ..DecodedPod::default()
        });
        draft.node = pod.node.clone();
        draft.outcome = pod.outcome;
        draft.assignment.applied = applied_rules;
        let is_ours = pod.is_ours || is_adopted;
        if let Some(binding) = implied_binding.as_ref().filter(|_| is_ours) {
            self.catalog.imply(binding);
        }
        let priority = self.apply_queue(&pod.namespace, &mut draft, implied_binding.as_ref());
        if let Some(level) = required_topology.filter(|_| pod.node.is_none()) {
            self.require_topology(&pod.namespace, &mut draft, &level);
        }
        let queue_binding = draft.binding.clone();
        if !is_ours {
            draft.binding = None;
            Arc::make_mut(&mut draft.shape).preemption.non_preemptible = true;
        }
        if self.quotas.has_limit(&pod.namespace) && pod.outcome.is_none() && !pod.is_placeholder {
            let micros = most_gpu_micros(&draft.shape, &self.nodes);
            if let Some(reason) =
                self.quotas.charge(&pod.namespace, uid, micros, pod.node.is_some())
            {
                Arc::make_mut(&mut draft.shape).blocker.get_or_insert(reason);
            }
        }
        if let Some(member_of) = member_of.filter(|_| is_ours && !pod.is_placeholder) {
            self.workloads
                .members
                .entry(member_of.workload)
                .or_default()
                .insert(uid, member_of.pod_set);
        }

        let pod = self.pods.get_mut(&uid)?;
        pod.is_ours = is_ours;
        draft.named_cards = pod.named_cards();
        let lane = draft.lane(&pod.namespace).id;
        let is_new = pod.parsed.is_none();
        let attributes = &draft.shape.attributes;
        let repels =
            attributes.inter_pod.as_ref().is_some_and(|rules| !rules.anti_affinity.is_empty());
        if repels && pod.outcome.is_none() {
            self.repelling.insert(uid, attributes.clone());
        } else {
            self.repelling.remove(&uid);
        }
        pod.parsed = Some(ParsedPod {
            lane,
            queue: draft.queue().to_owned(),
            priority,
            queue_binding,
            member_of,
            shape: (pod.node.is_none() || draft.shape.blocker.is_some())
                .then(|| draft.shape.clone()),
        });
        warnings.retain(|warning| {
            is_new
                && pod.node.is_none()
                && !pod.is_placeholder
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
            is_terminating: pod.is_terminating(),
            predecessor: None,
        };
        Some((mirrored, warnings))
    }

    /// Gives the pod the queue of its gang, and what follows from that queue and from its class.
    /// Returns the priority that it waits with.
    fn apply_queue(&self, namespace: &str, draft: &mut PodDraft, implied: Option<&Object>) -> i32 {
        let policies = &self.policies.catalog;
        let key = draft.binding().map(|name| gang_key(namespace, name));
        let gang = key.as_ref().and_then(|key| self.catalog.gang(key)).or(match implied {
            Some(Object { spec: Spec::Binding(binding), .. }) => Some(binding),
            _ => None,
        });
        let named = gang.map_or(draft.queue(), |gang| &gang.queue);
        let queue = policies.queue_behind(namespace, named).unwrap_or(named).to_owned();
        if queue != draft.queue() {
            draft.queue = Some(queue.clone());
        }
        policies.apply_flavors(&queue, draft);
        policies.apply_class(draft);
        if draft.node.is_none() && key.is_some_and(|key| self.awaits_enqueueing(&key)) {
            let message =
                format!("queue \"{queue}\" cannot yet take the minResources of its PodGroup");
            Arc::make_mut(&mut draft.shape)
                .blocker
                .get_or_insert(Reason::new(Cause::QueueLimit, message));
        }
        let of_gang = gang.and_then(|gang| policies.binding_priority(gang).ok().flatten());
        of_gang.or(draft.priority).unwrap_or_else(|| policies.pod_priority(draft).unwrap_or(0))
    }

    /// A pod may name a gang other than its workload's, and that gang decides where it runs.
    fn require_topology(&self, namespace: &str, draft: &mut PodDraft, level: &str) {
        let Some(name) = draft.binding() else { return };
        let gang = self.catalog.gang(&gang_key(namespace, name));
        if gang.is_some_and(|gang| gang.topology.required.as_deref() == Some(level)) {
            return;
        }
        let message = format!(
            "its workload must stay within one {level}, and its gang {name} does not require that"
        );
        Arc::make_mut(&mut draft.shape)
            .blocker
            .get_or_insert(Reason::new(Cause::UnsupportedConstraint, message));
    }

    fn decode_pod(
        &self,
        uid: Uuid,
        manifest: Value,
        inheritance: Inheritance,
    ) -> Result<DecodedPod, FieldError> {
        let pod = &self.pods[&uid];
        let Inheritance { metadata, binding, member_of, is_admitted_by_berth } = inheritance;
        let is_adopted = is_admitted_by_berth && self.routes(&pod.namespace, &pod.scheduler);
        let disruption_budget = if pod.eviction_refused_at.is_some() {
            Some(DisruptionBudget { budget: format!("{}/(refused)", pod.namespace), allowed: 0 })
        } else if (pod.is_ours || is_adopted) && pod.node.is_some() {
            self.related.disruption_budget(&manifest)
        } else {
            None
        };
        let claims = self.resolve_claims((uid, pod), &manifest, is_admitted_by_berth);
        let amend = |context: &mut PodContext| {
            context.claims = claims;
            context.inherit_from_owner(metadata);
            context.disruption_budget = disruption_budget;
        };
        let mut decoded =
            decode(0, manifest, &self.related, amend).map_err(|refusal| refusal.error)?;
        let required_topology =
            binding.as_ref().and_then(|binding| binding.spec.topology.required.clone());
        let of_workload = binding.map(|binding| binding_object(0, &pod.namespace, binding));
        let mut implied = decoded.implied_binding.take().into_iter().chain(of_workload);
        let warnings = std::mem::take(&mut decoded.warnings);
        let draft = draft_of(decoded);
        let implied_binding = implied.find(|binding| draft.binding() == Some(&binding.key.name));
        Ok(DecodedPod {
            draft,
            implied_binding,
            required_topology,
            member_of,
            is_adopted,
            warnings,
        })
    }
}

/// Covers all that the ledger stores of a pod. Digests are stored too, so a change to this text
/// makes the next leader rewrite every pod.
fn digest(pod: &Pod, draft: &PodDraft, lane: LaneId) -> Uuid {
    let duration_millis = draft.duration.map(|duration| duration.as_millis());
    let rest = format!(
        "{:?}",
        (pod.outcome, pod.is_terminating(), draft.priority, &draft.priority_class, duration_millis)
    );
    let digest = Sha256::new()
        .chain_update(&pod.manifest)
        .chain_update(lane.0)
        .chain_update(rest)
        .finalize();
    Uuid::from_slice(&digest[..16]).expect("16 bytes")
}

/// The most GPU that the pod could be charged. A share given as memory is the largest fraction on
/// the cluster's smallest card. A ResourceQuota counts claims under their classes' names, not here.
fn most_gpu_micros(shape: &Shape, nodes: &BTreeMap<String, Node>) -> i128 {
    let requested_on = |mib| shape.gpu_micros_on(mib) - shape.least_claimed(names::GPU);
    let whole =
        i128::from(shape.cards.iter().map(|request| request.count).sum::<u32>()) * MICROS_PER_GPU;
    if shape.takes_whole_cards() {
        return requested_on(Shape::VAST_CARD_MIB);
    }
    let smallest = nodes.values().filter_map(Node::card_mib).min();
    requested_on(smallest.unwrap_or(1)).min(whole)
}

fn draft_of(Decoded { object, .. }: Decoded) -> PodDraft {
    match object.spec {
        Spec::Pod(draft) => draft,
        _ => unreachable!("its kind is Pod"),
    }
}

/// A pod that cannot be parsed stays pending, with the error as its reason. If the pod is already
/// running, it is charged for the resources that can be read.
fn unparsable_draft(pod: &Pod, error: &FieldError, related: &RelatedObjects) -> PodDraft {
    let bare = slim::bare_pod(serde_json::from_str(&pod.manifest).unwrap_or_default());
    let mut draft = decode(0, bare, related, |_| {}).map(draft_of).unwrap_or_default();
    if let Some(node) = &pod.node {
        draft.allocated_claims = related.devices.allocated(&pod.claims, node);
    }
    let shape = Arc::make_mut(&mut draft.shape);
    Arc::make_mut(&mut shape.resources).set(names::PODS, 1);
    shape.blocker =
        Some(Reason::new(Cause::NotAdmitted, sanitize(&format!("Berth cannot read it: {error}"))));
    draft
}
