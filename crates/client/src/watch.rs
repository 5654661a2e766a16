//! Follows a list through broken streams and restarts of the gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::time::Duration;

use berth_api::{Event, EventKind, Resource, identity_of};
use serde_json::Value;

use super::{Client, Failure, PATIENCE, READ_STARTS_WITHIN, body_of};

/// The gateway is asked to end each stream, so that one that was silently cut is not waited on for ever.
const STREAM_SECONDS: u64 = 600;
/// How long a watch that has begun waits for its gateway to come back.
pub(super) const OUTAGE_MAX: Duration = Duration::from_secs(120);
pub(super) const PAUSE: Duration = Duration::from_millis(250);

/// By UID.
pub type Objects = BTreeMap<String, Value>;

impl Client {
    /// Calls `look` with the objects as they stand and the events that led there: first with the
    /// whole list, and then whenever it changes.
    pub fn watch(
        &self,
        resource: Resource,
        query: &[(&str, &str)],
        mut look: impl FnMut(&Objects, Vec<Event>) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<()> {
        let (mut objects, mut events, mut has_looked) = (Objects::new(), Vec::new(), false);
        loop {
            // Each stream begins with everything, so whatever it leaves out has been deleted.
            let mut unconfirmed: BTreeSet<String> = objects.keys().cloned().collect();
            let patience = if has_looked { OUTAGE_MAX } else { PATIENCE };
            let path = format!("/v1/watch/{}?timeoutSeconds={STREAM_SECONDS}", resource.plural());
            for line in self.open(&path, query, patience)?.lines().map_while(Result::ok) {
                let Ok(Event { kind, object }) = serde_json::from_str(&line) else { break };
                let identity = identity_of(&object).to_owned();
                match kind {
                    // If the trouble lasts, opening the next stream says what it is.
                    EventKind::Error => break,
                    EventKind::Added | EventKind::Modified => {
                        unconfirmed.remove(&identity);
                        match objects.insert(identity, object.clone()) {
                            None => events.push(Event { kind: EventKind::Added, object }),
                            Some(before) if before != object => {
                                events.push(Event { kind: EventKind::Modified, object })
                            }
                            Some(_) => {}
                        }
                    }
                    EventKind::Deleted => events.extend(objects.remove(&identity).map(deleted)),
                    EventKind::Synced => {
                        events.extend(
                            std::mem::take(&mut unconfirmed)
                                .iter()
                                .filter_map(|gone| objects.remove(gone))
                                .map(deleted),
                        );
                        if !(has_looked && events.is_empty())
                            && look(&objects, std::mem::take(&mut events))?.is_break()
                        {
                            return Ok(());
                        }
                        has_looked = true;
                    }
                }
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// A stream of lines, which is cut off after some minutes if the gateway has not ended it.
    pub(super) fn open(
        &self,
        path: &str,
        query: &[(&str, &str)],
        patience: Duration,
    ) -> anyhow::Result<impl BufRead + use<>> {
        let open = || {
            let request = self.request(path, query).config();
            match request
                .timeout_global(Some(Duration::from_secs(STREAM_SECONDS) + READ_STARTS_WITHIN))
                .build()
                .call()
            {
                Ok(response) if response.status().is_success() => {
                    Ok(response.into_body().into_reader())
                }
                other => Err(body_of(other)
                    .err()
                    .unwrap_or(Failure::Transport(ureq::Error::ConnectionFailed))),
            }
        };
        self.repeat_within(patience, false, open)
            .map(BufReader::new)
            .map_err(|failure| self.explain(failure))
    }
}

fn deleted(object: Value) -> Event {
    Event { kind: EventKind::Deleted, object }
}
