//! What kube-bridge reads: the allocations to bind or evict, and the agents beside kubelets.

use berth_model::catalog::Catalog;
use berth_model::dra::ClaimAllocation;
use berth_model::idle::Idle;
use berth_model::labels::Labels;
use berth_model::node_info::NodeInfo;
use berth_model::object::{Kind, ObjectKey};
use berth_model::usage::QueueUsage;
use berth_model::{HashMap, HashSet};
use sqlx::PgPool;
use uuid::Uuid;

use crate::error::Step;
use crate::journal::{self, PodsWanted, Position};
use crate::json::{from_json, or_default};
use crate::objects::read_catalog;
use crate::sql::UIDS_AT_ONCE;
use crate::usage::read_queues;
use crate::{Ledger, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MirroredAllocation {
    pub pod: Uuid,
    pub attempt: i32,
    pub node: String,
    pub queue: String,
    /// As JSON.
    pub grants: String,
    pub claims: Vec<ClaimAllocation>,
    pub is_terminating: bool,
    /// The name of an `EvictionCause`, if the pod is to be evicted.
    pub cause: Option<String>,
    pub message: Option<String>,
    /// The pod that the eviction is for, as `NAMESPACE/NAME`.
    pub preemptor: Option<String>,
    pub node_has_agent: bool,
    /// The node's agent has reported a status for this allocation.
    pub is_acknowledged: bool,
    /// What the agent last said of the pod's use of more GPU memory than its share.
    pub gpu_memory_excess: Option<String>,
    pub idle: Option<Idle>,
}

/// A pod that is placed on cards of a node with no agent.
pub struct CardHolder {
    pub pod: Uuid,
    pub node: String,
    pub cards: i64,
    /// The pod's binding, if that needs several members.
    pub gang: Option<Uuid>,
}

/// Everything in the ledger that was mirrored from Kubernetes.
pub struct MirrorContents {
    /// By the pod's UID.
    pub pod_digests: HashMap<Uuid, Uuid>,
    pub objects: Vec<ObjectKey>,
}

#[derive(Default)]
pub struct MirrorChanges {
    /// Set on a full reload, when `allocations` is complete too.
    pub contents: Option<MirrorContents>,
    pub allocations: Vec<MirroredAllocation>,
    /// Pods that changed and have no allocation.
    pub unallocated: Vec<Uuid>,
    pub has_writes: bool,
    pub has_new_inventory: bool,
}

pub struct MirrorFeed {
    ledger: Ledger,
    position: Option<Position>,
}

pub struct KubeletAgent {
    pub node: String,
    /// The node labels that follow from the agent's cards.
    pub labels: Labels,
}

impl Ledger {
    pub fn mirror_feed(&self) -> MirrorFeed {
        MirrorFeed { ledger: self.clone(), position: None }
    }

    pub async fn kubelet_agents(&self) -> Result<Vec<KubeletAgent>> {
        let rows = sqlx::query!(
            "SELECT node, facts AS info FROM agents WHERE state = 'ready' AND lenient_jsonb(facts) ? 'servesKubelet'",
        )
        .fetch_all(&self.pool)
        .await
        .step("reading agents")?;
        rows.into_iter()
            .map(|row| {
                let labels = from_json::<NodeInfo>(&row.info)?.labels(&row.node);
                Ok(KubeletAgent { node: row.node, labels })
            })
            .collect()
    }

    pub async fn catalog(&self) -> Result<Catalog> {
        read_catalog(&mut *self.pool.acquire().await.step("reading queues and classes")?).await
    }

    /// What each queue's own pods use.
    pub async fn queue_usage(&self) -> Result<Vec<(String, QueueUsage)>> {
        read_queues(&mut *self.pool.acquire().await.step("reading queues' usage")?).await
    }

    /// The node on which room is reserved, for each pod that has a reservation.
    pub async fn reserved_nodes(&self) -> Result<HashMap<Uuid, String>> {
        let rows = sqlx::query!(
            r#"SELECT (member->>0)::uuid AS "pod!", n.name
               FROM holds, jsonb_array_elements(lenient_jsonb(content)->'members') AS member
               JOIN node_books n ON n.id = (member->1->>'node')::bigint"#,
        );
        let rows = rows.fetch_all(&self.pool).await.step("reading reservations")?;
        Ok(rows.into_iter().map(|row| (row.pod, row.name)).collect())
    }

    pub async fn card_holders(&self, nodes: &[String]) -> Result<Vec<CardHolder>> {
        sqlx::query_as!(
            CardHolder,
            r#"SELECT pod, n.name AS node, b.uid AS "gang?",
                      (SELECT count(DISTINCT given->>'id') FROM jsonb_array_elements(grants::jsonb) AS given
                       WHERE NOT given ? 'claim') AS "cards!"
               FROM node_books n JOIN claims c ON c.node = n.id JOIN pods p ON p.uid = c.pod
               LEFT JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
                                  AND (b.spec::jsonb->>'min_member')::int > 1
               WHERE n.name = ANY ($1) AND wiring IS NULL AND has_agent AND grants <> '[]'"#,
            nodes,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading the pods on nodes' cards")
    }
}

impl MirrorFeed {
    /// The changes since the last successful call.
    pub async fn next(&mut self) -> Result<MirrorChanges> {
        // No transaction is needed: each allocation is read after the journal entry that names it.
        let pool = &self.ledger.pool;
        let unseen = journal::unseen(pool, self.position.as_ref(), &[], PodsWanted::All).await?;
        let mut changes = MirrorChanges {
            has_writes: !unseen.is_empty,
            has_new_inventory: unseen.touched.everything || unseen.touched.inventory,
            ..MirrorChanges::default()
        };
        if unseen.touched.everything {
            changes.allocations = read_allocations(pool, None).await?;
            changes.contents = Some(read_contents(pool).await?);
        } else {
            for pods in unseen.pods.chunks(UIDS_AT_ONCE) {
                changes.allocations.extend(read_allocations(pool, Some(pods)).await?);
            }
        }
        let allocated: HashSet<Uuid> =
            changes.allocations.iter().map(|allocation| allocation.pod).collect();
        changes.unallocated =
            unseen.pods.into_iter().filter(|uid| !allocated.contains(uid)).collect();
        self.position = Some(unseen.position);
        Ok(changes)
    }
}

async fn read_allocations(pool: &PgPool, pods: Option<&[Uuid]>) -> Result<Vec<MirroredAllocation>> {
    let rows = sqlx::query!(
        r#"SELECT pod, attempt, n.name AS node, queue, grants, resource_claims, state <> 'placed' AS "is_terminating!",
                  eviction->>'cause' AS cause, eviction->>'message' AS message,
                  (eviction->>'namespace') || '/' || (eviction->>'name') AS preemptor,
                  wiring IS NOT NULL AS "node_has_agent!", status IS NOT NULL AS "is_acknowledged!",
                  lenient_jsonb(status)->>'overrun' AS gpu_memory_excess,
                  CASE WHEN strpos(terms, '"idle":') > 0 THEN lenient_jsonb(terms)->>'idle' END AS idle
           FROM claims c JOIN node_books n ON n.id = c.node WHERE has_agent AND ($1::uuid[] IS NULL OR pod = ANY ($1))"#,
        pods,
    )
    .fetch_all(pool)
    .await
    .step("reading allocations")?;
    let allocations = rows.into_iter().map(|row| {
        Ok(MirroredAllocation {
            pod: row.pod,
            attempt: row.attempt,
            node: row.node,
            queue: row.queue,
            grants: row.grants,
            claims: or_default(row.resource_claims.as_deref())?,
            is_terminating: row.is_terminating,
            cause: row.cause,
            message: row.message,
            preemptor: row.preemptor,
            node_has_agent: row.node_has_agent,
            is_acknowledged: row.is_acknowledged,
            gpu_memory_excess: row.gpu_memory_excess,
            idle: or_default(row.idle.as_deref())?,
        })
    });
    allocations.collect()
}

async fn read_contents(pool: &PgPool) -> Result<MirrorContents> {
    let pods = sqlx::query!(
        r#"SELECT uid, mirror_digest AS "digest!" FROM pods WHERE mirror_digest IS NOT NULL"#
    )
    .fetch_all(pool)
    .await
    .step("reading mirrored pods")?;
    let objects = sqlx::query!("SELECT kind, namespace, name FROM objects WHERE is_mirrored")
        .fetch_all(pool)
        .await
        .step("reading mirrored objects")?;
    let objects = objects.into_iter().filter_map(|row| {
        Some(ObjectKey { kind: Kind::named(&row.kind)?, namespace: row.namespace, name: row.name })
    });
    Ok(MirrorContents {
        pod_digests: pods.into_iter().map(|row| (row.uid, row.digest)).collect(),
        objects: objects.collect(),
    })
}
