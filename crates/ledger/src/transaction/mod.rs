//! A write transaction. Each command is: lock, load, `transition`, store.
//!
//! Locks are taken in one order: a plugin's lease, leadership, the catalog, agents, pods, Jobs,
//! queues' usage, nodes' usage, the plan version.

mod commands;
mod heartbeats;
mod load;
mod objects;
mod publishing;
mod resize;
mod store;

use berth_lifecycle::journal::{JournalEntry, Touched};
use berth_lifecycle::{Command, Delta, FollowUps, IdSource, State, transition};
use berth_model::allocation::AllocationId;
use berth_model::node::Inventory;
use berth_model::pod::PodUid;
use berth_model::queue::QueueSpec;
use berth_model::time::Timestamp;
use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{PgConnection, Postgres};
use uuid::Uuid;

pub use self::commands::{Committed, ExclusiveCommit, Started};
pub use self::heartbeats::{AgentLease, HeartbeatSummary};
use self::load::Loaded;
pub use self::publishing::{QueueUsers, StagedParts, StoredObject, StoredPod};
pub use self::resize::RunningPod;
use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::sql::{timestamp, use_generic_plans};
use crate::{Epoch, LeaderRole, Ledger, Result, journal, requests};

/// The key of the catalog's advisory lock ("berthref" in ASCII).
const CATALOG_LOCK: i64 = 0x6265_7274_6872_6566;
const BEGIN_SMALL: &str = concat!("BEGIN; SET LOCAL lock_timeout = '50ms'; ", use_generic_plans!());

/// The advisory lock on the catalog: the objects that others refer to, such as queues and nodes.
#[derive(Clone, Copy)]
pub enum CatalogLock {
    /// For a write that refers to such objects, so that none is deleted meanwhile.
    Shared,
    /// For a write that changes or deletes one.
    Exclusive,
}

/// Dropping it rolls it back.
pub struct Transaction {
    tx: sqlx::Transaction<'static, Postgres>,
    /// The database's time when the transaction began, once that has been read.
    now: Option<Timestamp>,
    ids: IdSource,
    before_commit: BeforeCommit,
}

/// What is left to do before the commit.
#[derive(Default)]
struct BeforeCommit {
    follow_ups: FollowUps,
    journal: JournalEntry,
    /// Watches must wake, even if the journal entry names nothing.
    has_changed_objects: bool,
    deletes_unused_queue_usage: bool,
}

/// A version 7 UUID, whose low bits are clear so that a transaction can count up from it.
fn first_id() -> Uuid {
    Uuid::from_u128(Uuid::now_v7().as_u128() & !0xff_ffff)
}

impl Ledger {
    pub async fn begin(&self, lock: CatalogLock) -> Result<Transaction> {
        let mut tx = self.begin_unlocked().await?;
        tx.lock_catalog(lock).await?;
        Ok(tx)
    }

    /// For a write that first looks for its earlier response, and only then locks the catalog.
    pub async fn begin_unlocked(&self) -> Result<Transaction> {
        Ok(Transaction::new(self.pool.begin().await.step("beginning a write")?))
    }

    /// For a write of a few rows by their keys, which fails rather than wait long for a lock.
    pub async fn begin_small(&self) -> Result<Transaction> {
        let mut tx =
            Transaction::new(self.pool.begin_with(BEGIN_SMALL).await.step("beginning a write")?);
        tx.lock_catalog(CatalogLock::Shared).await?;
        Ok(tx)
    }
}

impl Transaction {
    fn new(tx: sqlx::Transaction<'static, Postgres>) -> Self {
        Self {
            tx,
            now: None,
            ids: IdSource {
                next_pod: PodUid(first_id()),
                next_allocation: AllocationId(first_id()),
            },
            before_commit: BeforeCommit::default(),
        }
    }

    pub(crate) fn connection(&mut self) -> &mut PgConnection {
        &mut self.tx
    }

    /// Keeps `epoch` current until the transaction ends, or fails if another leader has begun.
    pub async fn check_epoch(&mut self, role: LeaderRole, epoch: Epoch) -> Result<()> {
        self.now = Some(role.check_epoch(self.connection(), epoch).await?);
        Ok(())
    }

