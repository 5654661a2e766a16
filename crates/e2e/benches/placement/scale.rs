//! From `apply` to commit on large clusters, against kube-scheduler on 5,000 nodes.

use crate::Measurement;
use crate::cost::{process_cpu_seconds, resident_mib};
use crate::durable::{berth_pids, seconds_to_place};
use crate::kubernetes::kube_scheduler;
use crate::support::cluster::Cluster;
use crate::support::trace::{self, Mix};

const PODS_PER_NODE: usize = 6;
/// Runs on 5,000 nodes, which take four seconds each.
const RUNS: usize = 5;

struct Run {
    per_second: f64,
    cpu_micros_per_pod: f64,
    resident_mib: f64,
}

fn place(nodes: usize) -> Run {
    let cluster = Cluster::start_with(1, &[]);
    cluster.apply_text(&trace::nodes(nodes)).ok();
    let pids = berth_pids(&cluster);
    let spent = || pids.iter().copied().map(process_cpu_seconds).sum::<f64>();
    let before = spent();
    let pods = trace::pods(nodes * PODS_PER_NODE, Mix::Lab);
    let seconds = seconds_to_place(&cluster, &pods);
    let placed = cluster.count("SELECT count(*) FROM claims") as f64;
    Run {
        per_second: placed / seconds,
        cpu_micros_per_pod: (spent() - before) * 1e6 / placed,
        resident_mib: pids.into_iter().map(resident_mib).sum(),
    }
}

pub fn measure() -> Vec<Measurement> {
    let baseline = kube_scheduler(5000).per_second;
    let mut runs: Vec<Run> = (0..RUNS).map(|_| place(5000)).collect();
    runs.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
    eprintln!("5,000 nodes: {:.0?}/s", runs.iter().map(|run| run.per_second).collect::<Vec<_>>());
    let small = &runs[RUNS / 2];
    let large = place(50_000);
    let bare = crate::bare_sql::pods_per_second(5000, 5000 * PODS_PER_NODE);
    vec![
        Measurement::against(
            "5,000 nodes, against kube-scheduler",
            (small.per_second, baseline),
            "/s",
            "30x",
            |ratio| ratio >= 30.0,
        ),
        Measurement::against(
            "The same, against bare batched SQL",
            (small.per_second, bare),
            "/s",
            "none",
            |_| true,
        ),
        Measurement::against(
            "50,000 nodes, against kube-scheduler on 5,000",
            (large.per_second, baseline),
            "/s",
            "15x",
            |ratio| ratio >= 15.0,
        ),
        Measurement::against(
            "CPU for each pod: 50,000 nodes against 5,000",
            (large.cpu_micros_per_pod, small.cpu_micros_per_pod),
            " µs",
            "1.5x at most",
            |ratio| ratio <= 1.5,
        ),
        Measurement::against(
            "Memory: 50,000 nodes against 5,000",
            (large.resident_mib, small.resident_mib),
            " MiB",
            "10x at most",
            |ratio| ratio <= 10.0,
        ),
    ]
}
