//! What each agent should be running.

use berth_lifecycle::agent::not_the_agent;
use berth_lifecycle::journal::JournalEntry;
use berth_lifecycle::resize::ResizeState;
use berth_model::accounts::RunsAs;
use berth_model::node::NodeId;
use berth_model::node_info::NodeMetrics;
use berth_model::placement::Grant;
use berth_model::pod::PodUid;
use berth_model::run::{DesiredRun, DesiredState, RunControls, RunId, Submitter};
use berth_model::{HashMap, names};
use futures_util::TryStreamExt;
use serde_json::Value;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::gang_ranks;
use crate::error::Step;
use crate::json::{from_json, or_default, to_json};
use crate::sql::column;
use crate::usage::read_nodes;
use crate::{Error, Filter, Ledger, Result, journal};

struct RunRow {
    pod: Uuid,
    attempt: i32,
    is_terminating: bool,
    is_evicted: bool,
    interrupts: i32,
    grants: String,
    checkpoint: Option<String>,
    has_started: bool,
    cores: Option<String>,
    resize: Option<String>,
    is_in_gang: bool,
}

impl RunRow {
    /// A pod with no pinned cores runs on `shared_cores`. A pending resize brings new pinned cores.
    fn controls(&self, pod_exists: bool, shared_cores: &[u32]) -> Result<RunControls> {
        let (resize, pinned) = match or_default::<ResizeState>(self.resize.as_deref())?.request() {
            Some((request, pinned)) => (Some(request), pinned),
            None => (None, or_default(self.cores.as_deref())?),
        };
        Ok(RunControls {
            cores: if pinned.is_empty() {
                shared_cores.to_vec()
            } else {
                pinned.into_keys().collect()
            },
            resize,
            should_stop: self.is_terminating || !pod_exists,
            interrupts: self.interrupts as u32,
            is_evicted: self.is_evicted && pod_exists,
        })
    }

    fn cards(&self) -> Result<Vec<Grant>> {
        let mut grants: Vec<Grant> = from_json(&self.grants)?;
        grants.retain(|grant| grant.claim.is_none());
        grants.retain(|grant| grant.resource == names::GPU);
        Ok(grants)
    }
}

/// Covers only what can change during a run.
fn digest(runs: &[DesiredRun], is_cordoned: bool) -> String {
    let mut digest = Sha256::new();
    if is_cordoned {
        digest.update("cordoned");
    }
    for run in runs {
        digest.update(to_json(&(run.id, &run.controls, &run.cards)));
    }
    hex::encode(&digest.finalize()[..12])
}

impl Ledger {
    /// The node's id, if `instance_id` is that of the node's current agent.
    pub async fn node_of_agent(&self, node: &str, instance_id: Uuid) -> Result<NodeId> {
        let agent = sqlx::query!(
            "SELECT id, process, machine FROM agents JOIN node_books ON name = node WHERE node = $1",
            node,
        )
        .fetch_optional(&self.pool)
        .await
        .step("finding an agent")?
        .ok_or(Error::NotJoined)?;
        if agent.process != Some(instance_id) {
            return Err(not_the_agent(agent.process, &agent.machine, instance_id).into());
        }
        Ok(NodeId(agent.id))
    }

    /// An agent that serves a kubelet gets only mirrored pods, and any other agent only native pods.
    pub async fn desired_state(&self, node: NodeId) -> Result<DesiredState> {
        let rows = sqlx::query_as!(
            RunRow,
            r#"SELECT pod, attempt, state <> 'placed' AS "is_terminating!", eviction IS NOT NULL AS "is_evicted!",
                      interrupts, grants, checkpoint,
                      status IS NOT NULL AS "has_started!", cores, resize, lenient_jsonb(terms) ? 'gang' AS "is_in_gang!"
               FROM claims WHERE node = $1 AND has_agent
                AND EXISTS (SELECT FROM pods WHERE uid = pod AND mirror_digest IS NOT NULL)
                  = (SELECT lenient_jsonb(facts) ? 'servesKubelet' FROM agents JOIN node_books n ON name = node WHERE n.id = $1)
               ORDER BY placed_at, pod"#,
            node.0,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading a node's allocations")?;
        let is_cordoned = self.is_cordoned(node).await?;
        if rows.is_empty() {
            return Ok(DesiredState {
                digest: digest(&[], is_cordoned),
                runs: Vec::new(),
                is_cordoned,
                streams: Vec::new(),
            });
        }

        let uids = column(&rows, |row| row.pod);
        let mut submitters = self.submitters(&uids).await?;
        let mut manifests = self.rendered_pods(&uids).await?;
        let mut ranks = HashMap::default();
        if rows.iter().any(|row| row.is_in_gang) {
            ranks = gang_ranks::read(&self.pool, &uids).await?;
        }
        let mut shared_cores = Vec::new();
        if rows.iter().any(|row| row.cores.is_some()) {
            shared_cores = self.shared_cores(node).await?;
        }

        let mut runs = Vec::with_capacity(rows.len());
        for row in rows {
            let manifest = manifests.remove(&row.pod);
            runs.push(DesiredRun {
                id: RunId { pod: PodUid(row.pod), attempt: row.attempt },
                controls: row.controls(manifest.is_some(), &shared_cores)?,
                pod: manifest.unwrap_or_default(),
                submitter: submitters.remove(&row.pod),
                cards: row.cards()?,
                gang: ranks.remove(&row.pod),
                recorded_devices: or_default(row.checkpoint.as_deref())?,
                has_started: row.has_started,
            });
        }
        Ok(DesiredState {
            digest: digest(&runs, is_cordoned),
            runs,
            is_cordoned,
            streams: Vec::new(),
        })
    }

    async fn is_cordoned(&self, node: NodeId) -> Result<bool> {
        sqlx::query_scalar!(
            r#"SELECT EXISTS (
                   SELECT FROM node_books n JOIN objects o ON kind = 'Node' AND namespace = '' AND o.name = n.name
                   WHERE n.id = $1 AND lenient_jsonb(spec) @> '{"cordoned": true}'
               ) AS "is_cordoned!""#,
            node.0,
        )
        .fetch_one(&self.pool)
        .await
        .step("reading whether a node is cordoned")
    }

