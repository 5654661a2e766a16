//! Objects that Berth does not store, but that affect a pod or a node: namespaces, storage,
//! devices and their claims, disruption budgets, LocalQueues, Topologies and training runtimes.

mod storage;

use std::collections::BTreeMap;

use berth_model::constraints::NodeSelectorTerm;
use berth_model::error::FieldError;
use berth_model::inter_pod::{DisruptionBudget, Storage, selects};
use berth_model::labels::Labels;
use berth_model::names;
use berth_model::object::Kind;
use berth_model::queue::Topology;
use berth_model::reason::{Cause, Reason};
use berth_model::shape::Shape;
use serde_json::Value;

pub use self::storage::SELECTED_NODE;
use crate::conventions::{KUEUE_QUEUE, Metadata};
use crate::dra::{self, ClaimReferences, DeviceObjects, ResolvedClaims};
use crate::inter_pod::selector_in;
use crate::json::{items, labels_in, text};

/// What related objects contribute to one pod.
#[derive(Clone, Debug, Default)]
pub struct PodContext {
    pub is_on_kubernetes: bool,
    pub namespace_labels: Labels,
    pub disruption_budget: Option<DisruptionBudget>,
    /// For each of the pod's volumes, the nodes that can reach the volume.
    pub volumes: Vec<Vec<NodeSelectorTerm>>,
    pub storage: Storage,
    pub blocker: Option<Reason>,
    pub claims: ResolvedClaims,
    /// The metadata of the pod's owners and namespace.
    pub inherited: Metadata,
    /// The ClusterQueue of the LocalQueue that the pod names.
    pub queue: Option<String>,
    /// See [`RelatedObjects::default_queue`].
    pub default_queue: Option<String>,
}

impl PodContext {
    /// Inherits an owner's metadata, which takes precedence over the namespace's.
    pub fn inherit_from_owner(&mut self, mut owner: Metadata) {
        owner.inherit(&self.inherited);
        self.inherited = owner;
    }

