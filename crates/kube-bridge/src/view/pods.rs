//! Pods, as the watch shows them.

use std::sync::Arc;
use std::time::Instant;

use berth_kube::Call;
use berth_kube::resources::POD;
use berth_manifest::dra::ClaimReferences;
use berth_manifest::{RelatedObjects, items, text};
use berth_model::names;
use berth_model::node_info::is_device_id;
use berth_model::pod::{LaneId, Outcome};
use berth_model::prebound::NamedCard;
use berth_model::shape::Shape;
use k8s_openapi::api::core::v1::{ObjectReference, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{OwnerRef, View, object_reference};
use crate::annotations::{ADOPTED, JOB_TRACKING_FINALIZER, KEEP_POD, KUEUE_GATES};
use crate::slim;

/// A pod that has not gone this long after its grace period is likely on a node that is lost.
const OVERDUE_AFTER: SignedDuration = SignedDuration::from_secs(60);

#[derive(Default)]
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
    /// When its grace period ends, if it is terminating.
    pub deleted_at: Option<Timestamp>,
    pub scheduler: String,
    /// Berth is the pod's scheduler, or has taken the pod over.
    pub is_ours: bool,
    /// Kubernetes has no such pod. It stands for one that a suspended workload will have.
    pub is_placeholder: bool,
    pub has_kueue_gate: bool,
    pub has_job_finalizer: bool,
    /// The pod says itself whether autoscalers may evict it.
    pub instructs_autoscalers: bool,
    pub has_volume_claims: bool,
    pub claims: ClaimReferences,
    pub owner: Option<OwnerRef>,
    /// The message of the `PodScheduled` condition, while that condition is false.
    pub unscheduled_message: Option<String>,
    pub nominated_node: Option<String>,
    pub parsed: Option<ParsedPod>,
    /// When Kubernetes last refused to evict the pod. The pod is not a victim while this is set.
    pub eviction_refused_at: Option<Instant>,
}

pub struct ParsedPod {
    pub lane: LaneId,
    pub queue: String,
    pub priority: i32,
    /// The gang that the pod names, even if the pod is another scheduler's.
    pub queue_binding: Option<String>,
    pub member_of: Option<Membership>,
    /// Kept only while the pod has no node, or has a blocker.
    pub shape: Option<Arc<Shape>>,
}

/// A pod's workload, and the position of its pod set there.
#[derive(Clone, Copy)]
pub struct Membership {
    pub workload: Uuid,
    pub pod_set: usize,
}

impl Pod {
    pub fn is_terminating(&self) -> bool {
        self.deleted_at.is_some()
    }

    /// Whether the pod runs, or may yet.
    pub fn is_live(&self) -> bool {
        self.outcome.is_none()
            && self.deleted_at.is_none_or(|at| Timestamp::now().duration_since(at) < OVERDUE_AFTER)
    }

    pub fn member_of(&self) -> Option<Membership> {
        self.parsed.as_ref()?.member_of
    }

