//! The cluster's pods as one pod sees them, judged as kube-scheduler judges them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use berth_model::changes::NodeState;
use berth_model::constraints::Constraints;
use berth_model::inter_pod::{InterPodRules, PodAffinityTerm, PodAttributes, Spread, selects};
use berth_model::node::NodeSpec;
use berth_model::shape::Shape;
use berth_model::HashMap;

use super::volumes::{Attached, Supplies};

static NO_MANNERS: LazyLock<InterPodRules> = LazyLock::new(InterPodRules::default);

pub fn manners_of(pod: &PodAttributes) -> &InterPodRules {
    pod.inter_pod.as_deref().unwrap_or(&NO_MANNERS)
}

/// How well a node suits the pod's wishes. The lowest wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Standing {
    leaning: Reverse<i64>,
    crowding: i64,
}

/// Why a node will not do. The numbers are positions in the pod's [`InterPodRules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Objection {
    Port,
    Disk,
    SoleClaim,
    AttachLimit,
    NoVolume(usize),
    Unlabelled(usize),
    Skew(usize),
    Alone(usize),
    Shuns,
    Shunned,
}

impl Objection {
    /// Whether it holds for a node's whole domain, and placing other pods could lift it.
    pub fn may_pass(self) -> bool {
        matches!(self, Self::Skew(_) | Self::Alone(_) | Self::Unlabelled(_))
    }

    /// To follow a number of nodes.
    pub fn describe(self, pod: &PodAttributes) -> String {
        let own = manners_of(pod);
        match self {
            Self::Port => {
                let ports =
                    own.ports.iter().take(4).map(|at| format!("{}/{}", at.number, at.protocol));
                format!("where its host port is taken ({})", ports.collect::<Vec<_>>().join(", "))
            }
            Self::Disk => "where another pod has its disk".to_owned(),
            Self::SoleClaim => "while another pod uses its ReadWriteOncePod claim".to_owned(),
            Self::AttachLimit => "at the limit of attached volumes".to_owned(),
            Self::NoVolume(at) => {
                format!("with no volume for claim {}", own.storage.unbound[at].claim)
            }
            Self::Unlabelled(at) => {
                format!(
                    "without the label {} (topologySpreadConstraints)",
                    own.spreads[at].topology
                )
            }
            Self::Skew(at) => {
                let Spread { topology, max_skew, .. } = &own.spreads[at];
                format!(
                    "where it would pass maxSkew {max_skew} over {topology} (topologySpreadConstraints)"
                )
            }
            Self::Alone(at) => {
                format!(
                    "with no pod that it needs in their {} (podAffinity)",
                    own.seeks[at].topology
                )
            }
            Self::Shuns => "beside a pod that it avoids (podAntiAffinity)".to_owned(),
            Self::Shunned => "beside a pod that avoids it (that pod's podAntiAffinity)".to_owned(),
        }
    }
}

/// Sums by a node label's key, and then by its value.
#[derive(Clone, Default)]
struct Tally(BTreeMap<String, HashMap<String, i64>>);

impl Tally {
    fn add(&mut self, key: &str, node: &NodeSpec, amount: i64) {
        if let Some(value) = node.labels.get(key) {
            *self.0.entry(key.to_owned()).or_default().entry(value.clone()).or_default() += amount;
        }
    }

    fn of(&self, key: &str, node: &NodeSpec) -> i64 {
        let sum = || self.0.get(key)?.get(node.labels.get(key)?);
        sum().copied().unwrap_or(0)
    }

