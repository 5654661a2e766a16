//! A GPUManager's status, and when a workload counts as ready.

use std::time::SystemTime;

use berth_manifest::items;
use serde_json::{Value, json};

use crate::operations::title;
use crate::spec::split_image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Running,
    Upgrading,
    Unhealthy,
    /// It is still tried again.
    Failed,
    /// Another GPUManager has the cluster.
    Idle,
    Deleting,
}

pub struct Verdict {
    pub phase: Phase,
    /// One word, for the conditions.
    pub cause: &'static str,
    pub reason: String,
    /// The step of an upgrade.
    pub step: Option<&'static str>,
    pub retry_count: u64,
}

impl Verdict {
    pub fn new(phase: Phase, cause: &'static str, reason: impl Into<String>) -> Self {
        Self { phase, cause, reason: reason.into(), step: None, retry_count: 0 }
    }

    /// `image` is the one that is wanted.
    pub fn status(&self, object: &Value, image: &str) -> Value {
        let (before, generation) = (&object["status"], &object["metadata"]["generation"]);
        let condition = |kind: &str, is_true: bool, cause: &str| {
            let mut own = json!({"type": kind, "status": if is_true { "True" } else { "False" }, "reason": cause, "observedGeneration": generation});
            // Each step of an upgrade is timed from its own start.
            let is_same = |old: &&Value| {
                old["status"] == own["status"]
                    && (kind == "Ready"
                        || old["reason"] == own["reason"]
                            && old["observedGeneration"] == *generation)
            };
            let since = condition_of(object, kind)
                .filter(is_same)
                .map(|old| old["lastTransitionTime"].clone());
            own["lastTransitionTime"] = since.unwrap_or_else(|| {
                humantime::format_rfc3339_seconds(SystemTime::now()).to_string().into()
            });
            own["message"] = if kind == "Ready" || is_true { &self.reason } else { "" }.into();
            own
        };
        let conditions = [
            condition("Ready", self.phase == Phase::Running, self.cause),
            condition("Upgrading", self.step.is_some(), self.step.unwrap_or("None")),
        ];
        let mut status = json!({
            "phase": format!("{:?}", self.phase),
            "reason": self.reason,
            "retryCount": self.retry_count,
            "observedGeneration": generation,
            "conditions": conditions,
        });
        if let Some(running) =
            (self.phase == Phase::Running).then_some(image).or(before["image"].as_str())
        {
            (status["image"], status["version"]) =
                (running.into(), split_image(running).1.unwrap_or_default().into());
        }
        status
    }
}

pub fn condition_of<'o>(object: &'o Value, kind: &str) -> Option<&'o Value> {
    items(&object["status"]["conditions"]).iter().find(|own| own["type"] == kind)
}

pub struct Lag {
    pub message: String,
    /// Its pods are being replaced.
    pub is_rolling: bool,
}

/// `None` if it is ready, or is no workload. Old pods that are available do not count.
pub fn lag(live: &Value) -> Option<Lag> {
    let (status, count) = (&live["status"], |value: &Value| value.as_u64().unwrap_or(0));
    let [wanted, all, updated, available] = match live["kind"].as_str()? {
        "Deployment" | "StatefulSet" => [
            &live["spec"]["replicas"],
            &status["replicas"],
            &status["updatedReplicas"],
            &status["availableReplicas"],
        ],
        "DaemonSet" => [
            &status["desiredNumberScheduled"],
            &status["updatedNumberScheduled"],
            &status["updatedNumberScheduled"],
            &status["numberAvailable"],
        ],
        "Job" => {
            return (count(&status["succeeded"]) == 0).then(|| Lag {
                message: format!("{} has not succeeded", title(live)),
                is_rolling: true,
            });
        }
        _ => return None,
    }
    .map(count);
    let (observed, generation) =
        (count(&status["observedGeneration"]), count(&live["metadata"]["generation"]));
    let is_rolling = observed < generation || updated < wanted || all > updated;
    let state = if observed < generation {
        "has yet to be acted on".to_owned()
    } else if is_rolling {
        format!("is replacing its pods: {updated} of {wanted} are new")
    } else if available < wanted {
        format!("has {available} of {wanted} pods available")
    } else {
        return None;
    };
    Some(Lag {
        message: format!("{} {state}", title(live)),
        is_rolling: is_rolling && generation > 1,
    })
}
