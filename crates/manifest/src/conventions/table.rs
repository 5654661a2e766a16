//! Every label, annotation, resource and kind of another scheduler that Berth reads.
//!
//! Of two rows with one meaning the earlier wins, and Berth's name wins over all.

use Location::*;
use Meaning::*;
use ResourceUnit::*;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Location {
    Label,
    Annotation,
    /// The key is a JSON pointer.
    Field,
}

#[derive(Clone, Copy)]
pub enum Meaning {
    /// Names a queue, and makes a Job a gang.
    GangQueue,
    /// Names a queue, and leaves a Job's pods independent.
    Queue,
    Gang,
    GangSize,
    Role,
    RequiredTopology,
    PreferredTopology,
    PriorityClass,
    /// The words for yes and for no.
    Preemptible(&'static str, &'static str),
    MaxRunSeconds,
    Models,
    ExcludedModels,
    /// A hard constraint that Berth cannot honour, and the one value that is harmless.
    Unsupported(&'static str),
    /// A preference that Berth ignores, and what Berth does instead.
    Ignored(&'static str),
}

pub const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";
pub const KAI_QUEUES: [&str; 2] = ["kai.scheduler/queue", "runai/queue"];
pub const PRIORITY_CLASS_LABEL: &str = "priorityClassName";
pub const KAI_NON_PREEMPTIBLE_FROM: i32 = 100;

/// The value of a priority class that is built into KAI.
pub fn kai_class(name: &str) -> Option<i32> {
    let classes = [("train", 50), ("build-preemptible", 75), ("build", 100), ("inference", 125)];
    classes.into_iter().find(|(class, _)| *class == name).map(|(_, value)| value)
}

pub const METADATA: &[(Location, &str, Meaning)] = &[
    // Moirai
    (Label, "moirai.io/queue", GangQueue),
    (Label, "moirai.io/queue-binding", Gang),
    // Kueue
    (Label, KUEUE_QUEUE, GangQueue),
    (Label, "kueue.x-k8s.io/pod-group-name", Gang),
    (Annotation, "kueue.x-k8s.io/pod-group-total-count", GangSize),
    (Annotation, "kueue.x-k8s.io/job-min-parallelism", GangSize),
    (Label, "kueue.x-k8s.io/priority-class", PriorityClass),
    (Annotation, "kueue.x-k8s.io/podset-required-topology", RequiredTopology),
    (Annotation, "kueue.x-k8s.io/podset-preferred-topology", PreferredTopology),
    (Annotation, "kueue.x-k8s.io/podset-slice-required-topology", Unsupported("")),
    (Label, "kueue.x-k8s.io/max-exec-time-seconds", MaxRunSeconds),
    // Volcano
    (Annotation, "scheduling.volcano.sh/queue-name", Queue),
    (Label, "volcano.sh/queue-name", Queue),
    (Annotation, "volcano.sh/queue-name", Queue),
    (Annotation, "scheduling.k8s.io/group-name", Gang),
    (Annotation, "scheduling.volcano.sh/group-name", Gang),
    (Annotation, "scheduling.volcano.sh/group-min-member", GangSize),
    (Annotation, "volcano.sh/task-spec", Role),
    (Label, "volcano.sh/task-spec", Role),
    (Annotation, "volcano.sh/preemptable", Preemptible("true", "false")),
    (Label, "volcano.sh/preemptable", Preemptible("true", "false")),
    (Annotation, "volcano.sh/task-priority", Ignored("a gang has one priority")),
    (Annotation, "volcano.sh/sla-waiting-time", Ignored("its queue's reserveAfter applies")),
    (Annotation, "volcano.sh/cooldown-time", Ignored("its queue's minRunTime applies")),
    (Annotation, "volcano.sh/network-topology-mode", Unsupported("soft")),
    (Annotation, "volcano.sh/vgpu-mode", Unsupported("hami-core")),
    (Annotation, "volcano.sh/vgpu-use-gpuuuid", Unsupported("")),
    (Annotation, "volcano.sh/vgpu-nouse-gpuuuid", Unsupported("")),
    // KAI
    (Label, KAI_QUEUES[0], Queue),
    (Label, KAI_QUEUES[1], Queue),
    (Annotation, "pod-group-name", Gang),
    (Label, PRIORITY_CLASS_LABEL, PriorityClass),
    (Label, "kai.scheduler/preemptibility", Preemptible("preemptible", "non-preemptible")),
    (Annotation, "kai.scheduler/topology-required-placement", RequiredTopology),
    (Annotation, "kai.scheduler/topology-preferred-placement", PreferredTopology),
    (Label, "kai.scheduler/subgroup-name", Role),
    (Annotation, "kai.scheduler/batch-min-member", GangSize),
    (Label, "kai.scheduler/node-pool", Unsupported("default")),
    // coscheduling
    (Label, "scheduling.x-k8s.io/pod-group", Gang),
    (Label, "pod-group.scheduling.sigs.k8s.io/name", Gang),
    (Label, "pod-group.scheduling.sigs.k8s.io/min-available", GangSize),
    // Kubernetes
    (Field, "/spec/schedulingGroup/podGroupName", Gang),
    (Field, "/spec/workloadRef/name", Unsupported("")),
    // Armada
    (Annotation, "armadaproject.io/gangId", Gang),
    (Annotation, "armadaproject.io/gangCardinality", GangSize),
    (Annotation, "armadaproject.io/gangNodeUniformityLabel", RequiredTopology),
    // HAMi and vcuda
    (Annotation, "nvidia.com/use-gputype", Models),
    (Annotation, "nvidia.com/nouse-gputype", ExcludedModels),
    (Annotation, "nvidia.com/use-gpuuuid", Unsupported("")),
    (Annotation, "nvidia.com/nouse-gpuuuid", Unsupported("")),
    (Annotation, "nvidia.com/numa-bind", Unsupported("false")),
    (Annotation, "hami.io/node-scheduler-policy", Ignored("Berth's packing policy applies")),
    (Annotation, "hami.io/gpu-scheduler-policy", Ignored("Berth's packing policy applies")),
    (Annotation, "tencent.com/vcuda-core-limit", Ignored("compute is not capped")),
];

/// What a container's resource counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ResourceUnit {
    Cards,
    /// A percentage of each card.
    ComputePercent,
    MemoryPercent,
    /// GPU memory, in units of this many MiB.
    Memory(i128),
    /// Under 100, percent of one card; otherwise hundredths of whole cards.
    Hundredths,
    /// Accepted with a warning, and allocates nothing.
    NoEffect,
}

pub const RESOURCES: &[(&str, ResourceUnit)] = &[
    ("nvidia.com/gpucores", ComputePercent),
    ("nvidia.com/gpumem", Memory(1)),
    ("nvidia.com/gpumem-percentage", MemoryPercent),
    ("nvidia.com/priority", NoEffect),
    ("volcano.sh/vgpu-number", Cards),
    ("volcano.sh/vgpu-cores", ComputePercent),
    ("volcano.sh/vgpu-memory", Memory(1)),
    ("volcano.sh/vgpu-memory-percentage", MemoryPercent),
    ("volcano.sh/gpu-number", Cards),
    ("volcano.sh/gpu-memory", Memory(1)),
    ("tencent.com/vcuda-core", Hundredths),
    ("tencent.com/vcuda-memory", Memory(256)),
];

/// KAI asks for a share by annotations.
pub const FRACTION: &str = "gpu-fraction";
pub const FRACTION_MIB: &str = "gpu-memory";
pub const FRACTION_CARDS: &str = "gpu-fraction-num-devices";
pub const FRACTION_CONTAINER: &str = "gpu-fraction-container-name";

/// The API groups whose `PodGroup` is a QueueBinding.
pub const POD_GROUP_APIS: [&str; 5] = [
    "scheduling.volcano.sh",
    "scheduling.run.ai",
    "scheduling.x-k8s.io",
    "scheduling.sigs.k8s.io",
    "scheduling.k8s.io",
];

/// From a PodGroup's spec to a QueueBinding's, as JSON pointers.
pub const POD_GROUP_FIELDS: &[(&str, &str)] = &[
    ("/minMember", "/minMember"),
    ("/schedulingPolicy/gang/minCount", "/minMember"),
    ("/queue", "/queue"),
    ("/priorityClassName", "/priorityClassName"),
    ("/topologyConstraint/requiredTopologyLevel", "/topology/required"),
    ("/topologyConstraint/preferredTopologyLevel", "/topology/preferred"),
    ("/schedulingConstraints/topology/0/key", "/topology/required"),
];
