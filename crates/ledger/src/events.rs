//! Each pod's story. Nothing is written for it: it is told by the pod's row, claims and holds.

use berth_model::records::EventRecord;
use sqlx::Row;

use crate::{Filter, Ledger, Records};

impl Ledger {
    /// Oldest first. The filter's name is a pod's.
    pub fn events(&self, filter: &Filter) -> Records<EventRecord> {
        let (at, id) = filter.after.clone().map(|key| (key.0, key.1)).unzip();
        let query = sqlx::query(concat!(
            "WITH chosen AS (
                 SELECT uid, namespace, name, created_at, requeued_at, submitted_by, lane, attempt, outcome, finished_at,
                        lenient_jsonb(last_status) AS status FROM pods
                 WHERE ($1::text[] IS NULL OR namespace = ANY ($1)) AND ($2::text IS NULL OR name = $2)
             ), runs AS (
                 SELECT uid, c.attempt, n.name AS node, placed_at, eviction, NULL AS ended_at
                 FROM chosen JOIN claims c ON pod = uid JOIN node_books n ON n.id = c.node
                 UNION ALL SELECT uid, h.attempt, node, placed_at, eviction, ended_at FROM chosen JOIN claim_history h ON pod = uid
             ), held AS (
                 SELECT unnest(pods) AS uid, made_at, is_preemption, note FROM holds
             ), steps (uid, attempt, step, at, reason, message) AS (
                 SELECT uid, 0, 0, created_at, 'Submitted', 'accepted' || coalesce(' from ' || submitted_by, '') FROM chosen
                 UNION ALL SELECT uid, attempt, 1, coalesce(requeued_at, created_at), cause, message FROM chosen JOIN waits USING (lane)
                     WHERE outcome IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
                 UNION ALL SELECT uid, attempt, 2, greatest(made_at, created_at, requeued_at),
                     CASE WHEN is_preemption THEN 'Preempting' ELSE 'Holding' END, note FROM chosen JOIN held USING (uid)
                 UNION ALL SELECT uid, attempt, 3, placed_at, 'Scheduled', 'placed on node ' || node FROM runs
                 UNION ALL SELECT uid, attempt, 4, (eviction->>'at')::timestamptz, eviction->>'cause',
                     'evicted' || CASE WHEN eviction->>'name' IS NOT NULL AND ($6::text[] IS NULL OR eviction->>'namespace' = ANY ($6))
                                  THEN concat(' for pod ', eviction->>'namespace', '/', eviction->>'name') ELSE '' END
                               || ': ' || (eviction->>'message')
                     FROM runs WHERE eviction IS NOT NULL
                 UNION ALL SELECT uid, runs.attempt, 5, ended_at, 'Requeued', 'left node ' || node || ', and starts afresh'
                     FROM runs JOIN chosen USING (uid) WHERE runs.attempt < chosen.attempt
                 UNION ALL SELECT uid, attempt, 6, finished_at, outcome,
                     concat('ended', ' with exit code ' || (status->>'exitCode'), ': ' || (status#>>'{trouble,1}')) FROM chosen WHERE outcome IS NOT NULL
             ), keyed AS (
                 SELECT namespace, name, reason, message, ", rfc3339!("at"), r#" AS time,
                        to_char(at AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS') COLLATE "C" AS key_a,
                        concat(uid, '.', lpad(steps.attempt::text, 6, '0'), '.', step) COLLATE "C" AS key_b
                 FROM steps JOIN chosen USING (uid)
             )
             SELECT * FROM keyed WHERE $3::text IS NULL OR (key_a, key_b) > ($3, $4) ORDER BY key_a, key_b LIMIT $5"#
        ));
        let query =
            query.bind(filter.namespaces.clone()).bind(filter.name.clone()).bind(at).bind(id);
        self.records(query.bind(filter.limit.map(i64::from)).bind(filter.visible.clone()), |row| {
            Ok(EventRecord {
                id: row.get("key_b"),
                time: row.get("time"),
                namespace: row.get("namespace"),
                pod: row.get("name"),
                reason: row.get("reason"),
                message: row.get("message"),
            })
        })
    }
}
