//! What a command and a job's node say to each other. The two may be of different releases, so a new
//! field needs a default.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_api::streams::{Terminal, WindowSize};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::status::Status;

/// The socket of the node that this process is on, if it is in a pod.
pub fn socket_path() -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os("POD_SCRATCH_DIR")?).join("berth.sock"))
}

/// Begins each connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Hello {
    pub session: Uuid,
    /// The session has met this node before.
    pub is_resuming: bool,
    pub route: Route,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Route {
    /// From the same pod. The connection ends only with the command.
    Local,
    /// From another node of the job, through a gateway.
    FromJob,
    FromOutside,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum ToNode {
    /// To the first node: the job lasts as long as this link, or until `Release`.
    Attend,
    Release(Status),
    /// To the first node, which answers `Step` or `Refused`.
    CreateStep(StepRequest),
    EndStep {
        status: Status,
        usage: Usage,
    },
    /// Answered by an `Exit` for each task, and then by `Done`.
    Launch(Box<Launch>),
    /// With data, which is answered by `InputTaken`.
    Input,
    CloseInput,
    Resize(WindowSize),
    /// To the tasks that this link launched.
    SignalTasks(i32),
    /// SIGTERM to those tasks, unless they have had it as their job stops.
    Terminate,
    /// Answered by `Done`.
    SignalJob {
        signal: i32,
        target: Target,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub enum FromNode {
    Step(StepLayout),
    Refused(String),
    /// With data.
    Output {
        task: u32,
        is_stderr: bool,
    },
    InputTaken,
    Exit {
        task: u32,
        status: Status,
    },
    Done(Usage),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Target {
    Steps,
    Step(u32),
    /// The batch script's first process alone.
    Shell,
    /// The script, what it has started, and the steps.
    All,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_millis: u64,
    /// Of the largest task, where that is known.
    pub peak_memory_kib: Option<u64>,
}

impl Usage {
    pub fn add(&mut self, other: Self) {
        self.cpu_millis += other.cpu_millis;
        self.peak_memory_kib = self.peak_memory_kib.max(other.peak_memory_kib);
    }
}

/// Whole cards.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum StepCards {
    PerTask(u32),
    /// That many tasks share each card.
    SharedBy(u32),
    PerNode(u32),
    Total(u32),
}

/// What is `None` is as the job has it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepRequest {
    pub name: String,
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cards: Option<StepCards>,
    pub node_list: Vec<String>,
    pub exclude: Vec<String>,
    /// It has none of the job's nodes before this one.
    pub first_rank: Option<u32>,
    /// It waits until its CPUs and cards are those of no other step.
    pub is_exact: bool,
    /// It keeps no other step waiting.
    pub overlaps: bool,
    /// Its tasks keep the job's counts of nodes and tasks.
    pub preserves_variables: bool,
    /// Its tasks see all the cards, even if the job asked for some for each task.
    pub binds_no_cards: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StepLayout {
    pub number: u32,
    pub overlaps: bool,
    pub nodes: Vec<StepNode>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepNode {
    pub rank: usize,
    pub name: String,
    pub pod: String,
    pub first_task: u32,
    pub tasks: u32,
    pub cpus: u32,
    /// For each task, positions among the node's cards of the job. Empty if each sees them all.
    pub cards: Vec<Vec<u32>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub step: u32,
    pub node: StepNode,
    /// The node's position in the step.
    pub node_index: u32,
    pub command: Vec<String>,
    pub folder: String,
    pub variables: BTreeMap<String, String>,
    /// Those of the step, which override the job's.
    pub step_variables: BTreeMap<String, String>,
    /// Patterns of files that the node writes. What has none goes to `srun`.
    pub output: Option<String>,
    pub error: Option<String>,
    pub appends: bool,
    pub has_input: bool,
    /// For task 0.
    pub terminal: Option<Terminal>,
}
