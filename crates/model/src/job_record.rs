//! One flat record for each lone pod, gang and pod of a Job, for long tables of jobs.
//!
//! Times are Unix seconds. JSON leaves out every field that has its default.

use serde::{Deserialize, Serialize};

use crate::is_default;
use crate::workload::WorkloadState;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct JobRecord {
    pub number: i64,
    pub namespace: String,
    pub name: String,
    /// The name of its submitter's token.
    pub owner: String,
    /// The Unix login that it runs as.
    #[serde(skip_serializing_if = "is_default")]
    pub account: Option<String>,
    pub queue: String,
    #[serde(skip_serializing_if = "is_default")]
    pub priority: i32,
    #[serde(skip_serializing_if = "is_default")]
    pub state: WorkloadState,
    /// It runs, and has been asked to stop.
    #[serde(skip_serializing_if = "is_default")]
    pub is_stopping: bool,
    /// Why it waits, stops or has failed, in a word and in a sentence.
    #[serde(skip_serializing_if = "is_default")]
    pub cause: Option<(String, String)>,
    /// That of its first pod.
    #[serde(skip_serializing_if = "is_default")]
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "is_default")]
    pub restarts: u32,
    /// By rank.
    pub pods: Vec<RecordedPod>,
    #[serde(skip_serializing_if = "is_default")]
    pub array: Option<ArrayTask>,
    pub submitted_at: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub started_at: Option<i64>,
    #[serde(skip_serializing_if = "is_default")]
    pub ended_at: Option<i64>,
    /// As declared, or else the time limit that its queue gave it.
    #[serde(skip_serializing_if = "is_default")]
    pub duration_seconds: Option<u64>,
    /// The annotation `berth.dev/details`.
    #[serde(skip_serializing_if = "is_default")]
    pub details: String,
    /// When it is expected to start, if that was asked for and can be foreseen.
    #[serde(skip_serializing_if = "is_default")]
    pub expected_start: Option<i64>,
    /// Those of its latest run, if they were asked for.
    #[serde(skip_serializing_if = "is_default")]
    pub steps: Vec<JobStep>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RecordedPod {
    /// Empty if it is the job's.
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    /// For a pod that waits, the node that it is expected on.
    #[serde(skip_serializing_if = "is_default")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub has_ended: bool,
    pub cpu_milli: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub memory_mib: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub gpu_milli: u64,
    /// This and the next are what it has used, once it has ended.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_memory_mib: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_millis: u64,
}

/// A job's place in an array, or a pod's in a Job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ArrayTask {
    pub number: i64,
    pub name: String,
    pub index: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub throttle: Option<u32>,
}

/// A command that a job has run within its allocation, as the job itself reports it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct JobStep {
    /// From 0. `None` for the job's own script.
    pub number: Option<u32>,
    pub name: String,
    /// As a host list.
    pub nodes: String,
    pub node_count: u32,
    pub tasks: u32,
    pub cpus: u32,
    pub started_at: i64,
    pub ended_at: Option<i64>,
    pub exit_code: u8,
    /// The signal that ended it, or 0.
    pub signal: u8,
    pub cpu_millis: u64,
    pub peak_memory_kib: Option<u64>,
}

impl JobRecord {
    pub fn pod_name(&self, rank: usize) -> &str {
        let of_pod = self.pods.get(rank).map(|pod| pod.name.as_str());
        of_pod.filter(|name| !name.is_empty()).unwrap_or(&self.name)
    }

    /// The word of [`Self::cause`], or nothing.
    pub fn reason(&self) -> &str {
        self.cause.as_ref().map_or("", |(reason, _)| reason)
    }
}
