//! Kubernetes as last seen, and which changes have yet to be written to the ledger.

mod catalog;
mod claims;
mod inheritance;
mod owner_fetch;
mod owners;
mod parse;
mod placeholders;
mod pods;
mod policies;
mod quotas;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_kube::resources::VOLCANO_POD_GROUP;
use berth_kube::sources::{Source, SourceKind, sources};
use berth_kube::{Api, ApiError, Resource, WatchEvent};
use berth_manifest::dra::ClaimKey;
use berth_manifest::{RelatedObjects, WorkloadKinds, text};
use berth_model::error::Refusal;
use berth_model::inter_pod::PodAttributes;
use berth_model::node::NodeSpec;
use berth_model::object::{Object, ObjectKey, Spec};
use berth_model::{HashMap, HashSet, names};
use berth_settings::PodRouting;
pub use catalog::{Catalog, Declared, gang_key};
use k8s_openapi::api::core::v1::ObjectReference;
pub use owner_fetch::fetch_owner;
pub use owners::{FetchedOwner, OwnerRef, Owners};
pub use pods::{ParsedPod, Pod};
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use uuid::Uuid;
pub use workloads::{State, Workload};

use self::claims::Claims;
use self::policies::Policies;
use self::quotas::Quotas;
use self::workloads::Workloads;
use crate::annotations::{KEEP_NODE, ROOM_HELD};
use crate::slim;

const WORKLOADS_DEPEND_ON: [&str; 5] =
    ["Namespace", "LocalQueue", "Topology", "TrainingRuntime", "ClusterTrainingRuntime"];

pub struct Node {
    pub version: String,
    pub manifest: Value,
    /// Set once the manifest has been parsed.
    pub spec: Option<NodeSpec>,
    /// The annotations that keep autoscalers from removing the node, and the one that says which
    /// of them are Berth's.
    pub autoscaler_annotations: BTreeMap<&'static str, String>,
}

impl Node {
    /// The memory of each card, if a label gives it.
    pub fn card_mib(&self) -> Option<u32> {
        let label = text(&self.manifest["metadata"]["labels"][names::GPU_MEMORY_LABEL]);
        label.parse().ok().filter(|mib| *mib > 0)
    }
}

pub struct View {
    pub sources: Vec<Source<'static>>,
    pub kinds: &'static WorkloadKinds,
    pod_routing: PodRouting,
    pub policies: Policies,
    pub pods: HashMap<Uuid, Pod>,
    /// The unfinished pods with anti-affinity.
    pub repelling: HashMap<Uuid, Arc<PodAttributes>>,
    /// The pods that Kueue has gated in a namespace that is not routed to Berth, but may come to be.
    gated_elsewhere: HashMap<Uuid, Value>,
    pub workloads: Workloads,
    /// Volcano's PodGroups that have been let into their queue, whether or not their phase says so yet.
    pub enqueued: HashSet<ObjectKey>,
    /// By namespace and name.
    pub provisioning_requests: BTreeMap<(String, String), Value>,
    pub nodes: BTreeMap<String, Node>,
    pub catalog: Catalog,
    pub owners: Owners,
    pub related: RelatedObjects,
    pub claims: Claims,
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
    /// Whether queues' selectors and the routing of gated pods must be checked.
    namespaces: bool,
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
    pub fn new(kinds: &'static WorkloadKinds, pod_routing: PodRouting) -> Self {
        let mut related = RelatedObjects::default();
        related.devices.has_every_slice = true;
        Self {
            sources: sources(kinds),
            kinds,
            pod_routing,
            policies: Policies::default(),
            pods: HashMap::default(),
            repelling: HashMap::default(),
            gated_elsewhere: HashMap::default(),
            workloads: Workloads::default(),
            enqueued: HashSet::default(),
            provisioning_requests: BTreeMap::new(),
            nodes: BTreeMap::new(),
            catalog: Catalog::default(),
            owners: Owners::new(kinds),
            related,
            claims: Claims::default(),
            quotas: Quotas::default(),
            node_groups: BTreeMap::new(),
            watch_errors: BTreeMap::new(),
            synced: BTreeSet::new(),
            changed: Changed::default(),
            changed_related: BTreeSet::new(),
            schedules_all_pods: false,
        }
    }

