//! Cards, against stand-ins for the vendors' drivers. `scripts/gpu-check` tries a real card.

mod amd;
mod backstop;
mod cap;
mod containers;
mod discovery;
mod doctor;
mod faults;
mod idle;
mod kubelet;
mod training;
mod vendor_plugin;

use std::path::Path;

use serde_json::{Value, json};

use crate::support::Pods;
use crate::support::objects::Edit;

const GPU: &str = "nvidia.com/gpu";

/// The number of the pod's first card in the stand-in NVML.
fn card(pods: &Pods, pod: &str) -> String {
    pods.devices(pod)[0]["id"].as_str().unwrap().replace("GPU-", "")
}

/// The pod, with this machine's /usr and `dir` mounted in its first container.
fn with_machines_programs(mut pod: Value, dir: &Path) -> Value {
    let paths = [("usr", Path::new("/usr")), ("driver", dir)];
    let mounts =
        paths.map(|(name, path)| json!({"name": name, "mountPath": path, "readOnly": true}));
    pod["spec"]["containers"][0]["volumeMounts"] = json!(mounts);
    let volumes = paths.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    pod.with(json!({"spec": {"volumes": volumes}}))
}
