//! What only the dashboard reads.

use std::sync::Arc;
use std::time::Duration;

use berth_model::cluster_view::{CardFault, CardShares, QueueSummary, Sample};
use berth_model::node::NodeId;
use berth_model::node_info::{DeviceInfo, Health};
use berth_model::HashSet;
use uuid::Uuid;

use crate::claims::ClaimRow;
use crate::error::{Step, from_json};
use crate::objects::read_catalog;
use crate::{Ledger, Result, holds, queues};

/// What is not given is not filtered on.
#[derive(Default)]
pub struct PodSearch {
    pub namespaces: Option<Vec<String>>,
    /// Part of `NAMESPACE/NAME`, or a label as `KEY=VALUE`.
    pub text: Option<String>,
    pub phase: Option<String>,
    pub queue: Option<String>,
    pub binding: Option<String>,
    /// Those that have a claim there.
    pub node: Option<String>,
    pub after: Option<(String, String)>,
}

impl Ledger {
    /// By namespace and name.
    pub async fn search_pods(&self, search: &PodSearch, limit: usize) -> Result<Vec<Uuid>> {
        let label = search
            .text
            .as_ref()
            .and_then(|text| text.split_once('='))
            .map(|(key, value)| format!("{key:?}:{value:?}"));
        let (after_namespace, after_name) = search.after.clone().unzip();
        sqlx::query_scalar(
            "SELECT p.uid FROM pods p
             WHERE ($1::text[] IS NULL OR namespace = ANY ($1)) AND ($8::text IS NULL OR (namespace, name) > ($8, $9))
               AND ($2::text IS NULL OR CASE WHEN $3::text IS NULL THEN strpos(namespace || '/' || name, lower($2)) ELSE strpos(labels, $3) END > 0)
               AND ($4::text IS NULL OR CASE WHEN $4 IN ('Pending', 'Running')
                    THEN outcome IS NULL AND (uid IN (SELECT pod FROM claims)) = ($4 = 'Running') ELSE outcome = $4 END)
               AND ($5::text IS NULL OR CASE WHEN binding IS NULL THEN queue = $5
                    ELSE (namespace, binding) IN (SELECT namespace, name FROM objects WHERE kind = 'QueueBinding' AND queue = $5) END)
               AND ($6::text IS NULL OR binding = $6)
               AND ($7::text IS NULL OR uid = ANY (ARRAY(SELECT pod FROM claims WHERE node = (SELECT id FROM node_books WHERE name = $7))))
             ORDER BY namespace, name LIMIT $10",
        )
        .bind(&search.namespaces)
        .bind(&search.text)
        .bind(label)
        .bind(&search.phase)
        .bind(&search.queue)
        .bind(&search.binding)
        .bind(&search.node)
        .bind(after_namespace)
        .bind(after_name)
        .bind(limit as i64)
        .fetch_all(&self.pool)
        .await
        .step("searching for pods")
    }

    pub async fn card_shares(&self, nodes: &[NodeId]) -> Result<CardShares> {
        let claims = sqlx::query_as(concat!(
            "SELECT ",
            claim_columns!(),
            " FROM claims c WHERE node = ANY ($1) AND gpu_micros > 0 ORDER BY c.queue, placed_at"
        ));
        let claims: Vec<ClaimRow> = claims
            .bind(nodes.iter().map(|id| id.0).collect::<Vec<_>>())
            .fetch_all(&self.pool)
            .await
            .step("reading cards' shares")?;
        let mut shares = CardShares::default();
        for claim in claims {
            shares.add(&Arc::from(claim.queue.as_str()), &claim.placement()?);
        }
        Ok(shares)
    }

