//! Marks the pods whose pretend cards have fallen idle, as the leader does from agents' reports.

use std::sync::Arc;

use berth_lifecycle::Command;
use berth_model::idle_gangs::{Observation, judge};
use berth_model::pod::PodUid;
use berth_model::run::RunId;
use berth_model::time::Timestamp;

use super::World;

impl World<'_> {
    /// When a running pod's own cards will have been idle for as long as its queue allows.
    fn idle_from(&self, number: usize) -> Option<Timestamp> {
        let allocation = self.pods[number].allocation.as_ref()?;
        let idle_after =
            allocation.meta.preemption.idle_after.filter(|_| allocation.has_devices())?;
        let policy = self.scenario.start.catalog.idle_policy(&allocation.queue);
        Some(allocation.started_at + idle_after + policy.after)
    }

    pub(super) fn schedule_idle_check(&mut self, number: usize) {
        self.idle_checks.extend(self.idle_from(number).map(|at| (at, number)));
    }

    /// Discards the checks of runs that have ended.
    pub(super) fn next_idle_check(&mut self) -> Option<Timestamp> {
        while let Some(&(at, number)) = self.idle_checks.first() {
            if self.idle_from(number) == Some(at) {
                return Some(at);
            }
            self.idle_checks.pop_first();
        }
        None
    }

    pub(super) fn mark_idle_pods(&mut self) {
        while self.next_idle_check().is_some_and(|at| at <= self.now)
            && let Some((_, number)) = self.idle_checks.pop_first()
        {
            let verdicts = judge(&self.observe_with_gang(number));
            let idle = verdicts.into_iter().filter(|(_, policy)| policy.is_some()).collect();
            for row in self.apply(Command::MarkIdle(idle)).swap_remove(0).allocations.into_values()
            {
                let number = row.owner.pod.number();
                self.pods[number].allocation = Some(Arc::new(row.view()));
                self.pending_changes.allocations.push(number);
            }
        }
    }

    fn observe_with_gang(&self, number: usize) -> Vec<Observation> {
        let gang = self.pods[number].lane.gang().filter(|key| {
            self.scenario.bindings.get(key).is_some_and(|binding| binding.spec.min_member > 1)
        });
        let members: Vec<PodUid> = match &gang {
            Some(gang) => self.ledger.state.gang_members(gang).collect(),
            None => vec![PodUid::numbered(number)],
        };
        let observe = |uid: PodUid| {
            let pod = &self.pods[uid.number()];
            let allocation = pod.allocation.as_ref()?;
            let is_idle = self.idle_from(uid.number()).is_some_and(|at| at <= self.now);
            Some(Observation {
                run: RunId { pod: uid, attempt: pod.attempt },
                gang: gang.as_deref().cloned(),
                has_devices: allocation.has_devices(),
                idle_by: is_idle
                    .then(|| self.scenario.start.catalog.idle_policy(&allocation.queue)),
            })
        };
        members.into_iter().filter_map(observe).collect()
    }
}
