//! Exports resource plugins' metrics along with the gateway's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Bus, pb};
use berth_runtime::metrics;
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// A scrape reads no further page after this long. The next scrape continues from there.
const READ_FOR: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(5);

/// Each value, with the round that it was read in, by label values.
type Series = BTreeMap<Vec<String>, (f64, u64)>;

#[derive(Debug, Default)]
struct Scraped {
    descriptions: Vec<pb::MetricDescription>,
    /// By plugin and name.
    values: BTreeMap<(String, String), Series>,
    failures: BTreeMap<String, String>,
    round: u64,
    after: String,
}

#[derive(Clone, Debug, Default)]
struct PluginMetrics(Arc<Mutex<Scraped>>);

pub async fn publish_plugin_metrics(bus: Bus) {
    let collector = PluginMetrics::default();
    metrics::register_collector(collector.clone());
    metrics::before_each_scrape(move || collector.clone().refresh(bus.clone()).map(drop).boxed())
        .await;
}

/// Replaces the characters that Prometheus does not allow in a name.
fn sanitize_name(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

impl PluginMetrics {
    fn scraped(&self) -> MutexGuard<'_, Scraped> {
        self.0.lock()
    }

    async fn refresh(self, bus: Bus) -> Option<()> {
        let started_at = Instant::now();
        while bus.is_connected() && started_at.elapsed() < READ_FOR {
            let request = pb::GetNodesMetrics {
                after: self.scraped().after.clone(),
                plugins_only: true,
                nodes: Vec::new(),
            };
            let page = bus.call(&request, REPLY_TIMEOUT).await.ok()?;
            let is_described = |metric: &pb::Metric| {
                self.scraped()
                    .descriptions
                    .iter()
                    .any(|known| (&known.plugin, &known.name) == (&metric.plugin, &metric.name))
            };
            if !page.metrics.iter().all(is_described) {
                let described = bus
                    .call(&pb::GetMetricsDescription { plugins_only: true }, REPLY_TIMEOUT)
                    .await
                    .ok()?;
                self.scraped().descriptions = described.metrics;
            }
            let scraped = &mut *self.scraped();
            for pb::Metric { plugin, name, labels, value } in page.metrics {
                scraped
                    .values
                    .entry((plugin, name))
                    .or_default()
                    .insert(labels, (value, scraped.round));
            }
            scraped.failures = page.plugins;
            scraped.after = page.next;
            if scraped.after.is_empty() {
                for series in scraped.values.values_mut() {
                    series.retain(|_, (_, round)| *round == scraped.round);
                }
                scraped.values.retain(|_, all| !all.is_empty());
                scraped.round += 1;
                break;
            }
        }
        Some(())
    }
}

impl Collector for PluginMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let scraped = self.scraped();
        let mut names = std::collections::BTreeSet::new();
        if !scraped.failures.is_empty() {
            let help = "Whether a resource plugin answered when it was last asked for its metrics";
            let mut family =
                encoder.encode_descriptor("resource_plugin_up", help, None, MetricType::Gauge)?;
            for (plugin, failure) in &scraped.failures {
                family
                    .encode_family(&[("plugin", plugin.as_str())])?
                    .encode_gauge(&i64::from(failure.is_empty()))?;
            }
        }
        for pb::MetricDescription { plugin, name, help, r#type, labels } in &scraped.descriptions {
            let Some(values) = scraped.values.get(&(plugin.clone(), name.clone())) else {
                continue;
            };
            let is_counter = r#type == "counter";
            let name = sanitize_name(&format!(
                "plugin_{plugin}_{}",
                if is_counter { name.trim_end_matches("_total") } else { name }
            ));
            let keys = labels.iter().map(|key| {
                sanitize_name(key).trim_start_matches(|c: char| !c.is_ascii_alphabetic()).to_owned()
            });
            let keys: Vec<String> = keys.collect();
            // One bad line would cost the whole scrape.
            let distinct: std::collections::BTreeSet<&String> =
                keys.iter().filter(|key| !key.is_empty()).collect();
            if distinct.len() < keys.len() || !names.insert(name.clone()) {
                continue;
            }
            let help = berth_model::text::sanitize(help).replace(['\\', '"'], " ");
            let kind = if is_counter { MetricType::Counter } else { MetricType::Gauge };
            let mut family = encoder.encode_descriptor(&name, &help, None, kind)?;
            for (values, (value, _)) in
                values.iter().filter(|(values, _)| values.len() == keys.len())
            {
                let labels: Vec<(&str, &str)> = keys
                    .iter()
                    .zip(values)
                    .map(|(key, value)| (key.as_str(), value.as_str()))
                    .collect();
                let mut sample = family.encode_family(&labels)?;
                if is_counter {
                    sample.encode_counter::<NoLabelSet, _, f64>(value, None)?;
                } else {
                    sample.encode_gauge(value)?;
                }
            }
        }
        Ok(())
    }
}
