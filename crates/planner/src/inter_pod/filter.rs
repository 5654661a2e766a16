//! Checks nodes against one pod's inter-pod rules, as kube-scheduler does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_model::HashMap;
use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::inter_pod::{PodAffinityTerm, PodAttributes, Spread, selects};
use berth_model::node::NodeSpec;
use berth_model::shape::Shape;

use super::failure::{FilterFailure, rules_of};
use super::volumes::{AssumedVolumes, VolumeConflicts};

/// How well a node suits the pod's preferred affinity and soft spread. The lowest wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct AffinityScore {
    preferred_weights: Reverse<i64>,
    spread_count: i64,
}

/// Sums by topology key, and then by domain: a node's value for that key.
#[derive(Clone, Default)]
struct TopologyCounts(BTreeMap<String, HashMap<String, i64>>);

impl TopologyCounts {
    fn add(&mut self, key: &str, node: &NodeSpec, amount: i64) {
        if let Some(value) = node.labels.get(key) {
            *self.0.entry(key.to_owned()).or_default().entry(value.clone()).or_default() += amount;
        }
    }

    fn of(&self, key: &str, node: &NodeSpec) -> i64 {
        let sum = || self.0.get(key)?.get(node.labels.get(key)?);
        sum().copied().unwrap_or(0)
    }

    fn sum_at(&self, node: &NodeSpec) -> i64 {
        self.0.keys().map(|key| self.of(key, node)).sum()
    }
}

/// The matching pods in each domain of one spread constraint.
#[derive(Clone, Default)]
struct Domains {
    pods: HashMap<String, i64>,
    /// How many domains have each number of pods.
    sizes: BTreeMap<i64, usize>,
}

impl Domains {
    fn add(&mut self, domain: &str, amount: i64) {
        let Some(pods) = self.pods.get_mut(domain) else { return };
        self.sizes.entry(*pods).and_modify(|domains| *domains -= 1);
        *pods += amount;
        *self.sizes.entry(*pods).or_default() += 1;
        self.sizes.retain(|_, domains| *domains > 0);
    }
}

/// What the cluster's pods mean for one pod, counted ahead so that checking a node is cheap.
#[derive(Clone)]
pub struct FilterState {
    pub attributes: Arc<PodAttributes>,
    constraints: Arc<Constraints>,
    /// By node, the pods whose host ports clash with this pod's.
    port_conflicts: HashMap<String, i64>,
    /// The pods that match all of this pod's required affinity terms.
    affinity_counts: TopologyCounts,
    affinity_total: i64,
    /// The pods that this pod's anti-affinity matches.
    anti_affinity_counts: TopologyCounts,
    /// The pods whose anti-affinity matches this pod.
    existing_anti_affinity_counts: TopologyCounts,
    /// The weights of preferred terms, in both directions.
    preferred_weights: TopologyCounts,
    domains: Vec<Domains>,
    volume_conflicts: VolumeConflicts,
}

impl FilterState {
    pub fn new(member: &Shape, nodes: &[NodeState]) -> Self {
        let mut filter = Self {
            attributes: member.attributes.clone(),
            constraints: member.constraints.clone(),
            port_conflicts: HashMap::default(),
            affinity_counts: TopologyCounts::default(),
            affinity_total: 0,
            anti_affinity_counts: TopologyCounts::default(),
            existing_anti_affinity_counts: TopologyCounts::default(),
            preferred_weights: TopologyCounts::default(),
            domains: Vec::new(),
            volume_conflicts: VolumeConflicts::default(),
        };
        for spread in &rules_of(&member.attributes).spreads {
            let domains = nodes.iter().filter_map(|node| filter.domain_of(spread, &node.spec));
            let pods: HashMap<String, i64> = domains.map(|domain| (domain.clone(), 0)).collect();
            filter.domains.push(Domains { sizes: [(0, pods.len())].into(), pods });
        }
        filter
    }

