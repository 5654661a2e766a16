//! The loop of the bridge that acts.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use berth_bus::NewsListener;
use berth_ledger::{Error, Mirror, MirrorFeed, MirroredClaim, Result};
use berth_model::object::ObjectKey;
use berth_model::HashMap;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::errands::Errands;
use crate::reports::Reports;
use crate::scribe::Scribe;
use crate::service::Bridge;
use crate::upkeep::Upkeep;
use crate::view::{Fetched, View, fetch_owner};
use berth_kube::sources::SOURCES;

const SIGHTINGS_AT_ONCE: usize = 2048;
const OWNERS_AT_ONCE: usize = 16;
/// Lets work gather, so that each pass does more of it.
const BREATH: Duration = Duration::from_millis(5);
/// A connection to Postgres that is cut off gives no error.
const PASS_WITHIN: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(250);
const READ_EVERY: Duration = Duration::from_secs(1);
const SWEEP_EVERY: Duration = Duration::from_secs(10);

/// The bridge's copy of its part of the ledger.
#[derive(Default)]
pub struct Booked {
    pub digests: HashMap<Uuid, Uuid>,
    pub claims: HashMap<Uuid, MirroredClaim>,
    pub objects: BTreeSet<ObjectKey>,
    /// Those of `objects` that Kubernetes no longer has, each with when to try again to remove it.
    pub doomed: std::collections::BTreeMap<ObjectKey, Instant>,
    /// The nodes of pods that run unbooked, because their owners are still being fetched.
    pub unread: HashMap<Uuid, String>,
    /// Those nodes, once they have been closed for it.
    pub closed: BTreeSet<String>,
}

pub struct Term<'b> {
    pub bridge: &'b Bridge,
    pub mirror: Mirror,
    feed: MirrorFeed,
    pub view: View,
    pub booked: Booked,
    pub errands: Errands,
    pub scribe: Scribe,
    pub reports: Reports,
    pub upkeep: Upkeep,
    fetches: JoinSet<Fetched>,
    read: Every,
    tick: Every,
    sweep: Every,
}

/// Due at first, and then after each period.
pub struct Every {
    period: Duration,
    pub next: Instant,
}

impl Every {
    pub fn new(period: Duration) -> Self {
        Self { period, next: Instant::now() }
    }

    pub fn is_due(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= self.next;
        self.next = if is_due { now + self.period } else { self.next };
        is_due
    }
}

impl<'b> Term<'b> {
    pub fn new(bridge: &'b Bridge, mirror: Mirror) -> Self {
        Self {
            bridge,
            feed: mirror.feed(),
            mirror,
            view: View::of_kubernetes(),
            booked: Booked::default(),
            errands: Errands::default(),
            scribe: Scribe::new(bridge),
            reports: Reports::default(),
            upkeep: Upkeep::default(),
            fetches: JoinSet::new(),
            read: Every::new(READ_EVERY),
            tick: Every::new(TICK),
            sweep: Every::new(SWEEP_EVERY),
        }
    }

    /// Returns once another bridge acts.
    pub async fn run(mut self, news: &mut NewsListener, notes: watch::Sender<Vec<String>>) {
        let (sender, mut sightings) = mpsc::channel(SIGHTINGS_AT_ONCE);
        let watch = |source: usize| {
            berth_kube::watch(
                self.bridge.api.clone(),
                SOURCES[source].resource,
                source,
                sender.clone(),
            )
        };
        let mut tasks: JoinSet<()> = (0..SOURCES.len()).map(watch).collect();
        let routes = self.bridge.settings.kubernetes.routes.clone();
        tasks.spawn(crate::webhook::keep_routes(self.bridge.api.clone(), routes));
        let (mut seen, mut trouble) = (Vec::new(), String::new());
        loop {
            let has_more = self.view.is_whole() && !self.view.changed.pods.is_empty();
            tokio::select! {
                biased;
                () = news.wait(READ_EVERY) => self.read.next = Instant::now(),
                _ = sightings.recv_many(&mut seen, SIGHTINGS_AT_ONCE) => {}
                () = self.errands.wait() => {}
                Some(Ok(fetched)) = self.fetches.join_next() => self.view.owners.take_fetched(fetched),
                () = sleep(if has_more { Duration::ZERO } else { TICK }) => {}
            }
            seen.extend(std::iter::from_fn(|| sightings.try_recv().ok()).take(SIGHTINGS_AT_ONCE));
            // A bind's answer first, so that the news of it is known to be no news.
            self.settle_errands();
            seen.drain(..).for_each(|(source, sighting)| self.view.take(source, sighting));
            let now = self.view.notes();
            now.iter()
                .filter(|note| !notes.borrow().contains(note))
                .for_each(|note| tracing::warn!("{note}"));
            notes.send_replace(now);
            if !self.view.is_whole() {
                continue;
            }
            match timeout(PASS_WITHIN, Box::pin(self.pass())).await.unwrap_or(Err(Error::NoAnswer))
            {
                Ok(()) => trouble.clear(),
                Err(Error::Deposed) => return,
                Err(error) => {
                    if std::mem::replace(&mut trouble, berth_runtime::describe(&error)) != trouble {
                        tracing::warn!("{trouble}");
                    }
                    self.read.next = Instant::now();
                    sleep(TICK).await;
                }
            }
            sleep(BREATH).await;
        }
    }

    /// After an error, the next pass covers the same ground.
    async fn pass(&mut self) -> Result<()> {
        if self.read.is_due() {
            self.read_ledger().await?;
        }
        let is_tick = self.tick.is_due();
        if is_tick || !self.view.owners.changed.is_empty() {
            self.view.spread_changes();
        }
        self.reflect().await?;
        self.fetch_owners();
        self.run_errands().await?;
        // Until every pod has been read, it is not known which bindings they imply.
        if self.view.changed.pods.is_empty() && self.sweep.is_due() {
            self.view.sweep();
            self.forgive_refusals();
        }
        if is_tick {
            self.scribe.refill(self.errands.is_busy());
            self.keep_up().await?;
            self.report().await?;
            self.scribe.send_events();
        }
        Ok(())
    }

    pub async fn read_ledger(&mut self) -> Result<()> {
        let news = self.feed.next().await?;
        self.reports.is_stirred |= news.is_stirred;
        self.upkeep.has_new_inventory |= news.has_new_inventory;
        if let Some((digests, objects)) = news.contents {
            self.booked =
                Booked { digests, objects: objects.into_iter().collect(), ..Booked::default() };
            self.doubt_everything();
        }
        for uid in news.unclaimed {
            self.view.changed.has_writes.extend(self.booked.claims.remove(&uid).map(|_| uid));
        }
        for claim in
            news.claims.into_iter().filter(|claim| self.booked.digests.contains_key(&claim.pod))
        {
            self.view.changed.has_writes.insert(claim.pod);
            self.booked.claims.insert(claim.pod, claim);
        }
        Ok(())
    }

    fn fetch_owners(&mut self) {
        while let Some(Ok(fetched)) = self.fetches.try_join_next() {
            self.view.owners.take_fetched(fetched);
        }
        while self.fetches.len() < OWNERS_AT_ONCE
            && let Some((namespace, owner)) = self.view.owners.wanted.pop()
        {
            let api = self.bridge.api.clone();
            self.fetches.spawn(async move {
                let fetched = fetch_owner(&api, &namespace, &owner).await;
                (namespace, owner, fetched)
            });
        }
    }

    /// Reads the ledger in the next pass, without waiting for news.
    pub fn expect_news(&mut self) {
        self.read.next = Instant::now();
    }
}
