//! What the bridge must carry out, and tell.

use berth_model::node_info::NodeInfo;
use berth_model::object::{Kind, ObjectKey};
use berth_model::labels::Labels;
use berth_model::pod::LaneId;
use berth_model::reason::Reason;
use berth_model::HashMap;
use uuid::Uuid;

use super::Mirror;
use crate::error::{Step, from_json};
use crate::journal::{self, PodsWanted, Position};
use crate::reading::PODS_AT_ONCE;
use crate::{Ledger, Result};

#[derive(Clone, Debug, PartialEq, Eq, sqlx::FromRow)]
pub struct MirroredClaim {
    pub pod: Uuid,
    pub attempt: i32,
    pub node: String,
    pub queue: String,
    /// The `berth.dev/devices` annotation.
    pub grants: String,
    pub is_leaving: bool,
    /// Why it is to be evicted, as an `EvictionCause` and in words, and for which pod.
    pub cause: Option<String>,
    pub message: Option<String>,
    pub taker: Option<String>,
    pub node_has_agent: bool,
    /// That agent has said that it knows of the claim.
    pub is_acknowledged: bool,
}

#[derive(Default)]
pub struct MirrorNews {
    /// Given with everything else that there is: each mirrored pod's digest, and the other objects.
    pub contents: Option<(HashMap<Uuid, Uuid>, Vec<ObjectKey>)>,
    pub claims: Vec<MirroredClaim>,
    pub unclaimed: Vec<Uuid>,
    pub is_stirred: bool,
    pub has_new_inventory: bool,
}

pub struct MirrorFeed {
    ledger: Ledger,
    position: Option<Position>,
}

#[derive(Default)]
pub struct Waits {
    pub by_lane: HashMap<LaneId, Reason>,
    /// Whether pods were evicted for it, and a note.
    pub held: HashMap<Uuid, (bool, String)>,
}

pub struct KubeletAgent {
    pub node: String,
    /// Those that its cards give the node.
    pub labels: Labels,
}

impl Mirror {
    pub fn feed(&self) -> MirrorFeed {
        MirrorFeed { ledger: self.ledger.clone(), position: None }
    }

    pub async fn waits(&self) -> Result<Waits> {
        let rows = sqlx::query_as(
            "SELECT lane, cause, NULL, message FROM waits UNION ALL SELECT unnest(pods), '', is_preemption, note FROM holds",
        );
        let rows: Vec<(Uuid, String, Option<bool>, String)> =
            rows.fetch_all(&self.ledger.pool).await.step("reading why pods wait")?;
        let mut waits = Waits::default();
        for (id, cause, is_preemption, message) in rows {
            match is_preemption {
                Some(is_preemption) => drop(waits.held.insert(id, (is_preemption, message))),
                None => waits
                    .by_lane
                    .extend(cause.parse().map(|cause| (LaneId(id), Reason { cause, message }))),
            }
        }
        Ok(waits)
    }

    pub async fn kubelet_agents(&self) -> Result<Vec<KubeletAgent>> {
        let rows = sqlx::query_as(
            "SELECT node, facts FROM agents WHERE state = 'ready' AND lenient_jsonb(facts) ? 'servesKubelet'",
        );
        let rows: Vec<(String, String)> =
            rows.fetch_all(&self.ledger.pool).await.step("reading agents")?;
        rows.into_iter()
            .map(|(node, facts)| {
                Ok(KubeletAgent { labels: from_json::<NodeInfo>(&facts)?.labels(&node), node })
            })
            .collect()
    }
}

impl MirrorFeed {
    /// After an error, the next call covers the same ground.
    pub async fn next(&mut self) -> Result<MirrorNews> {
        // Each claim is read after the journal that names it, so nothing is missed without a transaction.
        let pool = &self.ledger.pool;
        let unseen = journal::unseen(pool, self.position.as_ref(), &[], PodsWanted::All).await?;
        let everything = unseen.touched.everything;
        let mut news = MirrorNews {
            is_stirred: !unseen.is_empty,
            has_new_inventory: everything || unseen.touched.inventory,
            ..MirrorNews::default()
        };
        let chunks: Vec<Option<&[Uuid]>> = if everything {
            vec![None]
        } else {
            unseen.pods.chunks(PODS_AT_ONCE).map(Some).collect()
        };
        for pods in chunks {
            let claims = sqlx::query_as(
                "SELECT pod, attempt, n.name AS node, queue, grants, state <> 'placed' AS is_leaving,
                        eviction->>'cause' AS cause, eviction->>'message' AS message, (eviction->>'namespace') || '/' || (eviction->>'name') AS taker,
                        wiring IS NOT NULL AS node_has_agent, status IS NOT NULL AS is_acknowledged
                 FROM claims c JOIN node_books n ON n.id = c.node WHERE has_agent AND ($1::uuid[] IS NULL OR pod = ANY ($1))",
            );
            news.claims.extend(claims.bind(pods).fetch_all(pool).await.step("reading claims")?);
        }
        let claimed: berth_model::HashSet<Uuid> =
            news.claims.iter().map(|claim| claim.pod).collect();
        news.unclaimed = unseen.pods.into_iter().filter(|uid| !claimed.contains(uid)).collect();
        if everything {
            let pods = sqlx::query_as(
                "SELECT uid, mirror_digest FROM pods WHERE mirror_digest IS NOT NULL",
            );
            let pods: Vec<(Uuid, Uuid)> =
                pods.fetch_all(pool).await.step("reading mirrored pods")?;
            let objects =
                sqlx::query_as("SELECT kind, namespace, name FROM objects WHERE is_mirrored");
            let objects: Vec<(String, String, String)> =
                objects.fetch_all(pool).await.step("reading mirrored objects")?;
            let key = |(kind, namespace, name): (String, _, _)| {
                Some(ObjectKey { kind: Kind::named(&kind)?, namespace, name })
            };
            news.contents =
                Some((pods.into_iter().collect(), objects.into_iter().filter_map(key).collect()));
        }
        self.position = Some(unseen.position);
        Ok(news)
    }
}
