//! What each transaction touched, and how a reader finds the entries that it has not seen.
//!
//! A sequence number is not commit order, so the cursor is a snapshot: an entry is new if that
//! snapshot could not see its transaction.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_model::changes::Churn;
use berth_model::inter_pod::ChangedPods;
use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::queue::BindingKey;
use berth_model::time::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgExecutor};
use uuid::Uuid;

use crate::Result;
use crate::error::{Step, from_json, to_json, within};

/// How long entries are kept. A reader that has been away for half of it reads everything afresh.
pub const KEPT_FOR: Duration = Duration::from_secs(600);
const READ_WITHIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Touched {
    pub everything: bool,
    pub nodes: BTreeSet<NodeId>,
    /// Those of `nodes` that may now take more.
    #[serde(rename = "eased_nodes")]
    pub freed_nodes: BTreeSet<NodeId>,
    /// Their books are as they were, but some pod on each has been told to stop, or interrupted.
    pub evicting_nodes: BTreeSet<NodeId>,
    pub queues: BTreeSet<String>,
    #[serde(rename = "eased_queues")]
    pub freed_queues: BTreeSet<String>,
    pub bindings: BTreeSet<BindingKey>,
    pub holds: BTreeSet<PodUid>,
    /// Nodes came, went or were restated.
    pub inventory: bool,
    /// Among the entry's pods are some whose claims changed.
    pub claims: bool,
    pub rules: bool,
    /// Among the entry's pods are some that were added or edited.
    pub pod_labels: bool,
    #[serde(rename = "turnover")]
    pub churn: Churn,
    #[serde(skip_serializing_if = "Neighbours::is_empty")]
    pub neighbours: ChangedPods,
}

impl Touched {
    fn absorb(&mut self, other: Self) {
        self.everything |= other.everything;
        self.nodes.extend(other.nodes);
        self.freed_nodes.extend(other.freed_nodes);
        self.evicting_nodes.extend(other.evicting_nodes);
        self.queues.extend(other.queues);
        self.freed_queues.extend(other.freed_queues);
        self.bindings.extend(other.bindings);
        self.holds.extend(other.holds);
        self.inventory |= other.inventory;
        self.rules |= other.rules;
        self.neighbours.absorb(&other.neighbours);
        self.pod_labels |= other.pod_labels;
        self.churn.started += other.churn.started;
        self.churn.ended += other.churn.ended;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub touched: Touched,
    pub pods: Vec<Uuid>,
    /// How the tallies changed: of waiting pods, finished pods, nodes and cards.
    pub pending: i64,
    pub finished: i64,
    pub nodes: i64,
    pub gpus: i64,
}

impl Entry {
    /// Comes last in a write. Gives the transaction's id, which only an entry restored from another
    /// server's dump can already have.
    pub async fn write(&self, connection: &mut PgConnection) -> Result<i64> {
        sqlx::query_scalar(
            "WITH counted AS (
                 UPDATE tallies SET pending = pending + $3, finished = finished + $4, nodes = nodes + $5, gpus = gpus + $6
                 WHERE shard = pg_backend_pid() % 16 AND ($3, $4, $5, $6) <> (0, 0, 0, 0)
             )
             INSERT INTO journal (touched, pods) VALUES ($1, $2)
             ON CONFLICT (xid) DO UPDATE SET at = excluded.at, touched = excluded.touched, pods = excluded.pods
             RETURNING xid::text::bigint",
        )
        .bind(to_json(&self.touched))
        .bind(&self.pods)
        .bind(self.pending)
        .bind(self.finished)
        .bind(self.nodes)
        .bind(self.gpus)
        .fetch_one(connection)
        .await
        .step("writing the journal")
    }
}

/// Whose pods a reader wants listed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PodsWanted {
    None,
    AddedOrEdited,
    WithChangedClaims,
    All,
}

#[derive(Clone, Debug)]
pub struct Position {
    snapshot: String,
    /// Differs after a restart, a failover or a restore, any of which may have taken history back.
    incarnation: String,
    seconds: f64,
}

impl Position {
    /// By the database's clock.
    pub fn time(&self) -> Millis {
        (self.seconds * 1000.0).round() as Millis
    }
}

pub struct Unseen {
    pub touched: Touched,
    pub pods: Vec<Uuid>,
    pub is_empty: bool,
    /// Where to go on from, once what was touched has been read.
    pub position: Position,
}

/// The entries after `position`, but for the transactions in `known`.
pub async fn unseen(
    database: impl PgExecutor<'_>,
    position: Option<&Position>,
    known: &[i64],
    pods: PodsWanted,
) -> Result<Unseen> {
    type Row = (String, String, f64, Option<String>, Option<Vec<Uuid>>);
    let rows = sqlx::query_as(
        "SELECT pg_current_snapshot()::text,
                extract(epoch FROM pg_postmaster_start_time()) || '/' || 'journal'::regclass::oid,
                extract(epoch FROM now())::float8, touched, CASE WHEN $3 THEN pods END
         FROM (SELECT) AS always LEFT JOIN journal
           ON (xid >= pg_snapshot_xmax($1::pg_snapshot) OR xid = ANY (ARRAY(SELECT pg_snapshot_xip($1::pg_snapshot))))
          AND xid < pg_snapshot_xmax(pg_current_snapshot()) AND xid::text::bigint <> ALL ($2)",
    )
    .bind(position.map(|position| &position.snapshot))
    .bind(known)
    .bind(pods != PodsWanted::None)
    .fetch_all(database);
    let rows: Vec<Row> =
        within(READ_WITHIN, async { rows.await.step("reading the journal") }).await?;

    let (snapshot, incarnation, seconds, ..) = &rows[0];
    let now = Position {
        snapshot: snapshot.clone(),
        incarnation: incarnation.clone(),
        seconds: *seconds,
    };
    let can_go_on = position.is_some_and(|before| {
        before.incarnation == now.incarnation
            && (now.seconds - before.seconds).abs() < KEPT_FOR.as_secs_f64() / 2.0
    });
    let touched = Touched { everything: !can_go_on, ..Touched::default() };
    let mut unseen = Unseen { touched, pods: Vec::new(), is_empty: can_go_on, position: now };
    for (.., touched, listed) in rows {
        let Some(touched) = touched else { continue };
        let touched: Touched = from_json(&touched)?;
        let is_wanted = match pods {
            PodsWanted::WithChangedClaims => touched.claims,
            _ => pods == PodsWanted::All || touched.pod_labels,
        };
        if is_wanted {
            unseen.pods.extend(listed.into_iter().flatten());
        }
        unseen.touched.absorb(touched);
        unseen.is_empty = false;
    }
    unseen.pods.sort_unstable();
    unseen.pods.dedup();
    Ok(unseen)
}
