//! The leader's loop: read the ledger, send the next batch, apply the answer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use berth_bus::{Bus, CallError, Code, NotificationListener, pb};
use berth_ledger::{Fence, Ledger, ViewFeed};
use berth_lifecycle::feed::Interest;
use berth_model::batch::{Batch, GroupResult};
use berth_model::pod::LaneId;
use berth_model::reason::Reason;
use berth_runtime::describe;
use berth_runtime::trace::Span;
use berth_scheduler::queueing::{Core, Effect, Event};

use crate::wire;

/// With no notification the ledger is read this often anyway, and reasons are refreshed.
const POLL_EVERY: Duration = Duration::from_secs(1);
const REASONS_REFRESHED: usize = 256;
/// The timeout of a batch, by the number of timeouts in a row before it. The first few timeouts are
/// taken for lost messages, as when a NATS server vanishes. Later ones are taken for a slow allocator,
/// whose work is void unless it commits in time.
const TIMEOUT_SECONDS: [u64; 9] = [2, 2, 2, 4, 8, 16, 32, 64, 128];
/// The pause after a round that got nowhere, so that a fault is not met at full speed.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Dispatcher {
    fence: Fence,
    /// A batch was given up on, and may yet commit. The commit does not check ports, affinity or others'
    /// guarantees, so no other batch may be planned until the abandoned one is fenced off.
    has_abandoned_batch: bool,
    core: Core,
    feed: ViewFeed,
    ledger: Ledger,
    bus: Bus,
    unwritten_reasons: BTreeMap<LaneId, Option<Reason>>,
    /// The ledger may store reasons for lanes that no longer wait.
    has_stale_reasons: bool,
    refreshed: Instant,
    timeouts_in_a_row: usize,
    /// What last stopped placement. An error is logged when it changes, not each time it recurs.
    last_error: Option<String>,
}

enum Round {
    Progressed,
    /// Nothing to send, with the time until the core's next timer.
    Idle(Option<Duration>),
    Stuck(Option<String>),
    Deposed,
}

impl Dispatcher {
    /// A term starts from nothing, so no result of an earlier one can be mistaken for this term's.
    pub fn new(fence: Fence, batch_size: usize, ledger: Ledger, bus: Bus) -> Self {
        Self {
            fence,
            has_abandoned_batch: false,
            core: Core::new(batch_size),
            feed: ledger.feed(),
            ledger,
            bus,
            unwritten_reasons: BTreeMap::new(),
            has_stale_reasons: false,
            refreshed: Instant::now(),
            timeouts_in_a_row: 0,
            last_error: None,
        }
    }

