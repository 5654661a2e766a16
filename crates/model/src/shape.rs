//! What a pod needs from a node, without who it is.

use std::time::Duration;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::Amounts;
use crate::cards::{CardRequest, ContainerRole, WHOLE_MILLI};
use crate::changes::NodeState;
use crate::constraints::Constraints;
use crate::reason::Reason;
use crate::usage::NodeUsage;
use crate::is_default;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Shape {
    /// What the kubelet would charge, with one of `pods` and without GPUs. No amount is zero.
    pub resources: Arc<Amounts>,
    /// In the order in which the containers start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<CardRequest>,
    pub constraints: Arc<Constraints>,
    /// Set if the pod must wait whatever room there is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocker: Option<Reason>,
    #[serde(skip_serializing_if = "is_default", rename = "tenure")]
    pub preemption: PreemptionPolicy,
    /// Its CPU is cores of its own.
    #[serde(skip_serializing_if = "is_default")]
    pub pins_cpu: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub plugins: crate::plugins::PluginRequests,
    #[serde(rename = "presence")]
    pub attributes: Arc<crate::inter_pod::PodAttributes>,
}

/// A [`Shape`] without its pod's attributes. Pods with one key need the same capacity, and differ
/// at most in their labels and inter-pod rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FitKey {
    resources: Arc<Amounts>,
    cards: Vec<CardRequest>,
    constraints: Arc<Constraints>,
    blocker: Option<Reason>,
    preemption: PreemptionPolicy,
    pins_cpu: bool,
    plugins: crate::plugins::PluginRequests,
}

/// A pod's part in evictions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(default)]
pub struct PreemptionPolicy {
    /// It is never evicted.
    #[serde(skip_serializing_if = "is_default", rename = "is_fixed")]
    pub non_preemptible: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub never_preempts: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub grace_seconds: Option<u32>,
    /// How often it saves its work. Never zero.
    #[serde(skip_serializing_if = "is_default", default, with = "crate::time::as_optional_millis")]
    pub checkpoint_every: Option<Duration>,
}

impl PreemptionPolicy {
    /// The part of a run of this length that came after its last checkpoint.
    pub fn unsaved(self, ran: Duration) -> Duration {
        self.checkpoint_every.map_or(ran, |every| crate::time::remainder(ran, every))
    }

    /// How long the pod has to stop, once it is asked to.
    pub fn grace_period(self) -> Duration {
        let seconds = self.grace_seconds.unwrap_or(crate::limits::DEFAULT_GRACE_SECONDS);
        Duration::from_secs(seconds.into())
    }
}

impl Shape {
    /// On such a card, a share is charged the least that it could be anywhere.
    pub const VAST_CARD_MIB: u32 = 1_000_000_000;

    pub fn fit_key(&self) -> FitKey {
        let Self { resources, cards, constraints, blocker, preemption, pins_cpu, plugins, attributes: _ } =
            self.clone();
        FitKey { resources, cards, constraints, blocker, preemption, pins_cpu, plugins }
    }

    pub fn set_runs_as(&mut self, runs_as: Option<crate::accounts::RunsAs>) {
        Arc::make_mut(&mut self.constraints).runs_as = runs_as;
    }

    /// The pod's peak, given each container's `size`: as the kubelet sums containers.
    fn peak(&self, size: impl Fn(&CardRequest) -> i128) -> i128 {
        let (mut running, mut peak) = (0, 0);
        for ask in &self.cards {
            peak = peak.max(running + size(ask));
            running += if ask.role == ContainerRole::Init { 0 } else { size(ask) };
        }
        peak
    }

    /// Thousandths of GPU compute asked. A share that names only memory asks none.
    pub fn gpu_milli(&self) -> i128 {
        self.peak(|ask| i128::from(ask.count) * i128::from(ask.share.on(0).milli))
    }

    /// Millionths of a GPU that a quota counts, on cards with `card_mib` of memory.
    pub fn gpu_micros_on(&self, card_mib: u32) -> i128 {
        self.peak(|ask| i128::from(ask.count) * ask.share.on(card_mib).quota_micros(card_mib))
    }

    /// What a quota would count, on cards of `model` with `card_mib` of memory.
    pub fn charge_on(&self, model: &str, card_mib: u32) -> Amounts {
        let mut charge = Amounts::clone(&self.resources);
        charge.add_gpus(model, self.gpu_micros_on(card_mib));
        charge
    }

    /// Whether the pod asks for nothing less than whole cards.
    pub fn takes_whole_cards(&self) -> bool {
        self.cards.iter().all(|ask| ask.share.on(0).milli == WHOLE_MILLI)
    }

    /// False only if the pod certainly does not fit. Cheap enough to ask for every parked shape.
    pub fn might_fit(&self, node: &NodeState) -> bool {
        self.might_fit_in(&node.usage) && self.constraints.check(&node.spec).is_ok()
    }

    /// The same, by room alone.
    pub fn might_fit_in(&self, usage: &NodeUsage) -> bool {
        let has_cards = |ask: &CardRequest| {
            let cards = usage.cards.iter();
            let fitting =
                cards.filter(|card| ask.share.on(card.memory_mib).within(card.free().free));
            fitting.count() >= ask.count as usize
        };
        self.cards.iter().all(has_cards) && usage.covers(&self.resources)
    }
}
