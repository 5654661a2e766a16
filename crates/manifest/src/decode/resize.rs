//! Changes of size: `cpu=2`, `memory=+1Gi`.

use std::collections::BTreeMap;

use berth_model::adjustments::{AmountChange, AmountChanges};
use berth_model::amounts::{Amounts, format_amount};
use berth_model::cards::{ContainerRole, WHOLE_MILLI};
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::quantity::Quantity;
use berth_model::resize::Limits;
use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use serde_json::{Value, json};

use crate::resources::{containers, parse_amounts, parse_card_mib, parse_quantity};
use crate::syntax::quoted;
use crate::typed::typed;

const RESIZABLE: [&str; 4] = [names::CPU, names::MEMORY, names::GPU_MILLI, names::GPU_MEMORY];

/// An amount with a sign is relative, and one without is absolute.
fn amount_change(
    text: &str,
    amount: impl Fn(&str) -> Result<i128, FieldError>,
) -> Result<AmountChange, FieldError> {
    Ok(match text.trim().split_at_checked(1) {
        Some(("+", rest)) => AmountChange::By(amount(rest)?),
        Some(("-", rest)) => AmountChange::By(-amount(rest)?),
        _ => AmountChange::To(amount(text)?),
    })
}

/// Parses changes to a node's capacity or usage.
pub fn parse_amount_changes(given: &BTreeMap<String, String>) -> Result<AmountChanges, FieldError> {
    let parse = |(name, text): (&String, &String)| {
        if names::is_model(name) {
            return Err(FieldError::new(name, format!("is for queues; a node has {}", names::GPU)));
        }
        let amount =
            |text: &str| Ok(parse_amounts("resources", [(name, &text.to_owned())])?.get(name));
        Ok((name.clone(), amount_change(text, amount)?))
    };
    given.iter().map(parse).collect()
}

fn amount_of(name: &str, text: &str) -> Result<i128, FieldError> {
    match name {
        names::GPU_MEMORY | names::GPU_MILLI => Ok(parse_card_mib("resources", name, text)?.into()),
        _ => Ok(Amounts::in_unit(name, parse_quantity("resources", name, text)?)),
    }
}

/// The limits that apply to a container: the container's, or else the pod's.
pub fn limits_of(spec: &PodSpec, container: &Container) -> Limits {
    let limit = |name: &str| {
        let lists = [&container.resources, &spec.resources].into_iter().flatten();
        lists
            .filter_map(|resources| {
                resources.limits.as_ref()?.get(name)?.0.trim().parse::<Quantity>().ok()
            })
            .find(|amount| amount.millis() > 0)
    };
    Limits {
        cpu_milli: limit(names::CPU).map(|cpu| cpu.millis() as i64),
        memory_bytes: limit(names::MEMORY).map(|memory| memory.units() as i64),
    }
}

pub fn limits_by_container(pod: &Value) -> Result<BTreeMap<String, Limits>, FieldError> {
    let spec = typed::<Pod>(pod)?.0.spec.unwrap_or_default();
    Ok(containers(&spec)
        .map(|(_, container, _)| (container.name.clone(), limits_of(&spec, container)))
        .collect())
}

/// Returns the JSON pointer to a container's `resources` in `pod`, and their value after `changes`.
/// An empty `name` means the pod's only container.
pub fn resized_resources(
    pod: &Value,
    name: &str,
    changes: &BTreeMap<String, String>,
) -> Result<(String, Value), FieldError> {
    let spec = typed::<Pod>(pod)?.0.spec.unwrap_or_default();
    let running: Vec<_> =
        containers(&spec).filter(|(.., role)| *role != ContainerRole::Init).collect();
    let chosen: Vec<_> = running
        .iter()
        .filter(|(_, container, role)| {
            container.name == name || (name.is_empty() && *role == ContainerRole::Main)
        })
        .collect();
    let [(field, container, _)] = chosen[..] else {
        let all: Vec<&str> =
            running.iter().map(|(_, container, _)| container.name.as_str()).collect();
        return Err(FieldError::new("container", format!("must be one of {}", all.join(", "))));
    };
    let pointer = format!("/{}/resources", field.replace(['.', '['], "/").replace(']', ""));
    let mut resources = json!(container.resources.clone().unwrap_or_default());
    for (name, text) in changes {
        resize_one(&mut resources, name, text)?;
    }
    Ok((pointer, resources))
}

/// A limit that equalled the request follows the request, and no limit stays below the request.
fn resize_one(resources: &mut Value, name: &str, text: &str) -> Result<(), FieldError> {
    if !RESIZABLE.contains(&name) {
        let cause = format!("{} cannot be resized; {} can", quoted(name), RESIZABLE.join(", "));
        return Err(FieldError::new("resources", cause));
    }
    let given =
        |list: &str| resources[list][name].as_str().map(|text| amount_of(name, text)).transpose();
    let request = given("requests")?;
    let limit = given("limits")?;
    let has =
        |name: &str| ["requests", "limits"].iter().any(|list| !resources[list][name].is_null());
    let is_whole_card = name == names::GPU_MILLI && has(names::GPU) && !has(names::GPU_MEMORY);
    let present = request.or(limit).unwrap_or(if is_whole_card { WHOLE_MILLI.into() } else { 0 });
    let amount = amount_change(text, |text| amount_of(name, text))?.applied_to(present);
    if amount <= 0 {
        let cause = format!("would be {}, and must be above 0", format_amount(name, amount));
        return Err(FieldError::new(name, cause));
    }
    if amount == present {
        return Ok(());
    }
    let follows = limit.map_or(request.is_none() && name.contains('/'), |limit| {
        limit == present || limit < amount
    });
    let lists = [("limits", follows), ("requests", request.is_some() || !follows)];
    for (list, _) in lists.into_iter().filter(|(_, is_set)| *is_set) {
        resources[list][name] = format_amount(name, amount).into();
    }
    Ok(())
}
