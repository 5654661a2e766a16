//! Reconciles what Berth adds to other people's objects: Jobs' QueueBindings, and nodes' labels.

use std::time::Duration;

use berth_kube::Call;
use berth_kube::resources::{BINDING, JOB, NODE};
use berth_kube::sources::SOURCES;
use berth_ledger::{KubeletAgent, Result};
use berth_manifest::{KUEUE_QUEUE, decode_owner, items, text};
use berth_model::names;
use berth_rules::NodeGroup;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Leader;
use crate::interval::Interval;
use crate::view::object_reference;

/// Marks a Job that Berth has resumed, so that suspending it later is honoured.
const RESUMED: &str = "berth.dev/resumed";
/// NVIDIA's feature discovery sets this label. On such a node, existing labels are not overwritten.
const GPU_COUNT_LABEL: &str = "nvidia.com/gpu.count";
const NODE_RESYNC_INTERVAL: Duration = Duration::from_secs(300);

pub struct ReconcileState {
    pub has_new_inventory: bool,
    agents: Vec<KubeletAgent>,
    label_interval: Interval,
    node_interval: Interval,
}

impl Default for ReconcileState {
    fn default() -> Self {
        Self {
            has_new_inventory: true,
            agents: Vec::new(),
            label_interval: Interval::new(Duration::from_secs(1)),
            node_interval: Interval::delayed(NODE_RESYNC_INTERVAL),
        }
    }
}

