//! Resource lists, and what the kubelet would charge a pod.

use std::collections::BTreeMap;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::cards::{CardRequest, ContainerRole, Share, WHOLE_MILLI};
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::quantity::Quantity;
use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as QuantityText;

use crate::syntax::{check_key, quoted};
use crate::typed::{entry, suggestion};

pub type ResourceList = BTreeMap<String, QuantityText>;

pub const GPU_RESOURCES: [&str; 3] = [names::GPU, names::GPU_MILLI, names::GPU_MEMORY];
/// 16 TiB. Anything larger was meant as bytes.
const CARD_MIB_MAX: i128 = 1 << 24;

pub fn parse_quantity(field: &str, name: &str, text: &str) -> Result<Quantity, FieldError> {
    text.trim()
        .parse()
        .map_err(|error| FieldError::new(entry(field, name), format!("{} {error}", quoted(text))))
}

/// Names that a pod can ask for, and `pods`.
pub fn check_resource_name(field: &str, name: &str) -> Result<(), FieldError> {
    const STANDARD: [&str; 4] = [names::CPU, names::MEMORY, names::EPHEMERAL_STORAGE, names::PODS];
    check_key(field, name)?;
    let is_extended = name.contains('/')
        && !["requests.", "limits.", "berth.dev/"].iter().any(|p| name.starts_with(p));
    if is_extended
        || STANDARD.contains(&name)
        || GPU_RESOURCES.contains(&name)
        || name == names::GPU_SLOT
        || name.starts_with(names::HUGEPAGES_PREFIX)
    {
        return Ok(());
    }
    let hint = match name.trim_start_matches("requests.").trim_start_matches("limits.") {
        "gpu" | "gpus" => suggestion(names::GPU, [names::GPU].into_iter()),
        bare => suggestion(bare, STANDARD.into_iter().chain(GPU_RESOURCES)),
    };
    Err(FieldError::new(
        entry(field, name),
        format!("is not a resource that a pod can ask for{hint}"),
    ))
}

/// A queue's limit or guarantee, where a fraction of a GPU is allowed.
pub fn parse_amounts<'a>(
    field: &str,
    list: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Result<Amounts, FieldError> {
    let parse = |(name, text): (&'a String, &String)| {
        check_resource_name(field, name)?;
        if [names::GPU_MILLI, names::GPU_MEMORY].contains(&name.as_str()) {
            let cause = format!("shares are counted under {}, such as \"0.5\"", names::GPU);
            return Err(FieldError::new(entry(field, name), cause));
        }
        Ok((name.as_str(), Amounts::in_unit(name, parse_quantity(field, name, text)?)))
    };
    list.into_iter().map(parse).collect()
}

pub fn parse_list(field: &str, list: &Option<ResourceList>) -> Result<Amounts, FieldError> {
    parse_amounts(field, list.iter().flatten().map(|(name, text)| (name, &text.0)))
}

/// What a node offers or a pod asks must fit the planner's 64 bits.
pub fn check_size(field: &str, name: &str, amount: i128) -> Result<(), FieldError> {
    let most = i128::from(i64::MAX);
    if amount > most {
        let cause = format!("is too large; the most is {}", format_amount(name, most));
        return Err(FieldError::new(entry(field, name), cause));
    }
    Ok(())
}

/// MiB of one card, which is easily mistaken for a quantity of bytes.
pub fn parse_card_mib(field: &str, name: &str, text: &str) -> Result<u32, FieldError> {
    let quantity = parse_quantity(field, name, text)?;
    if text.trim().ends_with('i') || !quantity.is_whole() || quantity.units() >= CARD_MIB_MAX {
        let cause =
            format!("{} is not a plain number of MiB; for 16 GiB write 16384", quoted(text));
        return Err(FieldError::new(entry(field, name), cause));
    }
    Ok(quantity.units() as u32)
}

/// Parses amounts in thousandths, as the API server does. They are rounded only after summing.
fn parse_millis(field: &str, list: &Option<ResourceList>) -> Result<Amounts, FieldError> {
    let mut amounts = Amounts::default();
    for (name, QuantityText(text)) in list.iter().flatten() {
        check_resource_name(field, name)?;
        let quantity = parse_quantity(field, name, text)?;
        check_size(
            field,
            name,
            if name == names::CPU { quantity.millis() } else { quantity.units() },
        )?;
        let refuse = |cause: String| Err(FieldError::new(entry(field, name), cause));
        match name.as_str() {
            names::PODS => return refuse("is not a resource that a pod can ask for".into()),
            _ if names::is_model(name) => {
                return refuse(format!(
                    "is for queues; a pod selects a model by the node label {}",
                    names::GPU_PRODUCT_LABEL
                ));
            }
            names::GPU_MEMORY if parse_card_mib(field, name, text)? == 0 => {
                return refuse("must be at least 1 (MiB)".into());
            }
            names::GPU_MILLI
                if !quantity.is_whole()
                    || !(1..=WHOLE_MILLI.into()).contains(&quantity.units()) =>
            {
                return refuse(format!(
                    "{} is not a whole number from 1 to {WHOLE_MILLI}",
                    quoted(text)
                ));
            }
            names::GPU if !quantity.is_whole() => {
                return refuse(format!(
                    "{} is not a whole number; for part of a card use {}",
                    quoted(text),
                    names::GPU_MILLI
                ));
            }
            _ if name.contains('/') && !quantity.is_whole() => {
                return refuse(format!("{} is not a whole number", quoted(text)));
            }
            _ => amounts.set(name, quantity.millis()),
        }
    }
    Ok(amounts)
}

