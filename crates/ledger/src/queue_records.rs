//! Queues as `berth get` lists them: each with its guarantee, share, usage and demand.

use berth_fairness::{LeafId, QueueTree};
use berth_model::amounts::Amounts;
use berth_model::changes::Changes;
use berth_model::object::Kind;
use berth_model::queue::Budget;
use berth_model::records::QueueRecord;
use berth_model::shape::Shape;
use berth_model::{HashMap, names};
use futures_util::{StreamExt, TryStreamExt};
use sqlx::PgConnection;

use crate::error::Step;
use crate::json::from_json;
use crate::scheduler_rows::read_queues;
use crate::sql::timestamp;
use crate::usage::read_capacity;
use crate::{Filter, Key, Ledger, Records, Result, gpu_time};

impl Ledger {
    /// A queue's share depends on all the others, so all are read whatever the filter.
    pub async fn queues(&self, filter: &Filter) -> Result<Records<QueueRecord>> {
        let mut tx = self.begin_reading().await?;
        let mut records = read(&mut tx).await?;
        tx.commit().await.step("ending a read")?;
        let add_status = move |(key, stored): (Key, _)| {
            let record = QueueRecord { stored, ..records.remove(&key.1).unwrap_or_default() };
            (key, record)
        };
        Ok(self.stored_objects(Kind::Queue, filter).map_ok(add_status).boxed())
    }
}

/// Every queue's record by name, with `stored` left empty.
pub async fn read(connection: &mut PgConnection) -> Result<HashMap<String, QueueRecord>> {
    let mut changes = Changes::default();
    read_queues(connection, None, &mut changes).await?;
    let tree = QueueTree::with_usage(&changes.queues, read_capacity(connection).await?.amounts);
    let demand = read_pending_demand(connection, &tree).await?;
    let now = sqlx::query_scalar!(r#"SELECT epoch_millis(now()) AS "now!""#)
        .fetch_one(&mut *connection)
        .await
        .step("reading the time")?;

    let mut shares = tree.shares(&demand);
    let mut records = HashMap::default();
    for queue in changes.queues {
        let share = shares.remove(&queue.name).unwrap_or_default();
        let mut spent = None;
        if let Some(budget) = queue.spec.budget {
            let since = budget.period_start(Budget::CALENDAR_ORIGIN, timestamp(now));
            spent = Some(gpu_time::gpu_hours_since(&mut *connection, &queue.name, since).await?);
        }
        let (mode, _) = tree.mode(tree.leaf_or_unknown(&queue.name));
        let record = QueueRecord {
            mode,
            standing: tree.standing(&queue.name),
            waiting: (share.demand.get(names::PODS) - share.used.get(names::PODS)) as i64,
            guarantee: share.guarantee,
            share: share.share,
            used: share.used,
            demand: share.demand,
            spent,
            is_over_budget: queue.is_over_budget,
            is_terminating: queue.spec.is_terminating,
            ..QueueRecord::default()
        };
        records.insert(queue.name, record);
    }
    Ok(records)
}

/// What the waiting pods of each lane request, with the lane's queue.
async fn read_pending_demand(
    connection: &mut PgConnection,
    tree: &QueueTree,
) -> Result<Vec<(LeafId, Amounts)>> {
    let lanes = sqlx::query!(
        r#"SELECT coalesce(b.queue, l.queue) AS "queue!", shape AS "shape!", pods AS "pods!",
                  (SELECT coalesce(max(memory_mib), 0) FROM devices) AS "largest_card_mib!"
           FROM (SELECT namespace, queue, binding, min(shape COLLATE "C") AS shape, count(*) AS pods FROM pods
                 WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
                 GROUP BY lane, namespace, queue, binding) AS l
           LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = l.namespace AND b.name = l.binding"#,
    )
    .fetch_all(connection)
    .await
    .step("summing waiting pods")?;
    let mut demand = Vec::new();
    for lane in lanes {
        let per_pod = from_json::<Shape>(&lane.shape)?.charge_on("", lane.largest_card_mib as u32);
        if let Some(leaf) = tree.leaf(&lane.queue) {
            let mut total = Amounts::default();
            total.add_all(&per_pod, lane.pods.into());
            demand.push((leaf, total));
        }
    }
    Ok(demand)
}
