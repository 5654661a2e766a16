//! Stands in for the ledger and the bus between the two cores, and keeps the clock.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, VecDeque};
use std::sync::Arc;

use berth_allocator as allocator;
use berth_model::{
    BindingKey, Books, Changes, HashMap, HashSet, JobProgress, Lane, LaneId, NodeId, NodeState,
    Outcome, Placement, PlannedGroup, PodRecord, PodUid, QueueBook, QueueState, QueuedPod, Reason,
    Spec, Stage, Stored, Turnover, Verdict, job_pod_name, place_fact,
};
use berth_planner::Policy;
use berth_queue_binding as queues;
use uuid::Uuid;

use crate::Scenario;

const BATCH_SIZE: usize = 1024;

/// Times are in milliseconds.
pub(crate) struct Pod {
    /// Its Pod or Job among the scenario's arrivals.
    pub source: usize,
    /// Its name and index, if a Job made it.
    of_job: Option<(String, u32)>,
    pub lane: Arc<Lane>,
    pub queue: Arc<str>,
    pub submitted: u64,
    pub placed: Option<(u64, Placement)>,
    pub finished: Option<(u64, Outcome)>,
    /// Why it did not start at once.
    pub first_reason: Option<Arc<Reason>>,
}

/// What has been written since the cores last heard.
#[derive(Default)]
struct Unheard {
    nodes: BTreeSet<NodeId>,
    queues: BTreeSet<Arc<str>>,
    pods: Vec<usize>,
    ended: u64,
}

pub struct World<'a> {
    pub(crate) scenario: &'a Scenario,
    pub(crate) pods: Vec<Pod>,
    pub(crate) now: u64,
    pub(crate) reasons: HashMap<LaneId, Arc<Reason>>,
    allocator: allocator::Core,
    queues: queues::Core,
    books: Books,
    /// The scenario's nodes, and then any that only facts name.
    node_ids: HashMap<&'a str, NodeId>,
    pod_names: HashSet<(&'a str, String)>,
    lanes: HashMap<LaneId, Arc<Lane>>,
    jobs: HashMap<usize, JobProgress>,
    completions: BinaryHeap<Reverse<(u64, usize)>>,
    unheard: Unheard,
}

/// A pod's UID is its number, so that a run's output does not vary.
fn uid_of(pod: usize) -> PodUid {
    PodUid(Uuid::from_u128(pod as u128 + 1))
}

fn number_of(uid: PodUid) -> usize {
    uid.0.as_u128() as usize - 1
}

impl<'a> World<'a> {
    /// Runs until nothing more can happen, or through `until`. `progress` hears how many pods have
    /// been submitted.
    pub fn run(
        scenario: &'a Scenario,
        policy: Policy,
        until: Option<u64>,
        progress: impl Fn(u64),
    ) -> Self {
        let mut world = Self::new(scenario, policy);
        let submit_at = |source: &usize| scenario.arrivals[*source].pod().submit_at_millis;
        let mut arrivals: Vec<usize> = (0..scenario.arrivals.len()).collect();
        arrivals.sort_by_key(submit_at);
        let mut arrivals = VecDeque::from(arrivals);

        loop {
            let next_completion = world.completions.peek().map(|Reverse((at, _))| *at);
            let next = next_completion.into_iter().chain(arrivals.front().map(submit_at)).min();
            let Some(now) = next.filter(|next| until.is_none_or(|until| *next <= until)) else {
                break;
            };
            world.now = now;
            let first_new = world.pods.len();
            world.complete_due();
            while let Some(source) = arrivals.pop_front_if(|source| submit_at(source) == now) {
                world.submit(source);
            }
            world.schedule();
            for pod in world.pods[first_new..]
                .iter_mut()
                .filter(|pod| pod.placed.is_none() && pod.finished.is_none())
            {
                pod.first_reason = world.reasons.get(&pod.lane.id).cloned();
            }
            progress(world.pods.len() as u64);
        }
        world.now = until.unwrap_or(world.now);
        world.tell_queues(queues::Event::Refresh(usize::MAX));
        world.schedule();
        world
    }

