//! Pods, as submitted and as queued.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::constraints::Platform;
use crate::dra::ClaimAllocation;
use crate::gates::Gates;
use crate::labels::Labels;
pub use crate::outcome::Outcome;
use crate::prebound::NamedCard;
use crate::queue::{BindingKey, QueueOrder};
use crate::retries::RetryPolicy;
use crate::shape::Shape;
use crate::time::{Timestamp, as_optional_millis};
use crate::{HashMap, is_default, names};

/// A pod's identity. A name is not an identity, because a name can be reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodUid(pub Uuid);

/// In a simulation a pod's UID is its number, so that a run's output does not vary.
impl PodUid {
    pub fn numbered(number: usize) -> Self {
        Self(Uuid::from_u128(number as u128 + 1))
    }

    pub fn number(self) -> usize {
        self.0.as_u128() as usize - 1
    }
}

/// What the rules did to a pod when it was created.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Assignment {
    /// A JSON patch from the submitted manifest to the effective manifest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<Box<RawValue>>,
    /// The rules that changed the pod, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub applied: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub matching: Vec<String>,
}

impl Assignment {
    /// About how many more bytes are stored for the pod. The patch counts twice, because its effect
    /// is in the shape too.
    pub fn bytes(&self) -> usize {
        let patch = self.patch.as_ref().map_or(0, |patch| patch.get().len());
        2 * patch + self.applied.iter().chain(&self.matching).map(String::len).sum::<usize>()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PodDraft {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binding: Option<String>,
    pub shape: Arc<Shape>,
    /// The pod needs an account on its node: some container has no image, or it has an output file.
    #[serde(skip_serializing_if = "is_default")]
    pub has_processes: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class: Option<String>,
    /// With this priority or a higher one, the pod is never evicted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub non_preemptible_from: Option<i32>,
    #[serde(
        skip_serializing_if = "Option::is_none",
        rename = "duration_millis",
        default,
        with = "as_optional_millis"
    )]
    pub duration: Option<Duration>,
    /// When the pod arrives in a simulation, counted from the start.
    #[serde(skip)]
    pub submit_after: Duration,
    /// How long the pod runs in a simulation, if not for `duration`.
    #[serde(skip)]
    pub runs_for: Option<Duration>,
    /// `spec.nodeName`, if the pod arrived already bound. Such a pod skips scheduling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub named_cards: Vec<NamedCard>,
    /// For a prebound pod: what Kubernetes has allocated to its ResourceClaims.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocated_claims: Vec<ClaimAllocation>,
    /// Set if the pod had already finished when submitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outcome: Option<Outcome>,
    pub assignment: Assignment,
    #[serde(skip_serializing_if = "is_default")]
    pub gates: Gates,
    #[serde(skip_serializing_if = "is_default")]
    pub retry_policy: RetryPolicy,
    /// The ids of the attachments that its annotations name.
    #[serde(skip_serializing_if = "is_default")]
    pub attachments: Vec<Uuid>,
}

impl PodDraft {
    pub fn queue(&self) -> &str {
        self.queue.as_deref().unwrap_or(names::DEFAULT_QUEUE)
    }

    pub fn binding(&self) -> Option<&str> {
        self.binding.as_deref()
    }

    pub fn lane(&self, namespace: &str) -> Lane {
        Lane::new(namespace, self.queue(), self.binding(), self.shape.clone())
    }
}

/// A digest of everything in a [`Lane`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LaneId(pub Uuid);

/// Pods that scheduling cannot tell apart, but for their order. If one must wait, all must, and
/// for the same reason.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane {
    pub id: LaneId,
    pub namespace: String,
    /// The queue in the pods' label. A binding's queue overrides this one.
    pub queue: String,
    pub binding: Option<String>,
    pub shape: Arc<Shape>,
}

impl Lane {
    /// The lane of the same pod behind `gates`. `None` if that is this lane. A blocker that is no
    /// gate stays, since it outlasts them all.
    pub fn behind(&self, gates: &Gates) -> Option<Self> {
        let lasting = self.shape.blocker.clone().filter(|old| !old.cause.is_gate());
        let blocker = lasting.or_else(|| gates.reason());
        let mut preemption = self.shape.preemption;
        preemption.never_preempts |= gates.was_idle;
        if blocker == self.shape.blocker && preemption == self.shape.preemption {
            return None;
        }
        let shape = Arc::new(Shape { blocker, preemption, ..Shape::clone(&self.shape) });
        Some(Self::new(&self.namespace, &self.queue, self.binding.as_deref(), shape))
    }

    pub fn new(namespace: &str, queue: &str, binding: Option<&str>, shape: Arc<Shape>) -> Self {
        let content = serde_json::to_vec(&(namespace, queue, binding, &shape));
        let digest = Sha256::digest(content.expect("a shape has only string keys"));
        let id = LaneId(Uuid::from_slice(&digest[..16]).expect("16 bytes"));
        let binding = binding.map(str::to_owned);
        Self { id, namespace: namespace.to_owned(), queue: queue.to_owned(), binding, shape }
    }

    /// Who takes turns with others in a queue: the submitter, or on Kubernetes the namespace.
    /// In a strict queue nobody takes turns, so all count as one.
    pub fn person(&self, order: QueueOrder) -> &str {
        match &self.shape.attributes.submitter {
            _ if order == QueueOrder::Strict => "",
            Some(submitter) => submitter,
            None if self.shape.constraints.platform == Platform::Kubernetes => &self.namespace,
            None => "",
        }
    }

    pub fn gang(&self) -> Option<Arc<BindingKey>> {
        self.binding.as_ref().map(|name| Arc::new(BindingKey::new(&self.namespace, name)))
    }
}

/// Gives pods that are alike one [`Lane`], since digesting a shape costs far more than looking it up.
#[derive(Default)]
pub struct LaneCache(HashMap<LaneKey, Arc<Lane>>);

#[derive(PartialEq, Eq, Hash)]
struct LaneKey {
    namespace: String,
    queue: Option<String>,
    binding: Option<String>,
    shape: Arc<Shape>,
}

impl LaneCache {
    pub fn lane_of(&mut self, namespace: &str, pod: &PodDraft) -> Arc<Lane> {
        let key = LaneKey {
            namespace: namespace.to_owned(),
            queue: pod.queue.clone(),
            binding: pod.binding.clone(),
            shape: pod.shape.clone(),
        };
        self.0.entry(key).or_insert_with(|| Arc::new(pod.lane(namespace))).clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodPhase {
    Waiting,
    Placed,
    /// Asked to stop, for any reason, and in its grace period.
    Terminating,
    Finished(Outcome),
}

/// A pod as the queues see it.
#[derive(Clone, Debug)]
pub struct QueuedPod {
    pub uid: PodUid,
    pub lane: Arc<Lane>,
    pub priority: i32,
    /// Unique, and lower for older pods.
    pub arrival: i64,
    /// When the pod arrived, or came back from an eviction.
    pub queued_at: Timestamp,
    pub duration: Option<Duration>,
    pub evictions: u32,
    pub phase: PodPhase,
}
