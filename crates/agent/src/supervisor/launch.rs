//! Starting a supervisor. Under systemd, which owns the cgroups, each gets a scope that is delegated to it.

use std::process::{Command, Stdio};

use anyhow::Context;
use berth_runtime::Process;

use super::{SUPERVISE_COMMAND, own_command};
use crate::host;
use crate::store::RunDir;

pub const SCOPE_PREFIX: &str = "berth-pod-";

/// `systemd-run` becomes the program that it is given, so that keeps its pid.
fn in_scope(name: &str) -> Command {
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", "--slice=berth.slice"]);
    command.args([
        "--property=Delegate=yes",
        "--property=TasksMax=infinity",
        "--description=Berth pod",
    ]);
    command.arg(format!("--unit={SCOPE_PREFIX}{name}"));
    command.env_clear().env("PATH", "/usr/bin:/bin").current_dir("/");
    command
}

pub async fn can_have_scopes() -> bool {
    if !(host::is_root() && host::has_systemd()) {
        return false;
    }
    let mut trial = in_scope(&format!("trial-{}", std::process::id()));
    trial.arg("true").stdin(Stdio::null());
    let status = tokio::process::Command::from(trial).status().await;
    let has_worked = status.is_ok_and(|status| status.success());
    if !has_worked {
        tracing::warn!(
            "systemd-run makes no scope, so pods' cgroups are made behind systemd's back"
        );
    }
    has_worked
}

/// The folder must hold the plan.
pub fn launch(dir: &RunDir, has_scopes: bool) -> anyhow::Result<Process> {
    let mut command = own_command(SUPERVISE_COMMAND);
    if has_scopes {
        command = in_scope(&dir.id.to_string());
        command.arg(format!("/proc/{}/exe", std::process::id())).arg(SUPERVISE_COMMAND);
    }
    command.arg(&dir.path).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child =
        tokio::process::Command::from(command).spawn().context("starting the pod's supervisor")?;
    let process = child.id().and_then(Process::of).unwrap_or(Process(String::new()));
    tokio::spawn(async move { child.wait().await });
    Ok(process)
}