    /// Returns only if another replica has taken the lead.
    pub async fn run(mut self, notifications: &mut NotificationListener) {
        loop {
            notifications.clear();
            match self.round().await.unwrap_or_else(|error| Round::Stuck(Some(describe(&error)))) {
                Round::Deposed => return,
                Round::Progressed => self.report(None),
                Round::Idle(until_timer) => {
                    self.report(None);
                    notifications.wait(until_timer.unwrap_or(POLL_EVERY).min(POLL_EVERY)).await;
                }
                Round::Stuck(error) => {
                    self.report(error);
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    fn report(&mut self, error: Option<String>) {
        if error == self.last_error {
            return;
        }
        match &error {
            Some(error) => tracing::warn!("placement is held up: {error}"),
            None => tracing::info!("placement goes on"),
        }
        self.last_error = error;
    }

    async fn round(&mut self) -> berth_ledger::Result<Round> {
        if self.has_abandoned_batch {
            match self.fence.advance(&self.ledger).await {
                Err(berth_ledger::Error::Deposed) => return Ok(Round::Deposed),
                advanced => advanced?,
            }
            self.has_abandoned_batch = false;
        }
        let changes = self.feed.next(Interest::Queueing { nodes: self.core.has_parked() }).await?;
        self.has_stale_reasons |= changes.reset;
        let now = changes.now;
        tokio::task::block_in_place(|| self.step(Event::Changed(changes)));
        if self.refreshed.elapsed() >= POLL_EVERY {
            self.refreshed = Instant::now();
            self.step(Event::Refresh(REASONS_REFRESHED));
        }
        let Some(batch) = self.step(Event::Ready) else {
            self.write_reasons().await?;
            return Ok(Round::Idle(self.core.next_timer().map(|at| at.since(now))));
        };
        let bus = self.bus.clone();
        let request = wire::encode_batch(self.fence.epoch(), &batch);
        let sent = SystemTime::now();
        let timeout = Duration::from_secs(TIMEOUT_SECONDS[self.timeouts_in_a_row]);
        // No allocator reads the reasons, so the batch need not wait for them.
        let (answer, written) = tokio::join!(bus.call(&request, timeout), self.write_reasons());
        let round = self.apply_answer(&batch, sent, answer);
        written.map(|()| round)
    }

    async fn write_reasons(&mut self) -> berth_ledger::Result<()> {
        if self.has_stale_reasons {
            self.ledger
                .retain_wait_reasons(self.fence.epoch(), self.core.waiting_lanes().collect())
                .await?;
            self.has_stale_reasons = false;
        }
        if !self.unwritten_reasons.is_empty() {
            self.ledger.record_wait_reasons(self.fence.epoch(), &self.unwritten_reasons).await?;
            self.unwritten_reasons.clear();
        }
        Ok(())
    }

    fn apply_answer(
        &mut self,
        batch: &Batch,
        sent: SystemTime,
        answer: Result<pb::BatchAnswer, CallError>,
    ) -> Round {
        match answer {
            Ok(answer) => {
                for pod in answer.traced {
                    trace_wait(pod, sent);
                }
                self.timeouts_in_a_row = 0;
                // The results say all that such a transaction did, except what the queues now use.
                if let Some(transaction) = answer.transaction.filter(|_| !answer.did_more) {
                    self.feed.skip(transaction);
                    self.feed.invalidate_usage(
                        [],
                        batch.groups.iter().map(|group| group.queue.to_string()),
                    );
                }
                let results: Vec<GroupResult> =
                    answer.verdicts.into_iter().map(wire::decode_result).collect();
                let decided_any = results
                    .iter()
                    .any(|result| !matches!(result, GroupResult::Retry | GroupResult::Deferred));
                self.step(Event::Answered(results));
                if decided_any { Round::Progressed } else { Round::Stuck(None) }
            }
            Err(error) if error.code() == Code::Deposed => Round::Deposed,
            Err(error) => {
                if matches!(error, CallError::NoAnswer(_)) {
                    self.timeouts_in_a_row =
                        (self.timeouts_in_a_row + 1).min(TIMEOUT_SECONDS.len() - 1);
                }
                self.has_abandoned_batch = !matches!(error, CallError::NoResponder(_));
                self.step(Event::Unanswered);
                Round::Stuck(Some(error.to_string()))
            }
        }
    }

    /// Returns the batch to send, if the core made one.
    fn step(&mut self, event: Event) -> Option<Batch> {
        let mut batch = None;
        for effect in self.core.step(event) {
            match effect {
                Effect::Place(next) => batch = Some(next),
                Effect::Explain(reasons) => self.unwritten_reasons.extend(reasons),
                Effect::Reread(pods) => self.feed.invalidate_pods(pods),
            }
        }
        batch
    }
}

/// The span is made once the wait is over, from what the ledger knows, so no restart can lose it.
fn trace_wait(pod: pb::batch_answer::Traced, ended: SystemTime) {
    let waited = Duration::try_from_secs_f64(pod.waited_seconds).unwrap_or_default();
    let span = Span::from_traceparent(&pod.traceparent).backdated_child(
        "wait in queue",
        ended - waited,
        [],
    );
    span.set("berth.pod", pod.pod).set("berth.queue", pod.queue).end_at(ended);
}
