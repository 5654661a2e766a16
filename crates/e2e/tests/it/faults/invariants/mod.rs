//! What must be true after every step. The checkers are the lifecycle's second opinion: they read
//! its rows, but count from the workload's numbers and use none of its rules.

mod capacity;
mod constraints;
mod gangs;
mod jobs;
mod leases;
mod moves;
mod reservation;
mod step;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_lifecycle::State;
use berth_model::pod::Outcome;
use berth_model::reservation::{Reservation, ReservationId};
use berth_model::time::Timestamp;

use self::constraints::Constraints;
use self::gangs::Gangs;
use self::jobs::Jobs;
use self::leases::Leases;
use self::moves::Moves;
pub use self::reservation::check_reservation;
use self::step::{Allocations, Step};
pub use self::step::{Check, StepTimes, ensure};
use super::agent::Agent;
use super::ledger::{Ledger, pod_name};
use super::workload::{Group, Workload};

/// Remembers what it has seen, so that it can tell what a step has changed.
#[derive(Default)]
pub struct Checker {
    allocations: Allocations,
    reservations: BTreeMap<ReservationId, Arc<Reservation>>,
    constraints: Constraints,
    gangs: Gangs,
    jobs: Jobs,
    leases: Leases,
    moves: Moves,
}

impl Checker {
    /// For each step that has written to the ledger.
    pub fn check_write(
        &mut self,
        workload: &Workload,
        ledger: &Ledger,
        agents: &[Agent],
        times: StepTimes,
    ) -> Check {
        let state = ledger.state();
        let before = std::mem::replace(&mut self.allocations, step::allocations(workload, state));
        for (run, pod) in &mut self.allocations {
            pod.commit_delay =
                before.get(run).map_or(times.now.since(times.planned_at), |old| old.commit_delay);
        }
        let step = Step {
            workload,
            state,
            clock: ledger.clock(),
            times,
            before: &before,
            after: &self.allocations,
        };

        let mut preemptions = Vec::new();
        for (id, reservation) in &state.reservations {
            let is_new = self.reservations.get(id).is_none_or(|old| !Arc::ptr_eq(old, reservation));
            if is_new && reservation.is_preemption {
                preemptions.push(&**reservation);
            }
        }
        self.reservations.clone_from(&state.reservations);

        capacity::check(&step, &preemptions)?;
        self.constraints.check(&step, agents)?;
        volumes::check(&step)?;
        self.gangs.check(&step)?;
        self.moves.check(&step)?;
        reservation::check_use(&step)?;
        self.jobs.check(&step)?;
        self.leases.check(&step, agents, times.now)
    }

    /// For every step, since agents start runs without writing.
    pub fn check_live_runs(&self, state: &State, agents: &[Agent], now: Timestamp) -> Check {
        self.leases.check_live_runs(state, agents, now)
    }

    /// For just after the Jobs' timer has fired.
    pub fn check_deadlines(&self, workload: &Workload, ledger: &Ledger) -> Check {
        self.jobs.check_deadlines(workload, ledger.state(), ledger.clock())
    }

    /// What has yet to end. What can never start, such as a gang that has lost too many members, is
    /// left out.
    pub fn work_left(&self, workload: &Workload, state: &State) -> Vec<String> {
        let could_start = |group: &Group| {
            let members =
                state.pods().filter(|pod| workload.group_of(&pod.name).number == group.number);
            let members = members.filter(|pod| pod.outcome != Some(Outcome::Failed));
            !group.may_wait_for_ever() && members.count() >= group.min_member()
        };
        let pods = state
            .pods()
            .filter(|pod| pod.outcome.is_none() && could_start(workload.group_of(&pod.name)));
        let mut left = Vec::from_iter(pods.map(|pod| pod.name.clone()));
        for group in self.jobs.unfinished().map(|number| &workload.groups[number]) {
            if !group.may_wait_for_ever() {
                left.push(format!("Job {}", group.name()));
            }
        }
        for allocation in state.allocations() {
            left.push(format!("the allocation of {}", pod_name(state, allocation.owner.pod)));
        }
        for reservation in state.reservations.values() {
            left.push(format!("a reservation: {}", reservation.note));
        }
        left
    }
}
