//! A job that `srun` or `salloc` makes for itself, waits for, and ends.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use berth_api::JobNames;
use berth_client::Client;
use tokio::task::spawn_blocking;

use crate::details::Kind;
use crate::hidden_commands::{THIS_PROGRAM, WATCH_COMMAND};
use crate::job::{Job, State};
use crate::output::Context;
use crate::selection;
use crate::status::Status;
use crate::steps::connect::{NodeLink, RunningJob};
use crate::steps::interrupts::Interrupts;
use crate::steps::protocol::ToNode;
use crate::submit::variables::Variables;
use crate::submit::{Submission, Submitted};

/// Most jobs that can start have done so by then, and are not said to wait.
const QUIET_FOR: Duration = Duration::from_secs(1);

pub struct Allocation {
    pub job: Job,
    pub running: RunningJob,
    /// Those of `SLURM_*` that come from its flags.
    pub variables: Variables,
    _watcher: Option<Watcher>,
}

/// A process that cancels the job if this one is killed. The job's node cannot tell that from an
/// outage, and would keep the cards for minutes.
struct Watcher(Option<ChildStdin>);

impl Watcher {
    #[allow(clippy::zombie_processes, reason = "it outlives this process")]
    fn start(number: i64) -> std::io::Result<Self> {
        let mut command = Command::new(THIS_PROGRAM);
        command.arg0("berth").args([WATCH_COMMAND, &number.to_string()]).process_group(0);
        Ok(Self(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?
                .stdin,
        ))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.0.as_mut().map(|input| input.write_all(b"done"));
    }
}

/// The process of a [`Watcher`].
pub fn watch(context: Context, words: &[String]) -> anyhow::Result<u8> {
    if std::io::stdin().read(&mut [0])? == 0 {
        cancel(&context.client()?, words.concat().parse()?)?;
    }
    Ok(0)
}

fn cancel(client: &Client, number: i64) -> anyhow::Result<()> {
    if let Some(Job { record, .. }) = selection::find_one(client, number)? {
        client.control_jobs(
            "cancel",
            &JobNames { namespace: record.namespace, names: vec![record.name] },
        )?;
    }
    Ok(())
}

async fn started(
    context: Context,
    client: &Client,
    number: i64,
    is_quiet: bool,
) -> anyhow::Result<Job> {
    let began = Instant::now();
    let mut has_said = is_quiet;
    for pause in selection::pauses() {
        let client = client.clone().waiting_for_ever();
        let job = spawn_blocking(move || selection::find_one(&client, number)).await??;
        let job = job.with_context(|| format!("job {number} has been deleted"))?;
        match job.state() {
            State::Running => {
                if has_said && !is_quiet {
                    context.note(format_args!("job {number} has been allocated resources"));
                }
                return Ok(job);
            }
            state if state.has_ended() => bail!(
                "job {number} is {}: {}",
                state.name(),
                job.message().unwrap_or("it has ended")
            ),
            _ if !has_said && began.elapsed() > QUIET_FOR => {
                context.note(format_args!(
                    "job {number} queued and waiting: {}",
                    job.message().unwrap_or("for its turn")
                ));
                has_said = true;
            }
            _ => {}
        }
        tokio::time::sleep(pause).await;
    }
    unreachable!("the pauses never end")
}

impl Allocation {
    /// Returns once the job runs. If this command is interrupted before, the job is cancelled.
    pub async fn make(
        context: Context,
        submission: Submission<'_>,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<Self> {
        let client = context.client()?;
        let options = submission.options;
        let Submitted { number, variables } =
            submission.submit(context, &client).context("Unable to allocate resources")?;
        let watcher =
            (submission.kind == Kind::Attended).then(|| Watcher::start(number)).transpose()?;
        let patience = options
            .given
            .get("immediate")
            .map(|seconds| Duration::from_secs(seconds.parse().unwrap_or(1)));
        let why = tokio::select! {
            job = started(context, &client, number, options.has("quiet")) => {
                let job = job?;
                return Ok(Self { running: RunningJob::of(context, &client, &job), job, variables, _watcher: watcher });
            }
            _ = interrupts.next() => "it was interrupted",
            () = tokio::time::sleep(patience.unwrap_or_default()), if patience.is_some() => "the nodes are busy",
        };
        cancel(&client, number)?;
        bail!("job {number} is cancelled, since {why}")
    }

    /// Otherwise a job that was cancelled or evicted would end with no word of why.
    pub fn say_if_stopped(&self, context: Context) -> anyhow::Result<()> {
        let job = selection::find_one(&context.client()?, self.running.number)?;
        if let Some(message) =
            job.as_ref().filter(|job| job.record.reason() != "Error").and_then(Job::message)
        {
            context.note(format_args!("job {}: {message}", self.running.number));
        }
        Ok(())
    }

    /// The job lasts as long as this link.
    pub async fn attend(&self) -> NodeLink {
        let link = self.running.link(&self.running.first_pod);
        link.sender.send(&ToNode::Attend).await;
        link
    }
}

/// Ends the job of [`Allocation::attend`] with that status.
pub async fn release(link: NodeLink, status: Status, interrupts: &mut Interrupts) {
    link.sender.send(&ToNode::Release(status)).await;
    // A job that has ended already needs no release.
    tokio::select! {
        _ = link.close() => {}
        _ = interrupts.next() => {}
    }
}
