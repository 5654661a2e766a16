//! Each node's resources as metrics: the built-in resources, and the plugins'.

use std::sync::Arc;
use std::time::Duration;

use berth_bus::pb;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::names;
use berth_model::usage::NodeUsage;
use futures_util::future::join_all;

use super::{Reply, next_after, page};
use crate::plugins::Plugin;
use crate::service::Service;

const PAGE: u32 = 250;
/// A first-generation plugin takes a call for each node.
const PAGE_WITH_OLD_PLUGINS: u32 = 10;
/// A scrape must not wait out a plugin that hangs.
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(2);

struct BuiltIn {
    metric: &'static str,
    resource: &'static str,
    /// The metric's unit, for its help text.
    unit: &'static str,
    /// The amount of the resource that makes one `unit`.
    scale: i128,
}

const BUILT_IN: [BuiltIn; 3] = [
    BuiltIn { metric: "cpu", resource: names::CPU, unit: "Cores", scale: 1000 },
    BuiltIn { metric: "memory", resource: names::MEMORY, unit: "Bytes of memory", scale: 1 },
    BuiltIn { metric: "gpu", resource: names::GPU, unit: "GPUs", scale: MICROS_PER_GPU },
];
const PINNED: &str = "cpu_pinned";

async fn with_timeout<T>(plugin: &Plugin, call: impl Future<Output = Reply<T>>) -> Reply<T> {
    let timed_out =
        |_| Err(plugin.failure("get-metrics", format!("did not answer within {PLUGIN_TIMEOUT:?}")));
    tokio::time::timeout(PLUGIN_TIMEOUT, call).await.unwrap_or_else(timed_out)
}

/// A plugin that fails is left out.
pub async fn descriptions(
    service: Arc<Service>,
    request: pb::GetMetricsDescription,
) -> Reply<pb::MetricDescriptions> {
    let gauge = |name: String, help: String, labels: &[&str]| pb::MetricDescription {
        name,
        help,
        r#type: "gauge".to_owned(),
        labels: labels.iter().map(|label| (*label).to_owned()).collect(),
        ..Default::default()
    };
    let mut metrics = Vec::new();
    if !request.plugins_only {
        for BuiltIn { metric: name, unit, .. } in BUILT_IN {
            metrics.push(gauge(
                format!("{name}_capacity"),
                format!("{unit} that the node offers"),
                &["nodename"],
            ));
            metrics.push(gauge(
                format!("{name}_used"),
                format!("{unit} that are allocated"),
                &["nodename"],
            ));
        }
        metrics.push(gauge(
            PINNED.to_owned(),
            "The part of a core that is pinned".to_owned(),
            &["nodename", "cpuid"],
        ));
    }
    let calls = Vec::from_iter(
        service.plugins.all().map(|plugin| with_timeout(plugin, plugin.metric_descriptions())),
    );
    metrics.extend(join_all(calls).await.into_iter().flatten().flatten());
    Ok(pb::MetricDescriptions { metrics })
}

fn built_in_metrics(node: &str, usage: &NodeUsage) -> Vec<pb::Metric> {
    let metric = |name: String, value: f64, core: Option<&u32>| {
        let labels = [node.to_owned()].into_iter().chain(core.map(u32::to_string)).collect();
        pb::Metric { plugin: String::new(), name, labels, value }
    };
    let loads =
        BUILT_IN.into_iter().flat_map(|BuiltIn { metric: name, resource, scale, .. }| {
            let (used, all) = usage.load(resource);
            [("capacity", all), ("used", used)].map(|(what, amount)| {
                metric(format!("{name}_{what}"), amount as f64 / scale as f64, None)
            })
        });
    let pinned = usage
        .pinned
        .iter()
        .map(|(core, milli)| metric(PINNED.to_owned(), *milli as f64 / 1000.0, Some(core)));
    loads.chain(pinned).collect()
}

async fn plugin_metrics(
    service: &Service,
    plugin: &Plugin,
    nodes: &[(String, NodeUsage)],
) -> Reply<Vec<pb::Metric>> {
    let sent = service.ledger.nodes_sent_to_plugin(&plugin.name).await?;
    let nodes = nodes.iter().map(|(name, _)| name).filter(|name| sent.binary_search(name).is_ok());
    with_timeout(plugin, plugin.metrics(&nodes.collect::<Vec<_>>())).await
}

pub async fn of_nodes(
    service: Arc<Service>,
    request: pb::GetNodesMetrics,
) -> Reply<pb::NodeMetrics> {
    if request.plugins_only && service.plugins.all().len() == 0 {
        return Ok(pb::NodeMetrics::default());
    }
    let generations = join_all(Vec::from_iter(
        service.plugins.all().map(|plugin| with_timeout(plugin, plugin.verbs())),
    ))
    .await;
    let has_old = generations.iter().any(|verbs| matches!(verbs, Ok(None)));
    let page =
        page(&request.nodes, &request.after, if has_old { PAGE_WITH_OLD_PLUGINS } else { PAGE })?;
    let nodes = service.ledger.page_of_nodes(page).await?;

    let mut answer = pb::NodeMetrics {
        next: next_after(page, nodes.iter().map(|(name, _)| name)),
        ..Default::default()
    };
    if !request.plugins_only {
        answer.metrics.extend(nodes.iter().flat_map(|(name, usage)| built_in_metrics(name, usage)));
    }
    let service = &*service;
    let nodes = &nodes;
    let calls = service.plugins.all().zip(generations).map(|(plugin, verbs)| async move {
        verbs?;
        plugin_metrics(service, plugin, nodes).await
    });
    let answers = join_all(Vec::from_iter(calls)).await;
    for (plugin, metrics) in service.plugins.all().zip(answers) {
        let failure = match metrics {
            Ok(metrics) => {
                answer.metrics.extend(metrics);
                String::new()
            }
            Err(failure) => failure.message,
        };
        answer.plugins.insert(plugin.name.clone(), failure);
    }
    Ok(answer)
}
