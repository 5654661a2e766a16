//! What a job's submitter said of it, beyond what Berth schedules by. It is stored in the annotation
//! `berth.dev/details`, so it holds no secret, and a new field needs a default.

use berth_model::is_default;
use berth_slurm_syntax::requests::Warning;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    /// It runs a script.
    #[default]
    Batch,
    /// It lasts as long as the `srun` or `salloc` that made it.
    Attended,
    /// It lasts until it is cancelled.
    Unattended,
}

/// In MiB.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(clippy::enum_variant_names, reason = "they are named as the flags are")]
pub enum Memory {
    PerNode(u64),
    PerCpu(u64),
    PerGpu(u64),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Details {
    pub name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub kind: Kind,
    /// The submitter's, on the machine that the job was submitted from.
    pub login: String,
    pub uid: u32,
    pub umask: u32,
    pub folder: String,
    /// By rank, how many tasks each node has.
    pub tasks: Vec<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub command: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub partition: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub account: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub qos: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub reservation: Option<String>,

    #[serde(skip_serializing_if = "is_default")]
    pub comment: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub dependency: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub constraint: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub node_list: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Option<String>,
    /// As `squeue` prints it, such as `gres:gpu:a100:2`.
    #[serde(skip_serializing_if = "is_default")]
    pub gres: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub memory: Option<Memory>,
    #[serde(skip_serializing_if = "is_default")]
    pub cpus_per_task: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub gpus_per_task: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub tasks_per_gpu: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub begin: Option<u32>,
    /// This and the next two are patterns.
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub output: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub appends: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub is_never_requeued: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub warning: Option<Warning>,
    /// Those of [`RENDEZVOUS_VARIABLES`] that the submitter has set.
    #[serde(skip_serializing_if = "is_default")]
    pub own_variables: Vec<String>,
}

/// What Berth sets for PyTorch. They count pods and not tasks, and launchers that know Slurm refuse to
/// start if they find them.
pub const RENDEZVOUS_VARIABLES: [&str; 12] = [
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "NODE_RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "NNODES",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
    "PET_NODE_RANK",
    "PET_NNODES",
];

impl Details {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("details have only string keys")
    }
}
