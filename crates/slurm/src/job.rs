//! Any job of Berth's, in Slurm's words.

use std::path::Path;

use berth_model::job_record::JobRecord;
use berth_model::names;
use berth_model::workload::WorkloadState;
use berth_slurm_syntax::patterns::{self, Values};
use berth_slurm_syntax::{host_list, sizes};

use crate::details::{Details, Kind, Memory};
use crate::status::Status;

/// In the order in which `squeue` sorts them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Pending,
    Running,
    Completing,
    Completed,
    Cancelled,
    Failed,
    Timeout,
    NodeFail,
    Preempted,
    OutOfMemory,
}

const STATES: [(State, &str, &str); 10] = [
    (State::Pending, "PENDING", "PD"),
    (State::Running, "RUNNING", "R"),
    (State::Completing, "COMPLETING", "CG"),
    (State::Completed, "COMPLETED", "CD"),
    (State::Cancelled, "CANCELLED", "CA"),
    (State::Failed, "FAILED", "F"),
    (State::Timeout, "TIMEOUT", "TO"),
    (State::NodeFail, "NODE_FAIL", "NF"),
    (State::Preempted, "PREEMPTED", "PR"),
    (State::OutOfMemory, "OUT_OF_MEMORY", "OOM"),
];
/// Slurm's states that no job of Berth's is ever in.
const OTHER_STATES: &str = "SUSPENDED S CONFIGURING CF BOOT_FAIL BF DEADLINE DL RESIZING RS REQUEUED RQ \
    REQUEUE_HOLD RH REQUEUE_FED RF RESV_DEL_HOLD RD REVOKED RV SIGNALING SI SPECIAL_EXIT SE STAGE_OUT SO STOPPED ST";

impl State {
    pub fn name(self) -> &'static str {
        STATES[self as usize].1
    }

    pub fn code(self) -> &'static str {
        STATES[self as usize].2
    }

    pub fn has_ended(self) -> bool {
        self >= Self::Completed
    }

    /// `None` for an empty list.
    pub fn parse_list(words: &[&str]) -> anyhow::Result<Option<Vec<Self>>> {
        let mut states = Vec::new();
        for word in words {
            let upper = word.to_uppercase();
            let named =
                STATES.iter().filter(|(_, name, code)| ["ALL", name, code].contains(&&*upper));
            let count = states.len();
            states.extend(named.map(|(state, ..)| *state));
            let is_known =
                states.len() > count || OTHER_STATES.split_whitespace().any(|other| other == upper);
            anyhow::ensure!(is_known, "Invalid job state specified: {word}");
        }
        Ok((!words.is_empty()).then_some(states))
    }
}

#[derive(Clone, serde::Deserialize)]
#[serde(from = "JobRecord")]
pub struct Job {
    pub record: JobRecord,
    /// Mostly empty for a job that these commands did not submit.
    pub details: Details,
    /// The indexes of the waiting tasks that this one stands for in a table, if they are several.
    pub folded: Option<String>,
}

impl From<JobRecord> for Job {
    fn from(mut record: JobRecord) -> Self {
        record.pods.shrink_to_fit();
        let details =
            serde_json::from_str(&std::mem::take(&mut record.details)).unwrap_or_else(|_| {
                Details {
                    name: record.array.as_ref().map_or(&record.name, |array| &array.name).clone(),
                    ..Details::default()
                }
            });
        Self { record, details, folded: None }
    }
}

impl Job {
    /// Whether its pods can run steps.
    pub fn is_slurms(&self) -> bool {
        !self.details.tasks.is_empty()
    }

    pub fn has_script(&self) -> bool {
        self.is_slurms() && self.details.kind == Kind::Batch
    }

    /// `7`, `7_3` or `7_[3-5%2]`
    pub fn id(&self) -> String {
        match (&self.record.array, self.task_ids()) {
            (Some(array), Some(tasks)) if self.folded.is_some() => {
                format!("{}_[{tasks}]", array.number)
            }
            (Some(array), _) => format!("{}_{}", array.number, array.index),
            (None, _) => self.record.number.to_string(),
        }
    }

