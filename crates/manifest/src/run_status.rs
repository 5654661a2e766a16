//! Renders an agent's report on a pod as fields of the Pod's status.

use berth_model::cards::ContainerRole;
use berth_model::run::{ContainerState, ContainerStatus, Exit, RunStatus};
use berth_model::signals::explain_exit_code;
use serde_json::{Value, json};

pub fn add(run: &RunStatus, status: &mut Value) {
    let (mains, inits): (Vec<_>, Vec<_>) =
        run.containers.iter().partition(|container| container.role == ContainerRole::Main);
    for (field, containers) in [("containerStatuses", mains), ("initContainerStatuses", inits)] {
        if !containers.is_empty() {
            status[field] = containers.into_iter().map(container_status).collect();
        }
    }
    if let Some((reason, message)) = &run.problem {
        status["reason"] = reason.as_str().into();
        status["message"] = message.as_str().into();
    } else if let Some(meaning) = run.exit_code.and_then(explain_exit_code) {
        status["reason"] = "Error".into();
        status["message"] = meaning.into();
    }
    let unenforced = Vec::from_iter(run.unenforced.iter().map(String::as_str)).join("; ");
    let overrun = run.gpu_memory_excess.clone().unwrap_or_default();
    for (kind, message) in [("GpuMemoryOverrun", overrun), ("LimitsNotEnforced", unenforced)] {
        if let Some(conditions) = status["conditions"].as_array_mut()
            && !message.is_empty()
        {
            conditions
                .push(json!({"type": kind, "status": "True", "reason": kind, "message": message}));
        }
    }
}

fn container_status(status: &ContainerStatus) -> Value {
    let ended = status.exit.as_ref().map_or(json!({}), |Exit { code, reason, message }| {
        json!({"terminated": {"exitCode": code, "reason": reason, "message": message}})
    });
    let (state, last) = match &status.state {
        ContainerState::Waiting(reason) => (json!({"waiting": {"reason": reason}}), ended),
        ContainerState::Running(since) => (json!({"running": {"startedAt": since}}), ended),
        ContainerState::Ended => (ended, json!({})),
    };
    json!({
        "name": status.name,
        "ready": matches!(status.state, ContainerState::Running(_)) && !status.is_unready,
        "restartCount": status.restarts,
        "state": state,
        "lastState": last,
    })
}
