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
    Idle,
    Deleting,
}

/// The result of one pass.
pub struct Outcome {
    pub phase: Phase,
    /// One word: the `reason` of the Ready condition.
    pub cause: &'static str,
    pub reason: String,
    /// The step of an upgrade.
    pub step: Option<&'static str>,
    pub retry_count: i64,
}

impl Outcome {
    pub fn new(phase: Phase, cause: &'static str, reason: impl Into<String>) -> Self {
        Self { phase, cause, reason: reason.into(), step: None, retry_count: 0 }
    }

    /// The new status of the GPUManager `object`.
    pub fn status(&self, object: &Value, wanted_image: &str) -> Status {
        let previous = status_of(object);
        let generation = metadata(object).generation;
        let condition = |kind: &str, is_true: bool, cause: &str| {
            let is_ready_condition = kind == "Ready";
            let status = if is_true { "True" } else { "False" };
            // Each step of an upgrade is timed from its own start.
            let is_unchanged = |old: &&Condition| {
                let is_same_step =
                    old.reason.as_deref() == Some(cause) && old.observed_generation == generation;
                old.status.as_deref() == Some(status) && (is_ready_condition || is_same_step)
            };
            let last_transition_time = match find_condition(&previous, kind).filter(is_unchanged) {
                Some(old) => old.last_transition_time.clone(),
                None => Some(humantime::format_rfc3339_seconds(SystemTime::now()).to_string()),
            };
            let message = if is_ready_condition || is_true { &self.reason } else { "" };
            Condition {
                r#type: Some(kind.to_owned()),
                status: Some(status.to_owned()),
                reason: Some(cause.to_owned()),
                message: Some(message.to_owned()),
                observed_generation: generation,
                last_transition_time,
            }
        };
        let is_running = self.phase == Phase::Running;
        let image = if is_running { Some(wanted_image) } else { previous.image.as_deref() };
        Status {
            phase: Some(format!("{:?}", self.phase)),
            reason: Some(self.reason.clone()),
            retry_count: Some(self.retry_count),
            observed_generation: generation,
            version: image.map(|image| split_image(image).1.unwrap_or_default().to_owned()),
            image: image.map(str::to_owned),
            conditions: Some(vec![
                condition("Ready", is_running, self.cause),
                condition("Upgrading", self.step.is_some(), self.step.unwrap_or("None")),
            ]),
        }
    }
}

pub fn status_of(manager: &Value) -> Status {
    field(manager, "status")
}

pub fn find_condition<'a>(status: &'a Status, kind: &str) -> Option<&'a Condition> {
    status.conditions.iter().flatten().find(|condition| condition.r#type.as_deref() == Some(kind))
}
