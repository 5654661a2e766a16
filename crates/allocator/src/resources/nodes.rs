//! What nodes have and use, where their pods run, and which is most idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{CheckedNode, Filter};
use berth_model::usage::NodeUsage;
use berth_model::names;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use serde_json::json;

use super::{Reply, asker, next_after, page};
use crate::plugins::Plugin;
use crate::service::Service;

/// Pages fit one message, and with plugins take no more than a few seconds.
const PAGE: u32 = 250;
const PAGE_WITH_PLUGINS: u32 = 20;
const PLUGIN_ANSWERS_PAGE_WITHIN: Duration = Duration::from_secs(20);
/// Of Berth's own nomination.
const IDLE_PRIORITY: i64 = 100;

fn described(CheckedNode { name, book, differences }: CheckedNode) -> pb::NodeResources {
    let adjustments = book.adjustments.clone().unwrap_or_default();
    let adjustment = |(name, own): (&String, &berth_model::placement::Placement)| {
        let mut amounts = berth_model::amounts::Amounts::clone(&own.resources);
        amounts.add(names::GPU, own.gpu_micros);
        (name.clone(), (&json!(amounts.to_quantities())).into())
    };
    pb::NodeResources {
        name,
        capacity: book.capacity_with_gpus().to_quantities(),
        usage: book.used_with_gpus().to_quantities(),
        pinned: book.pinned.iter().map(|(core, milli)| (core.to_string(), *milli)).collect(),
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
async fn of_plugin(
    service: &Service,
    plugin: &Plugin,
    nodes: &[&str],
    request: &pb::GetNodeResources,
) -> Reply<Vec<pb::NodeResources>> {
    let (turn, mut known) = (service.turn([&plugin.name]).await?, Vec::new());
    for name in nodes {
        known.push(service.settle_node(&turn, plugin, name).await?);
    }
    let mut at_once =
        if request.brief && !request.fix { plugin.info_of_many(nodes).await? } else { None };
    let mut parts = Vec::new();
    for (name, node) in nodes.iter().zip(known) {
        let info = match &mut at_once {
            Some(all) => all.remove(*name).unwrap_or_default(),
            None if request.fix => plugin.repair(name, &node).await?,
            None => plugin.info(name, &node.usage()).await?,
        };
        let resources = pb::PluginResources {
            capacity: Some((&info.capacity).into()),
            usage: Some((&info.usage).into()),
        };
        let adjustments = node.told.iter().flat_map(|told| &told.adjustments);
        parts.push(pb::NodeResources {
            plugins: [(plugin.name.clone(), resources)].into(),
            adjustments: adjustments
                .map(|(name, own)| (format!("{}/{name}", plugin.name), own.into()))
                .collect(),
            differences: info
                .differences
                .iter()
                .map(|line| format!("node {name} plugin {}: {line}", plugin.name))
                .collect(),
            ..Default::default()
        });
    }
    Ok(parts)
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
    let fixer = request.fix.then_some(asker(&request, (&request.actor, ""), false)?.actor);
    let checked = service.ledger.check_nodes(page, fixer).await?;
    let next = next_after(page, checked.iter().map(|node| &node.name));
    let mut list = pb::NodeResourceList {
        nodes: checked.into_iter().map(described).collect(),
        next,
        ..Default::default()
    };

    let names: Vec<&str> = list.nodes.iter().map(|node| node.name.as_str()).collect();
    let ask = |plugin| {
        tokio::time::timeout(
            PLUGIN_ANSWERS_PAGE_WITHIN,
            of_plugin(&service, plugin, &names, &request),
        )
    };
    let answers = join_all(Vec::from_iter(service.plugins.all().map(|plugin| ask(plugin)))).await;
    for (plugin, answer) in service.plugins.all().zip(answers) {
        match answer.unwrap_or_else(|_| {
            Err(plugin.failure("get-node-resource-info", "did not answer in time"))
        }) {
            Ok(parts) => list.nodes.iter_mut().zip(parts).for_each(|(node, part)| {
                node.plugins.extend(part.plugins);
                node.adjustments.extend(part.adjustments);
                node.differences.extend(part.differences);
            }),
            Err(failure) => drop(list.unchecked.insert(plugin.name.clone(), failure.message)),
        }
    }
    if request.fix {
        service.bus.announce(Topic::Objects).await;
    }
    Ok(list)
}

pub async fn remap(service: Arc<Service>, pb::Remap { node }: pb::Remap) -> Reply<pb::Remapped> {
    let found = service.ledger.page_of_nodes(page(std::slice::from_ref(&node), "", 1)?).await?;
    let cores: Vec<u32> = found.iter().flat_map(|(_, book)| book.shared_cores()).collect();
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
        let _turn = service.turn([&plugin.name]).await?;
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
        pods: remapped.into_iter().map(|(pod, own)| pb::EngineParams { pod, ..own }).collect(),
    })
}

fn busyness(book: &NodeUsage) -> f64 {
    let loads = [names::CPU, names::MEMORY, names::GPU].map(|resource| book.load(resource));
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
    let (placer, wanted) =
        (service.current().await?, berth_model::HashSet::from_iter(&request.nodes));
    let open =
        placer.core.nodes().iter().filter(|node| !node.spec.cordoned && !node.spec.is_silent);
    let open = open.filter(|node| wanted.is_empty() || wanted.contains(&node.spec.name));
    let open: BTreeMap<String, f64> =
        open.map(|node| (node.spec.name.clone(), busyness(&node.book))).collect();
    drop(placer);

    let own = open.iter().min_by(|a, b| a.1.total_cmp(b.1)).map(|(name, _)| name.clone());
    let mut best = (IDLE_PRIORITY, own.ok_or_else(|| Failure::invalid("no such node takes pods"))?);
    for plugin in service.plugins.all() {
        let turn = service.turn([&plugin.name]).await?;
        let mut nodes = service.settled_nodes(&turn, plugin).await?;
        nodes.retain(|node| open.contains_key(node));
        if !nodes.is_empty() {
            best =
                plugin.most_idle(&nodes).await?.filter(|theirs| theirs.0 > best.0).unwrap_or(best);
        }
    }
    Ok(pb::MostIdleNode { node: best.1 })
}
