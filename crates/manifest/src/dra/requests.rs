//! DeviceClasses, and the requests of a claim or a template.
//!
//! The types here name just the fields that Berth honours, so that a later Kubernetes' selector or
//! constraint shows as unknown, and is never ignored.

use std::collections::BTreeMap;

use berth_model::dra::{
    Alternative, ClaimSpec, ConstraintKind, DeviceConstraint, DeviceCount, DeviceRequest,
    DeviceSelector,
};
use berth_model::error::FieldError;
use berth_model::{HashSet, limits};
use k8s_openapi::api::core::v1::Toleration;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::slices::amount;
use crate::constraints::{each, toleration};
use crate::json::{items, text};
use crate::syntax::{check_name, check_short_name, quoted};
use crate::typed::typed;

/// Kubernetes' limits.
const LIST_MAX: usize = 32;
const ALTERNATIVES_MAX: usize = 8;

#[derive(Deserialize)]
struct GivenSpec {
    devices: Option<GivenDevices>,
}

#[derive(Default, Deserialize)]
struct GivenDevices {
    requests: Option<Vec<GivenRequest>>,
    constraints: Option<Vec<GivenConstraint>>,
    #[serde(rename = "config")]
    _config: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GivenRequest {
    name: String,
    exactly: Option<GivenAlternative>,
    first_available: Option<Vec<GivenAlternative>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GivenAlternative {
    name: Option<String>,
    device_class_name: String,
    selectors: Option<Vec<GivenSelector>>,
    allocation_mode: Option<String>,
    count: Option<i64>,
    admin_access: Option<bool>,
    tolerations: Option<Vec<Toleration>>,
    capacity: Option<GivenCapacity>,
}

#[derive(Deserialize)]
struct GivenCapacity {
    requests: Option<BTreeMap<String, Quantity>>,
}

#[derive(Deserialize)]
struct GivenSelector {
    cel: Option<GivenCel>,
}

#[derive(Deserialize)]
struct GivenCel {
    expression: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GivenConstraint {
    requests: Option<Vec<String>>,
    match_attribute: Option<String>,
    distinct_attribute: Option<String>,
}

/// Reads a spec in which every field must be known.
fn strictly<'de, T: Deserialize<'de>>(spec: &'de Value) -> Result<T, FieldError> {
    let (typed, unknown) = typed(spec)?;
    unknown.into_iter().next().map_or(Ok(typed), Err)
}

/// Like [`each`], for a list that Kubernetes limits to `most` items.
fn each_of_at_most<T, U>(
    most: usize,
    field: &str,
    items: &Option<Vec<T>>,
    convert: impl Fn(&T) -> Result<U, FieldError>,
) -> Result<Vec<U>, FieldError> {
    if items.as_ref().is_some_and(|items| items.len() > most) {
        return Err(FieldError::new(field, format!("has more than {most} items")));
    }
    each(field, items.as_ref(), convert)
}

fn selectors(given: &Option<Vec<GivenSelector>>) -> Result<Vec<DeviceSelector>, FieldError> {
    each_of_at_most(LIST_MAX, "selectors", given, |selector| {
        let cel = selector.cel.as_ref().ok_or_else(|| FieldError::new("cel", "is missing"))?;
        DeviceSelector::new(&cel.expression)
            .map_err(|cause| FieldError::new("cel.expression", cause))
    })
}

pub struct DeviceClass {
    pub selectors: Vec<DeviceSelector>,
    pub config: Vec<Value>,
    pub extended_resource: Option<String>,
    pub created: String,
}

impl DeviceClass {
    pub fn read(object: &Value) -> Result<Self, FieldError> {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec {
            selectors: Option<Vec<GivenSelector>>,
            #[serde(rename = "config")]
            _config: Option<IgnoredAny>,
            extended_resource_name: Option<String>,
        }
        let in_spec = |error: FieldError| error.under("spec");
        let spec = strictly::<Option<Spec>>(&object["spec"]).map_err(in_spec)?.unwrap_or_default();
        Ok(Self {
            selectors: selectors(&spec.selectors).map_err(in_spec)?,
            config: items(&object["spec"]["config"]).to_vec(),
            extended_resource: spec.extended_resource_name,
            created: text(&object["metadata"]["creationTimestamp"]).to_owned(),
        })
    }
}

/// A claim's spec, whose classes have yet to be looked up.
pub struct Requests(pub ClaimSpec);

impl Requests {
    pub fn read(spec: &Value) -> Result<Self, FieldError> {
        let given = strictly::<Option<GivenSpec>>(spec)?.and_then(|spec| spec.devices);
        let given = given.unwrap_or_default();
        let requests = each_of_at_most(LIST_MAX, "devices.requests", &given.requests, request)?;
        let mut names = HashSet::default();
        if let Some(at) = requests.iter().position(|request| !names.insert(&request.name)) {
            let cause = format!("{} is used twice", quoted(&requests[at].name));
            return Err(FieldError::new(format!("devices.requests[{at}].name"), cause));
        }
        names.extend(requests.iter().flat_map(|it| &it.alternatives).map(|each| &each.name));
        let constraints =
            each_of_at_most(LIST_MAX, "devices.constraints", &given.constraints, |given| {
                constraint(given, &names)
            })?;
        Ok(Self(ClaimSpec { requests, constraints }))
    }
}

fn request(given: &GivenRequest) -> Result<DeviceRequest, FieldError> {
    check_short_name("name", &given.name)?;
    let mut alternatives =
        each_of_at_most(ALTERNATIVES_MAX, "firstAvailable", &given.first_available, |each| {
            let name = each.name.as_deref().unwrap_or_default();
            check_short_name("name", name)?;
            alternative(format!("{}/{name}", given.name), each)
        })?;
    match (&given.exactly, alternatives.is_empty()) {
        (Some(exactly), true) => alternatives
            .push(alternative(given.name.clone(), exactly).map_err(|it| it.under("exactly"))?),
        (None, false) => {}
        _ => return Err(FieldError::new("", "needs just one of exactly and firstAvailable")),
    }
    Ok(DeviceRequest { name: given.name.clone(), alternatives })
}

fn alternative(name: String, given: &GivenAlternative) -> Result<Alternative, FieldError> {
    check_name("deviceClassName", &given.device_class_name)?;
    let most = limits::DEVICES_PER_CLAIM as i64;
    let count = match (given.allocation_mode.as_deref(), given.count.unwrap_or(1)) {
        (Some("All"), _) => DeviceCount::All,
        (None | Some("ExactCount"), count) if (1..=most).contains(&count) => {
            DeviceCount::Exactly(count as u32)
        }
        (None | Some("ExactCount"), count) => {
            return Err(FieldError::new("count", format!("is {count}, not 1 to {most}")));
        }
        (Some(other), _) => {
            let cause = format!("is {}, not ExactCount or All", quoted(other));
            return Err(FieldError::new("allocationMode", cause));
        }
    };
    let asked = given.capacity.iter().flat_map(|capacity| capacity.requests.iter().flatten());
    let capacity =
        asked.map(|(name, it)| Ok((name.clone(), amount("capacity.requests", name, it)?)));
    Ok(Alternative {
        name,
        class: given.device_class_name.clone(),
        selectors: selectors(&given.selectors)?,
        count,
        has_admin_access: given.admin_access == Some(true),
        tolerations: each("tolerations", given.tolerations.as_ref(), toleration)?,
        capacity: capacity.collect::<Result<_, FieldError>>()?,
        ..Alternative::default()
    })
}

fn constraint(
    given: &GivenConstraint,
    names: &HashSet<&String>,
) -> Result<DeviceConstraint, FieldError> {
    let (kind, attribute) = match (&given.match_attribute, &given.distinct_attribute) {
        (Some(attribute), None) => (ConstraintKind::Match, attribute.clone()),
        (None, Some(attribute)) => (ConstraintKind::Distinct, attribute.clone()),
        _ => {
            return Err(FieldError::new(
                "",
                "needs just one of matchAttribute and distinctAttribute",
            ));
        }
    };
    let requests = given.requests.clone().unwrap_or_default();
    if let Some(unknown) = requests.iter().find(|name| !names.contains(name)) {
        return Err(FieldError::new("requests", format!("{} is no request", quoted(unknown))));
    }
    Ok(DeviceConstraint { kind, attribute, requests })
}
