//! Keeps a service's view current: everything at first, and then only what was touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::changes::{Changes, NodeState};
use berth_model::node::{NodeId, NodeSpec};
use berth_model::pod::PodUid;
use berth_model::{HashMap, HashSet};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::books::{read_capacity, read_nodes};
use crate::error::{Step, from_json, within};
use crate::journal::{self, PodsWanted, Position, Touched};
use crate::reading::{PODS_AT_ONCE, read_bindings, read_pods, read_queues};
use crate::{Ledger, Result, claims, holds};

const BEGIN_WITHIN: std::time::Duration = std::time::Duration::from_secs(10);
/// Many times what reading the largest ledger afresh takes.
const READ_WITHIN: std::time::Duration = std::time::Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interest {
    /// Every node and queue that changed.
    Counting,
    /// Those, and bindings, claims and holds.
    Allocating,
    /// Pods, bindings, queues and holds. The eased nodes too, if any pod waits for one.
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
    /// A transaction that sees one moment, and blocks nobody.
    pub(crate) async fn begin_reading(&self) -> Result<sqlx::Transaction<'static, sqlx::Postgres>> {
        let begin = self.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY");
        within(BEGIN_WITHIN, async {
            let mut tx = begin.await.step("beginning a read")?;
            // Before the moment is fixed: seen from before a restore, its new tables are empty.
            let lock = sqlx::query("LOCK TABLE journal IN ACCESS SHARE MODE");
            lock.execute(&mut *tx).await.step("beginning a read")?;
            Ok(tx)
        })
        .await
    }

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

    /// The edition too, even with none named.
    pub fn doubt_holds(&mut self, holds: impl IntoIterator<Item = PodUid>) {
        self.doubted.holds.extend(holds);
        self.doubted.claims = true;
    }

    /// After an error, the next call covers the same ground.
    pub async fn next(&mut self, interest: Interest) -> Result<Changes> {
        within(READ_WITHIN, self.read(interest)).await
    }

    /// All of it is of one moment, so that claims, holds and books agree.
    async fn read(&mut self, interest: Interest) -> Result<Changes> {
        let mut tx = self.ledger.begin_reading().await?;
        let wanted = match interest {
            Interest::Counting => PodsWanted::None,
            Interest::Allocating => PodsWanted::WithChangedClaims,
            Interest::Queueing { .. } => PodsWanted::All,
        };
        let unseen =
            journal::unseen(&mut *tx, self.position.as_ref(), &self.known_transactions, wanted)
                .await?;
        let (mut touched, mut pods) = (unseen.touched, unseen.pods);
        let reset = touched.everything;
        let mut changes = Changes {
            reset,
            now: unseen.position.time(),
            freed_queues: touched.freed_queues.into_iter().collect(),
            churn: touched.churn,
            neighbours: touched.neighbours,
            has_writes: !unseen.is_empty,
            ..Changes::default()
        };
        let mut nodes = match interest {
            Interest::Counting | Interest::Allocating => touched.nodes,
            Interest::Queueing { nodes: true } => touched.freed_nodes,
            Interest::Queueing { nodes: false } => BTreeSet::new(),
        };
        nodes.extend(&self.doubted.nodes);
        touched.queues.extend(self.doubted.queues.iter().cloned());
        touched.holds.extend(&self.doubted.holds);
        pods.extend(&self.doubted_pods);
        if reset {
            self.specs.clear();
        }

        match interest {
            Interest::Counting => {}
            Interest::Queueing { .. } => {
                read_pods(&mut tx, (!reset).then_some(&pods), &mut changes).await?
            }
            Interest::Allocating if reset || !unseen.is_empty || self.doubted.claims => {
                read_claims(&mut tx, (!reset).then_some(&pods), &mut changes).await?;
                changes.edition = Some(holds::edition(&mut tx, false).await?);
            }
            Interest::Allocating => {}
        }
        if interest != Interest::Counting {
            read_bindings(&mut tx, (!reset).then_some(touched.bindings), &mut changes).await?;
            read_holds(&mut tx, (!reset).then_some(touched.holds), &mut changes).await?;
            if reset || touched.inventory {
                changes.capacity = Some(read_capacity(&mut tx).await?);
            }
        }
        read_queues(&mut tx, (!reset).then_some(touched.queues), &mut changes).await?;
        let is_queueing = matches!(interest, Interest::Queueing { .. });
        self.read_nodes(&mut tx, (!reset || is_queueing).then_some(nodes), &mut changes).await?;
        tx.commit().await.step("ending a read")?;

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

async fn read_claims(
    connection: &mut PgConnection,
    pods: Option<&Vec<Uuid>>,
    changes: &mut Changes,
) -> Result<()> {
    let Some(pods) = pods else {
        changes.claims = claims::read(connection, None).await?;
        return Ok(());
    };
    for chunk in pods.chunks(PODS_AT_ONCE) {
        changes.claims.extend(claims::read(connection, Some(chunk)).await?);
    }
    let found: HashSet<PodUid> = changes.claims.iter().map(|claim| claim.pod).collect();
    changes.removed_allocations =
        pods.iter().map(|uid| PodUid(*uid)).filter(|uid| !found.contains(uid)).collect();
    Ok(())
}

async fn read_holds(
    connection: &mut PgConnection,
    ids: Option<BTreeSet<PodUid>>,
    changes: &mut Changes,
) -> Result<()> {
    if ids.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let wanted: Option<Vec<Uuid>> = ids.as_ref().map(|ids| ids.iter().map(|id| id.0).collect());
    changes.holds = holds::read(connection, wanted.as_deref()).await?;
    let mut missing = ids.unwrap_or_default();
    changes.holds.iter().for_each(|hold| _ = missing.remove(&hold.id()));
    changes.removed_reservations = missing.into_iter().collect();
    Ok(())
}
