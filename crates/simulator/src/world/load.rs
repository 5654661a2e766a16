//! Loads the scenario's starting cluster into the ledger.

use std::sync::Arc;
use std::time::Duration;

use berth_lifecycle::pod::{JobIndex, PodRow, PodSource, PodTemplate};
use berth_model::allocation::Allocation;
use berth_model::durations::{JobClass, MEDIAN, RunHistory};
use berth_model::object::Spec;
use berth_model::pod::{Outcome, PodUid};
use berth_model::snapshot::SnapshotPod;
use berth_model::time::Timestamp;
use berth_model::usage::QueueUsage;

use super::jobs::job_uid;
use super::{ExitCause, Pod, World};

impl World<'_> {
    fn class_of(&self, number: usize) -> JobClass {
        let pod = &self.pods[number];
        JobClass {
            queue: pod.queue.clone(),
            gpu_micros: pod.lane.shape.gpu_micros_on(self.largest_card_mib),
            stated_seconds: pod.duration.map(|duration| duration.as_secs()),
            submitter: pod.lane.shape.attributes.submitter.clone(),
        }
    }

    /// Also marks everything as changed, for the cores' first notification.
    pub(super) fn load_snapshot(&mut self) {
        self.load_nodes_and_queues();
        self.load_jobs();
        let start = &self.scenario.start;
        let history = RunHistory::of(&start.past_runs);
        for pod in &start.pods {
            self.load_pod(pod, &history);
        }
        self.ledger.state.ids.next_pod = PodUid::numbered(self.pods.len());
        for reservation in &start.reservations {
            self.ledger.state.reservations.insert(reservation.id(), reservation.clone());
            self.pending_changes.touched.reservations.insert(reservation.id());
        }
    }

    fn load_nodes_and_queues(&mut self) {
        let start = &self.scenario.start;
        let touched = &mut self.pending_changes.touched;
        for node in &start.nodes {
            touched.nodes.insert(self.ledger.insert_node(&node.name, node.usage.without_pods()));
        }
        let state = &mut self.ledger.state;
        state.queues = start.catalog.queues.clone();
        for (name, spec) in &start.catalog.queues {
            let usage = QueueUsage {
                parent: spec.parent.clone(),
                limit: spec.limit.clone(),
                ..QueueUsage::default()
            };
            state.usage.queues.insert(name.clone(), usage);
            if let Some(parent) = &spec.parent {
                state.usage.below.entry(parent.clone()).or_default();
            }
            touched.queues.insert(name.clone());
        }
        for binding in self.scenario.bindings.values() {
            self.ledger.insert_binding(binding.clone(), None);
        }
    }

    fn load_jobs(&mut self) {
        let arrivals = &self.scenario.arrivals;
        let has_jobs = arrivals.iter().any(|arrival| matches!(arrival.object.spec, Spec::Job(_)));
        for (source, arrival) in arrivals.iter().enumerate() {
            let key = &arrival.object.key;
            match (&arrival.object.spec, &arrival.progress) {
                (Spec::Job(spec), Some(progress)) => {
                    let job = self.job_row(source, spec, progress.clone());
                    self.ledger.insert_job(job);
                }
                // A Job's pod must not take the name of a Pod that arrives later.
                (Spec::Pod(_), _) if has_jobs => {
                    self.ledger.reserve_pod_name(&key.namespace, &key.name)
                }
                _ => {}
            }
        }
    }

    /// The declared end, or the estimated one if that is sooner.
    fn expected_end(&self, allocation: &Allocation, history: &RunHistory) -> Option<Timestamp> {
        let remaining =
            history.remaining(&allocation.class(), self.now.since(allocation.started_at), MEDIAN);
        let estimated = remaining
            .filter(|_| allocation.grace_ends_at.is_none())
            .map(|remaining| self.now + remaining);
        allocation.ends_at.into_iter().chain(estimated).min()
    }

    fn load_pod(&mut self, pod: &SnapshotPod, history: &RunHistory) {
        let number = self.pods.len();
        let lane = &self.scenario.start.lanes[pod.lane];
        let row = PodRow {
            uid: PodUid::numbered(number),
            namespace: lane.namespace.clone(),
            name: pod.name.clone(),
            lane: lane.id,
            gang: lane.gang(),
            job: pod.job.map(|(job, index)| JobIndex { job: job_uid(job), index }),
            is_mirrored: false,
            duration: pod.duration,
            attempt: 0,
            evictions: pod.evictions,
            moves: 0,
            queued_at: pod.queued_at,
            outcome: pod.has_succeeded.then_some(Outcome::Succeeded),
            failure: None,
            is_recovered: false,
            gates: Default::default(),
            retry_policy: Default::default(),
            retries: 0,
        };
        let template = PodTemplate {
            lane: lane.clone(),
            priority: pod.priority,
            duration: pod.duration,
            node: None,
            named_cards: Vec::new(),
            allocated_claims: Vec::new(),
            outcome: None,
            gates: Default::default(),
            retry_policy: Default::default(),
            source: PodSource::default(),
        };
        self.pods.push(Pod {
            source: pod.job.map(|(job, _)| job),
            allocation: pod.allocation.clone(),
            ..self.new_pod(pod.name.clone(), &row, &template)
        });
        let estimated = history.remaining(&self.class_of(number), Duration::ZERO, MEDIAN);
        self.pods[number].runs_for = pod.duration.into_iter().chain(estimated).min();
        self.ledger.insert_pod(row, Arc::new(template));
        self.pending_changes.pods.push(number);

        let Some(allocation) = &pod.allocation else { return };
        self.ledger.insert_allocation(allocation);
        self.pending_changes.allocations.push(number);
        if allocation.meta.idle.is_none() {
            self.schedule_idle_check(number);
        }
        if let Some(at) = self.expected_end(allocation, history) {
            self.schedule_exit(number, at, ExitCause::Completed);
        }
        if let Some(at) = allocation.grace_ends_at {
            self.schedule_exit(number, at, ExitCause::GraceExpired);
        }
    }
}
