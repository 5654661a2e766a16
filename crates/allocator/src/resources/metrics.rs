//! Each node's resources as metrics: Berth's own, and its plugins'.

use std::sync::Arc;
use std::time::Duration;

use berth_bus::pb;
use berth_model::amounts::MICROS_PER_GPU;
use berth_model::usage::NodeUsage;
use berth_model::names;
use futures_util::future::join_all;

use super::{Reply, next_after, page};
use crate::plugins::Plugin;
use crate::service::Service;

const PAGE: u32 = 250;
/// The first generation takes a call for each node.
const PAGE_WITH_OLD_PLUGINS: u32 = 10;
/// A scrape must not wait out a plugin that hangs.
const PLUGIN_ANSWERS_WITHIN: Duration = Duration::from_secs(2);
/// Each with what it is counted in, and how many of the books' units make one.
const RESOURCES: [(&str, &str, &str, i128); 3] = [
    ("cpu", names::CPU, "Cores", 1000),
    ("memory", names::MEMORY, "Bytes of memory", 1),
    ("gpu", names::GPU, "GPUs", MICROS_PER_GPU),
];
const PINNED: &str = "cpu_pinned";

async fn promptly<T>(plugin: &Plugin, asking: impl Future<Output = Reply<T>>) -> Reply<T> {
    let late = |_| {
        Err(plugin
            .failure("get-metrics", format!("did not answer within {PLUGIN_ANSWERS_WITHIN:?}")))
    };
    tokio::time::timeout(PLUGIN_ANSWERS_WITHIN, asking).await.unwrap_or_else(late)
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
        for (name, _, unit, _) in RESOURCES {
            metrics.push(gauge(
                format!("{name}_capacity"),
                format!("{unit} that the node offers"),
                &["nodename"],
            ));
            metrics.push(gauge(
                format!("{name}_used"),
                format!("{unit} that are booked"),
                &["nodename"],
            ));
        }
        metrics.push(gauge(
            PINNED.to_owned(),
            "The part of a core that is pinned".to_owned(),
            &["nodename", "cpuid"],
        ));
    }
    let asking = Vec::from_iter(
        service.plugins.all().map(|plugin| promptly(plugin, plugin.metric_descriptions())),
    );
    metrics.extend(join_all(asking).await.into_iter().flatten().flatten());
    Ok(pb::MetricDescriptions { metrics })
}

fn of_book(node: &str, book: &NodeUsage) -> Vec<pb::Metric> {
    let metric = |name: String, value: f64, core: Option<&u32>| {
        let labels = [node.to_owned()].into_iter().chain(core.map(u32::to_string)).collect();
        pb::Metric { plugin: String::new(), name, labels, value }
    };
    let loads = RESOURCES.into_iter().flat_map(|(name, resource, _, unit)| {
        let (used, all) = book.load(resource);
        [("capacity", all), ("used", used)].map(|(what, amount)| {
            metric(format!("{name}_{what}"), amount as f64 / unit as f64, None)
        })
    });
    let pinned = book
        .pinned
        .iter()
        .map(|(core, milli)| metric(PINNED.to_owned(), *milli as f64 / 1000.0, Some(core)));
    loads.chain(pinned).collect()
}

async fn of_plugin(
    service: &Service,
    plugin: &Plugin,
    nodes: &[(String, NodeUsage)],
) -> Reply<Vec<pb::Metric>> {
    let told = service.ledger.told_nodes(&plugin.name).await?;
    let nodes = nodes.iter().map(|(name, _)| name).filter(|name| told.binary_search(name).is_ok());
    promptly(plugin, plugin.metrics(&nodes.collect::<Vec<_>>())).await
}

pub async fn of_nodes(
    service: Arc<Service>,
    request: pb::GetNodesMetrics,
) -> Reply<pb::NodeMetrics> {
    if request.plugins_only && service.plugins.all().len() == 0 {
        return Ok(pb::NodeMetrics::default());
    }
    let generations = join_all(Vec::from_iter(
        service.plugins.all().map(|plugin| promptly(plugin, plugin.verbs())),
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
    answer.metrics.extend(
        nodes.iter().filter(|_| !request.plugins_only).flat_map(|(name, book)| of_book(name, book)),
    );
    let (service, nodes) = (&*service, &nodes);
    let asking = service.plugins.all().zip(generations).map(|(plugin, verbs)| async move {
        verbs?;
        of_plugin(service, plugin, nodes).await
    });
    let answers = join_all(Vec::from_iter(asking)).await;
    for (plugin, metrics) in service.plugins.all().zip(answers) {
        let failure = metrics.map(|metrics| answer.metrics.extend(metrics)).err();
        answer
            .plugins
            .insert(plugin.name.clone(), failure.map(|own| own.message).unwrap_or_default());
    }
    Ok(answer)
}
