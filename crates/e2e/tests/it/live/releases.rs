//! What released versions stored, as `scripts/make-release-fixture` had them write it.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::agent::Agent;
use crate::support::cluster::{Cluster, is_alive, send};
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

/// In the order of the fixture's lists.
const KINDS: [&str; 7] =
    ["pods", "jobs", "queues", "queuebindings", "nodes", "rules", "priorityclasses"];

fn unzipped(file: &Path) -> String {
    std::io::read_to_string(flate2::read::GzDecoder::new(File::open(file).unwrap())).unwrap()
}

/// A cluster whose services start on the dumped database, as after an upgrade.
fn upgraded_from(dump: &str) -> Cluster {
    // The fixtures get older, and must not expire.
    let cluster =
        Cluster::start_with(1, &[("BERTH_HISTORY", "36500d"), ("BERTH_NODE_LOST_AFTER", "36500d")]);
    let supervisor = cluster.signal("supervisor", Signal::STOP);
    for name in
        cluster.processes().iter().filter(|name| !["postgres", "nats"].contains(&name.as_str()))
    {
        let pid = cluster.signal(name, Signal::KILL);
        eventually("it has ended", || (!is_alive(pid)).then_some(()));
    }
    cluster.sql(&format!("DROP SCHEMA public CASCADE; CREATE SCHEMA public; {dump}"));
    send(supervisor, Signal::CONT);
    eventually("the gateway is back", || (cluster.run("get nodes").code == Some(0)).then_some(()));
    cluster
}

/// What the object's owner wrote, and the object's phase.
fn stable_fields(object: &Value) -> [&Value; 4] {
    [&object["metadata"], &object["spec"], &object["value"], &object["status"]["phase"]]
}

#[test]
fn the_database_and_the_agents_folder_of_each_release_open_whole() {
    let entries = tools::project_file("crates/e2e/tests/data/releases").read_dir().unwrap();
    let releases =
        Vec::from_iter(entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()));
    assert!(!releases.is_empty());
    for release in releases {
        let cluster = upgraded_from(&unzipped(&release.join("database.sql.gz")));
        assert_has_its_objects(&cluster, &unzipped(&release.join("objects.json.gz")));
        assert_eq!(cluster.run("logs finished").ok().stdout, "all done\n");
        assert_mentions(&cluster.run("get events borrower-1").ok().stdout, &["Reclaimed"]);
        let usage = cluster.run("usage --since 36500d -o json").items();
        assert!(usage.iter().any(|item| item["lostGpuHours"].as_f64() > Some(0.0)), "{usage:?}");

        let mut unpack = Command::new("tar");
        run(
            unpack.arg("-xzf").arg(release.join("agent.tar.gz")).current_dir(cluster.scratch()),
            "",
        )
        .ok();
        let token = std::fs::read_to_string(cluster.scratch().join("token")).unwrap();
        cluster.run_as(token.trim(), "get pods -n ml", &[]).ok();
        // As if this were the machine that wrote the agent's folder.
        drop(Agent::joined(&cluster, "here", ""));
        cluster.sql("UPDATE agents SET machine = (SELECT machine FROM agents WHERE node = 'here')");
        let mut agent = Agent::new(&cluster, "lab-1", "--fake-gpus 2xT4");
        std::fs::rename(cluster.scratch().join("agent"), agent.state()).unwrap();
        agent.start();
        let ended = cluster.until_phase("ends-unheard", "Failed");
        assert_eq!(ended["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"], 3);
        assert_eq!(cluster.run("logs ends-unheard").ok().stdout, "first words\nlast words\n");

        cluster.run("queue resume speech").ok();
        cluster.run("delete pod owner").ok();
        cluster.apply(&[pod("new", "cpu: 1").label("pool", "declared")]);
        cluster.until_running(&["borrower-0", "borrower-1", "gang-0", "gang-1", "new"]);
        cluster.assert_audit_is_clean();
    }
}

fn assert_has_its_objects(cluster: &Cluster, lists: &str) {
    let mut lists = serde_json::Deserializer::from_str(lists).into_iter::<Value>();
    for kind in KINDS {
        let released = lists.next().unwrap().unwrap();
        let present = cluster.get(kind);
        let released =
            Vec::from_iter(released["items"].as_array().unwrap().iter().map(stable_fields));
        assert!(!released.is_empty(), "{kind}");
        assert_eq!(Vec::from_iter(present.iter().map(stable_fields)), released);
    }
}
