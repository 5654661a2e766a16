//! A steady 500 pods a second on 5,000 nodes: how long each takes, and whether that stays so.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use crate::cost::{cpu_seconds, resident_mib};
use crate::durable::berth_pids;
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::trace;
use crate::{Measurement, median};

const PODS_A_SECOND: u32 = 500;
const PODS_A_CALL: u32 = 10;
const CALLERS: usize = 16;
/// Each pod runs for a little longer than an interval, so that all of an interval's allocations can
/// be read at its end.
const INTERVAL: Duration = Duration::from_secs(20);
const REQUESTS: [&str; 4] =
    ["gpu: 1, cpu: 8", "milli: 470, cpu: 4", "gpu: 1, cpu: 4", "milli: 230, cpu: 2"];
const HOT_TABLES: &str = "SELECT sum(pg_total_relation_size(name))::bigint FROM unnest(ARRAY[
    'pods', 'claims', 'node_books', 'devices', 'queue_books', 'tallies', 'journal', 'staged', 'claim_history'
]) AS name";

#[derive(Debug)]
struct Interval {
    median_millis: f64,
    p99_millis: f64,
    per_second: f64,
    /// Includes the CPU time of Postgres and NATS.
    cpu_micros_per_pod: f64,
    resident_mib: f64,
    tables_mib: f64,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Each request is sent when it is due, however slow earlier requests are, and is timed from then.
fn submit(cluster: &Cluster, start: Duration, length: Duration) {
    let next = AtomicUsize::new(0);
    let url = cluster.variable("BERTH_SERVER") + "/v1/apply";
    let bearer = format!("Bearer {}", cluster.admin());
    let templates = REQUESTS.map(|limits| lines(&[pod("NAME", limits).lasting("25s")]));
    let caller = || {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        loop {
            let call = next.fetch_add(1, Ordering::Relaxed) as u32;
            let due = Duration::from_secs(1) * call * PODS_A_CALL / PODS_A_SECOND;
            if due >= length {
                return;
            }
            let name = |nth| format!("at-{}-{nth}", (start + due).as_micros());
            let pod =
                |nth| templates[(call + nth) as usize % REQUESTS.len()].replace("NAME", &name(nth));
            let body: String = (0..PODS_A_CALL).map(pod).collect();
            std::thread::sleep((start + due).saturating_sub(now()));
            let request = agent.post(&url).header("authorization", &bearer);
            request
                .content_type("application/x-ndjson")
                .send(&body)
                .unwrap()
                .body_mut()
                .read_to_vec()
                .unwrap();
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope.spawn(caller);
        }
    });
}

/// Milliseconds from due time to commit, sorted, for the pods due in the interval from `since`.
fn latencies(cluster: &Cluster, since: Duration) -> Vec<f64> {
    let from = since.as_micros();
    let to = (since + INTERVAL).as_micros();
    cluster.value(&format!(
        "SELECT coalesce(array_agg(millis ORDER BY millis), '{{}}') FROM (
             SELECT date_part('epoch', pg_xact_commit_timestamp(c.xmin)) * 1e3 - split_part(name, '-', 2)::bigint / 1e3::float8 AS millis
             FROM pods JOIN claims c ON pod = uid WHERE namespace = 'default' AND name BETWEEN 'at-{from}' AND 'at-{to}'
         ) AS placed"
    ))
}

fn run(intervals: u32) -> Vec<Interval> {
    let brief =
        ["BERTH_HISTORY", "BERTH_USAGE_HISTORY", "BERTH_CHANGE_HISTORY"].map(|name| (name, "1m"));
    let cluster = Cluster::start_with(1, &brief);
    let setting = sqlx::query("ALTER SYSTEM SET track_commit_timestamp = on");
    cluster.runtime.block_on(setting.execute(&mut cluster.open_transaction("COMMIT"))).unwrap();
    cluster.down().ok();
    cluster.up().ok();
    cluster.apply_text(&trace::nodes(5000)).ok();

    let all = cluster.processes();
    let pids = berth_pids(&cluster);
    let spent = || all.iter().map(|name| cpu_seconds(cluster.pid(name))).sum::<f64>();
    let start = now() + Duration::from_secs(3);
    let mut before = spent();
    std::thread::scope(|scope| {
        scope.spawn(|| submit(&cluster, start, INTERVAL * intervals));
        let interval = |number| {
            let since = start + INTERVAL * number;
            std::thread::sleep((since + INTERVAL + Duration::from_secs(2)).saturating_sub(now()));
            let latencies = latencies(&cluster, since);
            let after = spent();
            let interval = Interval {
                median_millis: latencies[latencies.len() / 2],
                p99_millis: latencies[latencies.len() * 99 / 100],
                per_second: latencies.len() as f64 / INTERVAL.as_secs_f64(),
                cpu_micros_per_pod: (after - std::mem::replace(&mut before, after)) * 1e6
                    / latencies.len() as f64,
                resident_mib: pids.iter().copied().map(resident_mib).sum(),
                tables_mib: cluster.count(HOT_TABLES) as f64 / f64::from(1 << 20),
            };
            eprintln!("{interval:.0?}");
            interval
        };
        (0..intervals).map(interval).collect()
    })
}

fn typical(intervals: &[Interval], figure: fn(&Interval) -> f64) -> f64 {
    median(intervals.iter().map(figure).collect())
}

pub fn measure_latency() -> Vec<Measurement> {
    let intervals = run(5);
    let p99 = typical(&intervals, |interval| interval.p99_millis);
    let usual = typical(&intervals, |interval| interval.median_millis);
    vec![Measurement {
        what: "From submit to placed, at 500 pods a second",
        measured: format!("p99 {p99:.0} ms, median {usual:.0} ms"),
        target: "p99 about 50 ms",
        is_met: p99 <= 55.0,
    }]
}

/// The journal is kept for ten minutes, so growth should stop only after ten minutes.
pub fn measure_churn() -> Vec<Measurement> {
    let intervals = run(90);
    let both = |figure| (typical(&intervals[75..], figure), typical(&intervals[36..51], figure));
    let is_level = |ratio| ratio <= 1.2;
    vec![
        Measurement::against(
            "Placements: minutes 25 to 30, against 12 to 17",
            both(|interval| interval.per_second),
            "/s",
            "level",
            |ratio| ratio >= 0.99,
        ),
        Measurement::against(
            "CPU for each pod, likewise",
            both(|interval| interval.cpu_micros_per_pod),
            " µs",
            "1.2x at most",
            is_level,
        ),
        Measurement::against(
            "Memory of Berth's processes, likewise",
            both(|interval| interval.resident_mib),
            " MiB",
            "1.2x at most",
            is_level,
        ),
        Measurement::against(
            "The hot tables with their indexes, likewise",
            both(|interval| interval.tables_mib),
            " MiB",
            "1.2x at most",
            is_level,
        ),
    ]
}
