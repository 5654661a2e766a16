//! Claims: the allocations that the books sum.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::allocation::{Allocation, AllocationMeta};
use berth_model::node::NodeId;
use berth_model::plugins::PluginParts;
use berth_model::pod::PodUid;
use berth_model::placement::Placement;
use berth_model::HashMap;
use futures_util::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{PgConnection, Row};
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json, to_json};

/// Rows in one statement, which bounds the memory of both sides.
pub const ROWS_AT_ONCE: usize = 5000;

pub struct NewClaim<'a> {
    pub pod: Uuid,
    pub attempt: i32,
    pub duration_ms: Option<i64>,
    pub queue: &'a str,
    pub placement: &'a Placement,
    pub terms: AllocationMeta,
    pub has_agent: bool,
    pub plugin_parts: Option<&'a PluginParts>,
}

/// What is rarely there is stored as NULL when it is not.
pub fn unless_empty<K: Serialize, V: Serialize>(map: &BTreeMap<K, V>) -> Option<String> {
    (!map.is_empty()).then(|| to_json(map))
}

pub fn or_empty<T: DeserializeOwned + Default>(text: Option<&str>) -> Result<T> {
    Ok(text.map(from_json).transpose()?.unwrap_or_default())
}

pub async fn insert(connection: &mut PgConnection, claims: &[NewClaim<'_>]) -> Result<()> {
    for claims in claims.chunks(ROWS_AT_ONCE) {
        sqlx::query(
            "INSERT INTO claims (pod, attempt, node, queue, resources, cards, gpu_micros, grants, model, terms, has_agent, cores, plugins, ends_at)
             SELECT pod, attempt, node, queue, resources::jsonb, cards::jsonb, gpu_micros, grants, model, terms, has_agent, cores, plugins,
                    now() + duration_ms * interval '1 ms'
             FROM unnest($1::uuid[], $2::int[], $3::bigint[], $4::text[], $5::text[], $6::text[], $7::bigint[], $8::text[],
                         $9::bigint[], $10::text[], $11::text[], $12::bool[], $13::text[], $14::text[])
               AS new (pod, attempt, node, queue, resources, cards, gpu_micros, grants, duration_ms, model, terms, has_agent, cores, plugins)",
        )
        .bind(column(claims, |claim| claim.pod))
        .bind(column(claims, |claim| claim.attempt))
        .bind(column(claims, |claim| claim.placement.node.0))
        .bind(column(claims, |claim| claim.queue))
        .bind(column(claims, |claim| to_json(&claim.placement.resources)))
        .bind(column(claims, |claim| to_json(&claim.placement.cards)))
        .bind(column(claims, |claim| claim.placement.gpu_micros as i64))
        .bind(column(claims, |claim| to_json(&claim.placement.grants)))
        .bind(column(claims, |claim| claim.duration_ms))
        .bind(column(claims, |claim| &*claim.placement.model))
        .bind(column(claims, |claim| to_json(&claim.terms)))
        .bind(column(claims, |claim| claim.has_agent))
        .bind(column(claims, |claim| unless_empty(&claim.placement.cores)))
        .bind(column(claims, |claim| claim.plugin_parts.map(to_json)))
        .execute(&mut *connection)
        .await
        .step("recording claims")?;
    }
    Ok(())
}

/// What a stored claim is charged.
#[derive(sqlx::FromRow)]
pub struct ClaimRow {
    pub pod: Uuid,
    pub queue: String,
    node: i64,
    resources: String,
    cards: String,
    gpu_micros: i64,
    model: String,
    cores: Option<String>,
    /// These two are given only by [`retire`].
    #[sqlx(default)]
    pub was_evicted: bool,
    #[sqlx(default)]
    pub terms: String,
}

impl ClaimRow {
    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement {
            node: NodeId(self.node),
            generation: 0,
            resources: Arc::new(from_json(&self.resources)?),
            cards: from_json(&self.cards)?,
            gpu_micros: self.gpu_micros.into(),
            model: self.model.as_str().into(),
            grants: Vec::new(),
            cores: or_empty(self.cores.as_deref())?,
        })
    }
}

