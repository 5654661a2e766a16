//! The allocator's shell: takes batches from the bus, and carries out what the core decides.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use berth_bus::{Bus, Failure, Server, Topic, pb};
use berth_ledger::{Epoch, Feed, Interest, Ledger};
use berth_runtime::{Settings, Shutdown, describe};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::observe::{self, Times};
use crate::wire::{self, Shapes};
use crate::{Core, Effect, Event, Options};

/// An idle replica stays warm, so that its first batch does not wait for it to read the cluster.
const CATCH_UP_EVERY: Duration = Duration::from_secs(1);
/// How many of the newest pods a starting allocator learns the mix from.
const PODS_REMEMBERED: usize = 10_000;

impl Options {
    pub fn of(settings: &Settings) -> Self {
        Self { policy: settings.policy, hold_percent: settings.hold_percent, ..Self::default() }
    }
}

struct Allocator {
    core: Core,
    feed: Feed,
    shapes: Shapes,
    ledger: Ledger,
}

/// Returns once the allocator is ready; its tasks run until `shutdown`.
pub async fn start(
    ledger: Ledger,
    bus: Bus,
    settings: &Settings,
    shutdown: &Shutdown,
) -> anyhow::Result<JoinSet<()>> {
    observe::register_metrics();
    let mut allocator = Allocator {
        core: Core::new(Options::of(settings)),
        feed: ledger.feed(),
        shapes: Shapes::default(),
        ledger,
    };
    allocator.catch_up().await?;
    for (shape, pods) in allocator.ledger.recent_shapes(PODS_REMEMBERED).await? {
        allocator.core.remember(&shape, pods);
    }
    let allocator = Arc::new(Mutex::new(allocator));

    let mut server = Server::new(&bus, shutdown);
    server.tasks.spawn(stay_warm(allocator.clone(), shutdown.clone()));
    server.serve((allocator, bus), place).await?;
    Ok(server.tasks)
}

async fn stay_warm(allocator: Arc<Mutex<Allocator>>, shutdown: Shutdown) {
    while shutdown.run_until_cancelled(tokio::time::sleep(CATCH_UP_EVERY)).await.is_some() {
        if let Err(error) = allocator.lock().await.catch_up().await {
            tracing::warn!("{}", describe(&error));
        }
    }
}

async fn place(
    (allocator, bus): (Arc<Mutex<Allocator>>, Bus),
    batch: pb::PlaceBatch,
) -> Result<pb::BatchAnswer, Failure> {
    let answer = allocator.lock().await.place(batch).await?;
    if answer.transaction.is_some() {
        bus.announce(Topic::Placed).await;
    }
    Ok(answer)
}

impl Allocator {
    async fn catch_up(&mut self) -> berth_ledger::Result<()> {
        let changes = self.feed.next(Interest::Allocating).await?;
        self.core.step(Event::Changed(changes));
        Ok(())
    }

    /// Reading the ledger after the batch arrives means that a refusal has seen every change that
    /// its sender had seen, so no wake-up is lost.
    async fn place(&mut self, batch: pb::PlaceBatch) -> Result<pb::BatchAnswer, Failure> {
        let (epoch, received) = (Epoch(batch.epoch), SystemTime::now());
        let batch = self.shapes.resolve(&self.ledger, batch).await?;
        self.catch_up().await?;

        let (groups, pods) =
            (batch.groups.len(), batch.groups.iter().map(|group| group.members.len()).sum());
        let planning = Instant::now();
        // Planning can take a while, and must not hold up the heartbeat.
        let mut effects =
            VecDeque::from(tokio::task::block_in_place(|| self.core.step(Event::Offered(batch))));
        observe::planned(groups, pods, planning.elapsed());

        let (mut committed, mut traced, mut did_more) = (Ok(None), Vec::new(), false);
        while let Some(effect) = effects.pop_front() {
            match effect {
                Effect::Commit(plan) => {
                    did_more = !plan.groups.iter().all(|group| group.only_places());
                    let (times, mut placed) =
                        (Times { received, planned: SystemTime::now() }, Vec::new());
                    committed = self.ledger.commit(epoch, &plan).await.map(|done| {
                        traced = observe::committed(&plan.groups, &done, times, |id| {
                            self.core.node_name(id)
                        });
                        placed = done.placed;
                        done.transaction
                    });
                    effects.extend(self.core.step(Event::Committed(placed)));
                }
                Effect::Reread { nodes, pods, holds } => {
                    self.feed.doubt_books(nodes, []);
                    self.feed.doubt_pods(pods);
                    self.feed.doubt_holds(holds);
                }
                Effect::Answer(verdicts) => {
                    let transaction = committed?;
                    transaction.into_iter().for_each(|transaction| self.feed.skip(transaction));
                    return Ok(pb::BatchAnswer {
                        verdicts: wire::verdicts(verdicts),
                        transaction,
                        traced,
                        did_more,
                    });
                }
            }
        }
        unreachable!("the core answers every batch")
    }
}
