//! Reads queues, bindings and pods into the form that the scheduler takes. `None` selects all.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::changes::{Changes, QueueState};
use berth_model::pod::{Lane, LaneId, Outcome, PodPhase, PodUid, QueuedPod};
use berth_model::queue::{Binding, BindingKey};
use berth_model::{HashMap, HashSet};
use futures_util::TryStreamExt;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::from_json;
use crate::sql::{UIDS_AT_ONCE, column, duration, timestamp};

pub async fn read_queues(
    connection: &mut PgConnection,
    names: Option<BTreeSet<String>>,
    changes: &mut Changes,
) -> Result<()> {
    if names.as_ref().is_some_and(BTreeSet::is_empty) {
        return Ok(());
    }
    let wanted: Option<Vec<&str>> =
        names.as_ref().map(|names| names.iter().map(String::as_str).collect());
    let rows = sqlx::query!(
        r#"SELECT name, spec, used::text AS "used!", over_budget,
                  (SELECT share FROM past_usage p WHERE p.queue = name) AS past_usage
           FROM objects JOIN queue_books USING (name)
           WHERE kind = 'Queue' AND namespace = '' AND ($1::text[] IS NULL OR name = ANY ($1))"#,
        wanted as _,
    )
    .fetch_all(connection)
    .await
    .step("reading queues")?;
    let mut missing = names.unwrap_or_default();
    for row in rows {
        missing.remove(&row.name);
        changes.queues.push(QueueState {
            name: row.name,
            spec: from_json(&row.spec)?,
            used: from_json(&row.used)?,
            is_over_budget: row.over_budget,
            past_usage: row.past_usage,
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
    let rows = sqlx::query!(
        r#"SELECT b.namespace AS "namespace!", b.name AS "name!", spec AS "spec!", priority,
                  coalesce((progress->>'succeeded')::int, 0) AS "job_succeeded!", epoch_millis(l.at) AS lost_at
           FROM (SELECT * FROM objects WHERE $1 AND kind = 'QueueBinding'
                 UNION ALL SELECT o.* FROM unnest($2::text[], $3::text[]) AS wanted (namespace, name)
                 JOIN objects o ON o.kind = 'QueueBinding' AND o.namespace = wanted.namespace AND o.name = wanted.name) AS b
           LEFT JOIN jobs ON jobs.uid = b.owner
           LEFT JOIN gang_losses l ON l.namespace = b.namespace AND l.name = b.name AND l.at > b.created_at"#,
        keys.is_none(),
        column(&wanted, |key| key.namespace.as_str()) as _,
        column(&wanted, |key| key.name.as_str()) as _,
    )
    .fetch_all(connection)
    .await
    .step("reading bindings")?;
    let mut missing = keys.unwrap_or_default();
    for row in rows {
        let key = BindingKey { namespace: row.namespace, name: row.name };
        missing.remove(&key);
        changes.bindings.push(Binding {
            key,
            spec: from_json(&row.spec)?,
            priority: row.priority,
            job_succeeded: row.job_succeeded as u32,
            lost_at: row.lost_at.map(timestamp),
        });
    }
    changes.removed_bindings = missing.into_iter().collect();
    Ok(())
}

/// Reads only the pods that matter to a queue: waiting and evicted pods, and members of gangs.
pub async fn read_pods(
    connection: &mut PgConnection,
    uids: Option<&[Uuid]>,
    changes: &mut Changes,
) -> Result<()> {
    let mut lanes: HashMap<LaneId, Arc<Lane>> = HashMap::default();
    let chunks: Vec<Option<&[Uuid]>> =
        uids.map_or(vec![None], |uids| uids.chunks(UIDS_AT_ONCE).map(Some).collect());
    for chunk in chunks {
        // The LIMIT forces an index look-up. With stale statistics a join reads every allocation.
        let mut rows = sqlx::query!(
            r#"SELECT uid, lane, namespace, p.queue, binding, shape, priority, arrival, outcome,
                      c.state AS "allocation_state?", duration_ms, preemptions,
                      epoch_millis(coalesce(requeued_at, created_at)) AS "queued_at!"
               FROM pods p LEFT JOIN LATERAL (SELECT state FROM claims WHERE pod = p.uid LIMIT 1) AS c ON true
               WHERE ($1::uuid[] IS NULL OR uid = ANY ($1))
                 AND (binding IS NOT NULL OR outcome IS NULL) AND (binding IS NOT NULL OR c.state IS NULL OR c.state = 'releasing')"#,
            chunk,
        )
        .fetch(&mut *connection);
        while let Some(row) = rows.try_next().await.step("reading pods")? {
            let id = LaneId(row.lane);
            let lane = match lanes.get(&id) {
                Some(lane) => lane.clone(),
                None => {
                    let lane = Lane {
                        id,
                        namespace: row.namespace,
                        queue: row.queue,
                        binding: row.binding,
                        shape: from_json(&row.shape)?,
                    };
                    lanes.entry(id).or_insert(Arc::new(lane)).clone()
                }
            };
            changes.pods.push(QueuedPod {
                uid: PodUid(row.uid),
                lane,
                priority: row.priority,
                arrival: row.arrival,
                queued_at: timestamp(row.queued_at),
                duration: row.duration_ms.map(duration),
                evictions: row.preemptions as u32,
                phase: pod_phase(row.outcome.as_deref(), row.allocation_state.as_deref()),
            });
        }
    }
    let found: HashSet<PodUid> = changes.pods.iter().map(|pod| pod.uid).collect();
    let requested = uids.unwrap_or_default().iter().copied().map(PodUid);
    changes.removed_pods = requested.filter(|uid| !found.contains(uid)).collect();
    Ok(())
}

fn pod_phase(outcome: Option<&str>, allocation_state: Option<&str>) -> PodPhase {
    match (outcome.and_then(Outcome::of_phase), allocation_state) {
        (Some(outcome), _) => PodPhase::Finished(outcome),
        (None, Some("placed")) => PodPhase::Placed,
        (None, Some(_)) => PodPhase::Terminating,
        (None, None) => PodPhase::Waiting,
    }
}
