//! Kubernetes as last seen, and which changes have yet to be written to the ledger.

mod catalog;
mod owners;
mod pods;
mod quotas;

use std::collections::{BTreeMap, BTreeSet};

use berth_kube::sources::{SOURCES, SourceKind};
use berth_kube::{ApiError, Resource, WatchEvent};
use berth_manifest::{RelatedObjects, text};
use berth_model::error::Refusal;
use berth_model::node::NodeSpec;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::{HashMap, HashSet};
pub use catalog::Catalog;
use k8s_openapi::api::core::v1::ObjectReference;
pub use owners::{FetchedOwner, OwnerRef, Owners, fetch_owner};
pub use pods::Pod;
use serde_json::Value;
use uuid::Uuid;

use self::quotas::Quotas;
use crate::slim;

pub struct Node {
    pub version: String,
    pub manifest: Value,
    /// Set once the manifest has been parsed.
    pub spec: Option<NodeSpec>,
}

#[derive(Default)]
pub struct View {
    pub pods: HashMap<Uuid, Pod>,
    pub nodes: BTreeMap<String, Node>,
    pub catalog: Catalog,
    pub owners: Owners,
    pub related: RelatedObjects,
    quotas: Quotas,
    /// By name and source.
    pub node_groups: BTreeMap<(String, usize), Value>,
    /// By source: the error of its watch, if any. A source that has not yet answered has no entry.
    watch_errors: BTreeMap<usize, Option<ApiError>>,
    /// The sources that have been listed, or are known to be unavailable.
    synced: BTreeSet<usize>,
    pub changed: Changed,
    /// The kinds of related objects that changed, each with a namespace.
    changed_related: BTreeSet<(&'static str, String)>,
    /// In shadow mode, every pod counts as Berth's.
    pub schedules_all_pods: bool,
}

/// What has changed, deletions included, and has yet to be acted on.
#[derive(Default)]
pub struct Changed {
    /// The pods to write to the ledger.
    pub pods: HashSet<Uuid>,
    pub nodes: BTreeSet<String>,
    /// The pods with any watch event or change of allocation. Each may need a bind or an eviction.
    pub pods_to_check: HashSet<Uuid>,
    /// Whether the labels that Berth puts on nodes must be checked.
    pub node_labels: bool,
    /// By pod, a card that its kubelet reports as unhealthy.
    pub unhealthy_cards: BTreeMap<Uuid, String>,
}

pub fn object_reference(
    resource: Resource,
    namespace: &str,
    name: &str,
    uid: &str,
) -> ObjectReference {
    ObjectReference {
        api_version: Some(resource.api_version.into()),
        kind: Some(resource.kind.into()),
        namespace: Some(namespace.into()),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    }
}

impl View {
    pub fn of_kubernetes() -> Self {
        let mut view = Self::default();
        view.related.is_on_kubernetes = true;
        view
    }

    /// `source` is an index into `SOURCES`.
    pub fn apply(&mut self, source: usize, event: WatchEvent) {
        match event {
            WatchEvent::Synced => {
                self.synced.insert(source);
                self.watch_errors.insert(source, None);
            }
            WatchEvent::Failed(error) => {
                let is_unavailable = [403, 404].contains(&error.code)
                    || SOURCES[source].effect_if_missing.is_empty() && error.code == 500;
                if is_unavailable && !SOURCES[source].is_required() {
                    self.synced.insert(source);
                }
                self.watch_errors.insert(source, Some(error));
            }
            WatchEvent::Deleted { namespace, name, uid } => {
                self.apply_object(source, namespace, name, &uid, None)
            }
            WatchEvent::Applied(object) => {
                let metadata = &object["metadata"];
                let namespace = text(&metadata["namespace"]).to_owned();
                let name = text(&metadata["name"]).to_owned();
                let uid = text(&metadata["uid"]).to_owned();
                self.apply_object(source, namespace, name, &uid, Some(object));
            }
        }
    }

    /// `object` is `None` for a deletion.
    fn apply_object(
        &mut self,
        source: usize,
        namespace: String,
        name: String,
        uid: &str,
        object: Option<Value>,
    ) {
        let kind = SOURCES[source].resource.kind;
        let uid = uid.parse().unwrap_or_default();
        match SOURCES[source].kind {
            SourceKind::Pod => self.apply_pod(uid, object),
            SourceKind::Node => self.apply_node(name, object),
            SourceKind::Job => self.owners.apply_job(uid, object),
            SourceKind::Declares(kind) => {
                self.catalog.apply(source, ObjectKey { kind, namespace, name }, object)
            }
            SourceKind::NodeGroup => {
                match object {
                    Some(group) => self.node_groups.insert((name, source), group),
                    None => self.node_groups.remove(&(name, source)),
                };
                self.changed.node_labels = true;
            }
            SourceKind::Quota => {
                if self.quotas.apply(&namespace, name, object.as_ref()) {
                    self.changed_related.insert((kind, namespace));
                    // At once, so that running pods are charged before any new pod is checked.
                    self.propagate_changes();
                }
            }
            SourceKind::RelatedObject => {
                if let Some(object) = object {
                    let has_changed = self.related.insert(slim::related_object(object));
                    if !has_changed {
                        return;
                    }
                } else {
                    self.related.remove(kind, &namespace, &name);
                }
                let affected_namespace = match kind {
                    "CSINode" => {
                        if self.nodes.contains_key(&name) {
                            self.changed.nodes.insert(name);
                        }
                        return;
                    }
                    "Namespace" => name,
                    "CSIStorageCapacity" => String::new(),
                    _ => namespace,
                };
                self.changed_related.insert((kind, affected_namespace));
            }
        }
    }

