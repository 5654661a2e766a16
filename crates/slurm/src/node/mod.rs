//! The first process of each of a job's pods. It runs as the job's user, starts the batch script on the
//! first node, and starts the tasks of steps.

mod children;
mod memory;
mod planner;
mod relay;
mod script;
mod sessions;
mod step_log;
mod tasks;
pub mod variables;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context as _;
use berth_client::Client;
use berth_model::inputs::JOB_LINKS_DIR;
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::children::Children;
use self::planner::Planner;
use self::step_log::StepLog;
use crate::details::Kind;
use crate::hidden_commands::{RELAY_COMMAND, TASK_COMMAND};
use crate::job::Job;
use crate::output::{self, Context};
use crate::selection;
use crate::status::Status;
use crate::steps::protocol::{self, Target};
use crate::submit::variables::Variables;

/// How long a job outlasts a command outside it that cannot be heard from.
const UNATTENDED_MAX: Duration = Duration::from_secs(600);
/// How long commands elsewhere may take to read what is left, once the job has ended here.
const LINGER_MAX: Duration = Duration::from_secs(3);

struct Node {
    context: Context,
    client: Client,
    job: Job,
    rank: usize,
    /// The pod's own, less what would mislead a program that knows Slurm.
    pod_variables: Variables,
    job_variables: Variables,
    children: Children,
    script: Cell<Option<Pid>>,
    /// The process group of each task that runs, with its step.
    tasks: RefCell<Vec<(u32, Pid)>>,
    /// This and the log are used only on the first node.
    planner: watch::Sender<Planner>,
    log: StepLog,
    sessions: watch::Sender<sessions::Open>,
    is_attended: Cell<bool>,
    /// Set once the job has ended by itself.
    outcome: watch::Sender<Option<Status>>,
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    match context.command {
        RELAY_COMMAND => crate::steps::block_on(relay::relay()),
        TASK_COMMAND => Ok(tasks::become_task(context, words)),
        _ => crate::steps::block_on(run_node(context, words)),
    }
}

/// The job and this pod's rank, once every pod has its node.
fn find_job(client: &Client) -> anyhow::Result<(Job, usize)> {
    let pod = output::variable("POD_NAME");
    for pause in selection::pauses() {
        let job = selection::list(client, &[("current", "true")])?
            .pop()
            .context("this is no job's pod")?;
        anyhow::ensure!(job.is_slurms(), "this pod is not of a job of Slurm's commands");
        let rank = (0..job.record.pods.len())
            .position(|rank| Some(job.record.pod_name(rank)) == pod.as_deref());
        // Otherwise the gang is being stopped, and this pod with it.
        if let Some(rank) = rank.filter(|_| job.nodes().len() == job.details.tasks.len()) {
            return Ok((job, rank));
        }
        std::thread::sleep(pause);
    }
    unreachable!("the pauses never end")
}

async fn run_node(context: Context, arguments: &[String]) -> anyhow::Result<u8> {
    let client = context.client()?.waiting_for_ever();
    let (job, rank) = find_job(&client)?;
    let mut terminations = signal(SignalKind::terminate())?;
    let mut warnings = signal(SignalKind::user_defined1())?;

    let socket = protocol::socket_path().context("POD_SCRATCH_DIR is not set")?;
    let scratch = socket.parent().unwrap_or(Path::new("/"));
    let links = scratch.join(JOB_LINKS_DIR);
    crate::link(&links, &PathBuf::from(format!("/proc/{}/exe", std::process::id())))?;
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("listening on {}", socket.display()))?;
    rustix::process::umask(rustix::fs::Mode::from_bits_truncate(job.details.umask));

    let node = Rc::new(Node {
        context,
        pod_variables: variables::of_pod(&job, &links),
        job_variables: variables::of_node(&job, rank),
        children: Children::adopt()?,
        script: Cell::default(),
        tasks: RefCell::default(),
        planner: watch::Sender::new(Planner::new(&job)),
        log: StepLog::new(&client),
        sessions: watch::Sender::default(),
        is_attended: Cell::default(),
        outcome: watch::Sender::default(),
        client,
        job,
        rank,
    });
    spawn_local(node.clone().accept(listener));
    if rank == 0 {
        node.begin(scratch, arguments)?;
    }

    let mut outcomes = node.outcome.subscribe();
    let status = loop {
        tokio::select! {
            biased;
            _ = terminations.recv() => break node.stop().await,
            _ = warnings.recv() => node.warn(),
            _ = outcomes.changed() => {
                node.signal(Signal::KILL, Target::Steps);
                break outcomes.borrow().unwrap_or_default();
            }
        }
    };
    let mut sessions = node.sessions.subscribe();
    let _ = timeout(LINGER_MAX, sessions.wait_for(sessions::Open::has_none_from_elsewhere)).await;
    if rank == 0 {
        node.log.finish(&node.job, status).await;
    }
    Ok(status.exit_code())
}

impl Node {
    fn begin(self: &Rc<Self>, scratch: &Path, arguments: &[String]) -> anyhow::Result<()> {
        let node = self.clone();
        match self.job.details.kind {
            Kind::Batch => {
                let kills_before = memory::kills();
                let (pid, ended) = self.start_script(scratch, arguments)?;
                self.script.set(Some(pid));
                spawn_local(async move {
                    let (status, _) = ended.await;
                    node.script.set(None);
                    if memory::kills() > kills_before {
                        node.append_to_errors(&format!("berth: error: {}", memory::OUT_OF_MEMORY));
                    }
                    node.end(status);
                });
            }
            Kind::Attended => drop(spawn_local(async move {
                sleep(UNATTENDED_MAX).await;
                if !node.is_attended.get() {
                    node.context.error("the command that asked for this job has not come");
                    node.end(Status::exited(1));
                }
            })),
            Kind::Unattended => {}
        }
        Ok(())
    }

    /// The first status counts.
    fn end(&self, status: Status) {
        self.outcome
            .send_if_modified(|outcome| outcome.is_none() && outcome.replace(status).is_none());
    }

    /// Returns once every process has ended. The pod's supervisor kills what outlasts its grace period.
    async fn stop(&self) -> Status {
        if self.script.get().is_some() {
            self.announce_stop();
        }
        self.children.terminate_all().await;
        tokio::task::yield_now().await;
        self.outcome.borrow().unwrap_or(Status::of(None, Some(Signal::TERM.as_raw())))
    }

    /// The pod's warning signal stands for the one that the job asked for.
    fn warn(&self) {
        let Some(warning) = self.job.details.warning else { return };
        if let Some(signal) = Signal::from_named_raw(warning.signal) {
            self.signal(signal, if warning.is_for_shell { Target::Shell } else { Target::Steps });
        }
    }

    fn signal(&self, signal: Signal, target: Target) {
        match (self.script.get(), target) {
            (Some(shell), Target::Shell) => drop(kill_process(shell, signal)),
            (Some(shell), Target::All) => children::signal_group_but_srun(shell, signal),
            _ => {}
        }
        for (step, group) in self.tasks.borrow().iter() {
            if [Target::Steps, Target::All, Target::Step(*step)].contains(&target) {
                let _ = kill_process_group(*group, signal);
            }
        }
    }
}
