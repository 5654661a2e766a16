//! What nodes have and use, where their pods run, and which is most idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{CheckedNode, Filter};
use berth_model::amounts::Amounts;
use berth_model::names;
use berth_model::placement::Placement;
use berth_model::usage::NodeUsage;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use serde_json::json;

use super::{Reply, next_after, page, request_id};
use crate::plugins::{LeaseGuard, Plugin};
use crate::service::Service;

/// Pages fit one message, and with plugins take no more than a few seconds.
const PAGE: u32 = 250;
const PAGE_WITH_PLUGINS: u32 = 20;
const PLUGIN_PAGE_TIMEOUT: Duration = Duration::from_secs(20);
/// The priority of Berth's choice of the most idle node. A plugin's choice must beat it.
const IDLE_PRIORITY: i64 = 100;

fn describe(CheckedNode { name, usage, differences }: CheckedNode) -> pb::NodeResources {
    let adjustments = usage.adjustments.clone().unwrap_or_default();
    let adjustment = |(name, placement): (&String, &Placement)| {
        let mut amounts = Amounts::clone(&placement.resources);
        amounts.add(names::GPU, placement.gpu_micros);
        (name.clone(), (&json!(amounts.to_quantities())).into())
    };
    pb::NodeResources {
        name,
        capacity: usage.capacity_with_gpus().to_quantities(),
        usage: usage.used_with_gpus().to_quantities(),
        pinned: usage.pinned.iter().map(|(core, milli)| (core.to_string(), *milli)).collect(),
        capacity_by_hand: adjustments
            .capacity
            .iter()
            .map(|(resource, _)| resource.to_owned())
            .collect(),
        adjustments: adjustments.usage.iter().map(adjustment).collect(),
        plugins: BTreeMap::new(),
        differences,
    }
}

/// What one plugin adds to each of `nodes`.
async fn plugin_resources(
    service: &Service,
    plugin: &Plugin,
    nodes: &[&str],
    request: &pb::GetNodeResources,
) -> Reply<Vec<pb::NodeResources>> {
    let lease = LeaseGuard::acquire(&service.ledger, [&plugin.name]).await?;
    let mut known = Vec::new();
    for name in nodes {
        known.push(plugin.sync_node(&service.ledger, &lease, name).await?);
    }
    let mut batch_info =
        if request.brief && !request.fix { plugin.info_of_many(nodes).await? } else { None };
    let mut answers = Vec::new();
    for (name, node) in nodes.iter().zip(known) {
        let info = match &mut batch_info {
            Some(all) => all.remove(*name).unwrap_or_default(),
            None if request.fix => plugin.repair(name, &node).await?,
            None => plugin.info(name, &node.usage()).await?,
        };
        let resources = pb::PluginResources {
            capacity: Some((&info.capacity).into()),
            usage: Some((&info.usage).into()),
        };
        let adjustments = node.last_sent.iter().flat_map(|sent| &sent.adjustments);
        answers.push(pb::NodeResources {
            plugins: [(plugin.name.clone(), resources)].into(),
            adjustments: adjustments
                .map(|(name, workload)| (format!("{}/{name}", plugin.name), workload.into()))
                .collect(),
            differences: info
                .differences
                .iter()
                .map(|line| format!("node {name} plugin {}: {line}", plugin.name))
                .collect(),
            ..Default::default()
        });
    }
    Ok(answers)
}

pub async fn resources(
    service: Arc<Service>,
    request: pb::GetNodeResources,
) -> Reply<pb::NodeResourceList> {
    let page = page(
        &request.nodes,
        &request.after,
        if service.plugins.all().len() == 0 { PAGE } else { PAGE_WITH_PLUGINS },
    )?;
    let fixer = request.fix.then_some(request_id(&request, &request.actor, "", false)?.actor);
    let checked = service.ledger.check_nodes(page, fixer).await?;
    let next = next_after(page, checked.iter().map(|node| &node.name));
    let mut list = pb::NodeResourceList {
        nodes: checked.into_iter().map(describe).collect(),
        next,
        ..Default::default()
    };

    let names: Vec<&str> = list.nodes.iter().map(|node| node.name.as_str()).collect();
    let ask = |plugin| {
        tokio::time::timeout(
            PLUGIN_PAGE_TIMEOUT,
            plugin_resources(&service, plugin, &names, &request),
        )
    };
    let answers = join_all(Vec::from_iter(service.plugins.all().map(|plugin| ask(plugin)))).await;
    for (plugin, answer) in service.plugins.all().zip(answers) {
        let timed_out = |_| Err(plugin.failure("get-node-resource-info", "did not answer in time"));
        match answer.unwrap_or_else(timed_out) {
            Ok(answers) => {
                for (node, answer) in list.nodes.iter_mut().zip(answers) {
                    node.plugins.extend(answer.plugins);
                    node.adjustments.extend(answer.adjustments);
                    node.differences.extend(answer.differences);
                }
            }
            Err(failure) => {
                list.unchecked.insert(plugin.name.clone(), failure.message);
            }
        }
    }
    if request.fix {
        service.bus.notify(Topic::Objects).await;
    }
    Ok(list)
}

