//! A gang starts whole, and a gang that needs only one member has no shared fate.

use std::collections::{BTreeMap, BTreeSet};

use berth_model::allocation::EvictionCause::{GangReleased, NodeLost, Returned};
use berth_model::pod::{Outcome, PodUid};

use super::step::{Allocated, Check, Step, ensure};

#[derive(Default)]
pub struct Gangs {
    /// By group. A pod stays here when it is deleted.
    succeeded: BTreeMap<usize, BTreeSet<PodUid>>,
}

impl Gangs {
    pub fn check(&mut self, step: &Step) -> Check {
        for pod in step.state.pods() {
            let group = step.workload.group_of(&pod.name);
            if pod.outcome == Some(Outcome::Succeeded) {
                self.succeeded.entry(group.number).or_default().insert(pod.uid);
            }
            let may_fail_with_others = group.job.is_some()
                || group.gang.is_some_and(|gang| gang.min_member > 1 && !gang.has_replace_within);
            ensure(pod.failure.is_none() || may_fail_with_others, || {
                format!("{} is failed along with another pod", pod.name)
            })?;
        }
        for pod in step.started() {
            self.starts_with_its_gang(step, pod)?;
        }
        // The pod that was lost or returned is requeued at once, so these victims are other members.
        for pod in step.evicted().filter(|pod| step.group(pod).min_member() == 1) {
            let cause = pod.row.eviction.as_ref().map(|eviction| eviction.cause);
            ensure(!matches!(cause, Some(GangReleased | NodeLost | Returned)), || {
                format!("{} needs no other member, and is evicted with one", pod.name)
            })?;
        }
        Ok(())
    }

    fn starts_with_its_gang(&self, step: &Step, pod: &Allocated) -> Check {
        // A member that the same commit evicts was still placed when `pod` started.
        let was_placed = |other: &&Allocated| {
            step.before.get(&other.row.owner).is_none_or(|before| before.row.is_placed())
        };
        let placed = step.allocated().filter(|other| other.group == pod.group).filter(was_placed);
        let succeeded = self.succeeded.get(&pod.group).map_or(0, BTreeSet::len);
        ensure(placed.count() + succeeded >= step.group(pod).min_member(), || {
            format!("{} starts without its gang", pod.name)
        })
    }
}