/// Returns the requests and the limits, in thousandths.
fn parse_requirements(
    resources: &Option<ResourceRequirements>,
) -> Result<(Amounts, Amounts), FieldError> {
    let Some(resources) = resources else { return Ok(Default::default()) };
    let requests = parse_millis("resources.requests", &resources.requests)?;
    let limits = parse_millis("resources.limits", &resources.limits)?;
    for (name, request) in requests.iter() {
        let cause = match limits.named(name) {
            Some(limit) if request > limit => "is more than its limit",
            Some(limit) if request < limit && name.contains('/') => {
                "must equal its limit, as it cannot be overcommitted"
            }
            _ => continue,
        };
        return Err(FieldError::new(entry("resources.requests", name), cause));
    }
    Ok((requests, limits))
}

/// A missing request takes the limit.
fn container_requests(container: &Container) -> Result<Amounts, FieldError> {
    let (requests, mut merged) = parse_requirements(&container.resources)?;
    for (name, amount) in requests.iter() {
        merged.set(name, amount);
    }
    Ok(merged)
}

fn take_card_request(
    container: &Container,
    role: ContainerRole,
    requests: &mut Amounts,
) -> Result<Option<CardRequest>, FieldError> {
    let [count, milli, memory_mib] = GPU_RESOURCES.map(|name| {
        let amount = requests.named(name).map(|millis| millis / 1000);
        requests.take(name);
        amount
    });
    let share = Share { milli: milli.map(|n| n as u32), memory_mib: memory_mib.map(|n| n as u32) };
    let refuse = |cause: String| FieldError::new(entry("resources.limits", names::GPU), cause);
    let count = match count {
        None | Some(0) if share.is_whole() => return Ok(None),
        Some(0) => return Err(refuse("is 0, but a share of a card is asked for".into())),
        count => u32::try_from(count.unwrap_or(1))
            .map_err(|_| refuse(format!("is too large; the most is {}", u32::MAX)))?,
    };
    Ok(Some(CardRequest { container: container.name.clone(), role, count, share }))
}

/// The containers in starting order, each with the path of its field.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = (String, &Container, ContainerRole)> {
    let inits = spec.init_containers.iter().flatten().enumerate().map(|(at, container)| {
        let role = if container.restart_policy.as_deref() == Some("Always") {
            ContainerRole::Sidecar
        } else {
            ContainerRole::Init
        };
        (format!("spec.initContainers[{at}]"), container, role)
    });
    inits.chain(
        spec.containers
            .iter()
            .enumerate()
            .map(|(at, c)| (format!("spec.containers[{at}]"), c, ContainerRole::Main)),
    )
}

/// What the pod is charged besides GPUs, and what its containers ask of cards.
pub fn charge(spec: &PodSpec) -> Result<(Amounts, Vec<CardRequest>), FieldError> {
    let mut running = Amounts::default();
    let mut peak = Amounts::default();
    let mut cards = Vec::new();
    let mut named_by_containers = Amounts::default();
    for (field, container, role) in containers(spec) {
        let mut requests = container_requests(container).map_err(|error| error.under(&field))?;
        cards.extend(
            take_card_request(container, role, &mut requests)
                .map_err(|error| error.under(&field))?,
        );
        if spec.resources.is_some() {
            for (name, _) in requests.iter() {
                named_by_containers.set(name, 0);
            }
        }
        if role == ContainerRole::Init {
            requests.add_all(&running, 1);
            peak.raise_to(&requests);
        } else {
            running.add_all(&requests, 1);
        }
    }
    peak.raise_to(&running);
    apply_pod_level(spec, &named_by_containers, &mut peak).map_err(|error| error.under("spec"))?;

    let overhead = parse_millis("spec.overhead", &spec.overhead)?;
    if let Some(name) = GPU_RESOURCES.iter().find(|name| overhead.get(name) > 0) {
        return Err(FieldError::new(
            entry("spec.overhead", name),
            "GPUs can be asked for only by containers",
        ));
    }
    peak.add_all(&overhead, 1);

    let mut charged: Amounts = [(names::PODS, 1)].into_iter().collect();
    for (name, millis) in peak.iter() {
        let amount = if name == names::CPU { millis } else { (millis + 999) / 1000 };
        check_size("spec.containers[*].resources.requests", name, amount)?;
        charged.add(name, amount);
    }
    Ok((charged, cards))
}

/// A pod-level request replaces the containers' sum. A pod-level limit stands in for a missing
/// request only if no container names the resource, or if the resource cannot be overcommitted.
fn apply_pod_level(
    spec: &PodSpec,
    named_by_containers: &Amounts,
    total: &mut Amounts,
) -> Result<(), FieldError> {
    let (requests, limits) = parse_requirements(&spec.resources)?;
    for (list, amounts) in [("resources.limits", &limits), ("resources.requests", &requests)] {
        for (name, amount) in amounts.iter() {
            let is_hugepages = name.starts_with(names::HUGEPAGES_PREFIX);
            if !(is_hugepages || name == names::CPU || name == names::MEMORY) {
                return Err(FieldError::new(
                    entry(list, name),
                    "only cpu, memory and hugepages can be set for a whole pod",
                ));
            }
            if amount < total.get(name) {
                return Err(FieldError::new(
                    entry(list, name),
                    "is less than its containers request together",
                ));
            }
        }
    }
    for (name, limit) in limits.iter() {
        if name.starts_with(names::HUGEPAGES_PREFIX) || named_by_containers.named(name).is_none() {
            total.set(name, limit);
        }
    }
    for (name, request) in requests.iter() {
        total.set(name, request);
    }
    Ok(())
}