    /// Whether `member` can share this filter. Only the `selected` pod labels are compared.
    pub fn is_of(&self, member: &Shape, selected: &[String]) -> bool {
        let known = &*self.attributes;
        let other = &*member.attributes;
        known.namespace == other.namespace
            && selected.iter().all(|key| known.labels.get(key) == other.labels.get(key))
            && known.inter_pod == other.inter_pod
            && self.constraints == member.constraints
    }

    pub fn has_affinity_targets(&self) -> bool {
        self.affinity_total > 0
    }

    /// Whether the required affinity can be met nowhere until another pod starts.
    pub fn lacks_affinity_targets(&self) -> bool {
        let mut affinity = rules_of(&self.attributes).affinity.iter();
        !self.has_affinity_targets() && !affinity.all(|term| term.matches(&self.attributes))
    }

    /// The node labels by which a node's score can rise or fall as pods are added. By any other
    /// label, a node can only be ruled out for good.
    pub fn domain_labels(&self) -> BTreeSet<&str> {
        let rules = rules_of(&self.attributes);
        let terms = rules.affinity.iter().chain(rules.preferred.iter().map(|(_, term)| term));
        let keys = terms
            .map(|term| &term.topology)
            .chain(rules.spreads.iter().map(|spread| &spread.topology));
        keys.chain(self.preferred_weights.0.keys()).map(String::as_str).collect()
    }

