//! A ledger in memory, for simulations and tests. It applies the same deltas as Postgres does.

mod apply;
mod journal;

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_model::advance::AdvanceReservation;
use berth_model::allocation::Allocation;
use berth_model::node::NodeId;
use berth_model::node_info::Lease;
use berth_model::pod::{PodUid, QueuedPod};
use berth_model::queue::{Binding, BindingKey};
use berth_model::run::RunId;
use berth_model::time::Timestamp;
use berth_model::usage::NodeUsage;
use berth_model::{HashMap, HashSet};
use uuid::Uuid;

pub use self::journal::{Cursor, MemoryJournal};
use crate::agent::{LeaseCounts, LeaseTimeouts};
use crate::allocation::{AllocationRow, AllocationState, Executor};
use crate::command::{Command, UsageUpdate};
use crate::delta::Delta;
use crate::follow_ups::FollowUps;
use crate::job::JobRow;
use crate::journal::JournalEntry;
use crate::pod::{JobUid, PodRow, PodTemplate};
use crate::rejection::Rejection;
use crate::state::State;
use crate::transitions::transition;

#[derive(Clone, Debug, Default)]
pub struct MemoryLedger {
    /// Write to it directly only to set up what a simulation starts from.
    pub state: State,
    /// The id of the next node that is named.
    pub next_node_id: i64,
    /// Oldest first. No transition reads them.
    pub advance_reservations: Vec<AdvanceReservation>,
    /// The namespace and name of every pod.
    pod_names: HashSet<(String, String)>,
    /// Each pod's place in the order of arrival.
    arrivals: HashMap<PodUid, i64>,
    next_arrival: i64,
    /// The bindings that were made for Jobs.
    binding_owners: HashMap<BindingKey, JobUid>,
    due_jobs: BTreeSet<(Timestamp, JobUid)>,
}

/// One transaction that has been applied.
#[derive(Clone, Debug, Default)]
pub struct Applied {
    /// The command's delta, and then those of its follow-ups. Their usage has been moved out.
    pub deltas: Vec<Delta>,
    pub journal: JournalEntry,
}

impl Applied {
    /// See [`Delta::accepted`].
    pub fn accepted(&self) -> &[bool] {
        &self.deltas[0].accepted
    }
}

impl MemoryLedger {
    /// Runs a command and its follow-ups as one transaction.
    pub fn run(&mut self, command: Command, now: Timestamp) -> Result<Applied, Rejection> {
        // Only the removal of a node can be rejected by a follow-up, once rows have been changed.
        let backup = matches!(command, Command::RemoveNodes(_)).then(|| self.clone());
        let applied = self.run_with_follow_ups(command, now);
        if applied.is_err()
            && let Some(backup) = backup
        {
            *self = backup;
        }
        applied
    }

    fn run_with_follow_ups(
        &mut self,
        first: Command,
        now: Timestamp,
    ) -> Result<Applied, Rejection> {
        let mut applied = Applied::default();
        let mut follow_ups = FollowUps::default();
        let mut next = Some(first);
        while let Some(command) = next {
            if let Command::UpdateUsage(update) = &command {
                self.create_usage_rows(update);
            }
            let mut delta = transition(&self.state, command, now)?;
            applied.journal.add(&self.state, &delta);
            follow_ups.append(std::mem::take(&mut delta.follow_ups));
            self.apply(&mut delta, now);
            applied.deltas.push(delta);
            next = follow_ups.pop();
        }
        Ok(applied)
    }

    /// Records a batch of heartbeats, and then checks every agent's lease.
    pub fn heartbeats(
        &mut self,
        heartbeats: &[(String, Uuid)],
        timeouts: LeaseTimeouts,
        now: Timestamp,
    ) -> Result<Applied, Rejection> {
        let agents = &mut self.state.agents;
        for (node, instance_id) in heartbeats {
            if let Some(agent) =
                agents.get_mut(node).filter(|agent| agent.instance_id == Some(*instance_id))
            {
                agent.last_heartbeat = now;
            }
        }
        let with_lease = |lease| agents.values().filter(|agent| agent.lease == lease).count();
        let counts =
            LeaseCounts { ready: with_lease(Lease::Ready), silent: with_lease(Lease::Silent) };
        let nodes: Vec<String> = agents.keys().cloned().collect();
        self.state.heartbeat_window = self.state.heartbeat_window.extended(now, counts, timeouts);
        self.run(Command::CheckLeases { nodes: &nodes, heartbeats, timeouts }, now)
    }

    /// When the first Job's back-off ends or its deadline comes.
    pub fn next_due_job(&self) -> Option<Timestamp> {
        self.due_jobs.first().map(|(at, _)| *at)
    }

