//! Capacity and usage that are set by hand.

use std::sync::Arc;

use berth_bus::{Failure, Topic, pb};
use berth_ledger::{Asker, Error};
use berth_manifest::parse_settings;
use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::usage::NodeUsage;
use berth_model::limits;
use serde_json::{Value, json};

use super::{Reply, asker, check_name, has_sign, plugin_request};
use crate::plugins::UsageChange;
use crate::service::Service;

const USUAL_NAME: &str = "by-hand";

enum InPlugin<'a> {
    Capacity(Value, UsageChange),
    /// With no workload, the adjustment is removed.
    Usage(&'a str, Option<Value>),
}

fn adjusted((before, after): (Value, Value)) -> pb::Adjusted {
    pb::Adjusted { before: Some((&before).into()), after: Some((&after).into()) }
}

fn one_of(given: &[bool], fields: &str) -> Reply<()> {
    let is_one = given.iter().filter(|is_given| **is_given).count() == 1;
    is_one.then_some(()).ok_or_else(|| Failure::invalid(format!("give just one of {fields}")))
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
    let asker = asker(
        &request,
        (&request.actor, &request.call),
        request.delta || has_sign(&request.resources),
    )?;
    if !request.plugin.is_empty() {
        let change = match (request.delta, request.decrease) {
            (false, _) => UsageChange::Replace,
            (true, false) => UsageChange::Add,
            (true, true) => UsageChange::Subtract,
        };
        let wish = InPlugin::Capacity(plugin_request("request", request.request.as_ref())?, change);
        return service.adjust_plugin(asker, (&request.plugin, &request.node), wish).await;
    }
    if request.delta || request.decrease {
        return Err(Failure::invalid(
            "delta: is for a plugin's request; give an amount a sign, such as +2",
        ));
    }
    let settings = parse_settings(&request.resources).map_err(Failure::invalid)?;
    service
        .adjust(
            asker,
            &request.node,
            |book| book.with_capacity(&settings),
            NodeUsage::capacity_with_gpus,
        )
        .await
}

pub async fn set_usage(service: Arc<Service>, request: pb::SetNodeUsage) -> Reply<pb::Adjusted> {
    let name = if request.name.is_empty() { USUAL_NAME } else { &request.name };
    check_name("node", &request.node).and(check_name("name", name))?;
    one_of(
        &[!request.resources.is_empty(), request.remove, request.workload.is_some()],
        "resources, remove and workload",
    )?;
    let asker = asker(&request, (&request.actor, &request.call), has_sign(&request.resources))?;
    if !request.plugin.is_empty() || request.workload.is_some() {
        let workload = (!request.remove)
            .then(|| plugin_request("workload", request.workload.as_ref()))
            .transpose()?;
        return service
            .adjust_plugin(asker, (&request.plugin, &request.node), InPlugin::Usage(name, workload))
            .await;
    }
    let settings = parse_settings(&request.resources).map_err(Failure::invalid)?;
    let change = |book: &NodeUsage| {
        let book = book.with_usage(name, &settings)?;
        let count = book.adjustments.as_ref().map_or(0, |own| own.usage.len());
        if count > limits::ADJUSTMENTS_PER_NODE { Err(too_many()) } else { Ok(book) }
    };
    service.adjust(asker, &request.node, change, NodeUsage::used_with_gpus).await
}

impl Service {
    async fn adjust(
        &self,
        asker: Asker<'_>,
        node: &str,
        change: impl FnOnce(&NodeUsage) -> Result<NodeUsage, FieldError>,
        shown: fn(&NodeUsage) -> Amounts,
    ) -> Reply<pb::Adjusted> {
        let (before, after) = self.ledger.adjust_node(asker, node, change, shown).await?;
        self.bus.announce(Topic::Objects).await;
        Ok(adjusted((json!(before.to_quantities()), json!(after.to_quantities()))))
    }

    async fn adjust_plugin(
        &self,
        asker: Asker<'_>,
        (name, node): (&str, &str),
        wish: InPlugin<'_>,
    ) -> Reply<pb::Adjusted> {
        let plugin = self.plugins.get(name)?;
        let turn = self.turn([&plugin.name]).await?;
        if let Some(answer) = self.ledger.earlier_answer(asker.call).await? {
            return Ok(adjusted(answer));
        }
        let known = self.settle_node(&turn, plugin, node).await?;
        let mut told = known.told.ok_or_else(|| Error::no_node(node))?;
        let intents =
            turn.intend(&[(name, told.id)], matches!(wish, InPlugin::Capacity(..))).await?;
        let answer = match wish {
            InPlugin::Capacity(request, change) => plugin
                .set_capacity(node, &request, change)
                .await
                .inspect(|(_, after)| told.capacity = after.clone())?,
            InPlugin::Usage(name, workload) => {
                told.adjustments.remove(name);
                told.adjustments.extend(workload.map(|workload| (name.to_owned(), workload)));
                if told.adjustments.len() > limits::ADJUSTMENTS_PER_NODE {
                    return Err(Failure::invalid(too_many()));
                }
                let all = Vec::from_iter(known.workloads.values().chain(told.adjustments.values()));
                plugin.set_usage(node, &all, UsageChange::Replace).await?
            }
        };
        turn.check().await?;
        turn.adjust(asker, (name, node), &told, &answer).await?;
        turn.fulfil(&intents).await?;
        self.bus.announce(Topic::Objects).await;
        Ok(adjusted(answer))
    }
}
