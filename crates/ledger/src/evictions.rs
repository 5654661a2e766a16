//! Evicting pods, and sending them back to their queues once their grace periods end.

use berth_model::allocation::{Eviction, EvictionCause, AllocationMeta};
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::run::sanitize;
use berth_model::{HashSet, limits};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json};
use crate::journal::Entry;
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
    entry: &mut Entry,
) -> Result<()> {
    let nodes: Vec<i64> = sqlx::query_scalar(
        "WITH new AS (
             SELECT *, now() + grace * interval '1 ms' AS leaves
             FROM unnest($1::uuid[], $2::bigint[], $3::text[], $4::text[], $5::uuid[]) AS new (pod, grace, cause, message, taker)
         ), counted AS (
             UPDATE pods SET preemptions = preemptions + 1 WHERE uid = ANY ($1)
         )
         UPDATE claims c
         SET state = 'releasing', leaves_at = leaves, ends_at = CASE WHEN ends_at <= leaves THEN ends_at END,
             eviction = jsonb_build_object('at', now(), 'cause', cause, 'message', message, 'namespace', t.namespace, 'name', t.name)
         FROM new LEFT JOIN pods t ON t.uid = taker WHERE c.pod = new.pod RETURNING c.node",
    )
    .bind(column(evictions, |(eviction, _)| eviction.pod.0))
    .bind(column(evictions, |(eviction, _)| eviction.grace as i64))
    .bind(column(evictions, |(eviction, _)| format!("{:?}", eviction.cause)))
    .bind(column(evictions, |(eviction, _)| eviction.message.as_str()))
    .bind(column(evictions, |(_, taker)| taker.map(|uid| uid.0)))
    .fetch_all(connection)
    .await
    .step("evicting pods")?;
    entry.pods.extend(evictions.iter().map(|(eviction, _)| eviction.pod.0));
    entry.touched.evicting_nodes.extend(nodes.into_iter().map(NodeId));
    entry.touched.claims = true;
    Ok(())
}

impl Write<'_> {
    pub async fn lock_pods(&mut self, uids: &[Uuid]) -> Result<()> {
        let lock = sqlx::query("SELECT FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR UPDATE");
        lock.bind(uids).execute(&mut *self.connection).await.map(drop).step("locking pods")
    }

    /// Those of `uids` whose grace period is over start afresh, unless an agent must say so.
    pub async fn requeue_due_pods(&mut self, uids: &[Uuid]) -> Result<()> {
        self.lock_pods(uids).await?;
        let due = sqlx::query_scalar(
            "SELECT pod FROM claims WHERE pod = ANY ($1) AND leaves_at <= now() AND ends_at IS NULL AND NOT has_agent",
        );
        let due: Vec<Uuid> = due
            .bind(uids)
            .fetch_all(&mut *self.connection)
            .await
            .step("finding pods to requeue")?;
        self.requeue(&due).await
    }

    /// Frees their room, and those that have not been deleted wait again. They must be locked.
    pub async fn requeue(&mut self, uids: &[Uuid]) -> Result<()> {
        let failing = sqlx::query_scalar(
            "SELECT uid FROM pods WHERE uid = ANY ($1) AND (is_recovered OR failure IS NOT NULL)",
        );
        let failing = failing.bind(uids).fetch_all(&mut *self.connection).await;
        self.finish_failed(failing.step("looking for pods that may not start again")?).await?;
        let freed: Vec<Uuid> = self.release(uids).await?.into_keys().collect();
        let waiting = sqlx::query(
            "UPDATE pods SET attempt = attempt + 1, requeued_at = now() WHERE uid = ANY ($1)",
        );
        let waiting =
            waiting.bind(&freed).execute(&mut *self.connection).await.step("requeueing pods")?;
        self.entry.pending += waiting.rows_affected() as i64;
        self.entry.pods.extend(freed);
        Ok(())
    }

    /// `pods`, and the unfinished members of the gangs that would go with them.
    pub async fn with_gangs(&mut self, pods: &[Uuid]) -> Result<Vec<Uuid>> {
        let peers = sqlx::query_scalar(
            "SELECT uid FROM pods WHERE outcome IS NULL AND (namespace, binding) IN (
                 SELECT b.namespace, b.name FROM pods p JOIN claims c ON c.pod = p.uid
                 JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
                 WHERE p.uid = ANY ($1) AND c.state = 'placed' AND (b.spec::jsonb->>'min_member')::int > 1
             )",
        );
        let mut all: Vec<Uuid> =
            peers.bind(pods).fetch_all(&mut *self.connection).await.step("finding gangs")?;
        all.extend(pods);
        Ok(all)
    }

    /// Evicts `pods`, and the rest of their gangs, for something that has befallen their node.
    /// A pod that is already leaving is left as it is, and takes nobody with it.
    pub async fn evict_with_gangs(
        &mut self,
        pods: &[Uuid],
        cause: EvictionCause,
        message: &str,
    ) -> Result<()> {
        if pods.is_empty() {
            return Ok(());
        }
        let all = self.with_gangs(pods).await?;
        self.lock_pods(&all).await?;
        let placed = sqlx::query_as(
            "SELECT pod, terms FROM claims WHERE pod = ANY ($1) AND state = 'placed'",
        );
        let placed: Vec<(Uuid, String)> = placed
            .bind(&all)
            .fetch_all(&mut *self.connection)
            .await
            .step("looking for pods to evict")?;
        let eviction = |(pod, terms): (Uuid, String)| {
            let seconds = from_json::<AllocationMeta>(&terms)?.preemption.grace_seconds;
            let whose = if pods.contains(&pod) { "" } else { "its gang starts afresh, since " };
            Ok(Eviction {
                pod: PodUid(pod),
                grace: u64::from(seconds.unwrap_or(limits::DEFAULT_GRACE_SECONDS)) * 1000,
                cause,
                message: sanitize(&format!("{whose}{message}")),
            })
        };
        let evictions = placed.into_iter().map(eviction).collect::<Result<Vec<_>>>()?;
        evict(self.connection, &column(&evictions, |own| (own, None)), &mut self.entry).await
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
