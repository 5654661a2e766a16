//! An agent that is killed or refused, and state that is damaged or lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::{HeaderMap, Method, StatusCode, Uri};
use rustix::process::Signal;

use super::plugins::stub;
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::cluster::{Cluster, is_alive};
use crate::support::faults::restores;
use crate::support::{assert_mentions, eventually, http, tools};

const NIC: &str = "acme.io/nic";

/// A pod that writes its pid and devices to `NAME`, and exits with 3 once `NAME.done` appears.
fn nic_pod(shared: &SharedDir, name: &str) -> serde_json::Value {
    let script = format!(
        "echo $$ $ACME_IO_NIC >>{name}; {}; echo last words; exit 3",
        until_file(&format!("{name}.done"))
    );
    shared.pod(name, &format!("{NIC}: 1"), &script)
}

fn pid_and_device(shared: &SharedDir, name: &str) -> (u32, String) {
    let lines = shared.lines(name, 1);
    assert_eq!(lines.len(), 1, "{name} started again");
    lines[0].split_once(' ').map(|(pid, device)| (pid.parse().unwrap(), device.to_owned())).unwrap()
}

#[test]
fn a_restarted_agent_adopts_its_pods_and_learns_how_one_ended() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "");
    let _stub = stub(&cluster, &agent, NIC, &shared.path("devices"));
    cluster.apply(&[nic_pod(&shared, "staying"), nic_pod(&shared, "ending")]);
    let (staying, device) = pid_and_device(&shared, "staying");
    let (ending, _) = pid_and_device(&shared, "ending");

    agent.kill();
    shared.write("ending.done", "");
    eventually("the pod has ended", || (!is_alive(ending)).then_some(()));
    // The agent starts while the gateway is down, and the plugin registers again.
    cluster.down().ok();
    agent.spawn();
    eventually("the plugin is back", || {
        (agent.log().matches("has registered").count() == 2).then_some(())
    });
    cluster.up().ok();

    assert_eq!(
        cluster.until_phase("ending", "Failed")["status"]["containerStatuses"][0]["state"]["terminated"]
            ["exitCode"],
        3
    );
    assert_eq!(cluster.run("logs ending").ok().stdout, "last words\n");
    assert!(
        !cluster
            .run_script(&format!("--resource {NIC}=3"), "echo $ACME_IO_NIC")
            .ok()
            .stdout
            .contains(&device)
    );
    assert_eq!(pid_and_device(&shared, "staying"), (staying, device));
    cluster.run("delete pod staying").ok();
    eventually("the pod has been stopped", || (!is_alive(staying)).then_some(()));
    cluster.assert_audit_is_clean();
}

#[test]
fn damaged_or_missing_state_is_rebuilt_before_any_device_is_handed_out() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "");
    let _stub = stub(&cluster, &agent, NIC, &shared.path("devices"));
    cluster.apply(&[nic_pod(&shared, "first")]);
    let mut seen = vec![pid_and_device(&shared, "first")];
    type Damage<'a> = &'a dyn Fn(&std::path::Path);
    let damages: [(&str, Damage); 3] = [
        ("altered", &|file| {
            std::fs::write(file, std::fs::read_to_string(file).unwrap().replace("dev-0", "dev-3"))
                .unwrap()
        }),
        ("emptied", &|file| std::fs::write(file, "").unwrap()),
        ("removed", &|file| {
            std::fs::remove_dir_all(file.parent().unwrap()).ok();
        }),
    ];
    for (name, damage) in damages {
        agent.kill();
        let runs = agent.state().join("runs").read_dir().unwrap().flatten();
        let files: Vec<_> = runs
            .flat_map(|run| ["checkpoint", "record", "plan"].map(|file| run.path().join(file)))
            .collect();
        for file in files.iter().filter(|file| file.exists()) {
            damage(file);
        }
        cluster.apply(&[nic_pod(&shared, name)]);
        agent.start();
        seen.push(pid_and_device(&shared, name));
    }
    assert_eq!(
        seen.iter().map(|(_, device)| device).collect::<Vec<_>>(),
        ["dev-0", "dev-1", "dev-2", "dev-3"]
    );
    assert!(seen.iter().all(|(pid, _)| is_alive(*pid)));
    assert_mentions(&agent.log(), &["checkpoint is damaged"]);
    shared.write("first.done", "");
    cluster.until_phase("first", "Failed");
    cluster.assert_audit_is_clean();
}

#[test]
fn a_pod_whose_supervisor_dies_is_cleared_away_and_starts_afresh() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "--fake-gpus 1xT4");
    cluster.apply(&[shared.pod(
        "p",
        "gpu: 1",
        "(setsid sleep 600 & echo $! >>pids; env -i sleep 600 & echo $! >>pids; env -i setsid sleep 600 & echo $! >>pids); echo $$ >>pids; echo run; sleep 600",
    )]);
    let first: Vec<u32> = shared.lines("pids", 4).iter().map(|pid| pid.parse().unwrap()).collect();
    eventually("the pod's output is stored", || {
        (cluster.run("logs p").ok().stdout == "run\n").then_some(())
    });
    agent.supervisors()[0].signal(Signal::KILL).unwrap();
    shared.lines("pids", 8);
    assert!(!first.into_iter().any(is_alive));
    assert_mentions(&cluster.run("get events p").ok().stdout, &["Returned", "processes were lost"]);
    eventually("both runs' output is kept", || {
        (cluster.run("logs p --previous").ok().stdout == "run\nrun\n").then_some(())
    });
}

