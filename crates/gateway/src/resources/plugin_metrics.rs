//! Resource plugins' metrics, among the gateway's own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_bus::{Bus, pb};
use berth_runtime::metrics;
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

/// A scrape begins no page after this, and the next goes on from there.
const READ_FOR: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// By labels: each value with the round that it was read in.
type Series = BTreeMap<Vec<String>, (f64, u64)>;

#[derive(Debug, Default)]
struct Known {
    descriptions: Vec<pb::MetricDescription>,
    /// By plugin and name.
    values: BTreeMap<(String, String), Series>,
    failures: BTreeMap<String, String>,
    round: u64,
    after: String,
}

#[derive(Clone, Debug, Default)]
struct PluginMetrics(Arc<Mutex<Known>>);

pub async fn publish_plugin_metrics(bus: Bus) {
    let own = PluginMetrics::default();
    metrics::register_collector(own.clone());
    metrics::before_each_scrape(move || own.clone().refresh(bus.clone()).map(drop).boxed()).await;
}

/// As Prometheus allows a name to be.
fn spelt(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

impl PluginMetrics {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock()
    }

    async fn refresh(self, bus: Bus) -> Option<()> {
        let began = Instant::now();
        while bus.is_connected() && began.elapsed() < READ_FOR {
            let request = pb::GetNodesMetrics {
                after: self.known().after.clone(),
                plugins_only: true,
                nodes: Vec::new(),
            };
            let page = bus.call(&request, ANSWER_WITHIN).await.ok()?;
            let is_described = |own: &pb::Metric| {
                self.known()
                    .descriptions
                    .iter()
                    .any(|known| (&known.plugin, &known.name) == (&own.plugin, &own.name))
            };
            if !page.metrics.iter().all(is_described) {
                let described = bus
                    .call(&pb::GetMetricsDescription { plugins_only: true }, ANSWER_WITHIN)
                    .await
                    .ok()?;
                self.known().descriptions = described.metrics;
            }
            let known = &mut *self.known();
            for pb::Metric { plugin, name, labels, value } in page.metrics {
                known
                    .values
                    .entry((plugin, name))
                    .or_default()
                    .insert(labels, (value, known.round));
            }
            (known.failures, known.after) = (page.plugins, page.next);
            if known.after.is_empty() {
                known
                    .values
                    .values_mut()
                    .for_each(|all| all.retain(|_, (_, round)| *round == known.round));
                known.values.retain(|_, all| !all.is_empty());
                known.round += 1;
                break;
            }
        }
        Some(())
    }
}

impl Collector for PluginMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let (known, mut names) = (self.known(), std::collections::BTreeSet::new());
        if !known.failures.is_empty() {
            let help = "Whether a resource plugin answered when it was last asked for its metrics";
            let mut family =
                encoder.encode_descriptor("resource_plugin_up", help, None, MetricType::Gauge)?;
            for (plugin, failure) in &known.failures {
                family
                    .encode_family(&[("plugin", plugin.as_str())])?
                    .encode_gauge(&i64::from(failure.is_empty()))?;
            }
        }
        for pb::MetricDescription { plugin, name, help, r#type, labels } in &known.descriptions {
            let Some(values) = known.values.get(&(plugin.clone(), name.clone())) else { continue };
            let is_counter = r#type == "counter";
            let name = spelt(&format!(
                "plugin_{plugin}_{}",
                if is_counter { name.trim_end_matches("_total") } else { name }
            ));
            let keys = labels.iter().map(|key| {
                spelt(key).trim_start_matches(|c: char| !c.is_ascii_alphabetic()).to_owned()
            });
            let keys: Vec<String> = keys.collect();
            // One bad line would cost the whole scrape.
            let distinct: std::collections::BTreeSet<&String> =
                keys.iter().filter(|key| !key.is_empty()).collect();
            if distinct.len() < keys.len() || !names.insert(name.clone()) {
                continue;
            }
            let (help, kind) = (
                berth_model::run::sanitize(help).replace(['\\', '"'], " "),
                if is_counter { MetricType::Counter } else { MetricType::Gauge },
            );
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
                match is_counter {
                    true => sample
                        .encode_counter::<prometheus_client::encoding::NoLabelSet, _, f64>(
                            value, None,
                        )?,
                    false => sample.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}
