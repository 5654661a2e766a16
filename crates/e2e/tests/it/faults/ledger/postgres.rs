//! The real ledger, in a database that no service uses and whose `now()` is the simulation's clock.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use berth_device_registry::nodes;
pub use berth_ledger::ViewFeed as PostgresFeed;
use berth_ledger::{Committed, Content, Epoch, Error, LeaderRole, Ledger};
use berth_lifecycle::Command;
use berth_lifecycle::agent::LeaseTimeouts;
use berth_lifecycle::feed::Interest;
use berth_lifecycle::pod::JobUid;
use berth_model::access::Caller;
use berth_model::batch::Plan;
use berth_model::changes::Changes;
use berth_model::object::{Object, Spec};
use berth_model::pod::PodUid;
use berth_model::request::Publication;
use berth_model::run::Report;
use berth_model::time::Timestamp;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, PgPool, Row};
use uuid::Uuid;

use super::summary::{self, Summary};
use crate::support::cluster::Cluster;

pub const CALLER: &str = "test";
/// Must run before the migrations, since a column's default binds `now()` when it is created.
const CREATE_CLOCK: &str = "
    CREATE SCHEMA simulation;
    CREATE UNLOGGED TABLE simulation.clock AS SELECT 0::bigint AS millis;
    CREATE FUNCTION simulation.now() RETURNS timestamptz LANGUAGE sql STABLE
    RETURN (SELECT 'epoch'::timestamptz + millis * interval '1 millisecond' FROM simulation.clock);
    ALTER DATABASE simulation SET search_path = public, simulation, pg_catalog";

pub struct Postgres {
    pub clock: Timestamp,
    stored_clock: Cell<Timestamp>,
    ledger: Ledger,
    pool: PgPool,
    /// By the simulation's number for each.
    epochs: BTreeMap<i64, Epoch>,
    /// Only its Postgres server is used.
    cluster: Cluster,
}

impl Postgres {
    pub fn start() -> Self {
        let cluster = Cluster::start();
        let cluster_url = cluster.variable("BERTH_DATABASE_URL");
        let url = format!("{}/simulation", cluster_url.rsplit_once('/').unwrap().0);
        let (ledger, pool) = cluster.runtime.block_on(async {
            let server = PgPool::connect(&cluster_url).await.unwrap();
            sqlx::raw_sql("CREATE DATABASE simulation").execute(&server).await.unwrap();
            server.close().await;
            let pool = PgPool::connect(&url).await.unwrap();
            sqlx::raw_sql(CREATE_CLOCK).execute(&pool).await.unwrap();
            (Ledger::connect(&url.as_str().into(), CALLER).await.unwrap(), pool)
        });
        let clock = Timestamp::ZERO;
        Self {
            clock,
            stored_clock: Cell::new(clock),
            ledger,
            pool,
            epochs: BTreeMap::new(),
            cluster,
        }
    }

    fn query(&self, statement: &str) -> Vec<PgRow> {
        let rows = sqlx::raw_sql(AssertSqlSafe(statement)).fetch_all(&self.pool);
        self.cluster.runtime.block_on(rows).unwrap()
    }

    /// Runs a call of the ledger at the simulation's time.
    fn call<T>(&self, call: impl Future<Output = T>) -> T {
        if self.stored_clock.replace(self.clock) != self.clock {
            self.query(&format!("UPDATE simulation.clock SET millis = {}", self.clock.as_millis()));
        }
        self.cluster.runtime.block_on(call)
    }

    pub fn begin_term(&mut self, number: i64) {
        let role = LeaderRole::QueueBinding;
        let epoch = self.call(self.ledger.acquire_leadership(role, CALLER, Duration::ZERO, true));
        self.epochs.insert(number, epoch.unwrap().expect("nobody else leads"));
    }

    pub fn advance_epoch(&mut self, from: i64) {
        let advanced = self.call(self.ledger.advance_epoch(self.epochs[&from], CALLER));
        self.epochs.insert(from + 1, advanced.unwrap());
    }

