//! Queues, and the bindings that tie gangs to them.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::amounts::Amounts;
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
    /// The sign-on groups whose members may use the queue. If set, a token must name the queue.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    /// The queue takes no work from users, and starts nothing more.
    pub closed: bool,
    pub mode: QueueMode,
    /// A higher priority is lowered to this.
    pub max_priority: Option<i32>,
    /// Inherited from the parent if absent.
    #[serde(default, with = "as_optional_millis")]
    pub reserve_after: Option<Duration>,
    /// Inherited from the parent if absent.
    #[serde(default, with = "as_optional_millis")]
    pub min_run_time: Option<Duration>,
    pub budget: Option<Budget>,
    /// Node label keys, widest first, each of which names a domain only within the one before.
    /// Inherited from the parent if empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topology_levels: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub pods: PodDefaults,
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
        self.namespaces.is_empty() || self.namespaces.iter().any(|open| open == namespace)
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
            Self::Closed => Cause::QueueClosed,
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
    pub min_member: u32,
    pub priority_class: Option<String>,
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
