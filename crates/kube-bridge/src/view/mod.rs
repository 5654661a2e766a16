//! Kubernetes as last seen, and which parts of it the ledger has yet to hear of.

mod catalog;
mod owners;
mod pods;
mod quotas;

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::{ApiError, Sighting};
use berth_manifest::{Surroundings, text};
use berth_model::error::Refusal;
use berth_model::node::NodeSpec;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::{HashMap, HashSet};
pub use catalog::Catalog;
pub use owners::{Fetched, OwnerRef, Owners, fetch_owner};
pub use pods::Pod;
use serde_json::Value;
use uuid::Uuid;

use self::quotas::Quotas;
use crate::slim;
use berth_kube::sources::{Role, SOURCES};

pub struct Node {
    pub version: String,
    pub manifest: Value,
    /// Once it has been read.
    pub spec: Option<NodeSpec>,
}

#[derive(Default)]
pub struct View {
    pub pods: HashMap<Uuid, Pod>,
    pub nodes: BTreeMap<String, Node>,
    pub catalog: Catalog,
    pub owners: Owners,
    pub surroundings: Surroundings,
    quotas: Quotas,
    /// By name and source.
    pub node_groups: BTreeMap<(String, usize), Value>,
    /// By source. One that is missing has not answered yet.
    health: BTreeMap<usize, Option<ApiError>>,
    /// The sources that have been listed, or are known to be off.
    settled: BTreeSet<usize>,
    pub changed: Changed,
    /// Kinds of surroundings that changed, each with a namespace.
    disturbed: BTreeSet<(&'static str, String)>,
    /// In shadow mode every pod is.
    pub takes_all_pods: bool,
}

/// These include what is gone.
#[derive(Default)]
pub struct Changed {
    pub pods: HashSet<Uuid>,
    pub nodes: BTreeSet<String>,
    /// Pods of which anything at all was heard.
    pub has_writes: HashSet<Uuid>,
    pub labelling: bool,
}

impl View {
    pub fn of_kubernetes() -> Self {
        let mut view = Self::default();
        view.surroundings.is_on_kubernetes = true;
        view
    }

    pub fn take(&mut self, source: usize, sighting: Sighting) {
        let (role, kind) = (SOURCES[source].role, SOURCES[source].resource.kind);
        let (namespace, name, uid, object) = match sighting {
            Sighting::Current => {
                self.settled.insert(source);
                self.health.insert(source, None);
                return;
            }
            Sighting::Trouble(error) => {
                let is_off = [403, 404].contains(&error.code)
                    || SOURCES[source].lacking.is_empty() && error.code == 500;
                self.settled.extend((is_off && !SOURCES[source].is_required()).then_some(source));
                self.health.insert(source, Some(error));
                return;
            }
            Sighting::Gone { namespace, name, uid } => (namespace, name, uid, None),
            Sighting::Seen(object) => {
                let [namespace, name, uid] = ["namespace", "name", "uid"]
                    .map(|key| text(&object["metadata"][key]).to_owned());
                (namespace, name, uid, Some(object))
            }
        };
        let uid = uid.parse().unwrap_or_default();
        match role {
            Role::Pod => self.take_pod(uid, object),
            Role::Node => self.take_node(name, object),
            Role::Job => self.owners.take_job(uid, object),
            Role::Declares(kind) => {
                self.catalog.take(source, ObjectKey { kind, namespace, name }, object)
            }
            Role::NodeGroup => {
                match object {
                    Some(group) => self.node_groups.insert((name, source), group),
                    None => self.node_groups.remove(&(name, source)),
                };
                self.changed.labelling = true;
            }
            Role::Quota => {
                if self.quotas.take(&namespace, name, object.as_ref()) {
                    self.disturbed.insert((kind, namespace));
                    // At once, so that no new pod is weighed before those that run have been charged.
                    self.spread_changes();
                }
            }
            Role::Surrounding => {
                match object.map(|object| self.surroundings.insert(slim::surrounding(object))) {
                    Some(false) => return,
                    Some(true) => {}
                    None => self.surroundings.remove(kind, &namespace, &name),
                }
                match kind {
                    "CSINode" => {
                        self.changed.nodes.extend(self.nodes.contains_key(&name).then_some(name))
                    }
                    "Namespace" => drop(self.disturbed.insert((kind, name))),
                    "CSIStorageCapacity" => drop(self.disturbed.insert((kind, String::new()))),
                    _ => drop(self.disturbed.insert((kind, namespace))),
                }
            }
        }
    }

