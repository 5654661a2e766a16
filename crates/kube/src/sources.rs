//! Every resource that kube-bridge watches, and what each means to Berth. The operator derives
//! kube-bridge's ClusterRole from this list.

use berth_manifest::WorkloadKinds;
use berth_model::object::Kind;

use crate::resources::*;

/// What Berth uses a source's objects for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Pod,
    Node,
    Workload,
    ProvisioningRequest,
    NodeGroup,
    RelatedObject,
    /// An object of Dynamic Resource Allocation.
    Devices,
    Quota,
    Declares(Kind),
}

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub resource: Resource<'a>,
    pub kind: SourceKind,
    /// What stops working without this resource. Empty for a resource that most clusters lack.
    pub effect_if_missing: &'static str,
}

const fn warn_if_missing(
    resource: Resource<'static>,
    kind: SourceKind,
    effect_if_missing: &'static str,
) -> Source<'static> {
    Source { resource, kind, effect_if_missing }
}

/// Another project's resource, which most clusters lack.
const fn foreign(
    api_version: &'static str,
    kind: &'static str,
    plural: &'static str,
    source_kind: SourceKind,
) -> Source<'static> {
    Source {
        resource: resource(api_version, kind, plural),
        kind: source_kind,
        effect_if_missing: "",
    }
}

const fn storage(
    kind: &'static str,
    plural: &'static str,
    effect_if_missing: &'static str,
) -> Source<'static> {
    warn_if_missing(
        resource("storage.k8s.io/v1", kind, plural),
        SourceKind::RelatedObject,
        effect_if_missing,
    )
}

