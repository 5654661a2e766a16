//! Lists and watches of objects. The objects themselves are free-form JSON.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

/// What can be listed, at `/v1/PLURAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToSchema)]
#[schema(rename_all = "lowercase")]
pub enum Resource {
    Nodes,
    Devices,
    Pods,
    Jobs,
    Queues,
    QueueBindings,
    Reservations,
    Rules,
    PriorityClasses,
    Secrets,
    ConfigMaps,
    Events,
    Changes,
}

impl Resource {
    pub const ALL: [Self; 13] = [
        Self::Nodes,
        Self::Devices,
        Self::Pods,
        Self::Jobs,
        Self::Queues,
        Self::QueueBindings,
        Self::Reservations,
        Self::Rules,
        Self::PriorityClasses,
        Self::Secrets,
        Self::ConfigMaps,
        Self::Events,
        Self::Changes,
    ];

    pub fn plural(self) -> &'static str {
        match self {
            Self::Nodes => "nodes",
            Self::Devices => "devices",
            Self::Pods => "pods",
            Self::Jobs => "jobs",
            Self::Queues => "queues",
            Self::QueueBindings => "queuebindings",
            Self::Reservations => "reservations",
            Self::Rules => "rules",
            Self::PriorityClasses => "priorityclasses",
            Self::Secrets => "secrets",
            Self::ConfigMaps => "configmaps",
            Self::Events => "events",
            Self::Changes => "changes",
        }
    }
}

/// An object in Kubernetes' shape.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(examples(json!({
    "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"},
    "spec": {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
})))]
pub struct Manifest {
    pub api_version: String,
    pub kind: String,
    pub metadata: Metadata,
}

impl Manifest {
    /// A manifest that only names an object, which is all that a delete needs.
    pub fn named(api_version: &str, kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
            metadata: Metadata { name: name.to_owned(), namespace: namespace.map(str::to_owned) },
        }
    }
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Metadata {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct List {
    pub api_version: String,
    pub kind: String,
    #[schema(value_type = Vec<Manifest>)]
    pub items: Vec<Value>,
    /// Present if there is another page.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<NextPage>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct NextPage {
    #[serde(rename = "continue")]
    pub cursor: String,
}

/// One line of a watch.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: EventKind,
    /// Of a deleted object, only its kind and names. Absent for `SYNCED`.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    #[schema(value_type = Object)]
    pub object: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventKind {
    Added,
    Modified,
    Deleted,
    /// The events so far give the whole state at one moment. It also keeps a quiet stream alive.
    Synced,
    /// The stream ends, and `object` is a Problem.
    Error,
}

/// An object's UID, or its name if it has no UID. A later object of the same name gets another UID.
pub fn identity_of(object: &Value) -> &str {
    let metadata = &object["metadata"];
    metadata["uid"].as_str().or(metadata["name"].as_str()).unwrap_or_default()
}
