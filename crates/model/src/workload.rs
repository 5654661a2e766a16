//! A job as its submitter sees it: one thing with one name, whether a pod, a gang or a Job.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::job::{JobProgress, JobSpec};
use crate::labels::Labels;
use crate::names;
use crate::pod::Outcome;
use crate::reason::{Cause, Reason};
use crate::run::RunStatus;
use crate::shape::Shape;
use crate::time::Timestamp;

/// In the order in which a name is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum WorkloadKind {
    Pod,
    Job,
    /// The pods of one binding that belong to no Job.
    Gang,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkloadState {
    #[default]
    Pending,
    Held,
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

impl WorkloadState {
    pub const ALL: [Self; 6] =
        [Self::Pending, Self::Held, Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled];

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Cancelled)
    }
}

impl std::fmt::Display for WorkloadState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl std::str::FromStr for WorkloadState {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let found =
            Self::ALL.into_iter().find(|state| state.to_string().eq_ignore_ascii_case(text));
        found.ok_or("choose from pending, held, running, succeeded, failed and cancelled")
    }
}

/// How many of a job's pods are in each phase.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseCounts {
    pub waiting: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
}

/// The pod that best explains a job's state: of those that wait, or else of those that failed by
/// themselves, the first.
#[derive(Clone, Debug)]
pub struct TellingPod {
    pub uid: Uuid,
    pub name: String,
    pub index: Option<u32>,
    pub node: Option<String>,
    pub attempt: i32,
    /// Why it waits, if it does.
    pub reason: Option<Reason>,
    pub status: Option<RunStatus>,
}

#[derive(Clone, Debug)]
pub struct WorkloadRecord {
    /// Higher for every later job.
    pub number: i64,
    pub kind: WorkloadKind,
    pub namespace: String,
    pub name: String,
    /// The name of a token.
    pub owner: Option<String>,
    pub queue: String,
    pub labels: Labels,
    /// What each pod asks for.
    pub shape: Arc<Shape>,
    pub counts: PhaseCounts,
    pub job: Option<(Box<JobSpec>, JobProgress)>,
    /// `None` for a Job that has no pods.
    pub pod: Option<TellingPod>,
    pub submitted_at: Timestamp,
    /// Of the pods' latest runs, when the first began.
    pub started_at: Option<Timestamp>,
    /// When the last pod that has ended did so.
    pub last_ended_at: Option<Timestamp>,
    /// The time of the reading.
    pub now: Timestamp,
    /// Over all of a pod's runs. Counted only when pods are listed one by one.
    pub gpu_hours: f64,
}

impl WorkloadRecord {
    /// `None` until every pod has stopped.
    fn outcome(&self) -> Option<Outcome> {
        let PhaseCounts { waiting, running, failed, .. } = self.counts;
        match &self.job {
            _ if waiting + running > 0 => None,
            Some((spec, progress)) => progress.outcome(spec),
            None => Some(if failed > 0 { Outcome::Failed } else { Outcome::Succeeded }),
        }
    }

    pub fn state(&self) -> WorkloadState {
        let is_because = |word: &str| self.cause().is_some_and(|(reason, _)| reason == word);
        match self.outcome() {
            Some(Outcome::Succeeded) => WorkloadState::Succeeded,
            Some(Outcome::Failed) if is_because(names::CANCELLED) => WorkloadState::Cancelled,
            Some(Outcome::Failed) => WorkloadState::Failed,
            None if self.counts.running > 0 => WorkloadState::Running,
            None if is_because(&Cause::Held.to_string()) => WorkloadState::Held,
            None => WorkloadState::Pending,
        }
    }

    /// Why the job waits, or why it failed: a word and a sentence.
    pub fn cause(&self) -> Option<(String, String)> {
        match self.outcome() {
            Some(Outcome::Succeeded) => None,
            Some(Outcome::Failed) => self.cause_of_failure(),
            None if self.counts.running > 0 => None,
            None => self.waiting_reason().map(|reason| (reason.cause.to_string(), reason.message)),
        }
    }

    fn waiting_reason(&self) -> Option<Reason> {
        let of_pod = || self.pod.as_ref()?.reason.clone();
        let Some((spec, progress)) = &self.job else { return of_pod() };
        match progress.gates.reason() {
            Some(reason) => Some(reason),
            None if spec.suspended => Some(Reason::new(Cause::Held, "it is suspended")),
            None if self.counts.waiting > 0 => of_pod(),
            None => Some(Reason::new(Cause::BackOff, "its pods are run again after a pause")),
        }
    }

    fn cause_of_failure(&self) -> Option<(String, String)> {
        let of_pod = self.pod.as_ref().filter(|_| self.counts.failed > 0).map(|pod| {
            let (reason, message) = RunStatus::cause_of_failure(pod.status.as_ref());
            match self.kind {
                WorkloadKind::Pod => (reason, message),
                _ => (reason, format!("pod {}: {message}", pod.name)),
            }
        });
        let of_job = self.job.as_ref().and_then(|(spec, progress)| progress.cause_of_failure(spec));
        match (of_job, of_pod) {
            (Some((reason, message)), Some((pod_reason, detail))) if pod_reason != reason => {
                Some((reason, format!("{message}; {detail}")))
            }
            (of_job, of_pod) => of_job.or(of_pod),
        }
    }

    /// The code that the telling pod's command ended with, once the job has ended.
    pub fn exit_code(&self) -> Option<i32> {
        match self.outcome()? {
            Outcome::Succeeded => Some(0),
            Outcome::Failed => self.pod.as_ref()?.status.as_ref()?.exit_code,
        }
    }

    pub fn ended_at(&self) -> Option<Timestamp> {
        self.outcome().map(|_| self.last_ended_at.unwrap_or(self.submitted_at))
    }
}
