//! Follows the pods of one `berth run` to their end, and passes signals on to them.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use berth_api::{self as api, Cursor, LogEvent};
use berth_client::{Client, LogRequest};
use tokio::signal::unix::{SignalKind, signal};

use super::manifests::Submission;
use crate::pod_output::{self, PodOutput};
use crate::{output, write};

/// Each followed pod takes a stream, of which a token has only so many. `berth logs` shows the rest.
const FOLLOWED_MAX: usize = 32;
const EXIT_INTERRUPTED: u8 = 130;
const EXIT_TERMINATED: u8 = 143;
const EXIT_BROKEN_PIPE: u8 = 141;

/// After this many signals, the command exits even if the gateway never answers.
const SIGNALS_MAX: usize = 3;
const LAST_DELETE_TIMEOUT: Duration = Duration::from_secs(3);

enum Event {
    Interrupt,
    Terminate,
    PodEnded { rank: usize, outcome: anyhow::Result<Outcome> },
}

enum Outcome {
    Exited(i32),
    /// Another member failed, and the gang's exit code is that member's.
    GangFailed,
    Deleted,
    /// The pod still runs, but stdout has no reader any more.
    BrokenPipe,
}

/// Signals are caught before anything is submitted, so that no signal leaves a pod behind.
pub fn follow(
    client: &Client,
    submission: &Submission,
    submit: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let (sender, events) = mpsc::channel();
    catch_signals(sender.clone())?;
    submit()?;
    let start_following = |rank: usize| {
        let client = client.clone();
        let sender = sender.clone();
        let namespace = submission.namespace.clone();
        let pod = submission.pods[rank].clone();
        let is_gang = submission.pods.len() > 1;
        std::thread::spawn(move || {
            let outcome = follow_pod(&client, &namespace, &pod, rank, is_gang);
            sender.send(Event::PodEnded { rank, outcome })
        });
    };
    let mut unfollowed = 0..submission.pods.len();
    for rank in unfollowed.by_ref().take(FOLLOWED_MAX) {
        start_following(rank);
    }

    let mut unfinished: BTreeSet<usize> = (0..submission.pods.len()).collect();
    let mut first_failure = None;
    let mut has_gang_failed = false;
    let mut was_interrupted = false;
    let exit_code = loop {
        if unfinished.is_empty() {
            break u8::try_from(first_failure.unwrap_or(has_gang_failed.into())).unwrap_or(1);
        }
        match events.recv()? {
            Event::PodEnded { rank, outcome } => {
                match outcome? {
                    Outcome::Exited(0) => {}
                    Outcome::Exited(code) => first_failure = first_failure.or(Some(code)),
                    Outcome::GangFailed => has_gang_failed = true,
                    // Nothing would replace a deleted member, so the rest would wait for ever.
                    Outcome::Deleted => {
                        unfinished.remove(&rank);
                        break 1;
                    }
                    Outcome::BrokenPipe => break EXIT_BROKEN_PIPE,
                }
                unfinished.remove(&rank);
                if let Some(next) = unfollowed.next() {
                    start_following(next);
                }
            }
            Event::Interrupt => {
                if was_interrupted || !interrupt(client, submission, &unfinished)? {
                    break EXIT_INTERRUPTED;
                }
                was_interrupted = true;
            }
            Event::Terminate => break EXIT_TERMINATED,
        }
    };
    delete(client, submission, &unfinished)?;
    Ok(exit_code.into())
}

/// Deletes the pods of these ranks, and the gang's binding if there is one.
fn delete(client: &Client, submission: &Submission, ranks: &BTreeSet<usize>) -> anyhow::Result<()> {
    let pods = ranks.iter().map(|rank| &submission.objects[*rank]);
    let binding = submission.objects.get(submission.pods.len());
    let objects: Vec<_> = pods.chain(binding).cloned().collect();
    if objects.is_empty() {
        return Ok(());
    }
    write::send_objects(client, api::DELETE, &objects)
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
            let _ = sender.send(event);
        }
        std::thread::sleep(LAST_DELETE_TIMEOUT);
        output::note(
            "berth: the gateway does not answer, so its pods may still run; see `berth get pods`",
        );
        std::process::exit(EXIT_INTERRUPTED.into());
    });
    Ok(())
}

/// Passes SIGINT on to the pods of these ranks. Returns false if none of them is running.
fn interrupt(
    client: &Client,
    submission: &Submission,
    ranks: &BTreeSet<usize>,
) -> anyhow::Result<bool> {
    let mut was_delivered = false;
    for rank in ranks {
        let path = format!("/v1/interrupt/{}/{}", submission.namespace, submission.pods[*rank]);
        was_delivered |= client.post::<bool>(&path, &())?;
    }
    Ok(was_delivered)
}

fn follow_pod(
    client: &Client,
    namespace: &str,
    pod: &str,
    rank: usize,
    is_gang: bool,
) -> anyhow::Result<Outcome> {
    let mut output = if is_gang { PodOutput::line_buffered() } else { PodOutput::Unbuffered };
    let mut has_waited = false;
    let mut last_note = String::new();
    let mut note = |message: String| {
        if last_note != message {
            pod_output::note(pod, &message);
            last_note = message;
        }
    };
    let request = LogRequest {
        namespace,
        pod,
        query: &[("follow", "true")],
        after: Some(Cursor::default()),
        retry_forever: true,
    };
    let outcome = client.logs(request, |event| {
        match event {
            LogEvent::Output { is_stderr, data, .. } => {
                if !output.write(is_stderr, &data)? {
                    return Ok(ControlFlow::Break(Outcome::BrokenPipe));
                }
            }
            // A gang waits for one reason, so only its first member shows the reason.
            LogEvent::Waiting { message: Some(message), .. } if rank == 0 => {
                has_waited = true;
                note(format!("it waits: {message}"));
            }
            LogEvent::Placed { node, attempt, .. } if has_waited || attempt > 0 => {
                let afresh = if attempt > 0 { " afresh" } else { "" };
                note(format!("it starts{afresh} on node {node}"));
            }
            LogEvent::Notice { message } => note(message),
            LogEvent::Ended { exit_code, reason, message } => {
                if let Some(message) = message {
                    note(message);
                }
                return Ok(ControlFlow::Break(match reason.as_deref() {
                    Some(berth_model::names::GANG_FAILED) => Outcome::GangFailed,
                    _ => Outcome::Exited(exit_code),
                }));
            }
            LogEvent::Deleted => {
                note("it has been deleted".into());
                return Ok(ControlFlow::Break(Outcome::Deleted));
            }
            LogEvent::Waiting { .. } | LogEvent::Placed { .. } | LogEvent::Synced => {}
        }
        Ok(ControlFlow::Continue(()))
    })?;
    output.flush()?;
    Ok(outcome)
}
