//! The whole cluster at one moment, as the starting state of a simulation.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use berth_model::allocation::Allocation;
use berth_model::changes::Changes;
use berth_model::node::NodeId;
use berth_model::object::{Kind, ObjectKey};
use berth_model::placement::Placement;
use berth_model::pod::{Lane, LaneId, PodUid};
use berth_model::queue::Budget;
use berth_model::reservation::Reservation;
use berth_model::snapshot::{Snapshot, SnapshotJob, SnapshotNode, SnapshotPod};
use futures_util::TryStreamExt;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Step;
use crate::json::from_json;
use crate::objects::read_catalog;
use crate::scheduler_rows::read_bindings;
use crate::sql::{duration, timestamp};
use crate::usage::read_nodes;
use crate::{
    Ledger, Result, advance_reservations, allocations, gpu_time, past_runs, past_usage,
    reservations,
};

type AllocationsByPod = HashMap<PodUid, Arc<Allocation>>;

/// Maps the ledger's ids to indexes in the snapshot.
#[derive(Default)]
struct Indexes {
    nodes: HashMap<NodeId, NodeId>,
    jobs: HashMap<Uuid, usize>,
    pods: HashMap<PodUid, PodUid>,
}

impl Indexes {
    fn placement(&self, placement: &Placement) -> Option<Placement> {
        Some(Placement { node: *self.nodes.get(&placement.node)?, ..placement.clone() })
    }

    fn reservation(&self, reservation: &Reservation) -> Option<Arc<Reservation>> {
        reservation
            .renumbered(|uid| self.pods.get(uid).copied(), |it| self.placement(it))
            .map(Arc::new)
    }
}

impl Ledger {
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let mut tx = self.begin_reading().await?;
        let now = sqlx::query_scalar!(r#"SELECT epoch_millis(clock_timestamp()) AS "now!""#)
            .fetch_one(&mut *tx)
            .await
            .step("reading the time")?;
        let catalog = read_catalog(&mut tx).await?;
        let mut changes = Changes::default();
        read_bindings(&mut tx, None, &mut changes).await?;
        let mut snapshot = Snapshot {
            now: timestamp(now),
            origin: Budget::CALENDAR_ORIGIN,
            catalog,
            bindings: changes.bindings,
            ..Snapshot::default()
        };
        for (name, spec) in &snapshot.catalog.queues {
            let Some(budget) = spec.budget else { continue };
            let since = budget.period_start(snapshot.origin, snapshot.now);
            let spent = gpu_time::gpu_hours_since(&mut *tx, name, since).await?;
            snapshot.spent.insert(name.clone(), spent);
        }
        snapshot.advance_reservations = advance_reservations::read(&mut tx).await?;
        snapshot.past_usage = past_usage::read(&mut tx).await?;
        snapshot.past_runs = past_runs::read(&mut *tx).await?;
        let mut indexes = Indexes::default();
        add_objects(&mut tx, &mut snapshot, &mut indexes).await?;
        let allocations = allocations::read(&mut tx, None).await?;
        let allocations: AllocationsByPod =
            allocations.into_iter().map(|allocation| (allocation.pod, allocation)).collect();
        add_pods(&mut tx, &allocations, &mut snapshot, &mut indexes).await?;
        add_deleted_pods(&mut tx, &allocations, &mut snapshot, &mut indexes).await?;
        snapshot.reservations = reservations::read(&mut tx, None)
            .await?
            .iter()
            .filter_map(|reservation| indexes.reservation(reservation))
            .collect();
        tx.commit().await.step("ending a read")?;
        Ok(snapshot)
    }
}

async fn add_objects(
    connection: &mut PgConnection,
    snapshot: &mut Snapshot,
    indexes: &mut Indexes,
) -> Result<()> {
    let rows = sqlx::query!(
        r#"SELECT kind AS "kind!", namespace AS "namespace!", name AS "name!", uid AS "uid!", spec AS "spec!",
                  coalesce(priority, 0) AS "priority!", coalesce(progress::text, '') AS "progress!"
           FROM objects LEFT JOIN jobs USING (uid)
           WHERE kind IN ('Node', 'Job', 'PodAssignmentRule', 'ClusterPodAssignmentRule') ORDER BY uid"#,
    )
    .fetch_all(&mut *connection)
    .await
    .step("reading objects")?;
    let mut node_specs = HashMap::default();
    for row in rows {
        match Kind::named(&row.kind) {
            Some(Kind::Node) => {
                node_specs.insert(row.name, from_json(&row.spec)?);
            }
            Some(Kind::Job) => {
                indexes.jobs.insert(row.uid, snapshot.jobs.len());
                snapshot.jobs.push(SnapshotJob {
                    key: ObjectKey { kind: Kind::Job, namespace: row.namespace, name: row.name },
                    spec: from_json(&row.spec)?,
                    priority: row.priority,
                    progress: from_json(&row.progress)?,
                });
            }
            _ => snapshot.rules.push(from_json(&row.spec)?),
        }
    }
    for (id, name, usage) in read_nodes(connection, None).await? {
        indexes.nodes.insert(id, NodeId(snapshot.nodes.len() as i64));
        snapshot.nodes.push(SnapshotNode { spec: node_specs.remove(&name), name, usage });
    }
    Ok(())
}

