//! The whole cluster at one moment, for a simulation to go on from.

use std::sync::Arc;

use berth_model::allocation::Allocation;
use berth_model::changes::Changes;
use berth_model::node::NodeId;
use berth_model::object::{Kind, ObjectKey};
use berth_model::pod::{Lane, Outcome, PodUid, PodPhase};
use berth_model::queue::Budget;
use berth_model::reservation::Reservation;
use berth_model::snapshot::{Snapshot, SnapshotJob, SnapshotNode, SnapshotPod};
use berth_model::placement::Placement;
use berth_model::HashMap;
use futures_util::TryStreamExt;
use sqlx::{PgConnection, Row};
use uuid::Uuid;

use crate::books::read_nodes;
use crate::error::{Step, from_json};
use crate::objects::read_catalog;
use crate::reading::{queued_pod, read_bindings};
use crate::{Ledger, Result, claims, holds, usage};

/// From the ledger's ids to positions in the snapshot.
#[derive(Default)]
struct Numbers {
    nodes: HashMap<NodeId, NodeId>,
    jobs: HashMap<Uuid, usize>,
    pods: HashMap<PodUid, PodUid>,
}

impl Numbers {
    fn placement(&self, placement: &Placement) -> Option<Placement> {
        Some(Placement { node: *self.nodes.get(&placement.node)?, ..placement.clone() })
    }

    fn hold(&self, hold: &Reservation) -> Option<Arc<Reservation>> {
        let members =
            hold.members.iter().map(|(uid, at)| Some((*self.pods.get(uid)?, self.placement(at)?)));
        let awaits = hold.awaits.iter().filter_map(|uid| self.pods.get(uid).copied()).collect();
        Some(Arc::new(Reservation { members: members.collect::<Option<_>>()?, awaits, ..hold.clone() }))
    }
}

impl Ledger {
    pub async fn snapshot(&self) -> Result<Snapshot> {
        let mut tx = self.begin_reading().await?;
        let now = sqlx::query_scalar(concat!("SELECT ", millis!("clock_timestamp()")));
        let now: i64 = now.fetch_one(&mut *tx).await.step("reading the time")?;
        let (catalog, mut read) = (read_catalog(&mut tx).await?, Changes::default());
        read_bindings(&mut tx, None, &mut read).await?;
        let mut snapshot = Snapshot {
            now: now as u64,
            origin: Budget::CALENDAR_ORIGIN,
            catalog,
            bindings: read.bindings,
            ..Snapshot::default()
        };
        for (name, budget) in
            snapshot.catalog.queues.iter().filter_map(|(name, spec)| Some((name, spec.budget?)))
        {
            let since = budget.period_start(snapshot.origin, snapshot.now);
            snapshot
                .spent
                .insert(name.clone(), usage::gpu_hours_since(&mut *tx, name, since).await?);
        }
        let mut numbers = Numbers::default();
        add_objects(&mut tx, &mut snapshot, &mut numbers).await?;
        add_pods(&mut tx, &mut snapshot, &mut numbers).await?;
        snapshot.holds = holds::read(&mut tx, None)
            .await?
            .iter()
            .filter_map(|hold| numbers.hold(hold))
            .collect();
        tx.commit().await.step("ending a read")?;
        Ok(snapshot)
    }
}

async fn add_objects(
    connection: &mut PgConnection,
    snapshot: &mut Snapshot,
    numbers: &mut Numbers,
) -> Result<()> {
    let rows = sqlx::query(
        "SELECT kind, namespace, name, uid, spec, priority, progress::text FROM objects LEFT JOIN jobs USING (uid)
         WHERE kind IN ('Node', 'Job', 'PodAssignmentRule', 'ClusterPodAssignmentRule') ORDER BY uid",
    );
    let mut specs = HashMap::<String, _>::default();
    for row in rows.fetch_all(&mut *connection).await.step("reading objects")? {
        match Kind::named(row.get("kind")) {
            Some(Kind::Node) => drop(specs.insert(row.get("name"), from_json(row.get("spec"))?)),
            Some(kind @ Kind::Job) => {
                numbers.jobs.insert(row.get("uid"), snapshot.jobs.len());
                snapshot.jobs.push(SnapshotJob {
                    key: ObjectKey { kind, namespace: row.get("namespace"), name: row.get("name") },
                    spec: from_json(row.get("spec"))?,
                    priority: row.get("priority"),
                    progress: from_json(row.get("progress"))?,
                });
            }
            _ => snapshot.rules.push(from_json(row.get("spec"))?),
        }
    }
    for (id, name, book) in read_nodes(connection, None).await? {
        numbers.nodes.insert(id, NodeId(snapshot.nodes.len() as i64));
        snapshot.nodes.push(SnapshotNode { spec: specs.remove(&name), name, book });
    }
    Ok(())
}

