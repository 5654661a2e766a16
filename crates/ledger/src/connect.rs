//! Connecting and migrating.

use std::time::Duration;

use berth_settings::Endpoint;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection};

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

const SESSION: [(&str, &str); 7] = [
    // Accepted means durable, whatever the server's default is.
    ("synchronous_commit", "on"),
    // No lock outlives its owner: a replica that is cut off must not stall a queue.
    ("lock_timeout", "2s"),
    ("idle_in_transaction_session_timeout", "5s"),
    ("tcp_keepalives_idle", "30"),
    // Tables grow a thousandfold within one apply, so a plan made for an empty one must not be kept.
    ("plan_cache_mode", "force_custom_plan"),
    ("random_page_cost", "1.1"),
    ("jit", "off"),
];
const CONNECTIONS_MAX: u32 = 10;
const CONNECT_WITHIN: Duration = Duration::from_secs(10);
const ACQUIRE_WITHIN: Duration = Duration::from_secs(2);
/// A connection used this recently is trusted without a round trip.
const TRUSTED_FOR: Duration = Duration::from_millis(200);

impl Ledger {
    /// Connects and brings the schema up to date. Any number of processes may do so at once.
    pub async fn connect(endpoint: &Endpoint, name: &str) -> Result<Self> {
        let url = endpoint.url.expose();
        let is_postgres =
            ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        let mut options =
            url.parse::<PgConnectOptions>().ok().filter(|_| is_postgres).ok_or(Error::Url)?;
        if let Some(password) = &endpoint.password {
            options = options.password(password.expose());
        }
        let options = options.application_name(name).options(SESSION).disable_statement_logging();

        // On a connection of its own, so that the migrator's lock cannot linger in the pool.
        let mut connection = within(CONNECT_WITHIN, async {
            PgConnection::connect_with(&options).await.step("connecting to Postgres")
        })
        .await?;
        sqlx::migrate!("../../migrations").run(&mut connection).await?;
        connection.close().await.step("closing a connection")?;

        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS_MAX)
            .acquire_timeout(ACQUIRE_WITHIN)
            .idle_timeout(Duration::from_secs(60))
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    Ok(metadata.idle_for < TRUSTED_FOR || connection.ping().await.is_ok())
                })
            })
            .connect_lazy_with(options);
        Ok(Self { pool })
    }

    pub async fn is_reachable(&self) -> bool {
        within(ACQUIRE_WITHIN, async {
            sqlx::query("SELECT").execute(&self.pool).await.step("probing")
        })
        .await
        .is_ok()
    }

    /// Says goodbye, so that Postgres does not log each connection as lost.
    pub async fn close(&self) {
        self.pool.close().await;
    }
}
