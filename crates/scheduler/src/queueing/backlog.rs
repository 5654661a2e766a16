//! The pods that the queues care about, sorted into lanes and gangs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use berth_fairness::Rank;
use berth_model::pod::{Lane, LaneId, Outcome, PodUid, QueuedPod, PodPhase};
use berth_model::queue::{Binding, BindingKey};
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};

/// What takes a turn.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Turn {
    /// The pods of a lane, one by one.
    Lane(LaneId),
    /// A gang that has yet to start.
    Gang(Arc<BindingKey>),
    /// The group that a hold is for.
    Held(PodUid),
    /// Those pods of a parked lane that are short enough for held room.
    Backfill(LaneId),
}

#[derive(Clone, Copy)]
pub struct Waiting {
    pub uid: PodUid,
    pub since: Millis,
    pub duration: Option<Millis>,
    pub evictions: u32,
}

impl Waiting {
    pub fn of(pod: &QueuedPod) -> Self {
        Self { uid: pod.uid, since: pod.since, duration: pod.duration, evictions: pod.evictions }
    }
}

pub struct WaitingLane {
    pub lane: Arc<Lane>,
    /// Those that have no hold. A gang's members rank by age alone here, since they share the
    /// gang's priority.
    pub pods: BTreeMap<Rank, Waiting>,
    /// How many more have one.
    pub held: usize,
}

/// The pods that name one binding, whether or not it exists.
#[derive(Default)]
pub struct Gang {
    pub binding: Option<Binding>,
    /// Those with pods that wait.
    pub lanes: BTreeSet<LaneId>,
    placed: usize,
    succeeded: usize,
    /// The loss that it has since got over, or has been released for.
    settled_loss: Option<Millis>,
    /// Further losses do not put its release off.
    pub first_loss: Option<Millis>,
    /// How many unfinished members have each priority.
    priorities: BTreeMap<i32, usize>,
}

impl Gang {
    /// Members that have succeeded count toward the minimum.
    pub fn started(&self) -> usize {
        let of_job = self.binding.as_ref().map_or(0, |binding| binding.job_succeeded as usize);
        self.placed + self.succeeded.max(of_job)
    }

    /// How many more must start together.
    pub fn need(&self) -> usize {
        self.binding
            .as_ref()
            .map_or(0, |binding| (binding.spec.min_member as usize).saturating_sub(self.started()))
    }

    /// When it lost a member that it cannot run without, if the rest still do.
    pub fn broken_at(&self) -> Option<Millis> {
        let lost_at = self.binding.as_ref()?.lost_at.filter(|at| Some(*at) != self.settled_loss);
        lost_at.filter(|_| self.placed > 0 && self.need() > 0)
    }

    pub fn settle_loss(&mut self) {
        self.first_loss = None;
        self.settled_loss = self.binding.as_ref().and_then(|binding| binding.lost_at);
    }

    pub fn queue(&self) -> Option<&str> {
        self.binding.as_ref().map(|binding| binding.spec.queue.as_str())
    }

    fn priority(&self) -> i32 {
        let of_members = || self.priorities.last_key_value().map(|(priority, _)| *priority);
        self.binding.as_ref().and_then(|binding| binding.priority).or_else(of_members).unwrap_or(0)
    }

    fn count(&mut self, pod: &QueuedPod, by: isize) {
        let add = |count: &mut usize| *count = count.saturating_add_signed(by);
        match pod.stage {
            PodPhase::Finished(_) => return add(&mut self.succeeded),
            PodPhase::Placed => add(&mut self.placed),
            PodPhase::Waiting | PodPhase::Leaving => {}
        }
        add(self.priorities.entry(pod.priority).or_default());
        if self.priorities[&pod.priority] == 0 {
            self.priorities.remove(&pod.priority);
        }
    }
}

struct Tracked {
    pod: QueuedPod,
    offered: bool,
    /// Its key in its lane.
    rank: Rank,
    is_held: bool,
}

#[derive(Default)]
pub struct Backlog {
    pods: HashMap<PodUid, Tracked>,
    pub lanes: HashMap<LaneId, WaitingLane>,
    pub gangs: HashMap<Arc<BindingKey>, Gang>,
    /// The lone lanes and the gangs that have changed since they were last reviewed.
    pub changed: BTreeSet<Turn>,
    pub emptied_lanes: Vec<LaneId>,
    pub holds: BTreeMap<PodUid, Arc<Reservation>>,
    held_pods: HashSet<PodUid>,
    /// By queue.
    priority_caps: HashMap<String, i32>,
}

impl Backlog {
    fn capped(&self, queue: &str, priority: i32) -> i32 {
        self.priority_caps.get(queue).map_or(priority, |cap| priority.min(*cap))
    }

    pub fn priority_of(&self, gang: &Gang) -> i32 {
        gang.binding
            .as_ref()
            .map_or(gang.priority(), |binding| self.capped(&binding.spec.queue, gang.priority()))
    }

    pub fn set_priority_caps(&mut self, caps: HashMap<String, i32>) {
        if std::mem::replace(&mut self.priority_caps, caps) != self.priority_caps {
            let pods: Vec<QueuedPod> =
                self.pods.values().map(|tracked| tracked.pod.clone()).collect();
            pods.into_iter().for_each(|pod| self.set_pod(pod));
        }
    }

