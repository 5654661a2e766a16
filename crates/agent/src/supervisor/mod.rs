//! A pod's supervisor: the process that runs its containers, in order and again as its policy says.
//!
//! A supervisor needs no agent, and leaves the pod's exit code on disk for the next agent.
//! `launch` and `recovery` run in the agent, and `enter` in a container's new process.

mod cgroup;
mod confine;
mod docker;
mod docker_config;
mod enter;
mod launch;
mod lifecycle;
mod process;
mod reaper;
mod recovery;
mod resize;
mod stopping;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use berth_model::run::{ContainerState, ContainerStatus, Exit, RunStatus};
use berth_runtime::Process;
pub use cgroup::{can_create_cgroups, cgroup_name, is_version_2 as has_cgroups_v2};
pub use enter::enter;
pub use launch::{can_create_scopes, launch};
pub use recovery::{clean_up, find_all};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};

use self::reaper::Reaper;
use self::resize::CgroupLimits;
use crate::run_spec::{ContainerSpec, RunSpec};
use crate::store::output::Writer;
use crate::store::{self, Controls, RunDir, Stop, SupervisorRecord};

pub const SUPERVISE_COMMAND: &str = "supervise-pod";
pub const ENTER_COMMAND: &str = "enter-pod";
/// The reason of a container that waits for its device plugins' `PreStartContainer`.
pub const AWAITING_PRE_START: &str = "PreStartContainer";
/// Makes a supervisor read its controls. The signal is ignored by default, so it is safe to send
/// before the supervisor has set its handlers.
pub const RELOAD_SIGNAL: Signal = Signal::WINCH;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs this same program, even if its file has been replaced, with an empty environment.
fn self_command(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("berth").arg(name).env_clear().current_dir("/");
    command
}

/// The state that the tasks of a pod's containers share, and wait on.
#[derive(Clone)]
struct State {
    record: SupervisorRecord,
    controls: Controls,
    /// The cores and limits in force.
    applied: CgroupLimits,
}

struct Supervisor {
    dir: RunDir,
    spec: RunSpec,
    state: watch::Sender<State>,
    output: Mutex<Writer>,
    reaper: Reaper,
    /// Locked while a container starts, and while the running containers are resized.
    resize_lock: Mutex<()>,
}

pub fn supervise(path: PathBuf) -> anyhow::Result<()> {
    // Out of reach of a Ctrl-C that is meant for the agent.
    let _ = rustix::process::setsid();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let dir = RunDir::at(path).context("this is not a pod's folder")?;
    recovery::mark_process(dir.id);
    let spec: RunSpec = store::read(&dir.path).context("the pod's plan cannot be read")?;
    let waiting = |container: &ContainerSpec| ContainerStatus {
        name: container.name.clone(),
        role: container.role,
        state: ContainerState::Waiting("PodInitializing".into()),
        restarts: 0,
        exit: None,
    };
    let record = SupervisorRecord {
        supervisor: Process::of(std::process::id()).context("/proc cannot be read")?,
        status: RunStatus {
            containers: spec.containers.iter().map(waiting).collect(),
            ..RunStatus::default()
        },
        main_processes: Default::default(),
        scratch: None,
    };
    store::write(&dir.path, &record)?;
    let limits = spec.containers.iter().map(|container| container.limits).collect();
    let applied = CgroupLimits { cores: spec.cores.clone(), limits };
    let state = watch::Sender::new(State { record, controls: Controls::default(), applied });
    let supervisor = Supervisor {
        output: Writer::new(&dir.path).into(),
        dir,
        spec,
        state,
        reaper: Reaper::default(),
        resize_lock: Mutex::default(),
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(supervisor.run())
}

impl Supervisor {
    async fn run(&self) -> anyhow::Result<()> {
        let mut reloads = signal(SignalKind::window_change())?;
        let mut terminated = signal(SignalKind::terminate())?;
        // A signal that was inherited as ignored would stay ignored in the pod, unless it is handled here.
        let _handled =
            [SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()].map(signal);
        let children = signal(SignalKind::child())?;
        self.read_controls();
        let listening = async {
            let mut changes = self.state.subscribe();
            loop {
                tokio::select! {
                    _ = reloads.recv() => self.read_controls(),
                    _ = terminated.recv() => self.stop(Stop::Requested),
                    _ = changes.changed() => {}
                    () = tokio::time::sleep(POLL_INTERVAL) => self.read_controls(),
                }
                let _ = self.write_record();
            }
        };
        tokio::select! {
            () = async { self.run_containers().await; self.reaper.kill_remaining().await } => {}
            () = listening => {}
            () = self.reconcile_limits() => {}
            () = self.reaper.reap(children) => {}
        }
        let scratch = self.state.borrow().record.scratch.clone();
        if let Some(scratch) = scratch {
            let _ = std::fs::remove_dir_all(scratch);
        }
        cgroup::remove_all(self.dir.id);
        self.set_outcome();
        // On a full disk, the exit code is worth waiting for.
        while self.write_record().is_err() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Also repairs a record that has been damaged or removed.
    fn write_record(&self) -> anyhow::Result<()> {
        let record = &self.state.borrow().record;
        if store::read::<SupervisorRecord>(&self.dir.path).as_ref() == Some(record) {
            Ok(())
        } else {
            store::write(&self.dir.path, record)
        }
    }

    /// A stop is never taken back.
    fn read_controls(&self) {
        let Some(mut controls) = store::read::<Controls>(&self.dir.path) else { return };
        self.state.send_if_modified(|state| {
            if controls.stop != Some(Stop::Stale) {
                controls.stop = state.controls.stop.clone().or(controls.stop.take());
            }
            std::mem::replace(&mut state.controls, controls.clone()) != controls
        });
    }

    fn stop(&self, stop: Stop) {
        self.state.send_modify(|state| {
            state.controls.stop.get_or_insert(stop);
        });
    }

    fn set_state(&self, index: usize, new: ContainerState) {
        self.state.send_modify(|state| state.record.status.containers[index].state = new);
    }

    fn mark_running(&self, index: usize, pid: u32) {
        if let Some(process) = Process::of(pid) {
            let name = self.spec.containers[index].name.clone();
            self.state.send_modify(|state| {
                state.record.main_processes.insert(name, process);
            });
        }
        self.set_state(
            index,
            ContainerState::Running(
                humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            ),
        );
    }

    async fn print(&self, index: usize, is_stderr: bool, bytes: &[u8]) {
        self.output.lock().await.print(&self.spec.containers[index].name, is_stderr, bytes).await;
    }
}

fn exit_of(code: i32, was_out_of_memory: bool) -> Exit {
    let (reason, message) = match code {
        0 => ("Completed", ""),
        _ if was_out_of_memory => {
            ("OOMKilled", "it used more memory than its limit, and was killed")
        }
        _ => ("Error", ""),
    };
    Exit { code, reason: reason.into(), message: message.into() }
}

fn start_error(error: &anyhow::Error) -> Exit {
    Exit {
        code: RunStatus::CANNOT_RUN,
        reason: "StartError".into(),
        message: berth_model::run::sanitize(&format!("{error:#}")),
    }
}
