//! Keeps the clock, and stands in for the ledger and the bus between the two cores.

mod budgets;
mod deadlines;
mod ledger;
mod pods;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque};
use std::sync::Arc;

use berth_allocator::{self as allocator, Options};
use berth_model::allocation::{Allocation, Eviction};
use berth_model::batch::GroupResult;
use berth_model::changes::Changes;
use berth_model::job::JobProgress;
use berth_model::node::{Capacity, NodeId};
use berth_model::pod::{LaneId, PodUid};
use berth_model::reason::Reason;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_model::usage::{ClusterUsage, QueueUsage};
use berth_model::{HashMap, HashSet};
use berth_queue_binding as queues;

use self::budgets::Budgets;
use self::ledger::Unheard;
pub(crate) use self::pods::{Pod, Submission};
use crate::Scenario;

const BATCH_SIZE: usize = 1024;
/// In one instant. Only a bug gets there, and had better fail than hang.
const ROUNDS_PER_POD_MAX: usize = 1000;

/// At one instant, completions come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Departure {
    Succeeds,
    Requeues,
}

pub(crate) struct Evicted {
    pub at: Millis,
    pub claim: Arc<Allocation>,
    pub eviction: Eviction,
    /// The first pod of the group that it made room for.
    pub taker: Option<usize>,
}

