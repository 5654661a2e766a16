//! JSON in `text` columns.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the model has only string keys")
}

pub fn from_json<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(serde_json::from_str(text)?)
}

/// Stores an empty map as NULL, for a column that few rows use.
pub fn unless_empty<K: Serialize, V: Serialize>(map: &BTreeMap<K, V>) -> Option<String> {
    (!map.is_empty()).then(|| to_json(map))
}

/// Reads NULL as the type's default.
pub fn or_default<T: DeserializeOwned + Default>(text: Option<&str>) -> Result<T> {
    Ok(text.map(from_json).transpose()?.unwrap_or_default())
}

/// Stores the type's default as NULL.
pub fn unless_default<T: Serialize + Default + PartialEq>(value: &T) -> Option<String> {
    (!berth_model::is_default(value)).then(|| to_json(value))
}
