//! What `get` shows. Each list is one statement, and so one moment.

use berth_model::cards::{Card, CardUsage};
use berth_model::job::{JobProgress, JobSpec};
use berth_model::node::NodeSpec;
use berth_model::node_info::Lease;
use berth_model::object::Kind;
use berth_model::pod::{Assignment, Outcome};
use berth_model::queue::{Binding, BindingKey};
use berth_model::reason::Reason;
use berth_model::records::{BindingRecord, ChangeRecord, DeviceRecord, JobRecord, NodeRecord, PodRecord, RuleRecord, Stored, TerminatingPod};
use berth_model::HashMap;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde_json::value::RawValue;
use sqlx::postgres::PgRow;
use sqlx::{Row, postgres::PgArguments, query::Query};

use crate::books::read_nodes;
use crate::claims::or_empty;
use crate::error::{Step, from_json};
use crate::resize::Resizing;
use crate::rule_matches::rule_list;
use crate::{Ledger, Result, row_stream};

/// An item's place in its list, from which the next page goes on.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Key(pub String, pub String);

/// What is not given is not filtered on.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Objects of the whole cluster are listed whatever this says.
    pub namespaces: Option<Vec<String>>,
    /// For events, the namespaces whose pods may be named.
    pub visible: Option<Vec<String>>,
    pub name: Option<String>,
    /// For pods and devices, the node that they are on.
    pub node: Option<String>,
    /// For pods.
    pub uids: Option<Vec<uuid::Uuid>>,
    /// For pods, the name of their Job.
    pub job: Option<String>,
    pub after: Option<Key>,
    pub limit: Option<u32>,
    /// Asks for [`Ledger::terminating_pods`] in place of the other pods.
    pub terminating: bool,
}

pub type Records<T> = BoxStream<'static, Result<(Key, T)>>;

/// A statement over the table `o` that gives the columns of [`stored`] first, and takes a filter
/// as `$1` to `$5`.
macro_rules! listing {
    ($columns:literal, $from:literal, $condition:literal) => {
        listing!($columns, $from, $condition, "o.namespace, o.name")
    };
    ($columns:literal, $from:literal, $condition:literal, $order:literal) => {
        concat!(
            "SELECT o.uid, o.manifest, ", rfc3339!("o.created_at"), ", o.namespace AS key_a, o.name AS key_b, ", $columns,
            " FROM ", $from,
            " WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)",
            " AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4)) AND ", $condition,
            " ORDER BY ", $order, " LIMIT $5"
        )
    };
}

