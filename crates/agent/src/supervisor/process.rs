//! A container with no image: a plain process, in a new process group.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Context;
use berth_model::run::Exit;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, oneshot, watch};

use super::enter::ExecSpec;
use super::resize::cpu_set;
use super::stopping::{TerminatedGroups, live_children};
use super::{ENTER_COMMAND, POLL_INTERVAL, Supervisor, exit_of, self_command};
use crate::host::accounts::Account;
use crate::store::output::PRINT_BYTES;

/// More than a pipe's buffer. Any further output is from a process that has left the group.
const DRAINED_BYTES_MAX: usize = 2 << 20;

impl Supervisor {
    pub(super) async fn run_as_process(
        &self,
        index: usize,
        signals: mpsc::UnboundedReceiver<Signal>,
    ) -> anyhow::Result<Exit> {
        let (applied, resize_lock) = self.limits_for_start().await;
        let (container, cgroup) = self.confine(index, applied.limits[index]).await?;
        let account = self.spec.account.clone().context("the pod's plan names no account")?;
        let scratch = self.scratch(&account)?;
        let exec_spec = serde_json::to_vec(&ExecSpec {
            container,
            account,
            scratch,
            cgroups: cgroup.dirs.clone(),
        })?;

        let mut command = self_command(ENTER_COMMAND);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut child = command.spawn().context("starting a process")?;
        let pid = Pid::from_child(&child);
        let code = self.reaper.watch(pid);
        // The child does nothing until it has read its standard input, so all its descendants
        // inherit the affinity.
        if !applied.cores.is_empty() {
            let moved = rustix::thread::sched_setaffinity(Some(pid), &cpu_set(&applied.cores));
            if moved.is_err() {
                let _ = kill_process(pid, Signal::KILL);
            }
            moved.context("moving it to its cores")?;
        }
        let score = self.spec.containers[index].default_limits.oom_score_adjustment.to_string();
        if let Err(error) = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), score) {
            self.record_unenforced(
                "its place before the agent when memory runs out",
                &error.to_string(),
            );
        }
        if let Some(mut stdin) = child.stdin.take() {
            // If the child has died already, its exit code says so.
            let _ = stdin.write_all(&exec_spec);
        }
        self.mark_running(index, child.id());
        drop(resize_lock);

        let has_ended = watch::Sender::new(false);
        let waiting = async {
            let code = self.wait_for_end(pid, code, signals).await;
            let _ = kill_process_group(pid, Signal::KILL);
            has_ended.send_replace(true);
            code
        };
        let (code, ..) = tokio::join!(
            waiting,
            self.copy_output(
                index,
                false,
                child.stdout.take().map(OwnedFd::from),
                has_ended.subscribe()
            ),
            self.copy_output(
                index,
                true,
                child.stderr.take().map(OwnedFd::from),
                has_ended.subscribe()
            ),
        );
        Ok(exit_of(code, cgroup.was_out_of_memory()))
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
                        let _ = kill_process_group(first, signal);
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

    async fn copy_output(
        &self,
        index: usize,
        is_stderr: bool,
        pipe: Option<OwnedFd>,
        mut has_ended: watch::Receiver<bool>,
    ) {
        let Some(mut pipe) = pipe.and_then(|pipe| pipe::Receiver::from_owned_fd(pipe).ok()) else {
            return;
        };
        let mut buffer = vec![0; PRINT_BYTES];
        loop {
            let read = tokio::select! {
                biased;
                _ = has_ended.wait_for(|has_ended| *has_ended) => break,
                read = pipe.read(&mut buffer) => read,
            };
            let Ok(length @ 1..) = read else { return };
            self.print(index, is_stderr, &buffer[..length]).await;
        }
        for _ in 0..DRAINED_BYTES_MAX / PRINT_BYTES {
            let Ok(length @ 1..) = rustix::io::read(&pipe, &mut buffer) else { return };
            self.print(index, is_stderr, &buffer[..length]).await;
        }
    }

    /// A folder that the pod's processes share, and that is removed with the pod.
    fn scratch(&self, account: &Account) -> anyhow::Result<PathBuf> {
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
