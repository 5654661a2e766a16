//! What it would take for Berth to adopt a cluster's work, and what it would not adopt.

use std::collections::BTreeSet;

use berth_kube::resources::resource;
use berth_kube::{Api, ApiError};
use berth_manifest::{Metadata, items, text};
use berth_model::names;
use berth_model::reason::Cause;
use serde::Serialize;
use serde_json::Value;

use crate::view::{State, View};

const DEFAULT_SCHEDULER: &str = "default-scheduler";
const KUEUE_VERSIONS: [&str; 2] = ["kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1"];

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Takeover {
    /// What the two settings of these names must list.
    pub route_schedulers: BTreeSet<String>,
    pub route_namespaces: BTreeSet<String>,
    pub not_adopted: BTreeSet<NotAdopted>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct NotAdopted {
    /// Such as `Job team/train`.
    pub object: String,
    pub reason: String,
}

impl Takeover {
    /// Every pod of `view` must have been parsed.
    pub(crate) async fn of(view: &View, api: &Api) -> Result<Self, ApiError> {
        let mut takeover = Self::default();
        takeover.add_workloads(view);
        takeover.add_pods(view);
        for version in KUEUE_VERSIONS {
            match api.find(resource(version, "Workload", "workloads").path("", "")).await {
                Ok(Some(list)) => {
                    takeover.add_kueue_workloads(view, items(&list["items"]));
                    break;
                }
                Ok(None) => {}
                Err(ApiError { code: 403, .. }) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(takeover)
    }

    fn route(&mut self, namespace: &str, scheduler: &str) {
        match scheduler {
            names::SCHEDULER => {}
            "" | DEFAULT_SCHEDULER => drop(self.route_namespaces.insert(namespace.to_owned())),
            other => drop(self.route_schedulers.insert(other.to_owned())),
        }
    }

    fn leave(&mut self, kind: &str, namespace: &str, name: &str, reason: &str) {
        self.not_adopted.insert(NotAdopted {
            object: format!("{kind} {namespace}/{name}"),
            reason: reason.to_owned(),
        });
    }

    fn add_workloads(&mut self, view: &View) {
        for (uid, workload) in &view.workloads.by_uid {
            let description = &workload.description;
            if let Some(problem) = &description.problem {
                self.leave(&workload.kind.kind, &workload.namespace, &workload.name, problem);
            } else if description.state == State::Queued || description.binding.is_some() {
                for scheduler in view.schedulers_of(*uid) {
                    self.route(&workload.namespace, &scheduler);
                }
            }
        }
    }

    fn add_pods(&mut self, view: &View) {
        for pod in view.pods.values().filter(|pod| pod.outcome.is_none()) {
            let Some(parsed) = &pod.parsed else { continue };
            let manifest: Value = serde_json::from_str(&pod.manifest).unwrap_or_default();
            let names_queue = parsed.queue != names::DEFAULT_QUEUE
                || Metadata::of(&manifest).is_ok_and(|metadata| metadata.queue().is_some());
            if !(names_queue || parsed.queue_binding.is_some() || pod.has_kueue_gate) {
                continue;
            }
            self.route(&pod.namespace, &pod.scheduler);
            if pod.node.is_some() {
                continue;
            }
            let blocker = parsed.shape.as_ref().and_then(|shape| shape.blocker.as_ref());
            let blocker = blocker.filter(|reason| {
                [Cause::UnsupportedConstraint, Cause::NotAdmitted].contains(&reason.cause)
            });
            let reason = match blocker {
                Some(reason) => &reason.message,
                None if pod.scheduler == DEFAULT_SCHEDULER && !pod.has_kueue_gate => {
                    "kube-scheduler has it already, and may bind it whatever its queue's limit"
                }
                None => continue,
            };
            match pod.owner.as_ref().filter(|_| pod.is_placeholder) {
                Some(owner) => self.leave(&owner.kind, &pod.namespace, &owner.name, reason),
                None => self.leave("Pod", &pod.namespace, &pod.name, reason),
            }
        }
    }

    /// Kueue has a Workload for each thing that it manages, whatever its kind.
    fn add_kueue_workloads(&mut self, view: &View, workloads: &[Value]) {
        let is_finished = |workload: &Value| {
            items(&workload["status"]["conditions"])
                .iter()
                .any(|condition| condition["type"] == "Finished" && condition["status"] == "True")
        };
        for workload in workloads.iter().filter(|workload| !is_finished(workload)) {
            let owner = &workload["metadata"]["ownerReferences"][0];
            let kind = text(&owner["kind"]);
            let uid = text(&owner["uid"]).parse().unwrap_or_default();
            let reason = match view.kinds.find(text(&owner["apiVersion"]), kind) {
                _ if ["", "Pod"].contains(&kind) => continue,
                None => "its kind is not in the table of workloads; add a row for it",
                Some(_) if workload["spec"]["active"] == false => {
                    "it is deactivated, and Berth would resume it; annotate it with berth.dev/hold=true"
                }
                Some(row)
                    if row.suspend.is_some()
                        && view.owners.live(uid).is_some()
                        && !view.workloads.by_uid.contains_key(&uid) =>
                {
                    "Berth cannot resume or suspend it, since it is for another cluster or its controller does not allow that"
                }
                Some(_) => continue,
            };
            self.leave(
                kind,
                text(&workload["metadata"]["namespace"]),
                text(&owner["name"]),
                reason,
            );
        }
    }
}
