//! Keeps the core in step with the ledger, and carries out what it decides.

use std::collections::VecDeque;
use std::time::{Instant, SystemTime};

use berth_bus::pb;
use berth_ledger::{Epoch, Feed, Interest, Ledger, Result};
use berth_model::batch::{Batch, Group, Plan, GroupResult};

use crate::observe::{self, Times};
use crate::wire::Shapes;
use crate::{Core, Effect, Event, Options};

/// How many of the newest pods a starting allocator learns the mix from.
const PODS_REMEMBERED: usize = 10_000;

pub struct Placer {
    pub core: Core,
    pub shapes: Shapes,
    feed: Feed,
    ledger: Ledger,
}

/// What the core makes of a group, were it left to it.
pub enum Trial {
    Plan(Plan),
    GroupResult(GroupResult),
}

impl Placer {
    pub async fn new(ledger: Ledger, options: Options) -> Result<Self> {
        let mut placer = Self {
            core: Core::new(options),
            feed: ledger.feed(),
            shapes: Shapes::default(),
            ledger,
        };
        placer.catch_up().await?;
        for (shape, pods) in placer.ledger.recent_shapes(PODS_REMEMBERED).await? {
            placer.core.remember(&shape, pods);
        }
        Ok(placer)
    }

    pub async fn catch_up(&mut self) -> Result<()> {
        let changes = self.feed.next(Interest::Allocating).await?;
        self.core.step(Event::Changed(changes));
        Ok(())
    }

    fn offer(&mut self, batch: Batch) -> VecDeque<Effect> {
        let (groups, pods) =
            (batch.groups.len(), batch.groups.iter().map(|group| group.members.len()).sum());
        let planning = Instant::now();
        // Planning can take a while, and must not hold up the heartbeat.
        let effects = tokio::task::block_in_place(|| self.core.step(Event::Offered(batch)));
        observe::planned(groups, pods, planning.elapsed());
        effects.into()
    }

    /// Gives the verdicts, if they are the effect.
    fn heed(&mut self, effect: Effect) -> Option<Vec<GroupResult>> {
        match effect {
            Effect::Commit(_) => {}
            Effect::Reread { nodes, pods, holds } => {
                self.feed.doubt_books(nodes, []);
                self.feed.doubt_pods(pods);
                self.feed.doubt_holds(holds);
            }
            Effect::Answer(verdicts) => return Some(verdicts),
        }
        None
    }

    /// The answer's own verdicts are left empty.
    pub async fn place(
        &mut self,
        epoch: Epoch,
        batch: Batch,
        received: SystemTime,
    ) -> Result<(Vec<GroupResult>, pb::BatchAnswer)> {
        let (mut effects, mut answer, mut committed) =
            (self.offer(batch), pb::BatchAnswer::default(), Ok(None));
        while let Some(effect) = effects.pop_front() {
            if let Effect::Commit(plan) = &effect {
                answer.did_more = !plan.groups.iter().all(|group| group.only_places());
                let (times, mut placed) =
                    (Times { received, planned: SystemTime::now() }, Vec::new());
                committed = self.ledger.commit(epoch, plan).await.map(|done| {
                    answer.traced = observe::committed(&plan.groups, &done, times, |id| {
                        self.core.node_name(id)
                    });
                    placed = done.placed;
                    done.transaction
                });
                effects.extend(self.core.step(Event::Committed(placed)));
            } else if let Some(verdicts) = self.heed(effect) {
                answer.transaction = committed?;
                answer.transaction.into_iter().for_each(|transaction| self.feed.skip(transaction));
                return Ok((verdicts, answer));
            }
        }
        unreachable!("the core answers every batch")
    }

    /// Leaves the view as the ledger has it. Whoever commits the plan later has it checked again.
    pub async fn try_out(&mut self, group: Group) -> Result<Trial> {
        match self.offer(Batch { orders: Vec::new(), groups: vec![group] }).pop_front() {
            Some(Effect::Commit(plan)) => {
                self.core
                    .step(Event::Committed(Vec::new()))
                    .into_iter()
                    .for_each(|effect| drop(self.heed(effect)));
                self.catch_up().await.map(|()| Trial::Plan(plan))
            }
            Some(Effect::Answer(mut verdicts)) => Ok(Trial::GroupResult(verdicts.remove(0))),
            _ => unreachable!("the core commits or answers"),
        }
    }
}
