//! Keeps a service's view current: reads everything at first, and then only what was touched.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_lifecycle::feed::Interest;
use berth_model::changes::{Changes, NodeState};
use berth_model::node::{NodeId, NodeSpec};
use berth_model::pod::PodUid;
use berth_model::reservation::ReservationId;
use berth_model::{HashMap, HashSet};
use futures_util::future::BoxFuture;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::{Step, within};
use crate::journal::{self, PodsWanted, Position};
use crate::json::from_json;
use crate::scheduler_rows::{read_bindings, read_pods, read_queues};
use crate::sql::UIDS_AT_ONCE;
use crate::{Ledger, Result, advance_reservations, allocations, reservations, usage};

/// Many times longer than a full reload of the largest ledger.
const READ_TIMEOUT: Duration = Duration::from_secs(120);

/// Yields the current contents of what has changed, to apply to an in-memory view of the cluster.
pub struct ViewFeed {
    ledger: Ledger,
    position: Option<Position>,
    skipped_transactions: Vec<i64>,
    invalidated: Invalidated,
    /// A node's labels are large and rarely change, so a spec is read once for each generation.
    specs: HashMap<NodeId, CachedSpec>,
}

/// What to read again, whether or not the journal lists it.
#[derive(Default)]
struct Invalidated {
    nodes: BTreeSet<NodeId>,
    queues: BTreeSet<String>,
    pods: Vec<Uuid>,
    reservations: BTreeSet<ReservationId>,
    plan_version: bool,
}

struct CachedSpec {
    generation: i64,
    spec: Arc<NodeSpec>,
}

impl Ledger {
    pub fn feed(&self) -> ViewFeed {
        ViewFeed {
            ledger: self.clone(),
            position: None,
            skipped_transactions: Vec::new(),
            invalidated: Invalidated::default(),
            specs: HashMap::default(),
        }
    }
}

impl ViewFeed {
    /// Leaves out a committed transaction that the reader has already applied.
    pub fn skip(&mut self, transaction: i64) {
        self.skipped_transactions.push(transaction);
    }

    pub fn invalidate_usage(
        &mut self,
        nodes: impl IntoIterator<Item = NodeId>,
        queues: impl IntoIterator<Item = String>,
    ) {
        self.invalidated.nodes.extend(nodes);
        self.invalidated.queues.extend(queues);
    }

    pub fn invalidate_pods(&mut self, pods: impl IntoIterator<Item = PodUid>) {
        self.invalidated.pods.extend(pods.into_iter().map(|uid| uid.0));
    }

    /// Also invalidates the plan version, even if `ids` is empty.
    pub fn invalidate_reservations(&mut self, ids: impl IntoIterator<Item = ReservationId>) {
        self.invalidated.reservations.extend(ids);
        self.invalidated.plan_version = true;
    }

