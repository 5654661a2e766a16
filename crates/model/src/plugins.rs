//! The requests to resource plugins, and their answers. Both are opaque to Berth.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// JSON, by plugin.
pub type PluginRequests = BTreeMap<String, String>;

/// One pod's part of one plugin's resource.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PluginPart {
    /// What the plugin sums its usage from.
    pub workload: Value,
    /// What is passed to the pod.
    pub params: Value,
}

pub type PluginParts = BTreeMap<String, PluginPart>;
