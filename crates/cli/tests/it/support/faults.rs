//! Breaks one part of a real cluster after another, under load, and has the history judged.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;
use sqlx::{Connection, PgConnection};

use super::cluster::{Cluster, is_alive, send};
use super::history::{self, Submission};
use super::objects::*;
use super::{eventually, eventually_every};

const LIMIT_GPUS: u32 = 8;
const BETWEEN_SUBMISSIONS: Duration = Duration::from_millis(150);
/// Longer than the leader's lease and the lock timeout.
const OUTAGE_MILLIS_MAX: u64 = 2500;

#[derive(Clone, Debug)]
pub enum Fault {
    Kill(String),
    Freeze(String),
    CutConnections,
    ExhaustConnections,
}

const CUT: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE backend_type = 'client backend' AND application_name <> '' AND pid <> pg_backend_pid()";

impl Fault {
    /// Returns when the part is back.
    fn strike(&self, cluster: &Cluster, outage: Duration) {
        match self {
            Self::Kill(name) => {
                let killed = cluster.signal(name, Signal::KILL);
                eventually("it is started again", || {
                    Some(cluster.pid(name)).filter(|pid| *pid != killed && is_alive(*pid))
                });
            }
            Self::Freeze(name) => {
                let frozen = cluster.signal(name, Signal::STOP);
                std::thread::sleep(outage);
                send(frozen, Signal::CONT);
            }
            Self::CutConnections => drop(cluster.count(CUT)),
            Self::ExhaustConnections => {
                let url = cluster.variable("BERTH_DATABASE_URL");
                let connect = || cluster.runtime.block_on(PgConnection::connect(&url)).ok();
                let mut taken: Vec<_> = std::iter::from_fn(connect).take(1000).collect();
                cluster.runtime.block_on(sqlx::query(CUT).execute(&mut taken[0])).unwrap();
                taken.extend(std::iter::from_fn(connect).take(1000));
                std::thread::sleep(outage);
            }
        }
    }
}

fn submit(cluster: &Cluster, name: &str, random: &mut ChaCha8Rng) -> Submission {
    let (size, is_gang, is_limited) =
        (random.random_range(1..=4), random.random(), random.random_bool(0.2));
    let (cards, milli_of_each) =
        [(1, 300), (1, 600), (1, 1000), (2, 1000)][random.random_range(0..4)];
    let limits = if milli_of_each < 1000 {
        format!("milli: {milli_of_each}")
    } else {
        format!("gpu: {cards}")
    };
    let queue = if is_limited { "limited" } else { "default" };
    let member = |name: &str| pod(name, &limits).lasting("1s").in_queue(queue).fixed();
    let objects = if is_gang {
        gang(name, size, &format!("queue: {queue}"), member)
    } else {
        pods(name, size, member)
    };
    let is_acknowledged = cluster.try_apply(&objects).code == Some(0);
    let pods = (0..size).map(|at| format!("{name}-{at}")).collect();
    Submission { pods, cards, milli_of_each, is_gang, is_limited, is_acknowledged }
}

pub struct Ordeal {
    pub acknowledged_pods: usize,
    /// After each fault, from the part's return until a pod that was submitted since is placed.
    pub recoveries: Vec<(Fault, Duration)>,
}

/// Every kind of fault comes once before any comes again. Panics if an invariant was broken.
pub fn put_through(count: usize, seed: u64) -> Ordeal {
    let (cluster, mut random) = (Cluster::start_with(2, &[]), ChaCha8Rng::seed_from_u64(seed));
    cluster.apply(
        &[
            pods("node", 16, |name| node(name, "gpu: 4")),
            vec![queue("limited", &format!("gpu: {LIMIT_GPUS}"))],
        ]
        .concat(),
    );
    cluster.sql(history::RECORDER);
    let of_process = |name: String| [Fault::Kill(name.clone()), Fault::Freeze(name)];
    let mut faults: Vec<Fault> = cluster.processes().into_iter().flat_map(of_process).collect();
    faults.extend([Fault::CutConnections, Fault::ExhaustConnections]);
    faults.shuffle(&mut random);

    let (until, is_over) =
        (Instant::now() + Duration::from_secs(20) * count as u32, AtomicBool::new(false));
    let (submissions, recoveries) = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let mut random = ChaCha8Rng::seed_from_u64(!seed);
            let going =
                (0..).take_while(|_| !is_over.load(Ordering::Relaxed) && Instant::now() < until);
            let each = going.map(|at: usize| {
                std::thread::sleep(BETWEEN_SUBMISSIONS);
                submit(&cluster, &format!("s{at}"), &mut random)
            });
            each.collect::<Vec<_>>()
        });
        let recoveries = faults.iter().cycle().take(count).map(|fault| {
            fault.strike(
                &cluster,
                Duration::from_millis(random.random_range(200..OUTAGE_MILLIS_MAX)),
            );
            let arrived = cluster.count("SELECT coalesce(max(arrival), 0) FROM pods");
            let back = Instant::now();
            let later = format!(
                "SELECT count(*) FROM witness JOIN pods USING (uid) WHERE arrival > {arrived}"
            );
            eventually_every(
                Duration::from_millis(100),
                &format!("placement resumes after {fault:?}"),
                || (cluster.count(&later) > 0).then_some(()),
            );
            (fault.clone(), back.elapsed())
        });
        let recoveries = recoveries.collect();
        is_over.store(true, Ordering::Relaxed);
        (load.join().unwrap(), recoveries)
    });
    eventually_every(Duration::from_millis(300), "all work has finished", || {
        (cluster.count("SELECT count(*) FROM pods WHERE outcome IS NULL") == 0).then_some(())
    });
    let record: Vec<history::Entry> =
        serde_json::from_str(&cluster.value::<String>(history::RECORD)).unwrap();
    assert_eq!(history::judge(&submissions, LIMIT_GPUS * 1000, &record), Ok(()), "seed {seed}");
    cluster.assert_audit_is_clean();
    let acknowledged = submissions.iter().filter(|own| own.is_acknowledged);
    Ordeal { acknowledged_pods: acknowledged.map(|own| own.pods.len()).sum(), recoveries }
}
