//! The files of the agent's folder. Their names and their JSON are a released format.
//!
//! ```text
//! joined                  the agent's pid
//! resources               PluginResources
//! served, booked          the files of a KubeletAgent
//! gpu-faults              the Xids that keep cards out of service; see `gpus::faults`
//! gpu-caps/               see `shares::cap`
//! runs/RUN/checkpoint     Checkpoint
//! runs/RUN/plan           RunSpec
//! runs/RUN/controls       Controls
//! runs/RUN/record         SupervisorRecord
//! runs/RUN/usage          UsageHistory
//! runs/RUN/upload, input  the pod's attachments, until they are unpacked
//! runs/RUN/result         what the pod has left, until it is sent
//! runs/RUN/output-OFFSET  lines of output
//! runs/RUN/volumes/NAME   a volume that is a folder
//! ```

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_model::is_default;
use berth_model::resize::ResizeRequest;
use berth_model::run::{DesiredRun, DeviceAllocation, RunStatus};
use berth_runtime::Process;
use berth_settings::Trust;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::run_spec::RunSpec;
use crate::usage_history::UsageHistory;

/// Has the agent's pid, once the agent has joined.
pub const JOINED_FILE: &str = "joined";

/// The content of one file. Give a new field a default, and keep the JSON name of an old one: a newer
/// agent reads an older agent's files, and goes on with the supervisors that the older one started.
pub trait Stored: Serialize + DeserializeOwned {
    const FILE: &'static str;
    /// Whether a write is synced to disk, to survive a crash of the machine.
    const IS_DURABLE: bool;
}

/// The node's copy of what the ledger has about a run.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    #[serde(rename = "order")]
    pub desired: DesiredRun,
    pub allocations: Vec<DeviceAllocation>,
}

impl Stored for Checkpoint {
    const FILE: &str = "checkpoint";
    const IS_DURABLE: bool = true;
}

impl Stored for RunSpec {
    const FILE: &str = "plan";
    const IS_DURABLE: bool = false;
}

/// Written by the agent, for the supervisor.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Controls {
    pub stop: Option<Stop>,
    /// How many times the pod has been sent Ctrl-C.
    pub interrupts: u32,
    /// For each container, the number of starts for which `PreStartContainer` has succeeded.
    #[serde(rename = "cleared")]
    pub pre_starts: BTreeMap<String, u32>,
    /// Overrides [`RunSpec::cores`].
    pub cores: Option<Vec<u32>>,
    pub resize: Option<ResizeRequest>,
    /// The stop is an eviction, so the pod's warning signal comes first.
    #[serde(skip_serializing_if = "is_default")]
    pub is_evicted: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub streams: Vec<StreamInvitation>,
}

/// Where and how the supervisor joins a client that waits for it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct StreamInvitation {
    pub server: String,
    pub trust: Trust,
    pub secret: String,
}

impl Stored for Controls {
    const FILE: &str = "controls";
    const IS_DURABLE: bool = false;
}

/// Why a run must stop.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    #[serde(rename = "Asked")]
    Requested,
    /// The run's capacity may already be another pod's.
    Stale,
    /// The reason and the message of the pod's failure.
    Failed(String, String),
}

impl Stop {
    pub const GPU_MEMORY_OVERRUN: &str = "GpuMemoryOverrun";

    /// Whether the run has what may be another pod's, so that its grace period is cut short.
    pub fn is_urgent(&self) -> bool {
        match self {
            Self::Requested => false,
            Self::Stale => true,
            Self::Failed(reason, _) => reason == Self::GPU_MEMORY_OVERRUN,
        }
    }
}

/// Written by the supervisor, for the agent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SupervisorRecord {
    pub supervisor: Process,
    pub status: RunStatus,
    /// By container, the first process of each that is running.
    #[serde(rename = "roots")]
    pub main_processes: BTreeMap<String, Process>,
    /// The pod's temporary folder, which the agent removes if the supervisor dies.
    pub scratch: Option<PathBuf>,
    /// The commands that Docker runs in the pod's containers, which descend from no main process.
    #[serde(default, skip_serializing_if = "is_default")]
    pub docker_execs: Vec<Process>,
}