    pub fn set_pod(&mut self, mut pod: QueuedPod) {
        let offered = self.remove(pod.uid).is_some_and(|old| old.offered);
        let gang_key = pod.lane.gang();
        let matters = match pod.stage {
            PodPhase::Waiting => true,
            PodPhase::Placed | PodPhase::Leaving | PodPhase::Finished(Outcome::Succeeded) => {
                gang_key.is_some()
            }
            PodPhase::Finished(Outcome::Failed) => false,
        };
        if !matters {
            return;
        }
        let rank = Rank::new(
            if gang_key.is_some() { 0 } else { self.capped(&pod.lane.queue, pod.priority) },
            pod.arrival,
        );
        let is_held = self.held_pods.contains(&pod.uid);
        if pod.stage == PodPhase::Waiting {
            let new_lane =
                || WaitingLane { lane: pod.lane.clone(), pods: BTreeMap::new(), held: 0 };
            let waiting = self.lanes.entry(pod.lane.id).or_insert_with(new_lane);
            if is_held {
                waiting.held += 1;
            } else {
                waiting.pods.insert(rank, Waiting::of(&pod));
            }
            pod.lane = waiting.lane.clone();
        }
        if let Some(key) = &gang_key {
            let gang = self.gangs.entry(key.clone()).or_default();
            gang.count(&pod, 1);
            gang.lanes.extend((pod.stage == PodPhase::Waiting).then_some(pod.lane.id));
        }
        self.changed.insert(gang_key.map_or(Turn::Lane(pod.lane.id), Turn::Gang));
        self.pods.insert(pod.uid, Tracked { pod, offered, rank, is_held });
    }

    pub fn remove_pod(&mut self, uid: PodUid) {
        self.remove(uid);
    }

    fn remove(&mut self, uid: PodUid) -> Option<Tracked> {
        let tracked = self.pods.remove(&uid)?;
        let (pod, lane) = (&tracked.pod, tracked.pod.lane.id);
        let waiting = self.lanes.get_mut(&lane).filter(|_| pod.stage == PodPhase::Waiting);
        let without_pods = waiting.is_some_and(|waiting| {
            waiting.held -= usize::from(tracked.is_held);
            waiting.pods.remove(&tracked.rank);
            waiting.pods.is_empty() && waiting.held == 0
        });
        if without_pods {
            self.lanes.remove(&lane);
            self.emptied_lanes.push(lane);
        }
        let gang_key = pod.lane.gang();
        if let Some(gang) = gang_key.as_ref().and_then(|key| self.gangs.get_mut(key)) {
            gang.count(pod, -1);
            if without_pods {
                gang.lanes.remove(&lane);
            }
        }
        self.changed.insert(gang_key.map_or(Turn::Lane(lane), Turn::Gang));
        Some(tracked)
    }

    /// A late word about a pod that has since moved on, or gone, changes nothing.
    pub fn mark_placed(&mut self, uid: PodUid) {
        if let Some(tracked) =
            self.pods.get(&uid).filter(|tracked| tracked.pod.stage == PodPhase::Waiting)
        {
            self.set_pod(QueuedPod { stage: PodPhase::Placed, ..tracked.pod.clone() });
        }
    }

    /// Whether this is the first time.
    pub fn mark_offered(&mut self, uid: PodUid) -> bool {
        self.pods
            .get_mut(&uid)
            .is_some_and(|tracked| !std::mem::replace(&mut tracked.offered, true))
    }

    pub fn set_binding(&mut self, key: BindingKey, binding: Option<Binding>) -> &Gang {
        let key = Arc::new(key);
        self.changed.insert(Turn::Gang(key.clone()));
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

    /// A pod that waits, with its key in its lane.
    pub fn waiting(&self, uid: PodUid) -> Option<(&QueuedPod, Rank)> {
        let tracked = self.pods.get(&uid).filter(|tracked| tracked.pod.stage == PodPhase::Waiting)?;
        Some((&tracked.pod, tracked.rank))
    }

    /// Sets, replaces or removes a hold, which takes its pods out of their lanes or puts them back.
    pub fn set_hold(&mut self, id: PodUid, hold: Option<Arc<Reservation>>) {
        let old = self.holds.remove(&id);
        let members = |hold: &Option<Arc<Reservation>>| -> Vec<PodUid> {
            hold.iter().flat_map(|hold| &hold.members).map(|(uid, _)| *uid).collect()
        };
        let (before, after) = (members(&old), members(&hold));
        before.iter().for_each(|uid| _ = self.held_pods.remove(uid));
        self.held_pods.extend(&after);
        self.changed.insert(Turn::Held(id));
        self.holds.extend(hold.map(|hold| (id, hold)));
        for uid in before.iter().chain(&after).filter(|_| before != after) {
            self.waiting(*uid)
                .map(|(pod, _)| pod.clone())
                .into_iter()
                .for_each(|pod| self.set_pod(pod));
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
        self.changed.extend(lone.map(|(id, _)| Turn::Lane(*id)));
        self.changed.extend(self.gangs.keys().cloned().map(Turn::Gang));
    }
}
