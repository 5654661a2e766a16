//! Evicting pods, and sending them back to their queues once their grace periods end.

use berth_model::{BindingKey, Eviction, HashSet, PodUid};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::Step;
use crate::write::Write;

/// Those of `pods`, which must be locked, that are placed and have not been evicted yet.
pub async fn evictable_among(
    connection: &mut PgConnection,
    pods: &[Uuid],
) -> Result<HashSet<Uuid>> {
    let found =
        sqlx::query_scalar("SELECT pod FROM claims WHERE pod = ANY ($1) AND state = 'placed'");
    let found: Vec<Uuid> =
        found.bind(pods).fetch_all(connection).await.step("looking for victims")?;
    Ok(found.into_iter().collect())
}

/// Each with the pod that it makes room for. The claims stay, since the room is not free yet.
pub async fn evict(
    connection: &mut PgConnection,
    evictions: &[(&Eviction, Option<PodUid>)],
) -> Result<()> {
    sqlx::query(
        "WITH new AS (
             SELECT *, now() + grace * interval '1 ms' AS leaves
             FROM unnest($1::uuid[], $2::bigint[], $3::text[], $4::text[], $5::uuid[]) AS new (pod, grace, cause, message, taker)
         ), counted AS (
             UPDATE pods SET preemptions = preemptions + 1 WHERE uid = ANY ($1)
         )
         UPDATE claims c
         SET state = 'releasing', leaves_at = leaves, ends_at = CASE WHEN ends_at <= leaves THEN ends_at END,
             eviction = jsonb_build_object('at', now(), 'cause', cause, 'message', message, 'namespace', t.namespace, 'name', t.name)
         FROM new LEFT JOIN pods t ON t.uid = taker WHERE c.pod = new.pod",
    )
    .bind(column(evictions, |(eviction, _)| eviction.pod.0))
    .bind(column(evictions, |(eviction, _)| eviction.grace as i64))
    .bind(column(evictions, |(eviction, _)| format!("{:?}", eviction.cause)))
    .bind(column(evictions, |(eviction, _)| eviction.message.as_str()))
    .bind(column(evictions, |(_, taker)| taker.map(|uid| uid.0)))
    .execute(connection)
    .await
    .map(drop)
    .step("evicting pods")
}

impl Write<'_> {
    /// Those of `uids` whose grace period is over start afresh.
    pub async fn requeue_pods(&mut self, uids: &[Uuid]) -> Result<()> {
        let lock = sqlx::query("SELECT FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR UPDATE");
        lock.bind(uids).execute(&mut *self.connection).await.step("locking pods")?;
        let due = sqlx::query_scalar(
            "UPDATE pods SET attempt = pods.attempt + 1, requeued_at = now() FROM claims
             WHERE uid = ANY ($1) AND pod = uid AND leaves_at <= now() AND ends_at IS NULL RETURNING uid",
        );
        let due: Vec<Uuid> =
            due.bind(uids).fetch_all(&mut *self.connection).await.step("requeueing pods")?;
        self.release(&due).await?;
        self.entry.pending += due.len() as i64;
        self.entry.pods.extend(due);
        Ok(())
    }

    /// These gangs have each lost a running member.
    pub async fn note_losses(
        &mut self,
        gangs: std::collections::BTreeSet<BindingKey>,
    ) -> Result<()> {
        if gangs.is_empty() {
            return Ok(());
        }
        let keys: Vec<&BindingKey> = gangs.iter().collect();
        sqlx::query(
            "INSERT INTO gang_losses (namespace, name) SELECT * FROM unnest($1::text[], $2::text[])
             ON CONFLICT (namespace, name) DO UPDATE SET at = now()",
        )
        .bind(column(&keys, |key| key.namespace.as_str()))
        .bind(column(&keys, |key| key.name.as_str()))
        .execute(&mut *self.connection)
        .await
        .step("noting gangs' losses")?;
        self.entry.touched.bindings.extend(gangs);
        Ok(())
    }
}
