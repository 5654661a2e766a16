//! queue-binding's core, in a shell that does as the real one does, a step at a time.

use std::time::Duration;

use berth_lifecycle::feed::Interest;
use berth_model::batch::{Batch, GroupResult};
use berth_model::time::Timestamp;
use berth_scheduler::queueing::{Core, Effect, Event};

use super::ledger::Feed;
use super::network::{Environment, Message, Request, Response};

const RENEW_INTERVAL: Duration = Duration::from_millis(500);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const BATCH_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Leader {
    term: Option<Term>,
}

struct Term {
    epoch: i64,
    /// A batch was given up on, and may yet commit.
    has_abandoned_batch: bool,
    core: Core,
    feed: Feed,
    renew_at: Timestamp,
    poll_at: Timestamp,
    refresh_at: Timestamp,
    in_flight: Option<SentBatch>,
}

struct SentBatch {
    id: u64,
    queues: Vec<String>,
    deadline: Timestamp,
    response: Option<Response>,
}

impl Leader {
    pub fn receive_response(&mut self, id: u64, response: Response) {
        let batch = self.term.as_mut().and_then(|term| term.in_flight.as_mut());
        if let Some(batch) = batch.filter(|batch| batch.id == id) {
            batch.response.get_or_insert(response);
        }
    }

    pub fn receive_notification(&mut self) {
        if let Some(term) = &mut self.term {
            term.poll_at = Timestamp::ZERO;
        }
    }

    /// Gives the time of the next step.
    pub fn step(&mut self, number: usize, env: &mut Environment) -> Timestamp {
        let now = env.now;
        let Some(term) = &mut self.term else {
            self.term = env.ledger.acquire_leadership().map(|epoch| Term::new(epoch, now));
            return if self.term.is_some() { env.soon() } else { now + RENEW_INTERVAL };
        };
        // Another task renews the lease, and may be the later to wake from a pause.
        let still_leads = if term.renew_at <= now && !env.draw_fault() {
            term.renew_at = now + RENEW_INTERVAL;
            env.ledger.renew_leadership(term.epoch)
        } else {
            term.step(number, env)
        };
        let due = match &term.in_flight {
            Some(batch) if batch.response.is_some() => now,
            Some(batch) => batch.deadline,
            None => term.poll_at,
        };
        let due = due.min(term.renew_at).max(env.soon());
        if !still_leads {
            self.term = None;
        }
        due
    }
}

impl Term {
    fn new(epoch: i64, now: Timestamp) -> Self {
        Self {
            epoch,
            has_abandoned_batch: false,
            core: Core::new(8),
            feed: Feed::default(),
            renew_at: now + RENEW_INTERVAL,
            poll_at: now,
            refresh_at: now + POLL_INTERVAL,
            in_flight: None,
        }
    }

    /// False once the leader learns that it has been deposed.
    fn step(&mut self, leader: usize, env: &mut Environment) -> bool {
        let now = env.now;
        let is_over = |batch: &mut SentBatch| batch.response.is_some() || batch.deadline <= now;
        let Some(batch) = self.in_flight.take_if(is_over) else {
            if self.in_flight.is_none() && self.poll_at <= now {
                if std::mem::take(&mut self.has_abandoned_batch) {
                    let Some(epoch) = env.ledger.advance_epoch(self.epoch) else { return false };
                    self.epoch = epoch;
                }
                self.poll(leader, env);
            }
            return true;
        };
        self.poll_at = now + RETRY_PAUSE;
        match batch.response {
            Some(Response::Deposed) => return false,
            Some(Response::Results(results, transaction)) => {
                if let Some(transaction) = transaction {
                    self.feed.skip(transaction);
                    self.feed.invalidate_usage(Vec::new(), batch.queues);
                }
                let is_undecided = |result: &GroupResult| {
                    matches!(result, GroupResult::Retry | GroupResult::Deferred)
                };
                if !results.iter().all(is_undecided) {
                    self.poll_at = now;
                }
                self.apply(Event::Answered(results));
            }
            Some(Response::Failed) | None => {
                self.has_abandoned_batch = true;
                self.apply(Event::Unanswered);
            }
        }
        true
    }

    fn poll(&mut self, leader: usize, env: &mut Environment) {
        let interest = Interest::Queueing { nodes: self.core.has_parked() };
        let changes = env.ledger.read(&mut self.feed, interest);
        let ledger_clock = changes.now;
        self.apply(Event::Changed(changes));
        if self.refresh_at <= env.now {
            self.refresh_at = env.now + POLL_INTERVAL;
            self.apply(Event::Refresh(256));
        }
        let Some(batch) = self.apply(Event::Ready) else {
            let until_timer = self.core.next_timer().map(|at| at.since(ledger_clock));
            self.poll_at = env.now + until_timer.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL);
            return;
        };
        let queues = batch.groups.iter().map(|group| group.queue.to_string()).collect();
        let id = env.new_id();
        let deadline = env.now + BATCH_TIMEOUT;
        self.in_flight = Some(SentBatch { id, queues, deadline, response: None });
        // NATS gives a request to one allocator at most, and a leader never sends one again.
        env.send_at_most_once(Message::Request(Request { leader, id, epoch: self.epoch, batch }));
    }

    fn apply(&mut self, event: Event) -> Option<Batch> {
        let mut batch = None;
        for effect in self.core.step(event) {
            match effect {
                Effect::Place(next) => batch = Some(next),
                Effect::Reread(pods) => self.feed.invalidate_pods(pods),
                Effect::Explain(_) => {}
            }
        }
        batch
    }
}
