//! All that scheduling knows of a pod but its identity and rank: what it needs from a node, its
//! part in evictions, and the namespace and labels that other pods' rules select.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::accounts::RunsAs;
use crate::amounts::Amounts;
use crate::cards::{CardRequest, ContainerRole, WHOLE_MILLI};
use crate::constraints::Constraints;
use crate::dra::PodClaims;
use crate::inter_pod::PodAttributes;
use crate::plugins::PluginRequests;
use crate::reason::Reason;
use crate::time::{as_optional_millis, remainder};
use crate::{is_default, limits, names};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Shape {
    /// What the kubelet would charge, with one of `pods` and without GPUs. No amount is zero.
    pub resources: Arc<Amounts>,
    /// In the order in which the containers start.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cards: Vec<CardRequest>,
    pub constraints: Arc<Constraints>,
    /// Set if the pod must wait however much capacity is free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocker: Option<Reason>,
    #[serde(skip_serializing_if = "is_default", rename = "tenure")]
    pub preemption: PreemptionPolicy,
    /// The pod's CPU is pinned to dedicated cores.
    #[serde(skip_serializing_if = "is_default")]
    pub pins_cpu: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub plugins: PluginRequests,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claims: Option<Arc<PodClaims>>,
    #[serde(rename = "presence")]
    pub attributes: Arc<PodAttributes>,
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
    plugins: PluginRequests,
    claims: Option<Arc<PodClaims>>,
}

/// A borrowed [`FitKey`], which costs nothing to make. Both forms sort in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FitKeyRef<'a> {
    resources: &'a Arc<Amounts>,
    cards: &'a [CardRequest],
    constraints: &'a Arc<Constraints>,
    blocker: &'a Option<Reason>,
    preemption: &'a PreemptionPolicy,
    pins_cpu: &'a bool,
    plugins: &'a PluginRequests,
    claims: &'a Option<Arc<PodClaims>>,
}

/// A pod's part in evictions.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(default)]
pub struct PreemptionPolicy {
    /// The pod is never evicted.
    #[serde(skip_serializing_if = "is_default", rename = "is_fixed")]
    pub non_preemptible: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub never_preempts: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub grace_seconds: Option<u32>,
    /// How often the pod saves its work. Never zero.
    #[serde(skip_serializing_if = "is_default", default, with = "as_optional_millis")]
    pub checkpoint_every: Option<Duration>,
    /// The pod can bear a restart on other cards.
    #[serde(skip_serializing_if = "is_default")]
    pub is_movable: bool,
    /// See [`names::IDLE_AFTER`].
    #[serde(skip_serializing_if = "is_default", default, with = "as_optional_millis")]
    pub idle_after: Option<Duration>,
}

impl PreemptionPolicy {
    /// How much of a run that lasted `ran` came after the last checkpoint.
    pub fn unsaved(self, ran: Duration) -> Duration {
        self.checkpoint_every.map_or(ran, |every| remainder(ran, every))
    }

    /// How long the pod has to stop, once asked.
    pub fn grace_period(self) -> Duration {
        let seconds = self.grace_seconds.unwrap_or(limits::DEFAULT_GRACE_SECONDS);
        Duration::from_secs(seconds.into())
    }
}

impl Shape {
    /// A card so large that a share is charged the least that it could be anywhere.
    pub const VAST_CARD_MIB: u32 = 1_000_000_000;

    pub fn fit_key(&self) -> FitKey {
        let Self {
            resources,
            cards,
            constraints,
            blocker,
            preemption,
            pins_cpu,
            plugins,
            claims,
            attributes: _,
        } = self.clone();
        FitKey { resources, cards, constraints, blocker, preemption, pins_cpu, plugins, claims }
    }

    pub fn fit_key_ref(&self) -> FitKeyRef<'_> {
        let Self {
            resources,
            cards,
            constraints,
            blocker,
            preemption,
            pins_cpu,
            plugins,
            claims,
            attributes: _,
        } = self;
        FitKeyRef { resources, cards, constraints, blocker, preemption, pins_cpu, plugins, claims }
    }

    pub fn set_submitter(&mut self, submitter: Option<Arc<str>>) {
        Arc::make_mut(&mut self.attributes).submitter = submitter;
    }

    pub fn set_runs_as(&mut self, runs_as: Option<RunsAs>) {
        Arc::make_mut(&mut self.constraints).runs_as = runs_as;
    }

    /// The pod's peak, given each container's `size`, summed as the kubelet sums containers.
    fn peak(&self, size: impl Fn(&CardRequest) -> i128) -> i128 {
        let mut running = 0;
        let mut peak = 0;
        for request in &self.cards {
            peak = peak.max(running + size(request));
            running += if request.role == ContainerRole::Init { 0 } else { size(request) };
        }
        peak
    }

    /// Thousandths of GPU compute requested. A share that names only memory requests none, and of
    /// claims only the whole cards count that they are sure to take.
    pub fn gpu_milli(&self) -> i128 {
        let claimed = self.claims.as_ref().map_or(0, |claims| claims.least_whole_cards());
        self.peak(|request| i128::from(request.count) * i128::from(request.share.on(0).milli))
            + i128::from(claimed) * i128::from(WHOLE_MILLI)
    }

    pub fn asks_for_gpus(&self) -> bool {
        !self.cards.is_empty() || self.claims.as_ref().is_some_and(|claims| claims.asks_for_gpus())
    }

    /// The least that a quota counts of one resource for the pod's claims.
    pub fn least_claimed(&self, resource: &str) -> i128 {
        self.claims.as_ref().map_or(0, |claims| claims.least_charge().get(resource))
    }

    /// Millionths of a GPU that a quota counts, on cards with `card_mib` of memory. For claims, this
    /// and [`Self::charge_on`] give the least that it could be.
    pub fn gpu_micros_on(&self, card_mib: u32) -> i128 {
        self.peak(|request| {
            i128::from(request.count) * request.share.on(card_mib).quota_micros(card_mib)
        }) + self.least_claimed(names::GPU)
    }

    /// What a quota would count, on cards of `model` with `card_mib` of memory.
    pub fn charge_on(&self, model: &str, card_mib: u32) -> Amounts {
        let mut charge = Amounts::clone(&self.resources);
        if let Some(claims) = &self.claims {
            let mut claimed = claims.least_charge();
            claimed.take(names::GPU);
            charge.add_all(&claimed, 1);
        }
        charge.add_gpus(model, self.gpu_micros_on(card_mib));
        charge
    }

    /// Whether the pod asks for nothing less than whole cards.
    pub fn takes_whole_cards(&self) -> bool {
        self.cards.iter().all(|request| request.share.on(0).milli == WHOLE_MILLI)
    }
}
