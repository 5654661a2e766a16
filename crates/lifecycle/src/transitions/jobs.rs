//! Jobs: creating their next pods in the transaction that ends the ones before, and ending them.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::job::{JobProgress, JobSpec};
use berth_model::pod::{Outcome, PodPhase};
use berth_model::{limits, names};

use super::overlay::Overlay;
use crate::job::{EndedIndex, JobRow};
use crate::pod::{JobIndex, JobUid, NameClash, job_pod_name};

impl Overlay<'_> {
    pub fn advance_jobs(&mut self, jobs: &BTreeMap<JobUid, Vec<EndedIndex>>) {
        for (uid, ended) in jobs {
            if let Some(job) = self.state.jobs.get(uid) {
                self.advance_job(job.clone(), ended);
            }
        }
    }

    pub fn advance_job(&mut self, mut job: JobRow, ended: &[EndedIndex]) {
        for index in job.advance(ended, self.now) {
            let retry = job.progress.failures.get(&index).copied().unwrap_or(0);
            let uid = self.delta.ids.pod();
            let pod = self.create_pod(uid, job_pod_name(&job.name, index, retry), &job.template);
            pod.row.job = Some(JobIndex { job: job.uid, index });
            pod.if_name_is_taken =
                NameClash::NextRetry { job_name: job.name.clone(), index, retry };
            if (index as usize) < limits::PODS_TRACED {
                pod.trace.clone_from(&job.trace);
            }
        }
        if job.outcome() == Some(Outcome::Failed) && job.progress.active > 0 {
            self.delta.follow_ups.failed_jobs.push(job.uid);
        }
        self.delta.jobs.insert(job.uid, Some(job));
    }

    /// As on Kubernetes, a Job that has failed keeps no GPU.
    pub fn stop_failed_jobs(&mut self, jobs: &[JobUid]) {
        let state = self.state;
        for job in jobs.iter().filter_map(|uid| state.jobs.get(uid)) {
            let Some((mut reason, mut message)) = job.progress.cause_of_failure(&job.spec) else {
                continue;
            };
            if ![names::DEADLINE_EXCEEDED, names::CANCELLED].contains(&reason.as_str()) {
                reason = names::JOB_FAILED.to_owned();
                message = format!("its Job has failed: {message}");
            }
            for pod in state.pods_of_job(job.uid) {
                self.fail(pod, &reason, &message);
            }
        }
    }

    /// Has the Job advanced afterwards. False if it has ended.
    pub fn edit_unfinished_job(
        &mut self,
        uid: JobUid,
        edit: impl FnOnce(&mut JobProgress),
    ) -> bool {
        let job = self.delta.jobs.get(&uid).map_or(self.state.jobs.get(&uid), Option::as_ref);
        let Some(mut job) = job.filter(|job| job.outcome().is_none()).cloned() else {
            return false;
        };
        edit(&mut job.progress);
        self.delta.jobs.insert(uid, Some(job));
        self.delta.follow_ups.jobs_to_advance.entry(uid).or_default();
        true
    }

    pub fn update_job(&mut self, uid: JobUid, spec: Arc<JobSpec>) {
        let state = self.state;
        let Some(job) = state.jobs.get(&uid) else { return };
        if spec.suspended {
            let pods = state.pods_of_job(uid).filter_map(|uid| state.pod(uid));
            self.delete_all(pods.filter(|pod| pod.outcome.is_none()).map(|pod| pod.uid));
        }
        self.delta.jobs.insert(uid, Some(JobRow { spec, ..job.clone() }));
        self.delta.follow_ups.jobs_to_advance.entry(uid).or_default();
    }

    pub fn delete_jobs(&mut self, jobs: &[JobUid]) {
        for job in jobs {
            self.delete_all(self.state.pods_of_job(*job));
            self.delta.follow_ups.jobs_to_advance.remove(job);
            self.delta.jobs.insert(*job, None);
        }
    }

    pub fn delete_unstarted_job(&mut self, job: JobUid) {
        let state = self.state;
        let is_unstarted = state.pods_of_job(job).all(|uid| {
            state.phase_of(uid) == Some(PodPhase::Waiting)
                && state.pod(uid).is_some_and(|pod| pod.attempt == 0)
        });
        if is_unstarted {
            self.delete_jobs(&[job]);
        }
        self.delta.accepted.push(is_unstarted);
    }
}
