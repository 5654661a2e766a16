//! A job that `srun` or `salloc` makes for itself, waits for, and ends.

use std::time::{Duration, Instant};

use anyhow::{Context as _, bail};
use berth_api::JobNames;
use berth_client::Client;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

use super::connect::{NodeLink, RunningJob};
use super::protocol::{Status, ToNode};
use crate::job::{Job, State};
use crate::output::Context;
use crate::selection;
use crate::submit::variables::Variables;
use crate::submit::{Submission, Submitted};

/// Most jobs that can start have done so by then, and are not said to wait.
const QUIET_FOR: Duration = Duration::from_secs(1);

/// The signals that ask a command to end.
pub struct Interrupts([(i32, Signal); 3]);

impl Interrupts {
    pub fn listen() -> std::io::Result<Self> {
        let listen = |kind: SignalKind| signal(kind).map(|signal| (kind.as_raw_value(), signal));
        Ok(Self([
            listen(SignalKind::interrupt())?,
            listen(SignalKind::terminate())?,
            listen(SignalKind::hangup())?,
        ]))
    }

    /// Gives the signal's number.
    pub async fn next(&mut self) -> i32 {
        let [first, second, third] = &mut self.0;
        tokio::select! {
            _ = first.1.recv() => first.0,
            _ = second.1.recv() => second.0,
            _ = third.1.recv() => third.0,
        }
    }
}

pub struct Allocation {
    pub job: Job,
    pub running: RunningJob,
    /// Those of `SLURM_*` that come from its flags.
    pub variables: Variables,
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
            State::Running if has_said && !is_quiet => {
                context.note(format_args!("job {number} has been allocated resources"))
            }
            State::Running => {}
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
        if job.state() == State::Running {
            return Ok(job);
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
        let patience = options
            .given
            .get("immediate")
            .map(|seconds| Duration::from_secs(seconds.parse().unwrap_or(1)));
        let why = tokio::select! {
            job = started(context, &client, number, options.has("quiet")) => {
                let job = job?;
                return Ok(Self { running: RunningJob::of(context, &client, &job), job, variables });
            }
            _ = interrupts.next() => "it was interrupted",
            () = tokio::time::sleep(patience.unwrap_or_default()), if patience.is_some() => "the nodes are busy",
        };
        if let Some(Job { record, .. }) = selection::find_one(&client, number)? {
            client.control_jobs(
                "cancel",
                &JobNames { namespace: record.namespace, names: vec![record.name] },
            )?;
        }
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
