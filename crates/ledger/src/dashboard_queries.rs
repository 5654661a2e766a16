//! Queries that only the dashboard makes.

use std::sync::Arc;
use std::time::Duration;

use berth_model::HashSet;
use berth_model::cluster_view::{CardFault, CardShares, QueueSummary, Sample};
use berth_model::node::NodeId;
use berth_model::node_info::DeviceInfo;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::allocations::ChargeRow;
use crate::error::Step;
use crate::json::from_json;
use crate::objects::read_catalog;
use crate::sql::column;
use crate::{Ledger, Result, queue_records, reservations};

/// A field that is `None` matches everything.
#[derive(Default)]
pub struct PodSearch {
    pub namespaces: Option<Vec<String>>,
    /// Part of `NAMESPACE/NAME`, or a label as `KEY=VALUE`.
    pub text: Option<String>,
    pub phase: Option<String>,
    pub queue: Option<String>,
    pub binding: Option<String>,
    /// Matches pods that have an allocation on this node.
    pub node: Option<String>,
    pub after: Option<(String, String)>,
}

pub struct Overview {
    pub queues: Vec<QueueSummary>,
    /// The parts of cards that reservations cover.
    pub reserved: CardShares,
    pub card_faults: Vec<CardFault>,
}

impl Ledger {
    /// Ordered by namespace and name.
    pub async fn search_pods(&self, search: &PodSearch, limit: usize) -> Result<Vec<Uuid>> {
        let label = search.text.as_ref().and_then(|text| text.split_once('='));
        let label_json = label.map(|(key, value)| format!("{key:?}:{value:?}"));
        let (after_namespace, after_name) = search.after.clone().unzip();
        sqlx::query_scalar!(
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
            search.namespaces.as_deref(),
            search.text,
            label_json,
            search.phase,
            search.queue,
            search.binding,
            search.node,
            after_namespace,
            after_name,
            limit as i64,
        )
        .fetch_all(&self.pool)
        .await
        .step("searching for pods")
    }

    pub async fn card_shares(&self, nodes: &[NodeId]) -> Result<CardShares> {
        let charges = sqlx::query_as!(
            ChargeRow,
            r#"SELECT queue, node, resources::text AS "resources!", cards::text AS "cards!", gpu_micros, model, cores, resource_claims
               FROM claims WHERE node = ANY ($1) AND cards <> '[]' ORDER BY queue, placed_at"#,
            &column(nodes, |id| id.0),
        )
        .fetch_all(&self.pool)
        .await
        .step("reading cards' shares")?;
        let mut shares = CardShares::default();
        for charge in charges {
            shares.add(&Arc::from(charge.queue.as_str()), &charge.placement()?);
        }
        Ok(shares)
    }

    pub async fn overview(&self) -> Result<Overview> {
        let mut tx = self.begin_reading().await?;
        let queues = read_queue_summaries(&mut tx).await?;
        let mut reserved = CardShares::default();
        for reservation in reservations::read(&mut tx, None).await? {
            for placement in reservation.placements() {
                reserved.add(&reservation.queue, placement);
            }
        }
        let card_faults = read_card_faults(&mut tx).await?;
        tx.commit().await.step("ending a read")?;
        Ok(Overview { queues, reserved, card_faults })
    }

    pub async fn take_sample(&self, retention: Duration) -> Result<()> {
        let summary = self.summary().await?;
        sqlx::query!(
            "WITH old AS (DELETE FROM samples WHERE at < now() - make_interval(secs => $4))
             INSERT INTO samples (gpus, allocated, waiting, longest_wait) VALUES ($1, $2, $3::float8, CASE WHEN $3 = 0 THEN 0 ELSE (
                 SELECT coalesce(date_part('epoch', now() - min(coalesce(requeued_at, created_at))), 0) FROM pods
                 WHERE finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)
             ) END) ON CONFLICT DO NOTHING",
            summary.gpus as f64,
            summary.allocated_gpu_milli as f64 / 1000.0,
            summary.waiting as f64,
            retention.as_secs_f64(),
        )
        .execute(&self.pool)
        .await
        .step("taking a sample")?;
        Ok(())
    }

    /// The last `span`, reduced to about `points` samples. Times are seconds from now, so negative.
    pub async fn samples(&self, span: Duration, points: u32) -> Result<Vec<Sample>> {
        sqlx::query_as!(
            Sample,
            r#"SELECT date_part('epoch', min(at) - now()) AS "at!", avg(gpus) AS "gpus!", avg(allocated) AS "allocated!",
                      avg(waiting) AS "waiting!", max(longest_wait) AS "longest_wait!"
               FROM samples WHERE at > now() - make_interval(secs => $1)
               GROUP BY floor(date_part('epoch', at) / $2) ORDER BY 1"#,
            span.as_secs_f64(),
            (span / points).as_secs_f64(),
        )
        .fetch_all(&self.pool)
        .await
        .step("reading samples")
    }

    /// About the last `bytes` of a pod's output, as lines of JSON.
    pub async fn output_tail(&self, pod: Uuid, bytes: i64) -> Result<String> {
        let pieces = sqlx::query_scalar!(
            r#"WITH last AS (SELECT attempt, finish FROM all_output WHERE pod = $1 ORDER BY attempt DESC, finish DESC LIMIT 1)
               SELECT lines AS "lines!" FROM all_output o, last
               WHERE pod = $1 AND o.attempt = last.attempt AND o.finish > last.finish - $2 ORDER BY o.finish"#,
            pod,
            bytes,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading output")?;
        Ok(pieces.concat())
    }
}

async fn read_queue_summaries(connection: &mut PgConnection) -> Result<Vec<QueueSummary>> {
    let catalog = read_catalog(connection).await?;
    let records = queue_records::read(connection).await?;
    let mirrored =
        sqlx::query_scalar!("SELECT name FROM objects WHERE kind = 'Queue' AND is_mirrored")
            .fetch_all(connection)
            .await
            .step("reading queues")?;
    let mirrored = HashSet::from_iter(mirrored);
    let summaries = catalog.queues.iter().filter_map(|(name, spec)| {
        let summary = QueueSummary::new(name, spec, records.get(name)?);
        Some(QueueSummary { is_mirrored: mirrored.contains(name), ..summary })
    });
    Ok(summaries.collect())
}

async fn read_card_faults(connection: &mut PgConnection) -> Result<Vec<CardFault>> {
    // A healthy device is stored without a `health` key.
    let rows = sqlx::query!(
        r#"SELECT node, facts AS info FROM agent_devices WHERE strpos(facts, '"health"') > 0 ORDER BY node, id"#,
    )
    .fetch_all(connection)
    .await
    .step("reading devices' health")?;
    let mut faults = Vec::new();
    for row in rows {
        let device: DeviceInfo = from_json(&row.info)?;
        let why = device.health.fault().unwrap_or("it cannot be reached").to_owned();
        faults.push(CardFault { node: row.node, card: device.id, why });
    }
    Ok(faults)
}
