//! Every resource that kube-bridge watches, and what each means to Berth. The operator derives
//! kube-bridge's ClusterRole from this list.

use berth_model::object::Kind;

use crate::resources::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Pod,
    Node,
    Job,
    NodeGroup,
    RelatedObject,
    Quota,
    Declares(Kind),
}

pub struct Source {
    pub resource: Resource<'static>,
    pub role: Role,
    /// What stops working without this resource. Empty for a resource that most clusters lack.
    pub effect_if_missing: &'static str,
}

const fn expected(
    resource: Resource<'static>,
    role: Role,
    effect_if_missing: &'static str,
) -> Source {
    Source { resource, role, effect_if_missing }
}

const fn foreign(
    api_version: &'static str,
    kind: &'static str,
    plural: &'static str,
    role: Role,
) -> Source {
    Source { resource: resource(api_version, kind, plural), role, effect_if_missing: "" }
}

const fn storage(
    kind: &'static str,
    plural: &'static str,
    effect_if_missing: &'static str,
) -> Source {
    expected(resource("storage.k8s.io/v1", kind, plural), Role::RelatedObject, effect_if_missing)
}

const fn pod_group(api_version: &'static str) -> Source {
    foreign(api_version, "PodGroup", "podgroups", Role::Declares(Kind::QueueBinding))
}

const MOIRAI: &str = "scheduling.moirai.io/v1alpha1";
const VALET: &str = "assignments.kube-valet.io/v1alpha1";
const NO_VOLUMES: &str = "pods with volume claims wait";

/// If two objects declare the same thing, the object from the earlier source wins.
pub const SOURCES: &[Source] = &[
    expected(POD, Role::Pod, "nothing is scheduled"),
    expected(NODE, Role::Node, "nothing is scheduled"),
    expected(JOB, Role::Job, "Jobs get no QueueBinding objects"),
    expected(NAMESPACE, Role::RelatedObject, "namespaces' labels count for nothing"),
    expected(
        resource("v1", "ResourceQuota", "resourcequotas"),
        Role::Quota,
        "shares of GPUs do not count toward ResourceQuotas",
    ),
    expected(VOLUME_CLAIM, Role::RelatedObject, NO_VOLUMES),
    expected(VOLUME, Role::RelatedObject, NO_VOLUMES),
    storage("StorageClass", "storageclasses", "pods with unbound volume claims wait"),
    storage("CSINode", "csinodes", "attach limits are not known"),
    storage("CSIDriver", "csidrivers", "storage capacity is not checked"),
    storage(
        "CSIStorageCapacity",
        "csistoragecapacities",
        "drivers that report their capacity make no volumes",
    ),
    expected(
        resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        Role::RelatedObject,
        "victims are chosen without regard to budgets, which Kubernetes still enforces",
    ),
    expected(
        resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses"),
        Role::Declares(Kind::PriorityClass),
        "a QueueBinding's class counts for nothing",
    ),
    expected(QUEUE, Role::Declares(Kind::Queue), "queues come only from `berth apply`"),
    expected(
        BINDING,
        Role::Declares(Kind::QueueBinding),
        "gangs come only from Jobs and other schedulers' conventions",
    ),
    expected(
        RULE,
        Role::Declares(Kind::PodAssignmentRule),
        "namespaces' rules come only from `berth apply`",
    ),
    expected(
        CLUSTER_RULE,
        Role::Declares(Kind::ClusterPodAssignmentRule),
        "cluster rules come only from `berth apply`",
    ),
    expected(NODE_GROUP, Role::NodeGroup, "node groups are off"),
    foreign(MOIRAI, "Queue", "queues", Role::Declares(Kind::Queue)),
    foreign(MOIRAI, "QueueBinding", "queuebindings", Role::Declares(Kind::QueueBinding)),
    foreign(VALET, RULE.kind, RULE.plural, Role::Declares(Kind::PodAssignmentRule)),
    foreign(
        VALET,
        CLUSTER_RULE.kind,
        CLUSTER_RULE.plural,
        Role::Declares(Kind::ClusterPodAssignmentRule),
    ),
    foreign(VALET, NODE_GROUP.kind, NODE_GROUP.plural, Role::NodeGroup),
    foreign("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues", Role::RelatedObject),
    foreign("kueue.x-k8s.io/v1beta1", "LocalQueue", "localqueues", Role::RelatedObject),
    foreign(
        "kueue.x-k8s.io/v1beta2",
        "WorkloadPriorityClass",
        "workloadpriorityclasses",
        Role::Declares(Kind::PriorityClass),
    ),
    foreign(
        "kueue.x-k8s.io/v1beta1",
        "WorkloadPriorityClass",
        "workloadpriorityclasses",
        Role::Declares(Kind::PriorityClass),
    ),
    pod_group("scheduling.volcano.sh/v1beta1"),
    pod_group("scheduling.run.ai/v2alpha2"),
    pod_group("scheduling.x-k8s.io/v1alpha1"),
    pod_group("scheduling.sigs.k8s.io/v1alpha1"),
    pod_group("scheduling.k8s.io/v1alpha2"),
];

impl Source {
    pub fn is_required(&self) -> bool {
        matches!(self.role, Role::Pod | Role::Node)
    }

    pub fn is_berth_crd(&self) -> bool {
        self.resource.api_version == QUEUE.api_version
    }
}