    /// Recovers the part of the context that a shape records.
    pub fn of(shape: &Shape) -> Self {
        Self {
            namespace_labels: shape.attributes.namespace_labels.clone(),
            volumes: shape.constraints.volumes.clone(),
            storage: shape
                .attributes
                .inter_pod
                .as_ref()
                .map(|rules| rules.storage.clone())
                .unwrap_or_default(),
            blocker: shape.blocker.clone().filter(|blocker| {
                [Cause::VolumeUnavailable, Cause::ResourceClaimUnavailable].contains(&blocker.cause)
            }),
            claims: ResolvedClaims {
                claims: shape.claims.as_deref().cloned().unwrap_or_default(),
                node_selectors: shape.constraints.claims.clone(),
                ..ResolvedClaims::default()
            },
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct RelatedObjects {
    pub is_on_kubernetes: bool,
    /// The queue for work that names none, in place of `default`.
    pub default_queue: Option<String>,
    pub devices: DeviceObjects,
    /// The other kinds' objects, by kind, namespace and name.
    objects: BTreeMap<(String, String, String), Value>,
}

/// Covers every kind that a request may contain, stored or not.
pub fn is_namespaced(kind: &str) -> bool {
    let is_stored = Kind::named(kind).is_some_and(Kind::is_namespaced);
    let is_workload = || {
        Kind::named(kind).is_none()
            && !RelatedObjects::accepts_kind(kind)
            && kind != "WorkloadPriorityClass"
    };
    is_stored || is_workload() || RelatedObjects::KINDS.contains(&(kind, true))
}

impl RelatedObjects {
    /// Each kind, and whether the kind is namespaced.
    const KINDS: [(&str, bool); 17] = [
        ("Namespace", false),
        ("PersistentVolumeClaim", true),
        ("PersistentVolume", false),
        ("StorageClass", false),
        ("CSINode", false),
        ("CSIDriver", false),
        ("CSIStorageCapacity", true),
        ("PodDisruptionBudget", true),
        ("LocalQueue", true),
        ("Topology", false),
        ("ClusterTrainingRuntime", false),
        ("TrainingRuntime", true),
        ("ResourceClaim", true),
        ("ResourceClaimTemplate", true),
        ("DeviceClass", false),
        ("ResourceSlice", false),
        ("DeviceTaintRule", false),
    ];

    pub fn accepts_kind(kind: &str) -> bool {
        Self::KINDS.iter().any(|(known, _)| *known == kind)
    }

    /// Returns whether the object is new or has changed.
    pub fn insert(&mut self, object: Value) -> bool {
        let kind = text(&object["kind"]);
        if dra::KINDS.contains(&kind) {
            return self.devices.insert(&object).is_ok();
        }
        let metadata = &object["metadata"];
        let namespace = match text(&metadata["namespace"]) {
            _ if Self::KINDS.contains(&(kind, false)) => "",
            "" => names::DEFAULT_NAMESPACE,
            given => given,
        };
        let key = (kind.to_owned(), namespace.to_owned(), text(&metadata["name"]).to_owned());
        let is_new = self.objects.get(&key) != Some(&object);
        self.objects.insert(key, object);
        is_new
    }

    pub fn remove(&mut self, kind: &str, namespace: &str, name: &str) {
        self.objects.remove(&(kind.to_owned(), namespace.to_owned(), name.to_owned()));
    }

    pub fn get(&self, kind: &str, namespace: &str, name: &str) -> Option<&Value> {
        // Most calls have no related objects, and building a key allocates.
        if self.objects.is_empty() {
            return None;
        }
        self.objects.get(&(kind.to_owned(), namespace.to_owned(), name.to_owned()))
    }

    fn all<'a>(
        &'a self,
        kind: &'a str,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = &'a Value> {
        let first = (kind.to_owned(), namespace.unwrap_or_default().to_owned(), String::new());
        let objects = self.objects.range(first..);
        objects
            .take_while(move |((object_kind, object_namespace, _), _)| {
                object_kind == kind
                    && namespace.is_none_or(|namespace| namespace == object_namespace)
            })
            .map(|(_, object)| object)
    }

    /// The ClusterQueue of the LocalQueue that `metadata` names, if that LocalQueue exists.
    pub fn cluster_queue(&self, namespace: &str, metadata: &Metadata) -> Option<String> {
        let local = metadata
            .labels
            .get(KUEUE_QUEUE)
            .filter(|local| Some(local.as_str()) == metadata.queue())?;
        Some(self.get("LocalQueue", namespace, local)?["spec"]["clusterQueue"].as_str()?.to_owned())
    }

    /// What pods inherit from an owner that is not their workload.
    pub fn owner_metadata(&self, owner: &Value) -> Result<Metadata, FieldError> {
        let mut metadata = Metadata::of(owner)?;
        if let Some(queue) = self.cluster_queue(text(&owner["metadata"]["namespace"]), &metadata) {
            metadata.labels.insert(names::QUEUE_LABEL.to_owned(), queue);
        }
        Ok(metadata)
    }

    /// The queue that a Namespace's annotation gives the work that names none.
    pub fn queue_of_namespace(&self, namespace: &str) -> Option<String> {
        let annotations =
            labels_in(&self.get("Namespace", "", namespace)?["metadata"]["annotations"]);
        Metadata::new(Labels::new(), annotations, &Value::Null).ok()?.queue().map(str::to_owned)
    }

    /// Each namespace's name and labels.
    pub fn namespaces(&self) -> impl Iterator<Item = (String, Labels)> {
        let metadata = self.all("Namespace", None).map(|namespace| &namespace["metadata"]);
        metadata
            .map(|metadata| (text(&metadata["name"]).to_owned(), labels_in(&metadata["labels"])))
    }

    /// KAI's Topology may give a level another name than its node label.
    pub fn resolve_level_aliases(&self, topology: &mut Topology) {
        for key in topology.required.iter_mut().chain(&mut topology.preferred) {
            let mut levels =
                self.all("Topology", None).flat_map(|given| items(&given["spec"]["levels"]));
            if let Some(level) = levels.find(|level| level["alias"] == key.as_str()) {
                *key = text(&level["nodeLabel"]).to_owned();
            }
        }
    }

    /// On Kubernetes the caller adds the pod's claims, which depend on more than its manifest.
    pub fn pod_context(&self, pod: &Value, status: &Value) -> PodContext {
        let namespace = text(&pod["metadata"]["namespace"]);
        let mut context = PodContext {
            is_on_kubernetes: self.is_on_kubernetes,
            default_queue: self.default_queue.clone(),
            ..PodContext::default()
        };
        if let Some(object) = self.get("Namespace", "", namespace) {
            context.namespace_labels = labels_in(&object["metadata"]["labels"]);
            context.namespace_labels.remove(names::NAMESPACE_NAME_LABEL);
            if let Some(queue) = self.queue_of_namespace(namespace) {
                context.inherited.labels.insert(names::QUEUE_LABEL.into(), queue);
            }
        }
        if pod["metadata"]["labels"][KUEUE_QUEUE].is_string() {
            context.queue = Metadata::of(pod)
                .ok()
                .and_then(|metadata| self.cluster_queue(namespace, &metadata));
        }
        if !self.is_on_kubernetes {
            let node = pod["spec"]["nodeName"].as_str().filter(|name| !name.is_empty());
            context.claims =
                self.devices.resolve(pod, &ClaimReferences::of(pod, status), node, None);
        }
        if let Err(why) = self.add_volumes(pod, &mut context) {
            context.blocker = Some(Reason::new(Cause::VolumeUnavailable, why));
        }
        context
    }

    pub fn has_budgets_in(&self, namespace: &str) -> bool {
        self.all("PodDisruptionBudget", Some(namespace)).next().is_some()
    }

    /// The budget that covers a pod. Kubernetes never evicts a pod that several budgets cover.
    pub fn disruption_budget(&self, pod: &Value) -> Option<DisruptionBudget> {
        let namespace = text(&pod["metadata"]["namespace"]);
        let mut covering = self.all("PodDisruptionBudget", Some(namespace)).filter(|budget| {
            let labels = labels_in(&pod["metadata"]["labels"]);
            selector_in(&budget["spec"]["selector"])
                .is_ok_and(|selector| selects(&selector, &labels))
        });
        let budget = covering.next()?;
        let allowed =
            budget["status"]["disruptionsAllowed"].as_u64().filter(|_| covering.next().is_none());
        let budget = format!("{namespace}/{}", text(&budget["metadata"]["name"]));
        Some(DisruptionBudget { budget, allowed: allowed.unwrap_or(0) as u32 })
    }

    pub fn attach_limits(&self, node: &str) -> BTreeMap<String, usize> {
        let drivers = self
            .get("CSINode", "", node)
            .map_or(&[][..], |csi_node| items(&csi_node["spec"]["drivers"]));
        let limit = |driver: &Value| {
            Some((
                driver["name"].as_str()?.to_owned(),
                driver["allocatable"]["count"].as_u64()? as usize,
            ))
        };
        drivers.iter().filter_map(limit).collect()
    }
}
