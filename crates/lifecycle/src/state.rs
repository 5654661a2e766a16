//! The rows that a transition reads: those that Postgres has loaded for one command, or all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::sync::Arc;

use berth_model::HashMap;
use berth_model::allocation::AllocationId;
use berth_model::error::FieldError;
use berth_model::node::{NodeId, NodeSpec};
use berth_model::pod::{Lane, PodPhase, PodUid};
use berth_model::queue::{Binding, BindingKey, QueueSpec, queue_to_charge};
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::usage::ClusterUsage;
use uuid::Uuid;

use crate::agent::{AgentRow, HeartbeatWindow};
use crate::allocation::AllocationRow;
use crate::job::JobRow;
use crate::pod::{JobUid, PodRow, PodTemplate};
use crate::rejection::{Rejection, mirrored_from_kubernetes};

#[derive(Clone, Debug, Default)]
pub struct State {
    pub templates: HashMap<PodUid, Arc<PodTemplate>>,
    /// For each pod, the highest attempt among its allocations that have ended.
    pub last_ended_attempts: HashMap<PodUid, i32>,
    pub jobs: HashMap<JobUid, JobRow>,
    pub bindings: HashMap<BindingKey, Binding>,
    /// Counts of each gang's members that are not among the pods here. A large gang is then not loaded whole.
    pub other_members: HashMap<BindingKey, MemberCounts>,
    pub queues: BTreeMap<String, QueueSpec>,
    pub node_ids: HashMap<String, NodeId>,
    pub node_specs: HashMap<String, Arc<NodeSpec>>,
    pub agents: BTreeMap<String, AgentRow>,
    pub heartbeat_window: HeartbeatWindow,
    pub usage: ClusterUsage,
    pub reservations: BTreeMap<ReservationId, Arc<Reservation>>,
    /// Rises with every eviction, change to a reservation and commit outside a batch, and voids
    /// older plans.
    pub plan_version: i64,
    pub ids: IdSource,

    pods: HashMap<PodUid, PodRow>,
    allocations: HashMap<AllocationId, AllocationRow>,
    allocation_ids: HashMap<PodUid, AllocationId>,
    pods_by_gang: PodsBy<Arc<BindingKey>>,
    pods_by_job: PodsBy<JobUid>,
    pods_by_node: PodsBy<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemberCounts {
    pub placed: usize,
    pub succeeded: usize,
}

/// The ids that the next pod and the next allocation get. Later ones count up from these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdSource {
    pub next_pod: PodUid,
    pub next_allocation: AllocationId,
}

impl Default for IdSource {
    fn default() -> Self {
        Self { next_pod: PodUid::numbered(0), next_allocation: AllocationId(Uuid::from_u128(1)) }
    }
}

impl IdSource {
    pub(crate) fn pod(&mut self) -> PodUid {
        PodUid(count_up(&mut self.next_pod.0))
    }

    pub(crate) fn allocation(&mut self) -> AllocationId {
        AllocationId(count_up(&mut self.next_allocation.0))
    }
}

fn count_up(next: &mut Uuid) -> Uuid {
    std::mem::replace(next, Uuid::from_u128(next.as_u128() + 1))
}

impl State {
    pub fn pod(&self, uid: PodUid) -> Option<&PodRow> {
        self.pods.get(&uid)
    }

    /// In no particular order.
    pub fn pods(&self) -> impl Iterator<Item = &PodRow> {
        self.pods.values()
    }

    pub fn allocation(&self, id: AllocationId) -> Option<&AllocationRow> {
        self.allocations.get(&id)
    }

    pub fn allocation_of(&self, pod: PodUid) -> Option<&AllocationRow> {
        self.allocation(*self.allocation_ids.get(&pod)?)
    }

    /// In no particular order.
    pub fn allocations(&self) -> impl Iterator<Item = &AllocationRow> {
        self.allocations.values()
    }

    /// `None` if there is no such pod.
    pub fn phase_of(&self, pod: PodUid) -> Option<PodPhase> {
        Some(phase(self.pod(pod)?, self.allocation_of(pod)))
    }

