//! A pod's supervisor: the process that runs its containers, in order and again as its policy says.
//!
//! It needs no agent, and leaves the pod's exit code behind for whichever comes next.

mod cgroup;
mod confine;
mod docker;
mod docker_config;
mod enter;
mod fitting;
mod launch;
mod lifecycle;
mod process;
mod stopping;

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use berth_model::run::{ContainerState, ContainerStatus, Exit, RunStatus};
use berth_runtime::Process;
pub use cgroup::{ROOT as CGROUP_ROOT, can_limit};
pub use docker::connect as connect_to_docker;
pub use enter::enter;
pub use launch::{can_have_scopes, launch};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};

use self::fitting::Fitting;
use self::process::Reaper;
use crate::output::Writer;
use crate::plan::{ContainerPlan, Plan};
use crate::store::{self, Controls, Record, RunDir, Stop};

pub const SUPERVISE_COMMAND: &str = "supervise-pod";
pub const ENTER_COMMAND: &str = "enter-pod";
/// Why a container waits while its plugins are asked.
pub const AWAITING_PLUGINS: &str = "PreStartContainer";
/// Tells a supervisor to read its controls. It is ignored by default, so it can be sent at once.
pub const WAKE: Signal = Signal::WINCH;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// This same program, even if it has been replaced on disk, with nothing of this one's environment.
fn own_command(name: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("berth").arg(name).env_clear().current_dir("/");
    command
}

/// Removes whatever a supervisor that died has left. Returns only once none of it runs.
pub async fn clean_up(dir: &RunDir, docker_socket: &Path) {
    let record: Option<Record> = store::read(&dir.path);
    let has_images = store::read::<Plan>(&dir.path)
        .map(|plan| plan.containers.iter().any(|own| own.image.is_some()));
    if has_images != Some(false) {
        docker::remove_all(docker_socket, dir.id, has_images.is_some() && docker_socket.exists())
            .await;
    }
    while crate::processes::kill_leftovers(dir.id, record.as_ref()) > 0 {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    cgroup::remove_all(dir.id);
    record
        .and_then(|record| record.scratch)
        .into_iter()
        .for_each(|scratch| drop(std::fs::remove_dir_all(scratch)));
}

/// All that the containers of a pod coordinate by.
#[derive(Clone)]
struct State {
    record: Record,
    controls: Controls,
    /// As applied.
    fitting: Fitting,
}

struct Supervisor {
    dir: RunDir,
    plan: Plan,
    state: watch::Sender<State>,
    output: Mutex<Writer>,
    reaper: Reaper,
    /// Held while a container starts, and while the running ones are changed.
    refitting: Mutex<()>,
}

pub fn supervise(path: PathBuf) -> anyhow::Result<()> {
    // Out of reach of a Ctrl-C that is meant for the agent.
    let _ = rustix::process::setsid();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let dir = RunDir::at(path).context("this is not a pod's folder")?;
    crate::processes::mark_as(dir.id);
    let plan: Plan = store::read(&dir.path).context("the pod's plan cannot be read")?;
    let waiting = |own: &ContainerPlan| ContainerStatus {
        name: own.name.clone(),
        role: own.role,
        state: ContainerState::Waiting("PodInitializing".into()),
        restarts: 0,
        exit: None,
    };
    let record = Record {
        supervisor: Process::of(std::process::id()).context("/proc cannot be read")?,
        status: RunStatus {
            containers: plan.containers.iter().map(waiting).collect(),
            ..RunStatus::default()
        },
        roots: Default::default(),
        scratch: None,
    };
    store::write(&dir.path, &record)?;
    let limits = plan.containers.iter().map(|own| own.limits).collect();
    let fitting = Fitting { cores: plan.cores.clone(), limits };
    let state = watch::Sender::new(State { record, controls: Controls::default(), fitting });
    let supervisor = Supervisor {
        output: Writer::new(&dir.path).into(),
        dir,
        plan,
        state,
        reaper: Reaper::default(),
        refitting: Mutex::default(),
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(supervisor.run())
}

impl Supervisor {
    async fn run(&self) -> anyhow::Result<()> {
        let (mut woken, mut terminated) =
            (signal(SignalKind::window_change())?, signal(SignalKind::terminate())?);
        // A signal that was inherited as ignored would stay ignored in the pod, unless it is handled here.
        let _handled =
            [SignalKind::interrupt(), SignalKind::hangup(), SignalKind::quit()].map(signal);
        let children = signal(SignalKind::child())?;
        self.read_controls();
        let listening = async {
            let mut changes = self.state.subscribe();
            loop {
                tokio::select! {
                    _ = woken.recv() => self.read_controls(),
                    _ = terminated.recv() => self.stop(Stop::Asked),
                    _ = changes.changed() => {}
                    () = tokio::time::sleep(LOOK_EVERY) => self.read_controls(),
                }
                let _ = self.write_record();
            }
        };
        tokio::select! {
            () = async { self.run_containers().await; self.reaper.kill_the_rest().await } => {}
            () = listening => {}
            () = self.keep_fitting() => {}
            () = self.reaper.reap(children) => {}
        }
        let scratch = self.state.borrow().record.scratch.clone();
        scratch.into_iter().for_each(|scratch| drop(std::fs::remove_dir_all(scratch)));
        cgroup::remove_all(self.dir.id);
        self.conclude();
        // On a full disk, the exit code is worth waiting for.
        while self.write_record().is_err() {
            tokio::time::sleep(LOOK_EVERY).await;
        }
        Ok(())
    }

    /// Also mends one that has been damaged or removed.
    fn write_record(&self) -> anyhow::Result<()> {
        let record = &self.state.borrow().record;
        if store::read::<Record>(&self.dir.path).as_ref() == Some(record) {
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
        self.state.send_modify(|state| _ = state.controls.stop.get_or_insert(stop));
    }

    fn set_state(&self, at: usize, new: ContainerState) {
        self.state.send_modify(|state| state.record.status.containers[at].state = new);
    }

    fn has_started(&self, at: usize, pid: u32) {
        let root = Process::of(pid).map(|root| (self.plan.containers[at].name.clone(), root));
        self.state.send_modify(|state| state.record.roots.extend(root));
        self.set_state(
            at,
            ContainerState::Running(
                humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string(),
            ),
        );
    }

    async fn print(&self, at: usize, is_stderr: bool, bytes: &[u8]) {
        self.output.lock().await.print(&self.plan.containers[at].name, is_stderr, bytes).await;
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
