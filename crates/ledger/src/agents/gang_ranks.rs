//! Each gang member's rank, and the address and port at which the members meet.

use std::net::IpAddr;
use std::ops::Range;

use berth_model::HashMap;
use berth_model::node_info::NodeInfo;
use berth_model::run::GangRank;
use sqlx::PgPool;
use uuid::Uuid;

use crate::Result;
use crate::error::Step;
use crate::json::from_json;

/// Starts at PyTorch's default port.
const DERIVED_PORTS: Range<u16> = 29_500..30_500;

/// Members are ranked as of the pod's placement, so that every agent gets the same ranks.
pub async fn read(pool: &PgPool, pods: &[Uuid]) -> Result<HashMap<Uuid, GangRank>> {
    let rows = sqlx::query!(
        r#"WITH wanted AS (
               SELECT p.uid, p.namespace, p.binding, c.placed_at, c.rendezvous_port, b.uid AS gang, (b.spec::jsonb->>'min_member')::int AS size,
                      (SELECT machine FROM agents JOIN node_books n ON n.name = node WHERE n.id = c.node) AS machine
               FROM pods p JOIN claims c ON c.pod = p.uid
               JOIN objects b ON b.kind = 'QueueBinding' AND b.namespace = p.namespace AND b.name = p.binding
               WHERE p.uid = ANY ($1)
           )
           SELECT wanted.uid AS "pod!", gang AS "gang!", size AS "size!", rank AS "rank!", rendezvous_port, facts AS "master_info?",
                  CASE WHEN agents.machine <> wanted.machine THEN master_node END AS remote_master_node
           FROM wanted, LATERAL (
               SELECT min(rank) FILTER (WHERE uid = wanted.uid)::int AS rank, (array_agg(node ORDER BY rank))[1] AS master_node
               FROM (
                   SELECT m.uid, coalesce(n.name, m.last_node) AS node,
                          coalesce(job_index, row_number() OVER (ORDER BY arrival) - 1) AS rank
                   FROM pods m LEFT JOIN claims c ON c.pod = m.uid LEFT JOIN node_books n ON n.id = c.node
                   WHERE m.namespace = wanted.namespace AND m.binding = wanted.binding
                     AND (outcome IS DISTINCT FROM 'Failed' OR finished_at >= wanted.placed_at)
               ) AS members WHERE node IS NOT NULL
           ) AS ranked LEFT JOIN agents ON node = master_node WHERE size > 1 AND rank IS NOT NULL"#,
        pods,
    )
    .fetch_all(pool)
    .await
    .step("ranking gangs' members")?;
    let mut ranks = HashMap::default();
    for row in rows {
        let master: NodeInfo = from_json(row.master_info.as_deref().unwrap_or("{}"))?;
        let rank = GangRank {
            rank: row.rank as u32,
            size: row.size as u32,
            address: master_address(master.address, row.remote_master_node),
            port: row.rendezvous_port.map_or_else(|| derived_port(row.gang), |port| port as u16),
        };
        ranks.insert(row.pod, rank);
    }
    Ok(ranks)
}

/// The address of the lowest-ranked member. A loopback address is useless from another machine,
/// so a pod there gets the name of the member's node.
fn master_address(reported: String, remote_node: Option<String>) -> String {
    let is_loopback = reported.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    remote_node.filter(|_| is_loopback).unwrap_or(reported)
}

/// For a gang that was placed with no port booked. All members agree on it.
fn derived_port(gang: Uuid) -> u16 {
    DERIVED_PORTS.start + (gang.as_u128() % DERIVED_PORTS.len() as u128) as u16
}
