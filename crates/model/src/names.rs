//! The resource names, labels and annotations that Berth gives a meaning to.

use crate::labels::Labels;

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";
pub const HUGEPAGES_PREFIX: &str = "hugepages-";
pub const PODS: &str = "pods";
pub const GPU: &str = "nvidia.com/gpu";
/// Begins the resource of each size of MIG instance.
pub const MIG_PREFIX: &str = "nvidia.com/mig-";
pub const AMD_GPU: &str = "amd.com/gpu";
pub const GPU_MILLI: &str = "berth.dev/gpu-milli";
pub const GPU_MEMORY: &str = "berth.dev/gpu-memory";
/// On Kubernetes, what a container requests from the kubelet in place of a GPU share.
pub const GPU_SLOT: &str = "berth.dev/gpu-slot";

/// With a model appended, a quota's name for GPUs of that model.
pub const GPU_MODEL_PREFIX: &str = "gpu.berth.dev/";

pub const DEVICE_CLASS_PREFIX: &str = "deviceclass.resource.kubernetes.io/";
/// The DRA driver whose devices are GPUs.
pub const NVIDIA_DRIVER: &str = "gpu.nvidia.com";
pub const NVLINK_CHANNEL_CLASS: &str = "compute-domain-default-channel.nvidia.com";
/// Equal on the nodes of one NVLink domain.
pub const NVLINK_DOMAIN_LABEL: &str = "nvidia.com/gpu.clique";

pub const GPU_PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
pub const GPU_MEMORY_LABEL: &str = "nvidia.com/gpu.memory";
pub const AGENT_LABEL: &str = "berth.dev/agent";
pub const RUNS_PROCESSES_LABEL: &str = "berth.dev/runs-processes";
pub const RUNS_CONTAINERS_LABEL: &str = "berth.dev/runs-containers";
pub const FAKE_GPUS_LABEL: &str = "berth.dev/fake-gpus";
pub const NAMESPACE_NAME_LABEL: &str = "kubernetes.io/metadata.name";
pub const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";

pub const QUEUE_LABEL: &str = "berth.dev/queue";
pub const BINDING_LABEL: &str = "berth.dev/queue-binding";
pub const ROLE_LABEL: &str = "berth.dev/role";
/// On a Namespace: its pods for the default scheduler are routed to Berth.
pub const ROUTE_LABEL: &str = "berth.dev/route";

pub const PREEMPTIBLE_LABEL: &str = "berth.dev/preemptible";

