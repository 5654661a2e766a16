//! A simulated cluster: a ledger in memory, the two scheduler cores, and a virtual clock.
//!
//! Every change to a pod is a lifecycle command. The world plays the parts around the ledger: the
//! submitter, the executor that runs pods, the timers, and the bus between the cores.

mod budgets;
mod commands;
mod dependencies;
mod idle;
mod jobs;
mod load;
mod notifications;
mod past_usage;
mod pods;
mod ranking;
mod scheduling;

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use berth_lifecycle::MemoryLedger;
use berth_model::HashMap;
use berth_model::allocation::{Allocation, Eviction};
use berth_model::changes::{Changes, QueueState};
use berth_model::node::{Capacity, NodeId};
use berth_model::pod::LaneId;
use berth_model::reason::Reason;
use berth_model::reservation::Reservation;
use berth_model::time::Timestamp;
use berth_scheduler::allocator::{self, Options};
use berth_scheduler::queueing;

use self::budgets::Budgets;
use self::dependencies::Dependencies;
use self::notifications::PendingChanges;
use self::past_usage::PastUsage;
pub(crate) use self::pods::Pod;
use crate::scenario::Scenario;

const BATCH_SIZE: usize = 1024;

/// One of the scenario's arrivals, with its times.
#[derive(Clone, Copy)]
pub(crate) struct Submission {
    /// The position in the scenario's arrivals.
    pub source: usize,
    pub at: Timestamp,
    /// The declared duration, which the scheduler sees.
    pub duration: Option<Duration>,
    /// The real run time. `None` runs for ever.
    pub runs_for: Option<Duration>,
    /// Submit a single pod like the arrival's, even if the arrival is a Job.
    pub is_drawn: bool,
}

impl Submission {
    fn as_written(scenario: &Scenario, source: usize) -> Self {
        let pod = scenario.arrivals[source].pod();
        Self {
            source,
            at: scenario.start.now + pod.submit_after,
            duration: pod.duration,
            runs_for: pod.runs_for.or(pod.duration),
            is_drawn: false,
        }
    }
}

/// An exit that the simulated executor will report. The order of the fields is the order of exits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ScheduledExit {
    at: Timestamp,
    cause: ExitCause,
    pod: usize,
    attempt: i32,
}

/// A pod whose work and grace period end at the same instant has completed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum ExitCause {
    Completed,
    GraceExpired,
}

pub(crate) struct Evicted {
    pub at: Timestamp,
    pub allocation: Arc<Allocation>,
    pub eviction: Eviction,
    /// The first pod of the group that the eviction was for.
    pub preemptor: Option<usize>,
}

pub struct World<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) now: Timestamp,
    has_begun: bool,
    ledger: MemoryLedger,
    budgets: Budgets,
    past_usage: PastUsage,
    pub(crate) capacity: Capacity,
    largest_card_mib: u32,
    /// When each pod whose cards fall idle is due to be marked.
    idle_checks: BTreeSet<(Timestamp, usize)>,
    dependencies: Dependencies,
    /// By node id: the scenario's nodes, and then any that only prebound pods name.
    node_names: Vec<&'a str>,

    /// In order of time.
    submissions: VecDeque<Submission>,
    exits: BinaryHeap<Reverse<ScheduledExit>>,

    pub(crate) allocator: allocator::Core,
    queueing: queueing::Core,
    pending_changes: PendingChanges,
    /// Whether refusals say why, which costs a look at every class of node.
    pub(crate) wants_reasons: bool,
    pub(crate) reasons: HashMap<LaneId, Arc<Reason>>,

    /// By pod number, which is the order of arrival.
    pub(crate) pods: Vec<Pod>,
    /// The allocations that have ended, and when.
    pub(crate) past_allocations: Vec<(Arc<Allocation>, Timestamp)>,
    pub(crate) evicted: Vec<Evicted>,
    /// When a pod last arrived, started or ended.
    last_activity: Timestamp,
}

