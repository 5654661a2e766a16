//! Inter-pod rules, and the attributes of a pod that other pods' rules can see.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::constraints::{NodeSelectorTerm, Requirement};
use crate::labels::Labels;
use crate::node::NodeSpec;
use crate::{is_default, names};

/// A label selector: every requirement must be met. `None` selects nothing.
pub type Selector = Option<Vec<Requirement>>;

pub fn selects(selector: &Selector, labels: &Labels) -> bool {
    selector
        .as_ref()
        .is_some_and(|all| all.iter().all(|wanted| wanted.accepts(labels.get(&wanted.key))))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PodAttributes {
    pub namespace: String,
    /// Without [`names::COMPLETION_INDEX`], which would give each pod of a Job a separate lane.
    #[serde(skip_serializing_if = "is_default")]
    pub labels: Labels,
    /// Without [`names::NAMESPACE_NAME_LABEL`], which `namespace` stands for.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace_labels: Labels,
    /// The pod's role in its gang.
    #[serde(skip_serializing_if = "is_default")]
    pub role: Option<String>,
    /// The name of a token. A pod of Kubernetes has none.
    #[serde(skip_serializing_if = "is_default")]
    pub submitter: Option<Arc<str>>,
    #[serde(skip_serializing_if = "is_default", rename = "guard")]
    pub disruption_budget: Option<DisruptionBudget>,
    #[serde(skip_serializing_if = "is_default", rename = "manners")]
    pub inter_pod: Option<Box<InterPodRules>>,
}

impl PodAttributes {
    /// Whether the coming or going of `other` could change where this pod is allowed to run.
    pub fn is_constrained_by(&self, other: &Self) -> bool {
        let is_repelled = other
            .inter_pod
            .iter()
            .flat_map(|other_rules| &other_rules.anti_affinity)
            .any(|term| term.matches(self));
        let Some(rules) = &self.inter_pod else { return is_repelled };
        let competes = other.inter_pod.as_ref().is_some_and(|other_rules| {
            rules.ports.iter().any(|port| other_rules.ports.iter().any(|taken| port.clashes(taken)))
                || !(is_default(&rules.storage) || is_default(&other_rules.storage))
        });
        let spreads_with = |spread: &Spread| {
            spread.is_hard
                && other.namespace == self.namespace
                && selects(&spread.selector, &other.labels)
        };
        is_repelled
            || competes
            || rules.affinity.iter().chain(&rules.anti_affinity).any(|term| term.matches(other))
            || rules.spreads.iter().any(spreads_with)
    }
}

/// The attributes of placed pods that have changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChangedPods {
    listed: Vec<Arc<PodAttributes>>,
    /// Some changed pods are not listed, and could be any pod.
    is_partial: bool,
}

impl ChangedPods {
    /// The list is written to the journal, and tested against every pod that waits for other pods.
    const LISTED_MAX: usize = 256;

