//! Submits a job, follows it to its end, and passes input and signals on to it.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Context;
use berth_api::streams::Control;
use berth_api::{self as api, JobReport, RunRequest};
use berth_client::Client;
use berth_client::terminal;
use berth_model::names;
use berth_model::workload::WorkloadState;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::follow::{FOLLOWED_MAX, LogOptions, Outcome, PodLog, Prefix, follow_members};
use crate::job::{Job, Notes, state_in_words};
use crate::streams::console::Console;
use crate::streams::{self, block_on};
use crate::{exit_codes, output, write};

/// After this many signals, the command exits even if the gateway never answers.
const SIGNALS_MAX: usize = 3;
const LAST_DELETE_TIMEOUT: Duration = Duration::from_secs(3);
const ATTACH_RETRY_DELAY: Duration = Duration::from_millis(500);

enum Event {
    Interrupt,
    Terminate,
    PodEnded {
        rank: usize,
        outcome: Outcome,
    },
    /// With no report if stdout has no reader any more.
    ArrayEnded(Option<Box<JobReport>>),
    /// The job is left as it is.
    Failed(anyhow::Error),
}

struct Foreground {
    job: Job,
    options: LogOptions,
    /// A run that SIGINT ends would count as a failure, and be retried.
    has_retries: bool,
    sender: mpsc::Sender<Event>,
    events: mpsc::Receiver<Event>,
}

pub fn run(client: &Client, request: &RunRequest, prefix: Prefix) -> anyhow::Result<ExitCode> {
    let (sender, events) = mpsc::channel();
    // Signals are caught before anything is submitted, so that no signal leaves a pod behind.
    catch_signals(sender.clone())?;
    let (job, pods) = super::submit(client, request)?;
    let options = LogOptions { follow: true, all_runs: true, prefix, ..LogOptions::default() };
    let has_retries = request.retries > Some(0);
    let foreground = Foreground { job, options, has_retries, sender, events };
    let exit_code = match pods[..] {
        [] => foreground.follow_array(),
        _ => foreground.follow_pods(&pods, Console { stdin: request.stdin, tty: request.tty }),
    };
    exit_code.map(ExitCode::from)
}

fn catch_signals(sender: mpsc::Sender<Event>) -> anyhow::Result<()> {
    let runtime = crate::current_thread_runtime()?;
    let mut interrupt = runtime.block_on(async { signal(SignalKind::interrupt()) })?;
    let mut terminate = runtime.block_on(async { signal(SignalKind::terminate()) })?;
    std::thread::spawn(move || {
        for _ in 0..SIGNALS_MAX {
            let event = runtime.block_on(async {
                tokio::select! {
                    _ = interrupt.recv() => Event::Interrupt,
                    _ = terminate.recv() => Event::Terminate,
                }
            });
            terminal::restore();
            let _ = sender.send(event);
        }
        std::thread::sleep(LAST_DELETE_TIMEOUT);
        output::note(
            "berth: the gateway does not answer, so its pods may still run; see `berth get pods`",
        );
        std::process::exit(exit_codes::INTERRUPTED.into());
    });
    Ok(())
}

impl Foreground {
    fn follow_array(&self) -> anyhow::Result<u8> {
        let (job, options, sender) =
            (self.job.clone().waiting_for_ever(), self.options.clone(), self.sender.clone());
        std::thread::spawn(move || {
            sender.send(
                follow_members(&job, &options)
                    .map_or_else(Event::Failed, |report| Event::ArrayEnded(report.map(Box::new))),
            )
        });

        let exit_code = match self.events.recv()? {
            Event::ArrayEnded(Some(report)) if report.summary.state == WorkloadState::Succeeded => {
                return Ok(0);
            }
            Event::ArrayEnded(Some(report)) => {
                Notes::about("job", &self.job.name).add(state_in_words(&report.summary));
                return Ok(1);
            }
            Event::Failed(error) => return Err(error),
            Event::ArrayEnded(None) | Event::PodEnded { .. } => exit_codes::BROKEN_PIPE,
            Event::Interrupt => exit_codes::INTERRUPTED,
            Event::Terminate => exit_codes::TERMINATED,
        };
        self.cancel(exit_code)
    }

    fn cancel(&self, exit_code: u8) -> anyhow::Result<u8> {
        self.job.cancel()?;
        Ok(exit_code)
    }

