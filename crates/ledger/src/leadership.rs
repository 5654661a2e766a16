//! Leader leases. A lease only says when another replica may take over. A deposed leader is made
//! harmless by the epoch, which each of its writes checks.

use std::time::Duration;

use berth_model::time::Timestamp;
use sqlx::PgConnection;

use crate::error::{Step, within};
use crate::sql::timestamp;
use crate::{Error, Ledger, Result};

/// Just longer than the lock timeout.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

/// Agents take about a second to notice a restore and to report the pods missing from the backup.
const PAUSE_AFTER_RESTORE: Duration = Duration::from_secs(5);

/// A fencing token. It rises with each new leader, and with each batch that a leader gives up on.
/// No epoch is ever reused, even by a database restored from a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(pub i64);

/// A service that elects a leader. Each has a table of one row for its lease.
#[derive(Clone, Copy)]
pub enum LeaderRole {
    /// A restore ends this leader's term: `table_oid` then no longer matches.
    QueueBinding,
    KubeBridge,
}

impl Ledger {
    /// Begins a new term if the lease has expired. With `reclaim`, also if `holder` already has the
    /// lease, so that a restarted process need not wait for its previous one.
    pub async fn acquire_leadership(
        &self,
        role: LeaderRole,
        holder: &str,
        lease: Duration,
        reclaim: bool,
    ) -> Result<Option<Epoch>> {
        let query = match role {
            LeaderRole::QueueBinding => {
                self.pause_if_restored().await?;
                sqlx::query_scalar!(
                    "UPDATE leadership SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
                         holder = $1, expires_at = now() + make_interval(secs => $2)
                     WHERE (expires_at < now() OR ($3 AND holder = $1)) AND table_oid = tableoid RETURNING epoch",
                    holder,
                    lease.as_secs_f64(),
                    reclaim,
                )
            }
            LeaderRole::KubeBridge => sqlx::query_scalar!(
                "UPDATE bridge SET epoch = greatest(epoch + 1, (extract(epoch FROM now()) * 1e6)::bigint),
                     holder = $1, expires_at = now() + make_interval(secs => $2)
                 WHERE expires_at < now() OR ($3 AND holder = $1) RETURNING epoch",
                holder,
                lease.as_secs_f64(),
                reclaim,
            ),
        };
        let acquire = async { query.fetch_optional(&self.pool).await.step("taking a lease") };
        Ok(within(QUERY_TIMEOUT, acquire).await?.map(Epoch))
    }

    /// A pod that is waiting in a backup may be running by now. Nobody leads until the agents have
    /// had time to report, or the pod would be placed twice.
    async fn pause_if_restored(&self) -> Result<()> {
        let query = sqlx::query!(
            "UPDATE leadership SET table_oid = tableoid, epoch = epoch + 1, holder = 'nobody, after a restore',
                 expires_at = now() + make_interval(secs => $1::float8 * EXISTS (SELECT FROM agents)::int)
             WHERE table_oid <> tableoid",
            PAUSE_AFTER_RESTORE.as_secs_f64(),
        );
        let pause = async { query.execute(&self.pool).await.step("looking for a restore") };
        if within(QUERY_TIMEOUT, pause).await?.rows_affected() > 0 {
            tracing::warn!("the database has been restored from a backup");
        }
        Ok(())
    }

    /// Raises queue-binding's epoch by one, once the commits in progress have ended. Safe to
    /// repeat. A later term's epoch is a time in microseconds, and so is far higher.
    pub async fn advance_epoch(&self, Epoch(epoch): Epoch, holder: &str) -> Result<Epoch> {
        let query = sqlx::query!(
            "UPDATE leadership SET epoch = $1 + 1
             WHERE epoch IN ($1::bigint, $1 + 1) AND holder = $2 AND table_oid = tableoid",
            epoch,
            holder,
        );
        let advance = async { query.execute(&self.pool).await.step("fencing off a batch") };
        let advanced = within(QUERY_TIMEOUT, advance).await?;
        if advanced.rows_affected() == 1 { Ok(Epoch(epoch + 1)) } else { Err(Error::Deposed) }
    }

    /// A lease of zero resigns. Only kube-bridge's `notes` are stored, for `berth status`.
    pub async fn renew_leadership(
        &self,
        role: LeaderRole,
        epoch: Epoch,
        lease: Duration,
        notes: &[String],
    ) -> Result<()> {
        let query = match role {
            LeaderRole::QueueBinding => sqlx::query!(
                "UPDATE leadership SET expires_at = now() + make_interval(secs => $2)
                 WHERE epoch = $1 AND table_oid = tableoid",
                epoch.0,
                lease.as_secs_f64(),
            ),
            LeaderRole::KubeBridge => sqlx::query!(
                "UPDATE bridge SET expires_at = now() + make_interval(secs => $2), notes = $3 WHERE epoch = $1",
                epoch.0,
                lease.as_secs_f64(),
                notes,
            ),
        };
        let renew = async { query.execute(&self.pool).await.step("renewing a lease") };
        let renewed = within(QUERY_TIMEOUT, renew).await?;
        if renewed.rows_affected() == 1 { Ok(()) } else { Err(Error::Deposed) }
    }
}

impl LeaderRole {
    /// Fails unless `epoch` is current, and keeps it current until the transaction ends. Gives the
    /// transaction's time, which saves a commit a round trip.
    pub(crate) async fn check_epoch(
        self,
        connection: &mut PgConnection,
        epoch: Epoch,
    ) -> Result<Timestamp> {
        let query = match self {
            Self::QueueBinding => sqlx::query_scalar!(
                r#"SELECT epoch_millis(now()) AS "now!" FROM leadership WHERE epoch = $1 AND table_oid = tableoid FOR KEY SHARE"#,
                epoch.0,
            ),
            Self::KubeBridge => sqlx::query_scalar!(
                r#"SELECT epoch_millis(now()) AS "now!" FROM bridge WHERE epoch = $1 FOR KEY SHARE"#,
                epoch.0,
            ),
        };
        let now = query.fetch_optional(connection).await.step("checking the epoch")?;
        now.map(timestamp).ok_or(Error::Deposed)
    }
}

/// As [`LeaderRole::check_epoch`] for queue-binding, but with a lock that waits for every commit in
/// progress, and that later commits wait for.
pub(crate) async fn lock_out_other_commits(
    connection: &mut PgConnection,
    epoch: Epoch,
) -> Result<Timestamp> {
    let query = sqlx::query_scalar!(
        r#"SELECT epoch_millis(now()) AS "now!" FROM leadership WHERE epoch = $1 AND table_oid = tableoid FOR UPDATE"#,
        epoch.0,
    );
    let now = query.fetch_optional(connection).await.step("waiting for other commits")?;
    now.map(timestamp).ok_or(Error::Deposed)
}
