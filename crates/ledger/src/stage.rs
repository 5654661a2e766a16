//! A call's parts, kept out of sight until one transaction publishes them.

use berth_model::object::{Object, Spec};
use berth_model::rule::Rule;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::error::{Step, from_json, to_json};
use crate::{Error, Ledger, Result};

/// What a part holds: a JSON array of removals, or of objects of the kinds named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Content {
    /// Queues, bindings and priority classes.
    Catalog,
    Rules,
    /// Prepared by device-registry, as an inventory for each.
    Nodes,
    /// Pods and Jobs. Prepared by pod-assignment, as (position, what the rules made of it).
    Workloads,
    Removals,
}

impl Content {
    pub fn of(object: &Object) -> Self {
        match object.spec {
            Spec::Queue(_) | Spec::Binding(_) | Spec::PriorityClass(_) => Self::Catalog,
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
    pub async fn stage(&self, stage: Uuid, part: u32, content: Content, body: &[u8]) -> Result<()> {
        sqlx::query("INSERT INTO staged (stage, part, content, body) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(stage)
            .bind(part as i32)
            .bind(content.name())
            .bind(body)
            .execute(&self.pool)
            .await
            .map(drop)
            .step("staging a call")
    }

    pub async fn staged_objects(&self, stage: Uuid, part: u32) -> Result<Vec<Object>> {
        Ok(read_part(&self.pool, stage, part as i32).await?.0)
    }

    pub async fn set_prepared(
        &self,
        stage: Uuid,
        part: u32,
        prepared: &impl Serialize,
    ) -> Result<()> {
        let update = sqlx::query("UPDATE staged SET prepared = $3 WHERE stage = $1 AND part = $2");
        let update = update.bind(stage).bind(part as i32).bind(to_json(prepared).into_bytes());
        let updated = update.execute(&self.pool).await.step("preparing a staged part")?;
        if updated.rows_affected() == 1 { Ok(()) } else { Err(Error::StageLost) }
    }

    pub async fn discard(&self, stage: Uuid) -> Result<()> {
        let delete = sqlx::query("DELETE FROM staged WHERE stage = $1").bind(stage);
        delete.execute(&self.pool).await.map(drop).step("discarding a staged call")
    }

    /// Whether any rule is stored, or is in `stage`.
    pub async fn has_rules(&self, stage: Uuid) -> Result<bool> {
        let exists = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM objects WHERE kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule'))
                 OR EXISTS (SELECT FROM staged WHERE stage = $1 AND content = 'rules')",
        );
        exists.bind(stage).fetch_one(&self.pool).await.step("looking for rules")
    }

    /// The cluster's stored rules and those of `namespaces`, or of all; then those in `stage`.
    pub async fn rules(
        &self,
        namespaces: Option<&[&str]>,
        stage: Option<Uuid>,
    ) -> Result<Vec<Rule>> {
        let rows: Vec<(bool, String)> = sqlx::query_as(
            "SELECT false, spec FROM objects WHERE kind IN ('PodAssignmentRule', 'ClusterPodAssignmentRule')
                 AND ($2::text[] IS NULL OR namespace = ANY ($2 || ''::text))
             UNION ALL SELECT true, convert_from(body, 'UTF8') FROM staged WHERE stage = $1 AND content = 'rules'
             ORDER BY 1",
        )
        .bind(stage)
        .bind(namespaces)
        .fetch_all(&self.pool)
        .await
        .step("reading rules")?;
        let mut rules = Vec::new();
        for (is_staged, json) in rows {
            if !is_staged {
                rules.push(from_json(&json)?);
                continue;
            }
            for object in from_json::<Vec<Object>>(&json)? {
                if let Spec::Rule(rule) = object.spec {
                    rules.push(rule);
                }
            }
        }
        Ok(rules)
    }
}

/// A part's items, and what was prepared from them.
pub(crate) async fn read_part<T: DeserializeOwned>(
    executor: impl PgExecutor<'_>,
    stage: Uuid,
    part: i32,
) -> Result<(Vec<T>, Option<Vec<u8>>)> {
    let (body, prepared) = read_unparsed(executor, stage, part).await?;
    Ok((serde_json::from_slice(&body)?, prepared))
}

pub(crate) async fn read_unparsed(
    executor: impl PgExecutor<'_>,
    stage: Uuid,
    part: i32,
) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
    let row = sqlx::query_as("SELECT body, prepared FROM staged WHERE stage = $1 AND part = $2")
        .bind(stage)
        .bind(part);
    row.fetch_optional(executor).await.step("reading a staged part")?.ok_or(Error::StageLost)
}
