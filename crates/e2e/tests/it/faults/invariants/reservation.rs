//! A reservation's pod starts on time, and is not put out by others.

use std::time::Duration;

use berth_lifecycle::State;
use berth_model::allocation::EvictionCause::{Moved, Overran, Preempted, Reclaimed};

use super::step::{Check, Step, ensure};
use crate::faults::workload::{RESERVED_FOR, Workload};

/// For a leader's poll, a batch and its commit.
const LATENESS_MAX: Duration = Duration::from_secs(2);

/// For when the faults are over. `clock` is the ledger's, from the start.
pub fn check_reservation(workload: &Workload, state: &State, clock: Duration) -> Check {
    let Some(reservation) = workload.reservation else { return Ok(()) };
    let mut pods = state.pods().filter(|pod| workload.group_of(&pod.name).queue == RESERVED_FOR);
    let waits = pods.any(|pod| pod.outcome.is_none() && state.allocation_of(pod.uid).is_none());
    ensure(!waits || clock <= reservation.starts_after + LATENESS_MAX, || {
        format!("the reservation is late at {clock:?}")
    })
}

pub fn check_use(step: &Step) -> Check {
    for pod in step.evicted().filter(|pod| step.group(pod).queue == RESERVED_FOR) {
        let cause = pod.row.eviction.as_ref().map(|eviction| eviction.cause);
        ensure(!matches!(cause, Some(Preempted | Reclaimed | Overran | Moved)), || {
            format!("{} was put out of its reservation: {cause:?}", pod.name)
        })?;
    }
    Ok(())
}