impl Leader<'_> {
    pub(super) async fn reconcile_objects(&mut self) -> Result<()> {
        for uid in self.view.owners.due_jobs.clone() {
            if self.reconcile_job(uid) {
                self.view.owners.due_jobs.remove(&uid);
            }
        }
        // The ledger gives up on a silent agent only when the agent's node is stored again.
        if self.reconcile_state.node_interval.tick() {
            self.view.changed.nodes.extend(self.view.nodes.keys().cloned());
        }
        if (self.reconcile_state.has_new_inventory || self.view.changed.node_labels)
            && self.reconcile_state.label_interval.tick()
        {
            if self.reconcile_state.has_new_inventory {
                self.reconcile_state.agents = self.bridge.ledger.kubelet_agents().await?;
            }
            self.reconcile_state.has_new_inventory = false;
            let are_cards_labelled = self.label_cards();
            let are_node_groups_labelled = self.label_node_groups();
            self.view.changed.node_labels = !(are_cards_labelled && are_node_groups_labelled);
        }
        Ok(())
    }

    /// Returns whether every call that the Job needs was sent. The next sweep repeats a failed call.
    fn reconcile_job(&mut self, uid: Uuid) -> bool {
        let Some(job) = self.view.owners.live_job(uid) else { return true };
        let metadata = &job["metadata"];
        let namespace = text(&metadata["namespace"]);
        let name = text(&metadata["name"]);
        let scheduler = text(&job["spec"]["template"]["spec"]["schedulerName"]);
        let is_ours = self.bridge.settings.pod_routing.is_routed_to_berth(namespace, scheduler)
            || self.view.owners.in_use.contains(&uid);
        if !is_ours && metadata["labels"][names::QUEUE_LABEL].is_null() {
            return true;
        }
        if !self.writer.can_send() {
            return false;
        }
        // Kueue's Jobs are written suspended, for their queue to resume.
        if is_ours
            && metadata["labels"][KUEUE_QUEUE].is_string()
            && metadata["annotations"][RESUMED].is_null()
        {
            let patch = json!({"metadata": {"uid": uid, "annotations": {RESUMED: "true"}}, "spec": {"suspend": false}});
            self.writer.try_send(Call::merge(JOB.path(namespace, name), patch));
        }
        let Ok((_, Some(queue_binding))) = decode_owner(job, &self.view.related) else {
            return true;
        };
        let mut wanted: Value =
            serde_json::from_str(queue_binding.manifest.get()).unwrap_or_default();
        wanted["metadata"]["ownerReferences"][0]["uid"] = json!(uid);
        match self.view.catalog.declared(&queue_binding.key) {
            None if self.view.is_served(BINDING) => {
                let warning = backoff_limit_warning(&job["spec"], &wanted["spec"]);
                self.writer.send(Call::create(BINDING.path(namespace, ""), wanted));
                let reference = object_reference(JOB, namespace, name, &uid.to_string());
                if let Some(message) = warning {
                    self.writer.record_warning(reference.clone(), "FailsIfEvicted", message);
                }
                self.writer.record_normal(
                    reference,
                    "CreatedQueueBinding",
                    format!("Created QueueBinding {}", queue_binding.key.name),
                );
            }
            Some(found)
                if items(&found.manifest["metadata"]["ownerReferences"])
                    .iter()
                    .any(|owner| owner["uid"] == json!(uid)) =>
            {
                let differs = |field: &&str| found.manifest["spec"][field] != wanted["spec"][field];
                let fields = ["queue", "minMember", "topology", "strategy", "replaceWithin"]
                    .into_iter()
                    .filter(differs);
                let spec: serde_json::Map<_, _> =
                    fields.map(|field| (field.to_owned(), wanted["spec"][field].clone())).collect();
                return spec.is_empty()
                    || self.writer.try_send(Call::merge(
                        BINDING.path(namespace, &queue_binding.key.name),
                        json!({"spec": spec}),
                    ));
            }
            _ => {}
        }
        true
    }

    /// A pod can select only the labels that its kubelet sees too. Returns whether every node was
    /// already labelled.
    fn label_cards(&mut self) -> bool {
        let mut are_current = true;
        for KubeletAgent { node: name, labels } in &self.reconcile_state.agents {
            let Some(present) =
                self.view.nodes.get(name).map(|node| &node.manifest["metadata"]["labels"])
            else {
                continue;
            };
            let is_due = |key: &str, value: &str| {
                present[key]
                    .as_str()
                    .is_none_or(|current| current != value && present[GPU_COUNT_LABEL].is_null())
            };
            let due: berth_model::labels::Labels =
                labels.clone().into_iter().filter(|(key, value)| is_due(key, value)).collect();
            if !due.is_empty() {
                are_current = false;
                self.writer.try_send(Call::merge(
                    NODE.path("", name),
                    json!({"metadata": {"labels": due}}),
                ));
            }
        }
        are_current
    }

    /// Returns whether every node and every group's status was already current.
    fn label_node_groups(&mut self) -> bool {
        // Groups that cannot be listed must not be treated as deleted.
        if !self.view.is_served(berth_kube::resources::NODE_GROUP)
            && self.view.node_groups.is_empty()
        {
            return true;
        }
        let nodes: Vec<&Value> = self.view.nodes.values().map(|node| &node.manifest).collect();
        let mut groups = Vec::<NodeGroup>::new();
        let mut are_current = true;
        for ((name, source), object) in &self.view.node_groups {
            if groups.last().is_some_and(|last| last.name == *name) {
                continue;
            }
            let group = NodeGroup::read(name, &object["spec"]);
            let status = group.status(&nodes);
            if SOURCES[*source].is_berth_crd() && status != object["status"] {
                are_current = false;
                self.writer
                    .try_send(Call::set_status(SOURCES[*source].resource.path("", name), status));
            }
            groups.push(group);
        }
        for ((name, node), patch) in
            self.view.nodes.iter().zip(berth_rules::node_patches(&groups, &nodes))
        {
            let Some(mut patch) = patch else { continue };
            are_current = false;
            patch["metadata"]["resourceVersion"] = node.version.as_str().into();
            self.writer.try_send(Call::merge(NODE.path("", name), patch));
        }
        are_current
    }
}

/// A gang is evicted whole, and Kubernetes counts each evicted pod of a Job as a failure.
fn backoff_limit_warning(job: &Value, queue_binding: &Value) -> Option<String> {
    let members = queue_binding["minMember"].as_u64()?;
    let allowed = job["backoffLimit"].as_u64()?;
    (members > allowed && job["podFailurePolicy"].is_null()).then(|| {
        format!(
            "one eviction of its gang of {members} would pass its backoffLimit of {allowed}, and fail it; \
             give it a podFailurePolicy that ignores the condition DisruptionTarget"
        )
    })
}
