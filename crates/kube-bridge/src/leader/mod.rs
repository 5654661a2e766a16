//! The leading replica's loop. Each submodule is one step of a pass.

mod actions;
mod admission;
mod binds;
mod cache;
mod claim_holds;
mod claim_writes;
mod evictions;
mod failed_cards;
mod handover;
mod held_nodes;
mod pending_writes;
mod pod_groups;
mod provisioning;
mod reconcile;
mod reports;
mod statuses;
mod store;
mod waits;

use std::time::Duration;

use berth_bus::NotificationListener;
use berth_ledger::{Error, MirrorFeed, MirroredAllocation, Result};
use berth_submission::Mirror;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::admission::Admission;
use self::cache::LedgerCache;
use self::claim_holds::ClaimHolds;
use self::failed_cards::CardCounts;
use self::pending_writes::PendingWrites;
use self::reconcile::ReconcileState;
use self::reports::Reports;
use crate::bridge::Bridge;
use crate::interval::Interval;
use crate::metrics::METRICS;
use crate::pod_actions::PodActions;
use crate::status_writer::StatusWriter;
use crate::view::{FetchedOwner, View, fetch_owner};

const EVENTS_PER_PASS: usize = 2048;
const OWNER_FETCHES_MAX: usize = 16;
/// Lets work accumulate, so that each pass handles a larger batch.
const PAUSE_BETWEEN_PASSES: Duration = Duration::from_millis(5);
/// A connection to Postgres that is cut off gives no error.
const PASS_TIMEOUT: Duration = Duration::from_secs(120);
const TICK: Duration = Duration::from_millis(250);
const READ_INTERVAL: Duration = Duration::from_secs(1);
const POLICY_INTERVAL: Duration = Duration::from_secs(1);
const CARD_INTERVAL: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

pub struct Leader<'b> {
    bridge: &'b Bridge,
    mirror: Mirror,
    feed: MirrorFeed,
    view: View,
    cache: LedgerCache,
    actions: PodActions,
    claim_holds: ClaimHolds,
    pending_writes: PendingWrites,
    admission: Admission,
    writer: StatusWriter,
    reports: Reports,
    reconcile_state: ReconcileState,
    card_counts: CardCounts,
    owner_fetches: JoinSet<FetchedOwner>,
    read_interval: Interval,
    policy_interval: Interval,
    status_interval: Interval,
    card_interval: Interval,
    sweep_interval: Interval,
}

impl<'b> Leader<'b> {
    pub fn new(bridge: &'b Bridge, mirror: Mirror) -> Self {
        let mut view = View::new(bridge.kinds, bridge.settings.pod_routing.clone());
        view.related.is_on_kubernetes = true;
        Self {
            bridge,
            mirror,
            feed: bridge.ledger.mirror_feed(),
            view,
            cache: LedgerCache::default(),
            actions: PodActions::default(),
            claim_holds: ClaimHolds::default(),
            pending_writes: PendingWrites::default(),
            admission: Admission::default(),
            writer: StatusWriter::new(bridge),
            reports: Reports::default(),
            reconcile_state: ReconcileState::default(),
            card_counts: CardCounts::default(),
            owner_fetches: JoinSet::new(),
            read_interval: Interval::new(READ_INTERVAL),
            policy_interval: Interval::new(POLICY_INTERVAL),
            status_interval: Interval::new(TICK),
            card_interval: Interval::new(CARD_INTERVAL),
            sweep_interval: Interval::new(SWEEP_INTERVAL),
        }
    }

