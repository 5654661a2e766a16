//! queue-binding's core, in a shell that does as the real one does, a step at a time.

use berth_ledger::Interest;
use berth_model::batch::{Batch, GroupResult};
use berth_model::time::Timestamp;
use berth_queue_binding::{Core, Effect, Event};

use super::ledger::Feed;
use super::network::{Answer, Message, Request, Surroundings};

const RENEW_EVERY: Millis = 500;
const LOOK_EVERY: Millis = 1000;
const PATIENCE: Millis = 2000;
const PAUSE: Millis = 50;

#[derive(Default)]
pub struct Leader {
    term: Option<Term>,
}

struct Term {
    epoch: i64,
    /// A batch was given up on, and may yet commit.
    has_stray_batch: bool,
    core: Core,
    feed: Feed,
    renewal_due: Millis,
    look_due: Millis,
    refresh_due: Millis,
    out: Option<Out>,
}

struct Out {
    id: u64,
    queues: Vec<String>,
    deadline: Millis,
    answer: Option<Answer>,
}

impl Leader {
    pub fn hear_answer(&mut self, id: u64, answer: Answer) {
        let out = self.term.as_mut().and_then(|term| term.out.as_mut());
        if let Some(out) = out.filter(|out| out.id == id) {
            out.answer.get_or_insert(answer);
        }
    }

    pub fn hear_news(&mut self) {
        self.term.iter_mut().for_each(|term| term.look_due = 0);
    }

    /// Gives the time of its next step.
    pub fn step(&mut self, number: usize, around: &mut Surroundings) -> Millis {
        let now = around.now;
        let Some(term) = &mut self.term else {
            self.term = around.ledger.try_to_lead().map(|epoch| Term {
                epoch,
                has_stray_batch: false,
                core: Core::new(8),
                feed: Feed::default(),
                renewal_due: now + RENEW_EVERY,
                look_due: now,
                refresh_due: now + LOOK_EVERY,
                out: None,
            });
            return if self.term.is_some() { around.shortly() } else { now + RENEW_EVERY };
        };
        // The lease is kept by another task, which may be the later to wake from a pause.
        let still_leads = if term.renewal_due <= now && !around.is_unlucky() {
            term.renewal_due = now + RENEW_EVERY;
            around.ledger.renew_lead(term.epoch)
        } else {
            term.go_on(number, around)
        };
        let due = term
            .out
            .as_ref()
            .map_or(term.look_due, |out| if out.answer.is_some() { now } else { out.deadline });
        let due = due.min(term.renewal_due).max(around.shortly());
        self.term.take_if(|_| !still_leads);
        due
    }
}

impl Term {
    /// False if it hears that another leads.
    fn go_on(&mut self, leader: usize, around: &mut Surroundings) -> bool {
        let now = around.now;
        let Some(out) = self.out.take_if(|out| out.answer.is_some() || out.deadline <= now) else {
            if self.out.is_none() && self.look_due <= now {
                if std::mem::take(&mut self.has_stray_batch) {
                    let Some(epoch) = around.ledger.advance_epoch(self.epoch) else { return false };
                    self.epoch = epoch;
                }
                self.look(leader, around);
            }
            return true;
        };
        self.look_due = now + PAUSE;
        match out.answer {
            Some(Answer::Deposed) => return false,
            Some(Answer::Verdicts(verdicts, transaction)) => {
                if let Some(transaction) = transaction {
                    self.feed.skip(transaction);
                    self.feed.doubt_books(Vec::new(), out.queues);
                }
                if verdicts.iter().any(|own| !matches!(own, GroupResult::Retry | GroupResult::Deferred)) {
                    self.look_due = now;
                }
                self.tell(Event::Answered(verdicts))
            }
            Some(Answer::Failed) | None => {
                self.has_stray_batch = true;
                self.tell(Event::Unanswered)
            }
        };
        true
    }

    fn look(&mut self, leader: usize, around: &mut Surroundings) {
        let interest = Interest::Queueing { nodes: self.core.has_parked() };
        let changes = around.ledger.read(&mut self.feed, interest);
        let (clock, now) = (changes.now, around.now);
        self.tell(Event::Changed(changes));
        if self.refresh_due <= now {
            self.refresh_due = now + LOOK_EVERY;
            self.tell(Event::Refresh(256));
        }
        let Some(batch) = self.tell(Event::Ready) else {
            let until_timer = self.core.next_timer().map(|at| at.saturating_sub(clock));
            self.look_due = now + until_timer.unwrap_or(LOOK_EVERY).min(LOOK_EVERY);
            return;
        };
        let queues = batch.groups.iter().map(|group| group.queue.to_string()).collect();
        let id = around.new_id();
        self.out = Some(Out { id, queues, deadline: now + PATIENCE, answer: None });
        around.send(Message::Request(Request { leader, id, epoch: self.epoch, batch }));
    }

    fn tell(&mut self, event: Event) -> Option<Batch> {
        let mut batch = None;
        for effect in self.core.step(event) {
            match effect {
                Effect::Place(next) => batch = Some(next),
                Effect::Reread(pods) => self.feed.doubt_pods(pods),
                Effect::Explain(_) => {}
            }
        }
        batch
    }
}
