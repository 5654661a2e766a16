//! The ledger as the simulated services see it: the real lifecycle on a `MemoryLedger`. Only the
//! leader's lease and epoch, and the plugin's lease, are modelled.
//!
//! With Postgres beside it, every call goes to both, and panics as soon as they differ.

mod history;
mod memory;
mod postgres;
mod summary;

use std::time::Duration;

use berth_ledger::PLUGIN_LEASE_DURATION;
use berth_lifecycle::allocation::AllocationRow;
use berth_lifecycle::feed::Interest;
use berth_lifecycle::memory::Cursor;
use berth_lifecycle::{Command, State};
use berth_model::accounts::NodeAccounts;
use berth_model::batch::Plan;
use berth_model::changes::Changes;
use berth_model::node::NodeId;
use berth_model::object::Object;
use berth_model::pod::PodUid;
use berth_model::reservation::ReservationId;
use berth_model::run::{Report, RunEvent, RunId};
use berth_model::time::Timestamp;

pub use self::history::pod_name;
use self::memory::Memory;
use self::postgres::{Postgres, PostgresFeed};
use super::nodes::{self, LEASE_TIMEOUTS};

const LEADER_LEASE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Ledger {
    memory: Memory,
    postgres: Option<Postgres>,
    epoch: i64,
    lease_expires_at: Timestamp,
    /// Its holder, and when it expires.
    plugin_lease: Option<(u64, Timestamp)>,
    /// After a restart, every reader starts afresh.
    restarts: u32,
    /// A line for each write.
    pub history: Vec<String>,
}

#[derive(Default)]
pub struct Feed {
    cursor: Cursor,
    restarts: u32,
    postgres: Option<PostgresFeed>,
}

#[derive(Clone, Copy)]
pub struct Transaction {
    journal_position: usize,
    postgres_id: Option<i64>,
}

#[derive(Clone)]
pub enum CommitResult {
    /// There is no transaction if nothing was written.
    Committed {
        accepted: Vec<bool>,
        transaction: Option<Transaction>,
    },
    Deposed,
}

impl Feed {
    pub fn skip(&mut self, transaction: Transaction) {
        if let Some((feed, id)) = self.postgres.as_mut().zip(transaction.postgres_id) {
            feed.skip(id);
        }
        self.cursor.skipped.push(transaction.journal_position);
    }

    pub fn invalidate_usage(&mut self, nodes: Vec<NodeId>, queues: Vec<String>) {
        if let Some(feed) = &mut self.postgres {
            feed.invalidate_usage(nodes.clone(), queues.clone());
        }
        self.cursor.invalidated.nodes.extend(nodes);
        self.cursor.invalidated.queues.extend(queues);
    }

    pub fn invalidate_pods(&mut self, pods: Vec<PodUid>) {
        if let Some(feed) = &mut self.postgres {
            feed.invalidate_pods(pods.clone());
        }
        self.cursor.invalidated_pods.extend(pods);
    }

    /// Also invalidates the plan version.
    pub fn invalidate_reservations(&mut self, ids: Vec<ReservationId>) {
        if let Some(feed) = &mut self.postgres {
            feed.invalidate_reservations(ids.clone());
        }
        self.cursor.invalidated.reservations.extend(ids);
        self.cursor.invalidated.allocations = true;
    }
}

impl Ledger {
    pub fn beside_postgres() -> Self {
        Self { postgres: Some(Postgres::start()), ..Self::default() }
    }

    pub fn state(&self) -> &State {
        &self.memory.ledger.state
    }

    pub fn writes(&self) -> usize {
        self.memory.journal.entries.len()
    }

    pub fn clock(&self) -> Timestamp {
        self.memory.clock
    }

    pub fn set_clock(&mut self, clock: Timestamp) {
        self.memory.clock = clock;
        if let Some(postgres) = &mut self.postgres {
            postgres.clock = clock;
        }
    }

    pub fn restart(&mut self) {
        self.restarts += 1;
    }

    pub fn epoch(&self) -> i64 {
        self.epoch
    }

