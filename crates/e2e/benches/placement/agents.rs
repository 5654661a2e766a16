//! What running a pod takes, and what agents cost: one by itself, and a thousand to the control plane.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_client::agent::AgentClient;
use berth_model::names;
use berth_model::node_info::{DeviceInfo, NodeInfo};
use berth_model::run::Report;

use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::run;
use crate::{Measurement, cost, median};

const RUNS: usize = 21;
const AGENTS: usize = 1000;
/// Longer than a lease, so that a missed renewal would show.
const SAMPLE_PERIOD: Duration = Duration::from_secs(50);

fn milliseconds(cluster: &Cluster, arguments: &str) -> f64 {
    let once = |_| {
        // Lets the cluster go idle. The pause is random so as not to align with any timer.
        std::thread::sleep(Duration::from_millis(rand::random_range(250..450)));
        let mut command = cluster.command(arguments);
        let started = Instant::now();
        run(&mut command, "").ok();
        started.elapsed().as_secs_f64() * 1000.0
    };
    median((0..RUNS).map(once).collect())
}

/// Makes an idle agent's requests, through the real client, until `is_wanted` is dropped.
fn fake_agent(server: &str, token: &str, name: &str, is_wanted: std::sync::Weak<()>) {
    let client = AgentClient::new(server, token, &Default::default(), name).unwrap();
    let card = |number| DeviceInfo {
        id: format!("gpu-{number}"),
        memory_mib: 81_920,
        ..DeviceInfo::default()
    };
    let info = NodeInfo {
        architecture: "amd64".into(),
        devices: [(names::GPU.into(), (0..8).map(card).collect())].into(),
        ..NodeInfo::default()
    };
    client
        .report(&Report { machine: Some(name.to_owned()), info: Some(info), ..Report::default() })
        .unwrap();
    std::thread::spawn(move || {
        let mut known = String::new();
        while is_wanted.upgrade().is_some() {
            match client.desired_state(&known) {
                Ok(desired) => known = desired.map_or(known, |desired| desired.digest),
                Err(_) => std::thread::sleep(Duration::from_secs(1)),
            }
        }
    });
}

pub fn measure() -> Vec<Measurement> {
    let cluster = Cluster::start();
    let agent = Agent::joined(&cluster, "real", "--fake-gpus 8xA100");
    let run_millis = milliseconds(&cluster, "run -- true");
    let status_millis = milliseconds(&cluster, "status");
    let resident = cost::resident_mib(agent.pid());
    drop(agent);
    cluster.run("delete node real").ok();

    let pids: Vec<u32> = cluster.processes().iter().map(|name| cluster.pid(name)).collect();
    let baseline = cost::cores(&pids, SAMPLE_PERIOD / 5);
    let wanted = Arc::new(());
    for number in 0..AGENTS {
        fake_agent(
            &cluster.variable("BERTH_SERVER"),
            &cluster.admin(),
            &format!("n{number}"),
            Arc::downgrade(&wanted),
        );
    }
    let busy = cost::cores(&pids, SAMPLE_PERIOD);
    let ready = cluster.count(
        "SELECT count(*) FROM agents WHERE state = 'ready' AND heard_at > now() - interval '20 s'",
    );
    vec![
        Measurement {
            what: "`berth run -- true` on an idle cluster, against `berth status`",
            measured: format!("{run_millis:.0} ms against {status_millis:.0} ms"),
            target: "100 ms",
            is_met: run_millis <= 100.0,
        },
        Measurement {
            what: "Resident memory of an idle agent",
            measured: format!("{resident:.1} MiB"),
            target: "under 30 MiB",
            is_met: resident < 30.0,
        },
        Measurement {
            what: "CPU of the control plane, Postgres and NATS with 1,000 agents, against none",
            measured: format!(
                "{:.1}% of a core against {:.1}%; {ready} leases kept",
                100.0 * busy,
                100.0 * baseline
            ),
            target: "under 10%",
            is_met: busy < 0.1 && ready == AGENTS as i64,
        },
    ]
}
