//! An allocator's core, in a shell that does as the real one does, a step at a time.

use std::collections::VecDeque;

use berth_allocator::{Core, Effect, Event, Options};
use berth_ledger::Interest;
use berth_model::time::Timestamp;

use super::ledger::{Committed, Feed};
use super::network::{Answer, Message, Request, Surroundings};

const CATCH_UP_EVERY: Millis = 1000;
const COMMIT_WITHIN: Millis = 3000;

pub struct Allocator {
    core: Core,
    feed: Feed,
    pub inbox: VecDeque<Request>,
    committing: Option<Committing>,
}

struct Committing {
    request: Request,
    id: u64,
    only_places: bool,
    deadline: Millis,
    /// With `Some(None)`, another leads.
    outcome: Option<Option<Committed>>,
}

impl Default for Allocator {
    fn default() -> Self {
        let core = Core::new(Options { hold_percent: 50.0, ..Options::default() });
        Self { core, feed: Feed::default(), inbox: VecDeque::new(), committing: None }
    }
}

impl Allocator {
    pub fn hear_of_commit(&mut self, id: u64, outcome: &Option<Committed>) -> bool {
        let own = self.committing.as_mut().filter(|own| own.id == id);
        own.map(|own| own.outcome = Some(outcome.clone())).is_some()
    }

    /// Gives the time of its next step.
    pub fn step(&mut self, around: &mut Surroundings) -> Millis {
        let now = around.now;
        if let Some(over) =
            self.committing.take_if(|own| own.outcome.is_some() || own.deadline <= now)
        {
            self.settle(over, around);
        } else if self.committing.is_none() {
            let changes = around.ledger.read(&mut self.feed, Interest::Allocating);
            self.core.step(Event::Changed(changes));
            self.inbox.pop_front().into_iter().for_each(|request| self.plan(request, around));
        }
        match &self.committing {
            Some(committing) => committing.deadline,
            None if self.inbox.is_empty() => now + CATCH_UP_EVERY,
            None => around.shortly(),
        }
    }

    fn plan(&mut self, request: Request, around: &mut Surroundings) {
        match self.core.step(Event::Offered(request.batch.clone())).pop() {
            Some(Effect::Commit(plan)) => {
                let only_places = plan.groups.iter().all(|group| group.only_places());
                let (id, deadline) = (around.new_id(), around.now + COMMIT_WITHIN);
                around.deliver(Message::Commit { id, epoch: request.epoch, plan });
                self.committing =
                    Some(Committing { request, id, only_places, deadline, outcome: None });
            }
            Some(Effect::Answer(verdicts)) => {
                reply(&request, Answer::Verdicts(verdicts, None), around)
            }
            _ => unreachable!("the core commits or answers"),
        }
    }

    fn settle(&mut self, over: Committing, around: &mut Surroundings) {
        let done = over.outcome.iter().flatten().flat_map(|own| own.done.clone()).collect();
        let mut verdicts = Vec::new();
        for effect in self.core.step(Event::Committed(done)) {
            match effect {
                Effect::Reread { nodes, pods, holds } => {
                    self.feed.doubt_books(nodes, Vec::new());
                    self.feed.doubt_pods(pods);
                    self.feed.doubt_holds(holds);
                }
                Effect::Answer(answer) => verdicts = answer,
                Effect::Commit(_) => unreachable!("a batch has one commit"),
            }
        }
        let answer = match over.outcome {
            Some(Some(Committed { transaction, .. })) => {
                transaction.into_iter().for_each(|transaction| self.feed.skip(transaction));
                Answer::Verdicts(verdicts, transaction.filter(|_| over.only_places))
            }
            Some(None) => Answer::Deposed,
            None => Answer::Failed,
        };
        reply(&over.request, answer, around);
    }
}

fn reply(request: &Request, answer: Answer, around: &mut Surroundings) {
    around.send(Message::Answer { leader: request.leader, id: request.id, answer });
}
