//! A simulated pod's life: it arrives, starts, and succeeds or is requeued.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::allocation::{Allocation, AllocationMeta};
use berth_model::job::job_pod_name;
use berth_model::node::NodeId;
use berth_model::object::Spec;
use berth_model::pod::{Lane, Outcome, PodUid, QueuedPod, PodPhase};
use berth_model::prebound::place_prebound;
use berth_model::queue::queue_to_charge;
use berth_model::reason::Reason;
use berth_model::records::{PodRecord, Stored};
use berth_model::time::Timestamp;
use berth_model::placement::Placement;

use super::{Departure, World};
use crate::Scenario;

/// One of the scenario's arrivals, with its times.
#[derive(Clone, Copy)]
pub struct Submission {
    pub source: usize,
    pub at: Millis,
    pub duration: Option<Millis>,
    /// Without it, it runs for ever.
    pub runs_for: Option<Millis>,
    /// It is one pod like the arrival's, even if that is a Job.
    pub is_drawn: bool,
}

impl Submission {
    pub fn as_written(scenario: &Scenario, source: usize) -> Self {
        let pod = scenario.arrivals[source].pod();
        let (at, duration) = (scenario.start.now + pod.submit_after, pod.duration_millis);
        Self { source, at, duration, runs_for: pod.runs_for.or(duration), is_drawn: false }
    }
}

pub struct Pod {
    pub name: String,
    /// Its Pod or Job among the scenario's arrivals, if it has one.
    pub source: Option<usize>,
    job_index: Option<u32>,
    pub lane: Arc<Lane>,
    pub queue: Arc<str>,
    pub priority: i32,
    pub duration: Option<Millis>,
    /// From its last checkpoint.
    runs_for: Option<Millis>,
    pub submitted: Millis,
    /// When it last began to wait.
    pub since: Millis,
    /// Its waits that are over, counted from the start of the run. `None` if it has had none.
    pub waited: Option<Millis>,
    pub claim: Option<Arc<Allocation>>,
    /// The claim that it finished with.
    pub last_claim: Option<Arc<Allocation>>,
    pub outcome: Option<Outcome>,
    pub attempt: u32,
    /// In this simulation.
    pub preemptions: u32,
    /// Before it.
    earlier_preemptions: u32,
    /// Why it did not start at once.
    pub first_reason: Option<Arc<Reason>>,
}

impl Pod {
    pub fn is_waiting(&self) -> bool {
        self.claim.is_none() && self.outcome.is_none()
    }

    /// It will go on from the last checkpoint of a run of this length.
    pub(super) fn keep_checkpoint(&mut self, ran: Millis) {
        let saved = ran - self.lane.shape.preemption.unsaved(ran);
        self.runs_for = self.runs_for.map(|left| left.saturating_sub(saved));
    }

    pub(super) fn runs(&self, attempt: u32) -> bool {
        self.claim.is_some() && self.attempt == attempt
    }
}

impl<'a> World<'a> {
    fn new_pod(&self, name: String, lane: &Arc<Lane>, priority: i32) -> Pod {
        let binding = lane.gang().and_then(|key| self.scenario.bindings.get(&key));
        Pod {
            name,
            source: None,
            job_index: None,
            lane: lane.clone(),
            queue: binding.map_or(&lane.queue, |binding| &binding.spec.queue).as_str().into(),
            priority,
            duration: None,
            runs_for: None,
            submitted: self.now,
            since: self.now,
            waited: None,
            claim: None,
            last_claim: None,
            outcome: None,
            attempt: 0,
            preemptions: 0,
            earlier_preemptions: 0,
            first_reason: None,
        }
    }

