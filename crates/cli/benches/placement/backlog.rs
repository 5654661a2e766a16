//! A large backlog, in one queue and in a thousand: how fast it is placed, and what the rest costs.

use std::time::{Duration, SystemTime};

use berth_manifest::{Input, ReadOptions};
use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::eventually_every;
use crate::support::objects::*;
use crate::{Finding, Trace, median};

const PODS: usize = 100_000;
const QUEUES: usize = 1000;
const RUNS: usize = 1;
const IDLE_FOR: Duration = Duration::from_secs(5);
/// Linux reports CPU time in hundredths of a second.
const TICKS_A_SECOND: f64 = 100.0;

struct Run {
    placed_per_second: f64,
    idle_cores: f64,
}

/// Of Berth's own processes.
fn cpu_seconds(cluster: &Cluster) -> f64 {
    let own = cluster.processes().into_iter().filter(|name| name != "postgres" && name != "nats");
    let ticks = own.map(|name| {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", cluster.pid(&name))).unwrap();
        stat.rsplit_once(')')
            .unwrap()
            .1
            .split(' ')
            .skip(12)
            .take(2)
            .map(|n| n.parse::<f64>().unwrap())
            .sum::<f64>()
    });
    ticks.sum::<f64>() / TICKS_A_SECOND
}

fn idle_cores(cluster: &Cluster) -> f64 {
    let before = cpu_seconds(cluster);
    std::thread::sleep(IDLE_FOR);
    (cpu_seconds(cluster) - before) / IDLE_FOR.as_secs_f64()
}

/// The backlog waits for a paused parent queue, and the clock starts when that is resumed.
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
    cluster.until_decided();
    // The last hundredth go into holes, which are found as the rest of the backlog is refused.
    let ended = "SELECT (extract(epoch FROM percentile_disc(0.99) WITHIN GROUP (ORDER BY placed_at)) * 1e6)::bigint FROM claims";
    let seconds = cluster.count(ended) as f64 / 1e6 - started.as_secs_f64();
    let placed_per_second = 0.99 * cluster.count("SELECT count(*) FROM claims") as f64 / seconds;
    eprintln!(
        "{queues} queues: {placed_per_second:.0}/s, {seconds:.1}s, decided after {:.1}s; {} lanes, {} evictions",
        (SystemTime::UNIX_EPOCH.elapsed().unwrap() - started).as_secs_f64(),
        cluster.count("SELECT count(*) FROM waits"),
        cluster.count("SELECT sum(preemptions)::bigint FROM pods")
    );
    // Evictions play out, and then each reason is brought up to date once.
    eventually_every(Duration::from_secs(1), "the evictions are over", || {
        (cluster.count("SELECT count(*) FROM holds") == 0).then_some(())
    });
    eprintln!(
        "quiet after {:.1}s",
        (SystemTime::UNIX_EPOCH.elapsed().unwrap() - started).as_secs_f64()
    );
    for _ in 0..2 {
        eprintln!("{}", idle_cores(&cluster));
    }
    Run { placed_per_second, idle_cores: idle_cores(&cluster) }
}

pub fn measure(trace: &Trace) -> Vec<Finding> {
    let mut input = Input::default();
    berth_manifest::read("pods", trace.pods.as_bytes(), ReadOptions::default(), &mut input)
        .unwrap();
    let shapes: Vec<Value> =
        input.documents.iter().map(|pod| serde_json::from_str(&pod.json).unwrap()).collect();
    let (one, many): (Vec<Run>, Vec<Run>) =
        (0..RUNS).map(|_| (drain(trace, &shapes, 1), drain(trace, &shapes, QUEUES))).unzip();
    let rate = |runs: &[Run]| median(runs.iter().map(|run| run.placed_per_second).collect());
    let (idle, empty) =
        (median(many.iter().map(|run| run.idle_cores).collect()), idle_cores(&Cluster::start()));
    vec![
        Finding {
            what: "From 100,000 waiting pods: 1,000 queues against one",
            measured: format!(
                "{:.0}/s against {:.0}/s, {:.2}x",
                rate(&many),
                rate(&one),
                rate(&many) / rate(&one)
            ),
            target: "0.5x",
            is_met: rate(&many) >= 0.5 * rate(&one),
        },
        Finding {
            what: "CPU while the rest wait, against an empty cluster",
            measured: format!("{:.1}% of a core against {:.1}%", 100.0 * idle, 100.0 * empty),
            target: "under a point more",
            is_met: idle < empty + 0.01,
        },
    ]
}