    fn take_node(&mut self, name: String, object: Option<Value>) {
        if let Some(object) = object {
            let (version, manifest) =
                (text(&object["metadata"]["resourceVersion"]).to_owned(), slim::node(object));
            if let Some(known) =
                self.nodes.get_mut(&name).filter(|known| known.manifest == manifest)
            {
                known.version = version;
                return;
            }
            self.nodes.insert(name.clone(), Node { version, manifest, spec: None });
        } else {
            self.nodes.remove(&name);
        }
        self.changed.nodes.insert(name);
        self.changed.labelling = true;
    }

    /// `None` if it is gone.
    pub fn read_node(&mut self, name: &str) -> Option<Result<Object, Refusal>> {
        let node = self.nodes.get_mut(name)?;
        let read = berth_manifest::decode(0, node.manifest.clone(), &self.surroundings, |_| {})
            .map(|own| own.object);
        if let Ok(Object { spec: Spec::Node(draft), .. }) = &read {
            node.spec = Some(draft.spec.clone());
        }
        Some(read)
    }

    /// Marks the pods that changes to other objects bear on.
    pub fn spread_changes(&mut self) {
        self.changed.pods.extend(self.quotas.woken());
        let (disturbed, owners) =
            (std::mem::take(&mut self.disturbed), std::mem::take(&mut self.owners.changed));
        if disturbed.is_empty() && owners.is_empty() {
            return;
        }
        let bears_on = |kind: &str, namespace: &str, pod: &Pod| match kind {
            "Namespace" | "ResourceQuota" => pod.namespace == namespace,
            "LocalQueue" => pod.namespace == namespace && pod.node.is_none(),
            "PodDisruptionBudget" => {
                pod.namespace == namespace && pod.is_ours && pod.node.is_some()
            }
            "PersistentVolumeClaim" => pod.has_claims && pod.namespace == namespace,
            _ => pod.has_claims && pod.understood.as_ref().is_none_or(|own| own.shape.is_some()),
        };
        let is_touched = |pod: &Pod| {
            disturbed.iter().any(|(kind, namespace)| bears_on(kind, namespace, pod))
                || self.owners.lineage(pod.owner.as_ref()).any(|own| owners.contains(&own.uid))
        };
        // The end of a pod that has yet to be read is still news.
        let matters = |pod: &Pod| pod.outcome.is_none() || pod.understood.is_none();
        let touched = self.pods.iter().filter(|(_, pod)| matters(pod) && is_touched(pod));
        self.changed.pods.extend(touched.map(|(uid, _)| *uid));
    }

    /// Drops the owners and the implied bindings that no pod has any more.
    pub fn sweep(&mut self) {
        self.owners.keep_those_of(self.pods.values().filter_map(|pod| pod.owner.as_ref()));
        let gangs = self.pods.values().filter_map(|pod| {
            Some((pod.namespace.as_str(), pod.understood.as_ref()?.binding.as_deref()?))
        });
        self.catalog.keep_implied(&gangs.collect());
    }

    /// Until then, what is missing cannot be taken to be gone.
    pub fn is_whole(&self) -> bool {
        self.settled.len() == SOURCES.len()
    }

    pub fn is_served(&self, resource: berth_kube::Resource) -> bool {
        self.health
            .iter()
            .any(|(source, trouble)| SOURCES[*source].resource == resource && trouble.is_none())
    }

    /// What is off, and why.
    pub fn notes(&self) -> Vec<String> {
        let note = |(source, trouble): (&usize, &Option<ApiError>)| {
            let (source, error) = (&SOURCES[*source], trouble.as_ref()?);
            let (resource, lacking) = (source.resource, source.lacking);
            let hint = if source.is_berths() {
                "; `berth crds | kubectl apply -f -` installs it"
            } else {
                ""
            };
            match error.code {
                0 => source
                    .is_required()
                    .then(|| format!("the API server cannot be reached: {error}")),
                403 | 404 if lacking.is_empty() => None,
                404 => Some(format!("{resource} is not served, so {lacking}{hint}")),
                403 => Some(format!("{resource} may not be listed, so {lacking}")),
                _ => Some(format!("{resource} cannot be watched: {error}")),
            }
        };
        let mut notes: Vec<String> =
            self.health.iter().filter_map(note).chain(self.owners.notes()).collect();
        notes.dedup();
        notes
    }
}
