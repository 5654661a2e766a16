//! Starting a supervisor. Under systemd, which owns the cgroups, each supervisor gets a delegated
//! scope.

use std::fs::File;
use std::process::{Command, Stdio};

use anyhow::Context;
use berth_runtime::Process;

use super::cgroup::SCOPE_PREFIX;
use super::{SUPERVISE_COMMAND, self_command};
use crate::host;
use crate::store::RunDir;

/// Runs this same program in a new scope, even if the program's file has been replaced. `systemd-run`
/// execs the program, so the pid stays the same.
fn in_scope(name: &str) -> std::io::Result<Command> {
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", "--slice=berth.slice"]);
    command.args([
        "--property=Delegate=yes",
        "--property=TasksMax=infinity",
        "--description=Berth pod",
    ]);
    command.arg(format!("--unit={SCOPE_PREFIX}{name}"));
    command.env_clear().env("PATH", "/usr/bin:/bin").current_dir("/");
    // The agent's /proc/PID/exe is closed to other processes.
    command.stdin(File::open("/proc/self/exe")?).arg("/proc/self/fd/0");
    Ok(command)
}

pub async fn can_create_scopes() -> bool {
    if !(host::is_root() && host::has_systemd()) {
        return false;
    }
    let trial = async {
        let mut command = in_scope(&format!("trial-{}", std::process::id()))?;
        command.arg("--version").stdout(Stdio::null());
        tokio::process::Command::from(command).status().await
    };
    let has_worked = trial.await.is_ok_and(|status| status.success());
    if !has_worked {
        tracing::warn!(
            "systemd-run makes no scope, so the agent creates pods' cgroups without systemd"
        );
    }
    has_worked
}

/// The run's spec must already be stored in `dir`.
pub fn launch(dir: &RunDir, has_scopes: bool) -> anyhow::Result<Process> {
    let mut command = self_command(SUPERVISE_COMMAND);
    command.stdin(Stdio::null());
    if has_scopes {
        command = in_scope(&dir.id.to_string()).context("opening the agent's own program")?;
        command.arg(SUPERVISE_COMMAND);
    }
    command.arg(&dir.path).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child =
        tokio::process::Command::from(command).spawn().context("starting the pod's supervisor")?;
    let process = child.id().and_then(Process::of).unwrap_or_else(host::processes::no_process);
    tokio::spawn(async move { child.wait().await });
    Ok(process)
}
