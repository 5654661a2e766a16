//! Small reads and writes on behalf of the services' look-ups.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::error::FieldError;
use berth_model::pod::{LaneId, PodUid};
use berth_model::queue::BindingKey;
use berth_model::shape::Shape;
use berth_model::usage::NodeUsage;
use uuid::Uuid;

use crate::books::{column, read_nodes};
use crate::changes::{self, Deed};
use crate::claims::ClaimRow;
use crate::error::{Step, from_json, to_json};
use crate::journal::Entry;
use crate::{Ledger, Result};

const ADDED_ANNOTATION_BYTES_MAX: usize = 1 << 20;

impl Ledger {
    /// The lane and shape of each of `pods` that still exists.
    pub async fn shapes_of(&self, pods: &[PodUid]) -> Result<Vec<(LaneId, Arc<Shape>)>> {
        let rows = sqlx::query_as("SELECT lane, shape FROM pods WHERE uid = ANY ($1)")
            .bind(column(pods, |uid| uid.0));
        let rows: Vec<(Uuid, String)> = rows.fetch_all(&self.pool).await.step("reading shapes")?;
        rows.into_iter().map(|(lane, shape)| Ok((LaneId(lane), from_json(&shape)?))).collect()
    }

    /// The shapes of the newest `pods` pods, each with how many have it.
    pub async fn recent_shapes(&self, pods: usize) -> Result<Vec<(Shape, u64)>> {
        let rows = sqlx::query_as(
            "SELECT shape, count(*) FROM (
                 (SELECT shape, arrival FROM pods WHERE mirror_digest IS NULL AND uid < $2 ORDER BY uid DESC LIMIT $1)
                 UNION ALL (SELECT shape, arrival FROM pods WHERE mirror_digest IS NOT NULL ORDER BY arrival DESC LIMIT $1)
                 ORDER BY arrival DESC LIMIT $1
             ) AS newest GROUP BY shape ORDER BY 2, 1",
        );
        let rows: Vec<(String, i64)> = rows
            .bind(pods as i64)
            .bind(Uuid::now_v7())
            .fetch_all(&self.pool)
            .await
            .step("reading recent shapes")?;
        rows.into_iter().map(|(shape, count)| Ok((from_json(&shape)?, count as u64))).collect()
    }

    /// The books of those of `names` that are nodes, as if the pods of `without` were not there.
    pub async fn node_books(
        &self,
        names: &[String],
        without: Option<&BindingKey>,
    ) -> Result<Vec<NodeUsage>> {
        let mut tx = self.begin_reading().await?;
        let ids = sqlx::query_scalar(
            "SELECT id FROM node_books JOIN objects USING (name) WHERE kind = 'Node' AND namespace = '' AND name = ANY ($1)",
        );
        let ids: Vec<i64> = ids.bind(names).fetch_all(&mut *tx).await.step("finding nodes")?;
        let mut books: BTreeMap<_, _> = read_nodes(&mut tx, Some(&ids))
            .await?
            .into_iter()
            .map(|(id, _, book)| (id, book))
            .collect();
        if let Some(binding) = without {
            let claims: Vec<ClaimRow> = sqlx::query_as(concat!(
                "SELECT ", claim_columns!(), " FROM claims c JOIN pods p ON p.uid = c.pod WHERE namespace = $1 AND binding = $2 AND node = ANY ($3)",
            ))
            .bind(&binding.namespace)
            .bind(&binding.name)
            .bind(&ids)
            .fetch_all(&mut *tx)
            .await
            .step("reading a binding's claims")?;
            for claim in claims {
                let placement = claim.placement()?;
                books.entry(placement.node).and_modify(|book| book.remove(&placement));
            }
        }
        Ok(books.into_values().collect())
    }

    /// Merges `patch`, in which `None` removes a key. False if there is no such pod.
    pub async fn annotate_pod(
        &self,
        (namespace, name): (&str, &str),
        uid: Option<PodUid>,
        patch: &BTreeMap<String, Option<String>>,
    ) -> Result<bool> {
        let mut tx = self.pool.begin().await.step("beginning to annotate a pod")?;
        let updated = sqlx::query_as(
            "UPDATE pods SET annotations = (coalesce(annotations, '{}')::jsonb || $4::jsonb)::text
             WHERE namespace = $1 AND name = $2 AND ($3::uuid IS NULL OR uid = $3) RETURNING uid, octet_length(annotations)",
        )
        .bind(namespace)
        .bind(name)
        .bind(uid.map(|uid| uid.0))
        .bind(to_json(patch))
        .fetch_optional(&mut *tx)
        .await;
        let Some::<(Uuid, i32)>((uid, bytes)) = updated.step("annotating a pod")? else {
            return Ok(false);
        };
        if bytes as usize > ADDED_ANNOTATION_BYTES_MAX {
            let cause = format!("those added would pass {ADDED_ANNOTATION_BYTES_MAX} bytes in all");
            return Err(FieldError::new("metadata.annotations", cause)
                .of(0, format!("Pod {namespace}/{name}"))
                .into());
        }
        changes::record(&mut tx, "(bus)", &[Deed::new("annotated", "Pod", namespace, name)])
            .await?;
        Entry { pods: vec![uid], ..Entry::default() }.write(&mut tx).await?;
        tx.commit().await.map(|()| true).step("committing annotations")
    }
}
