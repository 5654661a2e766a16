//! The leader's loop: read the ledger, send the next batch, take its answer.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use berth_bus::{Bus, CallError, Code, NewsListener, pb};
use berth_ledger::{Feed, Fence, Interest, Ledger};
use berth_model::batch::{Batch, GroupResult};
use berth_model::pod::LaneId;
use berth_model::reason::Reason;
use berth_model::time::Timestamp;
use berth_runtime::describe;
use berth_runtime::trace::Span;

use crate::{Core, Effect, Event, wire};

/// With no news the ledger is read this often anyway, and reasons are refreshed.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const REASONS_REFRESHED: usize = 256;
/// How long an answer is waited for, after each silence in a row. The first few are taken for lost
/// messages, as when a NATS server vanishes, and later ones for a slow allocator, whose work is void
/// unless it commits in time.
const PATIENCE_SECONDS: [u64; 9] = [2, 2, 2, 4, 8, 16, 32, 64, 128];
/// After a round that got nowhere, so that a fault is not met at full speed.
const PAUSE: Duration = Duration::from_millis(50);

pub struct Dispatcher {
    fence: Fence,
    /// A batch was given up on, and may yet commit. The commit does not check ports, affinity or others'
    /// guarantees, so no other batch may be planned until that one is fenced off.
    has_stray_batch: bool,
    core: Core,
    feed: Feed,
    ledger: Ledger,
    bus: Bus,
    unwritten_reasons: BTreeMap<LaneId, Option<Reason>>,
    has_old_reasons: bool,
    refreshed: Instant,
    silences: usize,
    /// Logged when it changes, not each time that it is met.
    trouble: Option<String>,
}

enum Round {
    Progressed,
    /// With the time until the core's next timer.
    Idle(Option<Duration>),
    Stuck(Option<String>),
    Deposed,
}

impl Dispatcher {
    /// A term starts from nothing, so no result of an earlier one can be mistaken for its own.
    pub fn new(fence: Fence, batch_size: usize, ledger: Ledger, bus: Bus) -> Self {
        Self {
            fence,
            has_stray_batch: false,
            core: Core::new(batch_size),
            feed: ledger.feed(),
            ledger,
            bus,
            unwritten_reasons: BTreeMap::new(),
            has_old_reasons: false,
            refreshed: Instant::now(),
            silences: 0,
            trouble: None,
        }
    }

    /// Returns only if another has taken the lead.
    pub async fn run(mut self, news: &mut NewsListener) {
        loop {
            news.clear();
            match self.round().await.unwrap_or_else(|error| Round::Stuck(Some(describe(&error)))) {
                Round::Deposed => return,
                Round::Progressed => self.report(None),
                Round::Idle(until_timer) => {
                    self.report(None);
                    news.wait(until_timer.unwrap_or(LOOK_EVERY).min(LOOK_EVERY)).await;
                }
                Round::Stuck(trouble) => {
                    self.report(trouble);
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    fn report(&mut self, trouble: Option<String>) {
        match &trouble {
            _ if trouble == self.trouble => {}
            Some(trouble) => tracing::warn!("placement is held up: {trouble}"),
            None => tracing::info!("placement goes on"),
        }
        self.trouble = trouble;
    }

    async fn round(&mut self) -> berth_ledger::Result<Round> {
        if self.has_stray_batch {
            match self.fence.advance(&self.ledger).await {
                Err(berth_ledger::Error::Deposed) => return Ok(Round::Deposed),
                advanced => advanced?,
            }
            self.has_stray_batch = false;
        }
        let changes = self.feed.next(Interest::Queueing { nodes: self.core.has_parked() }).await?;
        self.has_old_reasons |= changes.reset;
        let now = changes.now;
        tokio::task::block_in_place(|| self.step(Event::Changed(changes)));
        if self.refreshed.elapsed() >= LOOK_EVERY {
            self.refreshed = Instant::now();
            self.step(Event::Refresh(REASONS_REFRESHED));
        }
        let Some(batch) = self.step(Event::Ready) else {
            self.write_reasons().await?;
            let until = |at: Millis| Duration::from_millis(at.saturating_sub(now));
            return Ok(Round::Idle(self.core.next_timer().map(until)));
        };
        let (bus, request) = (self.bus.clone(), wire::request(self.fence.epoch(), &batch));
        let (sent, patience) =
            (SystemTime::now(), Duration::from_secs(PATIENCE_SECONDS[self.silences]));
        // No allocator reads the reasons, so the batch need not wait for them.
        let (answer, written) = tokio::join!(bus.call(&request, patience), self.write_reasons());
        let round = self.take_answer(&batch, sent, answer);
        written.map(|()| round)
    }

    async fn write_reasons(&mut self) -> berth_ledger::Result<()> {
        if self.has_old_reasons {
            self.ledger
                .keep_waits_of(self.fence.epoch(), self.core.waiting_lanes().collect())
                .await?;
            self.has_old_reasons = false;
        }
        if !self.unwritten_reasons.is_empty() {
            self.ledger.record_waits(self.fence.epoch(), &self.unwritten_reasons).await?;
            self.unwritten_reasons.clear();
        }
        Ok(())
    }

    fn take_answer(
        &mut self,
        batch: &Batch,
        sent: SystemTime,
        answer: Result<pb::BatchAnswer, CallError>,
    ) -> Round {
        match answer {
            Ok(answer) => {
                answer.traced.into_iter().for_each(|pod| trace_wait(pod, sent));
                self.silences = 0;
                // The verdicts tell all that such a transaction did, but for what the queues now use.
                if let Some(transaction) = answer.transaction.filter(|_| !answer.did_more) {
                    self.feed.skip(transaction);
                    self.feed
                        .doubt_books([], batch.groups.iter().map(|group| group.queue.to_string()));
                }
                let verdicts: Vec<GroupResult> =
                    answer.verdicts.into_iter().map(wire::verdict).collect();
                let decided_any = verdicts
                    .iter()
                    .any(|verdict| !matches!(verdict, GroupResult::Retry | GroupResult::Deferred));
                self.step(Event::Answered(verdicts));
                if decided_any { Round::Progressed } else { Round::Stuck(None) }
            }
            Err(error) if error.code() == Code::Deposed => Round::Deposed,
            Err(error) => {
                if matches!(error, CallError::NoAnswer(_)) {
                    self.silences = (self.silences + 1).min(PATIENCE_SECONDS.len() - 1);
                }
                self.has_stray_batch = !matches!(error, CallError::NoResponder(_));
                self.step(Event::Unanswered);
                Round::Stuck(Some(error.to_string()))
            }
        }
    }

    /// Gives the batch to send, if the core made one.
    fn step(&mut self, event: Event) -> Option<Batch> {
        let mut batch = None;
        for effect in self.core.step(event) {
            match effect {
                Effect::Place(next) => batch = Some(next),
                Effect::Explain(reasons) => self.unwritten_reasons.extend(reasons),
                Effect::Reread(pods) => self.feed.doubt_pods(pods),
            }
        }
        batch
    }
}

/// Made once the wait is over, from what the ledger knows, so that no restart can lose it.
fn trace_wait(pod: pb::batch_answer::Traced, ended: SystemTime) {
    let waited = Duration::try_from_secs_f64(pod.waited_seconds).unwrap_or_default();
    let span =
        Span::from_traceparent(&pod.traceparent).child_since("wait in queue", ended - waited, []);
    span.set("berth.pod", pod.pod).set("berth.queue", pod.queue).end_at(ended);
}
