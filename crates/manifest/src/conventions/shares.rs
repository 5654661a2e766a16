//! Other schedulers' ways to ask for part of a GPU.

use std::collections::BTreeMap;

use berth_model::cards::WHOLE_MILLI;
use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::names;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::table::{
    FRACTION, FRACTION_CARDS, FRACTION_CONTAINER, FRACTION_MIB, RESOURCES, ResourceUnit,
};
use crate::resources::{GPU_RESOURCES, ResourceList, parse_quantity};
use crate::syntax::quoted;
use crate::typed::entry;

/// A container whose GPU resources must be rewritten before a kubelet can accept them.
#[derive(Clone, Debug)]
pub struct ResourceRewrite {
    pub container: String,
    /// What to ask the kubelet for: a slot for each card, or whole cards.
    pub resource: &'static str,
    pub amount: String,
    pub original: ResourceList,
}

pub fn is_gpu_resource(name: &str) -> bool {
    GPU_RESOURCES.contains(&name) || RESOURCES.iter().any(|(known, _)| *known == name)
}

#[derive(Default)]
struct GpuRequest {
    cards: Option<i128>,
    milli: Option<i128>,
    memory_mib: Option<i128>,
}

fn lists(container: &Container) -> impl Iterator<Item = (&String, &Quantity)> {
    container
        .resources
        .iter()
        .flat_map(|resources| [&resources.requests, &resources.limits])
        .flatten()
        .flatten()
}

fn set_limit(container: &mut Container, name: &str, amount: Quantity) {
    let limits = container.resources.get_or_insert_default().limits.get_or_insert_default();
    limits.insert(name.to_owned(), amount);
}

/// Translates each container's GPU resources into Berth's. Returns the rewrites that a kubelet
/// would need.
pub fn translate_gpu_resources(
    spec: &mut PodSpec,
    annotations: &Labels,
    warnings: &mut Vec<FieldError>,
) -> Result<Vec<ResourceRewrite>, FieldError> {
    let originals =
        annotations.get(names::GPU_SHARES).map(|text| serde_json::from_str(text)).transpose();
    let mut originals: BTreeMap<String, ResourceList> = originals
        .map_err(|error| {
            FieldError::new(entry("metadata.annotations", names::GPU_SHARES), error.to_string())
        })?
        .unwrap_or_default();
    let mut fraction = fraction(spec, annotations)?;
    let inits = spec
        .init_containers
        .iter_mut()
        .flatten()
        .enumerate()
        .map(|indexed| ("initContainers", indexed));
    let mut rewrites = Vec::new();
    for (list, (at, container)) in
        inits.chain(spec.containers.iter_mut().enumerate().map(|indexed| ("containers", indexed)))
    {
        let has_slot = lists(container).any(|(name, _)| name == names::GPU_SLOT);
        for (name, amount) in
            originals.remove(&container.name).filter(|_| has_slot).into_iter().flatten()
        {
            if is_gpu_resource(&name) {
                set_limit(container, &name, amount);
            }
        }
        let original = lists(container).filter(|(name, _)| is_gpu_resource(name));
        let original: ResourceList =
            original.map(|(name, amount)| (name.clone(), amount.clone())).collect();
        let container_fraction =
            fraction.take_if(|(name, _)| *name == container.name).map(|(_, request)| request);
        if container_fraction.is_none() && original.keys().all(|name| name == names::GPU) {
            continue;
        }
        let field = format!("spec.{list}[{at}].resources.limits");
        let request = match container_fraction {
            Some(_) if !original.is_empty() => {
                return Err(FieldError::new(
                    field,
                    format!(
                        "cannot ask for GPUs beside the annotation {FRACTION} or {FRACTION_MIB}"
                    ),
                ));
            }
            Some(request) => request,
            None => foreign_request(&field, &original, warnings)?,
        };
        for list in container
            .resources
            .iter_mut()
            .flat_map(|resources| [&mut resources.requests, &mut resources.limits])
            .flatten()
        {
            list.retain(|name, _| RESOURCES.iter().all(|(foreign, _)| foreign != name));
        }
        for (name, amount) in
            GPU_RESOURCES.into_iter().zip([request.cards, request.milli, request.memory_mib])
        {
            if let Some(amount) = amount {
                set_limit(container, name, Quantity(amount.to_string()));
            }
        }
        let amount_of = |wanted: &str| {
            lists(container).find(|(name, _)| *name == wanted).map(|(_, amount)| amount.0.clone())
        };
        let milli = amount_of(names::GPU_MILLI);
        let is_whole =
            milli.as_ref().and_then(|milli| milli.parse::<berth_model::quantity::Quantity>().ok());
        let is_whole = is_whole.is_some_and(|milli| milli.units() == i128::from(WHOLE_MILLI));
        let cards = |otherwise: &str| amount_of(names::GPU).unwrap_or_else(|| otherwise.to_owned());
        // Whole cards keep their name, which a ResourceQuota and an autoscaler count.
        let (resource, amount) = match milli.or(amount_of(names::GPU_MEMORY)) {
            Some(_) if is_whole => (names::GPU, cards("1")),
            Some(_) => (names::GPU_SLOT, cards("1")),
            None => (names::GPU, cards("0")),
        };
        if !has_slot {
            rewrites.push(ResourceRewrite {
                container: container.name.clone(),
                resource,
                amount,
                original,
            });
        }
    }
    Ok(rewrites)
}