    /// `3` or `3-5%2`
    pub fn task_ids(&self) -> Option<String> {
        let array = self.record.array.as_ref()?;
        Some(match (&self.folded, array.throttle) {
            (Some(tasks), Some(throttle)) => format!("{tasks}%{throttle}"),
            (Some(tasks), None) => tasks.clone(),
            (None, _) => array.index.to_string(),
        })
    }

    pub fn number(&self) -> i64 {
        if self.folded.is_some() { self.array_number() } else { self.record.number }
    }

    /// Outside an array, the job's own.
    pub fn array_number(&self) -> i64 {
        self.record.array.as_ref().map_or(self.record.number, |array| array.number)
    }

    pub fn user(&self) -> &str {
        let login = Some(&self.details.login).filter(|login| !login.is_empty());
        self.record.account.as_ref().or(login).unwrap_or(&self.record.owner)
    }

    /// `user` is a login, a uid or the name of a token.
    pub fn is_of(&self, user: &str) -> bool {
        user == self.user()
            || user == self.record.owner
            || (self.is_slurms() && user.parse() == Ok(self.details.uid))
    }

    pub fn partition(&self) -> &str {
        self.details.partition.as_ref().unwrap_or(&self.record.queue)
    }

    pub fn account(&self) -> &str {
        self.details.account.as_ref().unwrap_or(&self.record.queue)
    }

    pub fn qos(&self) -> &str {
        self.details.qos.as_deref().unwrap_or("normal")
    }

    pub fn state(&self) -> State {
        match (self.record.state, self.record.reason()) {
            (WorkloadState::Pending | WorkloadState::Held, _) => State::Pending,
            (WorkloadState::Running, _) if self.record.is_stopping => State::Completing,
            (WorkloadState::Running, _) => State::Running,
            (WorkloadState::Succeeded, _) => State::Completed,
            _ => self.state_of_failure(),
        }
    }

    /// What a job that has failed, or is being stopped, ends as.
    pub fn state_of_failure(&self) -> State {
        match self.record.reason() {
            names::CANCELLED | names::DEPENDENCY_FAILED => State::Cancelled,
            names::DEADLINE_EXCEEDED => State::Timeout,
            "OOMKilled" => State::OutOfMemory,
            "NodeLost" | "DeviceFailed" | "Returned" => State::NodeFail,
            names::EVICTED
            | "Preempted"
            | "Reclaimed"
            | "Overran"
            | "QueueDrained"
            | "NodeDrained"
            | "GangReleased" => State::Preempted,
            _ => State::Failed,
        }
    }

    /// Slurm's word where it has one, and otherwise Berth's.
    pub fn reason(&self) -> &str {
        match self.record.reason() {
            "" | names::CANCELLED => "None",
            "InsufficientResources"
            | "InsufficientGpu"
            | "InsufficientDevices"
            | "GangDoesNotFit"
            | "NeighbourConflict" => "Resources",
            "Queued" | "RoomHeld" => "Priority",
            "ReservationNotStarted" | "ReservationFull" | "ReservationUnavailable" => "Reservation",
            "Held" => "JobHeldUser",
            "Throttled" => "JobArrayTaskLimit",
            "Error" => "NonZeroExitCode",
            "OOMKilled" => "OutOfMemory",
            names::DEADLINE_EXCEEDED => "TimeLimit",
            names::DEPENDENCY_FAILED => "DependencyNeverSatisfied",
            other => other,
        }
    }

    pub fn reservation(&self) -> Option<&str> {
        self.details.reservation.as_deref()
    }

    /// Why it waits or has failed, in a sentence.
    pub fn message(&self) -> Option<&str> {
        self.record.cause.as_ref().map(|(_, message)| message.as_str())
    }

    /// As it was given, for as long as the job may be waiting for it.
    pub fn open_dependency(&self) -> Option<&str> {
        let is_open =
            self.record.reason().starts_with("Dependency") || self.record.reason() == "Held";
        self.details.dependency.as_deref().filter(|_| is_open)
    }

    /// A code and a signal. The signal is known only if the job's steps were read.
    pub fn exit_status(&self) -> (u8, u8) {
        let script = self.record.steps.iter().find(|step| step.number.is_none());
        match (self.state(), script) {
            (State::Failed, Some(script)) => (script.exit_code, script.signal),
            (State::Failed, None) => (self.record.exit_code.unwrap_or(1) as u8, 0),
            (State::OutOfMemory, _) => (0, Status::OUT_OF_MEMORY.signal),
            _ => (0, 0),
        }
    }

