//! A node that cannot start pods.

use std::path::PathBuf;
use std::process::Command;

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
