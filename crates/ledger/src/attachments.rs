//! Attachments and results, which the gateway has encrypted. Each is read only for its owner.

use std::time::Duration;

use berth_model::{HashSet, limits};
use uuid::Uuid;

use crate::error::Step;
use crate::sql::{ROWS_AT_ONCE, column};
use crate::{Ledger, Result, Transaction};

/// Up to this size an attachment costs no more than a manifest, and skips the check of its owner's total.
pub const SMALL_ATTACHMENT_BYTES: usize = 64 << 10;
/// How long an attachment waits for the pod that it was stored for.
const UNUSED_RETENTION: Duration = Duration::from_secs(3600);

pub struct NewAttachment<'a> {
    /// For a result, the UID of its pod.
    pub id: Uuid,
    /// The name of a token.
    pub owner: &'a str,
    pub is_result: bool,
    pub sealed: &'a [u8],
    /// The same request goes on to publish its pod. That commit checks that the attachment is there,
    /// and flushes it, so this one need not wait for the disk.
    pub is_published_next: bool,
}

impl Ledger {
    /// False if its owner has stored too much. An attachment's id is a digest, so only a result can
    /// differ from what is stored under its id.
    pub async fn store_attachment(&self, new: NewAttachment<'_>) -> Result<bool> {
        let stored = sqlx::query_scalar!(
            r#"WITH renewed AS (
                   UPDATE attachments SET stored_at = now() WHERE id = $1 AND NOT is_result RETURNING id
               ), added AS (
                   INSERT INTO attachments (id, owner, is_result, sealed) SELECT $1, $2, $3, $4
                   WHERE NOT EXISTS (SELECT FROM renewed) AND CASE WHEN $5 THEN true ELSE (
                       SELECT coalesce(sum(octet_length(sealed)), 0) FROM attachments WHERE owner = $2
                   ) + octet_length($4::bytea) <= $6 END
                   ON CONFLICT (id) DO UPDATE SET sealed = excluded.sealed RETURNING id
               )
               SELECT EXISTS (TABLE renewed) OR EXISTS (TABLE added) AS "is_stored!"
               FROM set_config('synchronous_commit', CASE WHEN $7 THEN 'off' ELSE 'on' END, true)"#,
            new.id,
            new.owner,
            new.is_result,
            new.sealed,
            new.sealed.len() <= SMALL_ATTACHMENT_BYTES,
            limits::ATTACHMENT_BYTES_PER_TOKEN as i64,
            new.is_published_next,
        );
        stored.fetch_one(&self.pool).await.step("storing an attachment")
    }

    pub async fn attachment(&self, id: Uuid, owner: &str) -> Result<Option<Vec<u8>>> {
        let sealed = sqlx::query_scalar!(
            "SELECT sealed FROM attachments WHERE id = $1 AND owner = $2",
            id,
            owner
        );
        sealed.fetch_optional(&self.pool).await.step("reading an attachment")
    }

    pub async fn delete_result(&self, pod: Uuid, owner: &str) -> Result<bool> {
        let delete = sqlx::query!(
            "DELETE FROM attachments WHERE id = $1 AND owner = $2 AND is_result",
            pod,
            owner
        );
        Ok(delete.execute(&self.pool).await.step("deleting a result")?.rows_affected() > 0)
    }

    /// A result goes with its pod.
    pub(crate) async fn prune_attachments(&self) -> Result<()> {
        let unneeded = sqlx::query!(
            "DELETE FROM attachment_uses u WHERE NOT EXISTS (SELECT FROM pods WHERE uid = u.workload AND outcome IS NULL)
               AND NOT EXISTS (SELECT FROM jobs WHERE uid = u.workload AND finished_at IS NULL)",
        );
        unneeded.execute(&self.pool).await.step("pruning the uses of attachments")?;
        let unused = sqlx::query!(
            "DELETE FROM attachments a WHERE CASE WHEN is_result THEN NOT EXISTS (SELECT FROM pods WHERE uid = a.id)
             ELSE stored_at < now() - make_interval(secs => $1) AND NOT EXISTS (SELECT FROM attachment_uses WHERE attachment = a.id) END",
            UNUSED_RETENTION.as_secs_f64(),
        );
        unused.execute(&self.pool).await.map(drop).step("pruning attachments")
    }
}

impl Transaction {
    /// Each of `attachments` is an id and at most [`SMALL_ATTACHMENT_BYTES`].
    pub async fn store_small_attachments(
        &mut self,
        owner: &str,
        attachments: &[(Uuid, &[u8])],
    ) -> Result<()> {
        if attachments.is_empty() {
            return Ok(());
        }
        // One that is far from expiring is left alone, so that submitters of one id do not queue on its row.
        let insert = sqlx::query!(
            "INSERT INTO attachments (id, owner, is_result, sealed)
             SELECT DISTINCT ON (id) id, $3, false, sealed FROM unnest($1::uuid[], $2::bytea[]) AS new (id, sealed)
             WHERE (SELECT stored_at >= now() - make_interval(secs => $4) FROM attachments WHERE id = new.id) IS NOT TRUE
             ON CONFLICT (id) DO UPDATE SET stored_at = now()",
            &column(attachments, |(id, _)| *id),
            &column(attachments, |(_, sealed)| *sealed) as &[&[u8]],
            owner,
            UNUSED_RETENTION.as_secs_f64() / 2.0,
        );
        insert.execute(self.connection()).await.map(drop).step("storing attachments")
    }

    /// Each of `uses` is an attachment, and the pod or Job that names it. Gives the attachments that
    /// `owner` has stored, which are then kept.
    pub async fn use_attachments(
        &mut self,
        owner: &str,
        uses: &[(Uuid, Uuid)],
    ) -> Result<HashSet<Uuid>> {
        let mut found = HashSet::default();
        for uses in uses.chunks(ROWS_AT_ONCE) {
            // Only one that is about to expire is renewed, so that submitters of one id do not queue on its row.
            let ids = sqlx::query_scalar!(
                "WITH renewed AS (
                     UPDATE attachments SET stored_at = now()
                     WHERE id = ANY ($1) AND owner = $3 AND stored_at < now() - make_interval(secs => $4)
                 ), used AS (
                     INSERT INTO attachment_uses SELECT * FROM unnest($1::uuid[], $2::uuid[]) ON CONFLICT DO NOTHING
                 )
                 SELECT id FROM attachments WHERE id = ANY ($1) AND owner = $3 AND NOT is_result",
                &column(uses, |(attachment, _)| *attachment),
                &column(uses, |(_, workload)| *workload),
                owner,
                UNUSED_RETENTION.as_secs_f64() / 2.0,
            );
            found.extend(ids.fetch_all(self.connection()).await.step("using attachments")?);
        }
        Ok(found)
    }
}
