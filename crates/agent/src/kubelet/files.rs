//! The files that a [`super::KubeletAgent`] keeps in the agent's folder. They are a released format.

use std::collections::{BTreeMap, BTreeSet};

use berth_manifest::{containers_of, text};
use berth_model::run::DesiredState;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::store::Stored;

/// By UID, each pod's `NAMESPACE/NAME`, and how many `Allocate` calls it has had for each resource.
#[derive(Default, Serialize, Deserialize)]
pub struct ServedPods(BTreeMap<String, (String, BTreeMap<String, usize>)>);

impl Stored for ServedPods {
    const FILE: &str = "served";
    const IS_DURABLE: bool = true;
}

impl ServedPods {
    pub fn has(&self, namespace: &str, name: &str) -> bool {
        self.0.values().any(|(full_name, _)| full_name.split_once('/') == Some((namespace, name)))
    }

    pub fn uids(&self) -> BTreeSet<String> {
        self.0.keys().cloned().collect()
    }

    /// The container that the pod's next call for `resource` would be for.
    pub fn next_container<'p>(&self, pod: &'p Value, resource: &str) -> Option<&'p str> {
        let calls =
            self.0.get(text(&pod["metadata"]["uid"])).and_then(|(_, calls)| calls.get(resource));
        let mut requesting = containers_of(pod).filter(|container| {
            container["resources"]["limits"][resource].as_str().is_some_and(|amount| amount != "0")
        });
        requesting.nth(calls.copied().unwrap_or(0)).map(|container| text(&container["name"]))
    }

    /// Forgets every pod that is not among `pods`.
    pub fn retain(&mut self, pods: &[Value]) {
        self.0.retain(|uid, _| pods.iter().any(|pod| pod["metadata"]["uid"] == uid.as_str()));
    }

    pub fn count_call(&mut self, pod: &Value, resource: &str) {
        let metadata = &pod["metadata"];
        let name = format!("{}/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        let (_, calls) =
            self.0.entry(text(&metadata["uid"]).to_owned()).or_insert((name, BTreeMap::new()));
        *calls.entry(resource.to_owned()).or_default() += 1;
    }
}

/// The last desired state, without its manifests, for an agent that starts while the gateway is down.
#[derive(Serialize, Deserialize)]
pub struct CachedDesiredState(pub DesiredState);

impl Stored for CachedDesiredState {
    const FILE: &str = "booked";
    const IS_DURABLE: bool = true;
}
