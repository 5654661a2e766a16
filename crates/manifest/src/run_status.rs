//! What an agent says of a pod, as the fields of a Pod's status.

use berth_model::cards::ContainerRole;
use berth_model::run::{ContainerState, ContainerStatus, Exit, RunStatus};
use serde_json::{Value, json};

pub fn add(run: &RunStatus, status: &mut Value) {
    let (mains, inits): (Vec<_>, Vec<_>) =
        run.containers.iter().partition(|own| own.role == ContainerRole::Main);
    for (field, containers) in [("containerStatuses", mains), ("initContainerStatuses", inits)] {
        if !containers.is_empty() {
            status[field] = containers.into_iter().map(container).collect();
        }
    }
    if let Some((reason, message)) = &run.trouble {
        (status["reason"], status["message"]) = (reason.as_str().into(), message.as_str().into());
    }
    let unenforced = Vec::from_iter(run.unenforced.iter().map(String::as_str)).join("; ");
    let overrun = run.overrun.clone().unwrap_or_default();
    for (kind, message) in [("GpuMemoryOverrun", overrun), ("LimitsNotEnforced", unenforced)] {
        if let Some(conditions) = status["conditions"].as_array_mut()
            && !message.is_empty()
        {
            conditions
                .push(json!({"type": kind, "status": "True", "reason": kind, "message": message}));
        }
    }
}

fn container(own: &ContainerStatus) -> Value {
    let ended = own.exit.as_ref().map_or(json!({}), |Exit { code, reason, message }| {
        json!({"terminated": {"exitCode": code, "reason": reason, "message": message}})
    });
    let (state, last) = match &own.state {
        ContainerState::Waiting(reason) => (json!({"waiting": {"reason": reason}}), ended),
        ContainerState::Running(since) => (json!({"running": {"startedAt": since}}), ended),
        ContainerState::Ended => (ended, json!({})),
    };
    json!({
        "name": own.name,
        "ready": matches!(own.state, ContainerState::Running(_)),
        "restartCount": own.restarts,
        "state": state,
        "lastState": last,
    })
}
