//! ResourceSlices and DeviceTaintRules.

use std::collections::BTreeMap;

use berth_model::dra::{
    Attribute, Device, DeviceCapacity, DeviceId, DeviceKind, RequestPolicy, Unusable, ValidRange,
};
use berth_model::error::FieldError;
use berth_model::names;
use berth_model::taint::{Taint, TaintEffect};
use k8s_openapi::api::resource::v1 as resource;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;
use serde_json::Value;

use crate::constraints::each;
use crate::resources::parse_quantity;
use crate::syntax::{check_name, check_short_name};
use crate::typed::{entry, typed};

const DEVICES_PER_SLICE: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolKey {
    pub driver: String,
    pub pool: String,
}

impl PoolKey {
    pub fn of(device: &DeviceId) -> Self {
        Self { driver: device.driver().to_owned(), pool: device.pool().to_owned() }
    }
}

/// A counter set's name, and a counter's.
pub type CounterKey = (String, String);

pub struct Slice {
    pub pool: PoolKey,
    pub generation: i64,
    pub slices_in_pool: i64,
    /// `spec.nodeName`.
    pub node: Option<String>,
    pub devices: Vec<PublishedDevice>,
    pub counters: BTreeMap<CounterKey, i128>,
}

pub struct PublishedDevice {
    /// Without its draws, and without the taints of rules.
    pub device: Device,
    /// `None` for a device that belongs to no one node.
    pub node: Option<String>,
    pub draws: BTreeMap<CounterKey, i128>,
}

/// In millionths.
pub fn amount(field: &str, name: &str, quantity: &Quantity) -> Result<i128, FieldError> {
    Ok(parse_quantity(field, name, &quantity.0)?.micros())
}

impl Slice {
    pub fn read(spec: &Value, warnings: &mut Vec<FieldError>) -> Result<Self, FieldError> {
        let (spec, unknown): (resource::ResourceSliceSpec, _) = typed(spec)?;
        warnings.extend(unknown);
        check_name("driver", &spec.driver.to_lowercase())?;
        spec.pool.name.split('/').try_for_each(|part| check_name("pool.name", part))?;
        if spec.pool.resource_slice_count < 1 {
            return Err(FieldError::new("pool.resourceSliceCount", "must be at least 1"));
        }
        if spec.devices.as_ref().is_some_and(|devices| devices.len() > DEVICES_PER_SLICE) {
            return Err(FieldError::new("devices", format!("has more than {DEVICES_PER_SLICE}")));
        }
        let pool = PoolKey { driver: spec.driver, pool: spec.pool.name };
        let node = spec.node_name.filter(|name| !name.is_empty());
        let devices = each("devices", spec.devices.as_ref(), |given| {
            let draws = each("consumesCounters", given.consumes_counters.as_ref(), |draw| {
                counters(&draw.counter_set, &draw.counters)
            })?;
            Ok(PublishedDevice {
                device: device(&pool, given)?,
                node: given.node_name.clone().or(node.clone()),
                draws: draws.into_iter().flatten().collect(),
            })
        })?;
        let sets = each("sharedCounters", spec.shared_counters.as_ref(), |set| {
            counters(&set.name, &set.counters)
        })?;
        Ok(Self {
            pool,
            generation: spec.pool.generation,
            slices_in_pool: spec.pool.resource_slice_count,
            node,
            devices,
            counters: sets.into_iter().flatten().collect(),
        })
    }

    /// The nodes that the slice says something of.
    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        self.node.iter().chain(self.devices.iter().filter_map(|device| device.node.as_ref()))
    }
}

fn counters(
    set: &str,
    counters: &BTreeMap<String, resource::Counter>,
) -> Result<Vec<(CounterKey, i128)>, FieldError> {
    let read = |(name, counter): (&String, &resource::Counter)| {
        Ok(((set.to_owned(), name.clone()), amount("counters", name, &counter.value)?))
    };
    counters.iter().map(read).collect()
}