fn filtered(sql: &'static str, filter: &Filter) -> Query<'static, sqlx::Postgres, PgArguments> {
    let (first, second) = filter.after.clone().map(|Key(first, second)| (first, second)).unzip();
    let query = sqlx::query(sql).bind(filter.namespaces.clone()).bind(filter.name.clone());
    query.bind(first).bind(second).bind(filter.limit.map(i64::from))
}

fn stored(row: &PgRow) -> Stored {
    Stored { uid: row.get(0), manifest: row.get(1), created: row.get(2) }
}

impl Ledger {
    pub(crate) fn records<T: Send + 'static>(
        &self,
        query: Query<'static, sqlx::Postgres, PgArguments>,
        record: fn(&PgRow) -> Result<T>,
    ) -> Records<T> {
        let keyed = move |row: PgRow| Ok((Key(row.get("key_a"), row.get("key_b")), record(&row)?));
        let rows = row_stream::fetch(self.pool.clone(), query);
        rows.map(move |row| keyed(row.step("listing objects")?)).boxed()
    }

    pub fn pods(&self, filter: &Filter) -> Records<PodRecord> {
        let sql = listing!(
            "o.name, job_index, patch, applied_rules, matching_rules, annotations, o.priority, outcome, cause, message,
             coalesce(c.queue, last_queue, b.queue, o.queue) AS queue, coalesce(n.name, last_node) AS node,
             coalesce(grants, last_grants) AS grants, submitted_by, split_part(trace, '-', 2) AS trace_id,
             preemptions, leaves_at IS NOT NULL AND failure IS NULL AS is_leaving, is_preemption, note, o.attempt,
             coalesce(c.status, last_status) AS status, cores, plugins, resize, o.binding, mirror_digest IS NOT NULL AS is_mirrored,
             CASE WHEN o.manifest = '' THEN (SELECT template FROM jobs WHERE uid = o.job) END AS template",
            "pods o LEFT JOIN claims c ON c.pod = o.uid LEFT JOIN node_books n ON n.id = c.node
             LEFT JOIN waits w ON w.lane = o.lane
             LEFT JOIN (SELECT unnest(pods) AS pod, is_preemption, note FROM holds) AS h ON h.pod = o.uid
             LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = o.namespace AND b.name = o.binding",
            "($6::text IS NULL OR coalesce(n.name, last_node) = $6) AND ($7::uuid[] IS NULL OR o.uid = ANY ($7))
             AND ($8::text IS NULL OR o.job IN (SELECT uid FROM objects WHERE kind = 'Job' AND name = $8))"
        );
        self.records(
            filtered(sql, filter)
                .bind(filter.node.clone())
                .bind(filter.uids.clone())
                .bind(filter.job.clone()),
            |row| {
                let cause =
                    row.get::<Option<&str>, _>("cause").and_then(|cause| cause.parse().ok());
                let mut reason = cause.map(|cause| Reason { cause, message: row.get("message") });
                if let Some(note) = row.get("note") {
                    reason = Some(Reason::of_reserved(reason, row.get("is_preemption"), note));
                }
                let mut stored = stored(row);
                if let Some(template) = row.get("template") {
                    stored.manifest = template;
                }
                Ok(PodRecord {
                    stored,
                    name: row.get("name"),
                    binding: row.get("binding"),
                    is_mirrored: row.get("is_mirrored"),
                    job_index: row.get::<Option<i32>, _>("job_index").map(|index| index as u32),
                    assignment: Assignment {
                        patch: row
                            .get::<Option<String>, _>("patch")
                            .map(RawValue::from_string)
                            .transpose()?,
                        applied: rule_list(row.get("applied_rules")),
                        matching: rule_list(row.get("matching_rules")),
                    },
                    annotations: or_empty(row.get("annotations"))?,
                    priority: row.get("priority"),
                    queue: row.get("queue"),
                    node: row.get("node"),
                    grants: or_empty(row.get("grants"))?,
                    cores: or_empty(row.get("cores"))?,
                    plugin_parts: or_empty(row.get("plugins"))?,
                    is_resizing: or_empty::<Resizing>(row.get("resize"))?.pending.is_some(),
                    outcome: row.get::<Option<&str>, _>("outcome").and_then(Outcome::of_phase),
                    reason,
                    preemptions: row.get::<i32, _>("preemptions") as u32,
                    is_leaving: row.get("is_leaving"),
                    placed_after: None,
                    submitted_by: row.get("submitted_by"),
                    trace_id: row.get("trace_id"),
                    attempt: row.get("attempt"),
                    status: or_empty(row.get("status"))?,
                })
            },
        )
    }

    /// The pods that have been deleted, and keep their room until they have stopped.
    pub fn terminating_pods(&self, filter: &Filter) -> Records<TerminatingPod> {
        let query = filtered(
            concat!(
                "SELECT pod, deleted_in AS key_a, deleted_name AS key_b, queue, n.name AS node, grants, ",
                rfc3339!("leaves_at"),
                " AS deadline FROM claims JOIN node_books n ON n.id = node
                 WHERE deleted_in IS NOT NULL AND deleted_name IS NOT NULL AND ($1::text[] IS NULL OR deleted_in = ANY ($1))
                   AND ($2::text IS NULL OR deleted_name = $2) AND ($3::text IS NULL OR (deleted_in, deleted_name) > ($3, $4))
                   AND ($6::text IS NULL OR n.name = $6)
                 ORDER BY deleted_in, deleted_name LIMIT $5"
            ),
            filter,
        );
        self.records(query.bind(filter.node.clone()), |row| {
            Ok(TerminatingPod {
                uid: row.get("pod"),
                namespace: row.get("key_a"),
                name: row.get("key_b"),
                queue: row.get("queue"),
                node: row.get("node"),
                devices: row.get("grants"),
                deadline: row.get("deadline"),
            })
        })
    }

    /// Their books are read first, in a statement of their own.
    pub async fn nodes(&self, filter: &Filter) -> Result<Records<NodeRecord>> {
        let sql = listing!(
            "b.id, state, facts",
            "objects o JOIN node_books b ON b.name = o.name LEFT JOIN agents ON node = o.name",
            "kind = 'Node'"
        );
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        let mut ids: Option<Vec<i64>> = None;
        if filter.name.is_some() || filter.limit.is_some() {
            let rows =
                filtered(sql, filter).fetch_all(&mut *connection).await.step("finding nodes")?;
            ids = Some(rows.iter().map(|row| row.get("id")).collect());
        }
        let books = read_nodes(connection, ids.as_deref())
            .await?
            .into_iter()
            .map(|(_, name, book)| (name, book));
        let mut books: HashMap<_, _> = books.collect();
        let nodes = self.records(filtered(sql, filter), |row| {
            let lease = row.get::<Option<&str>, _>("state").map(Lease::named);
            Ok((stored(row), lease.zip(or_empty(row.get("facts"))?)))
        });
        let with_book = move |(key, (stored, agent)): (Key, _)| {
            let book = books.remove(&key.1).unwrap_or_default();
            (key, NodeRecord { stored, book, agent })
        };
        Ok(nodes.map_ok(with_book).boxed())
    }

    /// The filter's name is a node's, or `NODE.ID`. Only pods of its namespaces are named.
    pub fn devices(&self, filter: &Filter) -> Records<DeviceRecord> {
        let query = filtered(
            "WITH holders AS (
                 SELECT c.node, (card->>'slot')::int AS slot, array_agg(p.namespace || '/' || p.name ORDER BY p.arrival) AS pods
                 FROM claims c JOIN pods p ON p.uid = c.pod, jsonb_array_elements(c.cards) AS card
                 WHERE $1::text[] IS NULL OR p.namespace = ANY ($1) GROUP BY 1, 2
             ), listed AS (
                 SELECT n.name, d.resource, d.id, memory_mib, present, used_milli, used_memory_mib, used_whole, pods, a.facts,
                        lpad(slot::text, 6, '0') COLLATE \"C\" AS place
                 FROM devices d JOIN node_books n ON n.id = d.node LEFT JOIN holders USING (node, slot)
                 LEFT JOIN agent_devices a ON (a.node, a.resource, a.id) = (n.name, d.resource, d.id)
                 WHERE present OR pods IS NOT NULL OR a.facts IS NOT NULL
                 UNION ALL SELECT n.name, a.resource, a.id, coalesce((lenient_jsonb(a.facts)->>'memoryMib')::bigint, 0), true, CASE WHEN b.pod IS NULL THEN 0 ELSE 1000 END, 0, 0,
                        array_remove(ARRAY[p.namespace || '/' || p.name], NULL), a.facts, a.resource || ' ' || a.id
                 FROM agent_devices a JOIN node_books n ON n.name = a.node
                 LEFT JOIN device_bookings b ON (b.node, b.resource, b.id) = (n.id, a.resource, a.id)
                 LEFT JOIN pods p ON p.uid = b.pod AND ($1::text[] IS NULL OR p.namespace = ANY ($1))
                 WHERE NOT EXISTS (SELECT FROM devices d WHERE (d.node, d.resource, d.id) = (n.id, a.resource, a.id))
             )
             SELECT d.name, o.spec, d.id, memory_mib, present, used_milli, used_memory_mib, used_whole, coalesce(pods, '{}'),
                    resource, facts, d.name AS key_a, place AS key_b
             FROM listed d JOIN objects o ON o.kind = 'Node' AND o.namespace = '' AND o.name = d.name
             WHERE ($2::text IS NULL OR $2 IN (d.name, d.name || '.' || d.id, concat_ws('.', d.name, replace(resource, '/', '.'), d.id)))
               AND ($3::text IS NULL OR (d.name, place) > ($3, $4)) AND ($6::text IS NULL OR d.name = $6)
             ORDER BY d.name, place LIMIT $5",
             filter,
        );
        self.records(query.bind(filter.node.clone()), |row| {
            let used = CardUsage { milli: row.get(5), memory_mib: row.get(6), whole: row.get(7) };
            let card = Card {
                id: row.get(2),
                memory_mib: row.get::<i64, _>(3) as u32,
                present: row.get(4),
                used,
            };
            let model = from_json::<NodeSpec>(row.get(1))?.gpu_model().to_owned();
            let (resource, facts) = (row.get("resource"), or_empty(row.get("facts"))?);
            Ok(DeviceRecord { node: row.get(0), model, resource, card, facts, pods: row.get(8) })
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
            "kind = 'QueueBinding' AND ($6::text IS NULL OR o.queue = $6)",
            "CASE WHEN $6 IS NOT NULL THEN o.created_at END, o.namespace, o.name"
        );
        self.records(filtered(sql, filter).bind(queue.map(str::to_owned)), |row| {
            let key = BindingKey { namespace: row.get("namespace"), name: row.get("name") };
            let binding = Binding::new(key, from_json(row.get("spec"))?, row.get("priority"));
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
            "spec, progress::text, submitted_by",
            "objects o JOIN jobs USING (uid)",
            "kind = 'Job'"
        );
        self.records(filtered(sql, filter), |row| {
            let progress: JobProgress = from_json(row.get("progress"))?;
            let outcome = progress.outcome(&from_json::<JobSpec>(row.get("spec"))?);
            Ok(JobRecord {
                stored: stored(row),
                progress,
                submitted_by: row.get("submitted_by"),
                outcome,
            })
        })
    }

    /// Cluster rules and namespaced ones.
    pub fn rule_records(&self, filter: &Filter) -> Records<RuleRecord> {
        let sql = listing!(
            "coalesce(pods, 0) AS pods",
            "objects o LEFT JOIN (
                 SELECT rule, count(*) AS pods FROM pods, string_to_table(matching_rules, ',') AS rule
                 WHERE matching_rules <> '' AND finished_at IS NULL GROUP BY rule
             ) AS matches ON rule = ltrim(o.namespace || '/' || o.name, '/')",
            "kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule')"
        );
        self.records(filtered(sql, filter), |row| {
            Ok(RuleRecord { stored: stored(row), matching_pods: row.get("pods") })
        })
    }

    pub fn stored_objects(&self, kind: Kind, filter: &Filter) -> Records<Stored> {
        let sql = listing!("o.name", "objects o", "kind = $6");
        self.records(filtered(sql, filter).bind(kind.name()), |row| Ok(stored(row)))
    }

    /// Oldest first. A caller that is held to some namespaces sees only what was done in them.
    pub fn changes(&self, filter: &Filter) -> Records<ChangeRecord> {
        let after = filter
            .after
            .as_ref()
            .and_then(|key| Some((key.0.parse::<i64>().ok()?, key.1.parse::<i64>().ok()?)));
        let (row, position) = after.unwrap_or_default();
        let query = sqlx::query(concat!(
            "SELECT id::text AS key_a, position::text AS key_b, actor, action, kind, namespace, name, trace_id, ",
            rfc3339!("at"),
            " AS time FROM changes, unnest(actions, kinds, namespaces, names) WITH ORDINALITY AS o (action, kind, namespace, name, position)
             WHERE ($1::text[] IS NULL OR (namespaces && $1 AND namespace = ANY ($1)))
               AND ($2::text IS NULL OR ($2 = ANY (names) AND name = $2))
               AND id >= $3 AND (id, position) > ($3, $4) ORDER BY id, position LIMIT $5",
        ));
        let query = query.bind(filter.namespaces.clone()).bind(filter.name.clone());
        self.records(query.bind(row).bind(position).bind(filter.limit.map(i64::from)), |row| {
            Ok(ChangeRecord {
                id: format!("{}.{}", row.get::<&str, _>("key_a"), row.get::<&str, _>("key_b")),
                time: row.get("time"),
                actor: row.get("actor"),
                action: row.get("action"),
                kind: row.get("kind"),
                namespace: row.get("namespace"),
                name: row.get("name"),
                trace_id: row.get("trace_id"),
            })
        })
    }
}
