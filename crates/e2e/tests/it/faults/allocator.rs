//! An allocator's core, in a shell that does as the real one does, a step at a time.

use std::collections::VecDeque;
use std::time::Duration;

use berth_model::batch::{Batch, GroupResult};
use berth_model::time::Timestamp;
use berth_scheduler::allocator::{Effect, Event};

use super::ledger::CommitResult;
use super::network::{Environment, Message, Request, Response};
use super::placer::Placer;
use super::plugin_worker::PluginWorker;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Allocator {
    placer: Placer,
    plugin_worker: PluginWorker,
    pub inbox: VecDeque<Request>,
    commit: Option<PendingCommit>,
}

struct PendingCommit {
    request: Request,
    /// The results for the groups that ask for the plugin, each with its position in the answer.
    plugin_results: Vec<(usize, GroupResult)>,
    id: u64,
    only_places: bool,
    deadline: Timestamp,
    result: Option<CommitResult>,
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
            self.plugin_worker.step(&mut self.placer, env);
            self.placer.catch_up(env);
            if let Some(request) = self.inbox.pop_front() {
                self.plan(request, env);
            }
        }
        match &self.commit {
            Some(commit) => commit.deadline,
            None if self.inbox.is_empty() => self
                .plugin_worker
                .due()
                .into_iter()
                .fold(now + POLL_INTERVAL, Timestamp::min)
                .max(now),
            None => env.soon(),
        }
    }

    fn plan(&mut self, request: Request, env: &mut Environment) {
        let mut batch = Batch { groups: Vec::new(), ..request.batch.clone() };
        let mut plugin_results = Vec::new();
        for (position, group) in (batch.directives.len()..).zip(&request.batch.groups) {
            if group.asks_for_plugins() {
                let result = self.plugin_worker.offer(request.epoch, group, env);
                plugin_results.push((position, result));
            } else {
                batch.groups.push(group.clone());
            }
        }
        match self.placer.core.step(Event::Offered(batch)).pop() {
            Some(Effect::Commit(plan)) => {
                let only_places = plan.groups.iter().all(|group| group.only_places());
                let id = env.new_id();
                let deadline = env.now + COMMIT_TIMEOUT;
                env.send_once(Message::Commit {
                    id,
                    epoch: request.epoch,
                    plan,
                    planned_at: env.now,
                });
                self.commit = Some(PendingCommit {
                    request,
                    plugin_results,
                    id,
                    only_places,
                    deadline,
                    result: None,
                });
            }
            Some(Effect::Answer(results)) => {
                respond(&request, Response::Results(merged(results, plugin_results), None), env)
            }
            _ => unreachable!("the core commits or answers"),
        }
    }

    fn finish_commit(&mut self, commit: PendingCommit, env: &mut Environment) {
        let accepted = match &commit.result {
            Some(CommitResult::Committed { accepted, .. }) => accepted.clone(),
            Some(CommitResult::Deposed) | None => Vec::new(),
        };
        let results = merged(self.placer.finish_batch(accepted), commit.plugin_results);
        let response = match commit.result {
            Some(CommitResult::Committed { transaction, .. }) => {
                if let Some(transaction) = transaction {
                    self.placer.feed.skip(transaction);
                }
                Response::Results(results, transaction.filter(|_| commit.only_places))
            }
            Some(CommitResult::Deposed) => Response::Deposed,
            None => Response::Failed,
        };
        respond(&commit.request, response, env);
    }
}

fn merged(
    mut results: Vec<GroupResult>,
    plugin_results: Vec<(usize, GroupResult)>,
) -> Vec<GroupResult> {
    for (position, result) in plugin_results {
        results.insert(position, result);
    }
    results
}

fn respond(request: &Request, response: Response, env: &mut Environment) {
    env.send(Message::Response { leader: request.leader, id: request.id, response });
}
