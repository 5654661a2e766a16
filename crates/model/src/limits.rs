//! Limits on input. Each is above what a real cluster brings; `docs/limits.md` lists them.

use std::time::Duration;

pub const INPUT_BYTES: usize = 256 << 20;
/// Objects in one request. The pods that a Job starts at once count too.
pub const OBJECTS: usize = 500_000;
/// One object as JSON. etcd refuses objects over 1.5 MiB.
pub const OBJECT_BYTES: usize = 3 << 20;
pub const NESTING: usize = 64;
pub const CARDS_PER_NODE: u32 = 1024;
/// A gang travels in one NATS message, at about 25 bytes a member.
pub const GANG_MEMBERS: u32 = 20_000;
pub const JOB_PARALLELISM: u32 = 100_000;
pub const JOB_COMPLETIONS: u32 = 1_000_000;
/// A century, which keeps every sum of times far from overflow.
pub const DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);
/// The input as JSON, with CSV rows and YAML aliases expanded.
pub const EXPANDED_BYTES: usize = 2 * INPUT_BYTES;
/// What rules may add to one staged part of 1 MiB. The whole result is kept in memory.
pub const PART_GROWTH_BYTES: usize = 256 << 20;

pub fn too_many_objects() -> String {
    format!(
        "one call takes at most {OBJECTS} objects, the pods that its Jobs start included; split it"
    )
}

pub fn too_many_bytes() -> String {
    format!("one call takes at most {} MiB; split it", INPUT_BYTES >> 20)
}

pub fn too_much_growth() -> String {
    format!(
        "Jobs' pods and what rules add to pods come to too much: one call may grow by {} MiB, and each MiB of it by {} MiB; split it, or use fewer rules",
        EXPANDED_BYTES >> 20,
        PART_GROWTH_BYTES >> 20
    )
}

pub fn object_too_large() -> String {
    format!("an object is larger than the limit of {} MiB", OBJECT_BYTES >> 20)
}

/// A mistake made in every pod of a large file is not worth reporting more often than this.
pub const WARNINGS: usize = 100;

/// The most pods that are traced for one request, or for one Job. Past this many, an even sample is
/// traced.
pub const PODS_TRACED: usize = 100;

pub const TOPOLOGY_LEVELS: usize = 8;
/// No longer than GPU usage is kept by default.
pub const BUDGET_PERIOD: Duration = Duration::from_secs(92 * 24 * 3600);
/// The gateway keeps all of a dry run's objects in memory.
pub const DRY_RUN_OBJECTS: usize = 20_000;

/// A report from an agent travels in one NATS message.
pub const REPORT_BYTES: usize = 1_000_000;
pub const DEVICES_PER_PLUGIN: usize = 2048;
pub const DEVICES_PER_NODE: usize = 4096;
pub const DEVICE_ID_BYTES: usize = 63;
/// The grace period of a pod that names none.
pub const DEFAULT_GRACE_SECONDS: u32 = 30;

/// Namespaces and storage objects in one `apply`, which the gateway keeps in memory.
pub const RELATED_OBJECTS: usize = 20_000;
/// Of the volumes that could be bound to one claim, the smallest this many are considered.
pub const VOLUMES_CONSIDERED: usize = 500;

pub const PLUGINS_PER_POD: usize = 8;
/// One request of a pod or a node, and the workload and the parameters of one pod, each as JSON.
pub const PLUGIN_VALUE_BYTES: usize = 16 << 10;
pub const PLUGIN_OUTPUT_BYTES: usize = 16 << 20;
/// The pods of one Allocate, whose answer travels in one NATS message.
pub const ALLOCATED_AT_ONCE: u32 = 500;
pub const ADJUSTMENTS_PER_NODE: usize = 64;

/// Kubernetes keeps higher values for its system classes.
pub const USER_PRIORITY_MAX: i32 = 1_000_000_000;

/// The jobs that one pod or Job waits for.
pub const DEPENDENCIES: usize = 1000;
/// In one request, the pairs of a pod or Job that waits and a pod or Job that it waits for.
pub const DEPENDENCY_PAIRS: usize = 1_000_000;
pub const INDEX_RANGES: u32 = 10_000;
/// The values of one Secret or ConfigMap, as on Kubernetes, and a submitter's variables.
pub const DATA_BYTES: usize = 1 << 20;
/// The Secrets and ConfigMaps that one pod refers to.
pub const DATA_REFERENCES: usize = 64;
/// One compressed upload, one input or one result. The gateway keeps it in memory.
pub const ATTACHMENT_BYTES: usize = 64 << 20;
/// All that one token has stored, and that is still needed.
pub const ATTACHMENT_BYTES_PER_TOKEN: usize = 2 << 30;
pub const UNPACKED_UPLOAD_BYTES: u64 = 1 << 30;
pub const UPLOAD_FILES: usize = 100_000;
/// The tasks of an array in which each is a job of its own.
pub const ARRAY_TASKS: usize = 100_000;
/// The steps of one run that are recorded.
pub const STEPS: u32 = 40_000;

/// Kubernetes' limits on a ResourceClaim.
pub const DEVICES_PER_CLAIM: usize = 32;
pub const PODS_PER_CLAIM: usize = 256;
pub const SELECTOR_BYTES: usize = 10 << 10;
/// Bounds the depth of the search for a pod's devices.
pub const DEVICE_REQUESTS_PER_POD: usize = 128;
/// The estimated cost of all of a pod's selectors for one device. Each runs on every device.
pub const SELECTOR_COST_PER_POD: u64 = 10_000;

/// The Reservations that have yet to end. Each may be tried on every node.
pub const ADVANCE_RESERVATIONS: usize = 200;