    /// Starts a watch of every source. Its events are for [`Self::apply`].
    pub fn watch(&self, api: &Api, sender: &mpsc::Sender<(usize, WatchEvent)>) -> JoinSet<()> {
        let sources = self.sources.iter().enumerate();
        sources
            .map(|(at, source)| berth_kube::watch(api.clone(), source.resource, at, sender.clone()))
            .collect()
    }

    /// Whether the webhook gives Berth a new pod that names `scheduler`.
    pub fn routes(&self, namespace: &str, scheduler: &str) -> bool {
        let labels = self
            .related
            .get("Namespace", "", namespace)
            .map(|object| &object["metadata"]["labels"]);
        let is_labelled = labels.is_some_and(|labels| labels[names::ROUTE_LABEL] == "true");
        self.pod_routing.is_routed_to_berth(namespace, is_labelled, scheduler)
    }

    /// Whether this is one of Volcano's PodGroups, whose `minResources` its queue has yet to take.
    pub fn awaits_enqueueing(&self, key: &ObjectKey) -> bool {
        let is_pending = |group: &Declared| {
            group.resource == VOLCANO_POD_GROUP
                && group.manifest["spec"]["minResources"].is_object()
                && ["", "Pending"].contains(&text(&group.status["phase"]))
        };
        !self.schedules_all_pods
            && self.catalog.declared(key).is_some_and(is_pending)
            && !self.enqueued.contains(key)
    }

