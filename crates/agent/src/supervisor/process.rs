//! A container with no image: a plain process, in a process group of its own.

use std::cell::RefCell;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Context;
use berth_model::run::Exit;
use berth_model::HashMap;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::{Notify, mpsc, oneshot, watch};

use super::enter::Entry;
use super::fitting::cpu_set;
use super::stopping::{Told, living_children};
use super::{ENTER_COMMAND, LOOK_EVERY, Supervisor, exit_of, own_command};
use crate::accounts::Account;
use crate::output::PRINT_BYTES;

/// More than a pipe holds. Whatever comes after it is from a process that has left the group.
const DRAINED_BYTES_MAX: usize = 2 << 20;

/// A pod's orphans become the supervisor's children, so it must wait for any child at all.
#[derive(Default)]
pub struct Reaper {
    awaited: RefCell<HashMap<Pid, oneshot::Sender<i32>>>,
    has_reaped: Notify,
}

impl Reaper {
    pub async fn reap(&self, mut children: tokio::signal::unix::Signal) {
        loop {
            self.has_children();
            self.has_reaped.notify_waiters();
            children.recv().await;
        }
    }

    /// Reaps those that have ended.
    fn has_children(&self) -> bool {
        loop {
            let (pid, status) = match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(ended)) => ended,
                other => return other.is_ok(),
            };
            let code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            self.awaited
                .borrow_mut()
                .remove(&pid)
                .into_iter()
                .for_each(|waiting| _ = waiting.send(code.unwrap_or(1)));
        }
    }

    /// Nothing of a pod may outlive it, since its cards are about to be another's.
    pub async fn kill_the_rest(&self) {
        while self.has_children() {
            let children = crate::processes::stats()
                .into_values()
                .filter(|stat| stat.ppid as u32 == std::process::id());
            children
                .filter_map(|stat| Pid::from_raw(stat.pid))
                .for_each(|pid| _ = kill_process(pid, Signal::KILL));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }
}

impl Supervisor {
    pub(super) async fn run_as_process(
        &self,
        at: usize,
        signals: mpsc::UnboundedReceiver<Signal>,
    ) -> anyhow::Result<Exit> {
        let (fitting, starting) = self.fitting_for_start().await;
        let (container, cgroup) = self.confine(at, fitting.limits[at]).await?;
        let account = self.plan.account.clone().context("the pod's plan names no account")?;
        let scratch = self.scratch(&account)?;
        let entry = serde_json::to_vec(&Entry {
            container,
            account,
            scratch,
            cgroups: cgroup.dirs.clone(),
        })?;

        let mut command = own_command(ENTER_COMMAND);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        let mut child = command.spawn().context("starting a process")?;
        let (pid, (ended, code)) = (Pid::from_child(&child), oneshot::channel());
        self.reaper.awaited.borrow_mut().insert(pid, ended);
        // It does nothing until it has read its entry, so all that it starts inherits this.
        if !fitting.cores.is_empty() {
            let moved = rustix::thread::sched_setaffinity(Some(pid), &cpu_set(&fitting.cores));
            moved
                .inspect_err(|_| _ = kill_process(pid, Signal::KILL))
                .context("moving it to its cores")?;
        }
        let score = self.plan.containers[at].bounds.oom_score_adjustment.to_string();
        if let Err(error) = std::fs::write(format!("/proc/{}/oom_score_adj", child.id()), score) {
            self.note_unenforced(
                "its place before the agent when memory runs out",
                &error.to_string(),
            );
        }
        // If it has died already, its exit code says so.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(&entry));
        self.has_started(at, child.id());
        drop(starting);

        let has_ended = watch::Sender::new(false);
        let waiting = async {
            let code = self.wait_for_end(pid, code, signals).await;
            let _ = kill_process_group(pid, Signal::KILL);
            has_ended.send_replace(true);
            code
        };
        let (code, ..) = tokio::join!(
            waiting,
            self.copy(at, false, child.stdout.take().map(OwnedFd::from), has_ended.subscribe()),
            self.copy(at, true, child.stderr.take().map(OwnedFd::from), has_ended.subscribe()),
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
        let mut told: Option<Told> = None;
        let mut exit_code = None;
        loop {
            let remaining = told.as_ref().map(|_| self.remaining_groups(group)).unwrap_or_default();
            if let Some(exit_code) = exit_code.filter(|_| remaining.is_empty()) {
                return exit_code;
            }
            if let Some(told) = &mut told {
                for group in remaining {
                    told.tell(group);
                }
            }
            tokio::select! {
                biased;
                Some(signal) = signals.recv() => match signal {
                    Signal::TERM => told.get_or_insert_default().tell(group),
                    _ => {
                        told.take_if(|_| signal == Signal::KILL);
                        let _ = kill_process_group(first, signal);
                    }
                },
                code = &mut code, if exit_code.is_none() => exit_code = Some(code.unwrap_or(1)),
                () = self.reaper.has_reaped.notified(), if told.is_some() => {}
                () = tokio::time::sleep(LOOK_EVERY), if told.is_some() => {}
            }
        }
    }

    /// The process groups of the supervisor's children, but for those of the pod's other containers.
    /// A process in any other group still has a parent, which is left to pass the signal on.
    fn remaining_groups(&self, group: i32) -> Vec<i32> {
        let state = self.state.borrow();
        let is_anothers = |other: i32| {
            other != group && state.record.roots.values().any(|root| root.pid() as i32 == other)
        };
        let children = living_children(std::process::id() as i32);
        children.into_iter().map(|stat| stat.pgrp).filter(|other| !is_anothers(*other)).collect()
    }

    async fn copy(
        &self,
        at: usize,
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
            self.print(at, is_stderr, &buffer[..length]).await;
        }
        for _ in 0..DRAINED_BYTES_MAX / PRINT_BYTES {
            let Ok(length @ 1..) = rustix::io::read(&pipe, &mut buffer) else { return };
            self.print(at, is_stderr, &buffer[..length]).await;
        }
    }

    /// A folder that the pod's processes share, and that goes with it.
    fn scratch(&self, account: &Account) -> anyhow::Result<PathBuf> {
        if let Some(scratch) = self.state.borrow().record.scratch.clone() {
            return Ok(scratch);
        }
        let mut maker = tempfile::Builder::new();
        let made = maker
            .prefix("berth-pod-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&self.plan.temp_dir);
        let made = made.context("making the pod's folder")?;
        std::os::unix::fs::chown(made.path(), Some(account.uid), Some(account.gid))
            .context("giving the pod its folder")?;
        let scratch = made.keep();
        self.state.send_modify(|state| state.record.scratch = Some(scratch.clone()));
        Ok(scratch)
    }
}
