//! Keeps a service's view current: everything at first, and then only what was touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::{
    Binding, BindingKey, Changes, HashMap, HashSet, Lane, LaneId, NodeId, NodeSpec, NodeState,
    Outcome, PodUid, QueueState, QueuedPod, Stage,
};
use futures_util::TryStreamExt;
use sqlx::PgConnection;
use sqlx::{Row, postgres::PgRow};
use uuid::Uuid;

use crate::books::{column, read_nodes};
use crate::error::{Step, from_json, within};
use crate::journal::{self, PodsWanted, Position, Touched};
use crate::{Ledger, Result};

/// Pods asked for by UID in one statement. Past many times this, reading them all is cheaper.
const PODS_AT_ONCE: usize = 20_000;
/// Many times what reading the largest ledger afresh takes.
const READ_WITHIN: std::time::Duration = std::time::Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    /// Every node and queue that changed.
    Allocating,
    /// Pods, bindings, and the queues that were eased. The eased nodes too, if any pod waits for one.
    Queueing { nodes: bool },
}

pub struct Feed {
    ledger: Ledger,
    position: Option<Position>,
    known_transactions: Vec<i64>,
    /// To read again, whether or not the journal lists them.
    doubted: Touched,
    doubted_pods: Vec<Uuid>,
    /// A node's labels are large and rarely change, so they are read once for each generation.
    specs: HashMap<NodeId, (i64, Arc<NodeSpec>)>,
}

impl Ledger {
    pub fn feed(&self) -> Feed {
        Feed {
            ledger: self.clone(),
            position: None,
            known_transactions: Vec::new(),
            doubted: Touched::default(),
            doubted_pods: Vec::new(),
            specs: HashMap::default(),
        }
    }
}

impl Feed {
    /// The reader has already taken in this committed transaction.
    pub fn skip(&mut self, transaction: i64) {
        self.known_transactions.push(transaction);
    }

    pub fn doubt_books(
        &mut self,
        nodes: impl IntoIterator<Item = NodeId>,
        queues: impl IntoIterator<Item = String>,
    ) {
        self.doubted.nodes.extend(nodes);
        self.doubted.queues.extend(queues);
    }

    pub fn doubt_pods(&mut self, pods: impl IntoIterator<Item = PodUid>) {
        self.doubted_pods.extend(pods.into_iter().map(|uid| uid.0));
    }

    /// After an error, the next call covers the same ground.
    pub async fn next(&mut self, interest: Interest) -> Result<Changes> {
        within(READ_WITHIN, self.read(interest)).await
    }

    async fn read(&mut self, interest: Interest) -> Result<Changes> {
        let is_queueing = interest != Interest::Allocating;
        let wanted = if is_queueing { PodsWanted::All } else { PodsWanted::None };
        let unseen = journal::unseen(
            &self.ledger.pool,
            self.position.as_ref(),
            &self.known_transactions,
            wanted,
        )
        .await?;
        let (touched, mut pods) = (unseen.touched, unseen.pods);
        let reset = touched.everything;
        let mut changes = Changes {
            reset,
            turnover: touched.turnover,
            stirred: !unseen.is_empty,
            ..Changes::default()
        };

        let (mut nodes, mut queues) = match interest {
            Interest::Allocating => (touched.nodes, touched.queues),
            Interest::Queueing { nodes: true } => (touched.eased_nodes, touched.eased_queues),
            Interest::Queueing { nodes: false } => (BTreeSet::new(), touched.eased_queues),
        };
        nodes.extend(&self.doubted.nodes);
        queues.extend(self.doubted.queues.iter().cloned());
        pods.extend(&self.doubted_pods);

        if reset || !unseen.is_empty || !(nodes.is_empty() && queues.is_empty() && pods.is_empty())
        {
            let connection =
                &mut *self.ledger.pool.acquire().await.step("connecting to Postgres")?;
            if reset {
                self.specs.clear();
            }
            // Pods come first, so that whatever they refer to is at least as new as they are.
            if is_queueing {
                read_pods(connection, (!reset).then_some(&pods), &mut changes).await?;
                read_bindings(connection, (!reset).then_some(touched.bindings), &mut changes)
                    .await?;
            }
            read_queues(connection, (!reset).then_some(queues), &mut changes).await?;
            self.read_nodes(connection, (!reset || is_queueing).then_some(nodes), &mut changes)
                .await?;
        }
        self.position = Some(unseen.position);
        self.known_transactions.clear();
        (self.doubted, self.doubted_pods) = Default::default();
        Ok(changes)
    }

    async fn read_nodes(
        &mut self,
        connection: &mut PgConnection,
        ids: Option<BTreeSet<NodeId>>,
        changes: &mut Changes,
    ) -> Result<()> {
        if ids.as_ref().is_some_and(BTreeSet::is_empty) {
            return Ok(());
        }
        let wanted: Option<Vec<i64>> = ids.as_ref().map(|ids| ids.iter().map(|id| id.0).collect());
        let books = read_nodes(connection, wanted.as_deref()).await?;
        let restated = books.iter().filter(|(id, _, book)| {
            self.specs.get(id).is_none_or(|(known, _)| *known != book.generation)
        });
        let restated: HashMap<&str, (NodeId, i64)> =
            restated.map(|(id, name, book)| (name.as_str(), (*id, book.generation))).collect();
        if !restated.is_empty() {
            let specs = sqlx::query_as(
                "SELECT name, spec FROM objects WHERE kind = 'Node' AND namespace = '' AND name = ANY ($1)",
            );
            let specs = specs
                .bind(restated.keys().copied().collect::<Vec<_>>())
                .fetch_all(connection)
                .await;
            for (name, spec) in specs.step("reading nodes")? as Vec<(String, String)> {
                let (id, generation) = restated[name.as_str()];
                self.specs.insert(id, (generation, Arc::new(from_json(&spec)?)));
            }
        }
        let mut missing = ids.unwrap_or_default();
        for (id, _, book) in books {
            // A book with no spec belongs to a node that only facts have named.
            if let Some((_, spec)) = self.specs.get(&id) {
                missing.remove(&id);
                changes.nodes.push(NodeState { id, spec: spec.clone(), book });
            }
        }
        missing.iter().for_each(|id| drop(self.specs.remove(id)));
        changes.removed_nodes = missing.into_iter().collect();
        Ok(())
    }
}

