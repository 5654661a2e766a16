//! A further command in a running container, for a client, a probe or a hook.
//!
//! It has the container's user, variables, cgroups, fence and cap, and ends with the pod at the latest.

use std::time::Duration;

use anyhow::{Context, bail};
use berth_api::streams::Terminal as TerminalRequest;
use berth_runtime::Process;
use bollard::Docker;
use bollard::exec::{CreateExecOptions, StartExecOptions, StartExecResults};
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::sync::{oneshot, watch};

use super::Supervisor;
use super::stdio::{Input, Stdio, Terminal, output_of_docker};
use crate::host::docker::connect;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Execution {
    pub stdio: Stdio,
    /// It must be polled for the output to end.
    pub exit_code: LocalBoxFuture<'static, i32>,
    /// `None` if it ended at once.
    pub process: Option<Process>,
}

/// Signals the process with its group, if it leads one.
pub fn signal_group(process: &Option<Process>, signal: Signal) {
    let running = process.as_ref().filter(|process| process.is_running());
    if let Some(pid) = running.and_then(|process| Pid::from_raw(process.pid() as i32)) {
        let _ = kill_process_group(pid, signal).or_else(|_| kill_process(pid, signal));
    }
}

async fn docker_exit_code(
    docker: Docker,
    id: String,
    has_output_ended: oneshot::Receiver<()>,
) -> i32 {
    let _ = has_output_ended.await;
    loop {
        match docker.inspect_exec(&id).await {
            Ok(exec) if exec.running == Some(true) => tokio::time::sleep(POLL_INTERVAL).await,
            // It goes with its container, which kills it.
            found => return found.ok().and_then(|exec| exec.exit_code).unwrap_or(137) as i32,
        }
    }
}

impl Supervisor {
    pub(super) async fn exec(
        &self,
        index: usize,
        command: Vec<String>,
        terminal: Option<TerminalRequest>,
    ) -> anyhow::Result<Execution> {
        if command.is_empty() || command.iter().any(|word| word.contains('\0')) {
            bail!("the command is empty, or holds a NUL");
        }
        if self.spec.containers[index].image.is_some() {
            return self.exec_in_docker(index, command, terminal).await;
        }
        let mut spec = self
            .exec_specs
            .borrow()
            .get(&index)
            .cloned()
            .context("the container has not started")?;
        spec.container.command = command;
        spec.container.args.clear();
        spec.container.console.has_stdin = true;
        let has_ended = watch::Sender::new(false);
        let cores = self.state.borrow().applied.cores.clone();
        let child = self.spawn(spec, terminal, &cores, has_ended.subscribe())?;
        let exit_code = child.exit_code.map(move |code| {
            has_ended.send_replace(true);
            code.unwrap_or(1)
        });
        let process = Process::of(child.pid.as_raw_pid() as u32);
        Ok(Execution { stdio: child.stdio, exit_code: exit_code.boxed_local(), process })
    }

    async fn exec_in_docker(
        &self,
        index: usize,
        command: Vec<String>,
        terminal: Option<TerminalRequest>,
    ) -> anyhow::Result<Execution> {
        let docker = connect(&self.spec.docker_socket).await?;
        let tty = terminal.is_some();
        let options = CreateExecOptions {
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            tty: Some(tty),
            env: terminal.as_ref().map(|terminal| vec![format!("TERM={}", terminal.name)]),
            cmd: Some(command),
            ..Default::default()
        };
        let id = docker.create_exec(&self.name_of(&self.spec.containers[index]), options).await?.id;
        let started =
            docker.start_exec(&id, Some(StartExecOptions { tty, ..Default::default() })).await?;
        let StartExecResults::Attached { output, input } = started else {
            bail!("Docker did not attach to the command")
        };

        let of_exec = tty.then(|| Terminal::OfExec(docker.clone(), id.clone()));
        if let Some((of_exec, wanted)) = of_exec.as_ref().zip(terminal) {
            of_exec.resize(wanted.size).await;
        }
        let process = self.docker_exec_process(&docker, &id).await;
        let (output_ended, has_output_ended) = oneshot::channel::<()>();
        let end = stream::once(async move { drop(output_ended) }).filter_map(|()| async { None });
        let output = output_of_docker(output).chain(end).boxed_local();
        Ok(Execution {
            stdio: Stdio { input: Input::Socket(input), output, terminal: of_exec },
            exit_code: docker_exit_code(docker, id, has_output_ended).boxed_local(),
            process,
        })
    }

    /// Records the process, so that the agent counts what it uses toward the pod.
    async fn docker_exec_process(&self, docker: &Docker, id: &str) -> Option<Process> {
        let process = loop {
            let exec = docker.inspect_exec(id).await.ok()?;
            match exec.pid.filter(|pid| *pid > 0) {
                Some(pid) => break Process::of(pid as u32)?,
                None if exec.exit_code.is_some() => return None,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        };
        self.state.send_modify(|state| {
            state.record.docker_execs.retain(Process::is_running);
            state.record.docker_execs.push(process.clone());
        });
        Some(process)
    }
}
