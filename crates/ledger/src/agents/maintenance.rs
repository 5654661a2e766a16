//! Cordoning and draining a node, with or without an agent.

use berth_model::allocation::{EvictionCause, AllocationMeta};
use berth_model::error::FieldError;
use berth_model::node::NodeSpec;
use berth_model::object::Kind;
use berth_model::reason::counted;
use serde_json::Value;
use uuid::Uuid;

use crate::changes::{self, Deed};
use crate::error::{Step, from_json, to_json};
use crate::objects::ObjectRow;
use crate::write::{References, Write};
use crate::{Ledger, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeAction {
    Cordon,
    Uncordon,
    /// With `force`, even of pods that are not preemptible.
    Drain {
        force: bool,
    },
}

impl Ledger {
    /// Gives how many pods are still on the node, or `None` if there is no such node.
    pub async fn maintain(
        &self,
        node: &str,
        action: NodeAction,
        actor: &str,
    ) -> Result<Option<usize>> {
        let mut tx = self.pool.begin().await.step("beginning to change a node")?;
        let mut write = Write::begin(&mut tx, References::Changes).await?;
        let Some(row) = write.existing(Kind::Node, &[("", node)]).await?.get("", node).cloned()
        else {
            return Ok(None);
        };
        if row.is_mirrored {
            return Err(crate::mirror::belongs_to_kubernetes()
                .of(0, format!("Node {node}"))
                .into());
        }
        let (mut manifest, mut spec): (Value, NodeSpec) =
            (from_json(&row.manifest)?, from_json(&row.spec)?);
        let cordoned = action != NodeAction::Uncordon;
        if std::mem::replace(&mut spec.cordoned, cordoned) != cordoned {
            manifest["spec"]["unschedulable"] = cordoned.into();
            crate::modes::mark_stopped(&mut manifest, cordoned.then_some(actor));
            let row = ObjectRow { manifest: manifest.to_string(), spec: to_json(&spec), ..row };
            write.store_objects(Kind::Node, &[row]).await?;
            write.inventories.push((node.to_owned(), None));
            let done = if cordoned { "cordoned" } else { "uncordoned" };
            changes::record(write.connection, actor, &[Deed::new(done, "Node", "", node)]).await?;
        }

        let claims = sqlx::query_as(
            "SELECT pod, state = 'placed' FROM claims JOIN node_books n ON n.id = node WHERE name = $1",
        );
        let claims: Vec<(Uuid, bool)> = claims
            .bind(node)
            .fetch_all(&mut *write.connection)
            .await
            .step("finding a node's pods")?;
        let staying: Vec<Uuid> =
            claims.iter().filter(|(_, stays)| *stays).map(|(pod, _)| *pod).collect();
        if let (NodeAction::Drain { force }, false) = (action, staying.is_empty()) {
            let fixed = if force { 0 } else { write.count_fixed_with_gangs(&staying).await? };
            if fixed > 0 {
                let cause = format!(
                    "runs {} that may not be evicted, counting its pods' gangs; pass --force to evict those too",
                    counted(fixed, "pod")
                );
                return Err(FieldError::new("", cause).of(0, format!("Node {node}")).into());
            }
            let message = format!("node {node} is being drained");
            write.evict_with_gangs(&staying, EvictionCause::NodeDrained, &message).await?;
            changes::record(write.connection, actor, &[Deed::new("drained", "Node", "", node)])
                .await?;
        }
        write.finish().await?;
        tx.commit().await.step("committing a node's change")?;
        Ok(Some(claims.len()))
    }
}

impl Write<'_> {
    /// How many of `pods`, and of the gangs that would go with them, may not be evicted.
    async fn count_fixed_with_gangs(&mut self, pods: &[Uuid]) -> Result<usize> {
        let terms = sqlx::query_scalar(
            "SELECT terms FROM claims WHERE pod = ANY ($1) AND state = 'placed'",
        );
        let terms = terms.bind(self.with_gangs(pods).await?);
        let terms: Vec<String> =
            terms.fetch_all(&mut *self.connection).await.step("reading pods' terms")?;
        let non_preemptible =
            |terms: &&String| from_json::<AllocationMeta>(terms).is_ok_and(|terms| terms.preemption.non_preemptible);
        Ok(terms.iter().filter(non_preemptible).count())
    }
}