    /// Takes over the pods and Jobs that the cluster had at the start.
    pub(super) fn resume_pods(&mut self) {
        let scenario = self.scenario;
        for (source, arrival) in scenario.arrivals.iter().enumerate() {
            if let Some(progress) = arrival.progress.clone() {
                self.jobs.insert(source, progress);
                self.keep_time(source);
            }
            if matches!(arrival.object.spec, Spec::Pod(_)) {
                self.pod_names
                    .insert((&arrival.object.key.namespace, arrival.object.key.name.clone()));
            }
        }
        for (number, pod) in scenario.start.pods.iter().enumerate() {
            let lane = &scenario.start.lanes[pod.lane];
            self.pod_names.insert((&lane.namespace, pod.name.clone()));
            self.pods.push(Pod {
                source: pod.job.map(|(job, _)| job),
                job_index: pod.job.map(|(_, index)| index),
                duration: pod.duration,
                runs_for: pod.duration,
                since: pod.since,
                earlier_preemptions: pod.evictions,
                outcome: pod.has_succeeded.then_some(Outcome::Succeeded),
                claim: pod.claim.clone(),
                ..self.new_pod(pod.name.clone(), lane, pod.priority)
            });
            self.unheard.pods.push(number);
            let Some(claim) = &pod.claim else { continue };
            self.books.record(&claim.queue, &claim.placement);
            self.unheard.claims.push(number);
            let departures =
                [(claim.ends, Departure::Succeeds), (claim.leaves, Departure::Requeues)];
            self.departures.extend(
                departures.into_iter().filter_map(|(at, how)| Some(Reverse((at?, how, number, 0)))),
            );
        }
    }

    /// Frees the room of a claim that has been taken from its pod.
    pub(super) fn release(&mut self, number: usize, claim: &Arc<Allocation>) {
        self.books.release(&claim.queue, &claim.placement);
        self.unheard.nodes.insert(claim.placement.node);
        self.unheard.queues.insert(claim.queue.clone());
        self.unheard.pods.push(number);
        self.unheard.claims.push(number);
        self.unheard.ended += 1;
        self.unheard.neighbours.add(&claim.terms.attributes);
        self.past.push((claim.clone(), self.now));
        self.last_activity = self.now;
    }

    pub(super) fn depart_due(&mut self) {
        let mut jobs = BTreeSet::new();
        while let Some(&Reverse((at, how, number, attempt))) = self.departures.peek()
            && at <= self.now
        {
            self.departures.pop();
            let pod = &mut self.pods[number];
            let Some(claim) = pod.claim.take_if(|_| pod.attempt == attempt) else { continue };
            self.release(number, &claim);
            let pod = &mut self.pods[number];
            if how == Departure::Requeues {
                (pod.attempt, pod.since) = (attempt + 1, self.now);
                continue;
            }
            (pod.outcome, pod.last_claim) = (Some(Outcome::Succeeded), Some(claim));
            self.budgets.note_progress(self.now);
            if let Some((job, index)) = pod.source.zip(pod.job_index) {
                self.jobs.entry(job).or_default().pod_ended(index, pod.outcome);
                jobs.insert(job);
            }
        }
        jobs.into_iter().for_each(|job| self.submit(Submission::as_written(self.scenario, job)));
    }

    /// A Pod, or whichever pods of a Job are due.
    pub(super) fn submit(&mut self, submission: Submission) {
        self.last_activity = self.now;
        self.budgets.note_progress(self.now);
        let object = &self.scenario.arrivals[submission.source].object;
        let (Spec::Job(job), false) = (&object.spec, submission.is_drawn) else {
            return self.add_pod(submission, object.key.name.clone(), None);
        };
        if !self.jobs.contains_key(&submission.source) {
            self.keep_time(submission.source);
        }
        for index in self.jobs.entry(submission.source).or_default().start(job) {
            let mut names = (0..).map(|clashes| job_pod_name(&object.key.name, index, clashes));
            let name =
                names.find(|name| self.pod_names.insert((&object.key.namespace, name.clone())));
            self.add_pod(submission, name.unwrap_or_default(), Some(index));
        }
    }

    fn add_pod(&mut self, submission: Submission, name: String, job_index: Option<u32>) {
        let (arrival, number) = (&self.scenario.arrivals[submission.source], self.pods.len());
        let draft = arrival.pod();
        let (draft_node, outcome) = (draft.node.as_deref(), draft.outcome);
        self.pods.push(Pod {
            source: Some(submission.source),
            job_index,
            duration: submission.duration,
            runs_for: submission.runs_for,
            outcome,
            ..self.new_pod(name, &arrival.lane, arrival.priority)
        });
        self.unheard.pods.push(number);

        let Some(node) = draft_node.filter(|_| outcome.is_none()) else { return };
        let node = *self.node_ids.entry(node).or_insert_with(|| {
            self.node_names.push(node);
            NodeId(self.node_names.len() as i64 - 1)
        });
        let book = self.books.nodes.entry(node).or_default();
        let placement = place_prebound(node, book, &draft.shape, &draft.named_cards);
        let queues = &self.scenario.start.catalog.queues;
        let queue: Arc<str> =
            queue_to_charge(queues, &arrival.lane.namespace, &self.pods[number].queue).into();
        self.pods[number].queue = queue.clone();
        self.books.record(&queue, &placement);
        self.unheard.nodes.insert(node);
        self.unheard.queues.insert(queue);
        self.unheard.claims.push(number);
        self.unheard.neighbours.add(&draft.shape.attributes);
        self.start(number, placement, AllocationMeta::of_prebound(&arrival.lane, arrival.priority));
        // It never stood in line.
        self.pods[number].waited = None;
    }

