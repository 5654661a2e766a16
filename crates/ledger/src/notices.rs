//! What has happened to people's work in a period. Like events, notices are derived, not stored.

use std::ops::Range;
use std::time::Duration;

use berth_model::idle::Idle;
use berth_model::job::JobProgress;
use berth_model::pod::Outcome;
use berth_model::time::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::Step;
use crate::json::from_json;
use crate::sql::timestamp;
use crate::{Ledger, Result};

/// A transaction that stays open for longer, such as a backup's, does not hold notices up.
const WRITE_TIME_MAX: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NoticeKind {
    Started,
    Succeeded,
    Failed,
    Evicted,
    Idle,
}

/// One thing that happened to a Job, to a gang, or to a pod of neither.
#[derive(Clone, Debug, Serialize)]
pub struct Notice {
    pub event: NoticeKind,
    pub time: String,
    pub namespace: String,
    /// `Job`, `QueueBinding` or `Pod`.
    pub kind: String,
    pub name: String,
    pub user: Option<String>,
    pub message: Option<String>,
}

impl Ledger {
    /// The period whose notices are yet to be sent. A row has the time at which its transaction
    /// began, so the period ends before the oldest transaction that is still open.
    pub async fn unsent_period(&self) -> Result<Range<Timestamp>> {
        let row = sqlx::query!(
            r#"WITH first AS (INSERT INTO notices_sent (until) VALUES (now()) ON CONFLICT DO NOTHING)
               SELECT epoch_millis(coalesce((SELECT until FROM notices_sent), now())) AS "from!",
                      epoch_millis(greatest(least(min(xact_start), now()), now() - make_interval(secs => $1))) - 100 AS "until!"
               FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"#,
            WRITE_TIME_MAX.as_secs_f64(),
        );
        let row = row.fetch_one(&self.pool).await.step("finding unsent notices")?;
        Ok(timestamp(row.from)..timestamp(row.until))
    }

    /// With `None`, a webhook that is set later is told nothing of the time before.
    pub async fn set_notices_sent(&self, until: Option<Timestamp>) -> Result<()> {
        let query = match until {
            Some(until) => sqlx::query!(
                "UPDATE notices_sent SET until = from_epoch_millis($1)",
                until.as_millis() as i64
            ),
            None => sqlx::query!("DELETE FROM notices_sent"),
        };
        query.execute(&self.pool).await.map(drop).step("recording sent notices")
    }

    /// Oldest first. A Job starts with its first pod, and ends as a whole.
    pub async fn notices(&self, period: Range<Timestamp>) -> Result<Vec<Notice>> {
        let rows = sqlx::query!(
            r#"WITH period AS (SELECT tstzrange(from_epoch_millis($1), from_epoch_millis($2)) AS during),
               ended AS (SELECT * FROM claim_history WHERE ended_at >= from_epoch_millis($1)),
               steps (pod, event, at, message, namespace, name, submitted_by) AS (
                   SELECT pod, 'Started', placed_at, NULL, NULL, NULL, NULL FROM claims WHERE placed_at >= from_epoch_millis($1)
                   UNION ALL
                   SELECT pod, 'Started', placed_at, NULL, NULL, NULL, NULL FROM ended
                   UNION ALL
                   SELECT pod, 'Evicted', ended_at, eviction->>'message', namespace, pod_name, submitted_by FROM ended
                   WHERE eviction->>'cause' NOT IN ('Retried', 'TimeLimit', 'Requeued')
                   UNION ALL
                   SELECT pod, 'Idle', from_epoch_millis((lenient_jsonb(terms)#>>'{idle,found_at}')::bigint),
                          lenient_jsonb(terms)->>'idle', NULL, NULL, NULL
                   FROM claims WHERE strpos(terms, '"idle') > 0
                   UNION ALL
                   SELECT uid, outcome, finished_at,
                          coalesce(lenient_jsonb(last_status)#>>'{trouble,1}',
                                   'exit code ' || nullif(lenient_jsonb(last_status)->>'exitCode', '0')), NULL, NULL, NULL
                   FROM pods WHERE finished_at >= from_epoch_millis($1) AND job IS NULL
               ), grouped AS (
                   SELECT event, min(at) AS at, coalesce(p.namespace, s.namespace) AS namespace, job, min(message) AS message,
                          CASE WHEN job IS NOT NULL THEN 'Job' WHEN binding IS NOT NULL THEN 'QueueBinding' ELSE 'Pod' END AS kind,
                          CASE WHEN job IS NULL THEN coalesce(binding, p.name, s.name) END AS name,
                          coalesce(p.submitted_by, s.submitted_by) AS submitted_by
                   FROM period, steps s LEFT JOIN LATERAL (SELECT * FROM pods WHERE uid = s.pod LIMIT 1) AS p ON true
                   WHERE during @> at GROUP BY 1, 3, 4, 6, 7, 8
               ), notices AS (
                   SELECT event, at, namespace, kind, submitted_by, message, NULL AS spec, NULL AS progress,
                          coalesce(name, (SELECT name FROM objects WHERE uid = job)) AS name
                   FROM grouped g
                   WHERE event <> 'Started' OR NOT EXISTS (
                       SELECT FROM pods p LEFT JOIN claims c ON c.pod = p.uid
                       WHERE p.job = g.job AND coalesce(placed_at, started_at) < from_epoch_millis($1)
                   )
                   UNION ALL
                   SELECT 'Failed', finished_at, namespace, 'Job', submitted_by, NULL, spec, progress::text, name
                   FROM period, jobs JOIN objects USING (uid) WHERE during @> finished_at
               )
               SELECT to_json(event)::text AS "event!", rfc3339(at) AS "time!", namespace AS "namespace!", kind AS "kind!",
                      name AS "name!", submitted_by, message, spec, progress
               FROM notices WHERE name IS NOT NULL ORDER BY at, event <> 'Started'"#,
            period.start.as_millis() as i64,
            period.end.as_millis() as i64,
        );
        let mut notices = Vec::new();
        for row in rows.fetch_all(&self.pool).await.step("reading notices")? {
            let (mut event, mut message) = (from_json(&row.event)?, row.message);
            if let Some((spec, progress)) = row.spec.zip(row.progress) {
                let outcome = from_json::<JobProgress>(&progress)?.outcome(&from_json(&spec)?);
                if outcome == Some(Outcome::Succeeded) {
                    event = NoticeKind::Succeeded;
                }
            }
            if let Some(mark) = message.as_deref().filter(|_| event == NoticeKind::Idle) {
                message = Some(from_json::<Idle>(mark)?.warning());
            }
            notices.push(Notice {
                event,
                time: row.time,
                namespace: row.namespace,
                kind: row.kind,
                name: row.name,
                user: row.submitted_by,
                message,
            });
        }
        Ok(notices)
    }
}