async fn read_queues(
    connection: &mut PgConnection,
    names: Option<BTreeSet<String>>,
    changes: &mut Changes,
) -> Result<()> {
    if names.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let rows: Vec<(String, String, String)> = sqlx::query_as(
        "SELECT name, spec, used::text FROM objects JOIN queue_books USING (name)
         WHERE kind = 'Queue' AND namespace = '' AND ($1::text[] IS NULL OR name = ANY ($1))",
    )
    .bind(names.as_ref().map(|names| names.iter().map(String::as_str).collect::<Vec<_>>()))
    .fetch_all(connection)
    .await
    .step("reading queues")?;
    let mut missing = names.unwrap_or_default();
    for (name, spec, used) in rows {
        missing.remove(&name);
        changes.queues.push(QueueState { name, spec: from_json(&spec)?, used: from_json(&used)? });
    }
    changes.removed_queues = missing.into_iter().collect();
    Ok(())
}

async fn read_bindings(
    connection: &mut PgConnection,
    keys: Option<BTreeSet<BindingKey>>,
    changes: &mut Changes,
) -> Result<()> {
    if keys.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let wanted: Vec<&BindingKey> = keys.iter().flatten().collect();
    let rows: Vec<(String, String, String, Option<i32>, i32)> = sqlx::query_as(
        "SELECT namespace, name, spec, priority, coalesce((progress->>'succeeded')::int, 0)
         FROM (SELECT * FROM objects WHERE $1 AND kind = 'QueueBinding'
               UNION ALL SELECT o.* FROM unnest($2::text[], $3::text[]) AS wanted (namespace, name)
               JOIN objects o ON o.kind = 'QueueBinding' AND o.namespace = wanted.namespace AND o.name = wanted.name) AS b
         LEFT JOIN jobs ON jobs.uid = b.owner",
    )
    .bind(keys.is_none())
    .bind(column(&wanted, |key| key.namespace.as_str()))
    .bind(column(&wanted, |key| key.name.as_str()))
    .fetch_all(connection)
    .await
    .step("reading bindings")?;
    let mut missing = keys.unwrap_or_default();
    for (namespace, name, spec, priority, succeeded) in rows {
        let key = BindingKey { namespace, name };
        missing.remove(&key);
        changes.bindings.push(Binding {
            key,
            spec: from_json(&spec)?,
            priority,
            job_succeeded: succeeded as u32,
        });
    }
    changes.removed_bindings = missing.into_iter().collect();
    Ok(())
}

/// Only the pods that matter to a queue: those that wait, and the members of gangs.
async fn read_pods(
    connection: &mut PgConnection,
    uids: Option<&Vec<Uuid>>,
    changes: &mut Changes,
) -> Result<()> {
    let mut lanes = HashMap::default();
    let chunks: Vec<Option<&[Uuid]>> =
        uids.map_or(vec![None], |uids| uids.chunks(PODS_AT_ONCE).map(Some).collect());
    for chunk in chunks {
        let mut rows = sqlx::query(
            "SELECT uid, lane, namespace, p.queue, binding, shape, priority, arrival, outcome, c.pod IS NOT NULL
             FROM pods p LEFT JOIN claims c ON c.pod = p.uid
             WHERE ($1::uuid[] IS NULL OR uid = ANY ($1)) AND (binding IS NOT NULL OR (outcome IS NULL AND c.pod IS NULL))",
        )
        .bind(chunk)
        .fetch(&mut *connection);
        while let Some(row) = rows.try_next().await.step("reading pods")? {
            changes.pods.push(queued_pod(&row, &mut lanes)?);
        }
    }
    let found: HashSet<PodUid> = changes.pods.iter().map(|pod| pod.uid).collect();
    changes.removed_pods = uids
        .into_iter()
        .flatten()
        .map(|uid| PodUid(*uid))
        .filter(|uid| !found.contains(uid))
        .collect();
    Ok(())
}

fn queued_pod(row: &PgRow, lanes: &mut HashMap<LaneId, Arc<Lane>>) -> Result<QueuedPod> {
    let id = LaneId(row.get(1));
    let lane = match lanes.get(&id) {
        Some(lane) => lane.clone(),
        None => {
            let lane = Lane {
                id,
                namespace: row.get(2),
                queue: row.get(3),
                binding: row.get(4),
                shape: from_json(row.get(5))?,
            };
            lanes.entry(id).or_insert(Arc::new(lane)).clone()
        }
    };
    let stage = match (row.get::<Option<&str>, _>(8).and_then(Outcome::of_phase), row.get(9)) {
        (Some(outcome), _) => Stage::Finished(outcome),
        (None, true) => Stage::Placed,
        (None, false) => Stage::Waiting,
    };
    Ok(QueuedPod {
        uid: PodUid(row.get(0)),
        lane,
        priority: row.get(6),
        arrival: row.get(7),
        stage,
    })
}
