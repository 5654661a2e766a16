//! What a simulation records of each pod, from the results of the ledger's commands.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use berth_lifecycle::allocation::AllocationRow;
use berth_lifecycle::pod::{NewPod, PodRow, PodTemplate, WorkloadId};
use berth_model::HashMap;
use berth_model::allocation::{Allocation, Eviction, EvictionCause};
use berth_model::pod::{Lane, Outcome, PodUid};
use berth_model::reason::Reason;
use berth_model::records::{PodRecord, Stored};
use berth_model::time::Timestamp;

use super::{Evicted, ExitCause, ScheduledExit, Submission, World};

/// A pod's statistics, and a copy of its state in the ledger that reports can scan quickly.
pub struct Pod {
    pub name: String,
    /// The position of the pod, or of its Job, in the scenario's arrivals.
    pub source: Option<usize>,
    pub job_index: Option<u32>,
    pub lane: Arc<Lane>,
    pub queue: Arc<str>,
    pub priority: i32,
    pub duration: Option<Duration>,
    pub queued_at: Timestamp,
    pub allocation: Option<Arc<Allocation>>,
    pub outcome: Option<Outcome>,
    pub attempt: i32,

    /// The work that is left from the pod's last checkpoint. `None` runs for ever.
    pub runs_for: Option<Duration>,
    /// For a pod of the starting cluster, the start of the simulation.
    pub submitted_at: Timestamp,
    /// The sum of the waits that are over. `None` if the scheduler has never placed the pod.
    pub waited: Option<Duration>,
    /// The allocation that the pod finished with.
    pub last_allocation: Option<Arc<Allocation>>,
    /// Evictions during this simulation.
    pub evictions: u32,
    pub moves: u32,
    /// Why the pod did not start at once.
    pub first_reason: Option<Arc<Reason>>,
}

impl Pod {
    pub fn is_waiting(&self) -> bool {
        self.allocation.is_none() && self.outcome.is_none()
    }

    pub(super) fn is_running(&self, attempt: i32) -> bool {
        self.allocation.is_some() && self.attempt == attempt
    }

    /// The length of the present wait, without any part before the start of the simulation.
    pub fn wait_until(&self, now: Timestamp) -> Duration {
        now.since(self.queued_at.max(self.submitted_at))
    }
}

