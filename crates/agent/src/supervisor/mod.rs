//! A pod's supervisor: the process that runs its containers, in order and again as its policy says.
//!
//! A supervisor needs no agent, and leaves the pod's exit code on disk for the next agent.
//! `launch` and `recovery` run in the agent, and `enter` in a container's new process.

mod as_account;
mod cgroup;
mod confine;
mod console;
mod docker;
mod docker_config;
mod enter;
mod exec;
mod launch;
mod lifecycle;
mod output_file;
mod ports;
mod probes;
mod process;
mod pull;
mod reaper;
mod recovery;
mod resize;
mod stdio;
mod stopping;
mod streams;
mod workspace;

use std::cell::RefCell;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use berth_model::HashMap;
use berth_model::run::{ContainerState, ContainerStatus, Exit, RunStatus};
use berth_model::run_usage::RunUsage;
use berth_model::text::sanitize;
use berth_runtime::Process;
pub use cgroup::{can_create_cgroups, cgroup_name, is_version_2 as has_cgroups_v2};
pub use enter::enter;
use futures_util::FutureExt;
use futures_util::future::FusedFuture;
pub use launch::{can_create_scopes, launch};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
pub use recovery::{clean_up, find_all};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, mpsc, watch};

use self::console::Clients;
use self::enter::ExecSpec;
use self::output_file::OutputFile;
use self::reaper::Reaper;
use self::resize::CgroupLimits;
use self::streams::FinishedStream;
use crate::run_spec::{ContainerSpec, RunSpec};
use crate::store::output::Writer;
use crate::store::{self, Controls, RunDir, Stop, SupervisorRecord};

pub const SUPERVISE_COMMAND: &str = "supervise-pod";
pub const ENTER_COMMAND: &str = "enter-pod";
/// The reason of a container that waits for its device plugins' `PreStartContainer`.
pub const AWAITING_PRE_START: &str = "PreStartContainer";
/// The reason of a pod whose result could not be kept.
pub const RESULT_LOST: &str = "ResultLost";
/// Makes a supervisor read its controls. The signal is ignored by default, so it is safe to send
/// before the supervisor has set its handlers.
pub const RELOAD_SIGNAL: Signal = Signal::WINCH;
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long clients may take to read what is left, once the pod has ended.
const STREAMS_LINGER_MAX: Duration = Duration::from_secs(60);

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
    /// For each container, whether it has ever run and passed its postStart hook and its startup probe.
    have_started: Vec<bool>,
    /// The time for the pod's warning signal has come.
    is_near_deadline: bool,
}

struct Supervisor {
    dir: RunDir,
    spec: RunSpec,
    state: watch::Sender<State>,
    output: Mutex<Writer>,
    reaper: Reaper,
    /// Locked while a container starts, and while the running containers are resized.
    resize_lock: Mutex<()>,
    output_file: Mutex<Option<OutputFile>>,
    /// By container, what its plain process was last started with.
    exec_specs: RefCell<HashMap<usize, ExecSpec>>,
    /// For each container.
    clients: Vec<Clients>,
    finished_streams: mpsc::UnboundedSender<FinishedStream>,
}