    /// Returns once another replica leads. `notes` gets the warnings that `berth status` shows.
    pub async fn run(
        mut self,
        listener: &mut NotificationListener,
        notes: watch::Sender<Vec<String>>,
    ) {
        let api = &self.bridge.api;
        let (sender, mut receiver) = mpsc::channel(EVENTS_PER_PASS);
        let mut tasks = self.view.watch(api, &sender);
        let pod_routing = self.bridge.settings.pod_routing.clone();
        tasks.spawn(crate::webhook::reconcile_pod_routing(
            api.clone(),
            pod_routing,
            self.bridge.kinds,
        ));
        let mut events = Vec::new();
        let mut last_error = String::new();
        loop {
            let has_more = self.view.is_synced() && !self.view.changed.pods.is_empty();
            tokio::select! {
                biased;
                () = listener.wait(READ_INTERVAL) => self.read_interval.make_due(),
                _ = receiver.recv_many(&mut events, EVENTS_PER_PASS) => {}
                () = self.actions.wait() => {}
                Some(Ok(fetched)) = self.owner_fetches.join_next() => self.view.owners.apply_fetched(fetched),
                () = sleep(if has_more { Duration::ZERO } else { TICK }) => {}
            }
            events.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(EVENTS_PER_PASS));
            // A bind's result goes before its watch event, so that the event changes nothing.
            self.apply_action_results();
            for (source, event) in events.drain(..) {
                self.view.apply(source, event);
            }
            let current_notes = self.view.notes();
            for note in &current_notes {
                if !notes.borrow().contains(note) {
                    tracing::warn!("{note}");
                }
            }
            notes.send_replace(current_notes);
            METRICS.failing_watches.set(self.view.failing_required_watches() as i64);
            if !self.view.is_synced() {
                continue;
            }
            match timeout(PASS_TIMEOUT, Box::pin(self.pass())).await.unwrap_or(Err(Error::NoAnswer))
            {
                Ok(()) => last_error.clear(),
                Err(Error::Deposed) => return,
                Err(error) => {
                    let message = berth_runtime::describe(&error);
                    if message != last_error {
                        tracing::warn!("{message}");
                        last_error = message;
                    }
                    self.read_interval.make_due();
                    sleep(TICK).await;
                }
            }
            sleep(PAUSE_BETWEEN_PASSES).await;
        }
    }

    /// After an error, the next pass repeats the unfinished work.
    async fn pass(&mut self) -> Result<()> {
        if self.read_interval.tick() {
            self.read_ledger().await?;
        }
        let is_tick = self.status_interval.tick();
        self.view.apply_namespaces();
        if self.view.has_new_policies() || (!self.cache.has_policies && self.policy_interval.tick())
        {
            self.read_policies().await?;
        }
        if is_tick || !self.view.owners.changed.is_empty() {
            self.view.propagate_changes();
        }
        // What is held depends on the slices, and the nodes depend on what is held.
        self.view.refresh_devices();
        self.check_claims();
        self.view.refresh_devices();
        self.view.update_workloads(&|uid| self.cache.digests.contains_key(uid));
        self.store_to_ledger().await?;
        self.fetch_owners();
        self.run_actions().await?;
        // The QueueBindings that pods imply are not known until every pod has been parsed.
        if self.view.changed.pods.is_empty() && self.sweep_interval.tick() {
            self.view.sweep();
            self.expire_eviction_refusals();
        }
        if self.card_interval.tick() {
            self.evict_from_failed_cards().await?;
        }
        if is_tick {
            self.writer.refill(self.actions.has_backlog() || self.has_admission_backlog());
            self.reconcile_objects().await?;
            self.report().await?;
            self.writer.send_events();
        }
        Ok(())
    }

    async fn read_ledger(&mut self) -> Result<()> {
        let changes = self.feed.next().await?;
        self.reports.are_statuses_stale |= changes.has_writes;
        self.cache.has_policies &= !changes.has_writes;
        self.reconcile_state.has_new_inventory |= changes.has_new_inventory;
        if let Some(contents) = changes.contents {
            self.cache = LedgerCache {
                digests: contents.pod_digests,
                objects: contents.objects.into_iter().collect(),
                ..LedgerCache::default()
            };
            self.invalidate_all();
        }
        for uid in changes.unallocated {
            if self.cache.allocations.remove(&uid).is_some() {
                self.view.changed.pods_to_check.insert(uid);
            }
        }
        for allocation in changes.allocations {
            if self.cache.digests.contains_key(&allocation.pod) {
                self.record_overrun(&allocation);
                self.record_idle(&allocation);
                self.view.changed.pods_to_check.insert(allocation.pod);
                self.cache.allocations.insert(allocation.pod, allocation);
            }
        }
        Ok(())
    }

    async fn read_policies(&mut self) -> Result<()> {
        let ledger = &self.bridge.ledger;
        self.view.set_policies(ledger.catalog().await?, ledger.rules(None, None).await?);
        self.cache.has_policies = true;
        Ok(())
    }

    fn record_overrun(&mut self, allocation: &MirroredAllocation) {
        let before = self.cache.allocations.get(&allocation.pod);
        if let Some(message) = &allocation.gpu_memory_excess
            && before.is_some_and(|before| before.gpu_memory_excess.as_ref() != Some(message))
            && let Some(pod) = self.view.pods.get(&allocation.pod)
        {
            self.writer.record_warning(
                pod.reference(allocation.pod),
                "GpuMemoryOverrun",
                message.clone(),
            );
        }
    }

    fn record_idle(&mut self, allocation: &MirroredAllocation) {
        if let Some(idle) = allocation.idle
            && self
                .cache
                .allocations
                .get(&allocation.pod)
                .is_some_and(|before| before.idle != Some(idle))
            && let Some(pod) = self.view.pods.get(&allocation.pod)
        {
            self.writer.record_warning(pod.reference(allocation.pod), "GpusIdle", idle.warning());
        }
    }

    fn fetch_owners(&mut self) {
        while let Some(Ok(fetched)) = self.owner_fetches.try_join_next() {
            self.view.owners.apply_fetched(fetched);
        }
        while self.owner_fetches.len() < OWNER_FETCHES_MAX
            && let Some((namespace, owner)) = self.view.owners.to_fetch.pop()
        {
            self.owner_fetches.spawn(fetch_owner(self.bridge.api.clone(), namespace, owner));
        }
    }
}
