//! Node assignment groups, which label and taint nodes so that rules can select them.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::labels::Labels;
use serde::Deserialize;
use serde_json::{Value, json};

const LABEL_PREFIX: &str = "nag.assignments.kube-valet.io/";
const PROTECTED: &str = "nags.kube-valet.io/protected";
/// The annotation that lists the groups whose labels Berth has put on a node, and so may remove.
const MANAGED_GROUPS: &str = "berth.dev/node-groups";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Assignment {
    name: String,
    mode: String,
    taint_effect: Option<String>,
    num_desired: usize,
    percent_desired: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    target_labels: Labels,
    assignments: Vec<Assignment>,
    default_assignment: Option<Assignment>,
}

pub struct NodeGroup {
    pub name: String,
    /// A group whose spec cannot be parsed leaves its nodes unchanged.
    spec: Result<Spec, String>,
}

impl NodeGroup {
    pub fn read(name: &str, spec: &Value) -> Self {
        let spec = Option::<Spec>::deserialize(spec).map(Option::unwrap_or_default);
        Self { name: name.to_owned(), spec: spec.map_err(|error| format!("spec: {error}")) }
    }

    fn key(&self) -> String {
        format!("{LABEL_PREFIX}{}", self.name)
    }

    /// The assignment of each node. A node keeps its assignment unless the assignment has shrunk.
    fn assign(&self, nodes: &[&Value]) -> Vec<Option<&Assignment>> {
        let mut assigned = vec![None; nodes.len()];
        let key = self.key();
        let Ok(spec) = &self.spec else { return assigned };
        let label = |at: usize, key: &str| nodes[at]["metadata"]["labels"][key].as_str();
        let is_member = |at: &usize| {
            label(*at, PROTECTED) != Some("true")
                && spec.target_labels.iter().all(|(key, value)| label(*at, key) == Some(value))
        };
        let members: Vec<usize> = (0..nodes.len()).filter(is_member).collect();
        let mut left = members.len();
        let wanted = |assignment: &Assignment| {
            let count = assignment
                .num_desired
                .max(members.len() * assignment.percent_desired.min(100) / 100)
                .min(left);
            left -= count;
            count
        };
        let mut wanted: Vec<usize> = spec.assignments.iter().map(wanted).collect();
        for only_current in [true, false] {
            for (assignment, wanted) in spec.assignments.iter().zip(&mut wanted) {
                for &at in &members {
                    if *wanted > 0
                        && assigned[at].is_none()
                        && (!only_current || label(at, &key) == Some(&assignment.name))
                    {
                        assigned[at] = Some(assignment);
                        *wanted -= 1;
                    }
                }
            }
        }
        for at in members {
            assigned[at] = assigned[at].or(spec.default_assignment.as_ref());
        }
        assigned
    }

    pub fn status(&self, nodes: &[&Value]) -> Value {
        let mut counts = BTreeMap::<&str, usize>::new();
        for assignment in self.assign(nodes).into_iter().flatten() {
            *counts.entry(&assignment.name).or_default() += 1;
        }
        match &self.spec {
            Ok(_) => json!({"nodes": counts.values().sum::<usize>(), "assignments": counts}),
            Err(why) => json!({"refused": why}),
        }
    }
}

/// The merge patch that each node needs, if any.
pub fn node_patches(groups: &[NodeGroup], nodes: &[&Value]) -> Vec<Option<Value>> {
    let assigned: Vec<_> = groups.iter().map(|group| group.assign(nodes)).collect();
    let patch = |(at, node): (usize, &&Value)| {
        node_patch(
            node,
            groups.iter().zip(&assigned).map(|(group, assigned)| (group, assigned[at])),
        )
    };
    nodes.iter().enumerate().map(patch).collect()
}

/// `groups` pairs every group with the assignment that the group gives `node`.
fn node_patch<'a>(
    node: &'a Value,
    groups: impl Iterator<Item = (&'a NodeGroup, Option<&'a Assignment>)>,
) -> Option<Value> {
    let annotation = node["metadata"]["annotations"][MANAGED_GROUPS].as_str();
    let managed_before = || annotation.into_iter().flat_map(|names| names.split(','));
    // A group that maps to `None` loses its label and taint.
    let mut desired: BTreeMap<&str, Option<&Assignment>> =
        managed_before().map(|name| (name, None)).collect();
    let mut managed = BTreeSet::new();
    for (group, assignment) in groups {
        let name = group.name.as_str();
        let was_listed = desired.remove(name).is_some();
        if group.spec.is_err() {
            if was_listed {
                managed.insert(name);
            }
        } else if assignment.is_some() || managed_before().any(|managed| managed == name) {
            desired.insert(name, assignment);
        }
    }

    let taints_before = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    let mut taints = taints_before.clone();
    let mut labels = serde_json::Map::new();
    for (group, assignment) in desired {
        let key = format!("{LABEL_PREFIX}{group}");
        set_taint(&mut taints, &key, assignment);
        if assignment.is_some() {
            managed.insert(group);
        }
        let value = json!(assignment.map(|assignment| &assignment.name));
        if node["metadata"]["labels"][&key] != value {
            labels.insert(key, value);
        }
    }
    let managed = Some(Vec::from_iter(managed).join(",")).filter(|names| !names.is_empty());
    if labels.is_empty() && taints == taints_before && managed.as_deref() == annotation {
        return None;
    }
    Some(
        json!({"metadata": {"labels": labels, "annotations": {MANAGED_GROUPS: managed}}, "spec": {"taints": taints}}),
    )
}

/// Leaves under `key` only the taint that `assignment` asks for, if any.
fn set_taint(taints: &mut Vec<Value>, key: &str, assignment: Option<&Assignment>) {
    let Some(assignment) = assignment.filter(|assignment| assignment.mode == "LabelAndTaint")
    else {
        taints.retain(|taint| taint["key"] != key);
        return;
    };
    let effect = assignment.taint_effect.as_deref().unwrap_or("NoSchedule");
    let wanted = json!({"key": key, "value": assignment.name, "effect": effect});
    let is_wanted = |taint: &Value| {
        ["key", "value", "effect"].iter().all(|field| taint[field] == wanted[field])
    };
    taints.retain(|taint| taint["key"] != key || is_wanted(taint));
    if !taints.iter().any(is_wanted) {
        taints.push(wanted);
    }
}
