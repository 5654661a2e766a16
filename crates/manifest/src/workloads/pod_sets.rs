//! Reads a workload's pod sets from the fields that its row names.

use berth_model::error::FieldError;
use serde_json::Value;

use super::kinds::{Conditions, PodSetFields, Pointer};

/// Like pods of a workload, which have one role in its gang.
#[derive(Clone, Debug)]
pub struct PodSet<'a> {
    pub role: String,
    /// What the row's `roleLabel` is on these pods. `*` stands for anything.
    pub(super) role_value: String,
    pub(super) owner: &'a Value,
    pub template: &'a Value,
    /// The template's place in the workload, for errors.
    pub(super) field: String,
    /// How many pods run at once, as first submitted.
    pub count: u32,
    /// The same, less the pods that have since completed for good.
    pub remaining: u32,
    pub(super) minimum: Option<u32>,
    /// The controller creates these pods only once others run.
    pub starts_later: bool,
}

/// A workload, and the item of it that relative pointers start at.
pub(super) struct Scope<'a> {
    root: &'a Value,
    item: String,
}

fn field_name(pointer: &str) -> String {
    let mut field = String::new();
    for token in pointer.split('/').skip(1) {
        field = match token.parse::<usize>() {
            Ok(index) => format!("{field}[{index}]"),
            Err(_) => crate::typed::entry(&field, &token.replace("~1", "/")),
        };
    }
    field
}

impl<'a> Scope<'a> {
    pub fn of(root: &'a Value) -> Self {
        Self { root, item: String::new() }
    }

    fn absolute(&self, path: &str) -> String {
        if path.starts_with('/') { path.to_owned() } else { format!("{}/{path}", self.item) }
    }

    pub fn get(&self, path: &str) -> &'a Value {
        self.root.pointer(&self.absolute(path)).unwrap_or(&Value::Null)
    }

    /// `None` if the field is missing or empty.
    pub fn text(&self, pointer: &Option<Pointer>) -> Option<&'a str> {
        self.get(&pointer.as_ref()?.0).as_str().filter(|text| !text.is_empty())
    }

    /// The first of the fields that is set.
    pub fn count<'p>(
        &self,
        pointers: impl IntoIterator<Item = &'p Pointer>,
    ) -> Result<Option<u32>, FieldError> {
        for Pointer(path) in pointers {
            let value = self.get(path);
            if value.is_null() {
                continue;
            }
            return value.as_u64().and_then(|count| count.try_into().ok()).map(Some).ok_or_else(
                || {
                    let cause = format!("is {:.40}, not a whole number from 0", value.to_string());
                    FieldError::new(field_name(&self.absolute(path)), cause)
                },
            );
        }
        Ok(None)
    }

    fn holds(&self, path: &str, wanted: &Value) -> bool {
        let value = self.get(path);
        value == wanted || (wanted == "*" && !value.is_null())
    }

    pub fn all(&self, conditions: &Conditions) -> bool {
        conditions.iter().all(|(path, wanted)| self.holds(path, wanted))
    }

    /// The field of the first condition that holds.
    pub fn any(&self, conditions: &Conditions) -> Option<String> {
        let (path, _) = conditions.iter().find(|(path, wanted)| self.holds(path, wanted))?;
        Some(field_name(&self.absolute(path)))
    }
}

pub(super) fn read<'a>(
    rows: &[PodSetFields],
    object: &'a Value,
) -> Result<Vec<PodSet<'a>>, FieldError> {
    let mut sets = Vec::new();
    for fields in rows {
        let Some(Pointer(list)) = &fields.each else {
            sets.extend(pod_set(fields, &Scope::of(object), "")?);
            continue;
        };
        let keys: Vec<String> = match object.pointer(list) {
            Some(Value::Array(items)) => (0..items.len()).map(|at| at.to_string()).collect(),
            Some(Value::Object(items)) => items.keys().cloned().collect(),
            _ => Vec::new(),
        };
        for key in keys {
            let scope = Scope { root: object, item: format!("{list}/{key}") };
            sets.extend(pod_set(fields, &scope, &key)?);
        }
    }
    Ok(sets)
}

/// `None` if the workload leaves the pod set out.
fn pod_set<'a>(
    fields: &PodSetFields,
    scope: &Scope<'a>,
    key: &str,
) -> Result<Option<PodSet<'a>>, FieldError> {
    let mut templates = [&fields.template].into_iter().chain(&fields.default_template);
    let Some(Pointer(template)) = templates.find(|Pointer(path)| scope.get(path).is_object())
    else {
        return Ok(None);
    };
    if scope.any(&fields.skip_if).is_some() {
        return Ok(None);
    }
    let times = scope.count(&fields.times)?.unwrap_or(1);
    let wanted = scope.count(&fields.count)?.unwrap_or(1);
    let at_most = scope.count(&fields.at_most)?.unwrap_or(u32::MAX);
    let left = at_most.saturating_sub(scope.count(&fields.completed)?.unwrap_or(0));
    let pods = |at_most: u32| wanted.min(at_most).saturating_sub(fields.less).saturating_mul(times);
    let minimum = scope.count(&fields.minimum)?.filter(|_| scope.all(&fields.minimum_if));
    let role = fields.name.as_deref().or(scope.text(&fields.role)).unwrap_or(key).to_lowercase();
    Ok(Some(PodSet {
        role_value: fields.role_value.clone().unwrap_or_else(|| role.clone()),
        role,
        owner: fields.owner.as_ref().map_or(&Value::Null, |Pointer(path)| scope.get(path)),
        template: scope.get(template),
        field: field_name(&scope.absolute(template)),
        count: pods(at_most),
        remaining: pods(left),
        minimum: minimum.map(|minimum| minimum.saturating_mul(times)),
        starts_later: scope.any(&fields.starts_later_if).is_some(),
    }))
}
