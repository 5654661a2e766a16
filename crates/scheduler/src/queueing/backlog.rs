//! The pods that the queues care about, sorted into lanes and gangs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_fairness::Rank;
use berth_model::pod::{Lane, LaneId, Outcome, PodPhase, PodUid, QueuedPod};
use berth_model::queue::{Binding, BindingKey};
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

/// What is ranked in a queue, offered to an allocator, and parked if unschedulable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QueueItem {
    /// The pods of a lane, one by one.
    Lane(LaneId),
    /// A gang that has yet to start.
    Gang(Arc<BindingKey>),
    /// The group that a reservation is for.
    Reserved(ReservationId),
    /// The pods of a parked lane that are short enough to run in reserved capacity.
    Backfill(LaneId),
}

#[derive(Clone, Copy)]
pub struct WaitingPod {
    pub uid: PodUid,
    pub queued_at: Timestamp,
    pub duration: Option<Duration>,
    pub evictions: u32,
}

impl WaitingPod {
    pub fn of(pod: &QueuedPod) -> Self {
        Self {
            uid: pod.uid,
            queued_at: pod.queued_at,
            duration: pod.duration,
            evictions: pod.evictions,
        }
    }
}

pub struct WaitingLane {
    pub lane: Arc<Lane>,
    /// The pods that have no reservation. A gang's members rank by age alone here, since they share
    /// the gang's priority.
    pub pods: BTreeMap<Rank, WaitingPod>,
    /// How many further pods have a reservation.
    pub reserved: usize,
}

/// The pods that name one binding, whether or not the binding exists.
#[derive(Default)]
pub struct Gang {
    pub binding: Option<Binding>,
    /// The lanes in which members wait.
    pub lanes: BTreeSet<LaneId>,
    placed: usize,
    succeeded: usize,
    /// The members that are placed or have succeeded, by their role.
    started_by_role: BTreeMap<String, usize>,
    /// The last loss of a member that the gang has recovered from, or has been evicted for.
    resolved_loss: Option<Timestamp>,
    /// The first unresolved loss of a member. Further losses do not put off the gang's eviction.
    pub first_loss: Option<Timestamp>,
    /// How many unfinished members have each priority.
    priorities: BTreeMap<i32, usize>,
}

impl Gang {
    /// Members that have succeeded count toward the minimum.
    pub fn started(&self) -> usize {
        let of_job = self.binding.as_ref().map_or(0, |binding| binding.job_succeeded as usize);
        self.placed + self.succeeded.max(of_job)
    }

    /// How many more members must start together.
    pub fn missing_members(&self) -> usize {
        let minimum = self.binding.as_ref().map_or(0, |binding| binding.spec.min_member as usize);
        let of_roles = self.missing_roles().map(|(_, missing)| missing).sum();
        minimum.saturating_sub(self.started()).max(of_roles)
    }

    /// The roles that are below their minimum, and by how many members.
    pub fn missing_roles(&self) -> impl Iterator<Item = (&str, usize)> {
        let minimums = self.binding.iter().flat_map(|binding| &binding.spec.min_per_role);
        minimums.filter_map(|(role, minimum)| {
            let started = self.started_by_role.get(role).copied().unwrap_or(0);
            let missing = (*minimum as usize).saturating_sub(started);
            (missing > 0).then_some((role.as_str(), missing))
        })
    }

    /// Whether a member of `lane` may start by itself: it is all that the gang lacks, if any.
    pub fn can_start_alone(&self, lane: &Lane) -> bool {
        let role = lane.shape.attributes.role.as_deref();
        self.missing_members() <= 1
            && self.missing_roles().all(|(missing, _)| Some(missing) == role)
    }

    /// When the gang lost a member that it cannot run without, if other members still run.
    pub fn broken_at(&self) -> Option<Timestamp> {
        let lost_at = self.binding.as_ref()?.lost_at.filter(|at| Some(*at) != self.resolved_loss);
        lost_at.filter(|_| self.placed > 0 && self.missing_members() > 0)
    }

    pub fn resolve_loss(&mut self) {
        self.first_loss = None;
        self.resolved_loss = self.binding.as_ref().and_then(|binding| binding.lost_at);
    }

    pub fn queue(&self) -> Option<&str> {
        self.binding.as_ref().map(|binding| binding.spec.queue.as_str())
    }

    fn priority(&self) -> i32 {
        let of_members = || self.priorities.last_key_value().map(|(priority, _)| *priority);
        self.binding.as_ref().and_then(|binding| binding.priority).or_else(of_members).unwrap_or(0)
    }

