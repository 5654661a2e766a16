//! The requests to resource plugins, and their answers. Both are opaque to Berth.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// JSON, by plugin.
pub type PluginRequests = BTreeMap<String, String>;

/// What one plugin has allocated to one pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PluginAllocation {
    /// The plugin's `workload_resource`: the amount allocated, in a form that only the plugin reads.
    pub workload: Value,
    /// What is passed to the pod.
    pub params: Value,
}

pub type PluginAllocations = BTreeMap<String, PluginAllocation>;
