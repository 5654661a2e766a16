//! Detects that Postgres has gone silently, as when its machine dies and a standby takes over.
//!
//! Connections to the old server then give no error. sqlx sets no TCP timeouts, so a query on one
//! would hang for many minutes, or for ever.

use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use sqlx::{Connection, PgConnection, PgExecutor};
use tokio::time::sleep;

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const RECONNECT_EVERY: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// After this long the server may have dropped connections that this process still waits on.
const SILENCE_MAX: Duration = Duration::from_secs(30);

#[derive(PartialEq)]
struct Server {
    started_epoch_seconds: f64,
    install_id: String,
}

impl Ledger {
    /// Distinguishes this install from others on the same NATS. A standby has its primary's id, and
    /// a database that is filled from a dump has a new one.
    pub async fn install_id(&self) -> Result<String> {
        read_install_id(&self.pool).await.step("identifying the database")
    }

    /// Returns once Postgres answers as another install, or answers again after a silence that the
    /// pool's connections may not have survived.
    pub fn wait_for_failover(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            let (mut connection, mut server) = self.connect_probe().await;
            loop {
                sleep(PROBE_EVERY).await;
                let ping = within(PROBE_TIMEOUT, async { connection.ping().await.step("probing") });
                let Err(error) = ping.await else { continue };
                let silent_since = Instant::now();
                let previous = server;
                (connection, server) = self.connect_probe().await;
                let may_hang = matches!(error, Error::NoAnswer)
                    && (server != previous || silent_since.elapsed() > SILENCE_MAX);
                if may_hang || server.install_id != previous.install_id {
                    return;
                }
            }
        })
    }

    /// Opens a connection outside the pool, retrying until Postgres answers.
    async fn connect_probe(&self) -> (PgConnection, Server) {
        loop {
            match within(CONNECT_TIMEOUT, self.try_connect_probe()).await {
                Ok(connected) => return connected,
                Err(_) => sleep(RECONNECT_EVERY).await,
            }
        }
    }

    async fn try_connect_probe(&self) -> Result<(PgConnection, Server)> {
        let options = self.pool.connect_options();
        let mut connection = crate::connect::open_session(&options).await.step("probing")?;
        let started_epoch_seconds = sqlx::query_scalar!(
            r#"SELECT date_part('epoch', pg_postmaster_start_time()) AS "started!""#
        )
        .fetch_one(&mut connection)
        .await
        .step("probing")?;
        let install_id = read_install_id(&mut connection).await.step("probing")?;
        Ok((connection, Server { started_epoch_seconds, install_id }))
    }
}

async fn read_install_id(database: impl PgExecutor<'_>) -> sqlx::Result<String> {
    sqlx::query_scalar!(
        r#"SELECT left(md5(system_identifier || '/' || current_database()), 12) AS "id!" FROM pg_control_system()"#,
    )
    .fetch_one(database)
    .await
}
