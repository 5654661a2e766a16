//! A GPUManager's status.

use std::time::SystemTime;

use berth_kube::crd::gpu_manager::{Condition, Status};
use serde_json::Value;

use crate::object::{field, metadata};
use crate::spec::split_image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Running,
    Upgrading,
    Unhealthy,
    /// The operator keeps retrying.
    Failed,
    /// Another GPUManager has the cluster.
    Conflict,
    Deleting,
}

impl Phase {
    /// The value of `status.phase`.
    fn name(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Upgrading => "Upgrading",
            Self::Unhealthy => "Unhealthy",
            Self::Failed => "Failed",
            Self::Conflict => "Idle",
            Self::Deleting => "Deleting",
        }
    }
}

/// The result of one pass.
pub struct Outcome {
    pub phase: Phase,
    /// One word: the `reason` of the Ready condition.
    pub reason: &'static str,
    pub message: String,
    /// The step of an upgrade.
    pub step: Option<&'static str>,
    pub retry_count: i64,
}

impl Outcome {
    pub fn new(phase: Phase, reason: &'static str, message: impl Into<String>) -> Self {
        Self { phase, reason, message: message.into(), step: None, retry_count: 0 }
    }

    /// The new status of `gpu_manager`.
    pub fn status(&self, gpu_manager: &Value, wanted_image: &str) -> Status {
        let previous = status_of(gpu_manager);
        let generation = metadata(gpu_manager).generation;
        let condition = |kind: &str, is_true: bool, reason: &str| {
            let is_ready_condition = kind == "Ready";
            let status = if is_true { "True" } else { "False" };
            // Each step of an upgrade is timed from its own start.
            let is_unchanged = |old: &&Condition| {
                let is_same_step =
                    old.reason.as_deref() == Some(reason) && old.observed_generation == generation;
                old.status.as_deref() == Some(status) && (is_ready_condition || is_same_step)
            };
            let last_transition_time = match find_condition(&previous, kind).filter(is_unchanged) {
                Some(old) => old.last_transition_time.clone(),
                None => Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
            };
            let message = if is_ready_condition || is_true { &self.message } else { "" };
            Condition {
                r#type: Some(kind.to_owned()),
                status: Some(status.to_owned()),
                reason: Some(reason.to_owned()),
                message: Some(message.to_owned()),
                observed_generation: generation,
                last_transition_time,
            }
        };
        let is_running = self.phase == Phase::Running;
        let image = if is_running { Some(wanted_image) } else { previous.image.as_deref() };
        Status {
            phase: Some(self.phase.name().to_owned()),
            reason: Some(self.message.clone()),
            retry_count: Some(self.retry_count),
            observed_generation: generation,
            version: image.map(|image| split_image(image).1.unwrap_or_default().to_owned()),
            image: image.map(str::to_owned),
            conditions: Some(vec![
                condition("Ready", is_running, self.reason),
                condition("Upgrading", self.step.is_some(), self.step.unwrap_or("None")),
            ]),
        }
    }
}

pub fn status_of(gpu_manager: &Value) -> Status {
    field(gpu_manager, "status")
}

pub fn find_condition<'a>(status: &'a Status, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().flatten().find(|condition| condition.r#type.as_deref() == Some(kind))
}