impl World<'_> {
    pub(super) fn new_pod(&self, name: String, row: &PodRow, template: &PodTemplate) -> Pod {
        let binding = row.gang.as_ref().and_then(|gang| self.scenario.bindings.get(gang));
        let queue = binding.map_or(&template.lane.queue, |binding| &binding.spec.queue);
        Pod {
            name,
            source: None,
            job_index: row.job.map(|job| job.index),
            lane: template.lane.clone(),
            queue: queue.as_str().into(),
            priority: template.priority,
            duration: row.duration,
            queued_at: row.queued_at,
            allocation: None,
            outcome: row.outcome,
            attempt: row.attempt,
            runs_for: None,
            submitted_at: self.now,
            waited: None,
            last_allocation: None,
            evictions: 0,
            moves: 0,
            first_reason: None,
        }
    }

    pub(super) fn schedule_exit(&mut self, pod: usize, at: Timestamp, cause: ExitCause) {
        self.exits.push(Reverse(ScheduledExit { at, cause, pod, attempt: self.pods[pod].attempt }));
    }

    pub(super) fn record_arrival(&mut self, mut pod: NewPod, submission: Submission) {
        self.pending_changes.pods.push(self.pods.len());
        let name = std::mem::take(&mut pod.row.name);
        self.pods.push(Pod {
            source: Some(submission.source),
            runs_for: submission.runs_for,
            ..self.new_pod(name, &pod.row, &pod.template)
        });
        let PodRow { uid, namespace, gates, .. } = &pod.row;
        self.dependencies.record_submission(WorkloadId::Pod(*uid), namespace, gates);
        self.notify_dependents(uid.number());
    }

    /// A Job's pod ends nothing that others can wait for.
    fn notify_dependents(&mut self, number: usize) {
        if let Pod { source: Some(source), outcome: Some(outcome), job_index: None, .. } =
            self.pods[number]
        {
            self.dependencies.record_end(source, outcome);
        }
    }

    pub(super) fn record_prebound(&mut self, row: AllocationRow) {
        let number = row.owner.pod.number();
        let pod = &mut self.pods[number];
        // The ledger numbers a node that the scenario lacks when a pod first names the node.
        if row.placement.node.0 as usize == self.node_names.len() {
            let named =
                pod.source.and_then(|source| self.scenario.arrivals[source].pod().node.as_deref());
            self.node_names.push(named.unwrap_or_default());
        }
        pod.queue = row.queue.clone();
        self.record_allocation(row);
        self.pods[number].waited = None;
        self.pending_changes.allocations.push(number);
    }

    /// Records a new allocation, or a change to the allocation that a pod has.
    pub(super) fn record_allocation(&mut self, row: AllocationRow) {
        let number = row.owner.pod.number();
        let pod = &mut self.pods[number];
        let allocation = Allocation {
            pod: row.owner.pod,
            grace_ends_at: row.grace_ends_at(),
            queue: row.queue,
            placement: row.placement,
            meta: row.meta,
            started_at: row.started_at,
            ends_at: row.ends_at,
        };
        let was_running = pod.allocation.replace(Arc::new(allocation)).is_some();
        if was_running {
            return;
        }
        pod.waited = Some(pod.waited.unwrap_or_default() + pod.wait_until(self.now));
        if let Some(runs_for) = pod.runs_for {
            self.schedule_exit(number, self.now + runs_for, ExitCause::Completed);
        }
        self.schedule_idle_check(number);
        self.last_activity = self.now;
    }

    /// The victim uses its whole grace period, and its next run resumes from its last checkpoint.
    pub(super) fn record_eviction(&mut self, eviction: Eviction, preemptor: Option<usize>) {
        let number = eviction.pod.number();
        let pod = &mut self.pods[number];
        let allocation = pod.allocation.clone().expect("the ledger evicts only placed pods");
        let ran = self.now.since(allocation.started_at);
        let saved = ran - pod.lane.shape.preemption.unsaved(ran);
        pod.runs_for = pod.runs_for.map(|left| left.saturating_sub(saved));
        if eviction.cause == EvictionCause::Moved {
            pod.moves += 1;
        } else {
            pod.evictions += 1;
        }
        self.schedule_exit(number, self.now + eviction.grace, ExitCause::GraceExpired);
        self.pending_changes.pods.push(number);
        self.evicted.push(Evicted { at: self.now, allocation, eviction, preemptor });
    }

    /// Records a pod that the ledger has just finished or requeued.
    pub(super) fn record_end(&mut self, number: usize) {
        let row = self.ledger.state.pod(PodUid::numbered(number));
        let row = row.expect("a pod is pruned only after its end has been recorded");
        let pod = &mut self.pods[number];
        pod.outcome = row.outcome;
        pod.attempt = row.attempt;
        pod.queued_at = row.queued_at;
        self.pending_changes.pods.push(number);
        self.last_activity = self.now;
        if pod.outcome == Some(Outcome::Succeeded) {
            self.budgets.record_progress(self.now);
        }

        self.notify_dependents(number);
        let pod = &mut self.pods[number];
        let Some(allocation) = pod.allocation.take() else { return };
        if pod.outcome.is_some() {
            pod.last_allocation = Some(allocation.clone());
        }
        self.pending_changes.allocations.push(number);
        self.past_allocations.push((allocation, self.now));
    }

    /// Returns a function from a waiting pod's number to the reason why the pod waits.
    pub(crate) fn reason_finder(&self) -> impl Fn(usize) -> Option<Reason> {
        let mut reservations = HashMap::default();
        for reservation in self.reservations() {
            for (uid, _) in &reservation.members {
                reservations.insert(uid.number(), reservation);
            }
        }
        move |number| {
            let of_lane =
                self.reasons.get(&self.pods[number].lane.id).map(|reason| Reason::clone(reason));
            match reservations.get(&number) {
                Some(reservation) => {
                    Some(Reason::of_reserved(of_lane, reservation.is_preemption, &reservation.note))
                }
                None => of_lane,
            }
        }
    }

    /// The present state of every pod of the input that has been submitted, in order of submission.
    pub fn records(&self) -> impl Iterator<Item = PodRecord> {
        let reason_of = self.reason_finder();
        self.pods.iter().enumerate().filter_map(move |(number, pod)| {
            let (draft, manifest) = self.scenario.arrivals[pod.source?].object.pod()?;
            let present = pod.allocation.as_ref();
            let latest = present.or(pod.last_allocation.as_ref());
            let node =
                latest.map(|allocation| self.node_name(allocation.placement.node).to_owned());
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
                grants: latest
                    .map(|allocation| allocation.placement.grants.to_vec())
                    .unwrap_or_default(),
                cores: present
                    .map(|allocation| allocation.placement.cores.clone())
                    .unwrap_or_default(),
                outcome: pod.outcome,
                reason: pod.is_waiting().then(|| reason_of(number)).flatten(),
                evictions: pod.evictions,
                moves: pod.moves,
                idle: present.and_then(|allocation| allocation.meta.idle),
                is_terminating: present
                    .is_some_and(|allocation| allocation.grace_ends_at.is_some()),
                placed_after: latest
                    .map(|allocation| allocation.started_at.since(self.scenario.start.now)),
                ..PodRecord::default()
            })
        })
    }
}
