//! Binds a placed pod, once its node's agent, its volumes and its ResourceClaims are ready.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_kube::resources::{POD, VOLUME, VOLUME_CLAIM};
use berth_kube::{Api, ApiError, Call};
use berth_manifest::{SELECTED_NODE, text};
use berth_model::inter_pod::{UnboundClaim, VolumeSource};
use berth_model::names::HOSTNAME_LABEL;
use berth_model::node::NodeSpec;
use berth_model::reason::Cause;
use berth_model::shape::Shape;
use berth_model::time::format_span;
use berth_model::{HashMap, HashSet, names};
use k8s_openapi::api::core::v1::{Binding, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::json;
use uuid::Uuid;

use super::Leader;
use super::cache::devices_annotation;
use super::claim_writes::ClaimState;
use crate::annotations::{ADOPTED, KEEP_POD, KUEUE_FINALIZER, KUEUE_GATES};
use crate::claim_calls::{are_reserved, reserve_all, set_extended_status};
use crate::pod_actions::ActionResult;
use crate::view::{Pod, gang_key, object_reference};

/// Provisioning a volume may take this many times `bind_deadline`.
const VOLUME_DEADLINE_FACTOR: u32 = 10;

pub struct PendingBind {
    pub uid: Uuid,
    /// The pause after the pod's last call has passed.
    pub is_due: bool,
}

enum Readiness {
    Ready,
    NeedsAgent,
    NeedsVolumes,
    NeedsClaims(ClaimState),
    /// The node is gone, or no longer suits the pod.
    NodeUnsuitable,
}

fn unbound_claims(shape: &Shape) -> &[UnboundClaim] {
    shape.attributes.inter_pod.as_ref().map_or(&[], |rules| &rules.storage.unbound)
}

/// The namespace and name of the pod's QueueBinding.
fn gang_of(pod: &Pod) -> Option<(String, String)> {
    Some((pod.namespace.clone(), pod.parsed.as_ref()?.queue_binding.clone()?))
}

impl Leader<'_> {
    fn shape_and_node(&self, uid: Uuid) -> Option<(&Shape, &NodeSpec)> {
        let shape = self.view.pods[&uid].parsed.as_ref()?.shape.as_deref()?;
        Some((shape, self.view.nodes.get(&self.cache.allocations[&uid].node)?.spec.as_ref()?))
    }

    fn readiness(&self, uid: Uuid) -> Readiness {
        let allocation = &self.cache.allocations[&uid];
        if !self.view.nodes.contains_key(&allocation.node) {
            return Readiness::NodeUnsuitable;
        }
        let Some((shape, node)) = self.shape_and_node(uid) else { return Readiness::NeedsVolumes };
        let claims = unbound_claims(shape);
        let claim_state = self.claim_state(uid, shape);
        if shape.constraints.check(node).is_err()
            || claims.iter().any(|claim| claim.source_on(node, |_| false).is_none())
        {
            Readiness::NodeUnsuitable
        } else if matches!(claim_state, ClaimState::Void(_)) {
            Readiness::NeedsClaims(claim_state)
        } else if shape.blocker.is_some() || !claims.is_empty() {
            Readiness::NeedsVolumes
        } else if allocation.node_has_agent && !allocation.is_acknowledged {
            Readiness::NeedsAgent
        } else if claim_state != ClaimState::Reserved {
            Readiness::NeedsClaims(claim_state)
        } else {
            Readiness::Ready
        }
    }

    /// Why the pod's placement must be abandoned, if it must.
    fn reason_to_abandon(&self, uid: Uuid, readiness: &Readiness) -> Option<String> {
        let deadline = self.bridge.settings.bind_deadline;
        let action = &self.actions.by_pod[&uid];
        let node = &self.cache.allocations[&uid].node;
        let waited = action.refused_since.unwrap_or(action.started_at).elapsed();
        let after = |limit: Duration, problem: String| {
            (waited > limit).then(|| format!("{problem}, for {}", format_span(limit.as_secs_f64())))
        };
        match readiness {
            Readiness::Ready => {
                let refusal = action.refusal.as_ref()?;
                after(deadline, format!("Kubernetes refused to bind a pod ({refusal})"))
            }
            Readiness::NeedsClaims(ClaimState::Void(why)) => Some(format!("{why}, on node {node}")),
            Readiness::NeedsClaims(ClaimState::Awaited(what)) => {
                after(deadline, (*what).to_owned())
            }
            Readiness::NeedsClaims(_) => {
                let refusal = action.refusal.as_ref()?;
                after(
                    deadline,
                    format!("Kubernetes refused to allocate a ResourceClaim ({refusal})"),
                )
            }
            Readiness::NeedsAgent => {
                after(deadline, format!("the agent of node {node} did not answer"))
            }
            Readiness::NeedsVolumes => after(
                deadline * VOLUME_DEADLINE_FACTOR,
                format!("a pod's volumes were not ready on node {node}"),
            ),
            Readiness::NodeUnsuitable => {
                Some(format!("node {node} is gone, or no longer suits the pod"))
            }
        }
    }

    /// No member of a gang is bound until all can be.
    pub(super) fn bind(&mut self, pods: Vec<PendingBind>) {
        let mut blocked_gangs: HashSet<_> = self
            .actions
            .preparing
            .iter()
            .filter_map(|uid| gang_of(self.view.pods.get(uid)?))
            .collect();
        let mut ready = Vec::new();
        for PendingBind { uid, is_due } in pods {
            let readiness = self.readiness(uid);
            let reason = self.reason_to_abandon(uid, &readiness);
            if (reason.is_some() || !matches!(readiness, Readiness::Ready))
                && let Some(gang) = gang_of(&self.view.pods[&uid])
            {
                blocked_gangs.insert(gang);
            }
            match (reason, readiness) {
                (Some(reason), _) => self.actions.ledger_writes.abandoned.push((uid, reason)),
                (None, Readiness::Ready) if is_due => ready.push(uid),
                (None, Readiness::NeedsClaims(ClaimState::Unwritten)) if is_due => {
                    match gang_of(&self.view.pods[&uid]) {
                        Some(_) => self.write_claims(uid),
                        None => ready.push(uid),
                    }
                }
                (None, Readiness::NeedsVolumes) if is_due => self.bind_volumes(uid),
                _ => {}
            }
        }
        ready.retain(|uid| {
            blocked_gangs.is_empty()
                || gang_of(&self.view.pods[uid]).is_none_or(|gang| !blocked_gangs.contains(&gang))
        });
        let mut may_bind = HashMap::default();
        ready.retain(|uid| {
            let workload = self.view.pods[uid].member_of().map(|member_of| member_of.workload);
            workload.is_none_or(|uid| {
                *may_bind.entry(uid).or_insert_with(|| self.may_bind_members(uid))
            })
        });
        ready.sort_by_cached_key(|uid| {
            (self.view.pods[uid].created.clone(), gang_of(&self.view.pods[uid]))
        });
        for uid in ready {
            self.send_bind(uid);
        }
    }

    /// An autoscaler takes a node full of shares for an idle one, and does not know that to move
    /// one member of a gang stops them all.
    fn must_stay_on_node(&self, pod: &Pod) -> bool {
        let shape = pod.parsed.as_ref().and_then(|parsed| parsed.shape.as_ref());
        let gang = gang_of(pod)
            .and_then(|(namespace, name)| self.view.catalog.gang(&gang_key(&namespace, &name)));
        shape.is_some_and(|shape| !shape.takes_whole_cards())
            || gang.is_some_and(|gang| gang.min_member > 1)
    }

    /// kube-scheduler may bind the pod first, once it has no gate. So the same write pins it to `node`.
    fn lift_kueue_gates(&self, uid: Uuid, node: &str) -> Call {
        let pod = &self.view.pods[&uid];
        let hostname =
            self.view.nodes[node].manifest["metadata"]["labels"][HOSTNAME_LABEL].as_str();
        let patch = json!({
            "metadata": {
                "uid": uid,
                "resourceVersion": pod.version,
                "annotations": {ADOPTED: "true"},
                "$deleteFromPrimitiveList/finalizers": [KUEUE_FINALIZER],
            },
            "spec": {
                "schedulingGates": KUEUE_GATES.map(|name| json!({"name": name, "$patch": "delete"})),
                "nodeSelector": {HOSTNAME_LABEL: hostname},
            },
        });
        Call::strategic_merge(POD.path(&pod.namespace, &pod.name), patch)
    }

    fn write_claims(&mut self, uid: Uuid) {
        let Some(claims) = self.begin_claim_writes(uid) else { return };
        let api = self.bridge.api.clone();
        self.actions.preparing.insert(uid);
        self.actions.start_one(uid, async move {
            Ok(reserve_all(&api, &claims).await.err().unwrap_or(ActionResult::ClaimsWritten))
        });
    }

    /// The Binding names the pod's `resourceVersion`, so any later write to the pod voids the bind.
    fn send_bind(&mut self, uid: Uuid) {
        let Some(claims) = self.begin_claim_writes(uid) else { return };
        let pod = &self.view.pods[&uid];
        let allocation = &self.cache.allocations[&uid];
        // Checking for unknown fields costs the API server a slower decoder.
        let path = pod.path("binding?fieldValidation=Ignore");
        let node = allocation.node.clone();
        let devices = devices_annotation(allocation);
        // An annotation that the pod's author wrote is overwritten, since a bound pod's is trusted.
        let annotation = devices.clone().or(pod.devices.as_ref().map(|_| "[]".to_owned()));
        let mut annotations =
            BTreeMap::from_iter(annotation.map(|value| (names::DEVICES.to_owned(), value)));
        if !pod.instructs_autoscalers && self.must_stay_on_node(pod) {
            annotations.extend(KEEP_POD.map(|(key, value)| (key.to_owned(), value.to_owned())));
        }
        let written_earlier = self.claims_written_earlier(uid, &claims);
        let extended = self.extended_status(uid);
        let status_path = pod.path("status");
        let lift_gates = pod.has_kueue_gate.then(|| self.lift_kueue_gates(uid, &node));
        let name = pod.name.clone();
        let mut version = pod.version.clone();
        let api = self.bridge.api.clone();
        self.actions.start_one(uid, async move {
            if let Err(failure) = reserve_all(&api, &claims).await {
                return Ok(failure);
            }
            if !are_reserved(&api, uid, &written_earlier).await? {
                return Ok(ActionResult::RetryLater);
            }
            if let Some(call) = lift_gates {
                version = api.version_after(&call).await?;
            }
            if let Some(extended) = extended {
                version = set_extended_status(&api, status_path, &version, extended).await?;
            }
            let binding = Binding {
                metadata: ObjectMeta {
                    name: Some(name),
                    uid: Some(uid.to_string()),
                    resource_version: Some(version),
                    annotations: Some(annotations).filter(|all| !all.is_empty()),
                    ..ObjectMeta::default()
                },
                target: ObjectReference {
                    kind: Some("Node".into()),
                    name: Some(node.clone()),
                    ..ObjectReference::default()
                },
            };
            let call = Call::create(path, binding);
            api.send(&call).await?;
            Ok(ActionResult::Bound { node, devices })
        });
    }

    /// Prebinds an existing volume to each of the pod's unbound claims, or asks for a new volume.
    fn bind_volumes(&mut self, uid: Uuid) {
        let Some((shape, node)) = self.shape_and_node(uid) else { return };
        let mut volumes = Vec::<(String, ObjectReference)>::new();
        let mut provision_requests = Vec::new();
        for unbound in unbound_claims(shape) {
            let (namespace, name) = unbound.claim.split_once('/').unwrap_or_default();
            let Some(claim) = self.view.related.get(VOLUME_CLAIM.kind, namespace, name) else {
                continue;
            };
            let claim_uid = text(&claim["metadata"]["uid"]);
            match unbound.source_on(node, |volume| volumes.iter().any(|(taken, _)| taken == volume))
            {
                Some(VolumeSource::Volume(volume, _)) => {
                    let reference = object_reference(VOLUME_CLAIM, namespace, name, claim_uid);
                    volumes.push((volume.to_owned(), reference));
                }
                Some(VolumeSource::Provision)
                    if claim["metadata"]["annotations"][SELECTED_NODE].is_null() =>
                {
                    let patch = json!({"metadata": {"uid": claim_uid, "annotations": {SELECTED_NODE: node.name}}});
                    provision_requests.push(Call::merge(VOLUME_CLAIM.path(namespace, name), patch));
                }
                _ => {}
            }
        }
        let pod = &self.view.pods[&uid];
        let message = format!("it is placed on node {}, and waits for its volumes", node.name);
        let mut calls = provision_requests;
        if pod.unscheduled_message.as_ref() != Some(&message) {
            calls.push(pod.mark_unscheduled(
                uid,
                &Cause::VolumeUnavailable.to_string(),
                &message,
                Some(&node.name),
            ));
        }
        let api = self.bridge.api.clone();
        self.actions.preparing.insert(uid);
        self.actions.start_one(uid, async move {
            for (volume, claim) in volumes {
                prebind_volume(&api, &volume, claim).await?;
            }
            for call in calls {
                api.send(&call).await?;
            }
            Ok(ActionResult::RetryLater)
        });
    }
}

/// Kubernetes' volume controller completes the binding. A volume that has a claim is left alone.
async fn prebind_volume(api: &Api, volume: &str, claim: ObjectReference) -> Result<(), ApiError> {
    let found = api.send(&Call::get(VOLUME.path("", volume))).await?;
    if !found["spec"]["claimRef"].is_null() {
        return Ok(());
    }
    let metadata = json!({
        "resourceVersion": text(&found["metadata"]["resourceVersion"]),
        "annotations": {"pv.kubernetes.io/bound-by-controller": "yes"},
    });
    let patch = json!({"metadata": metadata, "spec": {"claimRef": claim}});
    api.send(&Call::merge(VOLUME.path("", volume), patch)).await?;
    Ok(())
}