pub fn supervise(path: PathBuf) -> anyhow::Result<()> {
    // Out of reach of a Ctrl-C that is meant for the agent.
    let _ = rustix::process::setsid();
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let dir = RunDir::at(path).context("this is not a pod's folder")?;
    recovery::mark_process(dir.id);
    let mut spec: RunSpec = store::read(&dir.path).context("the pod's plan cannot be read")?;
    if let Some(seconds) = spec.deadline_seconds {
        let deadline = UNIX_EPOCH.elapsed()?.as_secs().saturating_add(seconds);
        for container in &mut spec.containers {
            container.env.insert("POD_DEADLINE".to_owned(), deadline.to_string());
        }
    }
    let waiting = |container: &ContainerSpec| ContainerStatus {
        name: container.name.clone(),
        role: container.role,
        state: ContainerState::Waiting("PodInitializing".into()),
        restarts: 0,
        exit: None,
        is_unready: false,
    };
    let record = SupervisorRecord {
        supervisor: Process::of(std::process::id()).context("/proc cannot be read")?,
        status: RunStatus {
            containers: spec.containers.iter().map(waiting).collect(),
            ..RunStatus::default()
        },
        main_processes: Default::default(),
        scratch: None,
        docker_execs: Vec::new(),
    };
    store::write(&dir.path, &record)?;
    let limits = spec.containers.iter().map(|container| container.limits).collect();
    let applied = CgroupLimits { cores: spec.cores.clone(), limits };
    let have_started = vec![false; spec.containers.len()];
    let state = watch::Sender::new(State {
        record,
        controls: Controls::default(),
        applied,
        have_started,
        is_near_deadline: false,
    });
    let (finished_streams, to_finish) = mpsc::unbounded_channel();
    let supervisor = Supervisor {
        output: Writer::new(&dir.path).into(),
        clients: spec.containers.iter().map(|_| Clients::default()).collect(),
        dir,
        spec,
        state,
        reaper: Reaper::default(),
        resize_lock: Mutex::default(),
        output_file: Mutex::default(),
        exec_specs: RefCell::default(),
        finished_streams,
    };
    let run = async {
        let mut streams = std::pin::pin!(supervisor.serve_streams(to_finish).fuse());
        tokio::select! {
            result = supervisor.run() => result?,
            never = async { streams.as_mut().await; std::future::pending().await } => never,
        }
        if !streams.is_terminated() {
            let _ = tokio::time::timeout(STREAMS_LINGER_MAX, streams).await;
        }
        Ok(())
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run)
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
            () = self.run_pod() => {}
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
        self.record_usage();
        // On a full disk, the exit code is worth waiting for.
        while self.write_record().is_err() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn run_pod(&self) {
        let fail = |reason: &str, error: anyhow::Error| {
            self.stop(Stop::Failed(reason.to_owned(), sanitize(&format!("{error:#}"))))
        };
        if let Err(error) = self.prepare().await {
            fail("StartError", error);
        }
        self.run_containers().await;
        self.reaper.kill_remaining().await;
        if let Err(error) = self.collect_result().await {
            fail(RESULT_LOST, error.context("keeping its result"));
        }
        let output_file = self.output_file.lock().await.take();
        if let Some(file) = output_file
            && let Err(error) = file.close().await
        {
            fail("OutputLost", error);
        }
    }

    async fn prepare(&self) -> anyhow::Result<()> {
        for (what, why) in
            self.spec.containers.iter().flat_map(|container| &container.checks.unenforced)
        {
            self.record_unenforced(what, why);
        }
        if let Some((path, account)) = self.spec.output_file.clone().zip(self.spec.account.as_ref())
        {
            *self.output_file.lock().await = Some(OutputFile::open(path, account).await?);
        }
        self.unpack_attachments().await
    }

    /// What the kernel has counted for the pod's plain processes. Its peak is that of the largest one.
    fn record_usage(&self) {
        let has_run = !self.exec_specs.borrow().is_empty();
        let Some(counted) = getrusage(UsageWho::RUSAGE_CHILDREN).ok().filter(|_| has_run) else {
            return;
        };
        // A child begins as a copy of this process, so a peak no higher than ours says nothing.
        let floor = getrusage(UsageWho::RUSAGE_SELF).map_or(0, |usage| usage.max_rss());
        let peak_kib = if counted.max_rss() > floor { counted.max_rss() } else { 0 };
        let usage = RunUsage {
            peak_memory_mib: peak_kib as u64 >> 10,
            cpu_millis: (counted.user_time() + counted.system_time()).num_milliseconds() as u64,
            ..RunUsage::default()
        };
        self.state.send_modify(|state| state.record.status.usage = Some(usage));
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
        if let Some(file) = &*self.output_file.lock().await {
            file.write(bytes).await;
        }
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
        message: sanitize(&format!("{error:#}")),
    }
}
