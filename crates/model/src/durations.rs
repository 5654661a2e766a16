//! Estimates how long a pod will run, from how long like pods have run.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::HashMap;
use crate::time::as_millis;

/// How many of the newest runs a history begins with.
pub const RUNS_LOADED: usize = 5000;
pub const MEDIAN: usize = 50;
const RUNS_KEPT: usize = 128;
/// An estimate rests on the newest runs that lasted longer than the pod has so far.
const RUNS_COMPARED: usize = 16;
const RUNS_COMPARED_MIN: usize = 3;
const CLASSES_MAX: usize = 50_000;
/// What is assumed at least of a pod that has outlasted its like.
const REMAINING_MIN: Duration = Duration::from_secs(3600);

/// Pods are alike if they share a queue, an amount of GPU and the duration that they state, and
/// more so with one submitter. So a stated duration stands until like pods have belied it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JobClass {
    pub queue: Arc<str>,
    pub gpu_micros: i128,
    pub stated_seconds: Option<u64>,
    pub submitter: Option<Arc<str>>,
}

/// A run that ended without an eviction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastRun {
    pub class: JobClass,
    #[serde(with = "as_millis")]
    pub lasted: Duration,
}

#[derive(Clone, Default)]
pub struct RunHistory {
    /// Newest first. A class with no submitter has everybody's runs, and one with no duration those of any.
    by_class: HashMap<JobClass, VecDeque<Duration>>,
}

impl RunHistory {
    /// `runs` are oldest first.
    pub fn of(runs: &[PastRun]) -> Self {
        let mut history = Self::default();
        for run in runs {
            history.record(run.clone());
        }
        history
    }

    pub fn record(&mut self, PastRun { class, lasted }: PastRun) {
        if self.by_class.len() > CLASSES_MAX {
            self.forget_rare_classes();
        }
        let widest = class.stated_seconds.map(|_| JobClass {
            stated_seconds: None,
            submitter: None,
            ..class.clone()
        });
        for class in class.and_wider().chain(widest) {
            let runs = self.by_class.entry(class).or_default();
            runs.truncate(RUNS_KEPT - 1);
            runs.push_front(lasted);
        }
    }

    fn forget_rare_classes(&mut self) {
        let mut lengths = Vec::from_iter(self.by_class.values().map(VecDeque::len));
        let median = *lengths.select_nth_unstable(CLASSES_MAX / 2).1;
        self.by_class.retain(|_, runs| runs.len() > median);
    }

    pub fn is_empty(&self) -> bool {
        self.by_class.is_empty()
    }

    /// The further time within which `percent` of like pods have ended, of those that ran for
    /// `ran`. `None` if too few like pods have ended at all.
    pub fn remaining(&self, class: &JobClass, ran: Duration, percent: usize) -> Option<Duration> {
        let mut is_known = false;
        for runs in class.clone().and_wider().filter_map(|class| self.by_class.get(&class)) {
            is_known |= runs.len() >= RUNS_COMPARED_MIN;
            let longer = runs.iter().copied().filter(|lasted| *lasted > ran);
            let mut longer: Vec<Duration> = longer.take(RUNS_COMPARED).collect();
            if longer.len() >= RUNS_COMPARED_MIN {
                longer.sort_unstable();
                return Some(longer[longer.len() * percent / 100] - ran);
            }
        }
        // Run times have a heavy tail: half of the pods that reach an age reach twice that age.
        is_known.then(|| (ran * percent as u32 / (100 - percent as u32)).max(REMAINING_MIN))
    }
}

impl JobClass {
    fn and_wider(self) -> impl Iterator<Item = Self> {
        let wider = self.submitter.is_some().then(|| Self { submitter: None, ..self.clone() });
        [self].into_iter().chain(wider)
    }
}
