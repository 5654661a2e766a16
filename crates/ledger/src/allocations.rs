//! Reads allocations. Every usage counter is a sum over them.

use std::sync::Arc;

use berth_model::HashMap;
use berth_model::allocation::Allocation;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::PodUid;
use futures_util::TryStreamExt;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::{from_json, or_default};
use crate::sql::timestamp;

/// The columns of an allocation that count towards usage.
pub struct ChargeRow {
    pub queue: String,
    pub node: i64,
    pub resources: String,
    pub cards: String,
    pub gpu_micros: i64,
    pub model: String,
    pub cores: Option<String>,
    pub resource_claims: Option<String>,
}

impl ChargeRow {
    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement {
            node: NodeId(self.node),
            generation: 0,
            resources: Arc::new(from_json(&self.resources)?),
            cards: from_json(&self.cards)?,
            gpu_micros: self.gpu_micros.into(),
            model: self.model.as_str().into(),
            grants: Arc::default(),
            cores: or_default(self.cores.as_deref())?,
            claims: or_default(self.resource_claims.as_deref())?,
        })
    }
}

/// Parses each distinct text once, so that allocations share the values they have in common.
struct Interner<T> {
    values: HashMap<String, T>,
    parse: fn(&str) -> Result<T>,
}

impl<T: Clone> Interner<T> {
    fn new(parse: fn(&str) -> Result<T>) -> Self {
        Self { values: HashMap::default(), parse }
    }

    fn intern(&mut self, text: String) -> Result<T> {
        if let Some(value) = self.values.get(&text) {
            return Ok(value.clone());
        }
        let value = (self.parse)(&text)?;
        self.values.insert(text, value.clone());
        Ok(value)
    }
}

/// The allocations of `pods`, or all.
pub async fn read(
    connection: &mut PgConnection,
    pods: Option<&[Uuid]>,
) -> Result<Vec<Arc<Allocation>>> {
    let mut rows = sqlx::query!(
        r#"SELECT pod, queue, node, resources::text AS "resources!", cards::text AS "cards!", gpu_micros, model,
                  cores, resource_claims, terms AS meta, epoch_millis(placed_at) AS "started_at!",
                  epoch_millis(ends_at) AS ends_at, epoch_millis(leaves_at) AS grace_ends_at
           FROM claims WHERE $1::uuid[] IS NULL OR pod = ANY ($1)"#,
        pods,
    )
    .fetch(connection);
    let mut names = Interner::new(|name| Ok(Arc::<str>::from(name)));
    let mut resources = Interner::new(from_json);
    let mut metas = Interner::new(from_json);
    let mut allocations = Vec::new();
    while let Some(row) = rows.try_next().await.step("reading allocations")? {
        let placement = Placement {
            node: NodeId(row.node),
            generation: 0,
            resources: resources.intern(row.resources)?,
            cards: from_json(&row.cards)?,
            gpu_micros: row.gpu_micros.into(),
            model: names.intern(row.model)?,
            grants: Arc::default(),
            cores: or_default(row.cores.as_deref())?,
            claims: or_default(row.resource_claims.as_deref())?,
        };
        allocations.push(Arc::new(Allocation {
            pod: PodUid(row.pod),
            queue: names.intern(row.queue)?,
            placement,
            meta: metas.intern(row.meta)?,
            started_at: timestamp(row.started_at),
            ends_at: row.ends_at.map(timestamp),
            grace_ends_at: row.grace_ends_at.map(timestamp),
        }));
    }
    Ok(allocations)
}
