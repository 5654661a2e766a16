//! Keeps the core in step with the ledger, and carries out the core's decisions.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use berth_bus::pb;
use berth_ledger::{Epoch, Ledger, Result, ViewFeed};
use berth_lifecycle::feed::Interest;
use berth_model::batch::{Batch, Group, GroupResult, Plan};
use berth_scheduler::allocator::{Core, Effect, Event, Options};

use crate::observe::{self, BatchTimes};
use crate::wire::ShapeCache;

/// How many of the newest pods a starting allocator learns the workload's mix from.
const PODS_SAMPLED: usize = 10_000;

pub struct Placer {
    pub core: Core,
    pub shapes: ShapeCache,
    feed: ViewFeed,
    ledger: Ledger,
}

/// What the core would do with a group.
pub enum DryRun {
    WouldCommit(Plan),
    /// The group's result needs no commit.
    Decided(GroupResult),
}

impl Placer {
    pub async fn new(ledger: Ledger, options: Options) -> Result<Self> {
        let mut placer = Self {
            core: Core::new(options),
            feed: ledger.feed(),
            shapes: ShapeCache::default(),
            ledger,
        };
        placer.core.set_past_runs(&placer.ledger.past_runs().await?);
        placer.catch_up().await?;
        for (shape, pods) in placer.ledger.recent_shapes(PODS_SAMPLED).await? {
            placer.core.record_past_demand(&shape, pods);
        }
        Ok(placer)
    }

    pub async fn catch_up(&mut self) -> Result<()> {
        let changes = self.feed.next(Interest::Allocating).await?;
        for queue in &changes.queues {
            observe::register_queue(&queue.name);
        }
        self.core.step(Event::Changed(changes));
        Ok(())
    }

    fn offer(&mut self, batch: Batch) -> VecDeque<Effect> {
        let groups = batch.groups.len();
        let pods = batch.groups.iter().map(|group| group.members.len()).sum();
        let began = Instant::now();
        // Planning can take a while, and must not delay the heartbeat.
        let effects = tokio::task::block_in_place(|| self.core.step(Event::Offered(batch)));
        observe::planned(groups, pods, began.elapsed());
        effects.into()
    }

    /// Has the next catch-up read again whatever a `Reread` names. Ignores other effects.
    fn invalidate(&mut self, effect: Effect) {
        if let Effect::Reread { nodes, pods, reservations } = effect {
            self.feed.invalidate_usage(nodes, []);
            self.feed.invalidate_pods(pods);
            self.feed.invalidate_reservations(reservations);
        }
    }

    /// Plans and commits a batch. The caller encodes the results into the answer.
    pub async fn place(
        &mut self,
        epoch: Epoch,
        batch: Batch,
        received: SystemTime,
    ) -> Result<(Vec<GroupResult>, pb::BatchAnswer)> {
        let mut effects = self.offer(batch);
        let mut answer = pb::BatchAnswer::default();
        // A failed commit is returned only once the core has finished the batch.
        let mut commit_error = None;
        while let Some(effect) = effects.pop_front() {
            match effect {
                Effect::Commit(plan) => {
                    answer.did_more = !plan.groups.iter().all(|group| group.only_places());
                    let times = BatchTimes { received, planned: SystemTime::now() };
                    let accepted = match self.ledger.commit(epoch, &plan).await {
                        Ok(committed) => {
                            answer.traced =
                                observe::committed(&plan.groups, &committed, times, &self.core);
                            answer.transaction = committed.transaction;
                            committed.accepted
                        }
                        Err(error) => {
                            commit_error = Some(error);
                            Vec::new()
                        }
                    };
                    effects.extend(self.core.step(Event::Committed(accepted)));
                }
                Effect::Reread { .. } => self.invalidate(effect),
                Effect::Answer(results) => {
                    if let Some(error) = commit_error {
                        return Err(error);
                    }
                    if let Some(transaction) = answer.transaction {
                        self.feed.skip(transaction);
                    }
                    return Ok((results, answer));
                }
            }
        }
        unreachable!("the core answers every batch")
    }

    /// Plans a group, and leaves the view as the ledger has it. The plan must be checked again
    /// before a later commit.
    pub async fn dry_run(&mut self, group: Group) -> Result<DryRun> {
        match self.offer(Batch { directives: Vec::new(), groups: vec![group] }).pop_front() {
            Some(Effect::Commit(plan)) => {
                for effect in self.core.step(Event::Committed(Vec::new())) {
                    self.invalidate(effect);
                }
                self.catch_up().await?;
                Ok(DryRun::WouldCommit(plan))
            }
            Some(Effect::Answer(mut results)) => Ok(DryRun::Decided(results.remove(0))),
            Some(Effect::Reread { .. }) | None => unreachable!("the core commits or answers"),
        }
    }
}