    /// `None` for a node whose pods do not count.
    fn domain_of<'n>(&self, spread: &Spread, node: &'n NodeSpec) -> Option<&'n String> {
        let mut same_hardness = rules_of(&self.attributes)
            .spreads
            .iter()
            .filter(|other| other.is_hard == spread.is_hard);
        let counts = self.constraints.matches_platform(node)
            && same_hardness.all(|other| node.labels.contains_key(&other.topology))
            && (!spread.honors_node_affinity || self.constraints.select(node).is_ok())
            && (!spread.honors_taints || self.constraints.tolerates_taints_of(node));
        node.labels.get(&spread.topology).filter(|_| counts)
    }

    /// An empty selector counts no pod, though it matches all pods.
    fn spreads_with(&self, spread: &Spread, other: &PodAttributes) -> bool {
        other.namespace == self.attributes.namespace
            && spread.selector.as_ref().is_some_and(|all| !all.is_empty())
            && selects(&spread.selector, &other.labels)
    }

    /// False only if counting such a pod changes nothing.
    pub fn is_affected_by(&self, other: &PodAttributes) -> bool {
        let rules = rules_of(&self.attributes);
        let mut terms = rules
            .affinity
            .iter()
            .chain(&rules.anti_affinity)
            .chain(rules.preferred.iter().map(|(_, term)| term));
        other.inter_pod.is_some()
            || terms.any(|term| term.matches(other))
            || rules.spreads.iter().any(|spread| self.spreads_with(spread, other))
    }

    /// Counts only the ports, anti-affinity and volumes of `other`, which has yet to start.
    pub fn count_reserved(&mut self, other: &PodAttributes, node: &NodeSpec) {
        self.count_conflicts(other, node, 1);
        let ours = &rules_of(&self.attributes).storage;
        self.volume_conflicts.count_reserved(ours, &rules_of(other).storage, node);
    }

    /// Counts the ports and anti-affinity of `other`.
    fn count_conflicts(&mut self, other: &PodAttributes, node: &NodeSpec, pods: i64) {
        let attributes = self.attributes.clone();
        let our_rules = rules_of(&attributes);
        let their_rules = rules_of(other);
        if our_rules
            .ports
            .iter()
            .any(|port| their_rules.ports.iter().any(|other| port.clashes(other)))
        {
            *self.port_conflicts.entry(node.name.clone()).or_default() += pods;
        }
        for term in our_rules.anti_affinity.iter().filter(|term| term.matches(other)) {
            self.anti_affinity_counts.add(&term.topology, node, pods);
        }
        for term in their_rules.anti_affinity.iter().filter(|term| term.matches(&attributes)) {
            self.existing_anti_affinity_counts.add(&term.topology, node, pods);
        }
    }

    pub fn count(
        &mut self,
        other: &PodAttributes,
        node: &NodeSpec,
        pods: i64,
        is_terminating: bool,
    ) {
        let attributes = self.attributes.clone();
        let our_rules = rules_of(&attributes);
        let their_rules = rules_of(other);
        self.count_conflicts(other, node, pods);
        self.volume_conflicts.count(&our_rules.storage, &their_rules.storage, node, pods);
        // A pod satisfies the affinity only if it matches every term.
        if our_rules.affinity.iter().all(|term| term.matches(other)) {
            for PodAffinityTerm { topology, .. } in &our_rules.affinity {
                self.affinity_counts.add(topology, node, pods);
                self.affinity_total += pods * i64::from(node.labels.contains_key(topology));
            }
        }
        for (preferred, toward) in
            [(&our_rules.preferred, other), (&their_rules.preferred, &attributes)]
        {
            for (weight, term) in preferred.iter().filter(|(_, term)| term.matches(toward)) {
                self.preferred_weights.add(&term.topology, node, i64::from(*weight) * pods);
            }
        }
        for (position, spread) in our_rules.spreads.iter().enumerate() {
            if !is_terminating
                && self.spreads_with(spread, other)
                && let Some(domain) = self.domain_of(spread, node)
            {
                self.domains[position].add(domain, pods);
            }
        }
    }

    pub fn check(
        &self,
        node: &NodeSpec,
        assumed_volumes: &AssumedVolumes,
    ) -> Result<AffinityScore, FilterFailure> {
        let rules = rules_of(&self.attributes);
        if self.port_conflicts.get(&node.name).is_some_and(|pods| *pods > 0) {
            return Err(FilterFailure::Port);
        }
        self.volume_conflicts.check(&rules.storage, node)?;
        assumed_volumes.check(&rules.storage, node)?;
        let spread_count = self.check_spread(node)?;
        // The first of a set of pods with affinity to each other may go anywhere.
        let is_first = self.affinity_total == 0
            && rules.affinity.iter().all(|term| term.matches(&self.attributes));
        let is_met = |PodAffinityTerm { topology, .. }: &PodAffinityTerm| {
            node.labels.contains_key(topology)
                && (is_first || self.affinity_counts.of(topology, node) > 0)
        };
        match rules.affinity.iter().position(|term| !is_met(term)) {
            Some(position) => Err(FilterFailure::Affinity(position)),
            None if self.anti_affinity_counts.sum_at(node) > 0 => Err(FilterFailure::AntiAffinity),
            None if self.existing_anti_affinity_counts.sum_at(node) > 0 => {
                Err(FilterFailure::ExistingAntiAffinity)
            }
            None => Ok(AffinityScore {
                preferred_weights: Reverse(self.preferred_weights.sum_at(node)),
                spread_count,
            }),
        }
    }

    /// Returns how many pods the soft constraints count in the node's domains.
    fn check_spread(&self, node: &NodeSpec) -> Result<i64, FilterFailure> {
        const UNLABELLED: i64 = 1 << 32;
        let spreads = &rules_of(&self.attributes).spreads;
        let mut spread_count = 0;
        for (position, (spread, domains)) in spreads.iter().zip(&self.domains).enumerate() {
            let pods = node
                .labels
                .get(&spread.topology)
                .map(|domain| domains.pods.get(domain).map_or(0, |n| *n));
            if !spread.is_hard {
                spread_count += pods.unwrap_or(UNLABELLED);
                continue;
            }
            let least =
                domains.sizes.keys().next().filter(|_| domains.pods.len() >= spread.min_domains);
            let itself = i64::from(selects(&spread.selector, &self.attributes.labels));
            if pods.ok_or(FilterFailure::MissingTopologyLabel(position))? + itself
                - least.unwrap_or(&0)
                > spread.max_skew
            {
                return Err(FilterFailure::Skew(position));
            }
        }
        Ok(spread_count)
    }
}
