//! The parts of an apply or a delete, invisible until one transaction publishes them.

use berth_model::object::{Object, Spec};
use berth_model::rule::Rule;
use serde::Serialize;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::error::Step;
use crate::json::{from_json, to_json};
use crate::{Error, Ledger, Result};

/// The type of the items in a part's JSON array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// Queues, bindings, priority classes, Reservations, Secrets and ConfigMaps.
    Catalog,
    Rules,
    /// device-registry prepares an inventory for each node.
    Nodes,
    /// Pods and Jobs. pod-assignment prepares pairs of an index and a rule outcome.
    Workloads,
    Removals,
}

impl Content {
    pub fn of(object: &Object) -> Self {
        match object.spec {
            Spec::Queue(_)
            | Spec::Binding(_)
            | Spec::PriorityClass(_)
            | Spec::Reservation(_)
            | Spec::Data(_) => Self::Catalog,
            Spec::Rule(_) => Self::Rules,
            Spec::Node(_) => Self::Nodes,
            Spec::Pod(_) | Spec::Job(_) => Self::Workloads,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Catalog => "catalog",
            Self::Rules => "rules",
            Self::Nodes => "nodes",
            Self::Workloads => "workloads",
            Self::Removals => "removals",
        }
    }
}

impl Ledger {
    pub async fn stage(
        &self,
        staging_id: Uuid,
        part: u32,
        content: Content,
        body: &[u8],
    ) -> Result<()> {
        sqlx::query!(
            "INSERT INTO staged (stage, part, content, body) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
            staging_id,
            part as i32,
            content.name(),
            body,
        )
        .execute(&self.pool)
        .await
        .step("staging a call")?;
        Ok(())
    }

    pub async fn staged_objects(&self, staging_id: Uuid, part: u32) -> Result<Vec<Object>> {
        let (body, _) = read_unparsed(&self.pool, staging_id, part as i32).await?;
        Ok(serde_json::from_slice(&body)?)
    }

    pub async fn set_prepared(
        &self,
        staging_id: Uuid,
        part: u32,
        prepared: &impl Serialize,
    ) -> Result<()> {
        let updated = sqlx::query!(
            "UPDATE staged SET prepared = $3 WHERE stage = $1 AND part = $2",
            staging_id,
            part as i32,
            to_json(prepared).into_bytes(),
        )
        .execute(&self.pool)
        .await
        .step("preparing a staged part")?;
        if updated.rows_affected() == 1 { Ok(()) } else { Err(Error::StageLost) }
    }

    pub async fn discard(&self, staging_id: Uuid) -> Result<()> {
        sqlx::query!("DELETE FROM staged WHERE stage = $1", staging_id)
            .execute(&self.pool)
            .await
            .step("discarding a staged call")?;
        Ok(())
    }

    /// Whether any rule is stored, or is staged under `staging_id`.
    pub async fn has_rules(&self, staging_id: Uuid) -> Result<bool> {
        sqlx::query_scalar!(
            r#"SELECT EXISTS (SELECT FROM objects WHERE kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule'))
                   OR EXISTS (SELECT FROM staged WHERE stage = $1 AND content = 'rules') AS "has_rules!""#,
            staging_id,
        )
        .fetch_one(&self.pool)
        .await
        .step("looking for rules")
    }

    /// The stored rules of the cluster and of `namespaces` (default: all), then the rules staged under `staging_id`.
    pub async fn rules(
        &self,
        namespaces: Option<&[&str]>,
        staging_id: Option<Uuid>,
    ) -> Result<Vec<Rule>> {
        let rows = sqlx::query!(
            r#"SELECT false AS "is_staged!", spec AS "json!" FROM objects
               WHERE kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule')
                 AND ($2::text[] IS NULL OR namespace = ANY ($2 || ''::text))
               UNION ALL SELECT true, convert_from(body, 'UTF8') FROM staged WHERE stage = $1 AND content = 'rules'
               ORDER BY 1"#,
            staging_id,
            namespaces as _,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading rules")?;
        let mut rules = Vec::new();
        for row in rows {
            if !row.is_staged {
                rules.push(from_json(&row.json)?);
                continue;
            }
            for object in from_json::<Vec<Object>>(&row.json)? {
                if let Spec::Rule(rule) = object.spec {
                    rules.push(rule);
                }
            }
        }
        Ok(rules)
    }
}

/// The JSON of a part's items, and of what a service prepared from them.
pub async fn read_unparsed(
    database: impl PgExecutor<'_>,
    staging_id: Uuid,
    part: i32,
) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
    let row = sqlx::query!(
        "SELECT body, prepared FROM staged WHERE stage = $1 AND part = $2",
        staging_id,
        part
    )
    .fetch_optional(database)
    .await
    .step("reading a staged part")?
    .ok_or(Error::StageLost)?;
    Ok((row.body, row.prepared))
}
