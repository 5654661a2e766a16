//! Lenient accessors for JSON values. A missing value, or one of another type, reads as empty.

use berth_model::labels::Labels;
use serde_json::Value;
use serde_json::value::RawValue;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// A pod's containers in the order in which they start: init containers first.
pub fn containers_of(pod: &Value) -> impl Iterator<Item = &Value> {
    ["initContainers", "containers"].into_iter().flat_map(|list| items(&pod["spec"][list]))
}

/// The command and arguments of a pod's first container, with each `$$` as the `$` that it stands for.
pub fn command_of(pod: &Value) -> Vec<String> {
    let words = ["command", "args"]
        .into_iter()
        .flat_map(|field| items(&pod["spec"]["containers"][0][field]));
    words.map(|word| text(word).replace("$$", "$")).collect()
}

/// The entries of a JSON map whose values are strings.
pub fn labels_in(map: &Value) -> Labels {
    let entries = map.as_object().into_iter().flatten();
    entries.filter_map(|(key, value)| Some((key.clone(), value.as_str()?.to_owned()))).collect()
}

/// Removes a field from an object, and returns the field's value.
pub fn take(parent: &mut Value, field: &str) -> Value {
    parent.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default()
}

pub fn raw(value: &Value) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("a JSON value can be written")
}