    fn around(&self, node: &NodeSpec) -> i64 {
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

#[derive(Clone)]
pub struct Outlook {
    pub attributes: Arc<PodAttributes>,
    constraints: Arc<Constraints>,
    /// By node, the pods with a port of its own.
    port_holders: HashMap<String, i64>,
    sought: Tally,
    sought_anywhere: i64,
    shuns: Tally,
    shunned: Tally,
    leaning: Tally,
    domains: Vec<Domains>,
    attached: Attached,
}

impl Outlook {
    pub fn new(member: &Shape, nodes: &[NodeState]) -> Self {
        let mut outlook = Self {
            attributes: member.attributes.clone(),
            constraints: member.constraints.clone(),
            port_holders: HashMap::default(),
            sought: Tally::default(),
            sought_anywhere: 0,
            shuns: Tally::default(),
            shunned: Tally::default(),
            leaning: Tally::default(),
            domains: Vec::new(),
            attached: Attached::default(),
        };
        for spread in &manners_of(&member.attributes).spreads {
            let domains = nodes.iter().filter_map(|node| outlook.domain_of(spread, &node.spec));
            let pods: HashMap<String, i64> = domains.map(|domain| (domain.clone(), 0)).collect();
            outlook.domains.push(Domains { sizes: [(0, pods.len())].into(), pods });
        }
        outlook
    }

    /// Of the pods' labels, only those that are `selected` are compared.
    pub fn is_of(&self, member: &Shape, selected: &[String]) -> bool {
        let (known, other) = (&*self.attributes, &*member.attributes);
        known.namespace == other.namespace
            && selected.iter().all(|key| known.labels.get(key) == other.labels.get(key))
            && known.inter_pod == other.inter_pod
            && self.constraints == member.constraints
    }

    pub fn has_sought_pods(&self) -> bool {
        self.sought_anywhere > 0
    }

    /// Whether its required affinity can be met nowhere, until another pod starts.
    pub fn lacks_sought_pods(&self) -> bool {
        let mut seeks = manners_of(&self.attributes).seeks.iter();
        !self.has_sought_pods() && !seeks.all(|term| term.include(&self.attributes))
    }

    /// The node labels by which a node can rise or fall in its regard as pods are added. By any other,
    /// a node can only be ruled out for good.
    pub fn domain_labels(&self) -> BTreeSet<&str> {
        let rules = manners_of(&self.attributes);
        let terms = rules.seeks.iter().chain(rules.leanings.iter().map(|(_, term)| term));
        let keys = terms
            .map(|term| &term.topology)
            .chain(rules.spreads.iter().map(|spread| &spread.topology));
        keys.chain(self.leaning.0.keys()).map(String::as_str).collect()
    }

    /// `None` for a node whose pods do not count.
    fn domain_of<'n>(&self, spread: &Spread, node: &'n NodeSpec) -> Option<&'n String> {
        let mut alike =
            manners_of(&self.attributes).spreads.iter().filter(|own| own.is_hard == spread.is_hard);
        let counts = self.constraints.matches_platform(node)
            && alike.all(|own| node.labels.contains_key(&own.topology))
            && (!spread.honors_node_affinity || self.constraints.select(node).is_ok())
            && (!spread.honors_taints || self.constraints.tolerates_taints_of(node));
        node.labels.get(&spread.topology).filter(|_| counts)
    }

    /// An empty selector counts no pod, though it matches all.
    fn spreads_with(&self, spread: &Spread, other: &PodAttributes) -> bool {
        other.namespace == self.attributes.namespace
            && spread.selector.as_ref().is_some_and(|all| !all.is_empty())
            && selects(&spread.selector, &other.labels)
    }

    /// False only if counting such a pod changes nothing.
    pub fn minds(&self, other: &PodAttributes) -> bool {
        let own = manners_of(&self.attributes);
        let mut peers =
            own.seeks.iter().chain(&own.shuns).chain(own.leanings.iter().map(|(_, at)| at));
        other.inter_pod.is_some()
            || peers.any(|peers| peers.include(other))
            || own.spreads.iter().any(|spread| self.spreads_with(spread, other))
    }