    fn count(&mut self, pod: &QueuedPod, sign: isize) {
        let add = |count: &mut usize| *count = count.saturating_add_signed(sign);
        if let Some(role) = &pod.lane.shape.attributes.role
            && matches!(pod.phase, PodPhase::Placed | PodPhase::Finished(_))
        {
            add(self.started_by_role.entry(role.clone()).or_default());
        }
        match pod.phase {
            PodPhase::Finished(_) => {
                add(&mut self.succeeded);
                return;
            }
            PodPhase::Placed => add(&mut self.placed),
            PodPhase::Waiting | PodPhase::Terminating => {}
        }
        add(self.priorities.entry(pod.priority).or_default());
        if self.priorities[&pod.priority] == 0 {
            self.priorities.remove(&pod.priority);
        }
    }
}

struct TrackedPod {
    pod: QueuedPod,
    was_offered: bool,
    /// The pod's key in its lane.
    rank: Rank,
    has_reservation: bool,
}

#[derive(Default)]
pub struct Backlog {
    pods: HashMap<PodUid, TrackedPod>,
    pub lanes: HashMap<LaneId, WaitingLane>,
    pub gangs: HashMap<Arc<BindingKey>, Gang>,
    /// The items that have changed since they were last reconciled.
    pub changed: BTreeSet<QueueItem>,
    pub emptied_lanes: Vec<LaneId>,
    pub reservations: BTreeMap<ReservationId, Arc<Reservation>>,
    reserved_pods: HashSet<PodUid>,
    /// Each queue's `max_priority`, for the queues that have one.
    priority_caps: HashMap<String, i32>,
}

impl Backlog {
    fn capped(&self, queue: &str, priority: i32) -> i32 {
        self.priority_caps.get(queue).map_or(priority, |cap| priority.min(*cap))
    }

    pub fn priority_of(&self, gang: &Gang) -> i32 {
        gang.queue().map_or(gang.priority(), |queue| self.capped(queue, gang.priority()))
    }

    pub fn set_priority_caps(&mut self, caps: HashMap<String, i32>) {
        if caps == self.priority_caps {
            return;
        }
        self.priority_caps = caps;
        let pods: Vec<QueuedPod> = self.pods.values().map(|tracked| tracked.pod.clone()).collect();
        for pod in pods {
            self.set_pod(pod);
        }
    }

    pub fn set_pod(&mut self, mut pod: QueuedPod) {
        let was_offered = self.remove(pod.uid).is_some_and(|old| old.was_offered);
        let gang_key = pod.lane.gang();
        let is_tracked = match pod.phase {
            PodPhase::Waiting => true,
            // A pod that is being moved keeps its next place while it stops.
            PodPhase::Terminating if pod.lane.shape.preemption.is_movable => true,
            PodPhase::Placed | PodPhase::Terminating | PodPhase::Finished(Outcome::Succeeded) => {
                gang_key.is_some()
            }
            PodPhase::Finished(Outcome::Failed) => false,
        };
        if !is_tracked {
            return;
        }
        let priority =
            if gang_key.is_some() { 0 } else { self.capped(&pod.lane.queue, pod.priority) };
        let rank = Rank::new(priority, pod.arrival);
        let has_reservation = self.reserved_pods.contains(&pod.uid);
        if pod.phase == PodPhase::Waiting {
            let new_lane =
                || WaitingLane { lane: pod.lane.clone(), pods: BTreeMap::new(), reserved: 0 };
            let waiting = self.lanes.entry(pod.lane.id).or_insert_with(new_lane);
            if has_reservation {
                waiting.reserved += 1;
            } else {
                waiting.pods.insert(rank, WaitingPod::of(&pod));
            }
            pod.lane = waiting.lane.clone();
        }
        if let Some(key) = &gang_key {
            let gang = self.gangs.entry(key.clone()).or_default();
            gang.count(&pod, 1);
            if pod.phase == PodPhase::Waiting {
                gang.lanes.insert(pod.lane.id);
            }
        }
        self.changed.insert(gang_key.map_or(QueueItem::Lane(pod.lane.id), QueueItem::Gang));
        self.pods.insert(pod.uid, TrackedPod { pod, was_offered, rank, has_reservation });
    }

    pub fn remove_pod(&mut self, uid: PodUid) {
        self.remove(uid);
    }

    fn remove(&mut self, uid: PodUid) -> Option<TrackedPod> {
        let tracked = self.pods.remove(&uid)?;
        let pod = &tracked.pod;
        let lane = pod.lane.id;
        let mut is_emptied = false;
        if pod.phase == PodPhase::Waiting
            && let Some(waiting) = self.lanes.get_mut(&lane)
        {
            waiting.reserved -= usize::from(tracked.has_reservation);
            waiting.pods.remove(&tracked.rank);
            is_emptied = waiting.pods.is_empty() && waiting.reserved == 0;
        }
        if is_emptied {
            self.lanes.remove(&lane);
            self.emptied_lanes.push(lane);
        }
        let gang_key = pod.lane.gang();
        if let Some(gang) = gang_key.as_ref().and_then(|key| self.gangs.get_mut(key)) {
            gang.count(pod, -1);
            if is_emptied {
                gang.lanes.remove(&lane);
            }
        }
        self.changed.insert(gang_key.map_or(QueueItem::Lane(lane), QueueItem::Gang));
        Some(tracked)
    }

