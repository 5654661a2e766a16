//! Whether the cluster is ready for use.

use std::fs;
use std::time::Duration;

use anyhow::anyhow;

use crate::dir::{DataDir, write_private};
use crate::names::{AGENT, KUBE_BRIDGE, NATS, POSTGRES, SUPERVISOR};
use crate::process::TrackedProcess;

/// Postgres may have a long log to replay.
pub const READY_TIMEOUT: Duration = Duration::from_secs(300);
pub const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub fn timed_out(dir: &DataDir) -> anyhow::Error {
    anyhow!("Berth did not become ready; see the logs in {}", dir.log_dir().display())
}

/// Whether the gateway has a heartbeat from each service that now runs, and there is a leader.
pub fn is_ready(dir: &DataDir) -> bool {
    let status = dir.read_env().and_then(|gateway| gateway.client().ok()?.probe());
    let Some(status) = status.filter(|status| status.leader.is_some()) else { return false };
    let has_bridge = TrackedProcess::find(dir, KUBE_BRIDGE).is_some();
    if has_bridge && status.kubernetes.as_ref().is_none_or(|cluster| cluster.bridge.is_none()) {
        return false;
    }
    let joined_pid = fs::read_to_string(dir.agent_dir().join(berth_agent::JOINED_FILE)).ok();
    dir.process_names().iter().all(|name| {
        TrackedProcess::find(dir, name).is_some_and(|process| {
            [POSTGRES, NATS].contains(&name.as_str())
                || status.services.iter().any(|service| service.pid == process.pid())
                || (name == AGENT && joined_pid == Some(process.pid().to_string()))
        })
    })
}

/// Records that the supervisor, which is this process, has seen everything become ready.
pub fn mark_ready(dir: &DataDir) -> anyhow::Result<()> {
    write_private(&dir.ready_file(), &std::process::id().to_string())
}

/// A mark that an earlier supervisor left does not count.
pub fn is_marked_ready(dir: &DataDir) -> bool {
    let marked_by = fs::read_to_string(dir.ready_file()).ok();
    TrackedProcess::find(dir, SUPERVISOR)
        .is_some_and(|supervisor| marked_by == Some(supervisor.pid().to_string()))
}
