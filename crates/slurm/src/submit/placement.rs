//! Which nodes a job may have, and how many it needs where its flags leave that open.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use berth_model::constraints::Models;
use berth_model::{HashSet, names};
use serde_json::{Map, Value, json};

use super::layout::{NodeShare, QueueDefaults};
use super::options::Options;
use crate::cluster::Node;
use crate::details::Memory;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

impl Options {
    /// Whether the job cannot be described without a look at the nodes.
    pub fn needs_nodes(&self) -> bool {
        self.has("exclusive")
            || self.memory == Some(Memory::PerNode(0))
            || !(self.node_list.is_empty() && self.exclude.is_empty() && self.constraint.is_empty())
    }

    /// The nodes that the job may have, of those that its partition has.
    pub fn candidates(
        &self,
        mut nodes: Vec<Node>,
        of_partition: Option<HashSet<String>>,
    ) -> anyhow::Result<Vec<Node>> {
        let known: HashSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
        if let Some(unknown) =
            self.node_list.iter().chain(&self.exclude).find(|name| !known.contains(name.as_str()))
        {
            anyhow::bail!("Invalid node name specified: there is no node {unknown:?}");
        }
        for feature in self.constraint.iter().flatten() {
            ensure!(
                nodes.iter().any(|node| node.has_feature(feature)),
                "Invalid feature specification: no node has the label {feature:?}"
            );
        }
        let models = Models {
            wanted: self.gpu_model().map(model_name).into_iter().collect(),
            ..Models::default()
        };
        let excluded: HashSet<&String> = self.exclude.iter().collect();
        let has_features = |node: &Node| {
            self.constraint.is_empty()
                || self
                    .constraint
                    .iter()
                    .any(|all| all.iter().all(|feature| node.has_feature(feature)))
        };
        let is_fully_listed = self.node_count().unwrap_or(1) as usize <= self.node_list.len();
        nodes.retain(|node| {
            node.labels.contains_key(names::RUNS_PROCESSES_LABEL)
                && of_partition.as_ref().is_none_or(|names| names.contains(&node.name))
                && !excluded.contains(&node.name)
                && (!is_fully_listed || self.node_list.contains(&node.name))
                && models.accept(node.model())
                && has_features(node)
        });
        Ok(nodes)
    }

    /// On the fewest of `candidates` that hold the job.
    pub fn fitted_layout(
        &self,
        candidates: &[Node],
        defaults: QueueDefaults,
    ) -> anyhow::Result<Vec<NodeShare>> {
        let least = self.node_count().unwrap_or(self.node_list.len().max(1) as u32);
        let most =
            self.node_count().unwrap_or(self.most_nodes().min(candidates.len() as u32).max(least));
        let holders = |layout: &[NodeShare]| {
            Vec::from_iter(candidates.iter().filter(|node| node.size.holds(layout[0].amounts)))
        };
        let mut layouts = (least..=most).filter_map(|count| self.layout(count, defaults).ok());
        let Some(mut layout) = layouts.find(|layout| holders(layout).len() >= layout.len()) else {
            // The gateway then says what is short.
            return self.layout(least, defaults);
        };

        // The whole of a node is that of the smallest that it may get.
        let holders = holders(&layout);
        let smallest = |amount: fn(&Node) -> u64| {
            holders.iter().map(|node| amount(node)).min().context("there is no node")
        };
        for NodeShare { amounts, .. } in &mut layout {
            if self.has("exclusive") {
                amounts.cpus = smallest(|node| node.size.cpus)?;
                amounts.gpu_milli = smallest(|node| node.size.gpu_milli)?;
            }
            if self.memory == Some(Memory::PerNode(0)) {
                amounts.memory_mib = smallest(|node| node.size.memory_mib)?;
            }
        }
        Ok(layout)
    }

    /// As in a pod's spec.
    pub fn affinity(&self, of_partition: Option<&HashSet<String>>) -> Option<Map<String, Value>> {
        let requirement = |feature: &String| match feature.split_once('=') {
            Some((key, value)) => json!({"key": key, "operator": "In", "values": [value]}),
            None => json!({"key": feature, "operator": "Exists"}),
        };
        let by_name = |operator: &str, nodes: Value| json!({"key": names::HOSTNAME_LABEL, "operator": operator, "values": nodes});
        let excluded = (!self.exclude.is_empty()).then(|| by_name("NotIn", json!(self.exclude)));
        let allowed = of_partition.map(|nodes| by_name("In", json!(BTreeSet::from_iter(nodes))));
        let by_names = Vec::from_iter(excluded.into_iter().chain(allowed));
        let term = |features: &Vec<String>| json!({"matchExpressions": Vec::from_iter(features.iter().map(requirement).chain(by_names.clone()))});
        let mut terms = Vec::from_iter(self.constraint.iter().map(term));
        if terms.is_empty() && !by_names.is_empty() {
            terms.push(term(&Vec::new()));
        }

        let mut affinity = Map::new();
        if !terms.is_empty() {
            affinity.insert("nodeAffinity".into(), json!({REQUIRED: {"nodeSelectorTerms": terms}}));
        }
        if self.has("exclusive") {
            let every_pod = json!({"topologyKey": names::HOSTNAME_LABEL, "labelSelector": {}, "namespaceSelector": {}});
            affinity.insert("podAntiAffinity".into(), json!({REQUIRED: [every_pod]}));
        }
        Some(affinity).filter(|affinity| !affinity.is_empty())
    }
}

/// A GPU's type as a part of Berth's name for its model: `rtx_3090` is in `NVIDIA-GeForce-RTX-3090`.
pub fn model_name(gres_type: &str) -> String {
    gres_type.to_lowercase().replace('_', "-")
}