async fn add_pods(
    connection: &mut PgConnection,
    snapshot: &mut Snapshot,
    numbers: &mut Numbers,
) -> Result<()> {
    let claims = claims::read(connection, None).await?;
    let claims: HashMap<PodUid, &Arc<Allocation>> =
        claims.iter().map(|claim| (claim.pod, claim)).collect();
    let rows = sqlx::query(concat!(
        "SELECT ",
        queued_columns!(),
        ", name, job, job_index FROM pods p LEFT JOIN claims c ON c.pod = p.uid
         WHERE outcome IS NULL OR (outcome = 'Succeeded' AND binding IS NOT NULL) ORDER BY arrival"
    ));
    let (mut rows, mut lanes, mut lane_numbers) =
        (rows.fetch(&mut *connection), HashMap::default(), HashMap::default());
    while let Some(row) = rows.try_next().await.step("reading pods")? {
        let (pod, uid) = (queued_pod(&row, &mut lanes)?, PodUid::numbered(snapshot.pods.len()));
        numbers.pods.insert(pod.uid, uid);
        let lane = *lane_numbers.entry(pod.lane.id).or_insert_with(|| {
            snapshot.lanes.push(pod.lane.clone());
            snapshot.lanes.len() - 1
        });
        let claim = claims.get(&pod.uid).and_then(|claim| {
            Some(Arc::new(Allocation {
                pod: uid,
                placement: numbers.placement(&claim.placement)?,
                ..Allocation::clone(claim)
            }))
        });
        let job = row.get::<Option<Uuid>, _>("job").and_then(|job| numbers.jobs.get(&job).copied());
        snapshot.pods.push(SnapshotPod {
            name: row.get("name"),
            lane,
            priority: pod.priority,
            since: pod.since,
            duration: pod.duration,
            evictions: pod.evictions,
            job: job.zip(row.get::<Option<i32>, _>("job_index").map(|index| index as u32)),
            claim,
            has_succeeded: pod.stage == PodPhase::Finished(Outcome::Succeeded),
        });
    }
    drop(rows);

    // A deleted pod keeps its room until it has stopped, and then does not come back.
    let deleted =
        sqlx::query_as("SELECT pod, deleted_in FROM claims WHERE state = 'deleted' ORDER BY pod");
    let deleted: Vec<(Uuid, String)> =
        deleted.fetch_all(connection).await.step("reading deleted pods")?;
    for (id, namespace) in deleted {
        let (claim, pod) = (claims[&PodUid(id)], PodUid::numbered(snapshot.pods.len()));
        let Some(placement) = numbers.placement(&claim.placement) else { continue };
        let leaves = claim.leaves.max(Some(snapshot.now + 1));
        numbers.pods.insert(claim.pod, pod);
        snapshot.pods.push(SnapshotPod {
            name: format!("deleted-{id}"),
            lane: snapshot.lanes.len(),
            priority: claim.terms.priority,
            since: claim.started,
            duration: None,
            evictions: 0,
            job: None,
            claim: Some(Arc::new(Allocation {
                pod,
                placement,
                ends: leaves,
                leaves,
                ..Allocation::clone(claim)
            })),
            has_succeeded: false,
        });
        snapshot.lanes.push(Arc::new(Lane::new(&namespace, &claim.queue, None, Arc::default())));
    }
    Ok(())
}