impl<'a> World<'a> {
    pub fn new(scenario: &'a Scenario, options: Options) -> Self {
        let arrivals =
            scenario.arrivals.iter().enumerate().filter(|(_, arrival)| arrival.progress.is_none());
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
        let listed = start.nodes.iter().filter(|node| node.spec.is_some());
        let mut world = Self {
            scenario,
            now: start.now,
            has_begun: false,
            ledger: MemoryLedger::default(),
            budgets: Budgets::new(start),
            past_usage: PastUsage::new(start),
            capacity: Capacity::of(listed.map(|node| &node.usage)),
            idle_checks: BTreeSet::new(),
            largest_card_mib: start
                .nodes
                .iter()
                .filter_map(|node| Some(node.usage.cards.first()?.memory_mib))
                .max()
                .unwrap_or(0),
            dependencies: Dependencies::new(scenario),
            node_names: start.nodes.iter().map(|node| node.name.as_str()).collect(),
            pods: Vec::with_capacity(start.pods.len() + submissions.len()),
            submissions: submissions.into(),
            exits: BinaryHeap::new(),
            allocator: allocator::Core::new(options),
            queueing: queueing::Core::new(BATCH_SIZE),
            pending_changes: PendingChanges::default(),
            wants_reasons: true,
            reasons: HashMap::default(),
            past_allocations: Vec::new(),
            evicted: Vec::new(),
            last_activity: start.now,
        };
        world.load_snapshot();
        world.allocator.set_past_runs(&start.past_runs);
        world.notify_cores(Changes {
            capacity: Some(world.capacity.clone()),
            advance_reservations: Some(start.advance_reservations.clone()),
            bindings: scenario.bindings.values().cloned().collect(),
            ..Changes::default()
        });
        for pod in world.pods.iter().filter(|pod| !pod.is_waiting()) {
            world.allocator.record_past_demand(&pod.lane.shape, 1);
        }
        world
            .allocator
            .set_expected_workload(scenario.arrivals.iter().map(|arrival| &*arrival.pod().shape));
        world
    }

    /// Runs until nothing more can happen, or for `length`. After each instant, `progress` is called
    /// with the number of pods submitted so far.
    pub fn run(mut self, length: Option<Duration>, progress: impl Fn(u64)) -> Self {
        let until = length.map(|length| self.scenario.start.now + length);
        while self.advance(until) {
            progress(self.pods.len() as u64);
        }
        self.now = until.unwrap_or(self.now);
        self.refresh_reasons();
        self.now = until.unwrap_or(self.last_activity);
        self
    }

    /// Processes the next instant at which something happens. False if there is none by `until`.
    pub(crate) fn advance(&mut self, until: Option<Timestamp>) -> bool {
        let next = self.next_instant(until.is_some());
        let Some(now) = next.filter(|at| until.is_none_or(|until| *at <= until)) else {
            return false;
        };
        self.now = now;
        self.has_begun = true;
        let changed_budgets = self.budgets.advance(now, &self.ledger.state.usage);
        self.pending_changes.touched.queues.extend(changed_budgets);
        self.count_past_usage();
        let first_new = self.pods.len();
        self.exit_due_runs();
        self.mark_idle_pods();
        self.advance_due_jobs();
        self.submit_due_work();
        self.end_due_dependencies();
        self.schedule();
        for pod in self.pods[first_new..].iter_mut().filter(|pod| pod.is_waiting()) {
            pod.first_reason = self.reasons.get(&pod.lane.id).cloned();
        }
        true
    }

    fn next_instant(&mut self, has_end: bool) -> Option<Timestamp> {
        if !self.has_begun {
            return Some(self.now);
        }
        let submission = self.submissions.front().map(|next| next.at);
        let work =
            [self.next_exit(), submission, self.ledger.next_due_job()].into_iter().flatten().min();
        let budget = self.budgets.next_change(&self.ledger.state.usage, has_end, work.is_some());
        // Past usage matters only to pods that wait, and could keep a run with no other events going for ever.
        let past_usage = self
            .past_usage
            .next_update()
            .filter(|_| (has_end || work.is_some()) && self.queueing.has_parked());
        let next = [work, self.next_idle_check(), self.queueing.next_timer(), budget, past_usage]
            .into_iter()
            .flatten()
            .min()?;
        Some(next.max(self.now))
    }

    /// Discards the exits of runs that have already ended in another way.
    fn next_exit(&mut self) -> Option<Timestamp> {
        while let Some(Reverse(exit)) = self.exits.peek() {
            if self.pods[exit.pod].is_running(exit.attempt) {
                return Some(exit.at);
            }
            self.exits.pop();
        }
        None
    }

    pub(crate) fn node_name(&self, node: NodeId) -> &'a str {
        self.node_names[node.0 as usize]
    }

    /// In order of pod number.
    pub(crate) fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.pods.iter().filter_map(|pod| pod.allocation.as_deref())
    }

    pub(crate) fn reservations(&self) -> impl Iterator<Item = &Arc<Reservation>> {
        self.ledger.state.reservations.values()
    }

    pub(crate) fn queue_state(&self, name: &str) -> Option<QueueState> {
        Some(QueueState {
            name: name.to_owned(),
            spec: self.ledger.state.queues.get(name)?.clone(),
            used: self.ledger.state.usage.queues[name].used.clone(),
            is_over_budget: self.budgets.is_over(name),
            past_usage: self.past_usage.of(name),
        })
    }
}
