//! The queues as `get` shows them: each with its guarantee, share, use and demand.

use berth_fairness::Tree;
use berth_model::amounts::Amounts;
use berth_model::changes::Changes;
use berth_model::queue::Budget;
use berth_model::records::QueueRecord;
use berth_model::shape::Shape;
use berth_model::{HashMap, names};
use futures_util::{StreamExt, TryStreamExt};
use sqlx::PgConnection;

use crate::books::read_capacity;
use crate::error::{Step, from_json};
use crate::reading::read_queues;
use crate::views::Key;
use crate::{Filter, Ledger, Records, Result, usage};

impl Ledger {
    /// A queue's share depends on all the others, so all are read whatever the filter.
    pub async fn queues(&self, filter: &Filter) -> Result<Records<QueueRecord>> {
        let mut tx = self.begin_reading().await?;
        let mut records = standings(&mut tx).await?;
        tx.commit().await.step("ending a read")?;
        let with_standing = move |(key, stored): (Key, _)| {
            let record = QueueRecord { stored, ..records.remove(&key.1).unwrap_or_default() };
            (key, record)
        };
        Ok(self.stored_objects(berth_model::object::Kind::Queue, filter).map_ok(with_standing).boxed())
    }
}

pub async fn standings(connection: &mut PgConnection) -> Result<HashMap<String, QueueRecord>> {
    let mut read = Changes::default();
    read_queues(connection, None, &mut read).await?;
    let mut tree = Tree::new(&read.queues, read_capacity(connection).await?.amounts);
    read.queues
        .iter()
        .for_each(|queue| tree.charge(tree.seat_of_claim(&queue.name), &queue.used, false, 1));

    let waiting = sqlx::query_as(
        "SELECT coalesce(b.queue, l.queue), shape, pods, (SELECT coalesce(max(memory_mib), 0) FROM devices)
         FROM (SELECT namespace, queue, binding, min(shape COLLATE \"C\") AS shape, count(*) AS pods FROM pods
               WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
               GROUP BY lane, namespace, queue, binding) AS l
         LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = l.namespace AND b.name = l.binding",
    );
    let waiting: Vec<(String, String, i64, i64)> =
        waiting.fetch_all(&mut *connection).await.step("summing waiting pods")?;
    let mut asked = Vec::new();
    for (queue, shape, pods, card_mib) in waiting {
        let mut ask = Amounts::default();
        ask.add_all(&from_json::<Shape>(&shape)?.charge_on("", card_mib as u32), pods.into());
        asked.extend(tree.seat(&queue).map(|seat| (seat, ask)));
    }

    let now: i64 = sqlx::query_scalar(concat!("SELECT ", millis!("now()")))
        .fetch_one(&mut *connection)
        .await
        .step("reading the time")?;
    let (mut shares, mut records) = (tree.shares(&asked), HashMap::default());
    for queue in read.queues {
        let share = shares.remove(&queue.name).unwrap_or_default();
        let mut spent = None;
        if let Some(budget) = queue.spec.budget {
            let since = budget.period_start(Budget::CALENDAR_ORIGIN, now as u64);
            spent = Some(usage::gpu_hours_since(&mut *connection, &queue.name, since).await?);
        }
        let record = QueueRecord {
            mode: tree.mode(tree.seat_of_claim(&queue.name)).0,
            pending: (share.demand.get(names::PODS) - share.used.get(names::PODS)) as i64,
            guarantee: share.guarantee,
            share: share.share,
            used: share.used,
            demand: share.demand,
            spent,
            is_over_budget: queue.is_over_budget,
            ..QueueRecord::default()
        };
        records.insert(queue.name, record);
    }
    Ok(records)
}
