//! Queues, bindings and priority classes.

use berth_model::{BindingSpec, Fault, PriorityClass, QueueSpec, format_amount, limits, names};
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::api::scheduling::v1 as scheduling;
use serde::Deserialize;
use serde_json::Value;

use super::constraints::each;
use super::resources::{ResourceList, parse_list};
use super::syntax::{check_key, check_name, check_short_name, parse_duration};
use super::typed::{entry, typed};
use super::{Notes, check_metadata, own_spec};

pub const MOIRAI_API_VERSION: &str = "scheduling.moirai.io/v1alpha1";
/// Kubernetes keeps higher values for its own classes.
const USER_PRIORITY_MAX: i32 = 1_000_000_000;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueueFields {
    parent: Option<String>,
    guaranteed: Option<ResourceList>,
    limit: Option<ResourceList>,
    weight: Option<f64>,
    namespaces: Option<Vec<String>>,
    reserve_after: Option<String>,
    closed: Option<bool>,
    max_priority: Option<i32>,
}

#[derive(Default, Deserialize)]
struct MoiraiQueueFields {
    capacity: Option<ResourceList>,
}

pub fn queue(manifest: &mut Value, notes: &mut Notes) -> Result<QueueSpec, Fault> {
    if manifest["apiVersion"] == MOIRAI_API_VERSION {
        let limit =
            parse_list("spec.capacity", &own_spec::<MoiraiQueueFields>(manifest)?.capacity)?;
        if let Some(capacity) =
            manifest["spec"].as_object_mut().and_then(|spec| spec.remove("capacity"))
        {
            manifest["spec"]["limit"] = capacity;
        }
        return Ok(QueueSpec { limit, ..QueueSpec::default() });
    }
    let fields: QueueFields = own_spec(manifest)?;
    let parent = fields.parent.filter(|parent| !parent.is_empty());
    parent.iter().try_for_each(|parent| check_name("spec.parent", parent))?;
    let limit = parse_list("spec.limit", &fields.limit)?;
    for (resource, amount) in parse_list("spec.guaranteed", &fields.guaranteed)?.iter() {
        if let Some(limit) = limit.named(resource).filter(|limit| *limit < amount) {
            let cause = format!("is more than the limit of {}", format_amount(resource, limit));
            return Err(Fault::new(entry("spec.guaranteed", resource), cause));
        }
    }
    if fields.weight.is_some_and(|weight| weight < 0.0) {
        return Err(Fault::new("spec.weight", "is negative"));
    }
    let reserve_after = fields.reserve_after.as_deref().map(parse_duration).transpose();
    let reserve_after = reserve_after.map_err(|cause| Fault::new("spec.reserveAfter", cause))?;
    let namespaces = each("spec.namespaces", fields.namespaces.as_ref(), |name| {
        check_short_name("", name).map(|()| name.clone())
    })?;

    let stored_only = [
        ("guaranteed", fields.guaranteed.is_some()),
        ("weight", fields.weight.is_some()),
        ("reserveAfter", reserve_after.is_some()),
    ];
    for (field, _) in stored_only.into_iter().filter(|(_, is_given)| *is_given) {
        notes.warn(
            &entry("spec", field),
            "is stored, but has no effect yet: pods go by priority and age, within limits",
        );
    }
    Ok(QueueSpec {
        parent,
        limit,
        namespaces,
        closed: fields.closed == Some(true),
        max_priority: fields.max_priority,
    })
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BindingFields {
    queue: Option<String>,
    min_member: Option<i64>,
    priority_class_name: Option<String>,
    topology: Option<TopologyFields>,
    resources: Option<ResourceList>,
    #[serde(rename = "jobRef")]
    _job_ref: Option<ObjectReference>,
}

#[derive(Default, Deserialize)]
struct TopologyFields {
    required: Option<String>,
    preferred: Option<String>,
}

pub fn binding(manifest: &mut Value, notes: &mut Notes) -> Result<BindingSpec, Fault> {
    let fields: BindingFields = own_spec(manifest)?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let queue = given(fields.queue).unwrap_or_else(|| names::DEFAULT_QUEUE.to_owned());
    check_name("spec.queue", &queue)?;
    let priority_class = given(fields.priority_class_name);
    priority_class.iter().try_for_each(|class| check_name("spec.priorityClassName", class))?;
    parse_list("spec.resources", &fields.resources)?;
    let min_member = match fields.min_member.unwrap_or(1) {
        n if (1..=limits::GANG_MEMBERS.into()).contains(&n) => n as u32,
        n => {
            return Err(Fault::new(
                "spec.minMember",
                format!("is {n}, not 1 to {}", limits::GANG_MEMBERS),
            ));
        }
    };

    let topology = fields.topology.unwrap_or_default();
    let required_topology = given(topology.required);
    if let Some(key) = &required_topology {
        check_key("spec.topology.required", key)?;
        notes.warn("spec.topology.required", "is not supported yet; the binding's pods will wait");
    }
    if let Some(key) = given(topology.preferred) {
        check_key("spec.topology.preferred", &key)?;
        notes.warn("spec.topology.preferred", "is stored, but has no effect yet");
    }
    manifest["spec"]["queue"] = queue.as_str().into();
    manifest["spec"]["minMember"] = min_member.into();
    Ok(BindingSpec { queue, min_member, priority_class, required_topology })
}

pub fn priority_class(
    name: &str,
    manifest: &Value,
    notes: &mut Notes,
) -> Result<PriorityClass, Fault> {
    let class: scheduling::PriorityClass = notes.lenient(typed(manifest))?;
    check_metadata(class.metadata)?;
    let value = class.value.ok_or_else(|| Fault::new("value", "is required"))?;
    if value > USER_PRIORITY_MAX && !name.starts_with("system-") {
        return Err(Fault::new("value", format!("is {value}; the most is {USER_PRIORITY_MAX}")));
    }
    Ok(PriorityClass { value, global_default: class.global_default == Some(true) })
}