    fn new(scenario: &'a Scenario, policy: Policy) -> Self {
        let queue_book = |(name, spec): (&String, &berth_model::QueueSpec)| {
            (name.clone(), QueueBook { limit: spec.limit.clone(), ..QueueBook::default() })
        };
        let explicit_pods =
            scenario.arrivals.iter().filter(|arrival| matches!(arrival.object.spec, Spec::Pod(_)));
        let mut world = Self {
            scenario,
            pods: Vec::new(),
            now: 0,
            reasons: HashMap::default(),
            allocator: allocator::Core::new(policy, 0),
            queues: queues::Core::new(BATCH_SIZE),
            books: Books {
                nodes: scenario.nodes.iter().map(|node| (node.id, node.book.clone())).collect(),
                queues: scenario.catalog.queues.iter().map(queue_book).collect(),
            },
            node_ids: scenario
                .nodes
                .iter()
                .map(|node| (node.spec.name.as_str(), node.id))
                .collect(),
            pod_names: explicit_pods
                .map(|pod| (pod.object.key.namespace.as_str(), pod.object.key.name.clone()))
                .collect(),
            lanes: HashMap::default(),
            jobs: HashMap::default(),
            completions: BinaryHeap::new(),
            unheard: Unheard::default(),
        };
        world.unheard.nodes = scenario.nodes.iter().map(|node| node.id).collect();
        world.unheard.queues =
            scenario.catalog.queues.keys().map(|name| name.as_str().into()).collect();
        world.tell_queues(queues::Event::Changed(Changes {
            bindings: scenario.bindings.values().cloned().collect(),
            ..Changes::default()
        }));
        world.spread_news();
        world.allocator.foresee(scenario.arrivals.iter().map(|arrival| &*arrival.pod().shape));
        world
    }

    fn complete_due(&mut self) {
        let mut jobs = BTreeSet::new();
        while self.completions.peek().is_some_and(|Reverse((at, _))| *at <= self.now) {
            let Some(Reverse((_, number))) = self.completions.pop() else { break };
            let pod = &mut self.pods[number];
            pod.finished = Some((self.now, Outcome::Succeeded));
            if let Some((_, placement)) = &pod.placed {
                self.books.release(&pod.queue, placement);
                self.unheard.nodes.insert(placement.node);
            }
            if let Some((_, index)) = pod.of_job {
                self.jobs.entry(pod.source).or_default().pod_ended(index, Some(Outcome::Succeeded));
                jobs.insert(pod.source);
            }
            self.unheard.queues.insert(pod.queue.clone());
            self.unheard.pods.push(number);
            self.unheard.ended += 1;
        }
        jobs.into_iter().for_each(|job| self.submit(job));
    }

    /// A Pod, or whichever pods of a Job are due.
    fn submit(&mut self, source: usize) {
        let object = &self.scenario.arrivals[source].object;
        let Spec::Job(job) = &object.spec else { return self.add_pod(source, None) };
        for index in self.jobs.entry(source).or_default().start(job) {
            let mut names = (0..).map(|clashes| job_pod_name(&object.key.name, index, clashes));
            let name =
                names.find(|name| self.pod_names.insert((&object.key.namespace, name.clone())));
            self.add_pod(source, name.zip(Some(index)));
        }
    }

    fn add_pod(&mut self, source: usize, of_job: Option<(String, u32)>) {
        let arrival = &self.scenario.arrivals[source];
        let (namespace, draft) = (&arrival.object.key.namespace, arrival.pod());
        let lane = draft.lane(namespace);
        let lane = self.lanes.entry(lane.id).or_insert_with(|| Arc::new(lane)).clone();
        let binding = draft
            .binding()
            .and_then(|name| self.scenario.bindings.get(&BindingKey::new(namespace, name)));
        let queue: Arc<str> = binding.map_or(draft.queue(), |binding| &binding.spec.queue).into();
        let (number, finished) =
            (self.pods.len(), draft.outcome.map(|outcome| (self.now, outcome)));
        self.pods.push(Pod {
            source,
            of_job,
            lane,
            queue: queue.clone(),
            submitted: self.now,
            placed: None,
            finished,
            first_reason: None,
        });
        self.unheard.pods.push(number);

        if let Some(node) = draft.node.as_deref().filter(|_| finished.is_none()) {
            let next = NodeId(self.node_ids.len() as i64);
            let node = *self.node_ids.entry(node).or_insert(next);
            let placement = place_fact(
                node,
                self.books.nodes.entry(node).or_default(),
                &draft.shape,
                &draft.named_cards,
            );
            self.books.record(&queue, &placement);
            self.unheard.nodes.insert(node);
            self.unheard.queues.insert(queue);
            self.start(number, placement);
        }
    }

    fn start(&mut self, number: usize, placement: Placement) {
        let pod = &mut self.pods[number];
        pod.placed = Some((self.now, placement));
        let duration = self.scenario.arrivals[pod.source].pod().duration_millis;
        self.completions.extend(duration.map(|duration| Reverse((self.now + duration, number))));
    }

