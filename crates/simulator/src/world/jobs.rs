//! Jobs' rows in the ledger, and their timers.

use std::sync::Arc;

use berth_lifecycle::job::JobRow;
use berth_lifecycle::pod::JobUid;
use berth_model::job::{JobProgress, JobSpec};
use berth_model::pod::PodUid;

use super::World;

/// A Job's UID is its position in the scenario's arrivals, so Jobs advance in the input's order.
pub(super) fn job_uid(source: usize) -> JobUid {
    JobUid(PodUid::numbered(source).0)
}

impl World<'_> {
    pub(super) fn job_row(&self, source: usize, spec: &JobSpec, progress: JobProgress) -> JobRow {
        let arrival = &self.scenario.arrivals[source];
        JobRow {
            uid: job_uid(source),
            name: arrival.object.key.name.clone(),
            spec: Arc::new(spec.clone()),
            template: Arc::new(arrival.template()),
            trace: None,
            progress,
        }
    }

    /// Advances the Jobs whose deadline has come, or whose back-off is over.
    pub(super) fn advance_due_jobs(&mut self) {
        if let Some(command) = self.ledger.advance_due_jobs(self.now) {
            let deltas = self.apply(command);
            self.record_deltas(deltas, Vec::new());
        }
    }
}
