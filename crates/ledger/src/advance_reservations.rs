//! The kind Reservation, and the rows from which its nodes are worked out.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashMap;
use berth_model::advance::AdvanceReservation;
use berth_model::allocation::Allocation;
use berth_model::calendar::Calendar;
use berth_model::changes::NodeState;
use berth_model::object::Kind;
use berth_model::records::ReservationRecord;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use futures_util::{StreamExt, TryStreamExt};
use sqlx::PgConnection;

use crate::error::Step;
use crate::json::from_json;
use crate::sql::timestamp;
use crate::{
    CatalogLock, Filter, Ledger, Records, Result, Transaction, allocations, reservations, usage,
};

/// Oldest first.
pub async fn read(connection: &mut PgConnection) -> Result<Vec<AdvanceReservation>> {
    let specs =
        sqlx::query_scalar!("SELECT spec FROM objects WHERE kind = 'Reservation' ORDER BY uid");
    let specs = specs.fetch_all(connection).await.step("reading Reservations")?;
    specs.iter().map(|spec| from_json(spec)).collect()
}

pub struct CalendarRows {
    nodes: Vec<NodeState>,
    allocations: Vec<Arc<Allocation>>,
    holds: Vec<Arc<Reservation>>,
    now: Timestamp,
}

impl CalendarRows {
    async fn read(connection: &mut PgConnection) -> Result<Self> {
        let specs = sqlx::query!("SELECT name, spec FROM objects WHERE kind = 'Node'");
        let specs = specs.fetch_all(&mut *connection).await.step("reading nodes")?;
        let specs: HashMap<_, _> = specs.into_iter().map(|row| (row.name, row.spec)).collect();
        let mut nodes = Vec::new();
        for (id, name, usage) in usage::read_nodes(connection, None).await? {
            if let Some(spec) = specs.get(&name) {
                nodes.push(NodeState { id, spec: from_json(spec)?, usage });
            }
        }
        let now = sqlx::query_scalar!(r#"SELECT epoch_millis(now()) AS "now!""#);
        Ok(Self {
            nodes,
            allocations: allocations::read(connection, None).await?,
            holds: reservations::read(connection, None).await?,
            now: timestamp(now.fetch_one(connection).await.step("reading the time")?),
        })
    }

    pub fn calendar(&self) -> Calendar<'_> {
        let allocations = self.allocations.iter().map(Arc::as_ref);
        Calendar::new(&self.nodes, allocations, self.holds.iter().map(Arc::as_ref), self.now)
    }

    fn records(&self, all: Vec<AdvanceReservation>) -> HashMap<String, ReservationRecord> {
        let rooms = self.calendar().assign(&all);
        let mut running = HashMap::<&str, usize>::default();
        for name in self.allocations.iter().filter_map(|it| it.meta.advance_reservation.as_deref())
        {
            *running.entry(name).or_default() += 1;
        }
        let records = all.into_iter().zip(rooms).map(|(reservation, room)| {
            let nodes =
                self.nodes.iter().filter(|node| room.members_by_node.contains_key(&node.id));
            let record = ReservationRecord {
                stored: Default::default(),
                now: self.now,
                nodes: nodes.map(|node| node.spec.name.clone()).collect(),
                missing: room.missing,
                running: running.get(&*reservation.name).copied().unwrap_or(0),
                reservation,
            };
            (record.reservation.name.to_string(), record)
        });
        records.collect()
    }
}

impl Transaction {
    pub async fn advance_reservations(&mut self) -> Result<Vec<AdvanceReservation>> {
        read(self.connection()).await
    }

    /// Waits for the commits under way, and makes the plans that have not seen this write stale.
    pub async fn lock_calendar(&mut self) -> Result<CalendarRows> {
        let lock = sqlx::query!("SELECT FROM node_books ORDER BY id FOR NO KEY UPDATE");
        lock.execute(self.connection()).await.step("locking nodes' usage")?;
        let raise = sqlx::query!("UPDATE edition SET number = number + 1");
        raise.execute(self.connection()).await.step("raising the plan version")?;
        CalendarRows::read(self.connection()).await
    }
}

impl Ledger {
    /// A Reservation's nodes depend on all the others, so all are read whatever the filter.
    pub async fn reservation_records(&self, filter: &Filter) -> Result<Records<ReservationRecord>> {
        let mut tx = self.begin_reading().await?;
        let all = read(&mut tx).await?;
        let mut records = HashMap::default();
        if !all.is_empty() {
            records = CalendarRows::read(&mut tx).await?.records(all);
        }
        tx.commit().await.step("ending a read")?;
        let listed =
            self.stored_objects(Kind::Reservation, filter).try_filter_map(move |(key, stored)| {
                let record =
                    records.remove(&key.1).map(|record| ReservationRecord { stored, ..record });
                std::future::ready(Ok(record.map(|record| (key, record))))
            });
        Ok(listed.boxed())
    }

    pub(crate) async fn prune_advance_reservations(&self, retention: Duration) -> Result<()> {
        let ended = || {
            sqlx::query_scalar!(
            "SELECT uid FROM objects WHERE kind = 'Reservation' AND NOT is_mirrored
               AND CASE WHEN kind = 'Reservation' THEN (spec::jsonb->>'start')::bigint + (spec::jsonb->>'duration')::bigint END
                   < epoch_millis(now() - make_interval(secs => $1))",
            retention.as_secs_f64(),
        )
        };
        if ended().fetch_optional(&self.pool).await.step("finding old Reservations")?.is_none() {
            return Ok(());
        }
        let mut tx = self.begin(CatalogLock::Exclusive).await?;
        let uids = ended().fetch_all(tx.connection()).await.step("finding old Reservations")?;
        tx.delete_objects(&uids).await?;
        tx.touched().advance_reservations = true;
        tx.commit().await
    }
}
