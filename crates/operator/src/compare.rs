//! How a live object differs from what is wanted, in the fields that are wanted.

use berth_manifest::items;
use berth_model::quantity::Quantity;
use serde_json::Value;

/// Lists that a platform or a person may add to, each with the key that identifies an item.
/// With no key, items are compared whole.
const EXTENSIBLE_LISTS: [(&str, &str); 9] = [
    ("containers", "name"),
    ("env", "name"),
    ("imagePullSecrets", "name"),
    ("matchExpressions", "key"),
    ("ports", "name"),
    ("tolerations", ""),
    ("volumeMounts", "mountPath"),
    ("volumes", "name"),
    ("webhooks", "name"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub field: String,
    pub live: Value,
    pub wanted: Value,
}

pub fn differences(live: &Value, wanted: &Value) -> Vec<Difference> {
    let mut found = Vec::new();
    compare("", live, wanted, &mut found);
    found
}

/// The API server drops empty values.
fn is_empty(value: &Value) -> bool {
    value.is_null()
        || *value == ""
        || *value == false
        || *value == 0
        || value.as_array().is_some_and(Vec::is_empty)
}

fn quantity(value: &Value) -> Option<Quantity> {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned).parse().ok()
}

fn compare(field: &str, live: &Value, wanted: &Value, found: &mut Vec<Difference>) {
    let extensible =
        EXTENSIBLE_LISTS.iter().find(|(list, _)| field.rsplit('.').next() == Some(list));
    match (wanted, extensible) {
        (Value::Object(fields), _) => {
            let dot = if field.is_empty() { "" } else { "." };
            for (key, value) in fields {
                compare(&format!("{field}{dot}{key}"), &live[key], value, found);
            }
        }
        (Value::Array(wanted_items), Some((_, key))) => {
            for (index, wanted_item) in wanted_items.iter().enumerate() {
                let matches = |item: &&Value| {
                    if key.is_empty() {
                        differences(item, wanted_item).is_empty()
                    } else {
                        item[key] == wanted_item[key]
                    }
                };
                let live_item = items(live).iter().find(matches).unwrap_or(&Value::Null);
                compare(&format!("{field}[{index}]"), live_item, wanted_item, found);
            }
        }
        (Value::Array(wanted_items), None) if wanted_items.len() == items(live).len() => {
            for (index, item) in wanted_items.iter().enumerate() {
                compare(&format!("{field}[{index}]"), &live[index], item, found);
            }
        }
        _ if live == wanted || (live.is_null() && is_empty(wanted)) => {}
        _ if field.contains(".resources.")
            && quantity(live).is_some()
            && quantity(live) == quantity(wanted) => {}
        _ => found.push(Difference {
            field: field.to_owned(),
            live: live.clone(),
            wanted: wanted.clone(),
        }),
    }
}

/// A selector is applied whole, so the terms that the platform has added must be repeated.
pub fn keep_added_terms(live: &Value, wanted: &mut Value) {
    let pointer = "/namespaceSelector/matchExpressions";
    for webhook in wanted.get_mut("webhooks").and_then(Value::as_array_mut).into_iter().flatten() {
        let live = items(&live["webhooks"]).iter().find(|live| live["name"] == webhook["name"]);
        let live_terms = live.and_then(|live| live.pointer(pointer)).map_or(&[][..], items);
        let Some(terms) = webhook.pointer_mut(pointer).and_then(Value::as_array_mut) else {
            continue;
        };
        let is_added = |term: &&Value| terms.iter().all(|wanted| wanted["key"] != term["key"]);
        let added: Vec<Value> = live_terms.iter().filter(is_added).cloned().collect();
        terms.extend(added);
    }
}
