//! A large backlog, in one queue and in a thousand: how fast it is placed, and what the rest costs.

use std::time::{Duration, SystemTime};

use berth_manifest::{Input, ReadOptions};
use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::eventually_every;
use crate::support::objects::*;
use crate::{Measurement, Trace};

const PODS: usize = 100_000;
const QUEUES: usize = 1000;
/// A little under the rate at which queue-binding writes wait reasons.
const REASONS_A_SECOND: u64 = 200;
const QUIET_FOR: Duration = Duration::from_secs(10);
const SETTLES_WITHIN: Duration = Duration::from_secs(300);
const RUNS_SO_FAR: &str =
    "SELECT (SELECT count(*) FROM claims) + (SELECT count(*) FROM claim_history)";
const IDLE_FOR: Duration = Duration::from_secs(5);

struct Run {
    placed_per_second: f64,
    evictions: i64,
    settled_after: f64,
    idle_cores: f64,
}

/// The cores that Berth's services use, without Postgres and NATS.
fn idle_cores(cluster: &Cluster) -> f64 {
    let services =
        cluster.processes().into_iter().filter(|name| name != "postgres" && name != "nats");
    crate::cost::cores(&services.map(|name| cluster.pid(&name)).collect::<Vec<_>>(), IDLE_FOR)
}

/// The backlog waits for a paused parent queue, and the clock starts when the queue is resumed.
fn drain(trace: &Trace, shapes: &[Value], queues: usize) -> Run {
    let cluster = Cluster::start_with(1, &[("BERTH_HOLD_PERCENT", "0")]);
    let pod = |number: usize| {
        let mut pod = shapes[number % shapes.len()]
            .clone()
            .in_queue(&format!("q-{}", number * 7 % queues))
            .grace(0);
        pod["metadata"]["name"] = format!("p-{number}").into();
        pod
    };
    let tree = [
        vec![queue("all", "").spec("mode: Paused")],
        pods("q", queues, |name| queue(name, "").spec("parent: all")),
    ];
    cluster.apply_text(&trace.nodes).ok();
    cluster.apply(&[tree.concat(), (0..PODS).map(pod).collect()].concat());
    cluster.until_decided();
    cluster.sql("ANALYZE");

    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    cluster.run("queue resume all").ok();
    eventually_every(Duration::from_secs(1), "every lane has been offered", || {
        (cluster.count("SELECT count(*) FROM waits WHERE cause = 'QueuePaused'") == 0).then_some(())
    });
    // Evictions even out the shares, and end.
    let mut before = -1;
    while std::mem::replace(&mut before, cluster.count(RUNS_SO_FAR)) != before {
        assert!(
            SystemTime::UNIX_EPOCH.elapsed().unwrap() < started + SETTLES_WITHIN,
            "evictions go on"
        );
        std::thread::sleep(QUIET_FOR);
    }
    cluster.until_decided();
    // After the last change, each lane's reason is brought up to date once.
    let lanes = cluster.count("SELECT count(*) FROM waits") as u64;
    std::thread::sleep(Duration::from_secs(lanes / REASONS_A_SECOND));
    // Times the first fill without its last 1% of pods, which go into gaps that are found only while
    // the rest of the backlog is refused.
    let filled = "SELECT (extract(epoch FROM placed_at) * 1e6)::bigint AS at FROM (
                      SELECT placed_at, eviction FROM claims UNION ALL SELECT placed_at, eviction FROM claim_history
                  ) AS runs WHERE placed_at < coalesce((SELECT min((eviction->>'at')::timestamptz) FROM claim_history), 'infinity')";
    let placed = 0.99 * cluster.count(&format!("SELECT count(*) FROM ({filled}) AS filled")) as f64;
    let ended = format!(
        "SELECT percentile_disc(0.99) WITHIN GROUP (ORDER BY at) FROM ({filled}) AS filled"
    );
    let last =
        cluster.count("SELECT (extract(epoch FROM max(placed_at)) * 1e6)::bigint FROM claims");
    let since_start = |micros: i64| micros as f64 / 1e6 - started.as_secs_f64();
    Run {
        placed_per_second: placed / since_start(cluster.count(&ended)),
        evictions: cluster.count("SELECT count(*) FROM claim_history"),
        settled_after: since_start(last),
        idle_cores: idle_cores(&cluster),
    }
}

pub fn measure(trace: &Trace) -> Vec<Measurement> {
    let mut input = Input::default();
    berth_manifest::read("pods", trace.pods.as_bytes(), ReadOptions::default(), &mut input)
        .unwrap();
    let shapes: Vec<Value> =
        input.documents.iter().map(|pod| serde_json::from_str(&pod.json).unwrap()).collect();
    let one = drain(trace, &shapes, 1);
    let many = drain(trace, &shapes, QUEUES);
    let idle = many.idle_cores;
    let empty = idle_cores(&Cluster::start());
    vec![
        Measurement {
            what: "From 100,000 waiting pods: 1,000 queues against one",
            measured: format!(
                "{:.0}/s against {:.0}/s, {:.2}x; then {} evictions, over after {:.0} s",
                many.placed_per_second,
                one.placed_per_second,
                many.placed_per_second / one.placed_per_second,
                many.evictions,
                many.settled_after
            ),
            target: "0.5x",
            is_met: many.placed_per_second >= 0.5 * one.placed_per_second,
        },
        Measurement {
            what: "CPU while the rest wait, against an empty cluster",
            measured: format!("{:.1}% of a core against {:.1}%", 100.0 * idle, 100.0 * empty),
            target: "under a point more",
            is_met: idle < empty + 0.01,
        },
    ]
}
