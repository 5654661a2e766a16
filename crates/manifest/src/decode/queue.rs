//! Queues.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::error::FieldError;
use berth_model::flavor::Flavor;
use berth_model::idle::{BELOW_PERCENT_MAX, IdlePolicy};
use berth_model::labels::Labels;
use berth_model::queue::{
    Budget, LocalQueue, MayEvict, NamespaceSelector, PodDefaults, QueueMode, QueueOrder,
    QueuePreemption, QueueSpec,
};
use berth_model::taint::TaintEffect;
use berth_model::{limits, names};
use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;
use serde_json::Value;

use super::{Warnings, strict_spec};
use crate::constraints::{constraints, each};
use crate::conventions::is_gpu_resource;
use crate::gang::topology;
use crate::inter_pod::selector_in;
use crate::related::RelatedObjects;
use crate::resources::{ResourceList, parse_list};
use crate::syntax::{check_labels, check_name, check_short_name, one_of, parse_duration};
use crate::typed::entry;

pub const MOIRAI_API_VERSION: &str = "scheduling.moirai.io/v1alpha1";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueueFields {
    parent: Option<String>,
    guaranteed: Option<ResourceList>,
    limit: Option<ResourceList>,
    weight: Option<f64>,
    namespaces: Option<Vec<String>>,
    groups: Option<Vec<String>>,
    reserve_after: Option<String>,
    closed: Option<bool>,
    max_priority: Option<i32>,
    lending_limit: Option<ResourceList>,
    min_run_time: Option<String>,
    mode: Option<String>,
    budget: Option<BudgetFields>,
    topology_levels: Option<Vec<String>>,
    default_time: Option<String>,
    max_time: Option<String>,
    default_per_gpu: Option<ResourceList>,
    namespace_selector: Option<LabelSelector>,
    local_queues: Option<Vec<LocalQueue>>,
    order: Option<String>,
    preemption: Option<PreemptionFields>,
    flavors: Option<Vec<FlavorFields>>,
    usage_half_life: Option<String>,
    idle: Option<IdleFields>,
}

#[derive(Deserialize)]
struct IdleFields {
    below: Option<i64>,
    r#for: Option<String>,
    action: Option<String>,
}