    pub fn add(&mut self, pod: &Arc<PodAttributes>) {
        if self.is_partial || self.listed.contains(pod) {
            return;
        }
        if self.listed.len() < Self::LISTED_MAX {
            self.listed.push(pod.clone());
        } else {
            *self = Self { listed: Vec::new(), is_partial: true };
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.is_partial |= other.is_partial;
        for pod in &other.listed {
            self.add(pod);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && !self.is_partial
    }

    /// Whether these changes could alter where `pod` may run.
    pub fn may_affect(&self, pod: &PodAttributes) -> bool {
        self.is_partial || self.listed.iter().any(|other| pod.is_constrained_by(other))
    }
}

/// The disruption budget that covers a running pod.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DisruptionBudget {
    pub budget: String,
    /// How many of the budget's pods may be evicted now.
    pub allowed: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct InterPodRules {
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    /// Required pod affinity.
    #[serde(skip_serializing_if = "is_default", rename = "seeks")]
    pub affinity: Vec<PodAffinityTerm>,
    /// Required pod anti-affinity.
    #[serde(skip_serializing_if = "is_default", rename = "shuns")]
    pub anti_affinity: Vec<PodAffinityTerm>,
    /// Preferred affinity, and preferred anti-affinity with negative weights.
    #[serde(skip_serializing_if = "is_default", rename = "leanings")]
    pub preferred: Vec<(i32, PodAffinityTerm)>,
    #[serde(skip_serializing_if = "is_default")]
    pub spreads: Vec<Spread>,
    #[serde(skip_serializing_if = "is_default")]
    pub storage: Storage,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Port {
    pub protocol: String,
    pub number: i32,
    /// `None` for every address.
    pub address: Option<String>,
}

impl Port {
    pub fn clashes(&self, other: &Self) -> bool {
        (self.number, &self.protocol) == (other.number, &other.protocol)
            && self.address.as_ref().zip(other.address.as_ref()).is_none_or(|(a, b)| a == b)
    }
}

/// A set of pods, and the node label whose value defines "near" them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PodAffinityTerm {
    pub selector: Selector,
    pub namespaces: Vec<String>,
    pub namespace_selector: Selector,
    pub topology: String,
}

impl PodAffinityTerm {
    pub fn matches(&self, pod: &PodAttributes) -> bool {
        let is_met = |wanted: &Requirement| {
            wanted.accepts(match wanted.key.as_str() {
                names::NAMESPACE_NAME_LABEL => Some(&pod.namespace),
                key => pod.namespace_labels.get(key),
            })
        };
        (self.namespaces.contains(&pod.namespace)
            || self.namespace_selector.as_ref().is_some_and(|all| all.iter().all(is_met)))
            && selects(&self.selector, &pod.labels)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Spread {
    pub selector: Selector,
    pub topology: String,
    pub max_skew: i64,
    pub min_domains: usize,
    pub is_hard: bool,
    /// Whether only the nodes that the pod selects make up the domains.
    #[serde(rename = "heeds_affinity")]
    pub honors_node_affinity: bool,
    /// Whether only the nodes whose taints the pod tolerates make up the domains.
    #[serde(rename = "heeds_taints")]
    pub honors_taints: bool,
}

/// The volumes that a pod competes for with other pods.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Storage {
    /// (driver, volume), each counted once against a node's limit for the driver.
    #[serde(skip_serializing_if = "is_default")]
    pub attachments: Vec<(String, String)>,
    /// (disk, read-only). Pods on one node can share a disk only if all of them only read.
    #[serde(skip_serializing_if = "is_default")]
    pub disks: Vec<(String, bool)>,
    /// `ReadWriteOncePod` volume claims.
    #[serde(skip_serializing_if = "is_default", rename = "sole_claims")]
    pub exclusive_claims: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub unbound: Vec<UnboundClaim>,
}

/// A volume claim that is bound once its first pod has a node. Empty terms mean any node.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UnboundClaim {
    /// `NAMESPACE/NAME`.
    pub claim: String,
    /// The volumes that could be bound, smallest first.
    pub volumes: Vec<(String, Vec<NodeSelectorTerm>)>,
    /// Where a new volume could be provisioned.
    pub provision: Option<Vec<NodeSelectorTerm>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSource<'a> {
    Volume(&'a str, &'a [NodeSelectorTerm]),
    Provision,
}

impl UnboundClaim {
    pub fn source_on(
        &self,
        node: &NodeSpec,
        is_taken: impl Fn(&str) -> bool,
    ) -> Option<VolumeSource<'_>> {
        let mut free = self.volumes.iter().filter(|(name, _)| !is_taken(name));
        match free.find(|(_, terms)| NodeSelectorTerm::any_matches(terms, node)) {
            Some((name, terms)) => Some(VolumeSource::Volume(name, terms)),
            None => NodeSelectorTerm::any_matches(self.provision.as_ref()?, node)
                .then_some(VolumeSource::Provision),
        }
    }
}
