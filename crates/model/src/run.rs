//! A run is one attempt of a pod on a node with an agent. These types pass to and from the agent.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::accounts::RunsAs;
use crate::cards::ContainerRole;
use crate::is_default;
use crate::node_info::{NodeInfo, NodeMetrics};
use crate::placement::Grant;
use crate::pod::{Outcome, PodUid};
use crate::resize::{ResizeRequest, ResizeResult};
use crate::run_usage::RunUsage;
use crate::signals::explain_exit_code;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub pod: PodUid,
    pub attempt: i32,
}

impl std::fmt::Display for RunId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.pod.0, self.attempt)
    }
}

impl RunId {
    pub fn parse(text: &str) -> Option<Self> {
        let (pod, attempt) = text.rsplit_once('-')?;
        Some(Self { pod: PodUid(pod.parse().ok()?), attempt: attempt.parse().ok()? })
    }
}

/// All that a node should be running.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DesiredState {
    /// Changes whenever the agent has something new to do.
    pub digest: String,
    pub runs: Vec<DesiredRun>,
    #[serde(default, rename = "isCordoned", skip_serializing_if = "is_default")]
    pub is_cordoned: bool,
    /// The clients that are waiting to reach a pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub streams: Vec<StreamTicket>,
}

/// Lets a run's supervisor join one client's stream, once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamTicket {
    pub run: RunId,
    pub secret: String,
}

impl DesiredState {
    pub fn of(&self, id: RunId) -> Option<&DesiredRun> {
        self.runs.iter().find(|run| run.id == id)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DesiredRun {
    pub id: RunId,
    /// The pod as `berth get` shows it. Null once the pod has been deleted.
    pub pod: Value,
    /// `None` if the pod was submitted without a token, which takes the bus's credentials.
    #[serde(default)]
    pub submitter: Option<Submitter>,
    pub cards: Vec<Grant>,
    pub gang: Option<GangRank>,
    #[serde(rename = "wishes")]
    pub controls: RunControls,
    /// The device allocations that the ledger already has for this run.
    #[serde(rename = "checkpoint")]
    pub recorded_devices: Vec<DeviceAllocation>,
    pub has_started: bool,
}

impl DesiredRun {
    /// Whether an administrator submitted the pod, or it came with no token.
    pub fn is_trusted(&self) -> bool {
        self.submitter.as_ref().is_none_or(|submitter| submitter.runs_as.is_administrator)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Submitter {
    /// A uid that belongs to the token's name, and to no account.
    pub uid: u32,
    pub runs_as: RunsAs,
}

/// What may change while a pod runs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunControls {
    pub should_stop: bool,
    /// It must stop because it was evicted, and not because it was cancelled or deleted.
    #[serde(skip_serializing_if = "is_default")]
    pub is_evicted: bool,
    /// How many Ctrl-Cs the pod has been sent.
    pub interrupts: u32,
    /// The pod's pinned cores, or else the node's shared cores. Empty means all.
    pub cores: Vec<u32>,
    pub resize: Option<ResizeRequest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GangRank {
    pub rank: u32,
    pub size: u32,
    /// The first member's address.
    pub address: String,
    pub port: u16,
}

/// The devices of one resource that a container has, and how their plugin exposes them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceAllocation {
    pub container: String,
    pub resource: String,
    pub ids: Vec<String>,
    pub options: RunOptions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunOptions {
    pub envs: BTreeMap<String, String>,
    /// Keyed by the path in the container, as `devices` is.
    pub mounts: BTreeMap<String, HostMount>,
    pub devices: BTreeMap<String, HostDevice>,
    pub annotations: BTreeMap<String, String>,
    pub cdi_devices: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostMount {
    pub host_path: String,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HostDevice {
    pub host_path: String,
    /// Letters from `rwm`.
    pub permissions: String,
}

/// An agent's report. It carries whole state, so sending one twice is harmless.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// New each time that the agent starts.
    #[serde(rename = "process")]
    pub instance_id: Uuid,
    /// Set, together with `info`, when the agent joins.
    pub machine: Option<String>,
    #[serde(rename = "isLeaving")]
    pub is_shutting_down: bool,
    #[serde(rename = "facts")]
    pub info: Option<NodeInfo>,
    pub runs: Vec<(RunId, RunEvent)>,
    #[serde(rename = "usage")]
    pub metrics: Option<NodeMetrics>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RunEvent {
    /// The run starts only once the ledger has accepted these devices.
    #[serde(rename = "Booked")]
    DevicesAllocated(Vec<DeviceAllocation>),
    /// A status with an outcome frees the run's allocation.
    Status(RunStatus),
    /// The node cannot run the pod, through no fault of the pod's, so it should be requeued.
    #[serde(rename = "Returned")]
    Rejected(String),
    /// The run is live, but missing from the desired state. With the pod, if the agent has it.
    Unlisted(Option<Value>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReportResponse {
    /// One entry for each run in the report.
    #[serde(rename = "stands")]
    pub should_continue: Vec<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RunStatus {
    pub containers: Vec<ContainerStatus>,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
    /// The run ended because it was asked to stop.
    pub was_stopped: bool,
    /// (reason, message), if the run failed other than by an exit code.
    #[serde(rename = "trouble")]
    pub problem: Option<(String, String)>,
    /// Set while the pod uses more GPU memory than its share.
    #[serde(rename = "overrun")]
    pub gpu_memory_excess: Option<String>,
    /// The limits that could not be set on the pod, each with the reason.
    #[serde(skip_serializing_if = "is_default")]
    pub unenforced: BTreeSet<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub resized: Option<ResizeResult>,
    /// Set once the run has ended.
    #[serde(skip_serializing_if = "is_default")]
    pub usage: Option<RunUsage>,
}

impl RunStatus {
    /// A shell's exit code for a command that cannot be run.
    pub const CANNOT_RUN: i32 = 126;

    /// Why a pod failed whose last report was `status`: a word and a sentence.
    pub fn cause_of_failure(status: Option<&Self>) -> (String, String) {
        let status = status.filter(|status| status.outcome.is_some());
        if let Some(problem) = status.and_then(|status| status.problem.clone()) {
            return problem;
        }
        let message = match status.and_then(|status| status.exit_code) {
            Some(code) => explain_exit_code(code).unwrap_or(format!("it exited with code {code}")),
            None => "it was ended from outside, as when its node is deleted".to_owned(),
        };
        ("Error".to_owned(), message)
    }

    pub fn has_problem(&self, reason: &str) -> bool {
        self.problem.as_ref().is_some_and(|(actual, _)| actual == reason)
    }

    pub fn failed(reason: &str, message: impl Into<String>) -> Self {
        Self {
            outcome: Some(Outcome::Failed),
            exit_code: Some(Self::CANNOT_RUN),
            problem: Some((reason.to_owned(), message.into())),
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub role: ContainerRole,
    pub state: ContainerState,
    pub restarts: u32,
    /// How the container last ended.
    pub exit: Option<Exit>,
    /// It runs, but has yet to pass its startup probe, or fails its readiness probe.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_unready: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ContainerState {
    /// With a one-word reason.
    Waiting(String),
    /// Since a time in RFC 3339.
    Running(String),
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

/// A piece of what a container printed. Stored as a line of JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogLine {
    pub container: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_stderr: bool,
    /// Base64.
    pub data: String,
}
