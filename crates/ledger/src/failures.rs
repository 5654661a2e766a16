//! Failing pods for a cause that is not their own: their gang's failure, or their Job's deadline.

use berth_model::node::NodeId;
use berth_model::pod::Outcome;
use berth_model::{HashSet, limits, names};
use uuid::Uuid;

use crate::Result;
use crate::error::{Step, to_json};
use crate::pods::End;
use crate::write::Write;

impl Write<'_> {
    /// Those that an agent runs get their grace period first. All keep their record and their output.
    pub async fn fail_pods(&mut self, uids: &[Uuid], reason: &str, message: &str) -> Result<()> {
        self.lock_pods(uids).await?;
        let marked: Vec<Uuid> = sqlx::query_scalar(
            "UPDATE pods SET failure = $2 WHERE uid = ANY ($1) AND outcome IS NULL AND failure IS NULL RETURNING uid",
        )
        .bind(uids)
        .bind(to_json(&(reason, message)))
        .fetch_all(&mut *self.connection)
        .await
        .step("marking pods that must fail")?;
        let stopping: Vec<(Uuid, i64)> = sqlx::query_as(
            "UPDATE claims SET state = 'releasing', ends_at = NULL, leaves_at = coalesce(
                 leaves_at, now() + coalesce((lenient_jsonb(terms) #>> '{tenure,grace_seconds}')::bigint, $2) * interval '1 s'
             )
             WHERE pod = ANY ($1) AND has_agent RETURNING pod, node",
        )
        .bind(&marked)
        .bind(i64::from(limits::DEFAULT_GRACE_SECONDS))
        .fetch_all(&mut *self.connection)
        .await
        .step("stopping pods that must fail")?;
        self.entry.touched.evicting_nodes.extend(stopping.iter().map(|(_, node)| NodeId(*node)));
        self.entry.touched.claims |= !stopping.is_empty();
        let stopping: HashSet<Uuid> = stopping.into_iter().map(|(pod, _)| pod).collect();
        self.entry.pods.extend(&stopping);
        self.finish_failed(marked.into_iter().filter(|uid| !stopping.contains(uid)).collect()).await
    }

    /// Ends them as Failed, each with the reason that it was marked with, if it was.
    pub async fn finish_failed(&mut self, uids: Vec<Uuid>) -> Result<()> {
        if uids.is_empty() {
            return Ok(());
        }
        self.end_pods(uids.clone(), End::Finish(Outcome::Failed)).await?;
        let explain = sqlx::query(
            "UPDATE pods SET last_status = (
                 lenient_jsonb(coalesce(last_status, '{}')) || jsonb_build_object('outcome', outcome, 'trouble', failure::jsonb)
             )::text
             WHERE uid = ANY ($1) AND failure IS NOT NULL",
        );
        explain
            .bind(uids)
            .execute(&mut *self.connection)
            .await
            .map(drop)
            .step("saying why pods failed")
    }

    /// Fails the gangs that a failure has left short, unless something may replace the member: its
    /// Job, a controller on Kubernetes, or whoever gave the binding a `replaceWithin`.
    pub async fn fail_short_gangs(&mut self) -> Result<()> {
        let failed = std::mem::take(&mut self.failed_members);
        if failed.is_empty() {
            return Ok(());
        }
        let gangs: Vec<(String, Vec<Uuid>)> = sqlx::query_as(
            "SELECT f.name, rest FROM (
                 SELECT DISTINCT ON (namespace, binding) namespace, binding, name FROM pods
                 WHERE uid = ANY ($1) AND mirror_digest IS NULL AND failure IS NULL ORDER BY namespace, binding, name
             ) AS f
             JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = f.namespace AND b.name = f.binding, LATERAL (
                 SELECT count(*) AS sound,
                        array_agg(uid) FILTER (WHERE outcome IS NULL AND job IS NULL AND mirror_digest IS NULL) AS rest
                 FROM pods WHERE namespace = f.namespace AND binding = f.binding AND outcome IS DISTINCT FROM 'Failed'
             ) AS members
             WHERE rest IS NOT NULL AND sound < (b.spec::jsonb->>'min_member')::int AND b.spec::jsonb->>'replace_within' IS NULL",
        )
        .bind(failed)
        .fetch_all(&mut *self.connection)
        .await
        .step("finding gangs that have failed")?;
        for (member, rest) in gangs {
            let message = format!("pod {member} of its gang failed, and nothing replaces it");
            self.fail_pods(&rest, names::GANG_FAILED, &message).await?;
        }
        Ok(())
    }
}