    /// Only its ports and anti-affinity.
    pub fn count_conflicts(&mut self, other: &PodAttributes, node: &NodeSpec, pods: i64) {
        let attributes = self.attributes.clone();
        let our_rules = manners_of(&attributes);
        let their_rules = manners_of(other);
        if our_rules
            .ports
            .iter()
            .any(|port| their_rules.ports.iter().any(|other| port.clashes(other)))
        {
            *self.port_holders.entry(node.name.clone()).or_default() += pods;
        }
        for peers in our_rules.shuns.iter().filter(|peers| peers.include(other)) {
            self.shuns.add(&peers.topology, node, pods);
        }
        for peers in their_rules.shuns.iter().filter(|peers| peers.include(&attributes)) {
            self.shunned.add(&peers.topology, node, pods);
        }
    }

    pub fn count(&mut self, other: &PodAttributes, node: &NodeSpec, pods: i64, is_leaving: bool) {
        let attributes = self.attributes.clone();
        let our_rules = manners_of(&attributes);
        let their_rules = manners_of(other);
        self.count_conflicts(other, node, pods);
        // A pod is sought only if it matches every term.
        if our_rules.seeks.iter().all(|peers| peers.include(other)) {
            for PodAffinityTerm { topology, .. } in &our_rules.seeks {
                self.sought.add(topology, node, pods);
                self.sought_anywhere += pods * i64::from(node.labels.contains_key(topology));
            }
        }
        for (leanings, toward) in [(&our_rules.leanings, other), (&their_rules.leanings, &attributes)]
        {
            for (weight, peers) in leanings.iter().filter(|(_, peers)| peers.include(toward)) {
                self.leaning.add(&peers.topology, node, i64::from(*weight) * pods);
            }
        }
        for (at, spread) in our_rules.spreads.iter().enumerate() {
            if !is_leaving
                && self.spreads_with(spread, other)
                && let Some(domain) = self.domain_of(spread, node)
            {
                self.domains[at].add(domain, pods);
            }
        }
        self.attached.count(&our_rules.storage, &their_rules.storage, node, pods);
    }

    pub fn judge(&self, node: &NodeSpec, supplies: &Supplies) -> Result<Standing, Objection> {
        let own = manners_of(&self.attributes);
        if self.port_holders.get(&node.name).is_some_and(|pods| *pods > 0) {
            return Err(Objection::Port);
        }
        self.attached.judge(&own.storage, node)?;
        supplies.judge(&own.storage, node)?;
        let crowding = self.judge_spread(node)?;
        // The first of a set of pods that seek each other may go anywhere.
        let is_first = self.sought_anywhere == 0
            && own.seeks.iter().all(|peers| peers.include(&self.attributes));
        let is_met = |PodAffinityTerm { topology, .. }: &PodAffinityTerm| {
            node.labels.contains_key(topology) && (is_first || self.sought.of(topology, node) > 0)
        };
        match own.seeks.iter().position(|peers| !is_met(peers)) {
            Some(at) => Err(Objection::Alone(at)),
            None if self.shuns.around(node) > 0 => Err(Objection::Shuns),
            None if self.shunned.around(node) > 0 => Err(Objection::Shunned),
            None => Ok(Standing { leaning: Reverse(self.leaning.around(node)), crowding }),
        }
    }

    /// Gives how many pods the soft constraints find around the node.
    fn judge_spread(&self, node: &NodeSpec) -> Result<i64, Objection> {
        const UNLABELLED: i64 = 1 << 32;
        let (spreads, mut crowding) = (&manners_of(&self.attributes).spreads, 0);
        for (at, (spread, domains)) in spreads.iter().zip(&self.domains).enumerate() {
            let pods = node
                .labels
                .get(&spread.topology)
                .map(|own| domains.pods.get(own).map_or(0, |n| *n));
            if !spread.is_hard {
                crowding += pods.unwrap_or(UNLABELLED);
                continue;
            }
            let least =
                domains.sizes.keys().next().filter(|_| domains.pods.len() >= spread.min_domains);
            let itself = i64::from(selects(&spread.selector, &self.attributes.labels));
            if pods.ok_or(Objection::Unlabelled(at))? + itself - least.unwrap_or(&0)
                > spread.max_skew
            {
                return Err(Objection::Skew(at));
            }
        }
        Ok(crowding)
    }
}
