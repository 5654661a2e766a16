//! Keeps revoked tokens revoked through a restore, from what a gateway remembers of them.

use uuid::Uuid;

use crate::error::Step;
use crate::{ConfiguredToken, Ledger, Result, tokens};

/// The SHA-256 of a token's secret.
pub type TokenDigest = [u8; 32];

/// It changes whenever a token is revoked, or the database is restored.
#[derive(Clone, Debug, PartialEq, sqlx::FromRow)]
pub struct RevocationState {
    /// The same in every backup of this database.
    pub ledger: Uuid,
    pub is_restored: bool,
    count: i64,
    latest: Option<String>,
}

macro_rules! is_restored {
    () => {
        "(table_oid, server) <> (c.tableoid, (SELECT system_identifier FROM pg_control_system()))"
    };
}

impl Ledger {
    pub async fn revocation_state(&self) -> Result<RevocationState> {
        let state = sqlx::query_as(concat!(
            "SELECT ledger, count, latest, ",
            is_restored!(),
            " AS is_restored FROM revocations_checked c, (SELECT count(*), max(at)::text AS latest FROM revocations) AS r"
        ));
        state.fetch_one(&self.pool).await.step("looking for revocations")
    }

    /// Revokes what is `remembered` to have been revoked, and gives all revocations.
    ///
    /// After a restore it also ends every session, and stores the `configured` tokens again. If
    /// nothing is remembered then, any other token may have been revoked, and is suspended.
    pub async fn merge_revocations(
        &self,
        remembered: Option<&[TokenDigest]>,
        configured: &[ConfiguredToken],
    ) -> Result<Vec<TokenDigest>> {
        let mut tx = self.pool.begin().await.step("beginning to check revocations")?;
        let is_restored = sqlx::query_scalar(concat!(
            "SELECT ",
            is_restored!(),
            " FROM revocations_checked c FOR UPDATE"
        ));
        if is_restored.fetch_one(&mut *tx).await.step("looking for a restore")? {
            let distrust = sqlx::query(
                "WITH ended AS (DELETE FROM sessions), checked AS (
                     UPDATE revocations_checked SET table_oid = tableoid, server = (SELECT system_identifier FROM pg_control_system())
                 )
                 UPDATE tokens SET is_suspended = true WHERE $1 AND revoked_at IS NULL",
            );
            let distrust = distrust.bind(remembered.is_none()).execute(&mut *tx).await;
            if distrust.step("distrusting restored tokens")?.rows_affected() > 0 {
                tracing::warn!(
                    "the database comes from a backup, and which tokens were revoked since is not known; all are suspended until `berth token resume`"
                );
            }
            tokens::configure(&mut tx, configured).await?;
        }
        let all = sqlx::query_scalar(
            "WITH added AS (
                 INSERT INTO revocations SELECT unnest($1::bytea[]) ON CONFLICT DO NOTHING RETURNING sha256
             ), revoked AS (
                 UPDATE tokens SET revoked_at = now() WHERE revoked_at IS NULL AND sha256 IN (SELECT sha256 FROM added)
             )
             SELECT sha256 FROM revocations UNION ALL SELECT sha256 FROM added",
        );
        let all = all.bind(remembered.unwrap_or_default()).fetch_all(&mut *tx).await;
        let all = all.step("merging revocations")?;
        tx.commit().await.step("committing revocations").map(|()| all)
    }
}
