//! The conditions in the status of Berth's custom resources.

use berth_manifest::items;
use berth_model::text::sanitize;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

pub struct Condition {
    pub kind: &'static str,
    pub is_true: bool,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(
        kind: &'static str,
        is_true: bool,
        reason: impl Into<String>,
        message: &str,
    ) -> Self {
        Self { kind, is_true, reason: reason.into(), message: sanitize(message) }
    }

    /// Whether the spec is in force, given the rest of the status.
    pub fn ready(status: &Value) -> Self {
        match status["refused"].as_str() {
            Some(why) => Self::new("Ready", false, "Refused", why),
            None if status["state"] == "Terminating" => Self::new(
                "Ready",
                false,
                "Terminating",
                "it takes nothing new, and goes once its pods have ended",
            ),
            None => Self::new("Ready", true, "Accepted", "its spec is in force"),
        }
    }
}

/// `before` is the status that the object has now.
pub fn add_conditions(
    status: &mut Value,
    before: &Value,
    generation: &Value,
    conditions: Vec<Condition>,
) {
    let written = conditions.into_iter().map(|Condition { kind, is_true, reason, message }| {
        let state = if is_true { "True" } else { "False" };
        let same = items(&before["conditions"])
            .iter()
            .find(|old| old["type"] == kind && old["status"] == state);
        let since = same
            .map_or_else(|| json!(Time(Timestamp::now())), |old| old["lastTransitionTime"].clone());
        json!({
            "type": kind,
            "status": state,
            "reason": reason,
            "message": message,
            "observedGeneration": generation,
            "lastTransitionTime": since,
        })
    });
    status["conditions"] = written.collect();
    status["observedGeneration"] = generation.clone();
}
