//! Jobs that run past their `activeDeadlineSeconds`.

use berth_model::job::JobSpec;
use berth_model::object::Spec;
use berth_model::pod::Outcome;
use berth_model::time::Timestamp;

use super::World;

impl<'a> World<'a> {
    fn job_at(&self, source: usize) -> Option<&'a JobSpec> {
        match &self.scenario.arrivals[source].object.spec {
            Spec::Job(job) => Some(job),
            _ => None,
        }
    }

    /// Starts a Job's clock, unless that runs already.
    pub(super) fn keep_time(&mut self, source: usize) {
        let Some(job) = self.job_at(source) else { return };
        let progress = self.jobs.entry(source).or_default();
        progress.keep_time(job, self.now);
        self.deadlines.extend(progress.deadline(job).map(|deadline| (deadline, source)));
    }

    /// That of a Job which has yet to end.
    pub(super) fn next_deadline(&mut self) -> Option<Millis> {
        while let Some(&(deadline, source)) = self.deadlines.first() {
            if self.jobs[&source].outcome(self.job_at(source)?).is_none() {
                return Some(deadline);
            }
            self.deadlines.pop_first();
        }
        None
    }

    /// Their pods stop at once, with no grace period.
    pub(super) fn fail_overdue_jobs(&mut self) {
        let mut overdue = berth_model::HashSet::default();
        while let Some(&(_, source)) = self.deadlines.first().filter(|(at, _)| *at <= self.now) {
            self.deadlines.pop_first();
            self.keep_time(source);
            overdue.extend(self.jobs[&source].deadline_exceeded.then_some(source));
        }
        if overdue.is_empty() {
            return;
        }
        for number in 0..self.pods.len() {
            let pod = &mut self.pods[number];
            if pod.outcome.is_some() || pod.source.is_none_or(|job| !overdue.contains(&job)) {
                continue;
            }
            pod.outcome = Some(Outcome::Failed);
            pod.last_claim = pod.claim.take();
            if let Some(claim) = pod.last_claim.clone() {
                self.release(number, &claim);
            }
            self.unheard.pods.push(number);
            self.last_activity = self.now;
        }
    }
}
