//! Reconciles what Berth adds to other people's objects: workloads' QueueBindings, and nodes' labels.

use std::time::Duration;

use berth_kube::Call;
use berth_kube::resources::{BINDING, NODE};
use berth_ledger::{KubeletAgent, Result};
use berth_manifest::items;
use berth_model::HashMap;
use berth_rules::NodeGroup;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Leader;
use crate::conditions::{Condition, add_conditions};
use crate::interval::Interval;

/// The fields of a workload's QueueBinding that follow the workload.
const BINDING_FIELDS: [&str; 6] =
    ["queue", "minMember", "minPerRole", "topology", "strategy", "replaceWithin"];
/// NVIDIA's feature discovery sets this label. On such a node, existing labels are not overwritten.
const GPU_COUNT_LABEL: &str = "nvidia.com/gpu.count";
const NODE_RESYNC_INTERVAL: Duration = Duration::from_secs(300);

pub struct ReconcileState {
    pub has_new_inventory: bool,
    agents: Vec<KubeletAgent>,
    /// By workload, the problem that was last reported.
    problems: HashMap<Uuid, String>,
    label_interval: Interval,
    node_interval: Interval,
}

impl Default for ReconcileState {
    fn default() -> Self {
        Self {
            has_new_inventory: true,
            agents: Vec::new(),
            problems: HashMap::default(),
            label_interval: Interval::new(Duration::from_secs(1)),
            node_interval: Interval::delayed(NODE_RESYNC_INTERVAL),
        }
    }
}

impl Leader<'_> {
    pub(super) async fn reconcile_objects(&mut self) -> Result<()> {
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

    pub(super) fn reconcile_workloads(&mut self) {
        for uid in self.view.workloads.to_reconcile.clone() {
            if !self.writer.can_send() {
                break;
            }
            if self.reconcile_workload(uid) {
                self.view.workloads.to_reconcile.remove(&uid);
            }
        }
    }

    /// Returns whether every call that the workload needs was sent. The next sweep repeats a failed call.
    fn reconcile_workload(&mut self, uid: Uuid) -> bool {
        let Some((workload, owner)) =
            self.view.workloads.by_uid.get(&uid).zip(self.view.owners.live(uid))
        else {
            self.reconcile_state.problems.remove(&uid);
            return true;
        };
        let description = &workload.description;
        match &description.problem {
            Some(problem) if self.reconcile_state.problems.get(&uid) != Some(problem) => {
                self.writer.record_warning(workload.reference(uid), "NotAdmitted", problem.clone());
                self.reconcile_state.problems.insert(uid, problem.clone());
            }
            Some(_) => {}
            None => drop(self.reconcile_state.problems.remove(&uid)),
        }
        if description.needs_annotation
            && !description.needs_booking
            && !self.writer.try_send(workload.annotate_as_resumed(uid, &owner.version))
        {
            return false;
        }
        let Some(binding) = &description.binding else { return true };
        let mut wanted: Value = serde_json::from_str(binding.manifest.get()).unwrap_or_default();
        wanted["metadata"]["ownerReferences"][0]["uid"] = json!(uid);
        let Some(found) = self.view.catalog.declared(&binding.key) else {
            let call = Call::create(BINDING.path(&workload.namespace, ""), wanted);
            return !self.view.is_served(BINDING)
                || self.writer.try_send_all(binding.key.to_string(), vec![call]);
        };
        let is_owned = items(&found.manifest["metadata"]["ownerReferences"])
            .iter()
            .any(|owner| owner["uid"] == json!(uid));
        let differs = |field: &&str| found.manifest["spec"][field] != wanted["spec"][field];
        if !(is_owned && found.is_berth_crd() && BINDING_FIELDS.iter().any(differs)) {
            return true;
        }
        // A merge would keep the roles that are gone, so the changed fields are replaced whole.
        let mut spec = found.manifest["spec"].clone();
        for field in BINDING_FIELDS {
            spec[field] = wanted["spec"][field].clone();
        }
        self.writer
            .try_send(Call::set_spec(BINDING.path(&workload.namespace, &binding.key.name), spec))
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
        if !self.view.is_listed(berth_kube::resources::NODE_GROUP)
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
            let source = &self.view.sources[*source];
            let mut status = group.status(&nodes);
            let conditions = vec![Condition::ready(&status)];
            add_conditions(
                &mut status,
                &object["status"],
                &object["metadata"]["generation"],
                conditions,
            );
            if source.is_berth_crd() && status != object["status"] {
                are_current = false;
                self.writer.try_send(Call::set_status(source.resource.path("", name), status));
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
