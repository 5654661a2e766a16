//! Connects to Postgres, and migrates the schema.

use std::time::Duration;

use berth_settings::Endpoint;
use futures_util::future::{BoxFuture, LocalBoxFuture};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, Executor, PgConnection, Row};

use crate::error::{Step, within};
use crate::{Error, Ledger, Result};

/// These are set once connected. A pooler refuses them as startup options, or drops them.
const SET_UP_SESSION: &str = concat!(
    // Accepted means durable, whatever the server's default is.
    "SET synchronous_commit = on;",
    // No lock outlives its owner: a replica that is cut off must not stall a queue.
    "SET lock_timeout = '2s';",
    "SET idle_in_transaction_session_timeout = '5s';",
    "SET tcp_keepalives_idle = 30;",
    // Tables grow a thousandfold within one apply, so a plan made for an empty one must not be kept.
    "SET plan_cache_mode = force_custom_plan;",
    "SET random_page_cost = 1.1;",
    "SET jit = off;",
    "SET extra_float_digits = 2",
);
const CONNECTIONS_MAX: u32 = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(2);
const BEGIN_TIMEOUT: Duration = Duration::from_secs(10);
/// A connection used this recently is trusted without a round trip.
const PING_AFTER_IDLE: Duration = Duration::from_millis(200);

/// Opens a connection outside the pool.
pub(crate) async fn open_session(options: &PgConnectOptions) -> sqlx::Result<PgConnection> {
    let mut connection = PgConnection::connect_with(options).await?;
    connection.execute(SET_UP_SESSION).await?;
    Ok(connection)
}

async fn backend_pid(connection: &mut PgConnection) -> sqlx::Result<i32> {
    connection.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
}

/// A pooler that shares a session between clients would lose its settings, and the migrator's lock.
/// A busy one may pass by chance.
async fn refuse_shared_sessions(options: &PgConnectOptions) -> sqlx::Result<()> {
    let connect = || PgConnection::connect_with(options);
    let (mut one, mut other) = futures_util::future::try_join(connect(), connect()).await?;
    let first = backend_pid(&mut one).await?;
    let is_shared =
        backend_pid(&mut other).await? == first || backend_pid(&mut one).await? != first;
    one.close().await?;
    other.close().await?;
    if is_shared {
        let why = "a pooler shares sessions between clients; give Berth pool_mode = session";
        return Err(sqlx::Error::Configuration(why.into()));
    }
    Ok(())
}

impl Ledger {
    /// Connects and brings the schema up to date. Any number of processes may do so at once.
    pub fn connect<'a>(endpoint: &'a Endpoint, name: &'a str) -> LocalBoxFuture<'a, Result<Self>> {
        // Boxed, so that no caller compiles the driver's handshake and the migrator again.
        // The migrator's future is not `Send`.
        Box::pin(Self::connect_and_migrate(endpoint, name))
    }

    async fn connect_and_migrate(endpoint: &Endpoint, name: &str) -> Result<Self> {
        let url = endpoint.url.expose();
        let is_postgres =
            ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        let mut options =
            url.parse::<PgConnectOptions>().ok().filter(|_| is_postgres).ok_or(Error::Url)?;
        if let Some(password) = &endpoint.password {
            options = options.password(password.expose());
        }
        let options =
            options.application_name(name).extra_float_digits(None).disable_statement_logging();

        // A separate connection, so that the migrator's lock cannot linger in the pool.
        let mut connection = within(CONNECT_TIMEOUT, async {
            refuse_shared_sessions(&options).await.step("connecting to Postgres")?;
            open_session(&options).await.step("connecting to Postgres")
        })
        .await?;
        sqlx::migrate!("../../migrations").run(&mut connection).await?;
        connection.close().await.step("closing a connection")?;

        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS_MAX)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .idle_timeout(Duration::from_secs(60))
            .after_connect(|connection, _| {
                Box::pin(async move { connection.execute(SET_UP_SESSION).await.map(drop) })
            })
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    Ok(metadata.idle_for < PING_AFTER_IDLE || connection.ping().await.is_ok())
                })
            })
            .connect_lazy_with(options);
        Ok(Self { pool })
    }

    /// A read-only transaction that sees one snapshot, and blocks nobody.
    pub(crate) async fn begin_reading(&self) -> Result<sqlx::PgTransaction<'static>> {
        let begin = self.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
        within(BEGIN_TIMEOUT, async {
            let mut tx = begin.await.step("beginning a read")?;
            // Waits out a restore before the snapshot is taken. An earlier snapshot would see the
            // restored tables as empty.
            let lock = sqlx::query("LOCK TABLE journal IN ACCESS SHARE MODE");
            lock.execute(&mut *tx).await.step("beginning a read")?;
            Ok(tx)
        })
        .await
    }

    pub fn is_reachable(&self) -> BoxFuture<'_, bool> {
        Box::pin(async move {
            within(ACQUIRE_TIMEOUT, async {
                sqlx::query_scalar!("SELECT 1").fetch_one(&self.pool).await.step("probing")
            })
            .await
            .is_ok()
        })
    }

    /// Closes each connection cleanly, so that Postgres does not log it as lost.
    pub async fn close(&self) {
        self.pool.close().await;
    }
}
