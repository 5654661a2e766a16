//! One pod's log.

use std::ops::ControlFlow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use berth_api::{Cursor, LogEvent};
use berth_client::LogRequest;
use berth_model::names;

use super::Prefix;
use super::lines::{LineWriter, Tail};
use crate::job::{Job, Notes};

#[derive(clap::Args, Clone, Default)]
pub struct LogOptions {
    /// Go on until it ends
    #[arg(short, long)]
    pub follow: bool,
    /// [default: all]
    #[arg(short, long)]
    pub container: Option<String>,
    /// Begin with the run before its last eviction or retry
    #[arg(short, long)]
    pub previous: bool,
    /// Begin with the first run whose output is kept
    #[arg(long, conflicts_with = "previous")]
    pub all_runs: bool,
    /// Begin with each pod's last N lines
    #[arg(long, value_name = "N")]
    pub tail: Option<usize>,
    #[command(flatten)]
    pub prefix: Prefix,
}

pub enum Outcome {
    Exited(i32),
    /// Another member failed, and the gang's exit code is that member's.
    GangFailed,
    Deleted,
    /// Stdout has no reader any more.
    BrokenPipe,
    /// All that it has printed so far has been shown, and it is not followed.
    Unfinished,
}

pub struct PodLog {
    pub pod: Job,
    pub options: LogOptions,
    /// `None` unless other pods print here too.
    pub line_prefix: Option<String>,
    /// A gang waits for one reason, which need be shown only once.
    pub says_why_it_waits: bool,
}

impl PodLog {
    /// Calls `on_placed` whenever the pod is found on a node.
    pub fn show(
        &self,
        mut on_placed: impl FnMut() -> anyhow::Result<()>,
    ) -> anyhow::Result<Outcome> {
        let Self { pod, options, .. } = self;
        let word = |is_set| if is_set { "true" } else { "false" };
        let mut query =
            vec![("follow", word(options.follow)), ("previous", word(options.previous))];
        query.extend(options.container.as_deref().map(|name| ("container", name)));
        let after = options.all_runs.then(Cursor::default);
        let request =
            LogRequest { namespace: &pod.namespace, pod: &pod.name, query: &query, after };

        let mut writers =
            [false, true].map(|is_stderr| LineWriter::new(is_stderr, self.line_prefix.clone()));
        let mut tail = options.tail.map(Tail::new);
        let mut notes = Notes::about("pod", &pod.name);
        let mut has_waited = false;
        let mut last_attempt = None;
        let outcome = pod.client.logs(request, |event| {
            let mut pieces = Vec::new();
            if matches!(event, LogEvent::Synced | LogEvent::Ended { .. } | LogEvent::Deleted) {
                pieces.extend(tail.take().into_iter().flat_map(|tail| tail.lines));
            }
            if let LogEvent::Output { is_stderr, data, .. } = &event {
                let bytes = BASE64_STANDARD.decode(data)?;
                match &mut tail {
                    Some(tail) => tail.add(*is_stderr, &bytes),
                    None => pieces.push((*is_stderr, bytes)),
                }
            }
            for (is_stderr, bytes) in pieces {
                if !writers[usize::from(is_stderr)].write(&bytes)? {
                    return Ok(ControlFlow::Break(Outcome::BrokenPipe));
                }
            }
            match event {
                LogEvent::Waiting { message: Some(message), .. } if self.says_why_it_waits => {
                    has_waited = true;
                    notes.add(format!("it waits: {message}"));
                }
                LogEvent::Placed { node, attempt, .. } => {
                    if has_waited || last_attempt.is_some_and(|last| last < attempt) {
                        let afresh = if attempt > 0 { " afresh" } else { "" };
                        notes.add(format!("it starts{afresh} on node {node}"));
                    }
                    last_attempt = Some(attempt);
                    on_placed()?;
                }
                LogEvent::Notice { message } => notes.add(message),
                LogEvent::Synced if !options.follow => {
                    return Ok(ControlFlow::Break(Outcome::Unfinished));
                }
                LogEvent::Ended { exit_code, reason, message } => {
                    if let Some(message) = message {
                        notes.add(message);
                    }
                    return Ok(ControlFlow::Break(match reason.as_deref() {
                        Some(names::GANG_FAILED) => Outcome::GangFailed,
                        _ => Outcome::Exited(exit_code),
                    }));
                }
                LogEvent::Deleted => {
                    notes.add("it has been deleted".into());
                    return Ok(ControlFlow::Break(Outcome::Deleted));
                }
                LogEvent::Waiting { .. } | LogEvent::Output { .. } | LogEvent::Synced => {}
            }
            Ok(ControlFlow::Continue(()))
        })?;
        for writer in &mut writers {
            writer.flush()?;
        }
        Ok(outcome)
    }
}
