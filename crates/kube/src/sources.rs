//! Every resource that kube-bridge watches, and what it is to Berth. Its role is made from this.

use berth_model::object::Kind;

use crate::resources::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Pod,
    Node,
    Job,
    NodeGroup,
    Surrounding,
    Quota,
    Declares(Kind),
}

pub struct Source {
    pub resource: Resource<'static>,
    pub role: Role,
    /// What is off without it. Empty for what most clusters lack.
    pub lacking: &'static str,
}

const fn needed(resource: Resource<'static>, role: Role, lacking: &'static str) -> Source {
    Source { resource, role, lacking }
}

const fn foreign(
    api_version: &'static str,
    kind: &'static str,
    plural: &'static str,
    role: Role,
) -> Source {
    Source { resource: resource(api_version, kind, plural), role, lacking: "" }
}

const fn storage(kind: &'static str, plural: &'static str, lacking: &'static str) -> Source {
    needed(resource("storage.k8s.io/v1", kind, plural), Role::Surrounding, lacking)
}

const fn pod_group(api_version: &'static str) -> Source {
    foreign(api_version, "PodGroup", "podgroups", Role::Declares(Kind::QueueBinding))
}

const MOIRAI: &str = "scheduling.moirai.io/v1alpha1";
const VALET: &str = "assignments.kube-valet.io/v1alpha1";
const NO_VOLUMES: &str = "pods with volume claims wait";

/// Of two objects that declare the same thing, that of the earlier source counts.
pub const SOURCES: &[Source] = &[
    needed(POD, Role::Pod, "nothing is scheduled"),
    needed(NODE, Role::Node, "nothing is scheduled"),
    needed(JOB, Role::Job, "Jobs get no QueueBinding objects"),
    needed(NAMESPACE, Role::Surrounding, "namespaces' labels count for nothing"),
    needed(
        resource("v1", "ResourceQuota", "resourcequotas"),
        Role::Quota,
        "shares of GPUs do not count toward ResourceQuotas",
    ),
    needed(CLAIM, Role::Surrounding, NO_VOLUMES),
    needed(VOLUME, Role::Surrounding, NO_VOLUMES),
    storage("StorageClass", "storageclasses", "pods with unbound volume claims wait"),
    storage("CSINode", "csinodes", "attach limits are not known"),
    storage("CSIDriver", "csidrivers", "storage capacity is not checked"),
    storage(
        "CSIStorageCapacity",
        "csistoragecapacities",
        "drivers that report their capacity make no volumes",
    ),
    needed(
        resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets"),
        Role::Surrounding,
        "victims are chosen without regard to budgets, which Kubernetes still enforces",
    ),
    needed(
        resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses"),
        Role::Declares(Kind::PriorityClass),
        "a QueueBinding's class counts for nothing",
    ),
    needed(QUEUE, Role::Declares(Kind::Queue), "queues come only from `berth apply`"),
    needed(
        BINDING,
        Role::Declares(Kind::QueueBinding),
        "gangs come only from Jobs and other schedulers' conventions",
    ),
    needed(
        RULE,
        Role::Declares(Kind::PodAssignmentRule),
        "namespaces' rules come only from `berth apply`",
    ),
    needed(
        CLUSTER_RULE,
        Role::Declares(Kind::ClusterPodAssignmentRule),
        "cluster rules come only from `berth apply`",
    ),
    needed(NODE_GROUP, Role::NodeGroup, "node groups are off"),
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
    foreign("kueue.x-k8s.io/v1beta2", "LocalQueue", "localqueues", Role::Surrounding),
    foreign("kueue.x-k8s.io/v1beta1", "LocalQueue", "localqueues", Role::Surrounding),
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

    pub fn is_berths(&self) -> bool {
        self.resource.api_version == QUEUE.api_version
    }
}