/// Moves the claims of `pods`, which must be locked, into history.
pub async fn retire(connection: &mut PgConnection, pods: &[Uuid]) -> Result<Vec<ClaimRow>> {
    // Look-ups, since with stale statistics a join reads every pod to release a few.
    sqlx::query_as(concat!(
        "WITH gone AS (DELETE FROM claims WHERE pod = ANY ($1) RETURNING *), kept AS (
             INSERT INTO claim_history (pod, attempt, namespace, queue, node, resources, gpu_micros, placed_at, model, eviction, lost_ms)
             SELECT pod, attempt, coalesce((SELECT namespace FROM pods WHERE uid = gone.pod), deleted_in), queue,
                    n.name, resources, gpu_micros, placed_at, model, eviction,
                    CASE WHEN eviction IS NOT NULL AND NOT EXISTS (SELECT FROM pods WHERE uid = gone.pod AND outcome = 'Succeeded') THEN
                        (date_part('epoch', (eviction->>'at')::timestamptz - placed_at) * 1000)::bigint
                        % coalesce((lenient_jsonb(terms) #>> '{tenure,checkpoint_every}')::bigint, 9223372036854775807)
                    END
             FROM gone, LATERAL (SELECT name FROM node_books WHERE id = gone.node LIMIT 1) AS n
         ), devices AS (
             DELETE FROM device_bookings WHERE pod = ANY (ARRAY(SELECT pod FROM gone WHERE has_agent))
         ), doubts AS (
             INSERT INTO plugin_doubts (plugin, node) SELECT DISTINCT json_object_keys(plugins::json), node FROM gone WHERE plugins IS NOT NULL
         )
         SELECT ", claim_columns!(), ", eviction IS NOT NULL AS was_evicted, terms FROM gone c",
    ))
    .bind(pods)
    .fetch_all(connection)
    .await
    .step("releasing claims")
}

/// Those of `pods` that have a claim. Ask only after locking the pods: placing one does not rewrite
/// its row, so the statement that waited for the lock would not notice.
pub async fn placed_among(connection: &mut PgConnection, pods: &[Uuid]) -> Result<Vec<Uuid>> {
    // The LIMIT makes it a look-up, since with stale statistics it would read every claim.
    let placed = sqlx::query_scalar(
        "SELECT uid FROM unnest($1::uuid[]) AS uid, LATERAL (SELECT FROM claims WHERE pod = uid LIMIT 1) AS c",
    );
    placed.bind(pods).fetch_all(connection).await.step("looking for claims")
}

/// The claims of `pods`, or all. What many of them repeat is kept once.
pub async fn read(connection: &mut PgConnection, pods: Option<&[Uuid]>) -> Result<Vec<Arc<Allocation>>> {
    fn shared<T: Clone>(
        known: &mut HashMap<String, T>,
        text: &str,
        make: fn(&str) -> Result<T>,
    ) -> Result<T> {
        if !known.contains_key(text) {
            known.insert(text.to_owned(), make(text)?);
        }
        Ok(known[text].clone())
    }
    let rows = sqlx::query(concat!(
        "SELECT pod, queue, node, resources::text, cards::text, gpu_micros, model, terms, ",
        millis!("placed_at"),
        ", ",
        millis!("ends_at"),
        ", ",
        millis!("leaves_at"),
        ", cores FROM claims WHERE $1::uuid[] IS NULL OR pod = ANY ($1)"
    ));
    let mut rows = rows.bind(pods).fetch(connection);
    let (mut claims, mut names, mut resources, mut terms) =
        <(Vec<_>, HashMap<_, _>, HashMap<_, _>, HashMap<_, _>)>::default();
    while let Some(row) = rows.try_next().await.step("reading claims")? {
        let time = |column| row.get::<Option<i64>, usize>(column).map(|millis| millis as u64);
        let placement = Placement {
            node: NodeId(row.get(2)),
            generation: 0,
            resources: shared(&mut resources, row.get(3), from_json)?,
            cards: from_json(row.get(4))?,
            gpu_micros: row.get::<i64, _>(5).into(),
            model: shared(&mut names, row.get(6), |name| Ok(Arc::<str>::from(name)))?,
            grants: Vec::new(),
            cores: or_empty(row.get(11))?,
        };
        claims.push(Arc::new(Allocation {
            pod: PodUid(row.get(0)),
            queue: shared(&mut names, row.get(1), |name| Ok(name.into()))?,
            placement,
            terms: shared(&mut terms, row.get(7), from_json)?,
            started: time(8).unwrap_or_default(),
            ends: time(9),
            leaves: time(10),
        }));
    }
    Ok(claims)
}