    async fn rendered_pods(&self, pods: &[Uuid]) -> Result<HashMap<Uuid, Value>> {
        self.pods(&Filter { uids: Some(pods.to_vec()), ..Filter::default() })
            .map_ok(|(_, pod)| (pod.stored.uid, berth_manifest::render::pod(&pod)))
            .try_collect()
            .await
    }

    async fn shared_cores(&self, node: NodeId) -> Result<Vec<u32>> {
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        let nodes = read_nodes(connection, Some(&[node.0])).await?;
        Ok(nodes.iter().flat_map(|(.., usage)| usage.shared_cores()).collect())
    }

    /// A pod keeps the account that its token had at submission, even if the token's name is reused.
    async fn submitters(&self, pods: &[Uuid]) -> Result<HashMap<Uuid, Submitter>> {
        let rows = sqlx::query!(
            r#"SELECT p.uid AS pod, t.uid AS "unix_uid!", role = 'administrator' AS "is_administrator!",
                      lenient_jsonb(shape) #>> '{constraints,runs_as}' AS runs_as
               FROM pods p JOIN tokens t ON t.name = submitted_by WHERE p.uid = ANY ($1) AND t.uid IS NOT NULL"#,
            pods,
        )
        .fetch_all(&self.pool)
        .await
        .step("finding pods' submitters")?;
        let mut submitters = HashMap::default();
        for row in rows {
            let runs_as = match row.runs_as {
                Some(json) => from_json(&json)?,
                None => RunsAs { account: None, is_administrator: row.is_administrator },
            };
            submitters.insert(row.pod, Submitter { uid: row.unix_uid as u32, runs_as });
        }
        Ok(submitters)
    }

    /// Has the pod's agent pass on a Ctrl-C. False if no agent runs the pod.
    pub async fn interrupt(&self, namespace: &str, name: &str) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to interrupt a pod")?;
        let node = sqlx::query_scalar!(
            "UPDATE claims c SET interrupts = interrupts + 1 FROM pods p
             WHERE p.namespace = $1 AND p.name = $2 AND c.pod = p.uid
               AND has_agent AND mirror_digest IS NULL AND state = 'placed'
             RETURNING node",
            namespace,
            name,
        )
        .fetch_optional(&mut *tx)
        .await
        .step("interrupting a pod")?;
        let mut entry = JournalEntry::default();
        if let Some(node) = node {
            entry.touched.evicting_nodes.insert(NodeId(node));
        }
        journal::write(&mut tx, &entry).await?;
        tx.commit().await.step("committing an interrupt")?;
        Ok(node.is_some())
    }

    /// The latest metrics of each node whose agent is ready, or only of `nodes`.
    pub async fn node_metrics(
        &self,
        nodes: Option<&[String]>,
    ) -> Result<Vec<(String, NodeMetrics)>> {
        let rows = sqlx::query!(
            r#"SELECT node, coalesce(usage, '{}') AS "metrics!" FROM agents
               WHERE state = 'ready' AND ($1::text[] IS NULL OR node = ANY ($1)) ORDER BY node"#,
            nodes,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading what is in use")?;
        rows.into_iter().map(|row| Ok((row.node, from_json(&row.metrics)?))).collect()
    }
}
