//! How a node's cards and cores are linked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DeviceTopology {
    pub cards: BTreeMap<String, CardTopology>,
    /// Each core with its NUMA node.
    pub cores: BTreeMap<u32, Option<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CardTopology {
    pub numa: Option<u32>,
    /// The number of NVLinks to each peer.
    pub links: BTreeMap<String, u32>,
}
