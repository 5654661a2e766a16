//! `berth notebook`.

use std::io::Read;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use anyhow::{Context, bail};
use berth_api::JobSummary;
use berth_api::streams::Control;
use berth_model::workload::WorkloadState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;

use super::run::{RunOptions, submit};
use crate::follow::{LogOptions, PodLog};
use crate::job::{Job, Notes, state_in_words};
use crate::output;
use crate::streams::remote_command::RemoteCommand;
use crate::streams::{self, block_on, ports};

const JUPYTER: [&str; 6] =
    ["jupyter", "lab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port-retries=0"];
const DEFAULT_GPUS: &str = "0.25";
/// Below the ports that Linux gives to outgoing connections.
const PORTS: Range<u16> = 20_000..30_000;
const RETRY_DELAY: Duration = Duration::from_millis(250);
const LAST_LINES_SHOWN: usize = 20;

/// Start JupyterLab on a quarter of a card, forward it to this machine, and print its link
///
/// Ctrl-C stops a notebook that this command started. If the connection is lost instead, it keeps
/// running, and the same --name goes back to it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth notebook
  berth notebook --name explore --gpus 1 --time 8h")]
pub struct Notebook {
    /// The port on this machine [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// Print its name once it is queued, and leave it
    #[arg(short, long)]
    detach: bool,
    #[command(flatten)]
    options: RunOptions,
}

fn start(options: RunOptions) -> anyhow::Result<Job> {
    let (client, mut request) = options.request(JUPYTER.map(str::to_owned).into())?;
    anyhow::ensure!(
        request.array.is_none() && request.nodes <= Some(1),
        "a notebook is one pod, so it takes neither --array nor --nodes"
    );
    if request.gpus.is_none() && request.gpu_memory.is_none() {
        request.gpus = Some(DEFAULT_GPUS.to_owned());
    }
    // Jupyter does not print a token that it was given, so the log does not have it either.
    request.private_env.insert("JUPYTER_TOKEN".to_owned(), hex::encode(rand::random::<[u8; 24]>()));
    request.private_env.insert("JUPYTER_PORT".to_owned(), rand::random_range(PORTS).to_string());
    Ok(submit(&client, &request)?.0)
}

/// Jupyter's port and token, once its pod runs.
fn read_address(pod: &Job) -> anyhow::Result<(u16, String)> {
    let mut notes = Notes::about("pod", &pod.name);
    pod.poll(|job| {
        notes.add_why_it_waits(&job);
        if job.state == WorkloadState::Running {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    })?;
    let mut answer = String::new();
    let command = streams::script(r#"echo "$JUPYTER_PORT $JUPYTER_TOKEN""#, &[]);
    RemoteCommand::start(pod, None, command)?.take(1024).read_to_string(&mut answer)?;
    let (port, token) =
        answer.trim().split_once(' ').context("it was not started by `berth notebook`")?;
    anyhow::ensure!(
        token.chars().all(|c| c.is_ascii_hexdigit()),
        "it was not started by `berth notebook`"
    );
    Ok((port.parse()?, token.to_owned()))
}

/// A pod that is new may not take streams yet, so its failures are tried again.
async fn forward(pod: &Job, local_port: u16, is_new: bool) -> anyhow::Result<()> {
    let listener = ports::listen(local_port).await?;
    let (port, token) = loop {
        let reading = pod.clone();
        match spawn_blocking(move || read_address(&reading)).await? {
            Err(_) if is_new => tokio::time::sleep(RETRY_DELAY).await,
            address => break address?,
        }
    };
    while streams::open(pod, &Control::Connect { port }).await.is_err() {
        tokio::time::sleep(RETRY_DELAY).await;
    }
    output::note(format_args!("berth: pod/{}: Jupyter is ready", pod.name));
    output::print(format_args!("http://{}/lab?token={token}", listener.local_addr()?))?;
    ports::forward(listener, pod.clone(), port).await
}

fn report_end(pod: &Job, ended: &JobSummary) -> anyhow::Result<()> {
    if ended.state == WorkloadState::Failed {
        let options = LogOptions { tail: Some(LAST_LINES_SHOWN), ..LogOptions::default() };
        PodLog { pod: pod.clone(), options, line_prefix: None, says_why_it_waits: false }
            .show(|| Ok(()))?;
        bail!("notebook {} has {}", pod.name, state_in_words(ended));
    }
    Notes::about("pod", &pod.name).add(state_in_words(ended));
    Ok(())
}

/// `None` if a signal came before the pod's end.
async fn serve(pod: &Job, local_port: u16, is_new: bool) -> anyhow::Result<Option<JobSummary>> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let watched = pod.clone().waiting_for_ever();
    let ending = spawn_blocking(move || watched.until_ended());
    tokio::select! {
        failed = forward(pod, local_port, is_new) => failed.map(|()| None),
        ended = ending => ended?.map(Some),
        _ = interrupts.recv() => Ok(None),
        _ = terminations.recv() => Ok(None),
    }
}

impl Notebook {
    pub fn run(self) -> anyhow::Result<()> {
        let named =
            self.options.name.as_ref().map(|name| self.options.scope.job(name)).transpose()?;
        let existing = named.filter(|job| job.summary().is_ok_and(|job| !job.state.has_ended()));
        let is_new = existing.is_none();
        let pod = existing.map_or_else(|| start(self.options), Ok)?;
        if self.detach {
            return output::print(pod.name);
        }
        match block_on(serve(&pod, self.port, is_new)) {
            Ok(Some(ended)) => report_end(&pod, &ended),
            left => {
                if is_new {
                    pod.cancel()?;
                }
                left.map(drop)
            }
        }
    }
}
