//! Capacity and usage that are set by hand.

use std::sync::Arc;

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{Error, RequestId};
use berth_manifest::parse_amount_changes;
use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::limits;
use berth_model::usage::NodeUsage;
use serde_json::{Value, json};

use super::{Reply, check_name, has_sign, plugin_request, request_id};
use crate::plugins::{LeaseGuard, UsageChange};
use crate::service::Service;

const DEFAULT_NAME: &str = "by-hand";

enum PluginAdjustment<'a> {
    Capacity(Value, UsageChange),
    /// With no workload, the adjustment is removed.
    Usage(&'a str, Option<Value>),
}

fn adjusted((before, after): (Value, Value)) -> pb::Adjusted {
    pb::Adjusted { before: Some((&before).into()), after: Some((&after).into()) }
}

fn one_of(given: &[bool], fields: &str) -> Reply<()> {
    if given.iter().filter(|is_given| **is_given).count() != 1 {
        return Err(Failure::invalid(format!("give just one of {fields}")));
    }
    Ok(())
}

fn too_many() -> FieldError {
    FieldError::new("name", format!("makes more than {} adjustments", limits::ADJUSTMENTS_PER_NODE))
}

pub async fn set_capacity(
    service: Arc<Service>,
    request: pb::SetNodeCapacity,
) -> Reply<pb::Adjusted> {
    check_name("node", &request.node)?;
    one_of(
        &[!request.resources.is_empty(), request.reset, !request.plugin.is_empty()],
        "resources, reset and plugin",
    )?;
    let is_relative = request.delta || has_sign(&request.resources);
    let id = request_id(&request, &request.actor, &request.call, is_relative)?;
    if !request.plugin.is_empty() {
        let change = match (request.delta, request.decrease) {
            (false, _) => UsageChange::Replace,
            (true, false) => UsageChange::Add,
            (true, true) => UsageChange::Subtract,
        };
        let adjustment = PluginAdjustment::Capacity(
            plugin_request("request", request.request.as_ref())?,
            change,
        );
        return service.adjust_plugin(id, &request.plugin, &request.node, adjustment).await;
    }
    if request.delta || request.decrease {
        return Err(Failure::invalid(
            "delta: is for a plugin's request; give an amount a sign, such as +2",
        ));
    }
    let settings = parse_amount_changes(&request.resources).map_err(Failure::invalid)?;
    service
        .adjust(
            id,
            &request.node,
            |usage| usage.with_capacity(&settings),
            NodeUsage::capacity_with_gpus,
        )
        .await
}

pub async fn set_usage(service: Arc<Service>, request: pb::SetNodeUsage) -> Reply<pb::Adjusted> {
    let name = if request.name.is_empty() { DEFAULT_NAME } else { &request.name };
    check_name("node", &request.node).and(check_name("name", name))?;
    one_of(
        &[!request.resources.is_empty(), request.remove, request.workload.is_some()],
        "resources, remove and workload",
    )?;
    let id = request_id(&request, &request.actor, &request.call, has_sign(&request.resources))?;
    if !request.plugin.is_empty() || request.workload.is_some() {
        let workload = (!request.remove)
            .then(|| plugin_request("workload", request.workload.as_ref()))
            .transpose()?;
        return service
            .adjust_plugin(
                id,
                &request.plugin,
                &request.node,
                PluginAdjustment::Usage(name, workload),
            )
            .await;
    }
    let settings = parse_amount_changes(&request.resources).map_err(Failure::invalid)?;
    let change = |usage: &NodeUsage| {
        let usage = usage.with_usage(name, &settings)?;
        let count = usage.adjustments.as_ref().map_or(0, |adjustments| adjustments.usage.len());
        if count > limits::ADJUSTMENTS_PER_NODE { Err(too_many()) } else { Ok(usage) }
    };
    service.adjust(id, &request.node, change, NodeUsage::used_with_gpus).await
}

impl Service {
    async fn adjust(
        &self,
        id: RequestId<'_>,
        node: &str,
        change: impl FnOnce(&NodeUsage) -> Result<NodeUsage, FieldError>,
        summarize: fn(&NodeUsage) -> Amounts,
    ) -> Reply<pb::Adjusted> {
        let (before, after) = self.ledger.adjust_node(id, node, change, summarize).await?;
        self.bus.notify(Topic::Objects).await;
        Ok(adjusted((json!(before.to_quantities()), json!(after.to_quantities()))))
    }

    async fn adjust_plugin(
        &self,
        id: RequestId<'_>,
        name: &str,
        node: &str,
        adjustment: PluginAdjustment<'_>,
    ) -> Reply<pb::Adjusted> {
        let plugin = self.plugins.get(name)?;
        let lease = LeaseGuard::acquire(&self.ledger, [&plugin.name]).await?;
        if let Some(answer) = self.ledger.earlier_response(id.id).await? {
            return Ok(adjusted(answer));
        }
        let known = plugin.sync_node(&self.ledger, &lease, node).await?;
        let mut sent = known.last_sent.ok_or_else(|| Error::no_node(node))?;
        let intents = lease
            .record_intents(
                &[(name, sent.id)],
                matches!(adjustment, PluginAdjustment::Capacity(..)),
            )
            .await?;
        let answer = match adjustment {
            PluginAdjustment::Capacity(request, change) => {
                let (before, after) = plugin.set_capacity(node, &request, change).await?;
                sent.capacity = after.clone();
                (before, after)
            }
            PluginAdjustment::Usage(name, workload) => {
                sent.adjustments.remove(name);
                if let Some(workload) = workload {
                    sent.adjustments.insert(name.to_owned(), workload);
                }
                if sent.adjustments.len() > limits::ADJUSTMENTS_PER_NODE {
                    return Err(Failure::invalid(too_many()));
                }
                let all = Vec::from_iter(known.workloads.values().chain(sent.adjustments.values()));
                plugin.set_usage(node, &all, UsageChange::Replace).await?
            }
        };
        lease.check().await?;
        lease.adjust(id, (name, node), &sent, &answer).await?;
        lease.clear_intents(&intents).await?;
        self.bus.notify(Topic::Objects).await;
        Ok(adjusted(answer))
    }
}
