//! How many more copies of a pod fit, and where.

use std::sync::Arc;

use berth_bus::{Failure, pb};
use berth_manifest::plugin_answer::Capacities;
use berth_model::HashSet;
use berth_model::constraints::Platform;
use berth_model::copies::Fit;
use berth_model::error::FieldError;
use berth_model::object::Kind;
use berth_model::pod::Lane;
use berth_model::shape::Shape;
use berth_planner::NodeCopies;
use berth_rules::RuleSet;

use super::{Reply, page};
use crate::plugins::LeaseGuard;
use crate::service::Service;

/// The lane that `pod` would join if it were applied, once the rules have changed it.
async fn lane_of(service: &Service, pod: &pb::Json, related: &[pb::Json]) -> Reply<Lane> {
    let mut intake = berth_manifest::Intake::default();
    for object in related {
        if intake.admit(object.text.as_bytes()).map_err(Failure::invalid)?.is_some() {
            return Err(Failure::invalid(
                "related: has an object that is no claim, template or class",
            ));
        }
    }
    let object = intake.admit(pod.text.as_bytes()).map_err(Failure::invalid)?;
    let not_a_pod = || Failure::invalid("pod: must be a Pod or a Job");
    let object = object.ok_or_else(not_a_pod)?;
    let (draft, _) = object.pod().ok_or_else(not_a_pod)?;
    if draft.node.is_some() {
        let error = FieldError::new(
            "spec.nodeName",
            "is set, and such a pod is recorded there whether or not it fits",
        );
        return Err(Failure::invalid(object.pod_error(error)));
    }
    let rules = RuleSet::new(service.ledger.rules(None, None).await?);
    let assigned = berth_rules::assign(&rules, &object).map_err(Failure::invalid)?;
    let mut shape = Shape::clone(
        assigned.as_ref().and_then(|outcome| outcome.shape.as_ref()).unwrap_or(&draft.shape),
    );
    Arc::make_mut(&mut shape.constraints).platform = Platform::Either;
    // A Job's binding is created with the Job, so it need not exist yet.
    let binding = draft.binding().filter(|_| object.key.kind == Kind::Pod);
    Ok(Lane::new(&object.key.namespace, draft.queue(), binding, Arc::new(shape)))
}

async fn plugin_capacities<'s>(
    service: &Service,
    shape: &'s Shape,
) -> Reply<Vec<(&'s String, Capacities)>> {
    let mut all = Vec::new();
    for (name, request) in &shape.plugins {
        let plugin = service.plugins.get(name)?;
        let lease = LeaseGuard::acquire(&service.ledger, [name]).await?;
        let nodes = plugin.synced_nodes(&service.ledger, &lease).await?;
        let request = serde_json::from_str(request).unwrap_or_default();
        all.push((name, plugin.capacities(&nodes, &request).await?));
    }
    Ok(all)
}

pub async fn deploy_capacity(
    service: Arc<Service>,
    request: pb::GetDeployCapacity,
) -> Reply<pb::DeployCapacity> {
    let lane = lane_of(&service, &request.pod.unwrap_or_default(), &request.related).await?;
    if !request.nodes.is_empty() {
        service.ledger.page_of_nodes(page(&request.nodes, "", 0)?).await?;
    }
    let unloaded = lane.shape.plugins.keys().find_map(|name| service.plugins.get(name).err());
    let blocker = lane.shape.blocker.clone().map(|reason| reason.message);
    if let Some(blocker) = blocker.or(unloaded.map(|failure| failure.message)) {
        return Ok(pb::DeployCapacity { queue: lane.queue, blocker, ..Default::default() });
    }
    let plugins = plugin_capacities(&service, &lane.shape).await?;

    let mut placer = service.synced_placer().await?;
    let copies = tokio::task::block_in_place(|| placer.core.copies(&lane.shape));
    let core = &placer.core;
    let wanted = HashSet::from_iter(&request.nodes);
    let mut nodes = Vec::new();
    let mut copies_by_node = Vec::new();
    for NodeCopies { node, mut fit, mut limit } in copies {
        let node = &core.nodes()[node];
        if !(wanted.is_empty() || wanted.contains(&node.spec.name)) {
            continue;
        }
        for (plugin, capacities) in &plugins {
            let plugin_fit = capacities.nodes.get(&node.spec.name).copied().unwrap_or_default();
            if plugin_fit.copies < fit.copies {
                limit = plugin;
            }
            fit = fit.and(plugin_fit);
        }
        let Fit { copies, usage, rate, weight } = fit;
        nodes.push(pb::NodeCapacity {
            name: node.spec.name.clone(),
            copies,
            limit: limit.to_owned(),
            usage,
            rate,
            weight,
        });
        copies_by_node.push((node, copies));
    }
    let allowance =
        core.allowance(&lane.namespace, &lane.queue, lane.gang(), &lane.shape, &copies_by_node);
    let considered = if wanted.is_empty() { core.nodes().len() } else { wanted.len() };
    Ok(pb::DeployCapacity {
        ruled_out: (considered - nodes.len()) as u64,
        nodes,
        total: plugins
            .iter()
            .map(|(_, capacities)| capacities.total)
            .fold(allowance.total, u64::min),
        queue: allowance.queue,
        queue_allows: allowance.copies,
        queue_limit: allowance.limit,
        blocker: String::new(),
    })
}
