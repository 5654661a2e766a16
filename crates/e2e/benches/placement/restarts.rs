//! How soon a killed service works again, on a large cluster with a large backlog.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::Measurement;
use crate::cost::resident_mib;
use crate::durable::{berth_pids, seconds_to_place};
use crate::support::cluster::Cluster;
use crate::support::eventually_every;
use crate::support::objects::*;
use crate::support::trace::{self, Mix};

const SERVICES: [&str; 5] =
    ["gateway", "pod-assignment", "device-registry", "queue-binding", "allocator-0"];
/// Lets the reasons of the backlog be brought up to date, so that each kill meets a settled cluster.
const SETTLE_TIME: Duration = Duration::from_secs(5);

/// From the kill until a call that needs the service has had its effect.
fn downtime_seconds(cluster: &Cluster, service: &str) -> f64 {
    std::thread::sleep(SETTLE_TIME);
    let killed = Instant::now();
    cluster.signal(service, Signal::KILL);
    if service == "device-registry" {
        cluster.apply(&[node("probe", "cpu: 1")]);
        return killed.elapsed().as_secs_f64();
    }
    cluster.apply(&[pod(service, "").priority(1)]);
    let placed = format!(
        "SELECT count(*) FROM pods JOIN claims ON pod = uid WHERE (namespace, name) = ('default', '{service}')"
    );
    eventually_every(Duration::from_millis(50), "the pod is placed", || {
        (cluster.count(&placed) == 1).then_some(())
    });
    killed.elapsed().as_secs_f64()
}

pub fn measure() -> Vec<Measurement> {
    let cluster = Cluster::start();
    cluster.apply_text(&trace::nodes(5000)).ok();
    seconds_to_place(&cluster, &trace::pods(150_000, Mix::Lab));
    let memory: f64 = berth_pids(&cluster).into_iter().map(resident_mib).sum();
    let downtimes = SERVICES.map(|service| (downtime_seconds(&cluster, service), service));
    eprintln!("downtime: {downtimes:.2?}");
    let (seconds, slowest) = downtimes.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
    vec![
        Measurement {
            what: "Memory of Berth's processes, with 150,000 pods",
            measured: format!("{memory:.0} MiB"),
            target: "under 1,024 MiB",
            is_met: memory < 1024.0,
        },
        Measurement {
            what: "A killed service works again, at worst",
            measured: format!("{seconds:.1} s ({slowest})"),
            target: "under 3 s",
            is_met: seconds < 3.0,
        },
    ]
}
