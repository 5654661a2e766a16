//! What the ledger decided, and Kubernetes would not do.

use berth_model::allocation::EvictionCause;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::reservation::Reservation;
use uuid::Uuid;

use super::{Mirror, commit};
use crate::books::column;
use crate::error::Step;
use crate::write::{References, Write};
use crate::{Result, holds};

impl Mirror {
    /// For pods that could not be bound. They, and the rest of their gangs, are evicted.
    pub async fn give_back(&self, pods: &[Uuid], why: &str) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.evict_with_gangs(pods, EvictionCause::Returned, why).await?;
        write.finish().await?;
        commit(tx).await
    }

    /// For evicted pods, each with its attempt, that are known never to be bound.
    pub async fn requeue(&self, pods: &[(Uuid, i32)]) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.lock_pods(&column(pods, |(uid, _)| *uid)).await?;
        let due = sqlx::query_scalar(
            "SELECT pod FROM claims JOIN unnest($1::uuid[], $2::int[]) AS due (pod, attempt) USING (pod, attempt) WHERE state = 'releasing'",
        );
        let due =
            due.bind(column(pods, |(uid, _)| *uid)).bind(column(pods, |(_, attempt)| *attempt));
        let due: Vec<Uuid> =
            due.fetch_all(&mut *write.connection).await.step("finding pods to requeue")?;
        write.requeue(&due).await?;
        write.finish().await?;
        commit(tx).await
    }

    /// Takes back these evictions, and releases the holds that counted on them.
    pub async fn spare(&self, victims: &[Uuid]) -> Result<()> {
        let mut tx = self.begin().await?;
        let mut write = Write::begin(&mut tx, References::Uses).await?;
        write.lock_pods(victims).await?;
        holds::raise_edition(write.connection).await?;
        let nodes = sqlx::query_scalar(
                "WITH spared AS (
                     UPDATE claims c SET state = 'placed', leaves_at = NULL, eviction = NULL, ends_at = placed_at + duration_ms * interval '1 ms'
                     FROM pods p WHERE c.pod = ANY ($1) AND p.uid = c.pod AND eviction IS NOT NULL RETURNING pod, node
                 )
                 UPDATE pods SET preemptions = preemptions - 1 FROM spared WHERE uid = pod RETURNING node",
            );
        let nodes: Vec<i64> =
            nodes.bind(victims).fetch_all(&mut *write.connection).await.step("sparing pods")?;
        let mut void = holds::read(write.connection, None).await?;
        void.retain(|hold| {
            hold.is_preemption && victims.iter().any(|uid| hold.awaits.contains(&PodUid(*uid)))
        });
        let ids = column(&void, |hold| hold.id());
        let void = holds::write(write.connection, &ids, &[]).await?;

        let entry = &mut write.entry;
        entry.pods.extend(
            void.iter()
                .flat_map(|hold| &hold.members)
                .map(|(uid, _)| uid.0)
                .chain(victims.iter().copied()),
        );
        entry.touched.freed_nodes.extend(void.iter().flat_map(Reservation::placements).map(|at| at.node));
        entry.touched.evicting_nodes.extend(nodes.into_iter().map(NodeId));
        entry.touched.holds.extend(ids);
        entry.touched.claims = true;
        write.finish().await?;
        commit(tx).await
    }
}