    pub fn gang_members(&self, gang: &BindingKey) -> impl Iterator<Item = PodUid> + use<'_> {
        self.pods_by_gang.0.get(gang).into_iter().flatten().copied()
    }

    pub fn pods_of_job(&self, job: JobUid) -> impl Iterator<Item = PodUid> + use<'_> {
        self.pods_by_job.0.get(&job).into_iter().flatten().copied()
    }

    /// The owners of the node's allocations, deleted pods included.
    pub fn pods_on(&self, node: NodeId) -> impl Iterator<Item = PodUid> + use<'_> {
        self.pods_by_node.0.get(&node).into_iter().flatten().copied()
    }

    /// The queue that pays for a prebound pod of `lane`.
    pub fn queue_to_charge<'a>(&'a self, lane: &'a Lane) -> &'a str {
        let binding = lane.gang().and_then(|gang| self.bindings.get(&gang));
        let named = binding.map_or(&lane.queue, |binding| &binding.spec.queue);
        queue_to_charge(&self.queues, &lane.namespace, named)
    }

    /// Empty for a node that the state does not have.
    pub fn node_name(&self, node: NodeId) -> &str {
        self.node_ids.iter().find(|(_, id)| **id == node).map_or("", |(name, _)| name)
    }

    /// The allocation of a pod that may be resized.
    pub fn running_allocation(&self, uid: PodUid) -> Result<&AllocationRow, Rejection> {
        if self.pod(uid).ok_or(Rejection::Raced)?.is_mirrored {
            return Err(self.refusal_of_pod(uid, mirrored_from_kubernetes()));
        }
        let not_running = || FieldError::new("", "is not running, or is terminating");
        let allocation = self.allocation_of(uid).filter(|allocation| allocation.is_placed());
        allocation.ok_or_else(|| self.refusal_of_pod(uid, not_running()))
    }

    pub(crate) fn refusal_of_pod(&self, uid: PodUid, error: FieldError) -> Rejection {
        match self.pod(uid) {
            Some(pod) => error.in_object(0, format!("Pod {}/{}", pod.namespace, pod.name)).into(),
            None => Rejection::Raced,
        }
    }

    pub(crate) fn reserve_pods(&mut self, additional: usize) {
        self.pods.reserve(additional);
        self.templates.reserve(additional);
    }

    pub fn put_pod(&mut self, pod: PodRow) {
        let is_indexed = |old: &PodRow| old.gang == pod.gang && old.job == pod.job;
        if !self.pods.get(&pod.uid).is_some_and(is_indexed) {
            self.remove_pod(pod.uid);
            if let Some(gang) = &pod.gang {
                self.pods_by_gang.insert(gang.clone(), pod.uid);
            }
            if let Some(index) = pod.job {
                self.pods_by_job.insert(index.job, pod.uid);
            }
        }
        self.pods.insert(pod.uid, pod);
    }

    pub(crate) fn remove_pod(&mut self, uid: PodUid) -> Option<PodRow> {
        let pod = self.pods.remove(&uid)?;
        if let Some(gang) = &pod.gang {
            self.pods_by_gang.remove(gang, uid);
        }
        if let Some(index) = pod.job {
            self.pods_by_job.remove(&index.job, uid);
        }
        Some(pod)
    }

    /// An allocation never changes its owner or its node.
    pub fn put_allocation(&mut self, allocation: AllocationRow) {
        self.allocation_ids.insert(allocation.owner.pod, allocation.id);
        self.pods_by_node.insert(allocation.placement.node, allocation.owner.pod);
        self.allocations.insert(allocation.id, allocation);
    }

    pub(crate) fn remove_allocation(&mut self, id: AllocationId) {
        if let Some(allocation) = self.allocations.remove(&id) {
            self.allocation_ids.remove(&allocation.owner.pod);
            self.pods_by_node.remove(&allocation.placement.node, allocation.owner.pod);
        }
    }
}

pub(crate) fn phase(pod: &PodRow, allocation: Option<&AllocationRow>) -> PodPhase {
    match (pod.outcome, allocation) {
        (Some(outcome), _) => PodPhase::Finished(outcome),
        (None, Some(allocation)) if allocation.is_placed() => PodPhase::Placed,
        (None, Some(_)) => PodPhase::Terminating,
        (None, None) => PodPhase::Waiting,
    }
}

/// An index of pods. Each set is ordered, so that a simulation replays exactly.
#[derive(Clone, Debug)]
struct PodsBy<K>(HashMap<K, BTreeSet<PodUid>>);

impl<K> Default for PodsBy<K> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash> PodsBy<K> {
    fn insert(&mut self, key: K, pod: PodUid) {
        self.0.entry(key).or_default().insert(pod);
    }

    fn remove(&mut self, key: &K, pod: PodUid) {
        let Some(pods) = self.0.get_mut(key) else { return };
        pods.remove(&pod);
        if pods.is_empty() {
            self.0.remove(key);
        }
    }
}