    fn apply_node(&mut self, name: String, object: Option<Value>) {
        if let Some(object) = object {
            let version = text(&object["metadata"]["resourceVersion"]).to_owned();
            let manifest = slim::node(object);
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
        self.changed.node_labels = true;
    }

    /// `None` if the node is gone.
    pub fn parse_node(&mut self, name: &str) -> Option<Result<Object, Refusal>> {
        let node = self.nodes.get_mut(name)?;
        let parsed = berth_manifest::decode(0, node.manifest.clone(), &self.related, |_| {})
            .map(|decoded| decoded.object);
        if let Ok(Object { spec: Spec::Node(draft), .. }) = &parsed {
            node.spec = Some(draft.spec.clone());
        }
        Some(parsed)
    }

    /// Marks as changed the pods that are affected by changes to other objects.
    pub fn propagate_changes(&mut self) {
        self.changed.pods.extend(self.quotas.take_unblocked());
        let related = std::mem::take(&mut self.changed_related);
        let owners = std::mem::take(&mut self.owners.changed);
        if related.is_empty() && owners.is_empty() {
            return;
        }
        let affects = |kind: &str, namespace: &str, pod: &Pod| match kind {
            "Namespace" | "ResourceQuota" => pod.namespace == namespace,
            "LocalQueue" => pod.namespace == namespace && pod.node.is_none(),
            "PodDisruptionBudget" => {
                pod.namespace == namespace && pod.is_ours && pod.node.is_some()
            }
            "PersistentVolumeClaim" => pod.has_volume_claims && pod.namespace == namespace,
            _ => {
                pod.has_volume_claims
                    && pod.parsed.as_ref().is_none_or(|parsed| parsed.shape.is_some())
            }
        };
        let is_touched = |pod: &Pod| {
            related.iter().any(|(kind, namespace)| affects(kind, namespace, pod))
                || self.owners.ancestry(pod.owner.as_ref()).any(|owner| owners.contains(&owner.uid))
        };
        // A finished pod that was never parsed has yet to reach the ledger.
        let matters = |pod: &Pod| pod.outcome.is_none() || pod.parsed.is_none();
        let touched = self.pods.iter().filter(|(_, pod)| matters(pod) && is_touched(pod));
        self.changed.pods.extend(touched.map(|(uid, _)| *uid));
    }

    /// Drops the owners and the implied QueueBindings that no pod has any more.
    pub fn sweep(&mut self) {
        self.owners.retain_used_by(self.pods.values().filter_map(|pod| pod.owner.as_ref()));
        let gangs = self.pods.values().filter_map(|pod| {
            Some((pod.namespace.as_str(), pod.parsed.as_ref()?.queue_binding.as_deref()?))
        });
        self.catalog.retain_implied(&gangs.collect());
    }

    /// Until every source is synced, a missing object cannot be treated as deleted.
    pub fn is_synced(&self) -> bool {
        self.synced.len() == SOURCES.len()
    }

    pub fn is_served(&self, resource: Resource) -> bool {
        self.watch_errors
            .iter()
            .any(|(source, error)| SOURCES[*source].resource == resource && error.is_none())
    }

    /// What is not working, and why.
    pub fn notes(&self) -> Vec<String> {
        let note = |(source, error): (&usize, &Option<ApiError>)| {
            let source = &SOURCES[*source];
            let error = error.as_ref()?;
            let resource = source.resource;
            let effect = source.effect_if_missing;
            let hint = if source.is_berth_crd() {
                "; `berth crds | kubectl apply -f -` installs it"
            } else {
                ""
            };
            match error.code {
                0 => source
                    .is_required()
                    .then(|| format!("the API server cannot be reached: {error}")),
                403 | 404 if effect.is_empty() => None,
                404 => Some(format!("{resource} is not served, so {effect}{hint}")),
                403 => Some(format!("{resource} may not be listed, so {effect}")),
                _ => Some(format!("{resource} cannot be watched: {error}")),
            }
        };
        let mut notes: Vec<String> =
            self.watch_errors.iter().filter_map(note).chain(self.owners.notes()).collect();
        notes.dedup();
        notes
    }
}