/// Reports the cores that the node's unpinned pods share, and its plugins' parameters for each pod.
/// It changes nothing.
pub async fn remap(service: Arc<Service>, pb::Remap { node }: pb::Remap) -> Reply<pb::Remapped> {
    let found = service.ledger.page_of_nodes(page(std::slice::from_ref(&node), "", 1)?).await?;
    let cores: Vec<u32> = found.iter().flat_map(|(_, usage)| usage.shared_cores()).collect();
    let pods: Vec<_> = service
        .ledger
        .pods(&Filter { node: Some(node.clone()), ..Filter::default() })
        .try_collect()
        .await?;
    let unpinned =
        pods.into_iter().filter(|(_, pod)| pod.outcome.is_none() && pod.cores.is_empty());
    let mut remapped: BTreeMap<String, pb::EngineParams> = unpinned
        .map(|(key, _)| {
            (
                format!("{}/{}", key.0, key.1),
                pb::EngineParams { cores: cores.clone(), ..Default::default() },
            )
        })
        .collect();
    for plugin in service.plugins.all() {
        let workloads = service.ledger.plugin_node(&plugin.name, &node).await?.workloads;
        if workloads.is_empty() {
            continue;
        }
        let _lease = LeaseGuard::acquire(&service.ledger, [&plugin.name]).await?;
        for (pod, params) in plugin
            .remap(&node, &workloads)
            .await?
            .into_iter()
            .filter(|(pod, _)| workloads.contains_key(pod))
        {
            remapped.entry(pod).or_default().plugins.insert(plugin.name.clone(), (&params).into());
        }
    }
    Ok(pb::Remapped {
        pods: remapped
            .into_iter()
            .map(|(pod, params)| pb::EngineParams { pod, ..params })
            .collect(),
    })
}

fn utilization(usage: &NodeUsage) -> f64 {
    let loads = [names::CPU, names::MEMORY, names::GPU].map(|resource| usage.load(resource));
    let parts: Vec<f64> = loads
        .iter()
        .filter(|(_, all)| *all > 0)
        .map(|(used, all)| *used as f64 / *all as f64)
        .collect();
    parts.iter().sum::<f64>() / parts.len().max(1) as f64
}

pub async fn most_idle(
    service: Arc<Service>,
    request: pb::GetMostIdleNode,
) -> Reply<pb::MostIdleNode> {
    service.ledger.page_of_nodes(page(&request.nodes, "", 0)?).await?;
    let placer = service.synced_placer().await?;
    let wanted = berth_model::HashSet::from_iter(&request.nodes);
    let open =
        placer.core.nodes().iter().filter(|node| !node.spec.cordoned && !node.spec.is_not_ready);
    let open = open.filter(|node| wanted.is_empty() || wanted.contains(&node.spec.name));
    let open: BTreeMap<String, f64> =
        open.map(|node| (node.spec.name.clone(), utilization(&node.usage))).collect();
    drop(placer);

    let (idlest, _) = open
        .iter()
        .min_by(|a, b| a.1.total_cmp(b.1))
        .ok_or_else(|| Failure::invalid("no such node takes pods"))?;
    let mut best_node = idlest.clone();
    let mut best_priority = IDLE_PRIORITY;
    for plugin in service.plugins.all() {
        let lease = LeaseGuard::acquire(&service.ledger, [&plugin.name]).await?;
        let mut nodes = plugin.synced_nodes(&service.ledger, &lease).await?;
        nodes.retain(|node| open.contains_key(node));
        if !nodes.is_empty()
            && let Some((priority, node)) = plugin.most_idle(&nodes).await?
            && priority > best_priority
        {
            best_node = node;
            best_priority = priority;
        }
    }
    Ok(pb::MostIdleNode { node: best_node })
}
