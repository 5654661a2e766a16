//! How many more copies of a pod fit, and where.

use std::sync::Arc;

use berth_bus::{Failure, pb};
use berth_manifest::plugin_answer::Capacities;
use berth_model::copies::Fit;
use berth_model::pod::Lane;
use berth_model::shape::Shape;
use berth_model::HashSet;
use berth_rules::RuleSet;

use super::{Reply, page};
use crate::service::Service;

/// As it would be once applied, rules and all.
async fn lane_of(service: &Service, pod: &pb::Json) -> Reply<Lane> {
    let object =
        berth_manifest::Intake::default().admit(pod.text.as_bytes()).map_err(Failure::invalid)?;
    let not_a_pod = || Failure::invalid("pod: must be a Pod or a Job");
    let object = object.ok_or_else(not_a_pod)?;
    let (draft, _) = object.pod().ok_or_else(not_a_pod)?;
    if draft.node.is_some() {
        let fault = berth_model::error::FieldError::new(
            "spec.nodeName",
            "is set, and such a pod is recorded there whether or not it fits",
        );
        return Err(Failure::invalid(object.pod_error(fault)));
    }
    let rules = RuleSet::new(service.ledger.rules(None, None).await?);
    let assigned = berth_rules::assign(&rules, &object).map_err(Failure::invalid)?;
    let mut shape =
        Shape::clone(assigned.as_ref().and_then(|own| own.shape.as_ref()).unwrap_or(&draft.shape));
    Arc::make_mut(&mut shape.constraints).platform = berth_model::constraints::Platform::Either;
    // A Job's binding is made with it.
    let binding = draft.binding().filter(|_| object.key.kind == berth_model::object::Kind::Pod);
    Ok(Lane::new(&object.key.namespace, draft.queue(), binding, Arc::new(shape)))
}

async fn of_plugins<'s>(
    service: &Service,
    shape: &'s Shape,
) -> Reply<Vec<(&'s String, Capacities)>> {
    let mut all = Vec::new();
    for (name, request) in &shape.plugins {
        let (plugin, turn) = (service.plugins.get(name)?, service.turn([name]).await?);
        let (nodes, request) = (
            service.settled_nodes(&turn, plugin).await?,
            serde_json::from_str(request).unwrap_or_default(),
        );
        all.push((name, plugin.capacities(&nodes, &request).await?));
    }
    Ok(all)
}

pub async fn deploy_capacity(
    service: Arc<Service>,
    request: pb::GetDeployCapacity,
) -> Reply<pb::DeployCapacity> {
    let lane = lane_of(&service, &request.pod.unwrap_or_default()).await?;
    if !request.nodes.is_empty() {
        service.ledger.page_of_nodes(page(&request.nodes, "", 0)?).await?;
    }
    let unloaded = lane.shape.plugins.keys().find_map(|name| service.plugins.get(name).err());
    if let Some(blocker) =
        lane.shape.blocker.clone().map(|own| own.message).or(unloaded.map(|own| own.message))
    {
        return Ok(pb::DeployCapacity { queue: lane.queue, blocker, ..Default::default() });
    }
    let plugins = of_plugins(&service, &lane.shape).await?;

    let mut placer = service.current().await?;
    let copies = tokio::task::block_in_place(|| placer.core.copies(&lane.shape));
    let (core, wanted) = (&placer.core, HashSet::from_iter(&request.nodes));
    let (mut nodes, mut room) = (Vec::new(), Vec::new());
    for own in copies {
        let (node, mut prospect, mut limit) = (&core.nodes()[own.node], own.prospect, own.limit);
        if !(wanted.is_empty() || wanted.contains(&node.spec.name)) {
            continue;
        }
        for (plugin, capacities) in &plugins {
            let theirs = capacities.nodes.get(&node.spec.name).copied().unwrap_or_default();
            limit = if theirs.copies < prospect.copies { plugin } else { limit };
            prospect = prospect.and(theirs);
        }
        let Fit { copies, usage, rate, weight } = prospect;
        nodes.push(pb::NodeCapacity {
            name: node.spec.name.clone(),
            copies,
            limit: limit.to_owned(),
            usage,
            rate,
            weight,
        });
        room.push((node, copies));
    }
    let allowance = core.allowance((&lane.namespace, &lane.queue, lane.gang()), &lane.shape, &room);
    Ok(pb::DeployCapacity {
        ruled_out: (if wanted.is_empty() { core.nodes().len() } else { wanted.len() } - nodes.len())
            as u64,
        nodes,
        total: plugins.iter().map(|(_, own)| own.total).fold(allowance.total, u64::min),
        queue: allowance.queue,
        queue_allows: allowance.copies,
        queue_limit: allowance.limit,
        blocker: String::new(),
    })
}