impl Stored for SupervisorRecord {
    const FILE: &str = "record";
    const IS_DURABLE: bool = false;
}

impl Stored for UsageHistory {
    const FILE: &str = "usage";
    const IS_DURABLE: bool = false;
}

/// The resources that had device plugins, which the next agent expects to register again.
#[derive(Serialize, Deserialize)]
pub struct PluginResources(pub Vec<String>);

impl Stored for PluginResources {
    const FILE: &str = "resources";
    const IS_DURABLE: bool = false;
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A field that is renamed, dropped or added shows as a difference.
    fn assert_round_trips<T: Stored>(released: Value) {
        let read: T = serde_json::from_value(released.clone()).unwrap();
        assert_eq!(serde_json::to_value(read).unwrap(), released);
    }

    #[test]
    fn a_run_spec_keeps_its_released_json() {
        let security = json!({
            "user": 1, "group": 2, "more_groups": [3], "must_not_be_root": true,
            "is_privileged": false, "may_escalate": false, "has_read_only_root": true,
            "shares_host_pids": false, "shares_host_ipc": false, "unconfined": ["seccomp"],
            "added_capabilities": [], "dropped_capabilities": ["ALL"],
        });
        let image = json!({
            "name": "trainer", "pull_policy": "Never", "nvidia_devices": ["GPU-0"],
            "options": {"envs": {}, "mounts": {}, "devices": {}, "annotations": {}, "cdiDevices": []},
            "volumes": {
                "/a": [{"Empty": "a"}, true],
                "/b": ["Memory", false],
                "/c": [{"BoundedMemory": 1024}, false],
            },
            "security": security,
        });
        let container = json!({
            "name": "main", "role": "main", "command": ["train"], "args": ["--fast"],
            "variables": {"RANK": "0"}, "working_dir": "/work", "needs_clearance": true,
            "limits": {"cpu_milli": 500, "memory_bytes": null},
            "bounds": {"memory_bytes": 4096, "pids": 100, "oom_score_adjustment": 1000},
            "image": image,
            "fence": {
                "denied": {"Ok": [{"major": 195, "minor": 1}]},
                "probe": "/dev/nvidia1", "is_required": true, "cards": 1,
            },
        });
        assert_round_trips::<RunSpec>(json!({
            "containers": [container], "restart": "OnFailure", "grace_seconds": 30,
            "deadline_seconds": 60, "temp_dir": "/tmp", "docker_socket": "/run/docker.sock",
            "cores": [0], "account": {"name": "ada", "uid": 1000, "gid": 1000, "home": null},
            "network": {
                "name": "host", "unguarded": "why",
                "guard": {"cgroup_parent": "/berth-containers/1", "cgroup": "berth-containers/1"},
            },
        }));
    }

    /// A supervisor that an older agent started ignores a control whose name it does not know.
    #[test]
    fn controls_keep_their_released_json() {
        for stop in [json!("Asked"), json!("Stale"), json!({"Failed": ["Reason", "message"]})] {
            assert_round_trips::<Controls>(json!({
                "stop": stop, "interrupts": 1, "cleared": {"main": 2}, "cores": [0, 1],
                "resize": {"number": 1, "limits": {}},
            }));
        }
    }

    #[test]
    fn a_supervisor_record_keeps_its_released_json() {
        assert_round_trips::<SupervisorRecord>(json!({
            "supervisor": "10 100 boot", "roots": {"main": "11 101 boot"}, "scratch": "/tmp/pod",
            "status": {
                "containers": [], "outcome": "Failed", "exitCode": 3, "wasStopped": false,
                "trouble": ["Reason", "message"], "overrun": null,
            },
        }));
    }
}