#[test]
fn a_running_pod_that_a_restored_ledger_does_not_know_is_recorded() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let agent = Agent::joined(&cluster, "n1", "");
    let _stub = stub(&cluster, &agent, NIC, &shared.path("devices"));
    cluster.run("cordon n1").ok();
    cluster.apply(&[nic_pod(&shared, "was-waiting")]);
    cluster.down().ok();
    let data = cluster.dir().join("postgres");
    let backup = cluster.scratch().join("backup");
    crate::support::run(std::process::Command::new("cp").arg("-a").args([&data, &backup]), "").ok();
    cluster.up().ok();
    cluster.run("uncordon n1").ok();
    cluster.apply(&[nic_pod(&shared, "was-unknown")]);
    let before = ["was-waiting", "was-unknown"].map(|name| pid_and_device(&shared, name));

    cluster.down().ok();
    std::fs::remove_dir_all(&data).and_then(|()| std::fs::rename(&backup, &data)).unwrap();
    cluster.up().ok();
    let pods = cluster.until("both pods are recorded", |pods| {
        pods.running().len() == 2 && pods.running().iter().all(|name| pods.devices(name).len() == 1)
    });
    assert_eq!(pods.devices("was-unknown")[0]["id"], before[1].1);
    assert!(before.iter().all(|(pid, _)| is_alive(*pid)));
    cluster.assert_audit_is_clean();
    cluster.run("drain n1").ok();
    let pods = cluster.pods();
    assert_eq!(
        (pods.in_phase("Failed"), pods.in_phase("Pending")),
        (vec!["was-unknown"], vec!["was-waiting"])
    );
}

/// Starts a proxy for the gateway, and returns its URL. `intercept` sees each request body
/// and may answer in the gateway's place. `rewrite` changes the gateway's answers.
fn relay(
    cluster: &Cluster,
    intercept: impl Fn(&str) -> Option<StatusCode> + Clone + Send + Sync + 'static,
    rewrite: impl Fn(String) -> String + Clone + Send + Sync + 'static,
) -> String {
    let gateway = cluster.variable("BERTH_SERVER");
    let relay = async move |method: Method, uri: Uri, headers: HeaderMap, body: String| {
        if let Some(status) = intercept(&body) {
            return (status, String::new());
        }
        let reply = tokio::task::spawn_blocking(move || {
            let token = [("authorization", headers["authorization"].to_str().unwrap())];
            http::try_request(method.as_str(), &format!("{gateway}{uri}"), &token, &body)
        });
        reply.await.unwrap().map_or((StatusCode::BAD_GATEWAY, String::new()), |reply| {
            (reply.status.try_into().unwrap(), rewrite(reply.body))
        })
    };
    let listener = cluster.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    cluster.runtime.spawn(axum::serve(listener, axum::Router::new().fallback(relay)).into_future());
    url
}

/// A proxy that defers reports of either exit code until one report has both. From then on it
/// refuses any report with the code `refused`.
fn refusing_gateway(cluster: &Cluster, [refused, taken]: [&'static str; 2]) -> String {
    let has_seen_both = Arc::new(AtomicBool::new(false));
    let intercept = move |body: &str| {
        let has = |code: &str| body.contains(&format!(r#""exitCode":{code}"#));
        has_seen_both.fetch_or(has(refused) && has(taken), Ordering::Relaxed);
        if has_seen_both.load(Ordering::Relaxed) {
            has(refused).then_some(StatusCode::BAD_REQUEST)
        } else {
            (has(refused) || has(taken)).then_some(StatusCode::SERVICE_UNAVAILABLE)
        }
    };
    relay(cluster, intercept, |answer| answer)
}

/// With the second pod, the desired state swaps the cards, as a ledger might after a restore.
#[test]
fn a_node_starts_no_pod_in_a_cards_memory_that_is_taken_whatever_its_desired_state_says() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let swap = |state: String| {
        if state.contains("second") {
            state.replace("gpu-0", "gpu-x").replace("gpu-1", "gpu-0").replace("gpu-x", "gpu-1")
        } else {
            state
        }
    };
    let mut agent = Agent::new(&cluster, "n1", "--fake-gpus 2xT4");
    agent.command().env("BERTH_SERVER", relay(&cluster, |_| None, swap));
    agent.start();
    let sharer = |name: &str| shared.pod(name, "mib: 10000", &format!("echo >{name}; sleep 600"));
    cluster.apply(&[sharer("first")]);
    shared.lines("first", 1);
    cluster.apply(&[sharer("second")]);
    eventually("the node returns the second pod", || {
        cluster.run("get events second").ok().stdout.contains("is still in use").then_some(())
    });
    assert_eq!(shared.read("second"), "");
}

#[test]
fn a_run_event_that_is_refused_takes_no_other_event_with_it() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::new(&cluster, "n1", "");
    agent.command().env("BERTH_SERVER", refusing_gateway(&cluster, ["71", "72"]));
    agent.start();
    let ending = |name, code| shared.pod(name, "", &format!("{}; exit {code}", until_file("end")));
    cluster.apply(&[ending("refused", 71), ending("taken", 72)]);
    cluster.until_running(&["refused", "taken"]);
    shared.write("end", "");
    cluster.until_phase("taken", "Failed");
    eventually("the agent logs the refusal", || {
        agent.log().contains("a report was refused").then_some(())
    });
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn restores_under_load_run_no_pod_twice_at_once_and_give_no_card_to_two() {
    let Some(pg_dump) = tools::find("pg_dump") else { return };
    let Some(psql) = tools::find("psql") else { return };
    restores::run_with_faults([&pg_dump, &psql], 2, 1);
}
