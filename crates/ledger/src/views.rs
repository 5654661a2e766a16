//! What `get` and `status` show. Each list is one statement, and so one moment.

use berth_model::{
    Amounts, Assignment, Binding, BindingKey, BindingRecord, Card, CardUse, DeviceRecord, HashMap,
    JobProgress, JobRecord, JobSpec, Kind, NodeRecord, NodeSpec, Outcome, PodRecord, QueueRecord,
    Reason, RuleRecord, Stored,
};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::value::RawValue;
use sqlx::postgres::PgRow;
use sqlx::{Row, postgres::PgArguments, query::Query};

use crate::books::read_nodes;
use crate::error::{Step, from_json};
use crate::rule_matches::rule_list;
use crate::{Ledger, Result};

/// What is not given is not filtered on.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

pub type Records<T> = BoxStream<'static, Result<T>>;

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Summary {
    pub pending: i64,
    pub running: i64,
    pub finished: i64,
    pub nodes: i64,
    pub queues: i64,
    pub gpus: i64,
    pub allocated_gpu_milli: i64,
    /// The queue-binding whose lease is current.
    pub leader: Option<String>,
}

/// A statement over the table `o` that gives the columns of [`stored`] first, and takes a filter.
macro_rules! listing {
    ($columns:literal, $from:literal, $condition:literal, $order:literal) => {
        concat!(
            r#"SELECT o.uid, o.manifest, to_char(o.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'), "#,
            $columns,
            " FROM ",
            $from,
            " WHERE ($1::text IS NULL OR o.namespace IN ($1, '')) AND ($2::text IS NULL OR o.name = $2) AND ",
            $condition,
            " ORDER BY ",
            $order
        )
    };
}