    /// Stages and publishes the objects, as the gateway and the services would with no rules.
    pub fn apply(&self, objects: &[Object]) {
        let mut parts: BTreeMap<Content, Vec<&Object>> = BTreeMap::new();
        for object in objects {
            parts.entry(Content::of(object)).or_default().push(object);
        }
        let staging_id = Uuid::now_v7();
        for (part, (content, objects)) in (0..).zip(&parts) {
            let inventories =
                Vec::from_iter(objects.iter().filter_map(|object| match &object.spec {
                    Spec::Node(draft) => Some(draft.inventory()),
                    _ => None,
                }));
            let body = serde_json::to_vec(objects).unwrap();
            self.call(self.ledger.stage(staging_id, part, *content, &body)).unwrap();
            self.call(self.ledger.set_prepared(staging_id, part, &inventories)).unwrap();
        }
        let publication = Publication {
            caller: Caller::administrator(CALLER),
            request_id: staging_id,
            staging_id,
            parts: parts.len() as u32,
            documents: objects.last().map_or(0, |object| object.index + 1),
            is_dry_run: false,
        };
        self.call(berth_submission::publish(&self.ledger, publication)).unwrap().unwrap();
        // Postgres takes a loss from before a binding's creation to be an earlier binding's. Here no
        // name is reused, and the clock can jump back to before the creation.
        self.query("UPDATE objects SET created_at = 'epoch' WHERE kind = 'QueueBinding'");
    }

    pub fn run(&self, command: Command) {
        self.call(self.ledger.run(command)).unwrap();
    }

    pub fn run_due(&self) {
        self.call(self.ledger.run_due()).unwrap();
    }

    /// Gives, for each run of the report, whether it should go on.
    pub fn report(&self, node: &str, report: &Report) -> Vec<bool> {
        self.call(nodes::report(&self.ledger, node, CALLER, report)).unwrap().should_continue
    }

    pub fn renew_leases(&self, heartbeats: &[(String, Uuid)], timeouts: LeaseTimeouts) {
        self.call(nodes::renew_leases(&self.ledger, heartbeats, timeouts)).unwrap();
    }

    /// `None` if the epoch is stale.
    pub fn commit(&self, epoch: i64, plan: &Plan) -> Option<Committed> {
        match self.call(self.ledger.commit(self.epochs[&epoch], plan)) {
            Err(Error::Deposed) => None,
            committed => Some(committed.unwrap()),
        }
    }

    pub fn read(&self, feed: &mut Option<PostgresFeed>, interest: Interest) -> Changes {
        self.call(feed.get_or_insert_with(|| self.ledger.feed()).next(interest)).unwrap()
    }

    pub fn assert_audit_is_clean(&self) {
        let differences = self.call(self.ledger.audit(None)).unwrap().differences;
        assert!(differences.is_empty(), "{differences:#?}");
    }

    /// In ascending order.
    pub fn pod_uids(&self) -> Vec<PodUid> {
        self.query("SELECT uid FROM pods ORDER BY uid")
            .iter()
            .map(|row| PodUid(row.get(0)))
            .collect()
    }

    pub fn job_uid(&self, name: &str) -> Option<JobUid> {
        let rows =
            self.query(&format!("SELECT uid FROM objects WHERE kind = 'Job' AND name = '{name}'"));
        rows.first().map(|row| JobUid(row.get(0)))
    }

    pub fn node_id(&self, name: &str) -> Option<i64> {
        let rows = self.query(&format!("SELECT id FROM node_books WHERE name = '{name}'"));
        rows.first().map(|row| row.get(0))
    }

    /// The counterpart of [`summary::of_rows`].
    pub fn summary_of_rows(&self) -> Summary {
        let mut lines = Summary::new();
        for row in self.query("SELECT uid, name, attempt, outcome FROM pods") {
            lines.insert(summary::pod_line(row.get(0), row.get(1), row.get(2), row.get(3)));
        }
        for row in self.query("SELECT uid, progress::text FROM jobs") {
            lines.insert(summary::job_line(row.get(0), &serde_json::from_str(row.get(1)).unwrap()));
        }
        for row in self.query("SELECT node, state FROM agents") {
            lines.insert(summary::lease_line(row.get(0), row.get(1)));
        }
        lines
    }
}