const fn pod_group(api_version: &'static str) -> Source<'static> {
    foreign(api_version, "PodGroup", "podgroups", SourceKind::Declares(Kind::QueueBinding))
}

const fn taint_rule(api_version: &'static str) -> Source<'static> {
    foreign(api_version, "DeviceTaintRule", "devicetaintrules", SourceKind::Devices)
}

const MOIRAI: &str = "scheduling.moirai.io/v1alpha1";
const VALET: &str = "assignments.kube-valet.io/v1alpha1";
const TRAINER: &str = "trainer.kubeflow.org/v1alpha1";
const NO_VOLUMES: &str = "pods with volume claims wait";

/// If two objects declare the same thing, the object from the earlier source wins.
const FIXED_SOURCES: &[Source] = &[
    warn_if_missing(POD, SourceKind::Pod, "nothing is scheduled"),
    warn_if_missing(NODE, SourceKind::Node, "nothing is scheduled"),
    warn_if_missing(NAMESPACE, SourceKind::RelatedObject, "namespaces' labels count for nothing"),
    warn_if_missing(
        resource("v1", "ResourceQuota", "resourcequotas"),
        SourceKind::Quota,
        "shares of GPUs do not count toward ResourceQuotas",
    ),
    warn_if_missing(VOLUME_CLAIM, SourceKind::RelatedObject, NO_VOLUMES),
    warn_if_missing(VOLUME, SourceKind::RelatedObject, NO_VOLUMES),
    storage("StorageClass", "storageclasses", "pods with unbound volume claims wait"),
    storage("CSINode", "csinodes", "attach limits are not known"),
    storage("CSIDriver", "csidrivers", "storage capacity is not checked"),
    storage(
        "CSIStorageCapacity",
        "csistoragecapacities",
        "volumes are not provisioned by CSI drivers that report their capacity",
    ),
    warn_if_missing(
        resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        SourceKind::RelatedObject,
        "victims are chosen without regard to budgets, which Kubernetes still enforces",
    ),
    warn_if_missing(
        resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses"),
        SourceKind::Declares(Kind::PriorityClass),
        "a QueueBinding's priority class is ignored",
    ),
    warn_if_missing(
        QUEUE,
        SourceKind::Declares(Kind::Queue),
        "queues come only from `berth apply`",
    ),
    warn_if_missing(
        BINDING,
        SourceKind::Declares(Kind::QueueBinding),
        "gangs come only from Jobs and other schedulers' conventions",
    ),
    warn_if_missing(
        RULE,
        SourceKind::Declares(Kind::PodAssignmentRule),
        "namespaces' rules come only from `berth apply`",
    ),
    warn_if_missing(
        CLUSTER_RULE,
        SourceKind::Declares(Kind::ClusterPodAssignmentRule),
        "cluster rules come only from `berth apply`",
    ),
    warn_if_missing(
        RESERVATION,
        SourceKind::Declares(Kind::Reservation),
        "reservations come only from `berth reserve`",
    ),
    warn_if_missing(NODE_GROUP, SourceKind::NodeGroup, "node groups are off"),
    // Without these, a pod that has claims says what is missing.
    Source { resource: RESOURCE_CLAIM, kind: SourceKind::Devices, effect_if_missing: "" },
    foreign(DRA, "ResourceClaimTemplate", "resourceclaimtemplates", SourceKind::Devices),
    foreign(DRA, "DeviceClass", "deviceclasses", SourceKind::Devices),
    foreign(DRA, "ResourceSlice", "resourceslices", SourceKind::Devices),
    taint_rule(DRA),
    taint_rule("resource.k8s.io/v1beta2"),
    taint_rule("resource.k8s.io/v1alpha3"),
    foreign(MOIRAI, "Queue", "queues", SourceKind::Declares(Kind::Queue)),
    foreign(MOIRAI, "QueueBinding", "queuebindings", SourceKind::Declares(Kind::QueueBinding)),
    foreign(VALET, RULE.kind, RULE.plural, SourceKind::Declares(Kind::PodAssignmentRule)),
    foreign(
        VALET,
        CLUSTER_RULE.kind,
        CLUSTER_RULE.plural,
        SourceKind::Declares(Kind::ClusterPodAssignmentRule),
    ),
    foreign(VALET, NODE_GROUP.kind, NODE_GROUP.plural, SourceKind::NodeGroup),
    foreign("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues", SourceKind::RelatedObject),
    foreign("kueue.x-k8s.io/v1beta1", "LocalQueue", "localqueues", SourceKind::RelatedObject),
    foreign(
        "kueue.x-k8s.io/v1beta2",
        "WorkloadPriorityClass",
        "workloadpriorityclasses",
        SourceKind::Declares(Kind::PriorityClass),
    ),
    foreign(
        "kueue.x-k8s.io/v1beta1",
        "WorkloadPriorityClass",
        "workloadpriorityclasses",
        SourceKind::Declares(Kind::PriorityClass),
    ),
    pod_group(VOLCANO_POD_GROUP.api_version),
    pod_group("scheduling.run.ai/v2alpha2"),
    pod_group("scheduling.x-k8s.io/v1alpha1"),
    pod_group("scheduling.sigs.k8s.io/v1alpha1"),
    pod_group("scheduling.k8s.io/v1beta1"),
    pod_group("scheduling.k8s.io/v1alpha3"),
    pod_group("scheduling.k8s.io/v1alpha2"),
    foreign("kai.scheduler/v1alpha1", "Topology", "topologies", SourceKind::RelatedObject),
    foreign(
        TRAINER,
        "ClusterTrainingRuntime",
        "clustertrainingruntimes",
        SourceKind::RelatedObject,
    ),
    foreign(TRAINER, "TrainingRuntime", "trainingruntimes", SourceKind::RelatedObject),
    Source {
        resource: PROVISIONING_REQUEST,
        kind: SourceKind::ProvisioningRequest,
        effect_if_missing: "",
    },
];

pub fn sources(kinds: &WorkloadKinds) -> Vec<Source<'_>> {
    let watched = kinds.iter().filter(|kind| kind.watch != Some(false));
    let workloads = watched.map(|kind| Source {
        resource: kind.into(),
        kind: SourceKind::Workload,
        effect_if_missing: if kind.is_batch_job() {
            "Jobs are neither resumed nor suspended"
        } else {
            ""
        },
    });
    FIXED_SOURCES.iter().copied().chain(workloads).collect()
}

impl Source<'_> {
    pub fn is_required(&self) -> bool {
        matches!(self.kind, SourceKind::Pod | SourceKind::Node)
    }

    pub fn is_berth_crd(&self) -> bool {
        self.resource.api_version == QUEUE.api_version
    }
}
