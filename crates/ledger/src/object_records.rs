//! Bindings, Jobs, rules and plain objects as `berth get` lists them.

use berth_model::job::{JobProgress, JobSpec};
use berth_model::object::Kind;
use berth_model::queue::{Binding, BindingKey};
use berth_model::records::{BindingRecord, JobRecord, RuleRecord, Stored};

use crate::json::from_json;
use crate::{Filter, Key, Ledger, Records};

impl Ledger {
    /// With `queue`, only that queue's bindings, oldest first.
    pub fn bindings(&self, filter: &Filter, queue: Option<&str>) -> Records<BindingRecord> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query!(
            r#"SELECT o.uid, o.manifest, rfc3339(o.created_at) AS created, o.namespace, o.name, o.spec, o.priority,
                      scheduled AS "scheduled!", pending AS "pending!"
               FROM objects o, LATERAL (
                   SELECT count(*) FILTER (WHERE c.pod IS NOT NULL OR last_node IS NOT NULL) AS scheduled,
                          count(*) FILTER (WHERE c.pod IS NULL AND outcome IS NULL) AS pending
                   FROM pods p LEFT JOIN claims c ON c.pod = p.uid WHERE p.namespace = o.namespace AND p.binding = o.name
               ) AS members
               WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)
                 AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4))
                 AND kind = 'QueueBinding' AND ($6::text IS NULL OR o.queue = $6)
               ORDER BY CASE WHEN $6 IS NOT NULL THEN o.created_at END, o.namespace, o.name LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
            queue,
        );
        self.records(query, |row| {
            let key = BindingKey::new(&row.namespace, &row.name);
            let record = BindingRecord {
                stored: Stored { uid: row.uid, manifest: row.manifest, created: row.created },
                binding: Binding::new(key, from_json(&row.spec)?, row.priority),
                scheduled: row.scheduled,
                waiting: row.pending,
            };
            Ok((Key(row.namespace, row.name), record))
        })
    }

    pub fn jobs(&self, filter: &Filter) -> Records<JobRecord> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query!(
            r#"SELECT o.uid, o.manifest, rfc3339(o.created_at) AS created, o.namespace, o.name, spec,
                      progress::text AS "progress!", submitted_by
               FROM objects o JOIN jobs USING (uid)
               WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)
                 AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4)) AND kind = 'Job'
               ORDER BY o.namespace, o.name LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
        );
        self.records(query, |row| {
            let progress: JobProgress = from_json(&row.progress)?;
            let spec: JobSpec = from_json(&row.spec)?;
            let record = JobRecord {
                stored: Stored { uid: row.uid, manifest: row.manifest, created: row.created },
                outcome: progress.outcome(&spec),
                failure: progress.cause_of_failure(&spec),
                progress,
                submitted_by: row.submitted_by,
            };
            Ok((Key(row.namespace, row.name), record))
        })
    }

    /// Both cluster rules and namespaced rules.
    pub fn rule_records(&self, filter: &Filter) -> Records<RuleRecord> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query!(
            r#"SELECT o.uid AS "uid!", o.manifest AS "manifest!", rfc3339(o.created_at) AS created,
                      o.namespace AS "namespace!", o.name AS "name!", coalesce(pods, 0) AS "matching_pods!"
               FROM objects o LEFT JOIN (
                   SELECT rule, count(*) AS pods FROM pods, string_to_table(matching_rules, ',') AS rule
                   WHERE matching_rules <> '' AND finished_at IS NULL GROUP BY rule
               ) AS matches ON rule = ltrim(o.namespace || '/' || o.name, '/')
               WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)
                 AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4))
                 AND kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule')
               ORDER BY o.namespace, o.name LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
        );
        self.records(query, |row| {
            let stored = Stored { uid: row.uid, manifest: row.manifest, created: row.created };
            Ok((
                Key(row.namespace, row.name),
                RuleRecord { stored, matching_pods: row.matching_pods },
            ))
        })
    }

    pub fn stored_objects(&self, kind: Kind, filter: &Filter) -> Records<Stored> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query!(
            "SELECT uid, manifest, rfc3339(created_at) AS created, namespace, name FROM objects
             WHERE ($1::text[] IS NULL OR namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR name = $2)
               AND ($3::text IS NULL OR (namespace, name) > ($3, $4)) AND kind = $6
             ORDER BY namespace, name LIMIT $5",
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
            kind.name(),
        );
        self.records(query, |row| {
            let stored = Stored { uid: row.uid, manifest: row.manifest, created: row.created };
            Ok((Key(row.namespace, row.name), stored))
        })
    }
}
