//! An allocator's core, in a shell that does as the real one does, a step at a time.

use std::collections::VecDeque;
use std::time::Duration;

use berth_lifecycle::feed::Interest;
use berth_model::time::Timestamp;
use berth_scheduler::allocator::{Core, Effect, Event, Options};

use super::ledger::{CommitResult, Feed};
use super::network::{Environment, Message, Request, Response};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Allocator {
    core: Core,
    feed: Feed,
    pub inbox: VecDeque<Request>,
    commit: Option<PendingCommit>,
}

struct PendingCommit {
    request: Request,
    id: u64,
    only_places: bool,
    deadline: Timestamp,
    result: Option<CommitResult>,
}

impl Default for Allocator {
    fn default() -> Self {
        let core = Core::new(Options { reservation_percent: 50.0, ..Options::default() });
        Self { core, feed: Feed::default(), inbox: VecDeque::new(), commit: None }
    }
}

impl Allocator {
    /// False if this allocator is not waiting for that commit.
    pub fn receive_commit_result(&mut self, id: u64, result: &CommitResult) -> bool {
        let Some(commit) = self.commit.as_mut().filter(|commit| commit.id == id) else {
            return false;
        };
        commit.result = Some(result.clone());
        true
    }

    /// Gives the time of the next step.
    pub fn step(&mut self, env: &mut Environment) -> Timestamp {
        let now = env.now;
        let is_over =
            |commit: &mut PendingCommit| commit.result.is_some() || commit.deadline <= now;
        if let Some(commit) = self.commit.take_if(is_over) {
            self.finish_commit(commit, env);
        } else if self.commit.is_none() {
            self.core.step(Event::Changed(env.ledger.read(&mut self.feed, Interest::Allocating)));
            if let Some(request) = self.inbox.pop_front() {
                self.plan(request, env);
            }
        }
        match &self.commit {
            Some(commit) => commit.deadline,
            None if self.inbox.is_empty() => now + POLL_INTERVAL,
            None => env.soon(),
        }
    }

    fn plan(&mut self, request: Request, env: &mut Environment) {
        match self.core.step(Event::Offered(request.batch.clone())).pop() {
            Some(Effect::Commit(plan)) => {
                let only_places = plan.groups.iter().all(|group| group.only_places());
                let id = env.new_id();
                let deadline = env.now + COMMIT_TIMEOUT;
                env.send_once(Message::Commit { id, epoch: request.epoch, plan });
                self.commit =
                    Some(PendingCommit { request, id, only_places, deadline, result: None });
            }
            Some(Effect::Answer(results)) => {
                respond(&request, Response::Results(results, None), env)
            }
            _ => unreachable!("the core commits or answers"),
        }
    }

    fn finish_commit(&mut self, commit: PendingCommit, env: &mut Environment) {
        let accepted = match &commit.result {
            Some(CommitResult::Committed { accepted, .. }) => accepted.clone(),
            Some(CommitResult::Deposed) | None => Vec::new(),
        };
        let mut results = Vec::new();
        for effect in self.core.step(Event::Committed(accepted)) {
            match effect {
                Effect::Reread { nodes, pods, reservations } => {
                    self.feed.invalidate_usage(nodes, Vec::new());
                    self.feed.invalidate_pods(pods);
                    self.feed.invalidate_reservations(reservations);
                }
                Effect::Answer(answer) => results = answer,
                Effect::Commit(_) => unreachable!("a batch has one commit"),
            }
        }
        let response = match commit.result {
            Some(CommitResult::Committed { transaction, .. }) => {
                if let Some(transaction) = transaction {
                    self.feed.skip(transaction);
                }
                Response::Results(results, transaction.filter(|_| commit.only_places))
            }
            Some(CommitResult::Deposed) => Response::Deposed,
            None => Response::Failed,
        };
        respond(&commit.request, response, env);
    }
}

fn respond(request: &Request, response: Response, env: &mut Environment) {
    env.send(Message::Response { leader: request.leader, id: request.id, response });
}
