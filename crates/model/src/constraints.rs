//! Which nodes a pod accepts and prefers, by the same rules as kube-scheduler.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::accounts::RunsAs;
use crate::labels::{Labels, compare_numbers};
use crate::node::NodeSpec;
use crate::taint::{Taint, TaintEffect, Toleration};
use crate::{is_default, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

impl Requirement {
    pub fn accepts(&self, value: Option<&String>) -> bool {
        let listed = || value.is_some_and(|value| self.values.contains(value));
        let against_bound = || compare_numbers(value?, self.values.first()?);
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
            Operator::Gt => against_bound().is_some_and(|order| order.is_gt()),
            Operator::Lt => against_bound().is_some_and(|order| order.is_lt()),
        }
    }
}

impl std::fmt::Display for Requirement {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const SHOWN: usize = 6;
        write!(f, "{} {:?}", self.key, self.operator)?;
        if self.values.is_empty() {
            return Ok(());
        }
        let more = if self.values.len() > SHOWN { ", ..." } else { "" };
        write!(f, " [{}{more}]", self.values[..self.values.len().min(SHOWN)].join(", "))
    }
}

/// All of a term's requirements must be met, and an empty term matches nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSelectorTerm {
    pub on_labels: Vec<Requirement>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub on_name: Vec<Requirement>,
}

impl NodeSelectorTerm {
    /// With no terms, every node matches.
    pub fn any_matches(terms: &[Self], node: &NodeSpec) -> bool {
        terms.is_empty() || terms.iter().any(|term| term.matches(node))
    }

    fn matches(&self, node: &NodeSpec) -> bool {
        !(self.on_labels.is_empty() && self.on_name.is_empty())
            && self.on_name.iter().all(|wanted| wanted.accepts(Some(&node.name)))
            && self.on_labels.iter().all(|wanted| wanted.accepts(node.labels.get(&wanted.key)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Constraints {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub selector: Labels,
    /// Required node affinity: one term must match, unless there are none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub required: Vec<NodeSelectorTerm>,
    /// Preferred node affinity, with each term's weight.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preferred: Vec<(u32, NodeSelectorTerm)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// For each of the pod's volumes, the nodes that can reach the volume.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<Vec<NodeSelectorTerm>>,
    /// For each shared ResourceClaim that is allocated, the nodes that can reach its devices.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<Vec<NodeSelectorTerm>>,
    #[serde(skip_serializing_if = "is_default")]
    pub flavors: FlavorConstraints,
    #[serde(skip_serializing_if = "is_default")]
    pub models: Models,
    #[serde(skip_serializing_if = "is_default", rename = "realm")]
    pub platform: Platform,
    /// Set if the pod has plain processes that not every agent can run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runs_as: Option<RunsAs>,
    /// The name of the advance reservation that the pod must run in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advance_reservation: Option<String>,
    /// The nodes that the pod's resource plugins rule out, once the plugins have answered.
    #[serde(skip)]
    pub plugin_excluded_nodes: Option<BTreeSet<String>>,
}

/// What the flavors of a pod's queue add to its constraints.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct FlavorConstraints {
    /// Of each list, the node must have all the labels of one entry.
    pub choices: BTreeSet<Vec<Labels>>,
    pub tolerations: BTreeSet<Toleration>,
}

/// Who runs a pod. A kubelet runs only its cluster's pods, and nobody else can run such pods.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub enum Platform {
    #[default]
    Plain,
    Kubernetes,
    /// For a hypothetical pod, which is never run.
    Either,
}

/// Parts of the names of GPU models, in lower case.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Models {
    /// The model must match one of these, unless there are none.
    pub wanted: Vec<String>,
    pub refused: Vec<String>,
}

impl Models {
    /// A part does not match where a digit follows it, so `h20` does not select an H200.
    pub fn accept(&self, model: &str) -> bool {
        let is_named = |part: &String| {
            let model = model.to_lowercase();
            let is_whole =
                |offset: usize| !model[offset..].starts_with(|c: char| c.is_ascii_digit());
            model.match_indices(part).any(|(offset, _)| is_whole(offset + part.len()))
        };
        (self.wanted.is_empty() || self.wanted.iter().any(is_named))
            && !self.refused.iter().any(is_named)
    }
}

/// How well an acceptable node suits a pod. The lowest wins, ahead of any packing cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Preference {
    soft_taints: u32,
    affinity: Reverse<u32>,
}