    /// The queues, the room that is held, and the cards that are out of service.
    pub async fn standings(&self) -> Result<(Vec<QueueSummary>, CardShares, Vec<CardFault>)> {
        let mut tx = self.begin_reading().await?;
        let (catalog, records) = (read_catalog(&mut tx).await?, queues::standings(&mut tx).await?);
        let mirrored =
            sqlx::query_scalar("SELECT name FROM objects WHERE kind = 'Queue' AND is_mirrored");
        let mirrored: Vec<String> = mirrored.fetch_all(&mut *tx).await.step("reading queues")?;
        let mirrored = HashSet::from_iter(mirrored);
        let queues = catalog.queues.iter().filter_map(|(name, spec)| {
            let standing = QueueSummary::new(name, spec, records.get(name)?);
            Some(QueueSummary { is_mirrored: mirrored.contains(name), ..standing })
        });
        let queues = queues.collect();
        let mut held = CardShares::default();
        for hold in holds::read(&mut tx, None).await? {
            hold.placements().for_each(|placement| held.add(&hold.queue, placement));
        }
        let sick = sqlx::query_as(
            r#"SELECT node, facts FROM agent_devices WHERE strpos(facts, '"health"') > 0 ORDER BY node, id"#,
        );
        let sick: Vec<(String, String)> =
            sick.fetch_all(&mut *tx).await.step("reading devices' health")?;
        tx.commit().await.step("ending a read")?;
        let fault = |(node, facts): (String, String)| {
            let DeviceInfo { id, health, .. } = from_json(&facts)?;
            let why = if let Health::Failed(why) = health {
                why
            } else {
                "it cannot be reached".to_owned()
            };
            Ok(CardFault { node, card: id, why })
        };
        Ok((queues, held, sick.into_iter().map(fault).collect::<Result<_>>()?))
    }

    pub async fn take_sample(&self, kept_for: Duration) -> Result<()> {
        let summary = self.summary().await?;
        sqlx::query(
            "WITH old AS (DELETE FROM samples WHERE at < now() - make_interval(secs => $4))
             INSERT INTO samples (gpus, allocated, waiting, longest_wait) VALUES ($1, $2, $3, CASE WHEN $3 = 0 THEN 0 ELSE (
                 SELECT coalesce(date_part('epoch', now() - min(coalesce(requeued_at, created_at))), 0) FROM pods
                 WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
             ) END) ON CONFLICT DO NOTHING",
        )
        .bind(summary.gpus as f64)
        .bind(summary.allocated_gpu_milli as f64 / 1000.0)
        .bind(summary.pending as f64)
        .bind(kept_for.as_secs_f64())
        .execute(&self.pool)
        .await
        .map(drop)
        .step("taking a sample")
    }

    /// At most about `points` of the last `span`. Their times are negative: how long ago.
    pub async fn samples(&self, span: Duration, points: u32) -> Result<Vec<Sample>> {
        let rows = sqlx::query_as(
            "SELECT date_part('epoch', min(at) - now()), avg(gpus), avg(allocated), avg(waiting), max(longest_wait) FROM samples
             WHERE at > now() - make_interval(secs => $1) GROUP BY floor(date_part('epoch', at) / $2) ORDER BY 1",
        );
        let rows: Vec<(f64, f64, f64, f64, f64)> = rows
            .bind(span.as_secs_f64())
            .bind((span / points).as_secs_f64())
            .fetch_all(&self.pool)
            .await
            .step("reading samples")?;
        Ok(rows
            .into_iter()
            .map(|(at, gpus, allocated, waiting, longest_wait)| Sample {
                at,
                gpus,
                allocated,
                waiting,
                longest_wait,
            })
            .collect())
    }

    /// The last few pieces of what a pod has printed, as lines of JSON.
    pub async fn output_tail(&self, pod: Uuid, bytes: i64) -> Result<String> {
        let pieces = sqlx::query_scalar(
            "WITH last AS (SELECT attempt, finish FROM all_output WHERE pod = $1 ORDER BY attempt DESC, finish DESC LIMIT 1)
             SELECT lines FROM all_output o, last WHERE pod = $1 AND o.attempt = last.attempt AND o.finish > last.finish - $2 ORDER BY o.finish",
        );
        let pieces: Vec<String> =
            pieces.bind(pod).bind(bytes).fetch_all(&self.pool).await.step("reading output")?;
        Ok(pieces.concat())
    }
}
