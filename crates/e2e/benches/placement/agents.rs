//! What running a pod takes, and what agents cost: one by itself, and a thousand to the control plane.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_agent::Link;
use berth_model::node_info::{DeviceInfo, NodeInfo};
use berth_model::run::Report;
use berth_model::names;

use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::run;
use crate::{Finding, cost, median};

const RUNS: usize = 21;
const AGENTS: usize = 1000;
/// Longer than a lease, so that one that was not kept would show.
const WATCHED_FOR: Duration = Duration::from_secs(50);

fn milliseconds(cluster: &Cluster, arguments: &str) -> f64 {
    let once = |_| {
        // Idle, and at no fixed point of anyone's timers.
        std::thread::sleep(Duration::from_millis(rand::random_range(250..450)));
        let (mut command, started) = (cluster.command(arguments), Instant::now());
        run(&mut command, "").ok();
        started.elapsed().as_secs_f64() * 1000.0
    };
    median((0..RUNS).map(once).collect())
}

/// It makes the calls that an idle agent makes, by the agent's own client, until the gateway goes.
fn pretend_agent(server: &str, token: &str, name: &str, is_wanted: std::sync::Weak<()>) {
    let link = Link::new(server, token, &Default::default(), name).unwrap();
    let card = |number| DeviceInfo {
        id: format!("gpu-{number}"),
        memory_mib: 81_920,
        ..DeviceInfo::default()
    };
    let facts = NodeInfo {
        architecture: "amd64".into(),
        devices: [(names::GPU.into(), (0..8).map(card).collect())].into(),
        ..NodeInfo::default()
    };
    link.report(&Report {
        machine: Some(name.to_owned()),
        facts: Some(facts),
        ..Report::default()
    })
    .unwrap();
    std::thread::spawn(move || {
        let mut known = String::new();
        while is_wanted.upgrade().is_some() {
            match link.orders(&known) {
                Ok(orders) => known = orders.map_or(known, |orders| orders.digest),
                Err(_) => std::thread::sleep(Duration::from_secs(1)),
            }
        }
    });
}

pub fn measure() -> Vec<Finding> {
    let cluster = Cluster::start();
    let agent = Agent::joined(&cluster, "real", "--fake-gpus 8xA100");
    let (running, asking) =
        (milliseconds(&cluster, "run -- true"), milliseconds(&cluster, "status"));
    let resident = cost::resident_mib(agent.pid());
    drop(agent);
    cluster.run("delete node real").ok();

    let pids: Vec<u32> = cluster.processes().iter().map(|name| cluster.pid(name)).collect();
    let (alone, wanted) = (cost::cores(&pids, WATCHED_FOR / 5), Arc::new(()));
    for number in 0..AGENTS {
        pretend_agent(
            &cluster.variable("BERTH_SERVER"),
            &cluster.admin(),
            &format!("n{number}"),
            Arc::downgrade(&wanted),
        );
    }
    let busy = cost::cores(&pids, WATCHED_FOR);
    let ready = cluster.count(
        "SELECT count(*) FROM agents WHERE state = 'ready' AND heard_at > now() - interval '20 s'",
    );
    vec![
        Finding {
            what: "`berth run -- true` on an idle cluster, against `berth status`",
            measured: format!("{running:.0} ms against {asking:.0} ms"),
            target: "100 ms",
            is_met: running <= 100.0,
        },
        Finding {
            what: "Resident memory of an idle agent",
            measured: format!("{resident:.1} MiB"),
            target: "under 30 MiB",
            is_met: resident < 30.0,
        },
        Finding {
            what: "CPU of the control plane, Postgres and NATS with 1,000 agents, against none",
            measured: format!(
                "{:.1}% of a core against {:.1}%; {ready} leases kept",
                100.0 * busy,
                100.0 * alone
            ),
            target: "under 10%",
            is_met: busy < 0.1 && ready == AGENTS as i64,
        },
    ]
}
