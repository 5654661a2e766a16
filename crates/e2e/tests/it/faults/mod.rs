//! The real decision cores and lifecycle, in virtual time, with a bus, agents and a clock that go
//! wrong in every way that a seed picks. `SEEDS=FIRST..END` runs other seeds, and `TRACE=1` prints
//! each write.

mod agent;
mod allocator;
mod invariants;
mod leader;
mod ledger;
mod manifests;
mod network;
mod nodes;
mod placer;
mod plugin_worker;
mod workload;
mod world;

use std::ops::Range;

use self::ledger::Ledger;
use self::world::World;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return usual };
    let ends =
        text.split_once("..").and_then(|(first, end)| first.parse().ok().zip(end.parse().ok()));
    ends.map(|(first, end)| first..end).expect("SEEDS is written FIRST..END")
}

#[test]
fn every_invariant_holds_after_every_step_and_all_work_finishes() {
    let seeds = seeds(0..300);
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let failure = |seed: u64| {
        let result = std::panic::catch_unwind(|| World::new(seed, Ledger::default()).run());
        let why = result.unwrap_or(Err("it panicked".to_owned())).err()?;
        Some(format!("SEEDS={seed}..{}: {why}", seed + 1))
    };
    let failures: Vec<String> = std::thread::scope(|scope| {
        let share = |first| seeds.clone().skip(first).step_by(threads).filter_map(failure);
        let shares: Vec<_> =
            (0..threads).map(|first| scope.spawn(move || Vec::from_iter(share(first)))).collect();
        shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    let first = failures[..failures.len().min(20)].join("\n");
    assert!(failures.is_empty(), "{} of {seeds:?} failed:\n{first}", failures.len());
}

#[test]
fn a_seed_replays_exactly() {
    let history = |seed| World::new(seed, Ledger::default()).run().unwrap();
    assert_eq!(history(1), history(1));
    assert_ne!(history(1), history(2));
}

/// Both ledgers run the same transitions, so this tests the SQL around them: each call goes to both,
/// and their answers, rows and feeds must be the same.
#[test]
fn postgres_loads_and_stores_what_the_memory_ledger_does() {
    let mut unseen = vec![
        "deposed",
        "fenced off",
        "false]",
        "Preempted",
        "Reclaimed",
        "Rejected",
        "deleted",
        "stale",
        "-r1 on",
        "a Job's timer fires",
        "a lost node's",
        "Unlisted",
        "with seats",
        "Moved",
        "Reserved",
    ];
    for seed in seeds(0..100) {
        // Postgres is slow, so it gets only the first seeds that between them show all of those.
        let history = World::new(seed, Ledger::default()).run().unwrap().join("\n");
        let shows_more = unseen.extract_if(.., |words| history.contains(*words)).count() > 0;
        if shows_more || std::env::var_os("SEEDS").is_some() {
            println!("seed {seed}");
            World::new(seed, Ledger::beside_postgres()).run().unwrap();
        }
    }
    assert!(unseen.is_empty() || std::env::var_os("SEEDS").is_some(), "no seed showed {unseen:?}");
}