pub const MOVABLE_LABEL: &str = "berth.dev/movable";
pub const RESERVATION_LABEL: &str = "berth.dev/reservation";
/// In a simulation and on pretend cards: the pod's cards fall idle once it has run this long.
pub const IDLE_AFTER: &str = "berth.dev/idle-after";
/// What the scheduler takes a node to be tainted with during its maintenance.
pub const MAINTENANCE_TAINT: &str = "berth.dev/maintenance";
pub const DURATION: &str = "berth.dev/duration";
pub const SUBMIT_AT: &str = "berth.dev/submit-at";
pub const MIN_MEMBER: &str = "berth.dev/min-member";
pub const CHECKPOINT_EVERY: &str = "berth.dev/checkpoint-every";
/// On a Queue or a Node: who paused, drained or cordoned it by a command. An apply keeps that
/// state.
pub const STOPPED_BY: &str = "berth.dev/stopped-by";
/// On a Node: why it was cordoned.
pub const CORDON_REASON: &str = "berth.dev/cordon-reason";
pub const AFTER: &str = "berth.dev/after";
pub const AFTER_ANY: &str = "berth.dev/after-any";
pub const AFTER_FAILURE: &str = "berth.dev/after-failure";
pub const AFTER_START: &str = "berth.dev/after-start";
/// One dependency that is met is enough.
pub const ANY_DEPENDENCY: &str = "berth.dev/any-dependency";
/// The pod waits, and does not fail, once its dependencies can no longer be met.
pub const KEEP_WAITING: &str = "berth.dev/keep-waiting";
pub const BEGIN: &str = "berth.dev/begin";
/// When this pod succeeds, the rest of its gang is stopped, and succeeds too.
pub const GANG_LEADER: &str = "berth.dev/gang-leader";
/// The pod gets a credential with which it can submit and control its submitter's jobs.
pub const JOB_CREDENTIAL: &str = "berth.dev/job-credential";
/// What a front end wants to know of a job when it lists it. Berth does not read it.
pub const DETAILS: &str = "berth.dev/details";
pub const ARRAY_LABEL: &str = "berth.dev/array";
pub const ARRAY_INDEX: &str = "berth.dev/array-index";
pub const ARRAY_THROTTLE: &str = "berth.dev/array-throttle";
/// With a partition's name appended, the label of an imported node that is in it.
pub const PARTITION_LABEL_PREFIX: &str = "partition.berth.dev/";
/// On a Queue: the nodes that Slurm's commands use for that partition, as a host list.
pub const PARTITION_NODES: &str = "berth.dev/partition-nodes";
/// On a Queue: the name of its partition or account, which no Queue may have.
pub const SLURM_NAME: &str = "berth.dev/slurm-name";
/// On a Queue: how many of `--gres=shard` make one card.
pub const SHARDS_PER_GPU: &str = "berth.dev/shards-per-gpu";
pub const HOLD: &str = "berth.dev/hold";
pub const RETRIES: &str = "berth.dev/retries";
pub const REQUEUE: &str = "berth.dev/requeue";
pub const SIGNAL: &str = "berth.dev/signal";
pub const OUTPUT: &str = "berth.dev/output";
pub const INDEXES: &str = "berth.dev/indexes";
/// On a QueueBinding: it is deleted once its pods have ended.
pub const ENDS_WITH_PODS: &str = "berth.dev/ends-with-pods";
/// On a Secret: the names of its entries, with commas. The values are in no manifest.
pub const KEYS: &str = "berth.dev/keys";
pub const JOB_NAME_LABEL: &str = "job-name";
pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
pub const RUNS_FOR: &str = "berth.dev/runs-for";
pub const REQUIRED_TOPOLOGY: &str = "berth.dev/required-topology";
pub const PREFERRED_TOPOLOGY: &str = "berth.dev/preferred-topology";
pub const REPLACE_WITHIN: &str = "berth.dev/replace-within";
pub const PREEMPTIONS: &str = "berth.dev/preemptions";
pub const MOVES: &str = "berth.dev/moves";
pub const DEVICES: &str = "berth.dev/devices";
pub const PLACED_AT: &str = "berth.dev/placed-at";
pub const ASSIGNED_QUEUE: &str = "berth.dev/assigned-queue";
pub const APPLIED_RULES: &str = "berth.dev/applied-rules";
pub const MATCHING_RULES: &str = "berth.dev/matching-rules";
pub const SUBMITTED_BY: &str = "berth.dev/submitted-by";
pub const TRACE_ID: &str = "berth.dev/trace-id";
pub const PREFERRED_DIR: &str = "berth.dev/preferred-dir";
pub const CPU_BIND: &str = "berth.dev/cpu-bind";
pub const CORES: &str = "berth.dev/cores";
pub const STRATEGY: &str = "berth.dev/strategy";
pub const STRATEGY_PER_NODE: &str = "berth.dev/strategy-per-node";
pub const STRATEGY_NODES: &str = "berth.dev/strategy-nodes";
pub const RESOURCE_PARAMS: &str = "berth.dev/resource-params";
pub const GPU_MODELS: &str = "berth.dev/gpu-models";
pub const NOT_GPU_MODELS: &str = "berth.dev/not-gpu-models";
/// Each container's GPU resources as submitted, before the swap for [`GPU_SLOT`].
pub const GPU_SHARES: &str = "berth.dev/gpu-shares";
/// The annotations that say which cards a pod has, and so may not be edited.
pub const FIXED_ON_KUBERNETES: [&str; 2] = [DEVICES, GPU_SHARES];
/// On a workload: Berth has let it run, so whoever suspends it now wants it to stay suspended.
pub const RESUMED: &str = "berth.dev/resumed";
/// On a pod in the ledger that Kubernetes has yet to create: its workload, as `KIND/NAME`.
pub const PLACEHOLDER_FOR: &str = "berth.dev/placeholder-for";
pub const PLUGIN_PREFIX: &str = "resources.berth.dev/";

/// The reason of a pod that was stopped because another member of its gang had failed.
pub const GANG_FAILED: &str = "GangFailed";
/// Why a pod is stopped whose gang's leader has succeeded. The pod then succeeds too.
pub const LEADER_SUCCEEDED: &str = "LeaderSucceeded";
pub const EVICTED: &str = "Evicted";
/// The reason of a pod that was stopped for good because its GPUs were idle.
pub const IDLE: &str = "Idle";
pub const DEADLINE_EXCEEDED: &str = "DeadlineExceeded";
pub const CANCELLED: &str = "Cancelled";
pub const DEPENDENCY_FAILED: &str = "DependencyFailed";
/// The reason of a pod that was stopped because its Job had failed.
pub const JOB_FAILED: &str = "JobFailed";

pub const NVIDIA_VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

pub const API_VERSION: &str = "berth.dev/v1alpha1";
pub const SCHEDULER: &str = "berth";
/// The audience of an agent's Kubernetes token.
pub const TOKEN_AUDIENCE: &str = "berth";
pub const DEFAULT_QUEUE: &str = "default";
/// No Queue can have this name.
pub const NO_QUEUE: &str = "(none)";
pub const DEFAULT_NAMESPACE: &str = "default";

pub fn gpu_of_model(model: &str) -> String {
    format!("{GPU_MODEL_PREFIX}{model}")
}

pub fn mig_of_profile(profile: &str) -> String {
    format!("{MIG_PREFIX}{profile}")
}

/// The extended resource that every DeviceClass serves.
pub fn device_of_class(class: &str) -> String {
    format!("{DEVICE_CLASS_PREFIX}{class}")
}

/// A product's name as the value of [`GPU_PRODUCT_LABEL`].
pub fn model_of_product(product: &str) -> String {
    let label_char = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c } else { '-' };
    let name: String = product.chars().map(label_char).take(63).collect();
    name.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}

pub fn is_model(resource: &str) -> bool {
    resource.starts_with(GPU_MODEL_PREFIX)
}

/// An empty value counts as none.
pub fn label<'a>(labels: &'a Labels, key: &str) -> Option<&'a str> {
    labels.get(key).map(String::as_str).filter(|value| !value.is_empty())
}
