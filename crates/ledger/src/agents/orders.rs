//! What each agent should be running, and when that changes.

use std::net::IpAddr;

use berth_model::accounts::RunsAs;
use berth_model::node::NodeId;
use berth_model::node_info::{NodeInfo, NodeMetrics};
use berth_model::pod::PodUid;
use berth_model::run::{GangRank, DesiredState, RunId, DesiredRun, Submitter, RunControls};
use berth_model::placement::Grant;
use berth_model::{HashMap, names};
use futures_util::TryStreamExt;
use sha2::{Digest, Sha256};
use sqlx::Row;
use uuid::Uuid;

use super::not_the_agent;
use crate::books::read_nodes;
use crate::claims::or_empty;
use crate::error::{Step, from_json, to_json};
use crate::journal::{self, Entry, PodsWanted, Position};
use crate::resize::Resizing;
use crate::{Error, Filter, Ledger, Result};

/// PyTorch's own default, and the ports after it. Each gang gets one by its UID.
const PORTS: std::ops::Range<u16> = 29_500..30_500;

impl Ledger {
    /// The node's id, if `process` is its agent.
    pub async fn node_of_agent(&self, node: &str, process: Uuid) -> Result<NodeId> {
        let found = sqlx::query_as(
            "SELECT id, process, machine FROM agents JOIN node_books ON name = node WHERE node = $1",
        );
        match found.bind(node).fetch_optional(&self.pool).await.step("finding an agent")? {
            Some((id, Some::<Uuid>(own), _)) if own == process => Ok(NodeId(id)),
            Some((_, known, machine)) => Err(not_the_agent((known, machine), process)),
            None => Err(Error::NotJoined),
        }
    }

    /// An agent that runs pods is never told of a kubelet's, nor the other way about.
    pub async fn orders(&self, node: NodeId) -> Result<DesiredState> {
        let claims = sqlx::query(
            "SELECT pod, attempt, state, interrupts, grants, checkpoint, status IS NOT NULL AS has_started, cores, resize,
                    lenient_jsonb(terms) ? 'gang' AS is_in_gang
             FROM claims WHERE node = $1 AND has_agent
             AND EXISTS (SELECT FROM pods WHERE uid = pod AND mirror_digest IS NOT NULL)
               = (SELECT lenient_jsonb(facts) ? 'servesKubelet' FROM agents JOIN node_books ON name = node WHERE id = $1)
             ORDER BY placed_at, pod",
        );
        let claims =
            claims.bind(node.0).fetch_all(&self.pool).await.step("reading a node's claims")?;
        let uids: Vec<Uuid> = claims.iter().map(|claim| claim.get("pod")).collect();
        let (mut pods, mut gangs) = (HashMap::default(), HashMap::default());
        let mut submitters = HashMap::default();
        if !uids.is_empty() {
            submitters = self.submitters(&uids).await?;
            let records = self.pods(&Filter { uids: Some(uids.clone()), ..Filter::default() });
            pods = records
                .map_ok(|(_, pod)| (pod.stored.uid, berth_manifest::render::pod(&pod)))
                .try_collect()
                .await?;
            if claims.iter().any(|claim| claim.get("is_in_gang")) {
                gangs = self.gang_places(&uids).await?;
            }
        }

        let mut shared_cores = Vec::new();
        if claims.iter().any(|claim| claim.get::<Option<&str>, _>("cores").is_some()) {
            let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
            let books = read_nodes(connection, Some(&[node.0])).await?;
            shared_cores.extend(books.iter().flat_map(|(.., book)| book.shared_cores()));
        }

        let (mut runs, mut digest) = (Vec::new(), Sha256::new());
        for (claim, uid) in claims.iter().zip(uids) {
            let (id, pod) =
                (RunId { pod: PodUid(uid), attempt: claim.get("attempt") }, pods.remove(&uid));
            let (resize, pins) = or_empty::<Resizing>(claim.get("resize"))?.order().unzip();
            let pins = pins.map_or_else(|| or_empty(claim.get("cores")), Ok)?;
            let controls = RunControls {
                cores: if pins.is_empty() {
                    shared_cores.clone()
                } else {
                    pins.into_keys().collect()
                },
                resize,
                should_stop: claim.get::<&str, _>("state") != "placed" || pod.is_none(),
                interrupts: claim.get::<i32, _>("interrupts") as u32,
            };
            let mut cards: Vec<Grant> = from_json(claim.get("grants"))?;
            cards.retain(|grant| grant.resource == names::GPU);
            digest.update(to_json(&(id, &controls, &cards)));
            runs.push(DesiredRun {
                id,
                pod: pod.unwrap_or_default(),
                submitter: submitters.remove(&uid),
                cards,
                gang: gangs.remove(&uid),
                controls,
                checkpoint: from_json(claim.get::<Option<&str>, _>("checkpoint").unwrap_or("[]"))?,
                has_started: claim.get("has_started"),
            });
        }
        Ok(DesiredState { digest: hex::encode(&digest.finalize()[..12]), runs })
    }