fn filtered(sql: &'static str, filter: &Filter) -> Query<'static, sqlx::Postgres, PgArguments> {
    sqlx::query(sql).bind(filter.namespace.clone()).bind(filter.name.clone())
}

fn stored(row: &PgRow) -> Stored {
    Stored { uid: row.get(0), manifest: row.get(1), created: row.get(2) }
}

fn optional_json<T: serde::de::DeserializeOwned + Default>(row: &PgRow, column: &str) -> Result<T> {
    Ok(row.get::<Option<&str>, _>(column).map(from_json).transpose()?.unwrap_or_default())
}

impl Ledger {
    fn records<T: Send + 'static>(
        &self,
        query: Query<'static, sqlx::Postgres, PgArguments>,
        record: fn(&PgRow) -> Result<T>,
    ) -> Records<T> {
        query.fetch(&self.pool).map(move |row| record(&row.step("listing objects")?)).boxed()
    }

    pub fn pods(&self, filter: &Filter) -> Records<PodRecord> {
        let sql = listing!(
            "o.name, job_index, patch, applied_rules, matching_rules, annotations, o.priority, outcome, cause, message,
             coalesce(c.queue, last_queue, b.queue, o.queue) AS queue, coalesce(n.name, last_node) AS node,
             coalesce(grants, last_grants) AS grants",
            "pods o LEFT JOIN claims c ON c.pod = o.uid LEFT JOIN node_books n ON n.id = c.node
             LEFT JOIN waits w ON w.lane = o.lane
             LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = o.namespace AND b.name = o.binding",
            "true",
            "o.namespace, o.name"
        );
        self.records(filtered(sql, filter), |row| {
            let cause = row.get::<Option<&str>, _>("cause").and_then(|cause| cause.parse().ok());
            Ok(PodRecord {
                stored: stored(row),
                name: row.get("name"),
                job_index: row.get::<Option<i32>, _>("job_index").map(|index| index as u32),
                assignment: Assignment {
                    patch: row
                        .get::<Option<String>, _>("patch")
                        .map(RawValue::from_string)
                        .transpose()?,
                    applied: rule_list(row.get("applied_rules")),
                    matching: rule_list(row.get("matching_rules")),
                },
                annotations: optional_json(row, "annotations")?,
                priority: row.get("priority"),
                queue: row.get("queue"),
                node: row.get("node"),
                grants: optional_json(row, "grants")?,
                outcome: row.get::<Option<&str>, _>("outcome").and_then(Outcome::of_phase),
                reason: cause.map(|cause| Reason { cause, message: row.get("message") }),
                placed_at_millis: None,
            })
        })
    }

    /// Their books are read first, in a statement of their own.
    pub async fn nodes(&self, filter: &Filter) -> Result<Records<NodeRecord>> {
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        let ids: Option<Vec<i64>> = match &filter.name {
            Some(name) => {
                let ids =
                    sqlx::query_scalar("SELECT id FROM node_books WHERE name = $1").bind(name);
                Some(ids.fetch_all(&mut *connection).await.step("finding a node")?)
            }
            None => None,
        };
        let books = read_nodes(connection, ids.as_deref())
            .await?
            .into_iter()
            .map(|(_, name, book)| (name, book));
        let mut books: HashMap<_, _> = books.collect();
        let sql = listing!("o.name", "objects o", "kind = 'Node'", "o.name");
        let nodes = self
            .records(filtered(sql, filter), |row| Ok((stored(row), row.get::<String, _>("name"))));
        Ok(nodes
            .map_ok(move |(stored, name)| NodeRecord {
                stored,
                book: books.remove(&name).unwrap_or_default(),
            })
            .boxed())
    }

    /// The filter's name is a node's, or `NODE.ID`.
    pub fn devices(&self, filter: &Filter) -> Records<DeviceRecord> {
        let query = sqlx::query(
            "WITH holders AS (
                 SELECT c.node, (card->>'slot')::int AS slot, array_agg(p.namespace || '/' || p.name ORDER BY p.arrival) AS pods
                 FROM claims c JOIN pods p ON p.uid = c.pod, jsonb_array_elements(c.cards) AS card GROUP BY 1, 2
             )
             SELECT n.name, o.spec, d.id, memory_mib, present, used_milli, used_memory_mib, used_whole, coalesce(pods, '{}')
             FROM devices d JOIN node_books n ON n.id = d.node LEFT JOIN holders USING (node, slot)
             JOIN objects o ON o.kind = 'Node' AND o.namespace = '' AND o.name = n.name
             WHERE (present OR pods IS NOT NULL) AND ($1::text IS NULL OR $1 IN (n.name, n.name || '.' || d.id))
             ORDER BY n.name, slot",
        );
        self.records(query.bind(filter.name.clone()), |row| {
            let used = CardUse { milli: row.get(5), memory_mib: row.get(6), whole: row.get(7) };
            let card = Card {
                id: row.get(2),
                memory_mib: row.get::<i64, _>(3) as u32,
                present: row.get(4),
                used,
            };
            let model = from_json::<NodeSpec>(row.get(1))?.gpu_model().to_owned();
            Ok(DeviceRecord { node: row.get(0), model, card, pods: row.get(8) })
        })
    }

    pub fn queues(&self, filter: &Filter) -> Records<QueueRecord> {
        let sql = listing!(
            "used::text, coalesce(pending, 0) AS pending",
            "objects o JOIN queue_books q ON q.name = o.name LEFT JOIN (
                 SELECT coalesce(b.queue, p.queue) AS name, count(*) AS pending FROM pods p
                 LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
                 WHERE outcome IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = p.uid) GROUP BY 1
             ) AS waiting ON waiting.name = o.name",
            "kind = 'Queue'",
            "o.name"
        );
        self.records(filtered(sql, filter), |row| {
            Ok(QueueRecord {
                stored: stored(row),
                used: from_json::<Amounts>(row.get("used"))?,
                pending: row.get("pending"),
            })
        })
    }

    /// With `queue`, only the bindings that name it, and the oldest first.
    pub fn bindings(&self, filter: &Filter, queue: Option<&str>) -> Records<BindingRecord> {
        let sql = listing!(
            "o.namespace, o.name, o.spec, o.priority, scheduled, pending",
            "objects o, LATERAL (
                 SELECT count(*) FILTER (WHERE c.pod IS NOT NULL OR last_node IS NOT NULL) AS scheduled,
                        count(*) FILTER (WHERE c.pod IS NULL AND outcome IS NULL) AS pending
                 FROM pods p LEFT JOIN claims c ON c.pod = p.uid WHERE p.namespace = o.namespace AND p.binding = o.name
             ) AS members",
            "kind = 'QueueBinding' AND ($3::text IS NULL OR o.queue = $3)",
            "CASE WHEN $3 IS NOT NULL THEN o.created_at END, o.namespace, o.name"
        );
        self.records(filtered(sql, filter).bind(queue.map(str::to_owned)), |row| {
            let key = BindingKey { namespace: row.get("namespace"), name: row.get("name") };
            let binding = Binding {
                key,
                spec: from_json(row.get("spec"))?,
                priority: row.get("priority"),
                job_succeeded: 0,
            };
            Ok(BindingRecord {
                stored: stored(row),
                binding,
                scheduled: row.get("scheduled"),
                pending: row.get("pending"),
            })
        })
    }

    pub fn jobs(&self, filter: &Filter) -> Records<JobRecord> {
        let sql = listing!(
            "spec, progress::text",
            "objects o JOIN jobs USING (uid)",
            "kind = 'Job'",
            "o.namespace, o.name"
        );
        self.records(filtered(sql, filter), |row| {
            let progress: JobProgress = from_json(row.get("progress"))?;
            let outcome = progress.outcome(&from_json::<JobSpec>(row.get("spec"))?);
            Ok(JobRecord { stored: stored(row), progress, outcome })
        })
    }

    /// Cluster rules and namespaced ones, in the order in which they apply.
    pub fn rule_records(&self, filter: &Filter) -> Records<RuleRecord> {
        let sql = listing!(
            "coalesce(pods, 0) AS pods",
            "objects o LEFT JOIN (
                 SELECT rule, count(*) AS pods FROM pods, string_to_table(matching_rules, ',') AS rule
                 WHERE matching_rules <> '' AND outcome IS NULL GROUP BY rule
             ) AS matches ON rule = ltrim(o.namespace || '/' || o.name, '/')",
            "kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule')",
            "(spec::json->>'order')::int, o.namespace, o.name"
        );
        self.records(filtered(sql, filter), |row| {
            Ok(RuleRecord { stored: stored(row), matching_pods: row.get("pods") })
        })
    }

    pub fn priority_classes(&self, filter: &Filter) -> Records<Stored> {
        let sql = listing!("o.name", "objects o", "kind = $3", "o.name");
        self.records(filtered(sql, filter).bind(Kind::PriorityClass.name()), |row| Ok(stored(row)))
    }

    /// Reads counters only, so its cost does not grow with the number of pods or nodes.
    pub async fn summary(&self) -> Result<Summary> {
        sqlx::query_as(
            "SELECT t.*, q.*, (SELECT holder FROM leadership WHERE expires_at > now()) AS leader,
                    (SELECT count(*) FROM objects WHERE kind = 'Queue') AS queues
             FROM (SELECT sum(pending)::bigint AS pending, sum(finished)::bigint AS finished,
                          sum(nodes)::bigint AS nodes, sum(gpus)::bigint AS gpus FROM tallies) AS t,
                  (SELECT coalesce(sum((used->>'pods')::bigint), 0)::bigint AS running,
                          coalesce(sum((used->>'nvidia.com/gpu')::bigint) / 1000, 0)::bigint AS allocated_gpu_milli
                   FROM queue_books) AS q",
        )
        .fetch_one(&self.pool)
        .await
        .step("reading the status")
    }
}
