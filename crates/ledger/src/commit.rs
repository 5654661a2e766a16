//! The write that places pods.

use berth_model::{HashMap, LaneId, PlannedGroup};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::books::Locked;
use crate::claims::{self, NewClaim};
use crate::error::{Step, within};
use crate::journal::Entry;
use crate::leadership::hold_epoch;
use crate::{Epoch, Ledger, Result};

const COMMIT_WITHIN: std::time::Duration = std::time::Duration::from_secs(30);

/// A pod that a commit has placed.
pub struct Started {
    /// Its group's position in the batch, and its own in the group.
    pub position: (usize, usize),
    pub waited_seconds: f64,
    /// Its traceparent and `NAMESPACE/NAME`, if it is followed.
    pub trace: Option<(String, String)>,
}

#[derive(Default)]
pub struct Committed {
    pub started: Vec<Started>,
    /// For each group, whether all of it was placed. If not, none of it was.
    pub placed: Vec<bool>,
    /// `None` if nothing was written.
    pub transaction: Option<i64>,
}

#[derive(sqlx::FromRow)]
struct WaitingPod {
    uid: Uuid,
    lane: Uuid,
    attempt: i32,
    duration_ms: Option<i64>,
    waited_seconds: f64,
    trace: Option<String>,
    traced_name: Option<String>,
}

impl Ledger {
    /// Checks each group again against the locked rows, and commits those that pass. After an
    /// error it is unknown whether they were committed.
    pub async fn commit(&self, epoch: Epoch, groups: &[PlannedGroup]) -> Result<Committed> {
        within(COMMIT_WITHIN, self.try_commit(epoch, groups)).await
    }

    async fn try_commit(&self, epoch: Epoch, groups: &[PlannedGroup]) -> Result<Committed> {
        let members = || groups.iter().flat_map(|group| &group.members);
        let uids: Vec<Uuid> = members().map(|(member, _)| member.uid.0).collect();
        let queues = groups.iter().map(|group| &*group.queue).collect();
        let nodes = members().map(|(_, placement)| placement.node).collect();

        let mut tx = self.pool.begin().await.step("beginning a commit")?;
        hold_epoch(&mut tx, epoch).await?;
        let mut waiting = lock_waiting(&mut tx, &uids).await?;
        let mut locked = Locked::take(&mut tx, queues, nodes).await?;

        let (mut placed, mut new_claims) =
            (Vec::with_capacity(groups.len()), Vec::with_capacity(uids.len()));
        let mut started = Vec::with_capacity(uids.len());
        for (at, group) in groups.iter().enumerate() {
            // Taking each pod out as it is met also catches one that is listed twice.
            let pods = group.members.iter().map(|(member, _)| {
                waiting.remove(&member.uid.0).filter(|pod| LaneId(pod.lane) == member.lane)
            });
            let pods: Option<Vec<WaitingPod>> = pods.collect();
            let pods = pods.filter(|_| locked.books.try_book(group));
            placed.push(pods.is_some());
            for (member, (pod, (_, placement))) in
                pods.into_iter().flatten().zip(&group.members).enumerate()
            {
                let WaitingPod {
                    uid: pod,
                    attempt,
                    duration_ms,
                    waited_seconds,
                    trace,
                    traced_name,
                    ..
                } = pod;
                started.push(Started {
                    position: (at, member),
                    waited_seconds,
                    trace: trace.zip(traced_name),
                });
                new_claims.push(NewClaim {
                    pod,
                    attempt,
                    duration_ms,
                    queue: &group.queue,
                    placement,
                });
            }
        }
        if new_claims.is_empty() {
            tx.rollback().await.step("rolling back")?;
            return Ok(Committed { placed, ..Committed::default() });
        }

        locked.store(&mut tx).await?;
        claims::insert(&mut tx, &new_claims).await?;
        let transaction = entry_for(&new_claims).write(&mut tx).await?;
        tx.commit().await.step("committing placements")?;
        Ok(Committed { placed, started, transaction: Some(transaction) })
    }
}

async fn lock_waiting(
    connection: &mut PgConnection,
    uids: &[Uuid],
) -> Result<HashMap<Uuid, WaitingPod>> {
    let pods: Vec<WaitingPod> = sqlx::query_as(
        "SELECT uid, lane, attempt, duration_ms, date_part('epoch', now() - created_at) AS waited_seconds,
                trace, CASE WHEN trace IS NOT NULL THEN namespace || '/' || name END AS traced_name
         FROM pods WHERE uid = ANY ($1) AND outcome IS NULL ORDER BY uid FOR NO KEY UPDATE",
    )
    .bind(uids)
    .fetch_all(&mut *connection)
    .await
    .step("locking pods")?;
    let mut waiting: HashMap<_, _> = pods.into_iter().map(|pod| (pod.uid, pod)).collect();
    for placed in claims::placed_among(connection, uids).await? {
        waiting.remove(&placed);
    }
    Ok(waiting)
}

fn entry_for(claims: &[NewClaim]) -> Entry {
    let mut entry = Entry { pending: -(claims.len() as i64), ..Entry::default() };
    entry.touched.turnover.started = claims.len() as u64;
    for claim in claims {
        entry.pods.push(claim.pod);
        entry.touched.nodes.insert(claim.placement.node);
        if !entry.touched.queues.contains(claim.queue) {
            entry.touched.queues.insert(claim.queue.to_owned());
        }
    }
    entry
}
