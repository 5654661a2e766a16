//! A pod, as the lifecycle sees it.

use std::sync::Arc;
use std::time::Duration;

use berth_model::allocation::EvictionCause;
use berth_model::dra::ClaimAllocation;
use berth_model::gates::Gates;
use berth_model::labels::Labels;
use berth_model::node::NodeId;
use berth_model::placement::Grant;
use berth_model::pod::{Assignment, Lane, LaneId, Outcome, PodDraft, PodUid};
use berth_model::prebound::NamedCard;
use berth_model::queue::BindingKey;
use berth_model::retries::RetryPolicy;
use berth_model::run::RunStatus;
use berth_model::time::Timestamp;
use uuid::Uuid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobUid(pub Uuid);

/// What can wait for another job, and what can be waited for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkloadId {
    Pod(PodUid),
    Job(JobUid),
}

impl WorkloadId {
    pub fn uid(self) -> Uuid {
        match self {
            Self::Pod(PodUid(uid)) | Self::Job(JobUid(uid)) => uid,
        }
    }
}

/// A pod's Job, and its completion index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobIndex {
    pub job: JobUid,
    pub index: u32,
}

/// Placing a pod leaves its row alone: a pod with no outcome and no allocation is waiting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodRow {
    pub uid: PodUid,
    pub namespace: String,
    pub name: String,
    pub lane: LaneId,
    pub gang: Option<Arc<BindingKey>>,
    pub job: Option<JobIndex>,
    /// The pod is a copy of one in Kubernetes.
    pub is_mirrored: bool,
    pub duration: Option<Duration>,
    /// The number of the pod's present or next allocation.
    pub attempt: i32,
    pub evictions: u32,
    pub moves: u32,
    /// When the pod was submitted, or last requeued.
    pub queued_at: Timestamp,
    pub outcome: Option<Outcome>,
    /// A reason and a message, if the pod is being stopped so that it fails with them.
    pub failure: Option<(String, String)>,
    /// The pod is known only from its node's report, so it may never start anywhere again.
    pub is_recovered: bool,
    /// While these are shut, the pod's lane has their reason as its blocker.
    pub gates: Gates,
    pub retry_policy: RetryPolicy,
    /// How many of its retries the pod has used.
    pub retries: u32,
}

impl PodRow {
    /// The count that an eviction for `cause` adds to.
    pub(crate) fn count_of(&mut self, cause: EvictionCause) -> &mut u32 {
        if cause == EvictionCause::Moved { &mut self.moves } else { &mut self.evictions }
    }
}

/// What was submitted for a pod. All the pods of a Job share one.
#[derive(Clone, Debug)]
pub struct PodTemplate {
    pub lane: Arc<Lane>,
    pub priority: i32,
    pub duration: Option<Duration>,
    /// `spec.nodeName`, if the pod arrived already bound. It skips scheduling.
    pub node: Option<String>,
    pub named_cards: Vec<NamedCard>,
    pub allocated_claims: Vec<ClaimAllocation>,
    /// Set if the pod had already finished when it was submitted.
    pub outcome: Option<Outcome>,
    /// As submitted.
    pub gates: Gates,
    pub retry_policy: RetryPolicy,
    pub source: PodSource,
}

/// The text that a pod was made from. Of the transitions only a resize reads it, so a simulation
/// may leave it empty.
#[derive(Clone, Debug, Default)]
pub struct PodSource {
    /// JSON, as submitted.
    pub manifest: String,
    pub labels: Labels,
    pub assignment: Assignment,
    /// The name of a token.
    pub submitted_by: Option<String>,
    /// Set for a pod of Kubernetes, so that a new kube-bridge can tell what has changed.
    pub mirror_digest: Option<Uuid>,
}

impl PodTemplate {
    pub fn new(namespace: &str, draft: &PodDraft, priority: i32, manifest: &str) -> Self {
        Self::in_lane(Arc::new(draft.lane(namespace)), draft, priority, manifest)
    }

    pub fn in_lane(lane: Arc<Lane>, draft: &PodDraft, priority: i32, manifest: &str) -> Self {
        let source = PodSource {
            manifest: manifest.to_owned(),
            labels: draft.labels.clone(),
            assignment: draft.assignment.clone(),
            ..PodSource::default()
        };
        Self { source, ..Self::without_source(lane, draft, priority) }
    }

    pub fn without_source(lane: Arc<Lane>, draft: &PodDraft, priority: i32) -> Self {
        Self {
            lane,
            priority,
            duration: draft.duration,
            node: draft.node.clone(),
            named_cards: draft.named_cards.clone(),
            allocated_claims: draft.allocated_claims.clone(),
            outcome: draft.outcome,
            gates: draft.gates.clone(),
            retry_policy: draft.retry_policy,
            source: PodSource::default(),
        }
    }
}

/// A pod that a transition creates.
#[derive(Clone, Debug)]
pub struct NewPod {
    pub row: PodRow,
    pub template: Arc<PodTemplate>,
    /// A W3C traceparent, if the pod is followed in a trace.
    pub trace: Option<String>,
    pub if_name_is_taken: NameClash,
    /// A pod that the same transition deletes, and whose place in line this one takes.
    pub predecessor: Option<PodUid>,
}

/// What a ledger does if another pod has a new pod's name.
#[derive(Clone, Debug)]
pub enum NameClash {
    /// The submitter has checked the name, so the write has lost a race.
    Fail,
    Use(String),
    /// Names the pod as a later retry of its index.
    NextRetry {
        job_name: String,
        index: u32,
        retry: u32,
    },
}

impl NewPod {
    pub fn can_be_renamed(&self) -> bool {
        !matches!(self.if_name_is_taken, NameClash::Fail)
    }

    /// Moves on to the next name that the pod may have, if there is one.
    pub fn rename(&mut self) {
        match &mut self.if_name_is_taken {
            NameClash::Fail => {}
            NameClash::Use(name) => {
                self.row.name = std::mem::take(name);
                self.if_name_is_taken = NameClash::Fail;
            }
            NameClash::NextRetry { job_name, index, retry } => {
                *retry += 1;
                self.row.name = job_pod_name(job_name, *index, *retry);
            }
        }
    }
}

/// `JOB-INDEX`, and for a retry `JOB-INDEX-rN`, since the pods that failed keep their names.
pub(crate) fn job_pod_name(job: &str, index: u32, retry: u32) -> String {
    match retry {
        0 => format!("{job}-{index}"),
        _ => format!("{job}-{index}-r{retry}"),
    }
}

/// What a finished pod keeps of its last allocation. A pod that was waiting had none.
#[derive(Clone, Debug)]
pub struct FinishedPod {
    pub uid: PodUid,
    pub outcome: Outcome,
    pub node: Option<NodeId>,
    pub started_at: Option<Timestamp>,
    pub queue: Option<Arc<str>>,
    pub grants: Option<Arc<[Grant]>>,
    pub status: Option<RunStatus>,
}
