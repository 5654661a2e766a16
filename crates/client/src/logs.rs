//! Follows one pod's output and fate, through broken streams and restarts of the gateway.

use std::io::{BufRead, Write};
use std::ops::ControlFlow;
use std::time::Duration;

use base64::Engine;
use berth_api::{Cursor, LogEvent};

use super::watch::{OUTAGE_MAX, PAUSE};
use super::{Client, PATIENCE};

impl Client {
    /// Calls `hear` with each event, and with no output twice, until it breaks off. A follower that
    /// `outlasts` outages waits for the gateway however long it takes.
    pub fn logs<T>(
        &self,
        (namespace, name): (&str, &str),
        query: &[(&str, &str)],
        (mut after, outlasts): (Option<Cursor>, bool),
        mut hear: impl FnMut(LogEvent) -> anyhow::Result<ControlFlow<T>>,
    ) -> anyhow::Result<T> {
        berth_manifest::check_short_name("the namespace", namespace)?;
        berth_manifest::check_name("the pod's name", name)?;
        let (path, mut known, mut patience) =
            (format!("/v1/logs/{namespace}/{name}"), None, PATIENCE);
        loop {
            patience = if outlasts { Duration::MAX } else { patience };
            let (cursor, uid) =
                (after.map(String::from), known.as_ref().map(uuid::Uuid::to_string));
            let more = [("after", cursor.as_deref()), ("uid", uid.as_deref())];
            let more = more.into_iter().filter_map(|(key, value)| Some((key, value?)));
            let query: Vec<(&str, &str)> = query.iter().copied().chain(more).collect();
            for line in self.open(&path, &query, patience)?.lines().map_while(Result::ok) {
                let Ok(event) = serde_json::from_str(&line) else { continue };
                match &event {
                    LogEvent::Output { cursor, .. } => after = Some(*cursor),
                    LogEvent::Waiting { uid, .. } | LogEvent::Placed { uid, .. } => {
                        known = Some(*uid)
                    }
                    _ => {}
                }
                if let ControlFlow::Break(result) = hear(event)? {
                    return Ok(result);
                }
            }
            patience = OUTAGE_MAX;
            std::thread::sleep(PAUSE);
        }
    }
}

/// To the stream that the pod wrote it to. With `unfinished`, only whole lines are written, so that
/// several pods' do not mix; the rest is kept there. False once nobody reads it.
pub fn write_output(
    is_stderr: bool,
    data: &str,
    unfinished: Option<&mut Vec<u8>>,
) -> anyhow::Result<bool> {
    const LINE_BYTES_MAX: usize = 64 << 10;
    let mut bytes = base64::engine::general_purpose::STANDARD.decode(data)?;
    if let Some(unfinished) = unfinished {
        let is_final = bytes.is_empty();
        unfinished.append(&mut bytes);
        let end = unfinished
            .iter()
            .rposition(|byte| matches!(byte, b'\n' | b'\r'))
            .map_or(0, |at| at + 1);
        bytes.extend(unfinished.drain(
            ..if is_final || unfinished.len() > LINE_BYTES_MAX { unfinished.len() } else { end },
        ));
    }
    if is_stderr {
        let _ = std::io::stderr().write_all(&bytes);
        return Ok(true);
    }
    crate::output::print_now(bytes)
}
