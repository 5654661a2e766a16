//! The objects that Berth does not keep, but that bear on a pod or a node: namespaces, storage,
//! disruption budgets and Kueue's LocalQueues.

mod storage;

use std::collections::BTreeMap;

use berth_model::constraints::NodeSelectorTerm;
use berth_model::inter_pod::{DisruptionBudget, Storage, selects};
use berth_model::labels::Labels;
use berth_model::reason::{Cause, Reason};
use berth_model::shape::Shape;
use berth_model::names;
use serde_json::Value;

pub use self::storage::SELECTED_NODE;
use crate::conventions::{KUEUE_QUEUE, Said, labels_in};
use crate::decode::selector_in;

/// What other objects say of one pod.
#[derive(Clone, Debug, Default)]
pub struct Around {
    pub is_on_kubernetes: bool,
    pub namespace_labels: Labels,
    pub guard: Option<DisruptionBudget>,
    /// Where each of its volumes can be reached from.
    pub volumes: Vec<Vec<NodeSelectorTerm>>,
    pub storage: Storage,
    pub blocker: Option<Reason>,
    /// What its owners and its namespace say.
    pub inherited: Said,
    /// The ClusterQueue of the LocalQueue that it names.
    pub queue: Option<String>,
    /// See [`Surroundings::default_queue`].
    pub default_queue: Option<String>,
}

impl Around {
    /// For an owner, which counts for more than the namespace.
    pub fn inherit_first(&mut self, mut owner: Said) {
        owner.inherit(&self.inherited);
        self.inherited = owner;
    }

    /// As much as a shape has kept.
    pub fn of(shape: &Shape) -> Self {
        Self {
            namespace_labels: shape.attributes.namespace_labels.clone(),
            volumes: shape.constraints.volumes.clone(),
            storage: shape
                .attributes
                .inter_pod
                .as_ref()
                .map(|own| own.storage.clone())
                .unwrap_or_default(),
            blocker: shape.blocker.clone().filter(|own| own.cause == Cause::VolumeUnavailable),
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Surroundings {
    pub is_on_kubernetes: bool,
    /// For work that names no queue, in place of `default`.
    pub default_queue: Option<String>,
    /// By kind, namespace and name.
    objects: BTreeMap<(String, String, String), Value>,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// For every kind that a call may hold.
pub fn is_namespaced(kind: &str) -> bool {
    let is_own = berth_model::object::Kind::named(kind).is_some_and(berth_model::object::Kind::is_namespaced);
    is_own || kind == "PodGroup" || Surroundings::KINDS.contains(&(kind, true))
}

impl Surroundings {
    /// Each with whether it has a namespace.
    const KINDS: [(&str, bool); 9] = [
        ("Namespace", false),
        ("PersistentVolumeClaim", true),
        ("PersistentVolume", false),
        ("StorageClass", false),
        ("CSINode", false),
        ("CSIDriver", false),
        ("CSIStorageCapacity", true),
        ("PodDisruptionBudget", true),
        ("LocalQueue", true),
    ];

    pub fn takes(kind: &str) -> bool {
        Self::KINDS.iter().any(|(own, _)| *own == kind)
    }

    pub fn count(&self) -> usize {
        self.objects.len()
    }

    /// Whether it differs from what was there.
    pub fn insert(&mut self, object: Value) -> bool {
        let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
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
        let key = || (kind.to_owned(), namespace.to_owned(), name.to_owned());
        (!self.objects.is_empty()).then(|| self.objects.get(&key()))?
    }

    fn all<'a>(
        &'a self,
        kind: &'a str,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = &'a Value> {
        let first = (kind.to_owned(), namespace.unwrap_or_default().to_owned(), String::new());
        let objects = self.objects.range(first..);
        objects
            .take_while(move |((own, within, _), _)| {
                own == kind && namespace.is_none_or(|own| own == within)
            })
            .map(|(_, object)| object)
    }

    /// The ClusterQueue of the LocalQueue that `said` names, if there is such a one.
    pub fn cluster_queue(&self, namespace: &str, said: &Said) -> Option<String> {
        let local =
            said.labels.get(KUEUE_QUEUE).filter(|own| Some(own.as_str()) == said.queue())?;
        Some(self.get("LocalQueue", namespace, local)?["spec"]["clusterQueue"].as_str()?.to_owned())
    }

    pub fn around(&self, pod: &Value) -> Around {
        let namespace = text(&pod["metadata"]["namespace"]);
        let mut around = Around {
            is_on_kubernetes: self.is_on_kubernetes,
            default_queue: self.default_queue.clone(),
            ..Around::default()
        };
        if let Some(object) = self.get("Namespace", "", namespace) {
            around.namespace_labels = labels_in(&object["metadata"]["labels"]);
            around.namespace_labels.remove(names::NAMESPACE_NAME_LABEL);
            let annotations = labels_in(&object["metadata"]["annotations"]);
            let said = Said::new(Labels::new(), annotations, &Value::Null).unwrap_or_default();
            around
                .inherited
                .labels
                .extend(said.queue().map(|own| (names::QUEUE_LABEL.into(), own.into())));
        }
        if pod["metadata"]["labels"][KUEUE_QUEUE].is_string() {
            around.queue = Said::of(pod).ok().and_then(|said| self.cluster_queue(namespace, &said));
        }
        if let Err(why) = self.add_volumes(pod, &mut around) {
            around.blocker = Some(Reason::new(Cause::VolumeUnavailable, why));
        }
        around
    }

    pub fn has_budgets_in(&self, namespace: &str) -> bool {
        self.all("PodDisruptionBudget", Some(namespace)).next().is_some()
    }

    /// Kubernetes evicts no running pod that several budgets cover.
    pub fn guard(&self, pod: &Value) -> Option<DisruptionBudget> {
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
        let drivers =
            self.get("CSINode", "", node).map_or(&[][..], |own| items(&own["spec"]["drivers"]));
        let limit = |own: &Value| {
            Some((own["name"].as_str()?.to_owned(), own["allocatable"]["count"].as_u64()? as usize))
        };
        drivers.iter().filter_map(limit).collect()
    }
}