    /// `source` is an index into `sources`.
    pub fn apply(&mut self, source: usize, event: WatchEvent) {
        match event {
            WatchEvent::Synced => {
                self.synced.insert(source);
                let was_failing = self.watch_errors.insert(source, None).flatten().is_some();
                if was_failing && self.sources[source].kind == SourceKind::Workload {
                    self.owners.make_all_due();
                }
                self.claims.are_pods_stale |=
                    was_failing && self.sources[source].kind == SourceKind::Devices;
            }
            WatchEvent::Failed(error) => {
                let is_unavailable = [403, 404].contains(&error.code)
                    || self.sources[source].effect_if_missing.is_empty() && error.code == 500;
                if is_unavailable && !self.sources[source].is_required() {
                    self.synced.insert(source);
                }
                if !is_unavailable {
                    self.owners.forget_generations();
                }
                let was_working = self.watch_errors.insert(source, Some(error)).flatten().is_none();
                self.claims.are_pods_stale |=
                    was_working && self.sources[source].kind == SourceKind::Devices;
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
        let kind = self.sources[source].resource.kind;
        let uid = uid.parse().unwrap_or_default();
        match self.sources[source].kind {
            SourceKind::Pod => self.apply_pod(uid, object),
            SourceKind::Node => self.apply_node(name, object),
            SourceKind::Workload => self.owners.apply_watched(uid, object),
            SourceKind::ProvisioningRequest => {
                match object {
                    Some(request) => self.provisioning_requests.insert((namespace, name), request),
                    None => self.provisioning_requests.remove(&(namespace, name)),
                };
            }
            SourceKind::Declares(kind) => {
                let key = ObjectKey { kind, namespace, name };
                self.catalog.apply(
                    (source, self.sources[source].resource),
                    key,
                    object,
                    &self.related,
                )
            }
            SourceKind::NodeGroup => {
                match object {
                    Some(group) => self.node_groups.insert((name, source), group),
                    None => self.node_groups.remove(&(name, source)),
                };
                self.changed.node_labels = true;
            }
            SourceKind::Devices => {
                self.apply_device_object(kind, ClaimKey { namespace, name }, object)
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
                    "Namespace" => {
                        self.changed.namespaces = true;
                        name
                    }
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
            let annotations = &object["metadata"]["annotations"];
            let keys = KEEP_NODE.into_iter().chain([ROOM_HELD]);
            let autoscaler_annotations =
                keys.filter_map(|key| Some((key, annotations[key].as_str()?.to_owned()))).collect();
            let manifest = slim::node(object);
            if let Some(known) =
                self.nodes.get_mut(&name).filter(|known| known.manifest == manifest)
            {
                known.version = version;
                known.autoscaler_annotations = autoscaler_annotations;
                return;
            }
            self.nodes.insert(
                name.clone(),
                Node { version, manifest, spec: None, autoscaler_annotations },
            );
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

    /// Applies what namespaces' labels decide. It does not wait for a tick, so that no pod of a new
    /// namespace gets into a queue that does not select it.
    pub fn apply_namespaces(&mut self) {
        if !std::mem::take(&mut self.changed.namespaces) {
            return;
        }
        self.catalog.decode_again("namespaceSelector", &self.related);
        for (uid, pod) in std::mem::take(&mut self.gated_elsewhere) {
            self.apply_pod(uid, Some(pod));
        }
    }

    /// Marks as changed the pods that are affected by changes to other objects.
    pub fn propagate_changes(&mut self) {
        self.changed.pods.extend(self.quotas.take_unblocked());
        let related = std::mem::take(&mut self.changed_related);
        let owners = std::mem::take(&mut self.owners.changed);
        let gangs = std::mem::take(&mut self.catalog.changed_gangs);
        if related.is_empty() && owners.is_empty() && gangs.is_empty() {
            return;
        }
        if related.iter().any(|(kind, _)| WORKLOADS_DEPEND_ON.contains(kind)) {
            self.owners.make_all_due();
            self.catalog.decode_again("topologyConstraint", &self.related);
        }
        let has_other_gang_settings = |pod: &Pod| {
            let Some((parsed, name)) = pod
                .parsed
                .as_ref()
                .and_then(|parsed| Some((parsed, parsed.queue_binding.as_ref()?)))
            else {
                return false;
            };
            let key = gang_key(&pod.namespace, name);
            gangs.contains(&key)
                && (self.catalog.gang(&key).is_none_or(|gang| gang.queue != parsed.queue)
                    || parsed.shape.as_ref().is_some_and(|shape| shape.blocker.is_some())
                    || self
                        .catalog
                        .declared(&key)
                        .is_some_and(|group| group.resource == VOLCANO_POD_GROUP))
        };
        let affects = |kind: &str, namespace: &str, pod: &Pod| match kind {
            "Namespace" | "ResourceQuota" => pod.namespace == namespace,
            "LocalQueue" => pod.namespace == namespace,
            "Topology" => pod.node.is_none(),
            "TrainingRuntime" | "ClusterTrainingRuntime" => false,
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
                || (!gangs.is_empty() && has_other_gang_settings(pod))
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
        // A workload may have lost its QueueBinding, or come to the end of a back-off.
        self.owners.make_all_due();
        self.workloads.members.retain(|_, members| {
            members.retain(|uid, _| self.pods.contains_key(uid));
            !members.is_empty()
        });
        self.enqueued.retain(|key| self.catalog.has(key));
        let gangs = self.pods.values().filter(|pod| pod.is_ours).filter_map(|pod| {
            Some((pod.namespace.as_str(), pod.parsed.as_ref()?.queue_binding.as_deref()?))
        });
        self.catalog.retain_implied(&gangs.collect());
    }

    /// Until every source is synced, a missing object cannot be treated as deleted.
    pub fn is_synced(&self) -> bool {
        self.synced.len() == self.sources.len()
    }

    pub fn is_served(&self, resource: Resource) -> bool {
        self.watch_errors.iter().any(|(source, error)| {
            self.sources[*source].resource == resource
                && error.as_ref().is_none_or(ApiError::is_transient)
        })
    }

    /// Whether the watch of `resource` works.
    pub fn is_listed(&self, resource: Resource) -> bool {
        self.watch_errors
            .iter()
            .any(|(source, error)| self.sources[*source].resource == resource && error.is_none())
    }

    /// How many of the watches fail without which nothing is scheduled.
    pub fn failing_required_watches(&self) -> usize {
        let failing = self.watch_errors.iter().filter(|(_, error)| error.is_some());
        failing.filter(|(source, _)| self.sources[**source].is_required()).count()
    }

    /// What is not working, and why.
    pub fn notes(&self) -> Vec<String> {
        let note = |(source, error): (&usize, &Option<ApiError>)| {
            let source = &self.sources[*source];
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
