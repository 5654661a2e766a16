//! Keeps revoked tokens revoked through a restore, using the list that a gateway keeps on disk.

use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Step;
use crate::{ConfiguredToken, Ledger, Result, TokenDigest, tokens};

/// Changes whenever a token is revoked, or the database is restored.
#[derive(Clone, Debug, PartialEq)]
pub struct RevocationState {
    /// The same in every backup of this database.
    pub ledger: Uuid,
    pub is_restored: bool,
    count: i64,
    latest: Option<String>,
}

impl Ledger {
    pub async fn revocation_state(&self) -> Result<RevocationState> {
        sqlx::query_as!(
            RevocationState,
            r#"SELECT ledger, count AS "count!", latest,
                      (table_oid, server) <> (c.tableoid, (SELECT system_identifier FROM pg_control_system())) AS "is_restored!"
               FROM revocations_checked c, (SELECT count(*), max(at)::text AS latest FROM revocations) AS r"#,
        )
        .fetch_one(&self.pool)
        .await
        .step("looking for revocations")
    }

    /// Revokes the `remembered` tokens, and returns all revocations.
    ///
    /// After a restore, also ends every session and stores the `configured` tokens again. With
    /// nothing remembered, any other token may have been revoked, and is suspended.
    pub async fn merge_revocations(
        &self,
        remembered: Option<&[TokenDigest]>,
        configured: &[ConfiguredToken],
    ) -> Result<Vec<TokenDigest>> {
        let mut tx = self.pool.begin().await.step("beginning to check revocations")?;
        let is_restored = sqlx::query_scalar!(
            r#"SELECT (table_oid, server) <> (c.tableoid, (SELECT system_identifier FROM pg_control_system())) AS "is_restored!"
               FROM revocations_checked c FOR UPDATE"#,
        )
        .fetch_one(&mut *tx)
        .await
        .step("looking for a restore")?;
        if is_restored {
            recover_from_restore(&mut tx, remembered.is_none()).await?;
            tokens::configure(&mut tx, configured).await?;
        }
        let revoked = sqlx::query_scalar!(
            r#"WITH added AS (
                   INSERT INTO revocations SELECT unnest($1::bytea[]) ON CONFLICT DO NOTHING RETURNING sha256
               ), revoked AS (
                   UPDATE tokens SET revoked_at = now() WHERE revoked_at IS NULL AND sha256 IN (SELECT sha256 FROM added)
               )
               SELECT sha256 AS "digest!: TokenDigest" FROM revocations UNION ALL SELECT sha256 FROM added"#,
            remembered.unwrap_or_default() as _,
        )
        .fetch_all(&mut *tx)
        .await
        .step("merging revocations")?;
        tx.commit().await.step("committing revocations")?;
        Ok(revoked)
    }
}

async fn recover_from_restore(connection: &mut PgConnection, suspend_tokens: bool) -> Result<()> {
    let suspended = sqlx::query!(
        "WITH ended AS (DELETE FROM sessions), checked AS (
             UPDATE revocations_checked SET table_oid = tableoid, server = (SELECT system_identifier FROM pg_control_system())
         )
         UPDATE tokens SET is_suspended = true WHERE $1 AND revoked_at IS NULL",
        suspend_tokens,
    )
    .execute(connection)
    .await
    .step("distrusting restored tokens")?;
    if suspended.rows_affected() > 0 {
        tracing::warn!(
            "the database comes from a backup, and which tokens were revoked since is not known; all are suspended until `berth token resume`"
        );
    }
    Ok(())
}
