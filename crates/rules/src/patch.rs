//! Folds rules into one JSON patch.

use berth_model::{MergeStrategy, Rule, Scheduling};
use json_patch::jsonptr::PointerBuf;
use json_patch::{AddOperation, Patch, PatchOperation};
use serde_json::{Map, Value};

const FIELDS: [&str; 3] = ["nodeSelector", "affinity", "tolerations"];

#[derive(Clone, Debug, Default)]
pub struct Patched {
    /// One `add` for each field that ends up different, so patching twice equals patching once.
    /// Fields are set whole: no path holds a user's key, and none needs its parent to exist.
    pub patch: Patch,
    /// The rules that changed something, in order.
    pub applied: Vec<String>,
}

pub fn apply_all<'a>(rules: impl Iterator<Item = &'a Rule>, spec: &Value) -> Patched {
    let submitted = FIELDS.map(|field| spec[field].clone());
    let mut fields = submitted.clone();
    let mut applied = Vec::new();
    for rule in rules {
        let before = fields.clone();
        apply_one(&rule.scheduling, &mut fields);
        if fields != before {
            applied.push(rule.reference());
        }
    }
    let changed =
        FIELDS.into_iter().zip(fields).zip(submitted).filter(|((_, new), old)| new != old);
    let add = |((field, value), _)| {
        PatchOperation::Add(AddOperation { path: PointerBuf::from_tokens(["spec", field]), value })
    };
    Patched { patch: Patch(changed.map(add).collect()), applied }
}

fn apply_one(scheduling: &Scheduling, [selector, affinity, tolerations]: &mut [Value; 3]) {
    let merges = scheduling.merge_strategy == MergeStrategy::Merge;
    let base =
        |field: &Value| field.as_object().filter(|_| merges).cloned().unwrap_or_else(Map::new);

    if !scheduling.node_selector.is_empty() {
        let mut keys = base(selector);
        keys.extend(
            scheduling
                .node_selector
                .iter()
                .map(|(key, value)| (key.clone(), value.as_str().into())),
        );
        *selector = keys.into();
    }
    if let Some(given) = scheduling.affinity.as_ref().filter(|given| !(merges && given.is_empty()))
    {
        let mut kinds = base(affinity);
        kinds.extend(given.clone().into_iter().filter(|(_, kind)| !kind.is_null()));
        *affinity = kinds.into();
    }
    if !scheduling.tolerations.is_empty() {
        let mut all = tolerations.as_array().filter(|_| merges).cloned().unwrap_or_default();
        for toleration in &scheduling.tolerations {
            if !all.contains(toleration) {
                all.push(toleration.clone());
            }
        }
        *tolerations = all.into();
    }
}
