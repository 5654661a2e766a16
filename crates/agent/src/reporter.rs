//! Sends the node's news to the ledger, in order, for as long as it takes.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::bail;
use backon::BackoffBuilder;
use berth_model::node_info::{NodeInfo, NodeMetrics};
use berth_model::run::{Report, ReportResponse, RunId, RunEvent};
use berth_model::limits;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};

use crate::link::{Link, LinkError, pauses};

/// Devices that keep changing are reported no more often than this.
const FACTS_PAUSE: Duration = Duration::from_millis(200);
const RUNS_AT_ONCE: usize = 64;
/// For all of a report but its facts and its runs.
const OTHER_BYTES: usize = 100_000;

#[derive(Default)]
pub struct Reporter {
    runs: Mutex<VecDeque<(RunId, RunEvent, oneshot::Sender<bool>)>>,
    usage: Mutex<Option<NodeMetrics>>,
    wake: Notify,
    /// Cleared by whoever learns that the ledger does not know this agent.
    pub has_joined: watch::Sender<bool>,
    pub is_connected: std::sync::atomic::AtomicBool,
    /// What the ledger is known to have.
    facts: Mutex<Option<NodeInfo>>,
}

fn size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

fn parts_of(report: &Report) -> usize {
    report.facts.iter().len() + report.runs.len() + report.usage.iter().len()
}

fn keep_first_part(report: &mut Report) {
    report.runs.truncate(usize::from(report.facts.is_none()));
    report.usage.take_if(|_| report.facts.is_some() || !report.runs.is_empty());
}

impl Reporter {
    /// It takes its place in line at once. The answer says whether the run should go on.
    pub fn tell(&self, id: RunId, news: RunEvent) -> impl Future<Output = bool> + use<> {
        let (answer, answered) = oneshot::channel();
        self.runs.lock().push_back((id, news, answer));
        self.wake.notify_one();
        async { answered.await.unwrap_or(false) }
    }

    pub fn tell_usage(&self, usage: NodeMetrics) {
        *self.usage.lock() = Some(usage).filter(|usage| size(usage) < OTHER_BYTES / 2);
        self.wake.notify_one();
    }

    pub fn look_at_facts(&self) {
        self.wake.notify_one();
    }

    /// After an outage, the ledger may have gone back in time.
    pub fn doubt_facts(&self) {
        *self.facts.lock() = None;
        self.wake.notify_one();
    }

    pub fn join_again(&self) {
        self.has_joined.send_replace(false);
        self.doubt_facts();
    }

    fn next(&self, machine: &str, facts: NodeInfo) -> Report {
        let facts = Some(facts).filter(|facts| self.facts.lock().as_ref() != Some(facts));
        let (mut room, mut runs) =
            (limits::REPORT_BYTES.saturating_sub(OTHER_BYTES + size(&facts)), Vec::new());
        for (id, news, _) in self.runs.lock().iter().take(RUNS_AT_ONCE) {
            // One that is too large for any report goes alone, and is refused.
            if size(news) > room && (facts.is_some() || !runs.is_empty()) {
                break;
            }
            room = room.saturating_sub(size(news));
            runs.push((*id, news.clone()));
        }
        let machine = (!*self.has_joined.borrow()).then(|| machine.to_owned());
        Report { machine, facts, runs, usage: self.usage.lock().clone(), ..Report::default() }
    }

    /// Returns only if this agent cannot be the node's.
    pub async fn run(
        &self,
        link: &Link,
        machine: String,
        facts: impl Fn() -> NodeInfo,
    ) -> anyhow::Result<std::convert::Infallible> {
        let (mut backoff, mut trouble, mut has_ever_joined) =
            (pauses().build(), String::new(), false);
        // A refused report's parts are sent again one by one, so that only the bad one is lost.
        let mut suspects = 0;
        loop {
            let mut report = self.next(&machine, facts());
            if suspects > 0 {
                keep_first_part(&mut report);
                suspects -= 1;
            }
            if parts_of(&report) == 0 {
                self.wake.notified().await;
                continue;
            }
            let link = link.clone();
            let (answer, report) =
                tokio::task::spawn_blocking(move || (link.report(&report), report)).await?;
            let is_joining = report.machine.is_some();
            let answer = match answer {
                Ok(answer) => answer,
                Err(LinkError::Denied(why) | LinkError::Refused(why)) if !has_ever_joined => {
                    bail!("joining: {why}")
                }
                Err(error @ LinkError::OtherAgent(_)) if !is_joining => bail!(error),
                Err(LinkError::Refused(_)) if parts_of(&report) > 1 => {
                    suspects = parts_of(&report);
                    continue;
                }
                Err(LinkError::Refused(why)) if !is_joining => {
                    tracing::error!("a report was refused: {why}");
                    ReportResponse::default()
                }
                Err(error) => {
                    match &error {
                        LinkError::NotJoined => self.join_again(),
                        _ if trouble != error.to_string() => {
                            tracing::warn!("waiting for the gateway: {error}")
                        }
                        _ => {}
                    }
                    trouble = error.to_string();
                    self.doubt_facts();
                    tokio::time::sleep(backoff.next().unwrap_or_default()).await;
                    continue;
                }
            };
            (backoff, trouble, has_ever_joined) = (pauses().build(), String::new(), true);
            let was_only_facts = report.runs.is_empty() && !is_joining && report.facts.is_some();
            self.settle(report, answer);
            if was_only_facts {
                tokio::time::sleep(FACTS_PAUSE).await;
            }
        }
    }

    fn settle(&self, report: Report, answer: ReportResponse) {
        if report.facts.is_some() {
            *self.facts.lock() = report.facts;
        }
        self.usage.lock().take_if(|usage| report.usage.as_ref() == Some(usage));
        let mut stands = answer.stands.into_iter();
        for (.., answer) in self.runs.lock().drain(..report.runs.len()) {
            let _ = answer.send(stands.next().unwrap_or(false));
        }
        if report.machine.is_some() {
            self.has_joined.send_replace(true);
        }
    }
}
