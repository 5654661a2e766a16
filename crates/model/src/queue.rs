//! Queues, and the bindings that tie gangs to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::amounts::Amounts;
use crate::flavor::Flavor;
use crate::idle::IdlePolicy;
use crate::inter_pod::{Selector, selects};
use crate::labels::Labels;
use crate::reason::Cause;
use crate::strategy::Strategy;
use crate::time::{Timestamp, as_millis, as_optional_millis, remainder};
use crate::{is_default, names};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueSpec {
    pub parent: Option<String>,
    pub guaranteed: Amounts,
    pub limit: Amounts,
    /// The most of the guarantee that other queues may borrow while this queue is idle.
    pub lending_limit: Amounts,
    /// 1 if absent.
    pub weight: Option<f64>,
    /// The namespaces that may use the queue. Empty means all.
    pub namespaces: Vec<String>,
    /// If set, the namespaces that it selects may use the queue too, and no others but those named.
    #[serde(skip_serializing_if = "is_default")]
    pub namespace_selector: Option<NamespaceSelector>,
    /// Other names of the queue, each for the work of one namespace.
    #[serde(skip_serializing_if = "is_default")]
    pub local_queues: BTreeSet<LocalQueue>,
    /// The sign-on groups whose members may use the queue. If set, a token must name the queue.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// The queue takes no work from users, and starts nothing more.
    pub closed: bool,
    /// The queue has been deleted, and stays only for the pods that still run in it.
    #[serde(skip_serializing_if = "is_default")]
    pub is_terminating: bool,
    pub mode: QueueMode,
    #[serde(skip_serializing_if = "is_default")]
    pub order: QueueOrder,
    #[serde(skip_serializing_if = "is_default")]
    pub preemption: QueuePreemption,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flavors: Vec<Flavor>,
    /// A higher priority is lowered to this.
    pub max_priority: Option<i32>,
    /// Inherited from the parent if absent.
    #[serde(default, with = "as_optional_millis")]
    pub reserve_after: Option<Duration>,
    /// Inherited from the parent if absent.
    #[serde(default, with = "as_optional_millis")]
    pub min_run_time: Option<Duration>,
    pub budget: Option<Budget>,
    /// If set, its children's weights are scaled by what they have borrowed in the past.
    #[serde(default, skip_serializing_if = "is_default", with = "as_optional_millis")]
    pub usage_half_life: Option<Duration>,
    /// Inherited from the parent if absent.
    #[serde(skip_serializing_if = "is_default")]
    pub idle: Option<IdlePolicy>,
    /// Node label keys, widest first, each of which names a domain only within the one before.
    /// Inherited from the parent if empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topology_levels: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub pods: PodDefaults,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LocalQueue {
    pub namespace: String,
    pub name: String,
}

/// The ledger stores no Namespaces, so a queue keeps what their labels decide.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamespaceSelector {
    selector: Selector,
    /// Whether a namespace is selected, where its name alone would give the other answer.
    by_labels: BTreeMap<String, bool>,
}

impl NamespaceSelector {
    pub fn new(selector: Selector, namespaces: impl Iterator<Item = (String, Labels)>) -> Self {
        let mut result = Self { selector, by_labels: BTreeMap::new() };
        for (name, mut labels) in namespaces {
            labels.insert(names::NAMESPACE_NAME_LABEL.to_owned(), name.clone());
            let is_selected = selects(&result.selector, &labels);
            if is_selected != result.selects(&name) {
                result.by_labels.insert(name, is_selected);
            }
        }
        result
    }

    fn selects(&self, namespace: &str) -> bool {
        self.by_labels.get(namespace).copied().unwrap_or_else(|| {
            let name = (names::NAMESPACE_NAME_LABEL.to_owned(), namespace.to_owned());
            selects(&self.selector, &Labels::from([name]))
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueOrder {
    /// A group that cannot start lets those behind it go.
    #[default]
    BestEffort,
    Strict,
}

/// Which of the pods that a group could otherwise evict it may evict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MayEvict {
    Any,
    LowerPriority,
    Never,
}

impl MayEvict {
    pub fn allows(policy: Option<Self>, priority: i32, victim_priority: i32) -> bool {
        match policy {
            None | Some(Self::Any) => true,
            Some(Self::LowerPriority) => victim_priority < priority,
            Some(Self::Never) => false,
        }
    }
}

/// Whom a queue's groups may evict. Each is inherited from the parent if absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueuePreemption {
    pub within_queue: Option<MayEvict>,
    pub for_guarantee: Option<MayEvict>,
    pub for_fair_share: Option<MayEvict>,
}

impl QueuePreemption {
    pub fn or(self, parent: Self) -> Self {
        Self {
            within_queue: self.within_queue.or(parent.within_queue),
            for_guarantee: self.for_guarantee.or(parent.for_guarantee),
            for_fair_share: self.for_fair_share.or(parent.for_fair_share),
        }
    }
}

/// What a queue gives the pods that leave it out, and their greatest time. Each is inherited from
/// the parent if absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDefaults {
    #[serde(with = "as_optional_millis")]
    pub time: Option<Duration>,
    #[serde(with = "as_optional_millis")]
    pub max_time: Option<Duration>,
    pub cpu_milli_per_gpu: Option<i64>,
    pub memory_bytes_per_gpu: Option<i64>,
}

/// A queue's effective mode is the strictest among the queue and its ancestors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum QueueMode {
    #[default]
    Active,
    /// The queue takes work, and starts none.
    Paused,
    /// Paused, and what runs is evicted.
    Draining,
}

