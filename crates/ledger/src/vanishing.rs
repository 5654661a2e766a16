//! Noticing that Postgres has gone without a word, as when its machine dies and a standby takes over.
//!
//! The connections to it then give no error. sqlx sets no TCP timeouts, so whatever waits on one
//! would wait for many minutes, or for ever.

use std::time::{Duration, Instant};

use sqlx::{Connection, PgConnection};
use tokio::time::sleep;

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
const RECONNECT_EVERY: Duration = Duration::from_millis(250);
const CONNECT_WITHIN: Duration = Duration::from_secs(2);
/// After this long the server may have given up on connections that this side still waits on.
const SILENCE_MAX: Duration = Duration::from_secs(30);

const INSTALL: &str =
    "SELECT left(md5(system_identifier || '/' || current_database()), 12) FROM pg_control_system()";

#[derive(PartialEq)]
struct Server {
    /// In seconds since 1970.
    started: f64,
    install: String,
}

impl Ledger {
    /// What tells this install from others on its NATS. A standby has its primary's, and a database
    /// that is filled from a dump has its own.
    pub async fn install(&self) -> Result<String> {
        sqlx::query_scalar(INSTALL).fetch_one(&self.pool).await.step("identifying the database")
    }

    /// Returns once Postgres answers again as another install, or after a silence that this ledger's
    /// connections may not have survived.
    pub async fn until_connections_are_void(&self) {
        let (mut connection, mut server) = self.reach().await;
        loop {
            sleep(PROBE_EVERY).await;
            let ping = within(ANSWER_WITHIN, async { connection.ping().await.step("probing") });
            let Err(error) = ping.await else { continue };
            let (since, former) = (Instant::now(), server);
            (connection, server) = self.reach().await;
            let may_hang = matches!(error, Error::NoAnswer)
                && (server != former || since.elapsed() > SILENCE_MAX);
            if may_hang || server.install != former.install {
                return;
            }
        }
    }

    /// A connection outside the pool.
    async fn reach(&self) -> (PgConnection, Server) {
        loop {
            match within(CONNECT_WITHIN, self.try_to_reach()).await {
                Ok(reached) => return reached,
                Err(_) => sleep(RECONNECT_EVERY).await,
            }
        }
    }

    async fn try_to_reach(&self) -> Result<(PgConnection, Server)> {
        let options = self.pool.connect_options();
        let mut connection = PgConnection::connect_with(&options).await.step("probing")?;
        let started = sqlx::query_scalar("SELECT date_part('epoch', pg_postmaster_start_time())");
        let started = started.fetch_one(&mut connection).await.step("probing")?;
        let install =
            sqlx::query_scalar(INSTALL).fetch_one(&mut connection).await.step("probing")?;
        Ok((connection, Server { started, install }))
    }
}
