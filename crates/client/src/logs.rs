//! Follows one pod's output and state, through broken streams and restarts of the gateway.

use std::ops::ControlFlow;

use berth_api::{Cursor, LogEvent};

use crate::client::Client;

use crate::stream::{RECONNECT_DELAY, RECONNECT_TIMEOUT};

pub struct LogRequest<'a> {
    /// The namespace and the pod's name go into the URL unescaped, so the caller checks them.
    pub namespace: &'a str,
    pub pod: &'a str,
    pub query: &'a [(&'a str, &'a str)],
    /// Where to begin, if not at the start of the pod's latest run.
    pub after: Option<Cursor>,
}

impl Client {
    /// Calls `on_event` with each event until it breaks off. No output is delivered twice.
    pub fn logs<T>(
        &self,
        request: LogRequest,
        mut on_event: impl FnMut(LogEvent) -> anyhow::Result<ControlFlow<T>>,
    ) -> anyhow::Result<T> {
        let path = format!("/v1/logs/{}/{}", request.namespace, request.pod);
        let mut after = request.after;
        // A reconnection must not follow a newer pod of the same name.
        let mut pod_uid: Option<uuid::Uuid> = None;
        let mut retry_timeout = self.patience();
        loop {
            let cursor = after.map(String::from);
            let uid = pod_uid.map(|uid| uid.to_string());
            let mut query = request.query.to_vec();
            if let Some(cursor) = &cursor {
                query.push(("after", cursor));
            }
            if let Some(uid) = &uid {
                query.push(("uid", uid));
            }
            for line in self.stream_lines(&path, &query, retry_timeout)? {
                let Ok(event) = serde_json::from_str(&line) else { continue };
                match &event {
                    LogEvent::Output { cursor, .. } => after = Some(*cursor),
                    LogEvent::Waiting { uid, .. } | LogEvent::Placed { uid, .. } => {
                        pod_uid = Some(*uid)
                    }
                    _ => {}
                }
                if let ControlFlow::Break(result) = on_event(event)? {
                    return Ok(result);
                }
            }
            retry_timeout = self.patience().max(RECONNECT_TIMEOUT);
            std::thread::sleep(RECONNECT_DELAY);
        }
    }
}
