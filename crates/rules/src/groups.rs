//! Node assignment groups, which label and taint nodes so that rules can select them.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::labels::Labels;
use serde::Deserialize;
use serde_json::{Value, json};

const LABEL_PREFIX: &str = "nag.assignments.kube-valet.io/";
const PROTECTED: &str = "nags.kube-valet.io/protected";
/// The groups whose labels Berth has put on a node, and so may take off.
const MARK: &str = "berth.dev/node-groups";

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
    /// One that cannot be read leaves its nodes as they are.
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

    /// For each node. A node keeps its assignment for as long as that wants as many.
    fn assign(&self, nodes: &[&Value]) -> Vec<Option<&Assignment>> {
        let (mut assigned, key) = (vec![None; nodes.len()], self.key());
        let Ok(spec) = &self.spec else { return assigned };
        let label = |at: usize, key: &str| nodes[at]["metadata"]["labels"][key].as_str();
        let is_member = |at: &usize| {
            label(*at, PROTECTED) != Some("true")
                && spec.target_labels.iter().all(|(key, value)| label(*at, key) == Some(value))
        };
        let members: Vec<usize> = (0..nodes.len()).filter(is_member).collect();
        let mut left = members.len();
        let wanted = |own: &Assignment| {
            let count =
                own.num_desired.max(members.len() * own.percent_desired.min(100) / 100).min(left);
            left -= count;
            count
        };
        let mut wanted: Vec<usize> = spec.assignments.iter().map(wanted).collect();
        for only_keepers in [true, false] {
            for (assignment, wanted) in spec.assignments.iter().zip(&mut wanted) {
                for &at in &members {
                    if *wanted > 0
                        && assigned[at].is_none()
                        && (!only_keepers || label(at, &key) == Some(&assignment.name))
                    {
                        (assigned[at], *wanted) = (Some(assignment), *wanted - 1);
                    }
                }
            }
        }
        members
            .into_iter()
            .for_each(|at| assigned[at] = assigned[at].or(spec.default_assignment.as_ref()));
        assigned
    }

    pub fn status(&self, nodes: &[&Value]) -> Value {
        let mut counts = BTreeMap::<&str, usize>::new();
        self.assign(nodes)
            .into_iter()
            .flatten()
            .for_each(|own| *counts.entry(&own.name).or_default() += 1);
        match &self.spec {
            Ok(_) => json!({"nodes": counts.values().sum::<usize>(), "assignments": counts}),
            Err(why) => json!({"refused": why}),
        }
    }
}

/// For each node, the merge patch that it needs, if any.
pub fn node_patches(groups: &[NodeGroup], nodes: &[&Value]) -> Vec<Option<Value>> {
    let assigned: Vec<_> = groups.iter().map(|group| group.assign(nodes)).collect();
    let patch = |(at, node): (usize, &&Value)| {
        let marked = node["metadata"]["annotations"][MARK].as_str();
        let mut due: BTreeMap<&str, Option<&Assignment>> =
            marked.into_iter().flat_map(|own| own.split(',')).map(|name| (name, None)).collect();
        let mut kept = BTreeSet::new();
        for (group, assigned) in groups.iter().zip(&assigned) {
            kept.extend(
                due.remove_entry(group.name.as_str())
                    .filter(|_| group.spec.is_err())
                    .map(|(name, _)| name),
            );
            if group.spec.is_ok()
                && (assigned[at].is_some()
                    || marked.is_some_and(|own| own.split(',').any(|name| name == group.name)))
            {
                due.insert(&group.name, assigned[at]);
            }
        }
        let before = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
        let (mut labels, mut taints) = (serde_json::Map::new(), before.clone());
        for (group, assignment) in due {
            let (key, value) =
                (format!("{LABEL_PREFIX}{group}"), json!(assignment.map(|own| &own.name)));
            let tainting = assignment.filter(|own| own.mode == "LabelAndTaint");
            let taint = tainting.map(|own| json!({"key": key, "value": own.name, "effect": own.taint_effect.as_deref().unwrap_or("NoSchedule")}));
            let is_wanted = |own: &Value| {
                taint.as_ref().is_some_and(|taint| {
                    ["key", "value", "effect"].iter().all(|field| own[field] == taint[field])
                })
            };
            taints.retain(|own| own["key"] != key.as_str() || is_wanted(own));
            taints.extend(taint.clone().filter(|_| !taints.iter().any(is_wanted)));
            kept.extend(assignment.map(|_| group));
            if node["metadata"]["labels"][&key] != value {
                labels.insert(key, value);
            }
        }
        let mark = Some(Vec::from_iter(kept).join(",")).filter(|own| !own.is_empty());
        let is_right = labels.is_empty() && taints == before && mark.as_deref() == marked;
        (!is_right).then(|| json!({"metadata": {"labels": labels, "annotations": {MARK: mark}}, "spec": {"taints": taints}}))
    };
    nodes.iter().enumerate().map(patch).collect()
}