    /// The command that advances the Jobs that are due, if any is.
    pub fn advance_due_jobs(&self, now: Timestamp) -> Option<Command<'static>> {
        let due = self.due_jobs.iter().take_while(|(at, _)| *at <= now);
        let mut due = due.map(|(_, job)| (*job, Vec::new())).peekable();
        due.peek()?;
        Some(Command::AdvanceJobs(due.collect()))
    }

    /// The pod as queue-binding sees it.
    pub fn queued_pod(&self, uid: PodUid) -> Option<QueuedPod> {
        let pod = self.state.pod(uid)?;
        let template = &self.state.templates[&uid];
        Some(QueuedPod {
            uid,
            lane: template.lane.clone(),
            priority: template.priority,
            arrival: self.arrivals[&uid],
            queued_at: pod.queued_at,
            duration: pod.duration,
            evictions: pod.evictions,
            phase: self.state.phase_of(uid)?,
        })
    }

    /// Keeps Jobs' pods from taking the name of a pod that arrives later.
    pub fn reserve_pod_name(&mut self, namespace: &str, name: &str) {
        self.pod_names.insert((namespace.to_owned(), name.to_owned()));
    }

    /// Forgets the pod if it has finished and no gang or Job counts it. Its name stays taken.
    pub fn prune_pod(&mut self, uid: PodUid) {
        let Some(pod) = self.state.pod(uid) else { return };
        if pod.outcome.is_some() && pod.gang.is_none() && pod.job.is_none() {
            self.remove_pod(uid);
            self.state.last_ended_attempts.remove(&uid);
        }
    }

    /// Adds a node as it is, with no journal entry.
    pub fn insert_node(&mut self, name: &str, usage: NodeUsage) -> NodeId {
        let id = NodeId(self.next_node_id);
        self.next_node_id += 1;
        self.state.node_ids.insert(name.to_owned(), id);
        self.state.usage.nodes.insert(id, usage);
        id
    }

    /// Adds a pod as it is, with no journal entry.
    pub fn insert_pod(&mut self, pod: PodRow, template: Arc<PodTemplate>) {
        self.reserve_pod_name(&pod.namespace, &pod.name);
        self.arrivals.insert(pod.uid, self.next_arrival);
        self.next_arrival += 1;
        self.state.templates.insert(pod.uid, template);
        self.state.put_pod(pod);
    }

    /// Adds the allocation of a pod that has been inserted, with no executor and no journal entry.
    pub fn insert_allocation(&mut self, allocation: &Allocation) {
        self.state.usage.record(&allocation.queue, &allocation.placement);
        let attempt = self.state.pod(allocation.pod).map_or(0, |pod| pod.attempt);
        let row = AllocationRow {
            id: self.state.ids.allocation(),
            owner: RunId { pod: allocation.pod, attempt },
            state: match allocation.grace_ends_at {
                Some(deadline) => AllocationState::Stopping { deadline },
                None => AllocationState::Placed,
            },
            executor: Executor::None,
            queue: allocation.queue.clone(),
            placement: allocation.placement.clone(),
            meta: allocation.meta.clone(),
            started_at: allocation.started_at,
            ends_at: allocation.ends_at,
            eviction: None,
            plugin_allocations: None,
            devices: None,
            status: None,
            resize: None,
        };
        self.state.put_allocation(row);
    }

    /// Adds a binding, with no journal entry. `owner` is the Job that it was made for.
    pub fn insert_binding(&mut self, binding: Binding, owner: Option<JobUid>) {
        if let Some(job) = owner {
            self.binding_owners.insert(binding.key.clone(), job);
        }
        self.state.bindings.insert(binding.key.clone(), binding);
    }

    /// Adds or replaces a Job as it is, with no journal entry.
    pub fn insert_job(&mut self, job: JobRow) {
        self.remove_job(job.uid);
        if let Some(at) = job.due_at() {
            self.due_jobs.insert((at, job.uid));
        }
        if let Some(made) = &job.spec.binding {
            let key = BindingKey::new(&job.template.lane.namespace, &made.name);
            if self.binding_owners.get(&key) == Some(&job.uid)
                && let Some(binding) = self.state.bindings.get_mut(&key)
            {
                binding.job_succeeded = job.progress.succeeded;
            }
        }
        self.state.jobs.insert(job.uid, job);
    }

    fn remove_pod(&mut self, uid: PodUid) -> Option<PodRow> {
        self.arrivals.remove(&uid);
        self.state.templates.remove(&uid);
        self.state.remove_pod(uid)
    }

    fn remove_job(&mut self, uid: JobUid) {
        if let Some(at) = self.state.jobs.remove(&uid).and_then(|job| job.due_at()) {
            self.due_jobs.remove(&(at, uid));
        }
    }

    fn create_usage_rows(&mut self, update: &UsageUpdate) {
        for name in update.node_names() {
            if !self.state.node_ids.contains_key(name) {
                self.insert_node(name, NodeUsage::default());
            }
        }
        for (name, _) in &update.queues {
            self.state.usage.queues.entry(name.clone()).or_default();
        }
        for pod in &update.prebound {
            let queue = self.state.queue_to_charge(&pod.lane).to_owned();
            self.state.usage.queues.entry(queue).or_default();
        }
    }
}