    pub fn acquire_leadership(&mut self) -> Option<i64> {
        if self.clock() <= self.lease_expires_at {
            return None;
        }
        self.epoch += 1;
        self.lease_expires_at = self.clock() + LEADER_LEASE;
        if let Some(postgres) = &mut self.postgres {
            postgres.begin_term(self.epoch);
        }
        self.record(format!("a term begins with epoch {}", self.epoch));
        Some(self.epoch)
    }

    /// False if another now leads.
    pub fn renew_leadership(&mut self, epoch: i64) -> bool {
        if epoch == self.epoch {
            self.lease_expires_at = self.clock() + LEADER_LEASE;
        }
        epoch == self.epoch
    }

    /// The next epoch of the same term, or `None` if another now leads.
    pub fn advance_epoch(&mut self, epoch: i64) -> Option<i64> {
        if epoch != self.epoch {
            return None;
        }
        self.epoch += 1;
        if let Some(postgres) = &mut self.postgres {
            postgres.advance_epoch(epoch);
        }
        self.record(format!("epoch {epoch} is fenced off"));
        Some(self.epoch)
    }

    /// False if another holder's lease has yet to expire.
    pub fn acquire_plugin_lease(&mut self, holder: u64) -> bool {
        let clock = self.clock();
        if self.plugin_lease.is_some_and(|(_, expires_at)| clock <= expires_at) {
            return false;
        }
        self.plugin_lease = Some((holder, clock + PLUGIN_LEASE_DURATION));
        true
    }

    pub fn has_plugin_lease(&self, holder: u64) -> bool {
        self.plugin_lease.is_some_and(|(other, _)| other == holder)
    }

    pub fn release_plugin_lease(&mut self, holder: u64) {
        self.plugin_lease.take_if(|(other, _)| *other == holder);
    }

    pub fn apply(&mut self, objects: &[Object]) {
        let mut job_uid = None;
        if let Some(postgres) = &self.postgres {
            postgres.apply(objects);
            job_uid = postgres.job_uid(&objects[0].key.name);
            if let Some(id) = postgres.node_id(&objects[0].key.name) {
                self.memory.ledger.next_node_id = id;
            }
        }
        self.write(|memory| memory.apply(objects, job_uid));
        self.record(format!("applied {}", objects[0].key));
    }

    pub fn delete(&mut self, pod: PodUid) {
        let name = self.state().pod(pod).unwrap().name.clone();
        if let Some(postgres) = &self.postgres {
            postgres.run(Command::Delete(vec![pod]));
        }
        self.write(|memory| memory.run(Command::Delete(vec![pod])));
        self.record(format!("deleted {name}"));
    }

    /// Offers every allocated pod for expiry, which must free nothing that an agent runs.
    pub fn expire_pods(&mut self) {
        let mut pods = Vec::from_iter(self.state().allocations().map(|row| row.owner.pod));
        pods.sort_unstable();
        if let Some(postgres) = &self.postgres {
            postgres.run(Command::Expire(pods.clone()));
        }
        self.write(|memory| memory.run(Command::Expire(pods)));
    }

    pub fn advance_due_jobs(&mut self) {
        if let Some(postgres) = &self.postgres {
            postgres.run_due();
        }
        let command = self.memory.ledger.advance_due_jobs(self.clock());
        if self.write(|memory| command.map(|command| memory.run(command))).is_some() {
            self.record("a Job's timer fires".to_owned());
        }
    }

    /// The node's allocations, each with its pod's name.
    pub fn desired_runs(&self, node: usize) -> Vec<(String, AllocationRow)> {
        let state = self.state();
        let pods = state.pods_on(state.node_ids[&nodes::name(node)]);
        let allocations = pods.filter_map(|pod| state.allocation_of(pod));
        allocations.map(|row| (pod_name(state, row.owner.pod).to_owned(), row.clone())).collect()
    }

    pub fn join(&mut self, node: usize, accounts: NodeAccounts) {
        let machine = Some(nodes::name(node));
        let info = Some(nodes::info(node, accounts));
        self.report(node, Report { machine, info, ..Report::default() });
        self.record(format!("{} joins", nodes::name(node)));
    }

