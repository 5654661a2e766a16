//! Cancelling: the work stops, and its record and output stay.

use berth_model::names;
use berth_model::pod::PodUid;

use super::overlay::Overlay;
use crate::pod::WorkloadId;

impl Overlay<'_> {
    /// Accepted for each pod or Job that had not ended.
    pub fn cancel(&mut self, workloads: &[WorkloadId], message: &str) {
        for workload in workloads {
            let was_unfinished = match *workload {
                WorkloadId::Pod(uid) => self.cancel_pod(uid, message),
                WorkloadId::Job(uid) => self.edit_unfinished_job(uid, |progress| {
                    progress.failure = Some((names::CANCELLED.to_owned(), message.to_owned()));
                }),
            };
            self.delta.accepted.push(was_unfinished);
        }
    }

    fn cancel_pod(&mut self, uid: PodUid, message: &str) -> bool {
        let Some(pod) = self.pod(uid).filter(|pod| pod.outcome.is_none()) else { return false };
        if pod.gang.is_some() && pod.job.is_none() {
            self.delta.follow_ups.ended_gang_members.push(uid);
        }
        self.fail(uid, names::CANCELLED, message);
        true
    }
}
