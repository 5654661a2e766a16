//! Queues, bindings and priority classes.

use std::time::Duration;

use berth_model::amounts::{Amounts, format_amount};
use berth_model::catalog::PriorityClass;
use berth_model::error::FieldError;
use berth_model::limits::USER_PRIORITY_MAX;
use berth_model::queue::{BindingSpec, Budget, PodDefaults, QueueMode, QueueSpec, Topology};

use berth_model::{limits, names};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::scheduling::v1 as scheduling;
use serde::Deserialize;
use serde_json::Value;

use super::{Warnings, check_metadata, strict_spec};
use crate::constraints::each;
use crate::resources::{ResourceList, parse_list};
use crate::syntax::{check_key, check_name, check_short_name, one_of, parse_duration};
use crate::typed::{entry, typed};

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
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BudgetFields {
    gpu_hours: f64,
    period: String,
}

fn duration(field: &str, text: Option<&str>) -> Result<Option<Duration>, FieldError> {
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

pub fn queue(manifest: &mut Value) -> Result<QueueSpec, FieldError> {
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

    Ok(QueueSpec {
        parent,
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

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BindingFields {
    queue: Option<String>,
    min_member: Option<i64>,
    priority_class_name: Option<String>,
    topology: Option<TopologyFields>,
    replace_within: Option<String>,
    strategy: Option<StrategyFields>,
    resources: Option<ResourceList>,
    #[serde(rename = "jobRef")]
    _job_ref: Option<ObjectReference>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StrategyFields {
    #[serde(rename = "type")]
    kind: Option<String>,
    per_node: Option<i64>,
    nodes: Option<i64>,
}

pub fn check_strategy_without_topology(field: &str, spec: &BindingSpec) -> Result<(), FieldError> {
    if spec.strategy.is_some() && !spec.topology.is_empty() {
        return Err(FieldError::new(
            field,
            "cannot be combined with a topology, which also chooses the nodes",
        ));
    }
    Ok(())
}

#[derive(Default, Deserialize)]
struct TopologyFields {
    required: Option<String>,
    /// One key, or a list.
    preferred: Option<Value>,
}

/// Each argument is paired with the path of its field, for errors. Empty keys are skipped.
pub fn topology(
    (required_field, required): (&str, Option<&str>),
    (preferred_field, preferred): (&str, Vec<&str>),
) -> Result<Topology, FieldError> {
    let key = |field: &str, key: &str| check_key(field, key).map(|()| key.to_owned());
    if preferred.len() > limits::TOPOLOGY_LEVELS {
        return Err(FieldError::new(
            preferred_field,
            format!("has more than {} levels", limits::TOPOLOGY_LEVELS),
        ));
    }
    let levels = preferred.into_iter().filter(|level| !level.is_empty());
    Ok(Topology {
        required: required
            .filter(|level| !level.is_empty())
            .map(|level| key(required_field, level))
            .transpose()?,
        preferred: levels.map(|level| key(preferred_field, level)).collect::<Result<_, _>>()?,
    })
}

pub fn binding(
    manifest: &mut Value,
    default_queue: Option<&str>,
) -> Result<BindingSpec, FieldError> {
    let fields: BindingFields = strict_spec(manifest)?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let queue = given(fields.queue)
        .unwrap_or_else(|| default_queue.unwrap_or(names::DEFAULT_QUEUE).to_owned());
    check_name("spec.queue", &queue)?;
    let priority_class = given(fields.priority_class_name);
    if let Some(class) = &priority_class {
        check_name("spec.priorityClassName", class)?;
    }
    parse_list("spec.resources", &fields.resources)?;
    let min_member = match fields.min_member.unwrap_or(1) {
        n if (1..=limits::GANG_MEMBERS.into()).contains(&n) => n as u32,
        n => {
            return Err(FieldError::new(
                "spec.minMember",
                format!("is {n}, not 1 to {}", limits::GANG_MEMBERS),
            ));
        }
    };

    let TopologyFields { required, preferred } = fields.topology.unwrap_or_default();
    let field = "spec.topology.preferred";
    let levels = match &preferred {
        None => Some(Vec::new()),
        Some(Value::Array(keys)) => keys.iter().map(Value::as_str).collect(),
        Some(key) => key.as_str().map(|key| vec![key]),
    };
    let levels = levels
        .ok_or_else(|| FieldError::new(field, "must be a node label key, or a list of them"))?;
    let topology = topology(("spec.topology.required", required.as_deref()), (field, levels))?;
    let replace_within = duration("spec.replaceWithin", fields.replace_within.as_deref())?;
    manifest["spec"]["queue"] = queue.as_str().into();
    manifest["spec"]["minMember"] = min_member.into();
    let StrategyFields { kind, per_node, nodes } = fields.strategy.unwrap_or_default();
    let counts = [("spec.strategy.perNode", per_node), ("spec.strategy.nodes", nodes)];
    let counts = counts.map(|(field, count)| (field, count.map(|count| count.to_string())));
    let spec = BindingSpec {
        queue,
        min_member,
        priority_class,
        never_preempts: false,
        topology,
        replace_within,
        strategy: super::annotations::strategy(("spec.strategy.type", kind.as_deref()), counts)?,
    };
    check_strategy_without_topology("spec.strategy", &spec).map(|()| spec)
}

pub fn priority_class(
    name: &str,
    manifest: &Value,
    warnings: &mut Warnings,
) -> Result<PriorityClass, FieldError> {
    let class: scheduling::PriorityClass = warnings.lenient(typed(manifest))?;
    check_metadata(class.metadata)?;
    let value = class.value.ok_or_else(|| FieldError::new("value", "is required"))?;
    if value > USER_PRIORITY_MAX && !name.starts_with("system-") {
        return Err(FieldError::new(
            "value",
            format!("is {value}; the most is {USER_PRIORITY_MAX}"),
        ));
    }
    let never_preempts = never_preempts("preemptionPolicy", class.preemption_policy.as_deref())?;
    Ok(PriorityClass { value, global_default: class.global_default == Some(true), never_preempts })
}

pub fn never_preempts(field: &str, policy: Option<&str>) -> Result<bool, FieldError> {
    #[derive(Deserialize, PartialEq)]
    enum Policy {
        PreemptLowerPriority,
        Never,
    }
    policy.map_or(Ok(false), |policy| Ok(one_of::<Policy>(field, policy)? == Policy::Never))
}
