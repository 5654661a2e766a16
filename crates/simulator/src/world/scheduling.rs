//! Passes batches and answers between the two cores, until nothing more can be placed.

use std::sync::Arc;

use berth_model::batch::{Batch, GroupResult};
use berth_model::changes::Changes;
use berth_scheduler::{allocator, queueing};

use super::World;

/// The most batches for each pod in one instant. Only a bug gets there, and must fail, not hang.
const ROUNDS_PER_POD_MAX: usize = 1000;

impl World<'_> {
    pub(crate) fn refresh_reasons(&mut self) {
        self.notify_cores(Changes::default());
        self.step_queueing(queueing::Event::Refresh(usize::MAX));
        self.schedule();
    }

    pub(super) fn schedule(&mut self) {
        self.notify_cores(Changes::default());
        let mut rounds = 0_usize;
        while let Some(batch) = self.step_queueing(queueing::Event::Ready) {
            rounds += 1;
            assert!(
                rounds <= ROUNDS_PER_POD_MAX * (self.pods.len() + 1),
                "scheduling does not settle: {batch:?}"
            );
            let results = self.allocate(batch);
            self.step_queueing(queueing::Event::Answered(results));
            self.notify_queueing_of_commit();
        }
    }

    /// Returns the batch that queue-binding wants placed, if any.
    pub(super) fn step_queueing(&mut self, event: queueing::Event) -> Option<Batch> {
        let mut batch = None;
        for effect in self.queueing.step(event) {
            match effect {
                queueing::Effect::Place(next) => batch = Some(next),
                queueing::Effect::Explain(reasons) => {
                    for (lane, reason) in reasons {
                        match reason {
                            Some(reason) => self.reasons.insert(lane, Arc::new(reason)),
                            None => self.reasons.remove(&lane),
                        };
                    }
                }
                queueing::Effect::Reread(_) => {
                    unreachable!("here the cores' views are never behind")
                }
            }
        }
        batch
    }

    fn allocate(&mut self, mut batch: Batch) -> Vec<GroupResult> {
        for group in &mut batch.groups {
            group.explain &= self.wants_reasons;
        }
        let mut event = allocator::Event::Offered(batch);
        loop {
            event = match self.allocator.step(event).pop() {
                Some(allocator::Effect::Commit(plan)) => {
                    allocator::Event::Committed(self.commit(plan))
                }
                Some(allocator::Effect::Answer(results)) => return results,
                _ => unreachable!("the allocator ends each step with a commit or an answer"),
            };
        }
    }
}
