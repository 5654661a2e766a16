//! The kinds of node that a queue's quotas are for, as in Kueue's ResourceFlavor.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::constraints::FlavorConstraints;
use crate::labels::Labels;
use crate::names;
use crate::shape::Shape;
use crate::taint::Toleration;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Flavor {
    /// The flavor is for the pods that ask for any of these. Empty means every pod.
    pub resources: Vec<String>,
    pub node_labels: Labels,
    pub tolerations: Vec<Toleration>,
}

/// For each resource that the pod asks for, confines the pod to the nodes of that resource's
/// flavors, and gives it their tolerations.
pub fn apply_flavors(flavors: &[Flavor], shape: &mut Arc<Shape>) {
    if flavors.is_empty() {
        return;
    }
    let gpus = shape.asks_for_gpus().then_some(names::GPU);
    let requested = shape.resources.iter().map(|(resource, _)| resource).chain(gpus);
    let mut choices = BTreeSet::new();
    let mut tolerations = BTreeSet::new();
    for resource in requested {
        let is_offered = |flavor: &&Flavor| {
            flavor.resources.is_empty() || flavor.resources.iter().any(|name| name == resource)
        };
        let offered: Vec<&Flavor> = flavors.iter().filter(is_offered).collect();
        tolerations.extend(offered.iter().flat_map(|flavor| &flavor.tolerations).cloned());
        if !offered.is_empty() && offered.iter().all(|flavor| !flavor.node_labels.is_empty()) {
            choices.insert(offered.iter().map(|flavor| flavor.node_labels.clone()).collect());
        }
    }
    Arc::make_mut(&mut Arc::make_mut(shape).constraints).flavors =
        FlavorConstraints { choices, tolerations };
}