fn device(pool: &PoolKey, given: &resource::Device) -> Result<Device, FieldError> {
    check_short_name("name", &given.name)?;
    let attributes = given.attributes.iter().flatten();
    let attributes = attributes.filter_map(|(name, value)| Some((name.clone(), attribute(value)?)));
    let capacities = given.capacity.iter().flatten();
    let capacities = capacities.map(|(name, given)| Ok((name.clone(), capacity(name, given)?)));
    let has_conditions = given.binding_conditions.as_ref().is_some_and(|all| !all.is_empty());
    let taints = given.taints.iter().flatten();
    let mut device = Device {
        id: DeviceId::new(&pool.driver, &pool.pool, &given.name),
        kind: DeviceKind::Other,
        attributes: attributes.collect(),
        capacity: capacities.collect::<Result<_, FieldError>>()?,
        is_shareable: given.allow_multiple_allocations == Some(true),
        draws: Vec::new(),
        taints: taints.filter_map(taint).collect(),
        unusable: has_conditions.then_some(Unusable::BindingConditions),
    };
    device.kind = kind_of(&device);
    Ok(device)
}

/// `None` for a list, which selectors then do not see.
fn attribute(given: &resource::DeviceAttribute) -> Option<Attribute> {
    (given.int.map(Attribute::Int))
        .or(given.bool.map(Attribute::Bool))
        .or(given.string.clone().map(Attribute::String))
        .or(given.version.clone().map(Attribute::Version))
}

fn capacity(name: &str, given: &resource::DeviceCapacity) -> Result<DeviceCapacity, FieldError> {
    let field = entry("capacity", name) + ".requestPolicy";
    let optional = |name: &str, quantity: &Option<Quantity>| {
        quantity.as_ref().map(|quantity| amount(&field, name, quantity)).transpose()
    };
    let mut policy = RequestPolicy::default();
    if let Some(given) = &given.request_policy {
        policy.default = optional("default", &given.default)?;
        for value in given.valid_values.iter().flatten() {
            policy.valid_values.push(amount(&field, "validValues", value)?);
        }
        if let Some(range) = &given.valid_range {
            policy.valid_range = Some(ValidRange {
                min: amount(&field, "min", &range.min)?,
                max: optional("max", &range.max)?,
                step: optional("step", &range.step)?,
            });
        }
    }
    Ok(DeviceCapacity { value: amount("capacity", name, &given.value)?, policy })
}

fn kind_of(device: &Device) -> DeviceKind {
    let string = |name: &str| match device.attribute(name) {
        Some(Attribute::String(text)) => names::model_of_product(text),
        _ => String::new(),
    };
    match string("type").as_str() {
        _ if device.id.driver() != names::NVIDIA_DRIVER => DeviceKind::Other,
        "mig" => DeviceKind::Mig { profile: string("profile") },
        "vfio" => DeviceKind::Passthrough { model: string("productName") },
        _ => DeviceKind::Gpu { model: string("productName") },
    }
}

/// `None` for an effect that keeps no request away.
fn taint(given: &resource::DeviceTaint) -> Option<Taint> {
    let effect = match given.effect.as_str() {
        "NoSchedule" => TaintEffect::NoSchedule,
        "NoExecute" => TaintEffect::NoExecute,
        _ => return None,
    };
    Some(Taint { key: given.key.clone(), value: given.value.clone().unwrap_or_default(), effect })
}

#[derive(PartialEq)]
pub struct TaintRule {
    selector: RuleSelector,
    pub taint: Taint,
}

/// The `deviceClassName` and `selectors` that 1.34 also has are not read, so such a rule covers
/// more devices here, and never fewer.
#[derive(PartialEq, Deserialize)]
struct RuleSelector {
    driver: Option<String>,
    pool: Option<String>,
    device: Option<String>,
}

impl TaintRule {
    /// `None` for a rule that keeps no request from any device.
    pub fn read(spec: &Value) -> Result<Option<Self>, FieldError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec {
            device_selector: Option<RuleSelector>,
            taint: resource::DeviceTaint,
        }
        let (spec, _): (Spec, _) = typed(spec)?;
        let both = spec.device_selector.zip(taint(&spec.taint));
        Ok(both.map(|(selector, taint)| Self { selector, taint }))
    }

    pub fn covers(&self, id: &DeviceId) -> bool {
        let RuleSelector { driver, pool, device } = &self.selector;
        [(driver, id.driver()), (pool, id.pool()), (device, id.name())]
            .iter()
            .all(|(wanted, actual)| wanted.as_ref().is_none_or(|wanted| wanted == actual))
    }
}