    fn start_following(&self, pods: &[String], rank: usize, console: Console) {
        let log = PodLog {
            pod: self.job.pod(&pods[rank]).waiting_for_ever(),
            options: self.options.clone(),
            line_prefix: (pods.len() > 1).then(|| self.options.prefix.of(rank)),
            says_why_it_waits: rank == 0,
        };
        let sender = self.sender.clone();
        let mut unattached = console.is_interactive().then(|| self.job.clone());
        std::thread::spawn(move || {
            let outcome = log.show(|| match unattached.take() {
                // The log waits meanwhile, so that no remark lands amid the terminal's output.
                Some(pod) if console.tty => attach(&pod, console),
                Some(pod) => {
                    let sender = sender.clone();
                    std::thread::spawn(move || {
                        attach(&pod, console).or_else(|error| sender.send(Event::Failed(error)))
                    });
                    Ok(())
                }
                None => Ok(()),
            });
            sender.send(
                outcome.map_or_else(Event::Failed, |outcome| Event::PodEnded { rank, outcome }),
            )
        });
    }

    fn follow_pods(&self, pods: &[String], console: Console) -> anyhow::Result<u8> {
        let mut unfollowed = 0..pods.len();
        for rank in unfollowed.by_ref().take(FOLLOWED_MAX) {
            self.start_following(pods, rank, console);
        }
        let mut unfinished: BTreeSet<&String> = pods.iter().collect();
        let mut first_failure = None;
        let mut has_gang_failed = false;
        let mut was_interrupted = false;
        let exit_code = loop {
            if unfinished.is_empty() {
                break u8::try_from(first_failure.unwrap_or(has_gang_failed.into())).unwrap_or(1);
            }
            match self.events.recv()? {
                Event::PodEnded { outcome: Outcome::BrokenPipe, .. } => {
                    return self.cancel(exit_codes::BROKEN_PIPE);
                }
                Event::PodEnded { rank, outcome } => {
                    unfinished.remove(&pods[rank]);
                    match outcome {
                        Outcome::Exited(0) => {}
                        Outcome::Exited(code) => first_failure = first_failure.or(Some(code)),
                        Outcome::GangFailed => has_gang_failed = true,
                        // Nothing would replace a deleted member, so the rest would wait for ever.
                        _ => break 1,
                    }
                    if let Some(next) = unfollowed.next() {
                        self.start_following(pods, next, console);
                    }
                }
                Event::Interrupt if self.has_retries => {
                    return self.cancel(exit_codes::INTERRUPTED);
                }
                Event::Interrupt if was_interrupted || !self.interrupt(&unfinished)? => {
                    break exit_codes::INTERRUPTED;
                }
                Event::Interrupt => was_interrupted = true,
                Event::Terminate | Event::ArrayEnded(_) => break exit_codes::TERMINATED,
                Event::Failed(error) => return Err(error),
            }
        };
        self.delete(&unfinished, pods.len() > 1)?;
        Ok(exit_code)
    }

    /// Passes SIGINT on. Returns false if none of the pods is running.
    fn interrupt(&self, pods: &BTreeSet<&String>) -> anyhow::Result<bool> {
        let mut was_delivered = false;
        for pod in pods {
            was_delivered |= self
                .job
                .client
                .post::<bool>(&format!("/v1/interrupt/{}/{pod}", self.job.namespace), &())?;
        }
        Ok(was_delivered)
    }

    fn delete(&self, pods: &BTreeSet<&String>, has_binding: bool) -> anyhow::Result<()> {
        let Job { client, namespace, name } = &self.job;
        let object = |version, kind, name| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name, "namespace": namespace}});
        let binding = has_binding.then(|| object(names::API_VERSION, "QueueBinding", name));
        let objects: Vec<_> =
            pods.iter().map(|pod| object("v1", "Pod", pod)).chain(binding).collect();
        if objects.is_empty() {
            return Ok(());
        }
        write::send_objects(client, api::DELETE, &objects)
    }
}

/// A pod that is placed may have to wait for its cards, and takes no client until then.
fn attach(pod: &Job, console: Console) -> anyhow::Result<()> {
    let joined = block_on(async {
        loop {
            match streams::open(
                pod,
                &Control::Attach { container: None, terminal: console.terminal() },
            )
            .await
            {
                Ok(stream) => return console.join(stream).await.map(drop),
                Err(_) if !pod.summary().is_ok_and(|job| !job.state.has_ended()) => return Ok(()),
                Err(_) => tokio::time::sleep(ATTACH_RETRY_DELAY).await,
            }
        }
    });
    joined.with_context(|| format!("left pod {0}, to which `berth attach {0}` goes back", pod.name))
}