    /// A pod's account is the one that its token had at submission, whoever has the name by now.
    async fn submitters(&self, pods: &[Uuid]) -> Result<HashMap<Uuid, Submitter>> {
        let rows = sqlx::query_as(
            "SELECT p.uid, t.uid, role = 'administrator', lenient_jsonb(shape) #>> '{constraints,runs_as}'
             FROM pods p JOIN tokens t ON t.name = submitted_by WHERE p.uid = ANY ($1) AND t.uid IS NOT NULL",
        );
        let rows: Vec<(Uuid, i32, bool, Option<String>)> =
            rows.bind(pods).fetch_all(&self.pool).await.step("finding pods' submitters")?;
        let mut submitters = HashMap::default();
        for (pod, uid, is_administrator, runs_as) in rows {
            let runs_as = match runs_as {
                Some(json) => from_json(&json)?,
                None => RunsAs { account: None, is_administrator },
            };
            submitters.insert(pod, Submitter { uid: uid as u32, runs_as });
        }
        Ok(submitters)
    }

    /// Members are ranked as they stood when the pod was placed, so every agent is told the same.
    async fn gang_places(&self, pods: &[Uuid]) -> Result<HashMap<Uuid, GangRank>> {
        let rows = sqlx::query_as(
            "WITH own AS (
                 SELECT p.uid, p.namespace, p.binding, c.placed_at, b.uid AS gang, (b.spec::jsonb->>'min_member')::int AS size,
                        (SELECT machine FROM agents JOIN node_books n ON n.name = node WHERE n.id = c.node) AS machine
                 FROM pods p JOIN claims c ON c.pod = p.uid
                 JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
                 WHERE p.uid = ANY ($1)
             )
             SELECT own.uid, gang, size, rank, facts, CASE WHEN agents.machine <> own.machine THEN first END FROM own, LATERAL (
                 SELECT min(rank) FILTER (WHERE uid = own.uid)::int AS rank, (array_agg(node ORDER BY rank))[1] AS first
                 FROM (
                     SELECT m.uid, coalesce(n.name, m.last_node) AS node,
                            coalesce(job_index, row_number() OVER (ORDER BY arrival) - 1) AS rank
                     FROM pods m LEFT JOIN claims c ON c.pod = m.uid LEFT JOIN node_books n ON n.id = c.node
                     WHERE m.namespace = own.namespace AND m.binding = own.binding 
                       AND (outcome IS DISTINCT FROM 'Failed' OR finished_at >= own.placed_at)
                 ) AS members WHERE node IS NOT NULL
             ) AS ranked LEFT JOIN agents ON node = first WHERE size > 1 AND rank IS NOT NULL",
        );
        type Row = (Uuid, Uuid, i32, i32, Option<String>, Option<String>);
        let rows: Vec<Row> =
            rows.bind(pods).fetch_all(&self.pool).await.step("ranking gangs' members")?;
        let place = |(pod, gang, size, rank, facts, first_elsewhere): Row| {
            let address = from_json::<NodeInfo>(facts.as_deref().unwrap_or("{}"))?.address;
            // On another machine a loopback address would lead to that machine itself.
            let is_loopback = address.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            let address = first_elsewhere.filter(|_| is_loopback).unwrap_or(address);
            let port = PORTS.start + (gang.as_u128() % PORTS.len() as u128) as u16;
            Ok((pod, GangRank { rank: rank as u32, size: size as u32, address, port }))
        };
        rows.into_iter().map(place).collect()
    }

    /// Whether an agent runs the pod, and so will pass it a Ctrl-C.
    pub async fn interrupt(&self, namespace: &str, name: &str) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to interrupt a pod")?;
        let node = sqlx::query_scalar(
            "UPDATE claims c SET interrupts = interrupts + 1 FROM pods p
             WHERE p.namespace = $1 AND p.name = $2 AND c.pod = p.uid AND has_agent AND mirror_digest IS NULL AND state = 'placed' RETURNING node",
        );
        let node = node
            .bind(namespace)
            .bind(name)
            .fetch_optional(&mut *tx)
            .await
            .step("interrupting a pod")?;
        let mut entry = Entry::default();
        entry.touched.evicting_nodes.extend(node.map(NodeId));
        entry.write(&mut tx).await?;
        tx.commit().await.step("committing an interrupt")?;
        Ok(node.is_some())
    }

    /// Of each node that is ready.
    pub async fn node_use(&self) -> Result<Vec<(String, NodeMetrics)>> {
        let rows = sqlx::query_as(
            "SELECT node, coalesce(usage, '{}') FROM agents WHERE state = 'ready' ORDER BY node",
        );
        let rows: Vec<(String, String)> =
            rows.fetch_all(&self.pool).await.step("reading what is in use")?;
        rows.into_iter().map(|(node, usage)| Ok((node, from_json(&usage)?))).collect()
    }

    pub fn stirs(&self) -> Stirs {
        Stirs { ledger: self.clone(), position: None }
    }
}

/// Follows the journal for those who wait on one node, or one pod.
pub struct Stirs {
    ledger: Ledger,
    position: Option<Position>,
}

pub struct Stirred {
    pub everything: bool,
    pub nodes: Vec<NodeId>,
    pub pods: Vec<Uuid>,
}

impl Stirs {
    /// Since the last call. The first says everything.
    pub async fn next(&mut self, with_pods: bool) -> Result<Stirred> {
        let wanted = if with_pods { PodsWanted::All } else { PodsWanted::None };
        let unseen =
            journal::unseen(&self.ledger.pool, self.position.as_ref(), &[], wanted).await?;
        self.position = Some(unseen.position);
        let nodes = unseen.touched.nodes.into_iter().chain(unseen.touched.evicting_nodes).collect();
        Ok(Stirred { everything: unseen.touched.everything, nodes, pods: unseen.pods })
    }
}
