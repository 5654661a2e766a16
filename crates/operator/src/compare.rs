//! How a live object differs from what is wanted, in the fields that are wanted.

use berth_manifest::items;
use berth_model::quantity::Quantity;
use serde_json::Value;

/// Lists that a platform or a person may add to, each with what tells its items apart.
const OPEN_LISTS: [(&str, &str); 9] = [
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

/// The API server drops these.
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
    let open = OPEN_LISTS.iter().find(|(list, _)| field.rsplit('.').next() == Some(list));
    match (wanted, open) {
        (Value::Object(fields), _) => {
            let dot = if field.is_empty() { "" } else { "." };
            fields.iter().for_each(|(key, own)| {
                compare(&format!("{field}{dot}{key}"), &live[key], own, found)
            });
        }
        (Value::Array(all), Some((_, key))) => {
            for (at, own) in all.iter().enumerate() {
                let is_it = |item: &&Value| {
                    if key.is_empty() {
                        differences(item, own).is_empty()
                    } else {
                        item[key] == own[key]
                    }
                };
                compare(
                    &format!("{field}[{at}]"),
                    items(live).iter().find(is_it).unwrap_or(&Value::Null),
                    own,
                    found,
                );
            }
        }
        (Value::Array(all), None) if all.len() == items(live).len() => {
            all.iter()
                .enumerate()
                .for_each(|(at, own)| compare(&format!("{field}[{at}]"), &live[at], own, found));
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
    let pointer = "/webhooks/0/namespaceSelector/matchExpressions";
    if let Some((live, wanted)) =
        live.pointer(pointer).zip(wanted.pointer_mut(pointer).and_then(Value::as_array_mut))
    {
        let added: Vec<Value> = items(live)
            .iter()
            .filter(|term| wanted.iter().all(|own| own["key"] != term["key"]))
            .cloned()
            .collect();
        wanted.extend(added);
    }
}
