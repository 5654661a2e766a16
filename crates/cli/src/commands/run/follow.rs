//! Follows the pods of one `berth run` to their end, and passes signals on to them.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;

use berth_api::{self as api, Cursor, LogEvent};
use tokio::signal::unix::{SignalKind, signal};

use super::manifests::Work;
use crate::client::{Client, write_output};
use crate::output;

/// Each takes a stream, of which a token has only so many. `berth logs` shows the rest.
const FOLLOWED_MAX: usize = 32;
const INTERRUPTED: u8 = 130;
const TERMINATED: u8 = 143;
const BROKEN_PIPE: u8 = 141;

/// After so many, it ends even if the gateway never answers.
const SIGNALS_HEEDED: usize = 3;
const LAST_DELETION_WITHIN: Duration = Duration::from_secs(3);

enum News {
    Interrupt,
    Terminate,
    /// With the pod's rank. There is no ending if nobody reads its output any more.
    Ended(usize, anyhow::Result<Option<Ending>>),
}

enum Ending {
    Exited(i32),
    /// Another member failed, and that one's code is the gang's.
    WithGang,
    Deleted,
}

/// Signals are caught before anything is submitted, so that none leaves a pod behind.
pub fn follow(
    client: &Client,
    work: &Work,
    submit: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let (sender, news) = mpsc::channel();
    catch_signals(sender.clone())?;
    submit()?;
    let mut unfinished: BTreeSet<usize> = (0..work.pods.len()).collect();
    let start = |rank: usize| {
        let (client, sender) = (client.clone(), sender.clone());
        let (namespace, name, is_gang) =
            (work.namespace.clone(), work.pods[rank].clone(), work.pods.len() > 1);
        std::thread::spawn(move || {
            sender
                .send(News::Ended(rank, follow_pod(&client, (&namespace, &name), (rank, is_gang))))
        });
    };
    let mut unfollowed = 0..work.pods.len();
    unfollowed.by_ref().take(FOLLOWED_MAX).for_each(start);

    let delete = |ranks: &BTreeSet<usize>| {
        let binding = work.objects.get(work.pods.len());
        let objects: Vec<_> =
            ranks.iter().map(|rank| &work.objects[*rank]).chain(binding).cloned().collect();
        if objects.is_empty() {
            Ok(())
        } else {
            client.change_objects(api::DELETE, &objects).map(drop)
        }
    };
    let mut failure = None;
    let mut has_gang_failed = false;
    let mut was_interrupted = false;
    while !unfinished.is_empty() {
        match news.recv()? {
            News::Ended(rank, ending) => {
                unfinished.remove(&rank);
                match ending? {
                    Some(Ending::Exited(code)) => failure = failure.or((code != 0).then_some(code)),
                    Some(Ending::WithGang) => has_gang_failed = true,
                    // Nothing here would replace it, so the rest would wait for ever.
                    Some(Ending::Deleted) => {
                        return delete(&unfinished).map(|()| ExitCode::FAILURE);
                    }
                    None => {
                        unfinished.insert(rank);
                        return delete(&unfinished).map(|()| BROKEN_PIPE.into());
                    }
                }
                unfollowed.next().into_iter().for_each(start);
            }
            News::Interrupt
                if !std::mem::replace(&mut was_interrupted, true)
                    && interrupt(client, work, &unfinished)? => {}
            News::Interrupt => return delete(&unfinished).map(|()| INTERRUPTED.into()),
            News::Terminate => return delete(&unfinished).map(|()| TERMINATED.into()),
        }
    }
    delete(&unfinished)?;
    Ok(u8::try_from(failure.unwrap_or(has_gang_failed.into())).unwrap_or(1).into())
}

fn catch_signals(sender: mpsc::Sender<News>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let [interrupt, terminate] =
        runtime.block_on(async { [SignalKind::interrupt(), SignalKind::terminate()].map(signal) });
    let (mut interrupt, mut terminate) = (interrupt?, terminate?);
    std::thread::spawn(move || {
        for _ in 0..SIGNALS_HEEDED {
            let news = runtime.block_on(async {
                tokio::select! {
                    _ = interrupt.recv() => News::Interrupt,
                    _ = terminate.recv() => News::Terminate,
                }
            });
            let _ = sender.send(news);
        }
        std::thread::sleep(LAST_DELETION_WITHIN);
        output::note(
            "berth: the gateway does not answer, so its pods may still run; see `berth get pods`",
        );
        std::process::exit(INTERRUPTED.into());
    });
    Ok(())
}

/// False if none of them runs, so that there is nobody to pass it to.
fn interrupt(client: &Client, work: &Work, ranks: &BTreeSet<usize>) -> anyhow::Result<bool> {
    let mut was_passed = false;
    for rank in ranks {
        was_passed |= client
            .post::<bool>(&format!("/v1/interrupt/{}/{}", work.namespace, work.pods[*rank]), &())?;
    }
    Ok(was_passed)
}

/// The first member tells why a whole gang waits.
fn follow_pod(
    client: &Client,
    pod: (&str, &str),
    (rank, is_gang): (usize, bool),
) -> anyhow::Result<Option<Ending>> {
    let (mut last_said, mut has_waited, mut unfinished) =
        (String::new(), false, [Vec::new(), Vec::new()]);
    let mut say = |message: String| {
        if last_said != message {
            output::note(format_args!("berth: pod/{}: {}", pod.1, berth_model::run::sanitize(&message)));
            last_said = message;
        }
    };
    let ending =
        client.logs(pod, &[("follow", "true")], (Some(Cursor::default()), true), |event| {
            match event {
                LogEvent::Output { is_stderr, data, .. } => {
                    if !write_output(
                        is_stderr,
                        &data,
                        Some(&mut unfinished[usize::from(is_stderr)]).filter(|_| is_gang),
                    )? {
                        return Ok(ControlFlow::Break(None));
                    }
                }
                LogEvent::Waiting { message: Some(message), .. } if rank == 0 => {
                    has_waited = true;
                    say(format!("it waits: {message}"));
                }
                LogEvent::Placed { node, attempt, .. } if has_waited || attempt > 0 => {
                    say(format!(
                        "it starts{} on node {node}",
                        if attempt > 0 { " afresh" } else { "" }
                    ));
                }
                LogEvent::Notice { message } => say(message),
                LogEvent::Ended { exit_code, reason, message } => {
                    message.into_iter().for_each(&mut say);
                    let ending = match reason.as_deref() {
                        Some(berth_model::names::GANG_FAILED) => Ending::WithGang,
                        _ => Ending::Exited(exit_code),
                    };
                    return Ok(ControlFlow::Break(Some(ending)));
                }
                LogEvent::Deleted => {
                    say("it has been deleted".into());
                    return Ok(ControlFlow::Break(Some(Ending::Deleted)));
                }
                LogEvent::Waiting { .. } | LogEvent::Placed { .. } | LogEvent::Synced => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
    for (at, rest) in unfinished.iter_mut().enumerate() {
        write_output(at == 1, "", Some(rest))?;
    }
    Ok(ending)
}
