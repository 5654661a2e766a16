//! A container with no image: a plain process, in a new process group.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use anyhow::Context;
use berth_api::streams::{Channel, Terminal as TerminalRequest};
use berth_client::terminal::{nonblocking, open_terminal};
use berth_model::run::Exit;
use futures_util::StreamExt;
use rustix::pipe::fcntl_setpipe_size;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use tokio::sync::{mpsc, oneshot, watch};

use super::console::{AttachedClient, terminal_for};
use super::enter::ExecSpec;
use super::resize::cpu_set;
use super::stdio::{Input, Stdio, Terminal, output_of};
use super::stopping::{TerminatedGroups, live_children};
use super::{ENTER_COMMAND, POLL_INTERVAL, Supervisor, exit_of, self_command};
use crate::host::accounts::Account;

/// Fewer, larger reads and writes for a command that a client pipes much through.
const PIPE_BYTES: usize = 1 << 20;

pub struct Child {
    pub pid: Pid,
    pub stdio: Stdio,
    pub exit_code: oneshot::Receiver<i32>,
}

impl Supervisor {
    pub(super) async fn run_as_process(
        &self,
        index: usize,
        signals: mpsc::UnboundedReceiver<Signal>,
        client: &mut Option<AttachedClient>,
    ) -> anyhow::Result<Exit> {
        let (applied, resize_lock) = self.limits_for_start().await;
        let (mut container, cgroup) = self.confine(index, applied.limits[index]).await?;
        let account = self.spec.account.clone().context("the pod's plan names no account")?;
        let scratch = self.scratch(&account)?;
        self.add_attachments(&mut container, &scratch);
        let terminal = terminal_for(&container, client);
        let spec = ExecSpec { container, account, scratch, cgroups: cgroup.dirs.clone() };
        self.exec_specs.borrow_mut().insert(index, spec.clone());

        let has_ended = watch::Sender::new(false);
        let Child { pid, stdio, exit_code } =
            self.spawn(spec, terminal, &applied.cores, has_ended.subscribe())?;
        self.mark_running(index, pid.as_raw_pid() as u32);
        drop(resize_lock);

        let waiting = async {
            let code = self.wait_for_end(pid, exit_code, signals).await;
            let _ = kill_process_group(pid, Signal::KILL);
            has_ended.send_replace(true);
            code
        };
        let (code, ()) = tokio::join!(waiting, self.run_console(index, stdio, client));
        Ok(exit_of(code, cgroup.was_out_of_memory()))
    }

