//! Nodes.

use berth_model::amounts::Amounts;
use berth_model::error::FieldError;
use berth_model::node::{NodeDraft, NodeSpec};
use berth_model::taint::Taint;
use berth_model::{limits, names};
use k8s_openapi::api::core::v1 as core;
use serde_json::Value;

use super::{Warnings, check_metadata};
use crate::constraints::each;
use crate::related::RelatedObjects;
use crate::resources::{check_size, parse_card_mib, parse_quantity};
use crate::syntax::{check_key, check_label_value, one_of, quoted};
use crate::typed::{entry, typed};

pub fn decode(
    name: &str,
    manifest: &Value,
    related: &RelatedObjects,
    warnings: &mut Warnings,
) -> Result<NodeDraft, FieldError> {
    let node: core::Node = warnings.lenient(typed(manifest))?;
    let (labels, annotations) = check_metadata(node.metadata)?;
    let spec = node.spec.unwrap_or_default();
    let status = node.status.unwrap_or_default();

    let (field, offered) = match status.allocatable.filter(|list| !list.is_empty()) {
        Some(allocatable) => ("status.allocatable", allocatable),
        None => ("status.capacity", status.capacity.unwrap_or_default()),
    };
    if offered.is_empty() {
        warnings.warn(
            "status.allocatable",
            "is missing, so the node offers only what its agent finds, and nothing if it has no agent",
        );
    }
    let mut capacity = Amounts::default();
    let mut card_count = 0;
    for (resource, text) in &offered {
        check_key(field, resource)?;
        let quantity = parse_quantity(field, resource, &text.0)?;
        if resource != names::GPU {
            capacity.set(resource, Amounts::in_unit(resource, quantity));
            check_size(field, resource, capacity.get(resource))?;
        } else if quantity.is_whole() && quantity.units() <= limits::CARDS_PER_NODE.into() {
            card_count = quantity.units() as u32;
        } else {
            let cause = format!(
                "{} is not a whole number of cards from 0 to {}",
                quoted(&text.0),
                limits::CARDS_PER_NODE
            );
            return Err(FieldError::new(entry(field, resource), cause));
        }
    }
    let card_mib = labels
        .get(names::GPU_MEMORY_LABEL)
        .map(|text| parse_card_mib("metadata.labels", names::GPU_MEMORY_LABEL, text));
    let card_mib = card_mib.transpose()?.unwrap_or(0);

    let taints = each("spec.taints", spec.taints.as_ref(), taint)?;
    let devices = related.devices.devices_of(name).cloned();
    // With a plugin's GPUs, those of the slices are passed over.
    let with_cards = devices.as_ref().filter(|it| card_count == 0 && it.cards().next().is_some());
    let spec = NodeSpec {
        devices_digest: devices.as_ref().map(crate::dra::digest_of),
        devices_model: with_cards
            .map(|devices| devices.sole_model().unwrap_or_default().to_owned()),
        name: name.to_owned(),
        labels,
        taints,
        cordoned: spec.unschedulable == Some(true),
        is_not_ready: false,
        accounts: Default::default(),
        plugins: super::annotations::plugin_requests(&annotations)?,
        attach_limits: related.attach_limits(name),
        kubelet_allocatable: related.is_on_kubernetes.then(|| capacity.clone()),
    };
    Ok(NodeDraft { spec, capacity, card_count, card_mib, devices: devices.unwrap_or_default() })
}

fn taint(given: &core::Taint) -> Result<Taint, FieldError> {
    let value = given.value.clone().unwrap_or_default();
    check_key("key", &given.key)?;
    check_label_value(|| "value".into(), &value)?;
    Ok(Taint { key: given.key.clone(), value, effect: one_of("effect", &given.effect)? })
}
