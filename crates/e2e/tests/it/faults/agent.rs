//! A node's agent and its processes: what really uses the cards, whatever the ledger says.

use std::collections::BTreeMap;

use berth_lifecycle::allocation::AllocationRow;
use berth_model::accounts::NodeAccounts;
use berth_model::placement::Placement;
use berth_model::pod::Outcome;
use berth_model::run::{RunEvent, RunId, RunStatus};
use berth_model::time::Timestamp;
use rand::RngExt;

use super::network::{Environment, Message};
use super::workload::{ACCOUNTS, Group, Workload};

/// Longer than any pod's grace period.
const STOP_MILLIS_MAX: u64 = 4000;

pub struct Run {
    pub name: String,
    pub placement: Placement,
    pub ends_at: Timestamp,
    exit: Exit,
    has_reported_exit: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Exit {
    Finished(Outcome),
    Stopped,
    Rejected,
}

/// An agent keeps its state on disk, so a crash or a partition is only a pause.
#[derive(Default)]
pub struct Agent {
    pub runs: BTreeMap<RunId, Run>,
    /// When the agent sent the last heartbeat that was recorded.
    pub last_heartbeat: Timestamp,
    /// When the agent sent a heartbeat that the gateway has yet to record.
    pub unrecorded_heartbeat: Option<Timestamp>,
    /// As the ledger has been told.
    pub accounts: NodeAccounts,
}

impl Agent {
    pub fn new(node: usize, workload: &Workload) -> Self {
        let only = (workload.rootless_node == Some(node)).then(|| ACCOUNTS[0].to_owned());
        Self { accounts: NodeAccounts { only, ..NodeAccounts::default() }, ..Self::default() }
    }

    /// Reads the node's desired state and reconciles the runs. Gives the time of the next step.
    pub fn step(&mut self, node: usize, workload: &Workload, env: &mut Environment) -> Timestamp {
        self.unrecorded_heartbeat = Some(env.now);
        let desired = env.ledger.desired_runs(node);
        for (name, allocation) in &desired {
            let group = workload.group_of(name);
            let lacks_account = workload.lacks_account(group, node);
            if lacks_account && self.accounts.missing.insert(ACCOUNTS[1].to_owned()) {
                env.ledger.join(node, self.accounts.clone());
            }
            let run = (self.runs.entry(allocation.owner))
                .or_insert_with(|| Run::start(name, group, allocation, lacks_account, env));
            if run.ends_at <= env.now {
                run.report_exit(node, allocation.owner, env);
            } else if !allocation.is_placed() {
                run.stop(env);
            }
        }

        let is_desired = |id: RunId| desired.iter().any(|(_, allocation)| allocation.owner == id);
        for (id, run) in self.runs.iter_mut().filter(|(id, _)| !is_desired(**id)) {
            if run.ends_at > env.now {
                env.send(Message::Report { node, run: *id, event: RunEvent::Unlisted(None) });
            } else if !run.has_reported_exit {
                run.report_exit(node, *id, env);
            }
        }
        self.runs.retain(|id, run| is_desired(*id) || run.ends_at > env.now);
        env.now + env.draw_millis(100..600)
    }

    /// For a run that the ledger has answered is stale.
    pub fn stop(&mut self, id: RunId, env: &mut Environment) {
        if let Some(run) = self.runs.get_mut(&id).filter(|run| run.ends_at > env.now) {
            run.stop(env);
        }
    }
}

impl Run {
    fn start(
        name: &str,
        group: &Group,
        allocation: &AllocationRow,
        lacks_account: bool,
        env: &mut Environment,
    ) -> Self {
        let duration = group.runs_for + env.draw_millis(0..1500);
        let (ends_at, exit) = if !allocation.is_placed() {
            (env.now, Exit::Stopped)
        } else if lacks_account || (env.draw_fault() && env.random.random()) {
            (env.now, Exit::Rejected)
        } else if env.random.random_bool(group.failure_rate + env.fault_rate / 2.0) {
            (env.now + duration / 2, Exit::Finished(Outcome::Failed))
        } else {
            (env.now + duration, Exit::Finished(Outcome::Succeeded))
        };
        let placement = allocation.placement.clone();
        Self { name: name.to_owned(), placement, ends_at, exit, has_reported_exit: false }
    }

    fn stop(&mut self, env: &mut Environment) {
        if self.exit != Exit::Stopped {
            self.ends_at = self.ends_at.min(env.now + env.draw_millis(0..STOP_MILLIS_MAX));
            self.exit = Exit::Stopped;
        }
    }

    fn report_exit(&mut self, node: usize, run: RunId, env: &mut Environment) {
        let status = |outcome, was_stopped| {
            RunEvent::Status(RunStatus {
                outcome: Some(outcome),
                was_stopped,
                ..RunStatus::default()
            })
        };
        let event = match self.exit {
            Exit::Finished(outcome) => status(outcome, false),
            Exit::Stopped => status(Outcome::Failed, true),
            Exit::Rejected => RunEvent::Rejected("the pod cannot start".to_owned()),
        };
        self.has_reported_exit = true;
        env.send(Message::Report { node, run, event });
    }
}
