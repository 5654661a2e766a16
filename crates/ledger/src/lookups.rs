//! Look-ups of shapes and node usage, and annotations that are added to a stored pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_lifecycle::journal::JournalEntry;
use berth_model::error::FieldError;
use berth_model::pod::{LaneId, PodUid};
use berth_model::queue::BindingKey;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use uuid::Uuid;

use crate::allocations::ChargeRow;
use crate::audit_log::{self, AuditEvent};
use crate::error::Step;
use crate::json::{from_json, to_json};
use crate::sql::column;
use crate::usage::read_nodes;
use crate::{Ledger, Result, journal};

const ADDED_ANNOTATION_BYTES_MAX: usize = 1 << 20;

impl Ledger {
    /// The lane and shape of each of `pods` that still exists.
    pub async fn shapes_of(&self, pods: &[PodUid]) -> Result<Vec<(LaneId, Arc<Shape>)>> {
        let rows = sqlx::query!(
            "SELECT lane, shape FROM pods WHERE uid = ANY ($1)",
            &column(pods, |uid| uid.0)
        )
        .fetch_all(&self.pool)
        .await
        .step("reading shapes")?;
        rows.into_iter().map(|row| Ok((LaneId(row.lane), from_json(&row.shape)?))).collect()
    }

    /// The distinct shapes of the newest `pods` pods, each with its number of pods.
    pub async fn recent_shapes(&self, pods: usize) -> Result<Vec<(Shape, u64)>> {
        let rows = sqlx::query!(
            r#"SELECT shape AS "shape!", count(*) AS "pods!" FROM (
                   (SELECT shape, arrival FROM pods WHERE mirror_digest IS NULL AND uid < $2 ORDER BY uid DESC LIMIT $1)
                   UNION ALL (SELECT shape, arrival FROM pods WHERE mirror_digest IS NOT NULL ORDER BY arrival DESC LIMIT $1)
                   ORDER BY arrival DESC LIMIT $1
               ) AS newest GROUP BY shape ORDER BY 2, 1"#,
            pods as i64,
            Uuid::now_v7(),
        )
        .fetch_all(&self.pool)
        .await
        .step("reading recent shapes")?;
        rows.into_iter().map(|row| Ok((from_json(&row.shape)?, row.pods as u64))).collect()
    }

    /// The usage of the named nodes that exist, less the allocations of the binding `without`.
    pub async fn node_usages(
        &self,
        names: &[String],
        without: Option<&BindingKey>,
    ) -> Result<Vec<NodeUsage>> {
        let mut tx = self.begin_reading().await?;
        let ids = sqlx::query_scalar!(
            "SELECT id FROM node_books JOIN objects USING (name) WHERE kind = 'Node' AND namespace = '' AND name = ANY ($1)",
            names,
        )
        .fetch_all(&mut *tx)
        .await
        .step("finding nodes")?;
        let nodes = read_nodes(&mut tx, Some(&ids)).await?;
        let mut usages: BTreeMap<_, _> =
            nodes.into_iter().map(|(id, _, usage)| (id, usage)).collect();
        if let Some(binding) = without {
            let charges = sqlx::query_as!(
                ChargeRow,
                r#"SELECT c.queue, node, resources::text AS "resources!", cards::text AS "cards!", gpu_micros, model, cores, resource_claims
                   FROM claims c JOIN pods p ON p.uid = c.pod WHERE namespace = $1 AND binding = $2 AND node = ANY ($3)"#,
                binding.namespace,
                binding.name,
                &ids,
            )
            .fetch_all(&mut *tx)
            .await
            .step("reading a binding's allocations")?;
            for charge in charges {
                let placement = charge.placement()?;
                if let Some(usage) = usages.get_mut(&placement.node) {
                    usage.remove(&placement);
                }
            }
        }
        Ok(usages.into_values().collect())
    }

    /// Merges `patch`, in which `None` removes a key. False if there is no such pod.
    pub async fn annotate_pod(
        &self,
        (namespace, name): (&str, &str),
        uid: Option<PodUid>,
        patch: &BTreeMap<String, Option<String>>,
    ) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to annotate a pod")?;
        let updated = sqlx::query!(
            r#"UPDATE pods SET annotations = (coalesce(annotations, '{}')::jsonb || $4::text::jsonb)::text
               WHERE namespace = $1 AND name = $2 AND ($3::uuid IS NULL OR uid = $3)
               RETURNING uid, octet_length(annotations) AS "bytes!""#,
            namespace,
            name,
            uid.map(|uid| uid.0),
            to_json(patch),
        )
        .fetch_optional(&mut *tx)
        .await
        .step("annotating a pod")?;
        let Some(pod) = updated else { return Ok(false) };
        if pod.bytes as usize > ADDED_ANNOTATION_BYTES_MAX {
            let cause = format!("those added would pass {ADDED_ANNOTATION_BYTES_MAX} bytes in all");
            let error = FieldError::new("metadata.annotations", cause);
            return Err(error.in_object(0, format!("Pod {namespace}/{name}")).into());
        }
        let event = AuditEvent::new("annotated", "Pod", namespace, name);
        audit_log::record(&mut tx, "(bus)", &[event]).await?;
        journal::write(
            &mut tx,
            &JournalEntry { pods: vec![PodUid(pod.uid)], ..JournalEntry::default() },
        )
        .await?;
        tx.commit().await.step("committing annotations")?;
        Ok(true)
    }
}