    /// Gives whether the run should go on.
    pub fn report_run(&mut self, node: usize, run: RunId, event: RunEvent) -> bool {
        let line = history::of_report(self.state(), run, &event);
        let should_continue =
            self.report(node, Report { runs: vec![(run, event)], ..Report::default() });
        self.record(line);
        should_continue[0]
    }

    fn report(&mut self, node: usize, report: Report) -> Vec<bool> {
        let report = Report { instance_id: nodes::agent_process(node), ..report };
        let node = nodes::name(node);
        let from_postgres = self.postgres.as_ref().map(|postgres| postgres.report(&node, &report));
        let should_continue = self.write(|memory| memory.report(&node, &report));
        if let Some(from_postgres) = from_postgres {
            assert_eq!(from_postgres, should_continue, "{report:?}");
        }
        should_continue
    }

    /// `nodes` are those whose agents have sent a heartbeat since the last batch.
    pub fn renew_leases(&mut self, nodes: &[usize]) {
        let heartbeat = |node: &usize| (nodes::name(*node), nodes::agent_process(*node));
        let heartbeats = Vec::from_iter(nodes.iter().map(heartbeat));
        if let Some(postgres) = &self.postgres {
            postgres.renew_leases(&heartbeats, LEASE_TIMEOUTS);
        }
        let applied = self.write(|memory| memory.renew_leases(&heartbeats, LEASE_TIMEOUTS));
        for line in history::of_leases(&applied.deltas[0]) {
            self.record(line);
        }
    }

    pub fn commit(&mut self, epoch: i64, plan: &Plan) -> CommitResult {
        let line = format!("epoch {epoch} commits {}", history::of_plan(self.state(), plan));
        let from_postgres = self.postgres.as_ref().map(|postgres| postgres.commit(epoch, plan));
        if epoch != self.epoch {
            assert!(from_postgres.flatten().is_none(), "Postgres takes a stale epoch: {line}");
            self.record(format!("{line}: deposed"));
            return CommitResult::Deposed;
        }

        let journal_position = self.writes();
        let accepted = self.write(|memory| memory.run(Command::Commit(plan))).accepted().to_vec();
        let has_written = self.writes() > journal_position;
        let mut postgres_id = None;
        if let Some(committed) = from_postgres {
            let committed = committed.expect("Postgres takes the current epoch");
            assert_eq!(committed.accepted, accepted, "{line}");
            assert_eq!(committed.transaction.is_some(), has_written, "{line}");
            postgres_id = committed.transaction;
        }
        self.record(format!("{line}: {accepted:?}"));
        let transaction = has_written.then_some(Transaction { journal_position, postgres_id });
        CommitResult::Committed { accepted, transaction }
    }

    pub fn read(&self, feed: &mut Feed, interest: Interest) -> Changes {
        if feed.restarts != self.restarts {
            *feed = Feed { restarts: self.restarts, ..Feed::default() };
        }
        let Memory { ledger, journal, clock, .. } = &self.memory;
        let changes = journal.read(ledger, &mut feed.cursor, interest, *clock);
        if let Some(postgres) = &self.postgres {
            let from_postgres = postgres.read(&mut feed.postgres, interest);
            summary::assert_same(
                &summary::of_changes(&from_postgres),
                &summary::of_changes(&changes),
            );
        }
        changes
    }

    pub fn assert_audit_is_clean(&self) {
        if let Some(postgres) = &self.postgres {
            postgres.assert_audit_is_clean();
        }
    }

    /// Makes in memory the write that Postgres, if it is there, has just made.
    fn write<T>(&mut self, write: impl FnOnce(&mut Memory) -> T) -> T {
        let Some(postgres) = &self.postgres else { return write(&mut self.memory) };
        // In both, a transaction's new pods count up from the first.
        let state = &mut self.memory.ledger.state;
        if let Some(first) = postgres.pod_uids().into_iter().find(|uid| state.pod(*uid).is_none()) {
            state.ids.next_pod = first;
        }
        let result = write(&mut self.memory);
        summary::assert_same(&postgres.summary_of_rows(), &summary::of_rows(self.state()));
        result
    }

    fn record(&mut self, line: String) {
        if std::env::var_os("TRACE").is_some() {
            println!("{} {line}", self.clock().as_millis());
        }
        self.history.push(line);
    }
}