/// Why a pod does not accept a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mismatch {
    Platform,
    Selector,
    Affinity,
    Flavor,
    Model,
    Volume,
    ResourceClaim,
    NoRoot,
    NoAccount,
    NotReady,
    Cordoned,
    Taint(Box<Taint>),
    Plugin,
}

fn has_all(node: &NodeSpec, labels: &Labels) -> bool {
    labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
}

impl Constraints {
    pub fn check(&self, node: &NodeSpec) -> Result<Preference, Mismatch> {
        if !self.matches_platform(node) {
            return Err(Mismatch::Platform);
        }
        self.select(node)?;
        if !self
            .flavors
            .choices
            .iter()
            .all(|choices| choices.iter().any(|labels| has_all(node, labels)))
        {
            return Err(Mismatch::Flavor);
        }
        if !self.models.accept(node.gpu_model()) {
            return Err(Mismatch::Model);
        }
        if !self.volumes.iter().all(|terms| NodeSelectorTerm::any_matches(terms, node)) {
            return Err(Mismatch::Volume);
        }
        if !self.claims.iter().all(|terms| NodeSelectorTerm::any_matches(terms, node)) {
            return Err(Mismatch::ResourceClaim);
        }
        if let Some(runs_as) = &self.runs_as {
            if node.accounts.lacks_root_for(runs_as) {
                return Err(Mismatch::NoRoot);
            }
            if node.accounts.lacks_account_of(runs_as) {
                return Err(Mismatch::NoAccount);
            }
        }
        if node.is_not_ready {
            return Err(Mismatch::NotReady);
        }
        if node.cordoned && !self.tolerates(names::CORDON_TAINT, "", TaintEffect::NoSchedule) {
            return Err(Mismatch::Cordoned);
        }
        let mut soft_taints = 0;
        for taint in node.taints.iter().filter(|t| !self.tolerates(&t.key, &t.value, t.effect)) {
            match taint.effect {
                TaintEffect::PreferNoSchedule => soft_taints += 1,
                _ => return Err(Mismatch::Taint(Box::new(taint.clone()))),
            }
        }
        if self.plugin_excluded_nodes.as_ref().is_some_and(|nodes| nodes.contains(&node.name)) {
            return Err(Mismatch::Plugin);
        }
        let matching = self.preferred.iter().filter(|(_, term)| term.matches(node));
        Ok(Preference { soft_taints, affinity: Reverse(matching.map(|(weight, _)| weight).sum()) })
    }

    pub fn matches_platform(&self, node: &NodeSpec) -> bool {
        self.platform == Platform::Either
            || (self.platform == Platform::Kubernetes) == node.is_mirrored()
    }

    /// Checks only the node selector and the required node affinity.
    pub fn select(&self, node: &NodeSpec) -> Result<(), Mismatch> {
        if !has_all(node, &self.selector) {
            return Err(Mismatch::Selector);
        }
        NodeSelectorTerm::any_matches(&self.required, node).then_some(()).ok_or(Mismatch::Affinity)
    }

    pub fn tolerates_taints_of(&self, node: &NodeSpec) -> bool {
        node.taints.iter().all(|Taint { key, value, effect }| {
            *effect == TaintEffect::PreferNoSchedule || self.tolerates(key, value, *effect)
        })
    }

    fn tolerates(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        let mut tolerations = self.tolerations.iter().chain(&self.flavors.tolerations);
        key != names::MAINTENANCE_TAINT
            && tolerations.any(|toleration| toleration.tolerates(key, value, effect))
    }
}
