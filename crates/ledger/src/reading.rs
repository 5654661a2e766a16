//! Reads queues, bindings and pods as the decision cores take them: those named, or all.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::changes::{Changes, QueueState};
use berth_model::pod::{Lane, LaneId, Outcome, PodUid, QueuedPod, PodPhase};
use berth_model::queue::{Binding, BindingKey};
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};
use futures_util::TryStreamExt;
use sqlx::postgres::PgRow;
use sqlx::{PgConnection, Row};
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json};

/// Pods asked for by UID in one statement.
pub const PODS_AT_ONCE: usize = 20_000;

pub async fn read_queues(
    connection: &mut PgConnection,
    names: Option<BTreeSet<String>>,
    changes: &mut Changes,
) -> Result<()> {
    if names.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let rows: Vec<(String, String, String, bool)> = sqlx::query_as(
        "SELECT name, spec, used::text, over_budget FROM objects JOIN queue_books USING (name)
         WHERE kind = 'Queue' AND namespace = '' AND ($1::text[] IS NULL OR name = ANY ($1))",
    )
    .bind(names.as_ref().map(|names| names.iter().map(String::as_str).collect::<Vec<_>>()))
    .fetch_all(connection)
    .await
    .step("reading queues")?;
    let mut missing = names.unwrap_or_default();
    for (name, spec, used, is_over_budget) in rows {
        missing.remove(&name);
        changes.queues.push(QueueState {
            name,
            spec: from_json(&spec)?,
            used: from_json(&used)?,
            is_over_budget,
        });
    }
    changes.removed_queues = missing.into_iter().collect();
    Ok(())
}

pub async fn read_bindings(
    connection: &mut PgConnection,
    keys: Option<BTreeSet<BindingKey>>,
    changes: &mut Changes,
) -> Result<()> {
    if keys.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let wanted: Vec<&BindingKey> = keys.iter().flatten().collect();
    type Row = (String, String, String, Option<i32>, i32, Option<i64>);
    let rows: Vec<Row> = sqlx::query_as(concat!(
        "SELECT b.namespace, b.name, spec, priority, coalesce((progress->>'succeeded')::int, 0), ", millis!("l.at"),
        " FROM (SELECT * FROM objects WHERE $1 AND kind = 'QueueBinding'
               UNION ALL SELECT o.* FROM unnest($2::text[], $3::text[]) AS wanted (namespace, name)
               JOIN objects o ON o.kind = 'QueueBinding' AND o.namespace = wanted.namespace AND o.name = wanted.name) AS b
         LEFT JOIN jobs ON jobs.uid = b.owner
         LEFT JOIN gang_losses l ON l.namespace = b.namespace AND l.name = b.name AND l.at > b.created_at",
    ))
    .bind(keys.is_none())
    .bind(column(&wanted, |key| key.namespace.as_str()))
    .bind(column(&wanted, |key| key.name.as_str()))
    .fetch_all(connection)
    .await
    .step("reading bindings")?;
    let mut missing = keys.unwrap_or_default();
    for (namespace, name, spec, priority, succeeded, lost_at) in rows {
        let key = BindingKey { namespace, name };
        missing.remove(&key);
        changes.bindings.push(Binding {
            key,
            spec: from_json(&spec)?,
            priority,
            job_succeeded: succeeded as u32,
            lost_at: lost_at.map(|at| at as Millis),
        });
    }
    changes.removed_bindings = missing.into_iter().collect();
    Ok(())
}

/// Only the pods that matter to a queue: those that wait, and the members of gangs.
pub async fn read_pods(
    connection: &mut PgConnection,
    uids: Option<&Vec<Uuid>>,
    changes: &mut Changes,
) -> Result<()> {
    let mut lanes = HashMap::default();
    let chunks: Vec<Option<&[Uuid]>> =
        uids.map_or(vec![None], |uids| uids.chunks(PODS_AT_ONCE).map(Some).collect());
    for chunk in chunks {
        // The LIMIT makes it a look-up, since with stale statistics a join reads every claim.
        let mut rows = sqlx::query(concat!(
            "SELECT ", queued_columns!(), " FROM pods p LEFT JOIN LATERAL (SELECT state FROM claims WHERE pod = p.uid LIMIT 1) AS c ON true
             WHERE ($1::uuid[] IS NULL OR uid = ANY ($1))
               AND (binding IS NOT NULL OR outcome IS NULL) AND (binding IS NOT NULL OR c.state IS NULL)",
        ))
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

/// From a row that begins with `queued_columns!`.
pub fn queued_pod(row: &PgRow, lanes: &mut HashMap<LaneId, Arc<Lane>>) -> Result<QueuedPod> {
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
        (Some(outcome), _) => PodPhase::Finished(outcome),
        (None, Some("placed")) => PodPhase::Placed,
        (None, Some(_)) => PodPhase::Leaving,
        (None, None) => PodPhase::Waiting,
    };
    Ok(QueuedPod {
        uid: PodUid(row.get(0)),
        lane,
        priority: row.get(6),
        arrival: row.get(7),
        since: row.get::<i64, _>(10) as Millis,
        duration: row.get::<Option<i64>, _>(11).map(|millis| millis as Millis),
        evictions: row.get::<i32, _>(12) as u32,
        stage,
    })
}
