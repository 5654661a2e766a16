//! Breaks one part of a real cluster after another, under load, and checks the history.

mod containers;
mod history;
mod processes;
pub mod restores;
mod runs;

use std::fmt::Debug;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

pub use self::containers::Containers;
use self::history::Submission;
use super::objects::*;
use super::{CommandOutput, eventually_every};

const LIMIT_GPUS: u32 = 8;
const BETWEEN_SUBMISSIONS: Duration = Duration::from_millis(150);
/// Longer than the leader's lease and the lock timeout.
const OUTAGE_MILLIS_MAX: u64 = 2500;

/// A Berth that can be broken.
pub trait FaultTarget: Sync {
    type Fault: Debug;

    fn faults(&self) -> Vec<Self::Fault>;
    /// Returns when the broken part is back.
    fn inject(&self, fault: &Self::Fault, outage: Duration);
    fn berth(&self, arguments: &str, input: &str) -> CommandOutput;
    /// The one value that the last of `statements` gives, which must be text.
    fn query(&self, statements: &str) -> String;

    fn number(&self, query: &str) -> i64 {
        self.query(&format!("SELECT ({query})::text")).parse().unwrap()
    }
}

/// `make` is given a pod's name and limits.
fn submit(
    target: &impl FaultTarget,
    name: &str,
    random: &mut ChaCha8Rng,
    make: impl Fn(&str, &str) -> Value,
) -> Submission {
    let size = random.random_range(1..=4);
    let is_gang = random.random();
    let is_limited = random.random_bool(0.2);
    let (cards, milli_of_each) =
        [(1, 300), (1, 600), (1, 1000), (2, 1000)][random.random_range(0..4)];
    let limits = if milli_of_each < 1000 {
        format!("milli: {milli_of_each}")
    } else {
        format!("gpu: {cards}")
    };
    let queue = if is_limited { "limited" } else { "default" };
    let member = |name: &str| make(name, &limits).in_queue(queue).non_preemptible();
    let objects = if is_gang {
        gang(name, size, &format!("queue: {queue}"), member)
    } else {
        pods(name, size, member)
    };
    let is_acknowledged = target.berth("apply -f -", &lines(&objects)).code == Some(0);
    let pods = (0..size).map(|at| format!("{name}-{at}")).collect();
    Submission { pods, cards, milli_of_each, is_gang, is_limited, is_acknowledged }
}

/// Calls `submit` again and again until `work` returns.
fn under_load<T>(
    seed: u64,
    submit: impl Fn(&str, &mut ChaCha8Rng) -> Submission + Send,
    work: impl FnOnce() -> T,
) -> (Vec<Submission>, T) {
    std::thread::scope(|scope| {
        // The load ends when the sender is dropped, which a panic also does.
        let (going, is_over) = mpsc::channel::<()>();
        let load = scope.spawn(move || {
            let mut random = ChaCha8Rng::seed_from_u64(!seed);
            let goes_on = |_: &usize| {
                is_over.recv_timeout(BETWEEN_SUBMISSIONS) == Err(RecvTimeoutError::Timeout)
            };
            (0..).take_while(goes_on).map(|at| submit(&format!("s{at}"), &mut random)).collect()
        });
        let outcome = work();
        drop(going);
        (load.join().unwrap(), outcome)
    })
}

pub struct FaultReport {
    pub acknowledged_pods: usize,
    /// After each fault, from the part's return until a pod that was submitted since is placed.
    pub recoveries: Vec<(String, Duration)>,
}

/// Every kind of fault comes once before any comes again. Panics if an invariant was broken.
pub fn run_with_faults(target: &impl FaultTarget, count: usize, seed: u64) -> FaultReport {
    let nodes = pods("node", 16, |name| node(name, "gpu: 4"));
    let limited = queue("limited", &format!("gpu: {LIMIT_GPUS}"));
    target.berth("apply -f -", &lines(&[nodes, vec![limited]].concat())).ok();
    target.query(&format!("{}; SELECT ''", history::RECORDER));
    let mut faults = target.faults();
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    faults.shuffle(&mut random);

    let brief = |name: &str, limits: &str| pod(name, limits).lasting("1s");
    let next = |name: &str, random: &mut _| submit(target, name, random, brief);
    let (submissions, recoveries) = under_load(seed, next, || {
        let recoveries = faults.iter().cycle().take(count).map(|fault| {
            target
                .inject(fault, Duration::from_millis(random.random_range(200..OUTAGE_MILLIS_MAX)));
            let back = Instant::now();
            let arrived = target.number("SELECT coalesce(max(arrival), 0) FROM pods");
            let later = format!(
                "SELECT count(*) FROM witness JOIN pods USING (uid) WHERE arrival > {arrived}"
            );
            eventually_every(
                Duration::from_millis(100),
                &format!("placement resumes after {fault:?}"),
                || (target.number(&later) > 0).then_some(()),
            );
            (format!("{fault:?}"), back.elapsed())
        });
        recoveries.collect()
    });
    eventually_every(Duration::from_millis(300), "all work has finished", || {
        (target.number("SELECT count(*) FROM pods WHERE outcome IS NULL") == 0).then_some(())
    });
    let record: Vec<history::Entry> = serde_json::from_str(&target.query(history::RECORD)).unwrap();
    assert_eq!(history::check(&submissions, LIMIT_GPUS * 1000, &record), Ok(()), "seed {seed}");
    target.berth("audit", "").ok();
    let acknowledged = submissions.iter().filter(|submission| submission.is_acknowledged);
    FaultReport {
        acknowledged_pods: acknowledged.map(|submission| submission.pods.len()).sum(),
        recoveries,
    }
}