async fn add_pods(
    connection: &mut PgConnection,
    allocations: &AllocationsByPod,
    snapshot: &mut Snapshot,
    indexes: &mut Indexes,
) -> Result<()> {
    let mut rows = sqlx::query!(
        r#"SELECT uid, name, lane, namespace, queue, binding, shape, priority, duration_ms, preemptions, job, job_index,
                  epoch_millis(coalesce(requeued_at, created_at)) AS "queued_at!", outcome IS NOT NULL AS "has_succeeded!"
           FROM pods WHERE outcome IS NULL OR (outcome = 'Succeeded' AND binding IS NOT NULL) ORDER BY arrival"#,
    )
    .fetch(connection);
    let mut lane_indexes = HashMap::default();
    while let Some(row) = rows.try_next().await.step("reading pods")? {
        let pod = PodUid::numbered(snapshot.pods.len());
        indexes.pods.insert(PodUid(row.uid), pod);
        let lane = *lane_indexes.entry(row.lane).or_insert(snapshot.lanes.len());
        if lane == snapshot.lanes.len() {
            snapshot.lanes.push(Arc::new(Lane {
                id: LaneId(row.lane),
                namespace: row.namespace,
                queue: row.queue,
                binding: row.binding,
                shape: from_json(&row.shape)?,
            }));
        }
        let allocation = allocations.get(&PodUid(row.uid)).and_then(|allocation| {
            let placement = indexes.placement(&allocation.placement)?;
            Some(Arc::new(Allocation { pod, placement, ..Allocation::clone(allocation) }))
        });
        let job = row.job.and_then(|job| indexes.jobs.get(&job).copied());
        snapshot.pods.push(SnapshotPod {
            name: row.name,
            lane,
            priority: row.priority,
            queued_at: timestamp(row.queued_at),
            duration: row.duration_ms.map(duration),
            evictions: row.preemptions as u32,
            job: job.zip(row.job_index.map(|index| index as u32)),
            allocation,
            has_succeeded: row.has_succeeded,
        });
    }
    Ok(())
}

/// A deleted pod keeps its allocation until the end of its grace period, and is not requeued.
async fn add_deleted_pods(
    connection: &mut PgConnection,
    allocations: &AllocationsByPod,
    snapshot: &mut Snapshot,
    indexes: &mut Indexes,
) -> Result<()> {
    let rows = sqlx::query!(
        r#"SELECT pod, deleted_in AS "namespace!" FROM claims WHERE state = 'deleted' ORDER BY pod"#,
    )
    .fetch_all(connection)
    .await
    .step("reading deleted pods")?;
    for row in rows {
        let allocation = &allocations[&PodUid(row.pod)];
        let Some(placement) = indexes.placement(&allocation.placement) else { continue };
        let pod = PodUid::numbered(snapshot.pods.len());
        let grace_ends_at =
            allocation.grace_ends_at.max(Some(snapshot.now + Duration::from_millis(1)));
        indexes.pods.insert(allocation.pod, pod);
        snapshot.pods.push(SnapshotPod {
            name: format!("deleted-{}", row.pod),
            lane: snapshot.lanes.len(),
            priority: allocation.meta.priority,
            queued_at: allocation.started_at,
            duration: None,
            evictions: 0,
            job: None,
            allocation: Some(Arc::new(Allocation {
                pod,
                placement,
                ends_at: grace_ends_at,
                grace_ends_at,
                ..Allocation::clone(allocation)
            })),
            has_succeeded: false,
        });
        let lane = Lane::new(&row.namespace, &allocation.queue, None, Arc::default());
        snapshot.lanes.push(Arc::new(lane));
    }
    Ok(())
}
