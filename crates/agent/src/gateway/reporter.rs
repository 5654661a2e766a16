//! Sends the node's info, events and metrics to the ledger, in order, for as long as that takes.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::bail;
use backon::BackoffBuilder;
use berth_client::agent::{AgentClient, AgentError};
use berth_model::limits;
use berth_model::node_info::{NodeInfo, NodeMetrics};
use berth_model::run::{Report, ReportResponse, RunEvent, RunId};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::retry::backoff_policy;

/// Devices that keep changing are reported no more often than this.
const INFO_INTERVAL_MIN: Duration = Duration::from_millis(200);
const EVENTS_PER_REPORT: usize = 64;
/// Set aside for all of a report but the node's info and the events.
const OTHER_BYTES: usize = 300_000;

struct QueuedEvent {
    id: RunId,
    event: RunEvent,
    should_continue: oneshot::Sender<bool>,
}

#[derive(Default)]
pub struct Reporter {
    events: Mutex<VecDeque<QueuedEvent>>,
    metrics: Mutex<Option<NodeMetrics>>,
    wake: Notify,
    /// Cleared when the gateway answers that the ledger does not know this agent.
    has_joined: watch::Sender<bool>,
    is_connected: AtomicBool,
    /// The info that the ledger is known to have.
    last_sent_info: Mutex<Option<NodeInfo>>,
}

fn json_size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

fn count_parts(report: &Report) -> usize {
    report.info.iter().len() + report.runs.len() + report.metrics.iter().len()
}

fn keep_first_part(report: &mut Report) {
    report.runs.truncate(usize::from(report.info.is_none()));
    if report.info.is_some() || !report.runs.is_empty() {
        report.metrics = None;
    }
}

impl Reporter {
    /// Queues the event at once, before the future is polled. The future says whether the run
    /// should continue.
    pub fn send(&self, id: RunId, event: RunEvent) -> impl Future<Output = bool> + use<> {
        let (should_continue, response) = oneshot::channel();
        self.events.lock().push_back(QueuedEvent { id, event, should_continue });
        self.wake.notify_one();
        async { response.await.unwrap_or(false) }
    }

    pub fn send_metrics(&self, metrics: NodeMetrics) {
        *self.metrics.lock() = Some(metrics).filter(|metrics| json_size(metrics) < OTHER_BYTES / 2);
        self.wake.notify_one();
    }

    /// Has the node's info sent, if the info has changed.
    pub fn recheck_info(&self) {
        self.wake.notify_one();
    }

    /// Has the node's info sent again, since the ledger may have been restored during an outage.
    pub(super) fn invalidate_info(&self) {
        *self.last_sent_info.lock() = None;
        self.wake.notify_one();
    }

    pub(super) fn rejoin(&self) {
        self.has_joined.send_replace(false);
        self.invalidate_info();
    }

    pub(super) async fn wait_until_joined(&self) {
        let _ = self.has_joined.subscribe().wait_for(|has_joined| *has_joined).await;
    }

    /// Whether the last poll for desired state succeeded.
    pub fn is_connected(&self) -> bool {
        self.is_connected.load(Ordering::Relaxed)
    }

    /// Gives the value before.
    pub(super) fn set_connected(&self, is_connected: bool) -> bool {
        self.is_connected.swap(is_connected, Ordering::Relaxed)
    }

    fn next_report(&self, machine_id: &str, info: NodeInfo) -> Report {
        let info = Some(info).filter(|info| self.last_sent_info.lock().as_ref() != Some(info));
        let mut bytes_left = limits::REPORT_BYTES.saturating_sub(OTHER_BYTES + json_size(&info));
        let mut runs = Vec::new();
        for QueuedEvent { id, event, .. } in self.events.lock().iter().take(EVENTS_PER_REPORT) {
            let bytes = json_size(event);
            // An event that is too large for any report goes alone, and is refused.
            if bytes > bytes_left && (info.is_some() || !runs.is_empty()) {
                break;
            }
            bytes_left = bytes_left.saturating_sub(bytes);
            runs.push((*id, event.clone()));
        }
        let machine = (!*self.has_joined.borrow()).then(|| machine_id.to_owned());
        Report { machine, info, runs, metrics: self.metrics.lock().clone(), ..Report::default() }
    }

    /// Returns only if this agent cannot be the node's.
    pub async fn run(
        &self,
        client: &AgentClient,
        machine_id: String,
        info: impl Fn() -> NodeInfo,
    ) -> anyhow::Result<Infallible> {
        let mut backoff = backoff_policy().build();
        let mut last_error = String::new();
        let mut has_ever_joined = false;
        // A refused report's parts are sent again one by one, so that only the bad part is lost.
        let mut parts_to_send_alone = 0;
        loop {
            let mut report = self.next_report(&machine_id, info());
            if parts_to_send_alone > 0 {
                keep_first_part(&mut report);
                parts_to_send_alone -= 1;
            }
            if count_parts(&report) == 0 {
                self.wake.notified().await;
                continue;
            }
            let client = client.clone();
            let (response, report) =
                tokio::task::spawn_blocking(move || (client.report(&report), report)).await?;
            let is_joining = report.machine.is_some();
            let response = match response {
                Ok(response) => response,
                Err(AgentError::Denied(why) | AgentError::Refused(why)) if !has_ever_joined => {
                    bail!("joining: {why}")
                }
                Err(error @ AgentError::OtherAgent(_)) if !is_joining => bail!(error),
                Err(AgentError::Refused(_)) if count_parts(&report) > 1 => {
                    parts_to_send_alone = count_parts(&report);
                    continue;
                }
                Err(AgentError::Refused(why)) if !is_joining => {
                    tracing::error!("a report was refused: {why}");
                    ReportResponse::default()
                }
                Err(error) => {
                    if matches!(error, AgentError::NotJoined) {
                        self.rejoin();
                    } else if last_error != error.to_string() {
                        tracing::warn!("waiting for the gateway: {error}");
                    }
                    last_error = error.to_string();
                    self.invalidate_info();
                    tokio::time::sleep(backoff.next().unwrap_or_default()).await;
                    continue;
                }
            };
            backoff = backoff_policy().build();
            last_error.clear();
            has_ever_joined = true;
            let was_only_info = report.runs.is_empty() && !is_joining && report.info.is_some();
            self.acknowledge(report, response);
            if was_only_info {
                tokio::time::sleep(INFO_INTERVAL_MIN).await;
            }
        }
    }

    /// Removes what `report` carried from the queue, and answers the senders of its events.
    fn acknowledge(&self, report: Report, response: ReportResponse) {
        if report.info.is_some() {
            *self.last_sent_info.lock() = report.info;
        }
        self.metrics.lock().take_if(|metrics| report.metrics.as_ref() == Some(metrics));
        let mut answers = response.should_continue.into_iter();
        for queued in self.events.lock().drain(..report.runs.len()) {
            let _ = queued.should_continue.send(answers.next().unwrap_or(false));
        }
        if report.machine.is_some() {
            self.has_joined.send_replace(true);
        }
    }
}
