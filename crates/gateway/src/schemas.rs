//! The OpenAPI document's descriptions of bodies that are written by other crates' types.

#![allow(dead_code, reason = "these are described, never built")]

use utoipa::ToSchema;

/// A fault in one object of a call, or a warning about it.
#[derive(ToSchema)]
pub struct Finding {
    /// The object's position in the call, from 0.
    index: usize,
    object: String,
    /// Such as `spec.containers[0].name`; empty for the object as a whole.
    field: String,
    cause: String,
    /// The object is sound, but this token may not write it.
    forbidden: Option<bool>,
}

#[derive(ToSchema)]
#[schema(rename_all = "lowercase")]
pub enum Role {
    Administrator,
    User,
    Viewer,
    Node,
}

#[derive(ToSchema)]
pub struct Holder {
    name: String,
    role: Role,
    namespaces: Vec<String>,
    queues: Vec<String>,
    node: Option<String>,
    /// The Unix account that its plain processes run as.
    user: Option<String>,
}

/// An object in Kubernetes' shape.
#[derive(ToSchema)]
#[schema(rename_all = "camelCase", examples(json!({
    "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "train"},
    "spec": {"containers": [{"name": "main", "resources": {"limits": {"nvidia.com/gpu": 1}}}]},
})))]
pub struct Manifest {
    api_version: String,
    kind: String,
    metadata: Metadata,
}

#[derive(ToSchema)]
pub struct Metadata {
    name: String,
    namespace: Option<String>,
}

#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub struct List {
    api_version: String,
    kind: String,
    items: Vec<Manifest>,
    /// Present if there is another page.
    metadata: Option<NextPage>,
}

#[derive(ToSchema)]
pub struct NextPage {
    #[schema(rename = "continue")]
    cursor: String,
}

/// What would become of the new pods, if nothing else arrived and every duration were kept.
#[derive(ToSchema)]
pub struct Forecast {
    pods: Vec<Start>,
    victims: Vec<Victim>,
}

#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub struct Start {
    pod: String,
    queue: String,
    /// Null if no start can be foreseen.
    in_seconds: Option<f64>,
    node: Option<String>,
    /// As in the annotation `berth.dev/devices`.
    #[schema(value_type = Vec<Object>)]
    devices: (),
    /// Why it would not start at once.
    message: Option<String>,
}

#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub struct Victim {
    /// Null if this token may not see it.
    pod: Option<String>,
    queue: String,
    node: String,
    in_seconds: f64,
    message: String,
}

#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub struct Explanation {
    pod: String,
    queue: String,
    /// Null if nothing blocks it.
    reason: Option<String>,
    message: String,
    waited_seconds: f64,
    /// Among the pods that wait in its queue, from 1; 0 if it does not wait.
    position: usize,
    waiting_in_queue: usize,
    queues_ahead: Vec<String>,
    /// The first few of the pods that have what it needs.
    holders: Vec<Obstacle>,
    holder_count: usize,
    remedies: Vec<String>,
    starts_in_seconds: Option<f64>,
    starts_on: Option<String>,
}

#[derive(ToSchema)]
#[schema(rename_all = "camelCase")]
pub struct Obstacle {
    /// Null if this token may not see it.
    pod: Option<String>,
    queue: String,
    node: String,
    gpus: f64,
    priority: i32,
    ends_in_seconds: Option<f64>,
}
