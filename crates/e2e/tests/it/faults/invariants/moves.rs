//! A moved pod has its next place from the moment of its eviction until it starts there.

use std::collections::BTreeMap;

use berth_model::allocation::EvictionCause::Moved;
use berth_model::placement::Placement;
use berth_model::pod::PodUid;

use super::step::{Check, Step, ensure};

const MOVES_PER_POD_MAX: u32 = 6;

#[derive(Default)]
pub struct Moves {
    /// Each pod that is on its way, and where to.
    under_way: BTreeMap<PodUid, Placement>,
}

impl Moves {
    pub fn check(&mut self, step: &Step) -> Check {
        let state = step.state;
        let held = |uid: PodUid| {
            let mut members =
                state.reservations.values().flat_map(|reservation| &reservation.members);
            members.find(|(member, _)| *member == uid).map(|(_, placement)| placement.clone())
        };
        // A Reservation takes its room from anybody.
        let is_room_cleared = step.workload.reservation.is_some();
        for pod in step.evicted() {
            let name = &pod.name;
            let uid = pod.row.owner.pod;
            if pod.row.eviction.as_ref().is_some_and(|eviction| eviction.cause == Moved) {
                ensure(step.group(pod).is_movable, || format!("{name} may not be moved"))?;
                ensure(state.pod(uid).is_some_and(|pod| pod.moves <= MOVES_PER_POD_MAX), || {
                    format!("{name} is moved without end")
                })?;
                let next = held(uid);
                ensure(next.is_some() || is_room_cleared, || {
                    format!("{name} is moved to nowhere")
                })?;
                self.under_way.extend(next.map(|place| (uid, place)));
            }
        }

        for pod in step.started() {
            self.under_way.remove(&pod.row.owner.pod);
        }
        for (uid, place) in self.under_way.extract_if(.., |uid, _| held(*uid).is_none()) {
            let Some(pod) = state.pod(uid).filter(|pod| pod.outcome.is_none()) else { continue };
            let has_node_changed = state.usage.nodes[&place.node].generation != place.generation;
            ensure(is_room_cleared || has_node_changed, || {
                format!("{} was moved, and has lost its next place", pod.name)
            })?;
        }
        Ok(())
    }
}