    pub(super) fn start(&mut self, number: usize, placement: Placement, terms: AllocationMeta) {
        let (pod, now) = (&mut self.pods[number], self.now);
        assert!(pod.is_waiting(), "only a pod that waits can start");
        pod.waited = Some(pod.waited.unwrap_or(0) + now - pod.since.max(pod.submitted));
        pod.claim = Some(Arc::new(Allocation {
            pod: PodUid::numbered(number),
            queue: pod.queue.clone(),
            placement,
            terms,
            started: now,
            ends: pod.duration.map(|duration| now + duration),
            leaves: None,
        }));
        self.departures.extend(
            pod.runs_for
                .map(|time| Reverse((now + time, Departure::Succeeds, number, pod.attempt))),
        );
        self.last_activity = now;
    }

    pub(super) fn queued(&self, number: usize) -> QueuedPod {
        let pod = &self.pods[number];
        let stage = match (pod.outcome, &pod.claim) {
            (Some(outcome), _) => PodPhase::Finished(outcome),
            (None, Some(claim)) if claim.leaves.is_some() => PodPhase::Leaving,
            (None, Some(_)) => PodPhase::Placed,
            (None, None) => PodPhase::Waiting,
        };
        QueuedPod {
            uid: PodUid::numbered(number),
            lane: pod.lane.clone(),
            priority: pod.priority,
            arrival: number as i64,
            since: pod.since,
            duration: pod.duration,
            evictions: pod.earlier_preemptions + pod.preemptions,
            stage,
        }
    }

    /// The reason of each pod that waits, by its number.
    pub(crate) fn reason_finder(&self) -> impl Fn(usize) -> Option<Reason> {
        let held = self
            .holds
            .values()
            .flat_map(|hold| hold.members.iter().map(move |(uid, _)| (uid.number(), hold)));
        let held: berth_model::HashMap<usize, _> = held.collect();
        move |number| {
            let of_lane =
                self.reasons.get(&self.pods[number].lane.id).map(|reason| Reason::clone(reason));
            match held.get(&number) {
                Some(hold) => Some(Reason::of_reserved(of_lane, hold.is_preemption, &hold.note)),
                None => of_lane,
            }
        }
    }

    /// Every pod of the input that has been submitted, as it stands, in order of submission.
    pub fn records(&self) -> impl Iterator<Item = PodRecord> {
        let reason_of = self.reason_finder();
        self.pods.iter().enumerate().filter_map(move |(number, pod)| {
            let (draft, manifest) = self.scenario.arrivals[pod.source?].object.pod()?;
            let claim = pod.claim.as_ref().or(pod.last_claim.as_ref());
            let node =
                claim.map(|claim| self.node_names[claim.placement.node.0 as usize].to_owned());
            Some(PodRecord {
                stored: Stored {
                    uid: PodUid::numbered(number).0,
                    manifest: manifest.get().to_owned(),
                    created: None,
                },
                name: pod.name.clone(),
                job_index: pod.job_index,
                assignment: draft.assignment.clone(),
                priority: pod.priority,
                queue: pod.queue.to_string(),
                node: node.or_else(|| draft.outcome.and(draft.node.clone())),
                grants: claim.map(|claim| claim.placement.grants.clone()).unwrap_or_default(),
                cores: pod
                    .claim
                    .as_ref()
                    .map(|claim| claim.placement.cores.clone())
                    .unwrap_or_default(),
                outcome: pod.outcome,
                reason: pod.is_waiting().then(|| reason_of(number)).flatten(),
                preemptions: pod.preemptions,
                is_leaving: pod.claim.as_ref().is_some_and(|claim| claim.leaves.is_some()),
                placed_after: claim
                    .map(|claim| claim.started - self.scenario.start.now.min(claim.started)),
                ..PodRecord::default()
            })
        })
    }
}
