//! Jobs as `berth jobs` lists them: one record for each Job, gang and lone pod.

use berth_lifecycle::pod::WorkloadId;
use berth_model::job::JobSpec;
use berth_model::reason::Reason;
use berth_model::workload::{PhaseCounts, TellingPod, WorkloadKind, WorkloadRecord};

use crate::json::{from_json, or_default};
use crate::sql::{column, timestamp};
use crate::{Key, Ledger, Records};

/// A field that is `None` matches everything.
#[derive(Clone, Default)]
pub struct WorkloadFilter {
    pub namespaces: Option<Vec<String>>,
    /// The name of a token.
    pub owner: Option<String>,
    /// Pods, and Jobs with their pods.
    pub parts: Option<Vec<WorkloadId>>,
    /// Lists each pod by itself, and no Job or gang.
    pub pod_by_pod: bool,
}

impl Ledger {
    /// Newest first.
    pub fn workloads(&self, filter: &WorkloadFilter) -> Records<WorkloadRecord> {
        let parts = filter.parts.as_ref().map(|parts| column(parts, |part| part.uid()));
        let query = sqlx::query!(
            r#"WITH members AS (
                   SELECT uid, namespace, arrival, created_at, finished_at, outcome, c.pod IS NOT NULL AS is_placed,
                          coalesce(placed_at, started_at) AS started_at,
                          CASE WHEN NOT $4 THEN job END AS job,
                          CASE WHEN NOT $4 AND job IS NULL AND binding IS NOT NULL THEN gang_of(job, namespace, binding) END AS gang,
                          CASE WHEN outcome IS NULL AND c.pod IS NULL THEN CASE WHEN gates IS NULL THEN 1 ELSE 0 END
                               WHEN outcome = 'Failed' AND failure IS NULL THEN 2
                               WHEN outcome = 'Failed' AND failure NOT LIKE '["GangFailed"%' THEN 3
                               WHEN outcome IS NULL THEN 4 ELSE 5 END AS tells
                   FROM pods p LEFT JOIN claims c ON c.pod = p.uid
                   WHERE ($1::text[] IS NULL OR namespace = ANY ($1)) AND ($2::text IS NULL OR p.submitted_by = $2)
                     AND ($3::uuid[] IS NULL OR uid = ANY ($3) OR job = ANY ($3))
               ), grouped AS (
                   SELECT job, gang, min(arrival) AS number, min(created_at) AS created_at, min(started_at) AS started_at,
                          max(finished_at) AS finished_at, (array_agg(uid ORDER BY tells, arrival))[1] AS pod,
                          count(*) FILTER (WHERE outcome IS NULL AND NOT is_placed) AS waiting,
                          count(*) FILTER (WHERE is_placed) AS running,
                          count(*) FILTER (WHERE outcome = 'Succeeded') AS succeeded,
                          count(*) FILTER (WHERE outcome = 'Failed') AS failed
                   FROM members GROUP BY namespace, job, gang, CASE WHEN job IS NULL AND gang IS NULL THEN uid END
               ), chosen_jobs AS (
                   SELECT uid, namespace, name, number, created_at, finished_at, submitted_by, spec, progress
                   FROM jobs JOIN objects USING (uid)
                   WHERE NOT $4 AND ($1 IS NULL OR namespace = ANY ($1)) AND ($2 IS NULL OR submitted_by = $2)
                     AND ($3 IS NULL OR uid = ANY ($3))
               )
               SELECT coalesce(j.number, g.number) AS "number!", coalesce(j.namespace, p.namespace) AS "namespace!",
                      coalesce(j.name, gang, p.name) AS "name!", gang IS NOT NULL AS "is_gang!",
                      coalesce(j.submitted_by, p.submitted_by) AS owner, j.spec AS "spec?", progress::text AS "progress?",
                      waiting AS "waiting?", running AS "running?", succeeded AS "succeeded?", failed AS "failed?",
                      epoch_millis(coalesce(j.created_at, g.created_at)) AS "submitted_at!",
                      epoch_millis(g.started_at) AS started_at, epoch_millis(coalesce(j.finished_at, g.finished_at)) AS last_ended_at,
                      epoch_millis(now()) AS "now!",
                      p.uid AS "pod?", p.name AS "pod_name?", p.labels AS "labels?", shape AS "shape?", job_index AS "job_index?",
                      p.attempt AS "attempt?", gates AS "gates?", coalesce(c.status, last_status) AS status,
                      coalesce((SELECT name FROM node_books WHERE id = c.node), last_node) AS node,
                      coalesce(c.queue, last_queue, (
                          SELECT queue FROM objects WHERE kind = 'QueueBinding' AND namespace = p.namespace AND name = p.binding
                      ), p.queue) AS queue,
                      cause AS "cause?", message AS "message?",
                      CASE WHEN $4 THEN (
                          SELECT sum(gpu_micros * date_part('epoch', ended_at - placed_at)) / 3.6e9::float8
                          FROM (SELECT gpu_micros, placed_at, ended_at FROM claim_history WHERE pod = p.uid
                                UNION ALL SELECT c.gpu_micros, c.placed_at, now()) AS runs
                      ) END AS gpu_hours
               FROM grouped g FULL JOIN chosen_jobs j ON j.uid = g.job
               LEFT JOIN pods p ON p.uid = g.pod LEFT JOIN claims c ON c.pod = g.pod LEFT JOIN waits w ON w.lane = p.lane
               ORDER BY 1 DESC"#,
            filter.namespaces.as_deref(),
            filter.owner,
            parts.as_deref(),
            filter.pod_by_pod,
        );
        self.records(query, |row| {
            let spec: Option<Box<JobSpec>> = or_default(row.spec.as_deref())?;
            let of_template = spec.as_ref().map(|spec| &spec.pod);
            let count = |count: Option<i64>| count.unwrap_or(0) as u32;
            let counts = PhaseCounts {
                waiting: count(row.waiting),
                running: count(row.running),
                succeeded: count(row.succeeded),
                failed: count(row.failed),
            };
            // A pod's gates are known at once, and its lane's reason only a moment later.
            let of_gates = or_default::<berth_model::gates::Gates>(row.gates.as_deref())?.reason();
            let cause = row.cause.and_then(|cause| cause.parse().ok());
            let of_lane = cause.zip(row.message).map(|(cause, message)| Reason { cause, message });
            let status = or_default(row.status.as_deref())?;
            let record = WorkloadRecord {
                number: row.number,
                kind: match (&spec, row.is_gang) {
                    (Some(_), _) => WorkloadKind::Job,
                    (None, true) => WorkloadKind::Gang,
                    (None, false) => WorkloadKind::Pod,
                },
                namespace: row.namespace.clone(),
                name: row.name.clone(),
                owner: row.owner,
                queue: row
                    .queue
                    .or(of_template.map(|pod| pod.queue().to_owned()))
                    .unwrap_or_default(),
                labels: match of_template {
                    Some(pod) => pod.labels.clone(),
                    None => or_default(row.labels.as_deref())?,
                },
                shape: match (row.shape, of_template) {
                    (Some(shape), _) => from_json(&shape)?,
                    (None, pod) => pod.map(|pod| pod.shape.clone()).unwrap_or_default(),
                },
                counts,
                pod: row.pod.zip(row.pod_name).map(|(uid, name)| TellingPod {
                    uid,
                    name,
                    index: row.job_index.map(|index| index as u32),
                    node: row.node,
                    attempt: row.attempt.unwrap_or(0),
                    reason: of_gates.or(of_lane).filter(|_| counts.waiting > 0),
                    status,
                }),
                job: spec.zip(or_default(row.progress.as_deref())?),
                submitted_at: timestamp(row.submitted_at),
                started_at: row.started_at.map(timestamp),
                last_ended_at: row.last_ended_at.map(timestamp),
                now: timestamp(row.now),
                gpu_hours: row.gpu_hours.unwrap_or(0.0),
            };
            Ok((Key(row.namespace, row.name), record))
        })
    }
}
