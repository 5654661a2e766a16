//! A node that cannot start pods.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually, run, tools};

/// A small tmpfs, which is unmounted on drop.
struct Disk(PathBuf);

impl Disk {
    fn mount(at: PathBuf) -> Option<Self> {
        std::fs::create_dir_all(&at).unwrap();
        let mounted =
            run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=2m", "tmpfs"]).arg(&at), "");
        if mounted.code != Some(0) {
            tools::cannot_run(&format!("a tmpfs cannot be mounted: {}", mounted.stderr));
            return None;
        }
        Some(Self(at))
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        run(Command::new("umount").arg("--lazy").arg(&self.0), "");
    }
}

#[test]
fn a_node_whose_disk_is_full_fails_no_pod_says_why_and_returns_by_itself() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut full = Agent::new(&cluster, "full", "--fake-gpus 4xT4");
    let Some(disk) = Disk::mount(full.state()) else { return };
    full.start();
    let _healthy = Agent::joined(&cluster, "sound", "--fake-gpus 4xT4");
    let filler = disk.0.join("filler");
    std::fs::write(&filler, vec![1; 4 << 20]).unwrap_err();

    cluster.apply(&pods("p", 20, |name| shared.pod(name, "gpu: 1", "true")));
    let pods = cluster.until("all pods have ended", |pods| {
        pods.in_phase("Succeeded").len() + pods.in_phase("Failed").len() == 20
    });
    assert!(pods.in_phase("Failed").is_empty());
    let listed = eventually("the node is NotReady", || {
        Some(cluster.run("get node full -o wide").ok().stdout)
            .filter(|row| row.contains("NotReady"))
    });
    assert_mentions(&listed, &["no space is left"]);

    cluster.apply(&[shared
        .pod("there", "", "true")
        .spec("nodeSelector: {kubernetes.io/hostname: full}")]);
    std::fs::remove_file(filler).unwrap();
    cluster.until_phase("there", "Succeeded");
    cluster.assert_audit_is_clean();
}

/// A restored ledger, too, lists runs that have started and of which the node has no trace.
#[test]
fn runs_that_only_the_ledger_knows_start_afresh_and_leave_the_node_in_service() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let mut agent = Agent::joined(&cluster, "n1", "");
    cluster.apply(&pods("p", 3, |name| shared.pod(name, "", "echo run >>runs; exec sleep 600")));
    eventually("the ledger knows that all have started", || {
        (cluster.count("SELECT count(*) FROM claims WHERE status IS NOT NULL") == 3).then_some(())
    });
    shared.lines("runs", 3);
    agent.kill();
    for supervisor in agent.supervisors() {
        supervisor.signal(Signal::KILL).unwrap();
        eventually("the supervisor has died", || (!supervisor.is_running()).then_some(()));
    }
    std::fs::remove_dir_all(agent.state().join("runs")).unwrap();

    agent.start();
    shared.lines("runs", 6);
    assert!(!agent.log().contains("out of service"), "{}", agent.log());
}

#[test]
fn a_node_whose_docker_is_down_gives_a_container_back() {
    let cluster = Cluster::start();
    let shared = SharedDir::new();
    let socket = shared.path("docker.sock");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    let mut agent = Agent::new(&cluster, "n1", "");
    agent.command().env("BERTH_DOCKER_SOCKET", &socket);
    agent.start();
    cluster.apply(&[pod("p", "").spec("restartPolicy: Never")]);
    cluster.until("the pod waits again", |pods| {
        pods.evicted() == ["p"] && pods.in_phase("Pending") == ["p"]
    });
    assert_mentions(
        &cluster.run("get nodes -o wide").ok().stdout,
        &["NotReady", "Docker does not answer"],
    );
}