    /// By rank. For a job that waits, where it is expected.
    pub fn nodes(&self) -> Vec<&str> {
        self.record.pods.iter().filter_map(|pod| pod.node.as_deref()).collect()
    }

    /// Empty while it waits.
    pub fn node_list(&self) -> String {
        if self.state() == State::Pending {
            String::new()
        } else {
            host_list::compress(&self.nodes())
        }
    }

    /// By rank.
    pub fn cpus_by_node(&self) -> Vec<u32> {
        self.record.pods.iter().map(|pod| pod.cpu_milli.div_ceil(1000) as u32).collect()
    }

    pub fn cpus(&self) -> u32 {
        self.cpus_by_node().iter().sum()
    }

    pub fn task_count(&self) -> u32 {
        self.details.tasks.iter().sum::<u32>().max(self.record.pods.len() as u32)
    }

    pub fn memory_mib(&self) -> u64 {
        self.record.pods.iter().map(|pod| pod.memory_mib).sum()
    }

    /// As it was asked for: for a node, a CPU or a card.
    pub fn least_memory(&self) -> String {
        sizes::show_mib(match self.details.memory {
            Some(Memory::PerCpu(mib)) => mib,
            _ => self.record.pods.first().map_or(0, |pod| pod.memory_mib),
        })
    }

    /// For each node.
    pub fn gres(&self) -> Option<String> {
        let milli = self.record.pods.first().map_or(0, |pod| pod.gpu_milli);
        self.details
            .gres
            .clone()
            .or((milli > 0).then(|| format!("gres:gpu:{}", milli as f64 / 1000.0)))
    }

    /// `cpu=4,gres/gpu=2,mem=16G,node=1`
    pub fn resources(&self) -> String {
        let gpu_milli: u64 = self.record.pods.iter().map(|pod| pod.gpu_milli).sum();
        let parts = [
            Some(format!("cpu={}", self.cpus())),
            (gpu_milli > 0).then(|| format!("gres/gpu={}", gpu_milli as f64 / 1000.0)),
            (self.memory_mib() > 0).then(|| format!("mem={}", sizes::show_mib(self.memory_mib()))),
            Some(format!("node={}", self.record.pods.len())),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join(",")
    }

    pub fn elapsed(&self, now: i64) -> u64 {
        let span = self.record.started_at.map(|start| self.record.ended_at.unwrap_or(now) - start);
        span.unwrap_or(0).max(0) as u64
    }

    /// When it has started, or is expected to.
    pub fn start(&self) -> Option<i64> {
        let begin = self.details.begin.filter(|_| self.record.reason() == "BeginTime");
        self.record.started_at.or(self.record.expected_start).or(begin.map(i64::from))
    }

    /// When it has ended, or must.
    pub fn end(&self) -> Option<i64> {
        let latest = self.start().zip(self.record.duration_seconds);
        self.record.ended_at.or(latest.map(|(start, limit)| start + limit as i64))
    }

    /// For the names of the batch script's files.
    pub fn pattern_values(&self) -> Values<'_> {
        let index = |index| if self.folded.is_some() { patterns::NO_INDEX } else { index };
        Values {
            job: self.number(),
            array: self.record.array.as_ref().map(|array| (array.number, index(array.index))),
            name: &self.details.name,
            user: self.user(),
            node: self.record.pods.first().and_then(|pod| pod.node.as_deref()),
            ..Values::default()
        }
    }

    fn path(&self, pattern: &str) -> String {
        let name = patterns::expand(pattern, self.pattern_values());
        Path::new(&self.details.folder).join(name).display().to_string()
    }

    pub fn input_file(&self) -> String {
        self.path(self.details.input.as_deref().unwrap_or("/dev/null"))
    }

    pub fn output_file(&self) -> String {
        let default = if self.record.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        self.path(self.details.output.as_deref().unwrap_or(default))
    }

    pub fn error_file(&self) -> String {
        self.details
            .error
            .as_deref()
            .map_or_else(|| self.output_file(), |pattern| self.path(pattern))
    }
}
