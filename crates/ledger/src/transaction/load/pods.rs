//! Loads pods and their allocations.

use std::sync::Arc;

use berth_lifecycle::allocation::{AllocationRow, AllocationState, Executor};
use berth_lifecycle::pod::{JobIndex, JobUid, PodRow, PodSource, PodTemplate};
use berth_model::allocation::AllocationId;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::pod::{Assignment, Lane, LaneId, Outcome, PodUid};
use berth_model::queue::BindingKey;
use berth_model::run::RunId;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::Loader;
use crate::Result;
use crate::error::Step;
use crate::json::{from_json, or_default};
use crate::sql::{ROWS_AT_ONCE, column, duration, timestamp};

#[derive(Clone, Copy)]
pub enum NodePods {
    All,
    WithExecutor,
    WithoutExecutor,
}

fn optional<T: DeserializeOwned>(json: Option<String>) -> Result<Option<T>> {
    json.as_deref().map(from_json).transpose()
}

impl Loader<'_> {
    /// Locks pods in order of UID, and reads them with their allocations.
    pub async fn lock_pods(&mut self, mut pods: Vec<PodUid>) -> Result<()> {
        pods.sort_unstable();
        pods.dedup();
        for pods in pods.chunks(ROWS_AT_ONCE) {
            let rows = sqlx::query!(
                r#"SELECT uid, namespace, name, lane, binding, job, job_index, duration_ms, attempt, preemptions, moves, outcome, failure, is_recovered, trace, gates, retry_policy, retries, mirror_digest IS NOT NULL AS "is_mirrored!",
                          epoch_millis(coalesce(requeued_at, created_at)) AS "queued_at!"
                   FROM pods WHERE uid = ANY ($1) ORDER BY uid FOR NO KEY UPDATE"#,
                &column(pods, |uid| uid.0),
            );
            for row in rows.fetch_all(&mut *self.connection).await.step("locking pods")? {
                let uid = PodUid(row.uid);
                if let Some(trace) = row.trace {
                    self.loaded.traces.insert(uid, trace);
                }
                let job = row.job.zip(row.job_index);
                self.loaded.state.put_pod(PodRow {
                    uid,
                    gang: row.binding.map(|name| Arc::new(BindingKey::new(&row.namespace, &name))),
                    namespace: row.namespace,
                    name: row.name,
                    lane: LaneId(row.lane),
                    job: job.map(|(job, index)| JobIndex { job: JobUid(job), index: index as u32 }),
                    is_mirrored: row.is_mirrored,
                    duration: row.duration_ms.map(duration),
                    attempt: row.attempt,
                    evictions: row.preemptions as u32,
                    moves: row.moves as u32,
                    queued_at: timestamp(row.queued_at),
                    outcome: row.outcome.as_deref().and_then(Outcome::of_phase),
                    failure: optional(row.failure)?,
                    is_recovered: row.is_recovered,
                    gates: or_default(row.gates.as_deref())?,
                    retry_policy: or_default(row.retry_policy.as_deref())?,
                    retries: row.retries as u32,
                });
            }
            // A later statement: placing a pod leaves its row alone, so the statement that waited
            // for the lock would not see the allocation.
            self.read_allocations(pods).await?;
        }
        Ok(())
    }

    async fn read_allocations(&mut self, pods: &[PodUid]) -> Result<()> {
        // The LIMIT makes it a look-up, since with stale statistics a join reads every allocation.
        let rows = sqlx::query!(
            r#"SELECT id AS "id!", pod AS "pod!", attempt AS "attempt!", state AS "state!", has_agent AS "has_agent!",
                      queue AS "queue!", node AS "node!", resources::text AS "resources!", cards::text AS "cards!",
                      gpu_micros AS "gpu_micros!", model AS "model!", grants AS "grants!", terms AS "meta!",
                      cores, resource_claims, plugins, checkpoint, status, resize, deleted_in, deleted_name,
                      epoch_millis(placed_at) AS "started_at!", epoch_millis(ends_at) AS ends_at,
                      epoch_millis(leaves_at) AS grace_ends_at,
                      (eviction || jsonb_build_object('at', epoch_millis((eviction->>'at')::timestamptz)))::text AS eviction
               FROM unnest($1::uuid[]) AS uid, LATERAL (SELECT * FROM claims WHERE pod = uid LIMIT 1) AS c"#,
            &column(pods, |uid| uid.0),
        );
        for row in rows.fetch_all(&mut *self.connection).await.step("reading allocations")? {
            let pod = PodUid(row.pod);
            let deadline = timestamp(row.grace_ends_at.unwrap_or(0));
            let state = match (row.state.as_str(), row.deleted_in) {
                ("placed", _) => AllocationState::Placed,
                (_, None) => AllocationState::Stopping { deadline },
                (_, Some(namespace)) => {
                    AllocationState::Deleted { deadline, namespace, name: row.deleted_name }
                }
            };
            let executor = if self.loaded.state.pod(pod).is_some_and(|pod| pod.is_mirrored) {
                Executor::Kubelet
            } else if row.has_agent {
                Executor::Agent
            } else {
                Executor::None
            };
            let placement = Placement {
                node: NodeId(row.node),
                generation: 0,
                resources: from_json(&row.resources)?,
                cards: from_json(&row.cards)?,
                gpu_micros: row.gpu_micros.into(),
                model: row.model.into(),
                grants: from_json(&row.grants)?,
                cores: or_default(row.cores.as_deref())?,
                claims: or_default(row.resource_claims.as_deref())?,
            };
            self.loaded.state.put_allocation(AllocationRow {
                id: AllocationId(row.id),
                owner: RunId { pod, attempt: row.attempt },
                state,
                executor,
                queue: row.queue.into(),
                placement,
                meta: from_json(&row.meta)?,
                started_at: timestamp(row.started_at),
                ends_at: row.ends_at.map(timestamp),
                eviction: optional(row.eviction)?,
                plugin_allocations: optional(row.plugins)?,
                devices: optional(row.checkpoint)?,
                status: optional(row.status)?,
                resize: optional(row.resize)?,
            });
        }
        Ok(())
    }

    /// Reads the allocations that are not loaded yet, without locking their pods. They must not be changed.
    pub async fn read_other_allocations_on(
        &mut self,
        nodes: &[NodeId],
        which: NodePods,
    ) -> Result<()> {
        let mut pods = self.pods_on(nodes, which).await?;
        pods.retain(|pod| self.loaded.state.allocation_of(*pod).is_none());
        for pods in pods.chunks(ROWS_AT_ONCE) {
            self.read_allocations(pods).await?;
        }
        Ok(())
    }

    /// Also reads the nodes' ids.
    pub async fn pods_on_nodes(
        &mut self,
        nodes: &[String],
        which: NodePods,
    ) -> Result<Vec<PodUid>> {
        self.read_node_ids(nodes).await?;
        let ids = nodes.iter().filter_map(|node| self.loaded.state.node_ids.get(node).copied());
        self.pods_on(&Vec::from_iter(ids), which).await
    }

    /// The pods that have any of the shared claims, on any of those nodes.
    pub async fn pods_sharing(&mut self, claims: &[(NodeId, Uuid)]) -> Result<Vec<PodUid>> {
        let pods = sqlx::query_scalar!(
            "SELECT pod FROM claims WHERE node = ANY ($1) AND EXISTS (
                 SELECT FROM jsonb_array_elements(resource_claims::jsonb) AS claim WHERE (claim->>'shared')::uuid = ANY ($2)
             )",
            &column(claims, |(node, _)| node.0),
            &column(claims, |(_, uid)| *uid),
        );
        let pods = pods.fetch_all(&mut *self.connection).await.step("finding claims' pods")?;
        Ok(pods.into_iter().map(PodUid).collect())
    }

    async fn pods_on(&mut self, nodes: &[NodeId], which: NodePods) -> Result<Vec<PodUid>> {
        if nodes.is_empty() {
            return Ok(Vec::new());
        }
        let has_executor = match which {
            NodePods::All => None,
            NodePods::WithExecutor => Some(true),
            NodePods::WithoutExecutor => Some(false),
        };
        let pods = sqlx::query_scalar!(
            "SELECT pod FROM claims WHERE node = ANY ($1) AND ($2::bool IS NULL OR has_agent = $2)",
            &column(nodes, |node| node.0),
            has_executor,
        );
        let pods = pods.fetch_all(&mut *self.connection).await.step("finding nodes' pods")?;
        Ok(pods.into_iter().map(PodUid).collect())
    }

    /// Also reads the node's id.
    pub async fn pods_on_cards(&mut self, node: &str, cards: &[String]) -> Result<Vec<PodUid>> {
        self.read_node_ids(&[node.to_owned()]).await?;
        let pods = sqlx::query_scalar!(
            "SELECT pod FROM claims WHERE has_agent AND node = (SELECT id FROM node_books WHERE name = $1) AND EXISTS (
                 SELECT FROM jsonb_array_elements(grants::jsonb) AS given WHERE given->>'id' = ANY ($2)
             )",
            node,
            cards,
        );
        let pods = pods.fetch_all(&mut *self.connection).await.step("finding cards' pods")?;
        Ok(pods.into_iter().map(PodUid).collect())
    }

    /// The pods must be locked. What matters only at submission is left out.
    pub async fn read_templates(&mut self, pods: &[PodUid]) -> Result<()> {
        if pods.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query!(
            r#"SELECT uid, namespace, queue, binding, lane, shape, priority, duration_ms, labels, patch, submitted_by, mirror_digest,
                      coalesce(nullif(manifest, ''), (SELECT template FROM jobs WHERE jobs.uid = job)) AS "manifest!"
               FROM pods WHERE uid = ANY ($1)"#,
            &column(pods, |uid| uid.0),
        );
        for row in rows.fetch_all(&mut *self.connection).await.step("reading pods' manifests")? {
            let lane = Lane {
                id: LaneId(row.lane),
                namespace: row.namespace,
                queue: row.queue,
                binding: row.binding,
                shape: from_json(&row.shape)?,
            };
            let source = PodSource {
                manifest: row.manifest,
                labels: from_json(&row.labels)?,
                assignment: Assignment { patch: optional(row.patch)?, ..Assignment::default() },
                submitted_by: row.submitted_by,
                mirror_digest: row.mirror_digest,
            };
            let template = PodTemplate {
                lane: Arc::new(lane),
                priority: row.priority,
                duration: row.duration_ms.map(duration),
                node: None,
                named_cards: Vec::new(),
                allocated_claims: Vec::new(),
                outcome: None,
                gates: Default::default(),
                retry_policy: Default::default(),
                source,
            };
            self.loaded.state.templates.insert(PodUid(row.uid), Arc::new(template));
        }
        Ok(())
    }

    pub async fn read_last_ended_attempts(&mut self, pods: &[PodUid]) -> Result<()> {
        if pods.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query!(
            r#"SELECT pod, max(attempt) AS "attempt!" FROM claim_history WHERE pod = ANY ($1) GROUP BY pod"#,
            &column(pods, |uid| uid.0),
        );
        let rows = rows.fetch_all(&mut *self.connection).await.step("reading pods' history")?;
        let attempts = rows.into_iter().map(|row| (PodUid(row.pod), row.attempt));
        self.loaded.state.last_ended_attempts.extend(attempts);
        Ok(())
    }
}
