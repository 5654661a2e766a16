//! What can be asked of the lifecycle. Commands carry batches, so that SQL stays set-based.
//!
//! Each command says what its [`State`](crate::State) must have. A pod always comes with its
//! allocation, and is locked unless the command only reads it.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::allocation::EvictionCause;
use berth_model::batch::Plan;
use berth_model::dra::ClaimAllocation;
use berth_model::error::Refusal;
use berth_model::idle::IdlePolicy;
use berth_model::job::JobSpec;
use berth_model::node::Inventory;
use berth_model::node::NodeId;
use berth_model::placement::Placement;
use berth_model::plugins::PluginAllocations;
use berth_model::pod::{Lane, Outcome, PodUid};
use berth_model::prebound::NamedCard;
use berth_model::queue::QueueSpec;
use berth_model::request::Removal;
use berth_model::run::{Report, RunEvent, RunId};
use uuid::Uuid;

use crate::agent::LeaseTimeouts;
use crate::job::{EndedIndex, JobRow};
use crate::pod::{JobUid, PodTemplate, WorkloadId};
use crate::resize::{ResizeAction, ResizeTicket, Undo};

#[derive(Clone, Debug)]
pub enum Command<'a> {
    /// Creates pods and Jobs, which arrive in the order given. Needs no rows.
    Submit(Vec<Workload>),
    /// Changes pods' labels and annotations. Needs the pods.
    Edit(Vec<PodEdit>),
    /// Places, evicts and reserves, group by group, checking each again. Needs the plan's pods,
    /// usage, reservations and gangs' counts, the plan version, and the pods on the nodes that it preempts.
    Commit(&'a Plan),
    /// Ends runs. Needs the pods.
    Exit(Vec<(RunId, PodExit)>),
    /// Ends those of these pods that have no executor, and whose duration or grace period is over.
    Expire(Vec<PodUid>),
    /// Evicts pods and the rest of their gangs. Needs both.
    Evict { pods: Vec<PodUid>, cause: EvictionCause, message: &'a str },
    /// Frees evicted runs that Kubernetes will never bind. Needs the pods.
    RequeueEvicted(Vec<RunId>),
    /// Takes evictions back. Needs the pods, and every reservation.
    CancelEvictions(Vec<PodUid>),
    /// Marks runs as idle by a policy, or with none as busy again. Needs the pods.
    MarkIdle(Vec<(RunId, Option<IdlePolicy>)>),
    /// Needs the pods.
    Delete(Vec<PodUid>),

    /// Fails pods and Jobs as cancelled. Needs the pods with their gangs, and the Jobs with their
    /// unfinished pods.
    Cancel { workloads: &'a [WorkloadId], message: &'a str },
    /// Holds or releases Jobs, and pods that wait. Needs them, and the Jobs' unfinished pods.
    Hold { workloads: &'a [WorkloadId], is_held: bool },
    /// Sends running pods back to their queues. Needs the pods with their gangs.
    Requeue { workloads: &'a [WorkloadId], message: &'a str },
    /// Shuts or opens, for each pod that waits, the gate of its array's throttle. Needs the pods.
    Throttle(Vec<(PodUid, bool)>),
    /// Needs the pods and Jobs that waited.
    EndDependencies(Vec<EndedDependency>),
    /// Lets those of these pods whose back-off is over, or whose time to begin has come, be scheduled. Needs the pods.
    EndBackOffs(Vec<PodUid>),
    /// Moves pods to the lanes that their gates call for. Needs the pods and their templates.
    ApplyGates(Vec<PodUid>),
    /// Gives Jobs new specs. Needs the Jobs, and the unfinished pods of those that are suspended.
    UpdateJobs(Vec<(JobUid, Arc<JobSpec>)>),
    /// Needs all the Jobs' pods.
    DeleteJobs(Vec<JobUid>),
    /// Deletes a Job if none of its pods has ever been placed. Needs all its pods.
    DeleteUnstartedJob(JobUid),
    /// Counts Jobs' ended pods, checks their timers, and creates the pods that are due. Needs the Jobs.
    AdvanceJobs(BTreeMap<JobUid, Vec<EndedIndex>>),
    /// Ends what is left of Jobs that have failed. Needs the Jobs, and their unfinished pods
    /// that are not failing already.
    StopFailedJobs(Vec<JobUid>),
    /// Ends the gangs that these failed pods have left too small, or that these pods led. Needs
    /// their bindings, their unfinished members, and counts of the rest.
    EndGangs(Vec<PodUid>),

    /// Stores what an agent says of itself and its machine. Needs the agent, the node's spec, and
    /// the pods on failed cards with their gangs.
    ReportNode { node: &'a str, report: &'a Report },
    /// Applies what an agent says of its pods. Needs those pods, and the gangs of any that it gives
    /// back; the node's other pods, for devices; the history of unlisted runs; and the templates of
    /// pods with a pending resize.
    ReportRuns { node: &'a str, events: &'a [(RunId, RunEvent)] },
    /// Needs the nodes' agents and specs, the heartbeat window, and the pods of the nodes that are
    /// not ready, with their gangs.
    CheckLeases { nodes: &'a [String], heartbeats: &'a [(String, Uuid)], timeouts: LeaseTimeouts },
    /// Evicts a node's pods. With `force`, also those that are not preemptible. Needs them and their gangs.
    Drain { node: &'a str, force: bool },
    /// Needs the nodes' agents and pods.
    RemoveAgents(Vec<String>),
    /// Needs the nodes' agents and pods.
    RemoveNodes(Vec<Removal>),
    /// Hands the pods on these nodes to the agents that have just joined. Needs those pods.
    AdoptPods(Vec<String>),
    /// Charges each of these shared claims, if it has lost its charged pod, to the oldest one left.
    /// Needs the pods that have the claim on that node.
    ChargeSharedClaims(Vec<(NodeId, Uuid)>),

    /// Needs the pod, its template, its node's agent, the usage of its node and queue, and every reservation.
    Resize { pod: PodUid, action: ResizeAction<'a> },
    /// Stores what resource plugins now give a pod, which must be as `ticket` found it. Needs the pod.
    SetPluginAllocations {
        ticket: ResizeTicket,
        allocations: &'a PluginAllocations,
        undo: Option<Undo>,
    },

    /// Deletes the pods that are `gone` from Kubernetes, and those that have finished in the ledger
    /// but are `present` in Kubernetes with no outcome. Needs both.
    RemoveMirrored { gone: Vec<PodUid>, present: Vec<(PodUid, Option<Outcome>)> },
    /// Makes the ledger agree with Kubernetes about these pods. Needs them.
    Mirror(Vec<MirroredPod>),
    /// Puts pods of Kubernetes in the place of others. Needs both, and for an allocation that must
    /// grow the usage of its node and queue.
    Replace(&'a [Replacement]),

    /// Changes the usage of nodes and queues. Needs that usage, and for prebound pods their rows,
    /// their bindings and every queue's spec.
    UpdateUsage(UsageUpdate),
}

#[derive(Clone, Debug)]
pub enum Workload {
    Pod { name: String, template: Arc<PodTemplate>, trace: Option<String> },
    Job(Box<JobRow>),
}

#[derive(Clone, Debug)]
pub struct PodEdit {
    pub uid: PodUid,
    pub template: Arc<PodTemplate>,
    /// Set if the edit changes how the pod is scheduled, which is too late once it has been placed.
    pub refusal_if_started: Option<Refusal>,
}

/// The job `name`, which `dependent` waited for, has ended, or with no outcome has started or was deleted.
#[derive(Clone, Debug)]
pub struct EndedDependency {
    pub dependent: WorkloadId,
    pub name: String,
    pub outcome: Option<Outcome>,
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodExit {
    /// It ended by itself.
    Finished(Outcome),
    /// It ended because it was asked to.
    Stopped,
}

/// A pod as Kubernetes has it now.
#[derive(Clone, Debug)]
pub struct MirroredPod {
    pub uid: PodUid,
    pub name: String,
    pub template: Arc<PodTemplate>,
    pub is_terminating: bool,
}

/// A pod that follows its placeholder, or a placeholder that follows an evicted pod. It gets the
/// old pod's place in line and count of evictions.
#[derive(Clone, Debug)]
pub struct Replacement {
    pub old: PodUid,
    pub new: MirroredPod,
    /// The new pod asks for the same cards, and may run on the old pod's node.
    pub takes_allocation: bool,
}

impl Replacement {
    /// Whether the new pod needs more than `placement` has, as when a sidecar was injected.
    pub fn outgrows(&self, placement: &Placement) -> bool {
        let mut needed = self.new.template.lane.shape.resources.iter();
        needed.any(|(resource, amount)| amount > placement.resources.get(resource))
    }
}

/// All that a transaction does to the usage of nodes and queues, but for a commit's placements.
/// Those rows are the contended ones, so they are changed once, and last.
#[derive(Clone, Debug, Default)]
pub struct UsageUpdate {
    /// Nodes that have changed. One with no inventory keeps the one that it has.
    pub nodes: Vec<(String, Option<Inventory>)>,
    /// Queues that have changed. A deleted one has the default spec.
    pub queues: Vec<(String, QueueSpec)>,
    /// Each placement with its queue. A resize releases the old size and charges the new.
    pub released: Vec<(Arc<str>, Placement)>,
    pub charged: Vec<(Arc<str>, Placement)>,
    pub prebound: Vec<PreboundPod>,
    pub removed_nodes: Vec<Removal>,
}

/// A pod that arrived with a node. It is allocated there whether or not it fits.
#[derive(Clone, Debug)]
pub struct PreboundPod {
    pub uid: PodUid,
    pub node: String,
    pub lane: Arc<Lane>,
    pub priority: i32,
    pub named_cards: Vec<NamedCard>,
    pub allocated_claims: Vec<ClaimAllocation>,
    pub is_terminating: bool,
}

impl UsageUpdate {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
            && self.queues.is_empty()
            && self.released.is_empty()
            && self.charged.is_empty()
            && self.prebound.is_empty()
            && self.removed_nodes.is_empty()
    }

    pub fn append(&mut self, other: Self) {
        self.nodes.extend(other.nodes);
        self.queues.extend(other.queues);
        self.released.extend(other.released);
        self.charged.extend(other.charged);
        self.prebound.extend(other.prebound);
        self.removed_nodes.extend(other.removed_nodes);
    }

    /// The nodes that are given by name, in order. A ledger makes a usage row for any that has none.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        let changed = self.nodes.iter().map(|(name, _)| name.as_str());
        let prebound = self.prebound.iter().map(|pod| pod.node.as_str());
        let removed = self.removed_nodes.iter().map(|removal| removal.key.name.as_str());
        changed.chain(prebound).chain(removed)
    }
}