    pub async fn lock_catalog(&mut self, lock: CatalogLock) -> Result<()> {
        let now = sqlx::query_scalar!(
            r#"SELECT epoch_millis(now()) AS "now!" FROM (
                   SELECT CASE WHEN $2 THEN pg_advisory_xact_lock($1) ELSE pg_advisory_xact_lock_shared($1) END OFFSET 0
               ) AS locked"#,
            CATALOG_LOCK,
            matches!(lock, CatalogLock::Exclusive),
        );
        let now = now.fetch_one(self.connection()).await.step("waiting for other writes")?;
        self.now = Some(timestamp(now));
        Ok(())
    }

    fn now(&self) -> Timestamp {
        self.now.expect("a command comes after the catalog is locked or an epoch is checked")
    }

    /// Runs one command. Its follow-ups run before the commit.
    pub async fn run(&mut self, command: Command<'_>) -> Result<Delta> {
        Ok(self.run_on_rows(command).await?.1)
    }

    /// Also gives the rows as they were. Boxed, so that callers do not compile all of this again.
    fn run_on_rows<'a>(
        &'a mut self,
        command: Command<'a>,
    ) -> BoxFuture<'a, Result<(Loaded, Delta)>> {
        Box::pin(async move {
            let now = self.now();
            let mut loaded = load::rows_for(&mut self.tx, &command).await?;
            loaded.state.ids = self.ids;
            let mut delta = transition(&loaded.state, command, now)?;
            self.ids = delta.ids;
            self.record_in_journal(&loaded.state, &mut delta);
            store::delta(&mut self.tx, &mut loaded, &mut delta, now).await?;
            Ok((loaded, delta))
        })
    }

    fn record_in_journal(&mut self, before: &State, delta: &mut Delta) {
        self.before_commit.journal.add(before, delta);
        self.before_commit.follow_ups.append(std::mem::take(&mut delta.follow_ups));
    }

    /// Runs the follow-ups that create or end pods now, for a caller that must see their results.
    pub async fn run_follow_ups_for_pods(&mut self) -> Result<()> {
        while let Some(command) = self.before_commit.follow_ups.pop_for_pods() {
            self.run(command).await?;
        }
        Ok(())
    }

    /// For a node whose spec has been stored. With no inventory, it keeps the one that it has.
    pub fn update_node(&mut self, name: &str, inventory: Option<Inventory>) {
        self.before_commit.follow_ups.usage.nodes.push((name.to_owned(), inventory));
    }

    /// For a queue whose spec has been stored, or with the default spec for one that was deleted.
    pub fn update_queue(&mut self, name: &str, spec: QueueSpec) {
        self.before_commit.follow_ups.usage.queues.push((name.to_owned(), spec));
    }

    /// For changes to bindings and rules, which no command makes.
    pub fn touched(&mut self) -> &mut Touched {
        &mut self.before_commit.journal.touched
    }

    /// Has the usage rows with no queue and no pod deleted at the end. The transaction must be one
    /// that has the exclusive catalog lock, so that no other has made a row that it has yet to lock.
    pub fn delete_unused_queue_usage(&mut self) {
        self.before_commit.deletes_unused_queue_usage = true;
    }

    /// Adds `events` to the audit log.
    pub async fn log_changes(&mut self, actor: &str, events: &[AuditEvent]) -> Result<()> {
        audit_log::record(self.connection(), actor, events).await
    }

    /// The response to an earlier attempt at this request. Without one, the transaction must store
    /// its own, or roll back.
    pub async fn earlier_response<T: DeserializeOwned>(
        &mut self,
        id: Option<Uuid>,
    ) -> Result<Option<T>> {
        requests::earlier_response(self.connection(), id).await
    }

    pub async fn store_response(
        &mut self,
        id: Option<Uuid>,
        response: &impl Serialize,
    ) -> Result<()> {
        requests::store_response(self.connection(), id, response).await
    }

    /// For a write that has not looked for an earlier response. If there is one, this gives false,
    /// and the transaction must roll back.
    pub async fn store_first_response(
        &mut self,
        id: Uuid,
        response: &impl Serialize,
    ) -> Result<bool> {
        requests::store_first_response(self.connection(), id, response).await
    }

    /// Runs the follow-ups, and writes the journal entry. Gives the transaction's id, if it has one.
    pub fn finish(&mut self) -> BoxFuture<'_, Result<Option<i64>>> {
        Box::pin(async move {
            while let Some(command) = self.before_commit.follow_ups.pop() {
                self.run(command).await?;
            }
            let before_commit = std::mem::take(&mut self.before_commit);
            if before_commit.deletes_unused_queue_usage {
                store::delete_unused_queue_usage(self.connection()).await?;
            }
            if before_commit.journal.is_empty() && !before_commit.has_changed_objects {
                return Ok(None);
            }
            journal::write(self.connection(), &before_commit.journal).await.map(Some)
        })
    }

    /// After an error it is unknown whether the transaction was committed.
    pub async fn commit(mut self) -> Result<()> {
        self.finish().await?;
        self.tx.commit().await.step("committing a write")
    }

    pub async fn rollback(self) -> Result<()> {
        self.tx.rollback().await.step("rolling back")
    }

    /// Marks the point that [`Self::rollback_to_savepoint`] goes back to. No command may come before it.
    pub async fn savepoint(&mut self) -> Result<()> {
        let savepoint = sqlx::query("SAVEPOINT attempt").execute(self.connection());
        savepoint.await.map(drop).step("setting a savepoint")
    }

    pub async fn rollback_to_savepoint(&mut self) -> Result<()> {
        self.before_commit = BeforeCommit::default();
        let rollback = sqlx::query("ROLLBACK TO SAVEPOINT attempt").execute(self.connection());
        rollback.await.map(drop).step("rolling back")
    }
}
