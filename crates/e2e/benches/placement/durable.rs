//! The whole path, from `berth apply` to the last commit, on a real Postgres and NATS.

use std::time::{Duration, SystemTime};

use crate::cost::resident_mib;
use crate::support::cluster::Cluster;
use crate::support::collector::Collector;
use crate::support::eventually_every;
use crate::support::recount::recount;
use crate::{Measurement, Trace, median};

const RUNS: usize = 7;

pub struct Run {
    pub placed_per_second: f64,
    allocated: f64,
    resident_mib: f64,
}

/// From the start of `berth apply` to the last commit.
pub fn seconds_to_place(cluster: &Cluster, pods: &str) -> f64 {
    let started = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    cluster.apply_text(pods).ok();
    cluster.until_decided();
    // A commit's journal entry is its last write, and watching for it would take CPU from the run.
    let ended = cluster.count("SELECT (extract(epoch FROM max(at)) * 1e6)::bigint FROM journal");
    ended as f64 / 1e6 - started.as_secs_f64()
}

/// Berth's services and their supervisor, without Postgres and NATS.
pub fn berth_pids(cluster: &Cluster) -> Vec<u32> {
    let mut names = cluster.processes();
    names.retain(|name| name != "postgres" && name != "nats");
    names.push("supervisor".to_owned());
    names.iter().map(|name| cluster.pid(name)).collect()
}

pub fn place(trace: &Trace, settings: &[(&str, &str)]) -> Run {
    let cluster = Cluster::start_with(2, settings);
    cluster.apply_text(&trace.nodes).ok();
    if settings.iter().any(|(name, _)| *name == "BERTH_RESOURCE_PLUGIN_DIR") {
        let unsent_nodes =
            "SELECT (SELECT count(*) FROM node_books) - (SELECT count(*) FROM plugin_nodes)";
        eventually_every(Duration::from_millis(500), "the plugin has every node", || {
            (cluster.count(unsent_nodes) == 0).then_some(())
        });
    }
    let seconds = seconds_to_place(&cluster, &trace.pods);
    let pods = cluster.pods();
    cluster.assert_audit_is_clean();
    Run {
        placed_per_second: pods.running().len() as f64 / seconds,
        allocated: recount(&trace.nodes, &trace.pods, &pods.0),
        resident_mib: berth_pids(&cluster).into_iter().map(resident_mib).sum(),
    }
}

pub fn measure(trace: &Trace) -> Vec<Measurement> {
    let collector = Collector::start(None);
    // Plain and traced runs alternate, so that a machine that slows down affects both alike.
    let (runs, traced): (Vec<Run>, Vec<Run>) =
        (0..RUNS).map(|_| (place(trace, &[]), place(trace, &[collector.setting()]))).unzip();
    assert!(!collector.named("place pod").is_empty(), "the traced runs sent no spans");
    let traced = median(traced.iter().map(|run| run.placed_per_second).collect());
    let batched = median(runs.iter().map(|run| run.placed_per_second).collect());
    let singly = place(trace, &[("BERTH_BATCH_SIZE", "1")]).placed_per_second;
    let memory = runs.iter().map(|run| run.resident_mib).fold(0.0, f64::max);
    let allocated = runs.iter().map(|run| run.allocated).fold(1.0, f64::min);
    vec![
        Measurement {
            what: "Durable placements: batched against singly",
            measured: format!("{batched:.0}/s against {singly:.0}/s, {:.1}x", batched / singly),
            target: "4x",
            is_met: batched >= 4.0 * singly,
        },
        Measurement {
            what: "The same with tracing on, against off",
            measured: format!(
                "{traced:.0}/s against {batched:.0}/s, {:+.1}%",
                100.0 * (traced / batched - 1.0)
            ),
            target: "loses under 10%",
            is_met: traced > 0.9 * batched,
        },
        Measurement {
            what: "GPUs allocated, by an independent recount",
            measured: format!("{:.1}%", 100.0 * allocated),
            target: "92%",
            is_met: allocated >= 0.92,
        },
        Measurement {
            what: "Resident memory of Berth's processes",
            measured: format!("{memory:.0} MiB"),
            target: "under 300 MiB",
            is_met: memory < 300.0,
        },
    ]
}
