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
