//! Compares a pod's spec with the spec that was submitted before.

use serde_json::Value;

use crate::json::items;

/// The path of a field under `spec` in which two manifests differ. As on Kubernetes, removing a
/// scheduling gate is no difference.
pub fn first_spec_difference(old: &str, new: &str) -> Option<String> {
    let mut old: Value = serde_json::from_str(old).unwrap_or_default();
    let new: Value = serde_json::from_str(new).unwrap_or_default();
    let kept_gates = items(&new["spec"]["schedulingGates"]);
    if let Some(Value::Array(gates)) = old.pointer_mut("/spec/schedulingGates") {
        gates.retain(|gate| kept_gates.contains(gate));
    }
    difference(&old["spec"], &new["spec"]).map(|path| format!("spec{path}"))
}

fn is_unset(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => value.is_null(),
    }
}

fn difference(old: &Value, new: &Value) -> Option<String> {
    match (old, new) {
        (Value::Object(old_fields), Value::Object(new_fields)) => {
            let mut keys = old_fields.keys().chain(new_fields.keys());
            keys.find_map(|key| {
                difference(&old[key], &new[key]).map(|path| format!(".{key}{path}"))
            })
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            let mut pairs = old.iter().zip(new).enumerate();
            pairs.find_map(|(at, (old, new))| {
                difference(old, new).map(|path| format!("[{at}]{path}"))
            })
        }
        // A quantity means the same with or without quotes.
        (Value::Number(number), Value::String(text))
        | (Value::String(text), Value::Number(number))
            if number.to_string() == *text =>
        {
            None
        }
        _ if old == new || (is_unset(old) && is_unset(new)) => None,
        _ => Some(String::new()),
    }
}
