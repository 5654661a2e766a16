//! What the bridge keeps true of objects that are not its own: Jobs' bindings, and nodes' labels.

use std::time::Duration;

use berth_kube::Call;
use berth_kube::resources::{BINDING, JOB, NODE};
use berth_ledger::{KubeletAgent, Result};
use berth_manifest::{KUEUE_QUEUE, decode_owner, items, text};
use berth_model::names;
use berth_rules::NodeGroup;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::term::{Every, Term};
use berth_kube::sources::SOURCES;

/// Marks a Job that Berth has resumed, so that suspending it later is honoured.
const RESUMED: &str = "berth.dev/resumed";
/// Where NVIDIA's feature discovery has set this, its labels are left as they are.
const DISCOVERED: &str = "nvidia.com/gpu.count";
const RESYNC_EVERY: Duration = Duration::from_secs(300);

pub struct Upkeep {
    pub has_new_inventory: bool,
    agents: Vec<KubeletAgent>,
    labelling: Every,
    resync: Every,
}

impl Default for Upkeep {
    fn default() -> Self {
        let mut resync = Every::new(RESYNC_EVERY);
        resync.is_due();
        Self {
            has_new_inventory: true,
            agents: Vec::new(),
            labelling: Every::new(Duration::from_secs(1)),
            resync,
        }
    }
}

