//! The bodies of requests that change the cluster, and of errors.

use std::borrow::Cow;

use berth_model::error::{Refusal, Warning};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::forecast::Forecast;
use crate::model_schemas::RefusalSchema;

/// The answer to an apply or a delete.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Changed)]
pub struct WriteResponse {
    /// For each object sent, in order: created, configured, unchanged, deleted or not found.
    #[schema(value_type = Vec<String>)]
    pub results: Vec<Cow<'static, str>>,
    #[schema(value_type = Vec<RefusalSchema>)]
    pub warnings: Vec<Warning>,
    /// Set if the call is being traced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    /// Set for a dry run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forecast: Option<Forecast>,
}

/// The body of every error.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub message: String,
    /// Set if one object is at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<RefusalSchema>)]
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum NodeAction {
    Cordon,
    Uncordon,
    Drain,
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum QueueAction {
    Pause,
    Drain,
    Resume,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Maintained)]
pub struct NodeActionResponse {
    /// How many are still on the node.
    pub pods: u64,
}
