//! Follows a list through broken streams and restarts of the gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use berth_api::{Event, EventKind, Resource, identity_of};
use serde_json::Value;

use crate::client::Client;
use crate::retry::RETRY_TIMEOUT;
use crate::stream::{RECONNECT_DELAY, RECONNECT_TIMEOUT, STREAM_LIFETIME};

/// The objects of a list, by UID.
pub type Objects = BTreeMap<String, Value>;

impl Client {
    /// Calls `on_change` with the current objects and the events that led to them: first for the
    /// whole list, and then whenever the list changes.
    pub fn watch(
        &self,
        resource: Resource,
        query: &[(&str, &str)],
        mut on_change: impl FnMut(&Objects, Vec<Event>) -> anyhow::Result<ControlFlow<()>>,
    ) -> anyhow::Result<()> {
        let path =
            format!("/v1/watch/{}?timeoutSeconds={}", resource.plural(), STREAM_LIFETIME.as_secs());
        let mut objects = Objects::new();
        let mut events = Vec::new();
        let mut has_synced = false;
        loop {
            // Each stream begins with every object, so any that a stream leaves out was deleted.
            let mut unconfirmed: BTreeSet<String> = objects.keys().cloned().collect();
            let retry_timeout = if has_synced { RECONNECT_TIMEOUT } else { RETRY_TIMEOUT };
            for line in self.stream_lines(&path, query, retry_timeout)? {
                let Ok(Event { kind, object }) = serde_json::from_str(&line) else { break };
                let uid = identity_of(&object).to_owned();
                match kind {
                    // An error that lasts is reported when the next stream is opened.
                    EventKind::Error => break,
                    EventKind::Added | EventKind::Modified => {
                        unconfirmed.remove(&uid);
                        match objects.insert(uid, object.clone()) {
                            None => events.push(Event { kind: EventKind::Added, object }),
                            Some(before) if before != object => {
                                events.push(Event { kind: EventKind::Modified, object })
                            }
                            Some(_) => {}
                        }
                    }
                    EventKind::Deleted => remove(&mut objects, &uid, &mut events),
                    EventKind::Synced => {
                        for uid in std::mem::take(&mut unconfirmed) {
                            remove(&mut objects, &uid, &mut events);
                        }
                        if has_synced && events.is_empty() {
                            continue;
                        }
                        has_synced = true;
                        if on_change(&objects, std::mem::take(&mut events))?.is_break() {
                            return Ok(());
                        }
                    }
                }
            }
            std::thread::sleep(RECONNECT_DELAY);
        }
    }
}

fn remove(objects: &mut Objects, uid: &str, events: &mut Vec<Event>) {
    if let Some(object) = objects.remove(uid) {
        events.push(Event { kind: EventKind::Deleted, object });
    }
}