    /// Does nothing for a pod that no longer waits, so a late result is harmless.
    pub fn mark_placed(&mut self, uid: PodUid) {
        if let Some((pod, _)) = self.waiting(uid) {
            self.set_pod(QueuedPod { phase: PodPhase::Placed, ..pod.clone() });
        }
    }

    /// Returns whether this is the pod's first offer.
    pub fn mark_offered(&mut self, uid: PodUid) -> bool {
        let Some(tracked) = self.pods.get_mut(&uid) else { return false };
        !std::mem::replace(&mut tracked.was_offered, true)
    }

    pub fn set_binding(&mut self, key: BindingKey, binding: Option<Binding>) -> &Gang {
        let key = Arc::new(key);
        self.changed.insert(QueueItem::Gang(key.clone()));
        let gang = self.gangs.entry(key).or_default();
        gang.binding = binding;
        gang
    }

    pub fn gang_of(&self, lane: &Lane) -> Option<&Gang> {
        self.gangs.get(&lane.gang()?)
    }

    pub fn queue_of<'a>(&'a self, lane: &'a Lane) -> &'a str {
        self.gang_of(lane).and_then(Gang::queue).unwrap_or(&lane.queue)
    }

    /// A gang's lanes whose shapes have no blocker.
    pub fn unblocked_lanes<'a>(&'a self, gang: &'a Gang) -> impl Iterator<Item = &'a WaitingLane> {
        let lanes = gang.lanes.iter().map(|id| &self.lanes[id]);
        lanes.filter(|waiting| waiting.lane.shape.blocker.is_none())
    }

    /// How many of a gang's members wait with no blocker.
    pub fn unblocked_members(&self, gang: &Gang) -> usize {
        self.unblocked_lanes(gang).map(|waiting| waiting.pods.len() + waiting.reserved).sum()
    }

    /// A role with too few members that wait with no blocker, and how many more it needs.
    pub fn incomplete_role<'a>(&self, gang: &'a Gang) -> Option<(&'a str, usize)> {
        gang.missing_roles().find_map(|(role, missing)| {
            let lanes = self.unblocked_lanes(gang);
            let of_role =
                lanes.filter(|waiting| waiting.lane.shape.attributes.role.as_deref() == Some(role));
            let waiting: usize = of_role.map(|waiting| waiting.pods.len() + waiting.reserved).sum();
            (waiting < missing).then(|| (role, missing - waiting))
        })
    }

    pub fn has_reservation(&self, gang: &Gang) -> bool {
        self.unblocked_lanes(gang).any(|waiting| waiting.reserved > 0)
    }

    pub fn is_terminating(&self, uid: PodUid) -> bool {
        self.pods.get(&uid).is_some_and(|tracked| tracked.pod.phase == PodPhase::Terminating)
    }

    /// A pod that waits, with its key in its lane.
    pub fn waiting(&self, uid: PodUid) -> Option<(&QueuedPod, Rank)> {
        let tracked =
            self.pods.get(&uid).filter(|tracked| tracked.pod.phase == PodPhase::Waiting)?;
        Some((&tracked.pod, tracked.rank))
    }

    /// Sets, replaces or removes a reservation, which takes its pods out of their lanes or puts
    /// them back.
    pub fn set_reservation(&mut self, id: ReservationId, reservation: Option<Arc<Reservation>>) {
        let members = |reservation: &Arc<Reservation>| -> Vec<PodUid> {
            reservation.members.iter().map(|(uid, _)| *uid).collect()
        };
        let before = self.reservations.remove(&id).as_ref().map(members).unwrap_or_default();
        let after = reservation.as_ref().map(members).unwrap_or_default();
        for uid in &before {
            self.reserved_pods.remove(uid);
        }
        self.reserved_pods.extend(&after);
        self.changed.insert(QueueItem::Reserved(id));
        if let Some(reservation) = reservation {
            self.reservations.insert(id, reservation);
        }
        if before == after {
            return;
        }
        for uid in before.into_iter().chain(after) {
            if let Some((pod, _)) = self.waiting(uid) {
                self.set_pod(pod.clone());
            }
        }
    }

    pub fn forget_gang_if_empty(&mut self, key: &Arc<BindingKey>) {
        if self.gangs.get(key).is_some_and(|gang| {
            gang.binding.is_none() && gang.priorities.is_empty() && gang.succeeded == 0
        }) {
            self.gangs.remove(key);
        }
    }

    pub fn mark_all_changed(&mut self) {
        let lone = self.lanes.iter().filter(|(_, waiting)| waiting.lane.binding.is_none());
        self.changed.extend(lone.map(|(id, _)| QueueItem::Lane(*id)));
        self.changed.extend(self.gangs.keys().cloned().map(QueueItem::Gang));
    }
}
