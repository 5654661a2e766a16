//! Objects of any kind, as JSON.

use berth_manifest::text;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// Just enough of an object to name it. `namespace` is empty for a cluster-scoped kind.
pub fn reference(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    let metadata = ObjectMeta {
        name: Some(name.to_owned()),
        namespace: (!namespace.is_empty()).then(|| namespace.to_owned()),
        ..ObjectMeta::default()
    };
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
}

/// A top-level field, or the default if the field is missing.
pub fn field<T: DeserializeOwned + Default>(object: &Value, name: &str) -> T {
    T::deserialize(&object[name]).unwrap_or_default()
}

pub fn metadata(object: &Value) -> ObjectMeta {
    field(object, "metadata")
}

pub fn label<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["labels"][key].as_str()
}

pub fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// `KIND NAME`, for messages.
pub fn title(object: &Value) -> String {
    format!("{} {}", text(&object["kind"]), name(object))
}