pub struct World<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) now: Millis,
    /// When a pod last arrived, started or ended.
    pub(crate) last_activity: Millis,
    pub(crate) pods: Vec<Pod>,
    /// The claims that have ended, and when.
    pub(crate) past: Vec<(Arc<Allocation>, Millis)>,
    pub(crate) evicted: Vec<Evicted>,
    pub(crate) holds: BTreeMap<PodUid, Arc<Reservation>>,
    pub(crate) reasons: HashMap<LaneId, Arc<Reason>>,
    pub(crate) books: ClusterUsage,
    pub(crate) budgets: Budgets,
    pub(crate) allocator: allocator::Core,
    queues: queues::Core,
    /// The scenario's nodes, and then any that only facts name.
    node_ids: HashMap<&'a str, NodeId>,
    pub(crate) node_names: Vec<&'a str>,
    pod_names: HashSet<(&'a str, String)>,
    jobs: HashMap<usize, JobProgress>,
    /// In order of time.
    submissions: VecDeque<Submission>,
    /// Each with its pod, and how often that had been requeued when it was placed.
    departures: BinaryHeap<Reverse<(Millis, Departure, usize, u32)>>,
    /// Of Jobs, each with its place among the scenario's arrivals.
    deadlines: BTreeSet<(Millis, usize)>,
    unheard: Unheard,
    has_begun: bool,
    /// Saying why a pod waits costs a look at every class of node.
    pub(crate) wants_reasons: bool,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario, options: Options) -> Self {
        let arrivals =
            scenario.arrivals.iter().enumerate().filter(|(_, own)| own.progress.is_none());
        let submissions = arrivals.map(|(source, _)| Submission::as_written(scenario, source));
        Self::with(scenario, options, submissions.collect())
    }

    pub(crate) fn with(
        scenario: &'a Scenario,
        options: Options,
        mut submissions: Vec<Submission>,
    ) -> Self {
        let start = &scenario.start;
        submissions.sort_by_key(|submission| submission.at);
        let queue_book = |(name, spec): (&String, &berth_model::queue::QueueSpec)| {
            (
                name.clone(),
                QueueUsage {
                    parent: spec.parent.clone(),
                    limit: spec.limit.clone(),
                    ..QueueUsage::default()
                },
            )
        };
        let ids = || (0..).map(NodeId);
        let parents = start.catalog.queues.values().filter_map(|spec| spec.parent.clone());
        let mut world = Self {
            scenario,
            now: start.now,
            last_activity: start.now,
            pods: Vec::new(),
            past: Vec::new(),
            evicted: Vec::new(),
            holds: start.holds.iter().map(|hold| (hold.id(), hold.clone())).collect(),
            reasons: HashMap::default(),
            books: ClusterUsage {
                nodes: ids().zip(start.nodes.iter().map(|node| node.book.without_pods())).collect(),
                queues: start.catalog.queues.iter().map(queue_book).collect(),
                below: parents.map(|parent| (parent, Default::default())).collect(),
            },
            budgets: Budgets::new(start),
            allocator: allocator::Core::new(options),
            queues: queues::Core::new(BATCH_SIZE),
            node_ids: start.nodes.iter().map(|node| node.name.as_str()).zip(ids()).collect(),
            node_names: start.nodes.iter().map(|node| node.name.as_str()).collect(),
            pod_names: HashSet::default(),
            jobs: HashMap::default(),
            submissions: submissions.into(),
            departures: BinaryHeap::new(),
            deadlines: BTreeSet::new(),
            unheard: Unheard::default(),
            has_begun: false,
            wants_reasons: true,
        };
        world.resume_pods();
        world.unheard.nodes = ids().take(start.nodes.len()).collect();
        world.unheard.queues =
            start.catalog.queues.keys().map(|name| name.as_str().into()).collect();
        world.unheard.holds = world.holds.keys().copied().collect();
        let listed = start.nodes.iter().filter(|node| node.spec.is_some());
        world.spread_news(Changes {
            capacity: Some(Capacity::of(listed.map(|node| &node.book))),
            bindings: scenario.bindings.values().cloned().collect(),
            ..Changes::default()
        });
        for pod in world.pods.iter().filter(|pod| !pod.is_waiting()) {
            world.allocator.remember(&pod.lane.shape, 1);
        }
        world.allocator.foresee(scenario.arrivals.iter().map(|arrival| &*arrival.pod().shape));
        world
    }

    /// Runs until nothing more can happen, or for `length`. `progress` hears how many pods have
    /// been submitted.
    pub fn run(mut self, length: Option<Millis>, progress: impl Fn(u64)) -> Self {
        let until = length.map(|length| self.scenario.start.now + length);
        while self.advance(until) {
            progress(self.pods.len() as u64);
        }
        self.now = until.unwrap_or(self.now);
        self.refresh_reasons();
        self.now = until.unwrap_or(self.last_activity);
        self
    }

    pub(crate) fn refresh_reasons(&mut self) {
        self.spread_news(Changes::default());
        self.tell_queues(queues::Event::Refresh(usize::MAX));
        self.schedule();
    }

    /// Goes to the next instant at which something happens, and does it. False if there is none.
    pub(crate) fn advance(&mut self, until: Option<Millis>) -> bool {
        let Some(now) =
            self.next_instant(until.is_some()).filter(|at| until.is_none_or(|until| *at <= until))
        else {
            return false;
        };
        (self.now, self.has_begun) = (now, true);
        self.unheard.queues.extend(self.budgets.advance(now, &self.books));
        let first_new = self.pods.len();
        self.depart_due();
        self.fail_overdue_jobs();
        while let Some(submission) = self.submissions.pop_front_if(|next| next.at <= now) {
            self.submit(submission);
        }
        self.schedule();
        for pod in self.pods[first_new..].iter_mut().filter(|pod| pod.is_waiting()) {
            pod.first_reason = self.reasons.get(&pod.lane.id).cloned();
        }
        true
    }

    fn next_instant(&mut self, has_end: bool) -> Option<Millis> {
        if !self.has_begun {
            return Some(self.now);
        }
        while self
            .departures
            .peek()
            .is_some_and(|Reverse((.., pod, attempt))| !self.pods[*pod].runs(*attempt))
        {
            self.departures.pop();
        }
        let departure = self.departures.peek().map(|Reverse((at, ..))| *at);
        let submission = self.submissions.front().map(|next| next.at);
        let next = departure.into_iter().chain(submission).chain(self.next_deadline()).min();
        let of_budgets = self.budgets.next_change(&self.books, has_end, next.is_some());
        next.into_iter()
            .chain(self.queues.next_timer())
            .chain(of_budgets)
            .min()
            .map(|at| at.max(self.now))
    }

    fn schedule(&mut self) {
        self.spread_news(Changes::default());
        let mut rounds = 0_usize;
        while let Some(batch) = self.tell_queues(queues::Event::Ready) {
            rounds += 1;
            assert!(
                rounds <= ROUNDS_PER_POD_MAX * (self.pods.len() + 1),
                "scheduling does not settle: {batch:?}"
            );
            let verdicts = self.allocate(batch);
            self.tell_queues(queues::Event::Answered(verdicts));
            self.tell_queues_of_commit();
        }
    }

    fn tell_queues(&mut self, event: queues::Event) -> Option<berth_model::batch::Batch> {
        let mut batch = None;
        for effect in self.queues.step(event) {
            match effect {
                queues::Effect::Place(next) => batch = Some(next),
                queues::Effect::Explain(reasons) => {
                    reasons.into_iter().for_each(|(lane, reason)| match reason {
                        Some(reason) => drop(self.reasons.insert(lane, Arc::new(reason))),
                        None => drop(self.reasons.remove(&lane)),
                    })
                }
                queues::Effect::Reread(_) => unreachable!("here the cores' views are never behind"),
            }
        }
        batch
    }

    fn allocate(&mut self, mut batch: berth_model::batch::Batch) -> Vec<GroupResult> {
        batch.groups.iter_mut().for_each(|group| group.explain &= self.wants_reasons);
        let mut event = allocator::Event::Offered(batch);
        loop {
            event = match self.allocator.step(event).pop() {
                Some(allocator::Effect::Commit(plan)) => {
                    let done = vec![true; plan.groups.len()];
                    plan.groups.into_iter().for_each(|group| self.commit(group));
                    allocator::Event::Committed(done)
                }
                Some(allocator::Effect::Answer(verdicts)) => return verdicts,
                _ => unreachable!("the allocator ends each step with a commit or an answer"),
            };
        }
    }
}
