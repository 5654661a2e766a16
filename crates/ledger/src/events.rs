//! Pod events. None are stored: they are derived from pods, allocations and reservations.

use berth_model::idle::Idle;
use berth_model::records::EventRecord;
use berth_model::signals::explain_exit_code;

use crate::json::from_json;
use crate::{Filter, Key, Ledger, Records};

impl Ledger {
    /// Oldest first. The filter's name is a pod's.
    pub fn events(&self, filter: &Filter) -> Records<EventRecord> {
        let (after_time, after_id) = filter.after_key();
        let query = sqlx::query!(
            r#"WITH chosen AS (
                 SELECT uid, namespace, name, created_at, requeued_at, submitted_by, lane, attempt, outcome, finished_at,
                        lenient_jsonb(last_status) AS status FROM pods
                 WHERE ($1::text[] IS NULL OR namespace = ANY ($1)) AND ($2::text IS NULL OR name = $2)
             ), runs AS (
                 SELECT uid, c.attempt, n.name AS node, placed_at, eviction, NULL AS ended_at
                 FROM chosen JOIN claims c ON pod = uid JOIN node_books n ON n.id = c.node
                 UNION ALL SELECT uid, h.attempt, node, placed_at, eviction, ended_at FROM chosen JOIN claim_history h ON pod = uid
             ), reserved AS (
                 SELECT unnest(pods) AS uid, made_at, is_preemption, note FROM holds
             ), steps (uid, attempt, step, at, reason, message) AS (
                 SELECT uid, 0, 0, created_at, 'Submitted', 'accepted' || coalesce(' from ' || submitted_by, '') FROM chosen
                 UNION ALL SELECT uid, attempt, 1, coalesce(requeued_at, created_at), cause, message FROM chosen JOIN waits USING (lane)
                     WHERE outcome IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
                 UNION ALL SELECT uid, attempt, 2, greatest(made_at, created_at, requeued_at),
                     CASE WHEN is_preemption THEN 'Preempting' ELSE 'Holding' END, note FROM chosen JOIN reserved USING (uid)
                 UNION ALL SELECT uid, attempt, 3, placed_at, 'Scheduled', 'placed on node ' || node FROM runs
                 UNION ALL SELECT uid, attempt, 4, (eviction->>'at')::timestamptz, eviction->>'cause',
                          CASE WHEN eviction->>'cause' IN ('Retried', 'TimeLimit') THEN 'stopped'
                               WHEN eviction->>'cause' = 'Moved' THEN 'moved' ELSE 'evicted' END || CASE WHEN eviction->>'name' IS NOT NULL AND ($6::text[] IS NULL OR eviction->>'namespace' = ANY ($6))
                                  THEN concat(' for pod ', eviction->>'namespace', '/', eviction->>'name') ELSE '' END
                               || ': ' || (eviction->>'message')
                     FROM runs WHERE eviction IS NOT NULL
                 UNION ALL
                   SELECT uid, c.attempt, 7, from_epoch_millis((idle->>'found_at')::bigint), 'Idle', idle::text
                   FROM chosen JOIN claims c ON pod = uid, LATERAL (SELECT lenient_jsonb(terms)->'idle' AS idle) AS mark
                   WHERE strpos(terms, '"idle":') > 0 AND idle IS NOT NULL
                   UNION ALL SELECT uid, runs.attempt, 5, ended_at, 'Requeued', 'left node ' || node || ', and starts afresh'
                     FROM runs JOIN chosen USING (uid) WHERE runs.attempt < chosen.attempt
                 UNION ALL SELECT uid, attempt, 6, finished_at, outcome,
                     concat('ended', ' with exit code ' || (status->>'exitCode'), ': ' || (status#>>'{trouble,1}')) FROM chosen WHERE outcome IS NOT NULL
             ), keyed AS (
                 SELECT namespace, name, reason, message, step, rfc3339(at) AS time,
                          CASE WHEN step = 6 AND status#>>'{trouble,1}' IS NULL THEN (status->>'exitCode')::int END AS unexplained_code,
                        to_char(at AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS') COLLATE "C" AS sort_time,
                        concat(uid, '.', lpad(steps.attempt::text, 6, '0'), '.', step) COLLATE "C" AS id
                 FROM steps JOIN chosen USING (uid)
             )
             SELECT namespace AS "namespace!", name AS "pod!", reason AS "reason!", message AS "message!",
                    unexplained_code, step = 7 AS "is_idle_mark!", time AS "time!", sort_time AS "sort_time!", id AS "id!"
             FROM keyed WHERE $3::text IS NULL OR (sort_time, id) > ($3, $4) ORDER BY sort_time, id LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_time,
            after_id,
            filter.row_limit(),
            filter.visible.as_deref(),
        );
        self.records(query, |row| {
            let record = EventRecord {
                id: row.id.clone(),
                time: row.time,
                namespace: row.namespace,
                pod: row.pod,
                reason: row.reason,
                message: match row.unexplained_code.and_then(explain_exit_code) {
                    Some(meaning) => format!("{}: {meaning}", row.message),
                    None if row.is_idle_mark => from_json::<Idle>(&row.message)?.warning(),
                    None => row.message,
                },
            };
            Ok((Key(row.sort_time, row.id), record))
        })
    }
}
