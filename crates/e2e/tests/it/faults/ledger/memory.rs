//! Turns what users and agents send into the lifecycle's commands, as submission and
//! device-registry do, and keeps the journal.

use std::sync::Arc;

use berth_lifecycle::agent::LeaseTimeouts;
use berth_lifecycle::command::{UsageUpdate, Workload};
use berth_lifecycle::job::JobRow;
use berth_lifecycle::journal::JournalEntry;
use berth_lifecycle::memory::{Applied, MemoryJournal};
use berth_lifecycle::pod::{JobUid, PodTemplate};
use berth_lifecycle::{Command, MemoryLedger};
use berth_model::job::JobProgress;
use berth_model::names;
use berth_model::object::{Object, Spec};
use berth_model::queue::{Binding, BindingKey, BindingSpec, QueueSpec};
use berth_model::run::Report;
use berth_model::time::Timestamp;
use uuid::Uuid;

use super::postgres::CALLER;

pub struct Memory {
    pub ledger: MemoryLedger,
    pub journal: MemoryJournal,
    pub clock: Timestamp,
}

impl Default for Memory {
    fn default() -> Self {
        let mut ledger = MemoryLedger::default();
        let queues = vec![(names::DEFAULT_QUEUE.to_owned(), QueueSpec::default())];
        let update = UsageUpdate { queues, ..UsageUpdate::default() };
        ledger.run(Command::UpdateUsage(update), Timestamp::ZERO).unwrap();
        Self { ledger, journal: MemoryJournal::default(), clock: Timestamp::ZERO }
    }
}

impl Memory {
    pub fn run(&mut self, command: Command) -> Applied {
        let applied = self.ledger.run(command, self.clock).unwrap();
        self.append_to_journal(&applied.journal);
        applied
    }

    /// Gives, for each run of the report, whether it should go on.
    pub fn report(&mut self, node: &str, report: &Report) -> Vec<bool> {
        self.run(Command::ReportNode { node, report });
        self.run(Command::ReportRuns { node, events: &report.runs }).accepted().to_vec()
    }

    pub fn renew_leases(
        &mut self,
        heartbeats: &[(String, Uuid)],
        timeouts: LeaseTimeouts,
    ) -> Applied {
        let applied = self.ledger.heartbeats(heartbeats, timeouts, self.clock).unwrap();
        self.append_to_journal(&applied.journal);
        applied
    }

    /// The objects must be new, and at most one a Job. `job_uid` is the UID that Postgres gave it.
    pub fn apply(&mut self, objects: &[Object], job_uid: Option<JobUid>) {
        let mut update = UsageUpdate::default();
        let mut workloads = Vec::new();
        for object in objects {
            let name = object.key.name.clone();
            match &object.spec {
                Spec::Queue(spec) => update.queues.push((name, spec.clone())),
                Spec::Node(draft) => {
                    self.ledger.state.node_specs.insert(name.clone(), Arc::new(draft.spec.clone()));
                    update.nodes.push((name, Some(draft.inventory())));
                }
                Spec::Binding(spec) => self.add_binding(&object.key.namespace, &name, spec, None),
                Spec::Pod(_) => {
                    workloads.push(Workload::Pod {
                        name,
                        template: template_of(object),
                        trace: None,
                    });
                }
                Spec::Job(spec) => {
                    let numbered = Uuid::from_u128(self.ledger.state.jobs.len() as u128);
                    let uid = job_uid.unwrap_or(JobUid(numbered));
                    if let Some(binding) = &spec.binding {
                        self.add_binding(
                            &object.key.namespace,
                            &binding.name,
                            &binding.spec,
                            Some(uid),
                        );
                    }
                    workloads.push(Workload::Job(Box::new(JobRow {
                        uid,
                        name,
                        spec: Arc::from(spec.clone()),
                        template: template_of(object),
                        trace: None,
                        progress: JobProgress::default(),
                    })));
                }
                Spec::Reservation(reservation) => {
                    self.ledger.advance_reservations.push(reservation.clone());
                    self.ledger.state.plan_version += 1;
                    let mut entry = JournalEntry::default();
                    entry.touched.advance_reservations = true;
                    self.append_to_journal(&entry);
                }
                Spec::PriorityClass(_) | Spec::Data(_) | Spec::Rule(_) => {
                    unreachable!("the workload has none")
                }
            }
        }
        self.run(Command::Submit(workloads));
        self.run(Command::UpdateUsage(update));
    }

    fn add_binding(
        &mut self,
        namespace: &str,
        name: &str,
        spec: &BindingSpec,
        job: Option<JobUid>,
    ) {
        let key = BindingKey::new(namespace, name);
        self.ledger.insert_binding(Binding::new(key.clone(), spec.clone(), None), job);
        let mut entry = JournalEntry::default();
        entry.touched.bindings.insert(key);
        self.append_to_journal(&entry);
    }

    fn append_to_journal(&mut self, entry: &JournalEntry) {
        if !entry.is_empty() {
            self.journal.entries.push(entry.clone());
        }
    }
}

fn template_of(object: &Object) -> Arc<PodTemplate> {
    let (draft, manifest) = object.pod().unwrap();
    let mut draft = draft.clone();
    Arc::make_mut(&mut draft.shape).set_submitter(Some(CALLER.into()));
    let priority = draft.priority.unwrap_or(0);
    Arc::new(PodTemplate::new(&object.key.namespace, &draft, priority, manifest.get()))
}
