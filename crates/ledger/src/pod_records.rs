//! Pods as `berth get` lists them.

use berth_lifecycle::resize::ResizeState;
use berth_model::pod::{Assignment, Outcome};
use berth_model::reason::Reason;
use berth_model::records::{PodRecord, Stored, TerminatingPod};
use serde_json::value::RawValue;

use crate::json::or_default;
use crate::rule_matches::split_rules;
use crate::{Filter, Key, Ledger, Records};

impl Ledger {
    pub fn pods(&self, filter: &Filter) -> Records<PodRecord> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query!(
            r#"SELECT o.uid AS "uid!", o.manifest AS "manifest!", rfc3339(o.created_at) AS created,
                      o.namespace AS "namespace!", o.name AS "name!", job_index, patch,
                      applied_rules AS "applied_rules!", matching_rules AS "matching_rules!", annotations,
                      o.priority AS "priority!", outcome, cause AS "cause?", message AS "message?",
                      coalesce(c.queue, last_queue, b.queue, o.queue) AS "queue!", coalesce(n.name, last_node) AS node, coalesce(grants, last_grants) AS grants, o.submitted_by,
                      rfc3339(coalesce(placed_at, started_at)) AS started, 
                      date_part('epoch', coalesce(finished_at, now()) - coalesce(placed_at, started_at)) AS run_seconds, split_part(trace, '-', 2) AS trace_id,
                      preemptions AS "preemptions!", moves AS "moves!",
                      CASE WHEN strpos(terms, '"idle":') > 0 THEN lenient_jsonb(terms)->>'idle' END AS idle, leaves_at IS NOT NULL AND failure IS NULL AS "is_terminating!",
                      is_preemption AS "is_preemption?", note AS "reservation_note?", o.attempt AS "attempt!",
                      coalesce(c.status, last_status) AS status, cores, plugins, resize, o.binding,
                      mirror_digest IS NOT NULL AS "is_mirrored!",
                      CASE WHEN o.manifest = '' THEN (SELECT template FROM jobs WHERE uid = o.job) END AS template
               FROM pods o LEFT JOIN claims c ON c.pod = o.uid LEFT JOIN node_books n ON n.id = c.node
               LEFT JOIN waits w ON w.lane = o.lane
               LEFT JOIN (SELECT unnest(pods) AS pod, is_preemption, note FROM holds) AS h ON h.pod = o.uid
               LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = o.namespace AND b.name = o.binding
               WHERE ($1::text[] IS NULL OR o.namespace = ANY ($1 || ''::text)) AND ($2::text IS NULL OR o.name = $2)
                 AND ($3::text IS NULL OR (o.namespace, o.name) > ($3, $4))
                 AND ($6::text IS NULL OR coalesce(n.name, last_node) = $6) AND ($7::uuid[] IS NULL OR o.uid = ANY ($7))
                 AND ($8::text IS NULL OR o.job IN (SELECT uid FROM objects WHERE kind = 'Job' AND name = $8))
               ORDER BY o.namespace, o.name LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
            filter.node,
            filter.uids.as_deref(),
            filter.job,
        );
        self.records(query, |row| {
            let cause = row.cause.and_then(|cause| cause.parse().ok());
            let mut reason =
                cause.zip(row.message).map(|(cause, message)| Reason { cause, message });
            if let Some((is_preemption, note)) = row.is_preemption.zip(row.reservation_note) {
                reason = Some(Reason::of_reserved(reason, is_preemption, &note));
            }
            let manifest = row.template.unwrap_or(row.manifest);
            let record = PodRecord {
                stored: Stored { uid: row.uid, manifest, created: row.created },
                name: row.name.clone(),
                binding: row.binding,
                is_mirrored: row.is_mirrored,
                job_index: row.job_index.map(|index| index as u32),
                assignment: Assignment {
                    patch: row.patch.map(RawValue::from_string).transpose()?,
                    applied: split_rules(&row.applied_rules),
                    matching: split_rules(&row.matching_rules),
                },
                annotations: or_default(row.annotations.as_deref())?,
                priority: row.priority,
                queue: row.queue,
                node: row.node,
                grants: or_default(row.grants.as_deref())?,
                cores: or_default(row.cores.as_deref())?,
                plugin_allocations: or_default(row.plugins.as_deref())?,
                is_resizing: or_default::<ResizeState>(row.resize.as_deref())?.is_pending(),
                outcome: row.outcome.as_deref().and_then(Outcome::of_phase),
                reason,
                evictions: row.preemptions as u32,
                moves: row.moves as u32,
                idle: or_default(row.idle.as_deref())?,
                is_terminating: row.is_terminating,
                placed_after: None,
                submitted_by: row.submitted_by,
                trace_id: row.trace_id,
                attempt: row.attempt,
                started: row.started,
                run_seconds: row.run_seconds,
                status: or_default(row.status.as_deref())?,
            };
            Ok((Key(row.namespace, row.name), record))
        })
    }

    /// Deleted pods, which keep their allocations until they have stopped.
    pub fn terminating_pods(&self, filter: &Filter) -> Records<TerminatingPod> {
        let (after_namespace, after_name) = filter.after_key();
        let query = sqlx::query_as!(
            TerminatingPod,
            r#"SELECT pod AS uid, deleted_in AS "namespace!", deleted_name AS "name!", queue, n.name AS node,
                      grants AS devices, rfc3339(leaves_at) AS "deadline!"
               FROM claims JOIN node_books n ON n.id = node
               WHERE deleted_in IS NOT NULL AND deleted_name IS NOT NULL
                 AND ($1::text[] IS NULL OR deleted_in = ANY ($1)) AND ($2::text IS NULL OR deleted_name = $2)
                 AND ($3::text IS NULL OR (deleted_in, deleted_name) > ($3, $4)) AND ($6::text IS NULL OR n.name = $6)
               ORDER BY deleted_in, deleted_name LIMIT $5"#,
            filter.namespaces.as_deref(),
            filter.name,
            after_namespace,
            after_name,
            filter.row_limit(),
            filter.node,
        );
        self.records(query, |pod| Ok((Key(pod.namespace.clone(), pod.name.clone()), pod)))
    }
}
