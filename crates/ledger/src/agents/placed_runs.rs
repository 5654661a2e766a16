//! The runs that a client may reach, and that an agent may fetch inputs for.

use berth_model::node::NodeId;
use berth_model::pod::PodUid;
use berth_model::run::RunId;
use serde_json::Value;

use crate::error::Step;
use crate::json::from_json;
use crate::{Ledger, Result};

pub struct PlacedRun {
    pub id: RunId,
    pub node_id: NodeId,
    pub node: String,
    pub namespace: String,
    pub name: String,
    /// The name of a token.
    pub submitted_by: Option<String>,
    /// As submitted.
    pub manifest: Value,
    /// Only its node's word says that the pod runs there, as after a restore.
    pub is_vouched_by_node: bool,
}

impl Ledger {
    /// `None` unless the pod has an allocation on a node whose agent runs it.
    pub async fn placed_run(&self, pod: PodUid) -> Result<Option<PlacedRun>> {
        let row = sqlx::query!(
            r#"SELECT c.attempt, c.node AS node_id, n.name AS node, namespace, p.name, p.submitted_by, is_recovered,
                      lenient_jsonb(terms) @> '{"entry": "Fact"}' AS "is_prebound!",
                      coalesce(nullif(manifest, ''), (SELECT template FROM jobs WHERE jobs.uid = job)) AS "manifest!"
               FROM pods p JOIN claims c ON c.pod = p.uid JOIN node_books n ON n.id = c.node
               WHERE p.uid = $1 AND has_agent AND mirror_digest IS NULL"#,
            pod.0,
        );
        let Some(row) = row.fetch_optional(&self.pool).await.step("finding a run")? else {
            return Ok(None);
        };
        let manifest: Value = from_json(&row.manifest)?;
        Ok(Some(PlacedRun {
            id: RunId { pod, attempt: row.attempt },
            is_vouched_by_node: row.is_recovered
                || (row.is_prebound && manifest["spec"]["nodeName"] != *row.node),
            node_id: NodeId(row.node_id),
            node: row.node,
            namespace: row.namespace,
            name: row.name,
            submitted_by: row.submitted_by,
            manifest,
        }))
    }
}