    /// Starts a process that leads a new group, and with a terminal a new session.
    pub(super) fn spawn(
        &self,
        mut spec: ExecSpec,
        terminal: Option<TerminalRequest>,
        cores: &[u32],
        has_ended: watch::Receiver<bool>,
    ) -> anyhow::Result<Child> {
        let mut command = self_command(ENTER_COMMAND);
        command.stdin(std::process::Stdio::piped());
        spec.container.console.has_tty = terminal.is_some();
        let mut master = None;
        if let Some(TerminalRequest { name, size }) = terminal {
            let (master_side, peer) = open_terminal(size).context("opening a terminal")?;
            command.stdout(peer.try_clone()?).stderr(peer);
            spec.container.env.insert("TERM".to_owned(), name.replace('\0', ""));
            master = Some(nonblocking(master_side)?);
        } else {
            command
                .stdout(std::process::Stdio::piped())
                .stderr(std::process::Stdio::piped())
                .process_group(0);
        }
        let mut child = command.spawn().context("starting a process")?;
        let pid = Pid::from_child(&child);
        let exit_code = self.reaper.watch(pid);

        // The child does nothing until it has read its spec, so all its descendants inherit the affinity.
        if !cores.is_empty() {
            let moved = rustix::thread::sched_setaffinity(Some(pid), &cpu_set(cores));
            if moved.is_err() {
                let _ = kill_process(pid, Signal::KILL);
            }
            moved.context("moving it to its cores")?;
        }
        let score = spec.container.default_limits.oom_score_adjustment.to_string();
        if let Err(error) = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), score) {
            self.record_unenforced(
                "its place before the agent when memory runs out",
                &error.to_string(),
            );
        }
        let mut stdin = child.stdin.take().context("the process has no input")?;
        // If the child has died already, its exit code says so.
        let _ = spec.send(&mut stdin);

        let has_stdin = spec.container.console.has_stdin;
        let stdio = match (master, child.stdout.take().zip(child.stderr.take())) {
            (Some(master), _) => Stdio {
                input: if has_stdin { Input::File(master.clone()) } else { Input::Closed },
                output: output_of(Channel::Stdout, master.clone(), has_ended),
                terminal: Some(Terminal::Master(master)),
            },
            (None, pipes) => {
                let (stdout, stderr) = pipes.context("the process has no output")?;
                if has_stdin {
                    let _ = fcntl_setpipe_size(&stdin, PIPE_BYTES)
                        .and(fcntl_setpipe_size(&stdout, PIPE_BYTES));
                }
                let stdout = output_of(Channel::Stdout, nonblocking(stdout)?, has_ended.clone());
                let stderr = output_of(Channel::Stderr, nonblocking(stderr)?, has_ended);
                Stdio {
                    input: if has_stdin { Input::File(nonblocking(stdin)?) } else { Input::Closed },
                    output: futures_util::stream::select(stdout, stderr).boxed_local(),
                    terminal: None,
                }
            }
        };
        Ok(Child { pid, stdio, exit_code })
    }

    /// Gives the exit code of the container's first process. After a SIGTERM, the container lasts until
    /// all its processes have ended, or the SIGKILL at the end of its grace period.
    async fn wait_for_end(
        &self,
        first: Pid,
        mut code: oneshot::Receiver<i32>,
        mut signals: mpsc::UnboundedReceiver<Signal>,
    ) -> i32 {
        let group = first.as_raw_nonzero().get();
        let mut terminated: Option<TerminatedGroups> = None;
        let mut exit_code = None;
        loop {
            let remaining =
                terminated.as_ref().map(|_| self.remaining_groups(group)).unwrap_or_default();
            if let Some(exit_code) = exit_code.filter(|_| remaining.is_empty()) {
                return exit_code;
            }
            if let Some(terminated) = &mut terminated {
                for group in remaining {
                    terminated.terminate(group);
                }
            }
            tokio::select! {
                biased;
                Some(signal) = signals.recv() => match signal {
                    Signal::TERM => terminated.get_or_insert_default().terminate(group),
                    _ => {
                        if signal == Signal::KILL {
                            terminated = None;
                        }
                        // A process with a terminal leads no group in its first moments.
                        if kill_process_group(first, signal).is_err() && exit_code.is_none() {
                            let _ = kill_process(first, signal);
                        }
                    }
                },
                code = &mut code, if exit_code.is_none() => exit_code = Some(code.unwrap_or(1)),
                () = self.reaper.has_reaped.notified(), if terminated.is_some() => {}
                () = tokio::time::sleep(POLL_INTERVAL), if terminated.is_some() => {}
            }
        }
    }

    /// The process groups of the supervisor's children, except the groups of other containers.
    /// A process in any other group still has a parent, which is left to pass the signal on.
    fn remaining_groups(&self, group: i32) -> Vec<i32> {
        let state = self.state.borrow();
        let is_other_container = |other: i32| {
            other != group
                && state.record.main_processes.values().any(|main| main.pid() as i32 == other)
        };
        let children = live_children(std::process::id() as i32);
        children
            .into_iter()
            .map(|stat| stat.pgrp)
            .filter(|other| !is_other_container(*other))
            .collect()
    }

    /// A folder that the pod's processes share, and that is removed with the pod.
    pub(super) fn scratch(&self, account: &Account) -> anyhow::Result<PathBuf> {
        if let Some(scratch) = self.state.borrow().record.scratch.clone() {
            return Ok(scratch);
        }
        let mut builder = tempfile::Builder::new();
        let created = builder
            .prefix("berth-pod-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&self.spec.temp_root);
        let created = created.context("making the pod's folder")?;
        std::os::unix::fs::chown(created.path(), Some(account.uid), Some(account.gid))
            .context("giving the pod its folder")?;
        let scratch = created.keep();
        self.state.send_modify(|state| state.record.scratch = Some(scratch.clone()));
        Ok(scratch)
    }
}
