//! Asks Cluster Autoscaler for the nodes of a whole workload, which has no pods for it to see.

use berth_kube::Call;
use berth_kube::resources::{POD_TEMPLATE, PROVISIONING_REQUEST};
use berth_manifest::{items, text};
use berth_model::HashMap;
use berth_model::object::{Kind, ObjectKey};
use berth_model::reason::{Cause, Reason};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use uuid::Uuid;

use super::Leader;
use crate::view::{State, Workload};

const PREFIX: &str = "berth-";
/// The autoscaler takes up one request in each of its rounds.
const OPEN_REQUESTS_MAX: usize = 100;
const RETRY_AFTER: SignedDuration = SignedDuration::from_secs(60);

/// The condition with which the autoscaler has given the request up.
fn failure(request: &Value) -> Option<&Value> {
    items(&request["status"]["conditions"]).iter().find(|condition| {
        condition["status"] == "True"
            && ["Failed", "BookingExpired", "CapacityRevoked"].contains(&text(&condition["type"]))
    })
}

fn deletion(namespace: &str, name: &str, request: &Value) -> Vec<Call> {
    let templates =
        items(&request["spec"]["podSets"]).iter().map(|set| text(&set["podTemplateRef"]["name"]));
    // A tenant may have written the request, and must not have others' templates deleted.
    let templates = templates.filter(|template| template.starts_with(name));
    let paths = templates.map(|template| POD_TEMPLATE.path(namespace, template));
    paths
        .chain([PROVISIONING_REQUEST.path(namespace, name)])
        .map(|path| Call::delete(path, json!({})))
        .collect()
}

impl Leader<'_> {
    /// `waits` has the reason of each queued workload.
    pub(super) fn request_nodes(&mut self, waits: &HashMap<Uuid, &Reason>) {
        let class = self.bridge.settings.provisioning_class.as_deref();
        let mut open = 0;
        for ((namespace, name), request) in &self.view.provisioning_requests {
            let Some(uid) = name.strip_prefix(PREFIX).and_then(|uid| uid.parse().ok()) else {
                continue;
            };
            if request["metadata"]["deletionTimestamp"].is_string() {
                continue;
            }
            let workload = self
                .view
                .workloads
                .by_uid
                .get(&uid)
                .filter(|workload| workload.namespace == *namespace);
            // A reason can be missing for a moment, as when a node has come.
            let is_wanted = class.is_some()
                && workload.is_some_and(|workload| workload.description.state == State::Queued)
                && waits.get(&uid).is_none_or(|reason| {
                    self.admission.needs_nodes.contains(&uid) || reason.cause == Cause::Queued
                });
            open += usize::from(is_wanted);
            let failure = failure(request).filter(|condition| {
                let since = text(&condition["lastTransitionTime"]).parse().unwrap_or_default();
                Timestamp::now().duration_since(since) > RETRY_AFTER
            });
            if (!is_wanted || failure.is_some())
                && self
                    .writer
                    .try_send_all(format!("{namespace}/{name}"), deletion(namespace, name, request))
                && let Some((condition, workload)) = failure.zip(workload)
            {
                let message = format!(
                    "the autoscaler gave up, and is asked again: {}",
                    text(&condition["message"])
                );
                self.writer.record_warning(workload.reference(uid), "FailedScaleUp", message);
            }
        }
        let Some(class) = class.filter(|_| self.view.is_listed(PROVISIONING_REQUEST)) else {
            return;
        };
        let mut due: Vec<(Uuid, &Workload)> = self
            .admission
            .needs_nodes
            .iter()
            .map(|uid| (*uid, &self.view.workloads.by_uid[uid]))
            .collect();
        due.retain(|(uid, workload)| {
            !self
                .view
                .provisioning_requests
                .contains_key(&(workload.namespace.clone(), format!("{PREFIX}{uid}")))
        });
        due.sort_by_key(|(_, workload)| {
            let pod = workload.placeholders.keys().next().and_then(|uid| self.view.pods.get(uid));
            pod.map(|pod| {
                (
                    pod.parsed.as_ref().map(|parsed| std::cmp::Reverse(parsed.priority)),
                    &pod.created,
                    &pod.name,
                )
            })
        });
        for (uid, workload) in due.into_iter().take(OPEN_REQUESTS_MAX.saturating_sub(open)) {
            let name = format!("{PREFIX}{uid}");
            let calls = self.creation(uid, workload, &name, class);
            self.writer.try_send_all(format!("{}/{name}", workload.namespace), calls);
        }
    }

    fn creation(&self, uid: Uuid, workload: &Workload, name: &str, class: &str) -> Vec<Call> {
        let owner = json!({"apiVersion": workload.kind.api_version, "kind": workload.kind.kind, "name": workload.name, "uid": uid});
        let metadata = |name: &str| json!({"name": name, "ownerReferences": [owner]});
        let mut calls = Vec::new();
        let mut pod_sets = Vec::new();
        let sets = workload.description.pod_sets.iter().enumerate();
        for (position, set) in sets.filter(|(_, set)| set.placeholders > 0) {
            let template_name = format!("{name}-{position}");
            let mut spec = set.pod["spec"].clone();
            self.apply_first_flavor(workload, &mut spec);
            let template =
                json!({"metadata": {"labels": set.pod["metadata"]["labels"]}, "spec": spec});
            let object = json!({"metadata": metadata(&template_name), "template": template});
            calls.push(Call::create(POD_TEMPLATE.path(&workload.namespace, ""), object));
            pod_sets.push(
                json!({"count": set.placeholders, "podTemplateRef": {"name": template_name}}),
            );
        }
        let request = json!({
            "apiVersion": PROVISIONING_REQUEST.api_version,
            "kind": PROVISIONING_REQUEST.kind,
            "metadata": metadata(name),
            "spec": {"provisioningClassName": class, "podSets": pod_sets},
        });
        calls.push(Call::create(PROVISIONING_REQUEST.path(&workload.namespace, ""), request));
        calls
    }

    /// The autoscaler knows nothing of flavors, and would add nodes that the queue may not use.
    fn apply_first_flavor(&self, workload: &Workload, spec: &mut Value) {
        let parsed =
            workload.placeholders.keys().find_map(|uid| self.view.pods.get(uid)?.parsed.as_ref());
        let key = parsed.map(|parsed| ObjectKey {
            kind: Kind::Queue,
            namespace: String::new(),
            name: parsed.queue.clone(),
        });
        let Some(queue) = key.and_then(|key| self.view.catalog.declared(&key)) else { return };
        let asks_for = |resource: &Value| {
            let resources =
                items(&spec["containers"]).iter().map(|container| &container["resources"]);
            resources
                .flat_map(|all| [&all["requests"], &all["limits"]])
                .any(|amounts| !amounts[text(resource)].is_null())
        };
        let suits = |flavor: &&Value| {
            let mut labels = flavor["nodeLabels"].as_object().into_iter().flatten();
            let resources = items(&flavor["resources"]);
            (resources.is_empty() || resources.iter().any(asks_for))
                && labels.all(|(key, value)| {
                    spec["nodeSelector"].get(key).is_none_or(|selected| selected == value)
                })
        };
        let Some(flavor) = items(&queue.manifest["spec"]["flavors"]).iter().find(suits) else {
            return;
        };
        for (key, value) in flavor["nodeLabels"].as_object().into_iter().flatten() {
            spec["nodeSelector"][key] = value.clone();
        }
        spec["tolerations"] =
            [items(&spec["tolerations"]), items(&flavor["tolerations"])].concat().into();
    }
}
