//! Jobs as their submitters see them: a pod, a gang or a Job, under one name.

use std::collections::BTreeMap;

use berth_model::job_record::JobStep;
use berth_model::workload::{WorkloadKind, WorkloadState};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobSummary {
    /// Higher for every later job.
    pub number: i64,
    pub namespace: String,
    pub name: String,
    /// Pod, Gang or Job.
    #[schema(value_type = String)]
    pub kind: WorkloadKind,
    /// The name of its submitter's token.
    pub owner: Option<String>,
    pub queue: String,
    pub labels: BTreeMap<String, String>,
    /// Pending, Held, Running, Succeeded, Failed or Cancelled.
    #[schema(value_type = String)]
    pub state: WorkloadState,
    /// Why it waits or has failed, in a word and in a sentence.
    pub reason: Option<String>,
    pub message: Option<String>,
    /// Null until it has ended, and if its command never ran.
    pub exit_code: Option<i32>,
    /// What each of its pods asks for.
    pub gpus: f64,
    pub pod_counts: JobPodCounts,
    /// For a single pod.
    pub node: Option<String>,
    /// RFC 3339.
    pub submitted_at: String,
    pub started_at: Option<String>,
    pub ended_at: Option<String>,
    /// From `startedAt` to its end, or to now.
    pub run_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct JobPodCounts {
    /// How many must succeed.
    pub total: u32,
    pub waiting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobList {
    /// Oldest first.
    pub items: Vec<JobSummary>,
    /// Older jobs match too, and are left out.
    pub truncated: bool,
}

/// What a job asked for, what it used, and how it ended.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobReport {
    #[serde(flatten)]
    pub summary: JobSummary,
    pub command: Vec<String>,
    /// For each pod.
    pub requested: Requested,
    /// Peaks are those of the pod that used most, and times are sums.
    pub used: Used,
    /// Of a Job, such as `3,7-9`.
    pub failed_indexes: Option<String>,
    /// In order of index or rank.
    pub pods: Vec<PodReport>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Requested {
    pub gpus: f64,
    pub gpu_memory_mib: Option<u64>,
    pub cpu: Option<f64>,
    pub memory_mib: Option<u64>,
    pub time_limit_seconds: Option<u64>,
}

/// A figure is null if nothing measured it. All but `gpuHours` are of each pod's latest run.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Used {
    /// As allocated.
    pub gpu_hours: f64,
    /// How busy its cards were on average. A shared card counts its other pods' work too.
    pub gpu_busy_percent: Option<f64>,
    pub peak_gpu_memory_mib: Option<u64>,
    pub peak_memory_mib: Option<u64>,
    pub cpu_seconds: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PodReport {
    #[serde(flatten)]
    pub summary: JobSummary,
    /// Its index in a Job, or its rank in a gang.
    pub index: u32,
    /// How often it has been started.
    pub runs: u32,
    pub used: Used,
    /// How busy its cards were, in percent, over equal steps of its latest run.
    #[schema(value_type = Vec<u32>)]
    pub gpu_busy: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum JobAction {
    Cancel,
    Hold,
    Release,
    Requeue,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobNames {
    pub namespace: String,
    /// Names or numbers.
    pub names: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct JobSteps {
    #[schema(value_type = Vec<Object>)]
    pub steps: Vec<JobStep>,
}

/// A field that is null stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct JobEdit {
    pub namespace: String,
    /// Of lone pods and gangs.
    pub names: Vec<String>,
    /// The annotation `berth.dev/details`.
    pub details: Option<String>,
    /// Only for a job that waits.
    pub queue: Option<String>,
    /// Only for a job that waits. 0 is no limit.
    pub time_limit_seconds: Option<u32>,
    /// The name of an array, and how many of its tasks may run at once. 0 is no limit.
    pub throttle: Option<ArrayThrottle>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ArrayThrottle {
    pub array: String,
    pub tasks: u16,
}