    pub(super) fn named_cards(&self) -> Vec<NamedCard> {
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

    /// Sets `PodScheduled` to false. The call fails if the pod has changed since the watch showed it,
    /// so a bound pod is never touched.
    pub fn mark_unscheduled(
        &self,
        uid: Uuid,
        reason: &str,
        message: &str,
        nominated_node: Option<&str>,
    ) -> Call {
        let patch = self.unscheduled_patch(uid, reason, message, nominated_node);
        Call::strategic_merge(self.path("status"), patch)
    }

    /// Changes the pod's version, so that a bind which is still in flight fails.
    pub fn void_bind(&self, uid: Uuid, message: &str) -> Call {
        let mut patch = self.unscheduled_patch(uid, "Returned", message, None);
        if self.claims.extended().is_some() {
            patch["status"]["extendedResourceClaimStatus"] = Value::Null;
        }
        Call::strategic_merge(self.path("status"), patch)
    }

    fn unscheduled_patch(
        &self,
        uid: Uuid,
        reason: &str,
        message: &str,
        nominated_node: Option<&str>,
    ) -> Value {
        let condition = PodCondition {
            type_: "PodScheduled".into(),
            status: "False".into(),
            reason: Some(reason.into()),
            message: Some(message.into()),
            last_transition_time: self
                .unscheduled_message
                .is_none()
                .then(|| Time(Timestamp::now())),
            ..PodCondition::default()
        };
        let metadata = json!({"uid": uid, "resourceVersion": self.version});
        let status = json!({"conditions": [condition], "nominatedNodeName": nominated_node});
        json!({"metadata": metadata, "status": status})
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
        let member_of = before.as_ref().and_then(Pod::member_of);
        self.gated_elsewhere.remove(&uid);
        let pod = object.and_then(|object| self.pod_from(uid, object, before.as_mut()));
        if let Some(member_of) =
            member_of.filter(|_| pod.as_ref().is_none_or(|pod| pod.outcome.is_some()))
        {
            self.member_ended(member_of.workload, uid, pod.is_none());
        }
        if let Some(before) = &before
            && pod.as_ref().is_none_or(|pod| pod.outcome.is_some())
        {
            self.quotas.release(&before.namespace, uid);
            self.repelling.remove(&uid);
        }
        self.claims.replace_pod(uid, before.as_ref(), pod.as_ref());
        fn stored_fields(pod: &Pod) -> impl PartialEq {
            (&pod.manifest, &pod.claims, &pod.node, pod.outcome, pod.is_terminating())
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
    fn pod_from(&mut self, uid: Uuid, object: Value, before: Option<&mut Pod>) -> Option<Pod> {
        let metadata = &object["metadata"];
        let string = |value: &Value| value.as_str().map(str::to_owned);
        let namespace = text(&metadata["namespace"]);
        let scheduler = text(&object["spec"]["schedulerName"]);
        let owner = OwnerRef::of(&object);
        let gates = items(&object["spec"]["schedulingGates"]);
        let has_kueue_gate = gates.iter().any(|gate| KUEUE_GATES.contains(&text(&gate["name"])));
        // kube-scheduler binds a pod of the default scheduler, unless a gate keeps it.
        let is_left_to_berth = scheduler != "default-scheduler"
            || has_kueue_gate
            || metadata["annotations"][ADOPTED].is_string();
        let is_of_node = owner
            .as_ref()
            .is_some_and(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
        let is_ours = self.schedules_all_pods
            || scheduler == names::SCHEDULER
            || (is_left_to_berth && !is_of_node && self.routes(namespace, scheduler))
            || before.as_ref().is_some_and(|before| before.is_ours);
        let (node, devices) = match (string(&object["spec"]["nodeName"]), &before) {
            // A watch event from before a bind can arrive after the bind's response.
            (None, Some(before)) => (before.node.clone(), before.devices.clone()),
            // A bound pod's containers keep their cards, whatever is done to the annotation.
            (node, Some(before)) if before.node.is_some() => (node, before.devices.clone()),
            // The webhook guards the annotation only on the pods that name Berth.
            (node, _) if scheduler != names::SCHEDULER => (node, None),
            (node, _) => (node, string(&metadata["annotations"][names::DEVICES])),
        };
        let deleted_at =
            metadata["deletionTimestamp"].as_str().map(|time| time.parse().unwrap_or_default());
        if node.is_none() && (!is_ours || deleted_at.is_some()) {
            if has_kueue_gate && deleted_at.is_none() {
                self.gated_elsewhere.insert(uid, object);
            }
            return None;
        }
        let unscheduled_message = items(&object["status"]["conditions"])
            .iter()
            .find(|condition| condition["type"] == "PodScheduled" && condition["status"] == "False")
            .map(|condition| text(&condition["message"]).to_owned());
        let has_volume_claims = RelatedObjects::volume_claims_of(&object).next().is_some();
        Some(Pod {
            namespace: namespace.to_owned(),
            name: text(&metadata["name"]).to_owned(),
            version: text(&metadata["resourceVersion"]).to_owned(),
            created: text(&metadata["creationTimestamp"]).to_owned(),
            outcome: Outcome::of_phase(text(&object["status"]["phase"])),
            has_volume_claims,
            claims: ClaimReferences::of(&object, &object["status"]),
            owner: owner.filter(|_| is_ours || !is_of_node),
            scheduler: scheduler.to_owned(),
            is_placeholder: false,
            has_kueue_gate,
            has_job_finalizer: items(&metadata["finalizers"])
                .iter()
                .any(|name| name == JOB_TRACKING_FINALIZER),
            instructs_autoscalers: KEEP_POD
                .iter()
                .any(|(key, _)| metadata["annotations"][key].is_string()),
            nominated_node: string(&object["status"]["nominatedNodeName"]),
            unscheduled_message,
            eviction_refused_at: before.as_ref().and_then(|before| before.eviction_refused_at),
            parsed: before.and_then(|before| before.parsed.take()),
            node,
            devices,
            deleted_at,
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
}