fn idle(fields: &IdleFields) -> Result<IdlePolicy, FieldError> {
    let default = IdlePolicy::default();
    let below = fields.below.unwrap_or(default.below_percent.into());
    if !(1..=BELOW_PERCENT_MAX.into()).contains(&below) {
        return Err(FieldError::new(
            "spec.idle.below",
            format!("is {below}, not 1 to {BELOW_PERCENT_MAX} percent"),
        ));
    }
    let action =
        fields.action.as_ref().map(|action| one_of("spec.idle.action", action)).transpose()?;
    Ok(IdlePolicy {
        below_percent: below as u8,
        after: at_least_a_second("spec.idle.for", fields.r#for.as_deref())?
            .unwrap_or(default.after),
        action: action.unwrap_or(default.action),
    })
}

fn at_least_a_second(field: &str, text: Option<&str>) -> Result<Option<Duration>, FieldError> {
    match duration(field, text)? {
        Some(span) if span < Duration::from_secs(1) => {
            Err(FieldError::new(field, "must be at least 1s"))
        }
        span => Ok(span),
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PreemptionFields {
    within_queue: Option<String>,
    for_guarantee: Option<String>,
    for_fair_share: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct FlavorFields {
    #[serde(rename = "name")]
    _name: Option<String>,
    resources: Option<Vec<String>>,
    node_labels: Option<Labels>,
    tolerations: Option<Vec<Toleration>>,
}

fn preemption(fields: &PreemptionFields) -> Result<QueuePreemption, FieldError> {
    let read = |field: &str, given: &Option<String>| {
        given.as_ref().map(|word| one_of(&format!("spec.preemption.{field}"), word)).transpose()
    };
    let within_queue = read("withinQueue", &fields.within_queue)?;
    if within_queue == Some(MayEvict::Any) {
        return Err(FieldError::new(
            "spec.preemption.withinQueue",
            "is Any, not LowerPriority or Never",
        ));
    }
    Ok(QueuePreemption {
        within_queue,
        for_guarantee: read("forGuarantee", &fields.for_guarantee)?,
        for_fair_share: read("forFairShare", &fields.for_fair_share)?,
    })
}

/// A toleration is not written into the pod, so it cannot keep Kubernetes from evicting the pod.
fn flavor(fields: &FlavorFields) -> Result<Flavor, FieldError> {
    let node_labels = fields.node_labels.clone().unwrap_or_default();
    check_labels("nodeLabels", &node_labels)?;
    let mut tolerations = constraints(&None, &None, &fields.tolerations)?.tolerations;
    for (at, toleration) in tolerations.iter_mut().enumerate() {
        if *toleration.effect.get_or_insert(TaintEffect::NoSchedule) == TaintEffect::NoExecute {
            let cause = "is NoExecute, which only the pod itself can tolerate; use a rule";
            return Err(FieldError::new(format!("tolerations[{at}].effect"), cause));
        }
    }
    Ok(Flavor { resources: fields.resources.clone().unwrap_or_default(), node_labels, tolerations })
}

fn local_queues(given: Option<&Vec<LocalQueue>>) -> Result<BTreeSet<LocalQueue>, FieldError> {
    let checked = each("spec.localQueues", given, |local| {
        check_short_name("namespace", &local.namespace)?;
        check_name("name", &local.name).map(|()| local.clone())
    });
    Ok(checked?.into_iter().collect())
}

/// Pods are charged for GPUs under one name, however they ask for them.
fn warn_of_uncharged(field: &str, quota: &Amounts, warnings: &mut Warnings) {
    for (resource, _) in quota.iter() {
        let is_misspelt = strsim::osa_distance(resource, names::GPU) == 1;
        if resource != names::GPU && (is_misspelt || is_gpu_resource(resource)) {
            let cause =
                format!("has no effect: pods are charged for cards and shares as {}", names::GPU);
            warnings.warn(&entry(field, resource), cause);
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BudgetFields {
    gpu_hours: f64,
    period: String,
}

pub fn duration(field: &str, text: Option<&str>) -> Result<Option<Duration>, FieldError> {
    text.map(parse_duration).transpose().map_err(|cause| FieldError::new(field, cause))
}

fn budget(BudgetFields { gpu_hours, period }: BudgetFields) -> Result<Budget, FieldError> {
    if gpu_hours < 0.0 {
        return Err(FieldError::new("spec.budget.gpuHours", "is negative"));
    }
    match duration("spec.budget.period", Some(&period))? {
        Some(period) if (Duration::from_secs(1)..=limits::BUDGET_PERIOD).contains(&period) => {
            Ok(Budget { gpu_hours, period })
        }
        _ => Err(FieldError::new("spec.budget.period", "must be from 1s to 92d")),
    }
}

fn pod_defaults(fields: &QueueFields) -> Result<PodDefaults, FieldError> {
    let time = |field: &str, text: &Option<String>| match duration(field, text.as_deref())? {
        Some(time) if time.is_zero() || time.subsec_millis() > 0 => {
            Err(FieldError::new(field, "must be a whole number of seconds, and at least 1s"))
        }
        time => Ok(time),
    };
    let per_gpu = parse_list("spec.defaultPerGpu", &fields.default_per_gpu)?;
    if let Some((other, _)) =
        per_gpu.iter().find(|(name, _)| ![names::CPU, names::MEMORY].contains(name))
    {
        return Err(FieldError::new(
            entry("spec.defaultPerGpu", other),
            "is neither cpu nor memory",
        ));
    }
    let amount = |resource| per_gpu.named(resource).filter(|amount| *amount > 0)?.try_into().ok();
    let defaults = PodDefaults {
        time: time("spec.defaultTime", &fields.default_time)?,
        max_time: time("spec.maxTime", &fields.max_time)?,
        cpu_milli_per_gpu: amount(names::CPU),
        memory_bytes_per_gpu: amount(names::MEMORY),
    };
    if defaults.max_time.is_some_and(|most| defaults.time > Some(most)) {
        return Err(FieldError::new("spec.defaultTime", "is longer than spec.maxTime"));
    }
    Ok(defaults)
}

fn check_guarantee(guaranteed: &Amounts, limit: &Amounts) -> Result<(), FieldError> {
    for (resource, amount) in guaranteed.iter() {
        let in_all = limit.named(names::GPU).filter(|_| names::is_model(resource));
        if let Some(limit) =
            limit.named(resource).into_iter().chain(in_all).find(|limit| *limit < amount)
        {
            let cause = format!("is more than the limit of {}", format_amount(resource, limit));
            return Err(FieldError::new(entry("spec.guaranteed", resource), cause));
        }
    }
    Ok(())
}

#[derive(Default, Deserialize)]
struct MoiraiQueueFields {
    capacity: Option<ResourceList>,
}

pub fn decode(
    manifest: &mut Value,
    related: &RelatedObjects,
    warnings: &mut Warnings,
) -> Result<QueueSpec, FieldError> {
    if manifest["apiVersion"] == MOIRAI_API_VERSION {
        let limit =
            parse_list("spec.capacity", &strict_spec::<MoiraiQueueFields>(manifest)?.capacity)?;
        if let Some(capacity) =
            manifest["spec"].as_object_mut().and_then(|spec| spec.remove("capacity"))
        {
            manifest["spec"]["limit"] = capacity;
        }
        return Ok(QueueSpec { limit, ..QueueSpec::default() });
    }
    let fields: QueueFields = strict_spec(manifest)?;
    let parent = fields.parent.clone().filter(|parent| !parent.is_empty());
    if let Some(parent) = &parent {
        check_name("spec.parent", parent)?;
    }
    let limit = parse_list("spec.limit", &fields.limit)?;
    let guaranteed = parse_list("spec.guaranteed", &fields.guaranteed)?;
    check_guarantee(&guaranteed, &limit)?;
    warn_of_uncharged("spec.limit", &limit, warnings);
    warn_of_uncharged("spec.guaranteed", &guaranteed, warnings);
    let lending_limit = parse_list("spec.lendingLimit", &fields.lending_limit)?;
    // A queue with no guarantee at all may take on the sum of its children's.
    let is_unguaranteed = |name: &&str| !guaranteed.is_empty() && guaranteed.named(name).is_none();
    if let Some(resource) = lending_limit.iter().map(|(name, _)| name).find(is_unguaranteed) {
        let cause = "limits how much of a guarantee is lent, but the queue has no guarantee of this resource";
        return Err(FieldError::new(entry("spec.lendingLimit", resource), cause));
    }
    if fields.weight.is_some_and(|weight| weight < 0.0) {
        return Err(FieldError::new("spec.weight", "is negative"));
    }
    let namespaces = each("spec.namespaces", fields.namespaces.as_ref(), |name| {
        check_short_name("", name).map(|()| name.clone())
    })?;
    let pods = pod_defaults(&fields)?;
    let levels = fields.topology_levels.iter().flatten().map(String::as_str).collect();
    let topology_levels = topology(("", None), ("spec.topologyLevels", levels))?.preferred;
    let mut namespace_selector = None;
    if fields.namespace_selector.is_some() {
        let selector = selector_in(&manifest["spec"]["namespaceSelector"]);
        let selector = selector.map_err(|error| error.under("spec.namespaceSelector"))?;
        namespace_selector = Some(NamespaceSelector::new(selector, related.namespaces()));
    }

    Ok(QueueSpec {
        parent,
        namespace_selector,
        local_queues: local_queues(fields.local_queues.as_ref())?,
        order: fields
            .order
            .map_or(Ok(QueueOrder::BestEffort), |order| one_of("spec.order", &order))?,
        preemption: preemption(&fields.preemption.unwrap_or_default())?,
        flavors: each("spec.flavors", fields.flavors.as_ref(), flavor)?,
        is_terminating: false,
        usage_half_life: at_least_a_second(
            "spec.usageHalfLife",
            fields.usage_half_life.as_deref(),
        )?,
        idle: fields.idle.as_ref().map(idle).transpose()?,
        topology_levels,
        pods,
        guaranteed,
        limit,
        lending_limit,
        weight: fields.weight,
        namespaces,
        groups: fields.groups.unwrap_or_default(),
        closed: fields.closed == Some(true),
        mode: fields.mode.map_or(Ok(QueueMode::Active), |mode| one_of("spec.mode", &mode))?,
        max_priority: fields.max_priority,
        reserve_after: duration("spec.reserveAfter", fields.reserve_after.as_deref())?,
        min_run_time: duration("spec.minRunTime", fields.min_run_time.as_deref())?,
        budget: fields.budget.map(budget).transpose()?,
    })
}