/// The request that other schedulers' resources in `given` add up to.
fn foreign_request(
    field: &str,
    given: &ResourceList,
    warnings: &mut Vec<FieldError>,
) -> Result<GpuRequest, FieldError> {
    let mut request = GpuRequest::default();
    let mut memory_milli = None;
    let mut is_whole = false;
    let mut last = None;
    for (name, resource_unit) in RESOURCES {
        let Some(Quantity(text)) = given.get(*name) else { continue };
        let quantity = parse_quantity(field, name, text)?;
        let refuse = |rule: &str| {
            Err(FieldError::new(entry(field, name), format!("{} is not {rule}", quoted(text))))
        };
        let amount = quantity.units();
        match resource_unit {
            ResourceUnit::Memory(1) if text.ends_with('i') => {
                return refuse("a plain number of MiB");
            }
            _ if !quantity.is_whole() || text.ends_with('i') => {
                return refuse("a plain whole number");
            }
            ResourceUnit::NoEffect => {
                warnings.push(FieldError::new(entry(field, name), "is ignored"))
            }
            _ if amount == 0 => continue,
            ResourceUnit::Cards => request.cards = Some(amount),
            ResourceUnit::ComputePercent | ResourceUnit::MemoryPercent if amount > 100 => {
                return refuse("a percentage");
            }
            ResourceUnit::ComputePercent => request.milli = Some(amount * 10),
            ResourceUnit::MemoryPercent => memory_milli = Some(amount * 10),
            ResourceUnit::Memory(unit) => request.memory_mib = Some(amount * unit),
            ResourceUnit::Hundredths if amount < 100 => request.milli = Some(amount * 10),
            ResourceUnit::Hundredths if amount % 100 == 0 => {
                request.cards = Some(amount / 100);
                is_whole = true;
            }
            ResourceUnit::Hundredths => return refuse("under 100, or a multiple of 100"),
        }
        if *resource_unit != ResourceUnit::NoEffect {
            last = Some(*name);
        }
    }
    let mut warn = |cause: &str| {
        if let Some(name) = last {
            warnings.push(FieldError::new(entry(field, name), cause));
        }
    };
    const UNCAPPED: &str =
        "is allocated, but Berth does not cap a container's GPU memory or compute";
    match (request.milli, request.memory_mib, memory_milli) {
        _ if is_whole => {
            request.milli = None;
            request.memory_mib = None;
        }
        (_, Some(_), _) => warn(UNCAPPED),
        (compute, None, Some(memory)) => {
            request.milli = compute.max(Some(memory));
            warn(&format!("{UNCAPPED}; the larger of the two percentages is allocated for both"));
        }
        (Some(_), None, None) => {
            request.milli = None;
            request.cards = request.cards.or((!given.contains_key(names::GPU)).then_some(1));
            warn("names no memory, which means all of it, so whole cards are allocated");
        }
        (None, None, None) => {}
    }
    Ok(request)
}

/// The request in KAI's annotations, and the name of the container that gets the share.
fn fraction(
    spec: &PodSpec,
    annotations: &Labels,
) -> Result<Option<(String, GpuRequest)>, FieldError> {
    let refuse =
        |key: &str, cause: String| FieldError::new(entry("metadata.annotations", key), cause);
    let read = |key: &str, rule: &str, parse: fn(&str) -> Option<i128>| {
        let parse = |text: &String| {
            parse(text.trim()).ok_or_else(|| refuse(key, format!("{} is not {rule}", quoted(text))))
        };
        annotations.get(key).map(parse).transpose()
    };
    let count = |key| {
        read(key, "a whole number above 0", |text| {
            text.parse::<u32>().ok().filter(|n| *n > 0).map(i128::from)
        })
    };
    let milli = read(FRACTION, "a decimal between 0 and 1", |text| {
        let part = text.parse::<f64>().ok().filter(|part| 0.0 < *part && *part < 1.0)?;
        Some(((part * 1000.0).round() as i128).max(1))
    })?;
    let memory_mib = count(FRACTION_MIB)?;
    match (milli, memory_mib) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => {
            return Err(refuse(FRACTION_MIB, format!("cannot be given with {FRACTION}")));
        }
        _ => {}
    }
    let mut all = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let container = match annotations.get(FRACTION_CONTAINER) {
        None => all.next(),
        Some(name) => Some(all.find(|container| container.name == *name).ok_or_else(|| {
            refuse(FRACTION_CONTAINER, format!("no container is named {}", quoted(name)))
        })?),
    };
    let request = GpuRequest { cards: count(FRACTION_CARDS)?, milli, memory_mib };
    Ok(container.map(|container| (container.name.clone(), request)))
}