    fn spread_news(&mut self) {
        let Unheard { nodes, queues, pods, ended } = std::mem::take(&mut self.unheard);
        let nodes = nodes.into_iter().filter_map(|id| {
            let spec = self.scenario.nodes.get(id.0 as usize)?.spec.clone();
            Some(NodeState { id, spec, book: self.books.nodes[&id].clone() })
        });
        let queues = queues.into_iter().filter_map(|name| {
            let spec = self.scenario.catalog.queues.get(&*name)?.clone();
            Some(QueueState {
                name: name.to_string(),
                spec,
                used: self.books.queues[&*name].used.clone(),
            })
        });
        let turnover = Turnover { started: 0, ended };
        let changes = Changes {
            nodes: nodes.collect(),
            queues: queues.collect(),
            turnover,
            stirred: true,
            ..Changes::default()
        };
        self.allocator.step(allocator::Event::Changed(changes.clone()));
        let pods = pods.into_iter().map(|number| self.queued(number)).collect();
        self.tell_queues(queues::Event::Changed(Changes { pods, ..changes }));
    }

    fn queued(&self, number: usize) -> QueuedPod {
        let pod = &self.pods[number];
        let stage = match (pod.finished, &pod.placed) {
            (Some((_, outcome)), _) => Stage::Finished(outcome),
            (None, Some(_)) => Stage::Placed,
            (None, None) => Stage::Waiting,
        };
        let priority = self.scenario.arrivals[pod.source].priority;
        QueuedPod {
            uid: uid_of(number),
            lane: pod.lane.clone(),
            priority,
            arrival: number as i64,
            stage,
        }
    }

    fn schedule(&mut self) {
        self.spread_news();
        while let Some(batch) = self.tell_queues(queues::Event::Ready) {
            let verdicts = self.allocate(batch);
            self.tell_queues(queues::Event::Answered(verdicts));
        }
    }

    fn tell_queues(&mut self, event: queues::Event) -> Option<berth_model::Batch> {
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
                // Here the cores' views are never behind.
                queues::Effect::Reread(_) => {}
            }
        }
        batch
    }

    fn allocate(&mut self, batch: berth_model::Batch) -> Vec<Verdict> {
        let mut event = allocator::Event::Offered(batch);
        loop {
            event = match self.allocator.step(event).pop() {
                Some(allocator::Effect::Commit(groups)) => allocator::Event::Committed(
                    groups.into_iter().map(|group| self.commit(group)).collect(),
                ),
                Some(allocator::Effect::Answer(verdicts)) => return verdicts,
                _ => unreachable!("the allocator ends each step with a commit or an answer"),
            };
        }
    }

    fn commit(&mut self, group: PlannedGroup) -> bool {
        assert!(
            self.books.try_book(&group),
            "with no rival, a plan must pass the ledger's check: {group:?}"
        );
        group
            .members
            .into_iter()
            .for_each(|(member, placement)| self.start(number_of(member.uid), placement));
        true
    }

    /// Every pod submitted, as it stands at the end, in order of submission.
    pub fn records(&self) -> impl Iterator<Item = PodRecord> {
        self.pods.iter().enumerate().map(|(number, pod)| {
            let arrival = &self.scenario.arrivals[pod.source];
            let (draft, manifest) = arrival.object.pod().expect("only pods and jobs arrive");
            let chosen_node = || {
                Some(self.scenario.nodes[pod.placed.as_ref()?.1.node.0 as usize].spec.name.clone())
            };
            PodRecord {
                stored: Stored {
                    uid: uid_of(number).0,
                    manifest: manifest.get().to_owned(),
                    created: None,
                },
                name: pod
                    .of_job
                    .as_ref()
                    .map_or(&arrival.object.key.name, |(name, _)| name)
                    .clone(),
                job_index: pod.of_job.as_ref().map(|(_, index)| *index),
                assignment: draft.assignment.clone(),

                priority: arrival.priority,
                queue: pod.queue.to_string(),
                node: draft.node.clone().or_else(chosen_node),
                grants: pod
                    .placed
                    .as_ref()
                    .map(|(_, placement)| placement.grants.clone())
                    .unwrap_or_default(),
                outcome: pod.finished.map(|(_, outcome)| outcome),
                reason: self.reasons.get(&pod.lane.id).map(|reason| Reason::clone(reason)),
                placed_at_millis: pod.placed.as_ref().map(|(at, _)| *at),
                ..PodRecord::default()
            }
        })
    }
}