impl QueueSpec {
    pub fn is_open_to(&self, namespace: &str) -> bool {
        self.namespaces.iter().any(|open| open == namespace)
            || match &self.namespace_selector {
                Some(selector) => selector.selects(namespace),
                None => self.namespaces.is_empty(),
            }
    }
}

/// The queue that is charged for a prebound pod that names `queue`. Nobody has checked the name, so
/// `queue` is used only if it is open to the pod's namespace.
pub fn queue_to_charge<'q>(
    queues: &BTreeMap<String, QueueSpec>,
    namespace: &str,
    queue: &'q str,
) -> &'q str {
    let is_open = |name: &&str| queues.get(*name).is_none_or(|spec| spec.is_open_to(namespace));
    [queue, names::DEFAULT_QUEUE].into_iter().find(is_open).unwrap_or(names::NO_QUEUE)
}

/// GPU time for each period, past which a queue has no guarantee.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub gpu_hours: f64,
    #[serde(with = "as_millis")]
    pub period: Duration,
}

impl Budget {
    /// The first Monday of 1970, from which a live cluster counts periods.
    pub const CALENDAR_ORIGIN: Timestamp = Timestamp::from_millis(4 * 86_400_000);

    pub fn period_start(&self, origin: Timestamp, now: Timestamp) -> Timestamp {
        now - remainder(now.since(origin), self.period)
    }
}

/// Why a namespace's pods cannot start in a queue, however much capacity is free. The message
/// follows the queue's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueBlocker<'n> {
    #[error("does not exist")]
    Missing,
    #[error("is closed")]
    Closed,
    #[error("has been deleted")]
    Terminating,
    #[error("is not open to namespace \"{0}\"")]
    NotOpenTo(&'n str),
    #[error("is paused")]
    Paused,
    #[error("is draining")]
    Draining,
}

impl<'n> QueueBlocker<'n> {
    /// What keeps work from joining the queue at all.
    pub fn on_entry(spec: Option<&QueueSpec>, namespace: &'n str) -> Option<Self> {
        let Some(spec) = spec else { return Some(Self::Missing) };
        if spec.is_terminating {
            return Some(Self::Terminating);
        }
        let is_open = spec.is_open_to(namespace);
        spec.closed.then_some(Self::Closed).or((!is_open).then_some(Self::NotOpenTo(namespace)))
    }

    /// `mode` is the strictest of the queue's and its ancestors'.
    pub fn on_start(spec: Option<&QueueSpec>, mode: QueueMode, namespace: &'n str) -> Option<Self> {
        Self::on_entry(spec, namespace).or(match mode {
            QueueMode::Active => None,
            QueueMode::Paused => Some(Self::Paused),
            QueueMode::Draining => Some(Self::Draining),
        })
    }

    pub fn cause(self) -> Cause {
        match self {
            Self::Missing => Cause::QueueNotFound,
            Self::Closed | Self::Terminating => Cause::QueueClosed,
            Self::NotOpenTo(_) => Cause::QueueNotAllowed,
            Self::Paused | Self::Draining => Cause::QueuePaused,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BindingKey {
    pub namespace: String,
    pub name: String,
}

impl BindingKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }
}

impl std::fmt::Display for BindingKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct BindingSpec {
    pub queue: String,
    /// At least the sum of `min_per_role`.
    pub min_member: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub min_per_role: BTreeMap<String, u32>,
    pub priority_class: Option<String>,
    /// The class's value if no PriorityClass has its name, for a class that is built into KAI.
    #[serde(skip_serializing_if = "is_default")]
    pub built_in_priority: Option<i32>,
    /// Copied from the PriorityClass.
    pub never_preempts: bool,
    pub topology: Topology,
    #[serde(default, with = "as_optional_millis")]
    pub replace_within: Option<Duration>,
    pub strategy: Option<Strategy>,
}

impl BindingSpec {
    /// How long the rest of a gang waits for a lost member's replacement.
    pub fn replacement_timeout(&self) -> Duration {
        self.replace_within.unwrap_or(Duration::from_secs(300))
    }
}

/// Node label keys whose values a gang's nodes must, or should, share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub required: Option<String>,
    /// Widest first, each nested in the one before and all in `required`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub preferred: Vec<String>,
}

impl Topology {
    /// Widest first.
    pub fn levels(&self) -> Vec<&str> {
        self.required.iter().chain(&self.preferred).map(String::as_str).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.required.is_none() && self.preferred.is_empty()
    }
}

/// A binding as the queues see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    pub key: BindingKey,
    pub spec: BindingSpec,
    /// The PriorityClass's value. Without a class, the members' highest priority counts.
    pub priority: Option<i32>,
    /// Pods of the binding's Job that have succeeded, even if they have since been deleted.
    pub job_succeeded: u32,
    /// When a running member last failed or was deleted.
    pub lost_at: Option<Timestamp>,
}

impl Binding {
    pub fn new(key: BindingKey, spec: BindingSpec, priority: Option<i32>) -> Self {
        Self { key, spec, priority, job_succeeded: 0, lost_at: None }
    }
}

/// A QueueBinding's `status.phase`. Users see the variants' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindingPhase {
    /// Ready to be scheduled: the binding exists, and no member is placed yet.
    Ready,
    /// Partly scheduled: some members are placed, and others still wait.
    Pending,
    /// All members are placed.
    Scheduled,
}

impl BindingPhase {
    pub fn of(scheduled: i64, waiting: i64) -> Self {
        match (scheduled, waiting) {
            (0, _) => Self::Ready,
            (_, 0) => Self::Scheduled,
            _ => Self::Pending,
        }
    }
}
