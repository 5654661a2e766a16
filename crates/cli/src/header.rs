//! The kind and name of an object, read without the rest of its JSON.

use serde::{Deserialize, Serialize};

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectHeader {
    pub api_version: String,
    pub kind: String,
    pub metadata: ObjectName,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct ObjectName {
    pub name: String,
    pub namespace: Option<String>,
}

impl ObjectHeader {
    pub fn parse(json: &str) -> Self {
        serde_json::from_str(json).unwrap_or_default()
    }

    /// As in `pod/train-0`.
    pub fn reference(&self) -> String {
        format!("{}/{}", self.kind.to_lowercase(), self.metadata.name.escape_debug())
    }
}
