//! Bindings and priority classes.

use std::collections::BTreeMap;

use berth_model::catalog::PriorityClass;
use berth_model::error::FieldError;
use berth_model::limits::USER_PRIORITY_MAX;
use berth_model::queue::BindingSpec;
use berth_model::{limits, names};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::scheduling::v1 as scheduling;
use serde::Deserialize;
use serde_json::Value;

use super::queue::duration;
use super::{Warnings, check_metadata, strict_spec};
use crate::gang::{check_strategy_without_topology, strategy, topology};
use crate::related::RelatedObjects;
use crate::resources::{ResourceList, parse_list};
use crate::syntax::{check_name, one_of};
use crate::typed::typed;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BindingFields {
    queue: Option<String>,
    min_member: Option<i64>,
    min_per_role: Option<BTreeMap<String, u32>>,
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

#[derive(Default, Deserialize)]
struct TopologyFields {
    required: Option<String>,
    /// One key, or a list.
    preferred: Option<Value>,
}

pub fn binding(manifest: &mut Value, related: &RelatedObjects) -> Result<BindingSpec, FieldError> {
    let fields: BindingFields = strict_spec(manifest)?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let queue = given(fields.queue).unwrap_or_else(|| {
        related.default_queue.as_deref().unwrap_or(names::DEFAULT_QUEUE).to_owned()
    });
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
    let min_per_role = fields.min_per_role.unwrap_or_default();
    let of_roles = min_per_role.values().copied().fold(0, u32::saturating_add);
    if of_roles > limits::GANG_MEMBERS {
        let cause = format!("adds up to {of_roles}, and the limit is {}", limits::GANG_MEMBERS);
        return Err(FieldError::new("spec.minPerRole", cause));
    }
    let min_member = min_member.max(of_roles);

    let TopologyFields { required, preferred } = fields.topology.unwrap_or_default();
    let field = "spec.topology.preferred";
    let levels = match &preferred {
        None => Some(Vec::new()),
        Some(Value::Array(keys)) => keys.iter().map(Value::as_str).collect(),
        Some(key) => key.as_str().map(|key| vec![key]),
    };
    let levels = levels
        .ok_or_else(|| FieldError::new(field, "must be a node label key, or a list of them"))?;
    let mut topology = topology(("spec.topology.required", required.as_deref()), (field, levels))?;
    related.resolve_level_aliases(&mut topology);
    let replace_within = duration("spec.replaceWithin", fields.replace_within.as_deref())?;
    manifest["spec"]["queue"] = queue.as_str().into();
    manifest["spec"]["minMember"] = min_member.into();
    let StrategyFields { kind, per_node, nodes } = fields.strategy.unwrap_or_default();
    let counts = [("spec.strategy.perNode", per_node), ("spec.strategy.nodes", nodes)];
    let counts = counts.map(|(field, count)| (field, count.map(|count| count.to_string())));
    let spec = BindingSpec {
        queue,
        min_member,
        min_per_role,
        priority_class,
        built_in_priority: None,
        never_preempts: false,
        topology,
        replace_within,
        strategy: strategy(("spec.strategy.type", kind.as_deref()), counts)?,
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
