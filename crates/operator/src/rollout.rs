//! Whether a workload is ready.

use k8s_openapi::api::apps::v1::{DaemonSetStatus, DeploymentStatus};
use k8s_openapi::api::batch::v1::JobStatus;
use serde_json::Value;

use crate::object::{field, metadata, title};

/// Why a workload is not ready.
pub struct NotReady {
    pub message: String,
    /// The workload's pods are being replaced.
    pub is_rolling: bool,
}

struct PodCounts {
    observed_generation: i64,
    desired: i64,
    total: i64,
    updated: i64,
    available: i64,
}

fn count(pods: Option<i32>) -> i64 {
    pods.unwrap_or(0).into()
}

/// For a Deployment or a StatefulSet, whose counts have the same names.
fn replica_counts(live: &Value) -> PodCounts {
    let status: DeploymentStatus = field(live, "status");
    PodCounts {
        observed_generation: status.observed_generation.unwrap_or(0),
        desired: field(&live["spec"], "replicas"),
        total: count(status.replicas),
        updated: count(status.updated_replicas),
        available: count(status.available_replicas),
    }
}

fn daemon_set_counts(live: &Value) -> PodCounts {
    let status: DaemonSetStatus = field(live, "status");
    PodCounts {
        observed_generation: status.observed_generation.unwrap_or(0),
        desired: status.desired_number_scheduled.into(),
        total: count(status.updated_number_scheduled),
        updated: count(status.updated_number_scheduled),
        available: count(status.number_available),
    }
}

/// `None` if the object is ready, or is not a workload. Old pods that are available do not count.
pub fn check_rollout(live: &Value) -> Option<NotReady> {
    let counts = match live["kind"].as_str()? {
        "Deployment" | "StatefulSet" => replica_counts(live),
        "DaemonSet" => daemon_set_counts(live),
        "Job" => {
            let status: JobStatus = field(live, "status");
            return (count(status.succeeded) == 0).then(|| NotReady {
                message: format!("{} has not succeeded", title(live)),
                is_rolling: true,
            });
        }
        _ => return None,
    };
    let PodCounts { observed_generation, desired, total, updated, available } = counts;
    let generation = metadata(live).generation.unwrap_or(0);
    let is_rolling = observed_generation < generation || updated < desired || total > updated;
    let state = if observed_generation < generation {
        "has yet to be acted on".to_owned()
    } else if is_rolling {
        format!("is replacing its pods: {updated} of {desired} are new")
    } else if available < desired {
        format!("has {available} of {desired} pods available")
    } else {
        return None;
    };
    Some(NotReady {
        message: format!("{} {state}", title(live)),
        is_rolling: is_rolling && generation > 1,
    })
}