    /// The changes since the last successful call.
    pub fn next(&mut self, interest: Interest) -> BoxFuture<'_, Result<Changes>> {
        Box::pin(async move { within(READ_TIMEOUT, self.read(interest)).await })
    }

    /// Reads from one snapshot, so that allocations, reservations and usage agree.
    async fn read(&mut self, interest: Interest) -> Result<Changes> {
        let mut tx = self.ledger.begin_reading().await?;
        let wanted = match interest {
            Interest::Counting => PodsWanted::None,
            Interest::Allocating => PodsWanted::WithChangedAllocations,
            Interest::Queueing { .. } => PodsWanted::All,
        };
        let unseen =
            journal::unseen(&mut *tx, self.position.as_ref(), &self.skipped_transactions, wanted)
                .await?;
        let mut touched = unseen.touched;
        let mut pods = unseen.pods;
        let reset = touched.everything;
        let mut changes = Changes {
            reset,
            now: unseen.position.time(),
            freed_queues: touched.freed_queues.into_iter().collect(),
            churn: touched.churn,
            changed_pods: touched.changed_pods,
            has_writes: !unseen.is_empty,
            has_new_idle_pods: touched.idle_pods,
            ..Changes::default()
        };
        let mut nodes = match interest {
            Interest::Counting | Interest::Allocating => touched.nodes,
            Interest::Queueing { nodes: true } => touched.freed_nodes,
            Interest::Queueing { nodes: false } => BTreeSet::new(),
        };
        nodes.extend(&self.invalidated.nodes);
        touched.queues.extend(self.invalidated.queues.iter().cloned());
        touched.reservations.extend(&self.invalidated.reservations);
        pods.extend(&self.invalidated.pods);
        if reset {
            self.specs.clear();
        }

        let pods = (!reset).then_some(pods.as_slice());
        match interest {
            Interest::Queueing { .. } => read_pods(&mut tx, pods, &mut changes).await?,
            Interest::Allocating if reset || !unseen.is_empty || self.invalidated.plan_version => {
                read_allocations(&mut tx, pods, &mut changes).await?;
                changes.plan_version = Some(reservations::plan_version(&mut tx, false).await?);
            }
            Interest::Allocating | Interest::Counting => {}
        }
        if interest != Interest::Counting {
            read_bindings(&mut tx, (!reset).then_some(touched.bindings), &mut changes).await?;
            read_reservations(&mut tx, (!reset).then_some(touched.reservations), &mut changes)
                .await?;
            if reset || touched.advance_reservations {
                changes.advance_reservations = Some(advance_reservations::read(&mut tx).await?);
            }
            if reset || touched.inventory {
                changes.capacity = Some(usage::read_capacity(&mut tx).await?);
            }
        }
        read_queues(&mut tx, (!reset).then_some(touched.queues), &mut changes).await?;
        let is_queueing = matches!(interest, Interest::Queueing { .. });
        self.read_nodes(&mut tx, (!reset || is_queueing).then_some(nodes), &mut changes).await?;
        tx.commit().await.step("ending a read")?;

        self.position = Some(unseen.position);
        self.skipped_transactions.clear();
        self.invalidated = Invalidated::default();
        Ok(changes)
    }

    async fn read_nodes(
        &mut self,
        connection: &mut PgConnection,
        ids: Option<BTreeSet<NodeId>>,
        changes: &mut Changes,
    ) -> Result<()> {
        if ids.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(());
        }
        let wanted: Option<Vec<i64>> = ids.as_ref().map(|ids| ids.iter().map(|id| id.0).collect());
        let nodes = usage::read_nodes(connection, wanted.as_deref()).await?;
        let mut updated = HashMap::default();
        for (id, name, usage) in &nodes {
            if self.specs.get(id).is_none_or(|cached| cached.generation != usage.generation) {
                updated.insert(name.as_str(), (*id, usage.generation));
            }
        }
        if !updated.is_empty() {
            let names: Vec<&str> = updated.keys().copied().collect();
            let rows = sqlx::query!(
                "SELECT name, spec FROM objects WHERE kind = 'Node' AND namespace = '' AND name = ANY ($1)",
                names as _,
            )
            .fetch_all(connection)
            .await
            .step("reading nodes")?;
            for row in rows {
                let (id, generation) = updated[row.name.as_str()];
                self.specs.insert(id, CachedSpec { generation, spec: from_json(&row.spec)? });
            }
        }
        let mut missing = ids.unwrap_or_default();
        for (id, _, usage) in nodes {
            // A node that only prebound pods have named has usage but no spec.
            if let Some(cached) = self.specs.get(&id) {
                missing.remove(&id);
                changes.nodes.push(NodeState { id, spec: cached.spec.clone(), usage });
            }
        }
        for id in &missing {
            self.specs.remove(id);
        }
        changes.removed_nodes = missing.into_iter().collect();
        Ok(())
    }
}

async fn read_allocations(
    connection: &mut PgConnection,
    pods: Option<&[Uuid]>,
    changes: &mut Changes,
) -> Result<()> {
    let Some(pods) = pods else {
        changes.allocations = allocations::read(connection, None).await?;
        return Ok(());
    };
    for chunk in pods.chunks(UIDS_AT_ONCE) {
        changes.allocations.extend(allocations::read(connection, Some(chunk)).await?);
    }
    let found: HashSet<PodUid> =
        changes.allocations.iter().map(|allocation| allocation.pod).collect();
    changes.removed_allocations =
        pods.iter().map(|uid| PodUid(*uid)).filter(|uid| !found.contains(uid)).collect();
    Ok(())
}

async fn read_reservations(
    connection: &mut PgConnection,
    ids: Option<BTreeSet<ReservationId>>,
    changes: &mut Changes,
) -> Result<()> {
    if ids.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let wanted: Option<Vec<Uuid>> = ids.as_ref().map(|ids| ids.iter().map(|id| id.0).collect());
    changes.reservations = reservations::read(connection, wanted.as_deref()).await?;
    let mut missing = ids.unwrap_or_default();
    for reservation in &changes.reservations {
        missing.remove(&reservation.id());
    }
    changes.removed_reservations = missing.into_iter().collect();
    Ok(())
}
