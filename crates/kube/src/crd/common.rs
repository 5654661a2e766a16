//! The field types that several CRDs share.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub type Labels = BTreeMap<String, String>;
pub type ResourceList = BTreeMap<String, Quantity>;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct NameOrEmpty(
    #[schemars(length(max = 253), pattern(r"^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$"))] pub String,
);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DurationText(#[schemars(pattern(r"^(0|([0-9]+(\.[0-9]+)? ?[a-zµ]+ ?)+)$"))] pub String);

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Quantity(#[schemars(schema_with = "quantity_schema")] pub Value);

/// A quantity is a string or any number. `x-kubernetes-int-or-string` would reject `0.5`.
fn quantity_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({
        "x-kubernetes-preserve-unknown-fields": true,
        "minimum": 0,
        "pattern": r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]+)?$",
    })
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Toleration {
    pub key: Option<String>,
    pub operator: Option<TolerationOperator>,
    pub value: Option<String>,
    pub effect: Option<TolerationEffect>,
    pub toleration_seconds: Option<i64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum TolerationOperator {
    Equal,
    Exists,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub enum TolerationEffect {
    #[serde(rename = "")]
    Any,
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    pub r#type: Option<String>,
    pub status: Option<String>,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub observed_generation: Option<i64>,
    #[schemars(extend("format" = "date-time"))]
    pub last_transition_time: Option<String>,
}