impl Term<'_> {
    pub async fn keep_up(&mut self) -> Result<()> {
        for uid in self.view.owners.due_jobs.clone() {
            if self.keep_job(uid) {
                self.view.owners.due_jobs.remove(&uid);
            }
        }
        // The ledger gives up on an agent only when it is told of its node.
        if self.upkeep.resync.is_due() {
            self.view.changed.nodes.extend(self.view.nodes.keys().cloned());
        }
        if (self.upkeep.has_new_inventory || self.view.changed.labelling)
            && self.upkeep.labelling.is_due()
        {
            if self.upkeep.has_new_inventory {
                self.upkeep.agents = self.mirror.kubelet_agents().await?;
            }
            self.upkeep.has_new_inventory = false;
            self.view.changed.labelling = !(self.label_cards() & self.label_groups());
        }
        Ok(())
    }

    /// Whether all that it needs has been sent. If that fails, the next sweep finds out.
    fn keep_job(&mut self, uid: Uuid) -> bool {
        let Some(job) = self.view.owners.live_job(uid) else { return true };
        let (metadata, scheduler) =
            (&job["metadata"], text(&job["spec"]["template"]["spec"]["schedulerName"]));
        let (namespace, name) = (text(&metadata["namespace"]), text(&metadata["name"]));
        let is_ours = self.bridge.settings.kubernetes.routes.lead_to_berth(namespace, scheduler)
            || self.view.owners.in_use.contains(&uid);
        if !is_ours && metadata["labels"][names::QUEUE_LABEL].is_null() {
            return true;
        }
        if !self.scribe.has_room() {
            return false;
        }
        // Kueue's Jobs are written suspended, for their queue to resume.
        if is_ours
            && metadata["labels"][KUEUE_QUEUE].is_string()
            && metadata["annotations"][RESUMED].is_null()
        {
            let patch = json!({"metadata": {"uid": uid, "annotations": {RESUMED: "true"}}, "spec": {"suspend": false}});
            self.scribe.offer(Call::merge(JOB.path(namespace, name), patch));
        }
        let Ok((_, Some(binding))) = decode_owner(job, &self.view.surroundings) else {
            return true;
        };
        let mut wanted: Value = serde_json::from_str(binding.manifest.get()).unwrap_or_default();
        wanted["metadata"]["ownerReferences"][0]["uid"] = json!(uid);
        match self.view.catalog.declared(&binding.key) {
            None if self.view.is_served(BINDING) => {
                let frailty = frailty(&job["spec"], &wanted["spec"]);
                self.scribe.send(Call::create(BINDING.path(namespace, ""), wanted));
                let about = json!({"apiVersion": JOB.api_version, "kind": JOB.kind, "namespace": namespace, "name": name, "uid": uid});
                if let Some(message) = frailty {
                    self.scribe.warn(about.clone(), "FailsIfEvicted", message);
                }
                self.scribe.tell(
                    about,
                    "CreatedQueueBinding",
                    format!("Created QueueBinding {}", binding.key.name),
                );
            }
            Some(found)
                if items(&found.manifest["metadata"]["ownerReferences"])
                    .iter()
                    .any(|own| own["uid"] == json!(uid)) =>
            {
                let differs = |field: &&str| found.manifest["spec"][field] != wanted["spec"][field];
                let fields = ["queue", "minMember", "topology", "strategy", "replaceWithin"]
                    .into_iter()
                    .filter(differs);
                let spec: serde_json::Map<_, _> =
                    fields.map(|field| (field.to_owned(), wanted["spec"][field].clone())).collect();
                return spec.is_empty()
                    || self.scribe.offer(Call::merge(
                        BINDING.path(namespace, &binding.key.name),
                        json!({"spec": spec}),
                    ));
            }
            _ => {}
        }
        true
    }

    /// A pod can select only the labels that its kubelet sees too. Gives whether all were right.
    fn label_cards(&mut self) -> bool {
        let mut are_right = true;
        for KubeletAgent { node: name, labels } in &self.upkeep.agents {
            let Some(present) =
                self.view.nodes.get(name).map(|node| &node.manifest["metadata"]["labels"])
            else {
                continue;
            };
            let is_due = |key: &str, value: &str| {
                present[key]
                    .as_str()
                    .is_none_or(|own| own != value && present[DISCOVERED].is_null())
            };
            let due: berth_model::labels::Labels =
                labels.clone().into_iter().filter(|(key, value)| is_due(key, value)).collect();
            if !due.is_empty() {
                are_right = false;
                self.scribe
                    .offer(Call::merge(NODE.path("", name), json!({"metadata": {"labels": due}})));
            }
        }
        are_right
    }

    fn label_groups(&mut self) -> bool {
        // Groups that cannot be seen must not be taken to be gone.
        if !self.view.is_served(berth_kube::resources::NODE_GROUP)
            && self.view.node_groups.is_empty()
        {
            return true;
        }
        let nodes: Vec<&Value> = self.view.nodes.values().map(|node| &node.manifest).collect();
        let (mut groups, mut are_right) = (Vec::<NodeGroup>::new(), true);
        for ((name, source), object) in &self.view.node_groups {
            if groups.last().is_some_and(|last| last.name == *name) {
                continue;
            }
            let group = NodeGroup::read(name, &object["spec"]);
            let status = group.status(&nodes);
            if SOURCES[*source].is_berths() && status != object["status"] {
                are_right = false;
                self.scribe
                    .offer(Call::set_status(SOURCES[*source].resource.path("", name), status));
            }
            groups.push(group);
        }
        for ((name, node), patch) in
            self.view.nodes.iter().zip(berth_rules::node_patches(&groups, &nodes))
        {
            let Some(mut patch) = patch else { continue };
            are_right = false;
            patch["metadata"]["resourceVersion"] = node.version.as_str().into();
            self.scribe.offer(Call::merge(NODE.path("", name), patch));
        }
        are_right
    }
}

/// A gang is evicted whole, and Kubernetes counts each evicted pod of a Job as a failure.
fn frailty(job: &Value, binding: &Value) -> Option<String> {
    let (members, allowed) = (binding["minMember"].as_u64()?, job["backoffLimit"].as_u64()?);
    (members > allowed && job["podFailurePolicy"].is_null()).then(|| {
        format!(
            "one eviction of its gang of {members} would pass its backoffLimit of {allowed}, and fail it; \
             give it a podFailurePolicy that ignores the condition DisruptionTarget"
        )
    })
}
