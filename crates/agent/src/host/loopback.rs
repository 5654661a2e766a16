//! Keeps containers on the host network from the node's loopback services.
//!
//! Each submitter's containers are below one cgroup. A rule of nftables lets the containers reach, on
//! loopback, only the sockets of their cgroup. The cgroup and the rule stay until the machine
//! restarts, and are made again for each pod, in case a firewall has been reloaded.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, ensure};
use bollard::models::SystemInfoCgroupDriverEnum;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::{CGROUP_ROOT, docker, is_root};

#[derive(Clone, Serialize, Deserialize)]
pub struct LoopbackFilter {
    /// The cgroup, in the form that Docker's cgroup driver takes.
    pub cgroup_parent: String,
    /// The same cgroup, from the root of version 2.
    pub cgroup: String,
}

/// `cgroup` is below /sys/fs/cgroup. DNS is let through, since many machines resolve names on loopback.
fn rules(uid: u32, cgroup: &str) -> String {
    let is_inside = format!("socket cgroupv2 level 2 \"{cgroup}\"");
    format!(
        "table inet berth_{uid}
         delete table inet berth_{uid}
         table inet berth_{uid} {{
             chain output {{
                 type filter hook output priority filter
                 oif lo ct state new {is_inside} ct mark set {uid}
             }}
             chain input {{
                 type filter hook input priority filter
                 iif lo ct state new ct mark {uid} jump from_container
             }}
             chain from_container {{
                 meta l4proto {{ tcp, udp }} th dport 53 accept
                 {is_inside} accept
                 ip daddr 127.0.0.0/8 reject
                 ip saddr 127.0.0.0/8 reject
                 ip6 daddr ::1 reject
                 ip6 saddr ::1 reject
             }}
         }}
        "
    )
}

async fn run(program: &str, arguments: &[&str], input: &str) -> anyhow::Result<()> {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("running {program}"))?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the program has ended already, its status says why.
        let _ = stdin.write_all(input.as_bytes()).await;
    }
    let output = child.wait_with_output().await?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", stderr.lines().next().unwrap_or_default());
    Ok(())
}

/// Sets up the filter for the containers of the submitter with this `uid`.
pub async fn install(uid: u32, docker_socket: &Path) -> anyhow::Result<LoopbackFilter> {
    ensure!(is_root(), "the agent is not root");
    let root = Path::new(CGROUP_ROOT);
    let is_version_2 = |mount: &&str| root.join(mount).join("cgroup.controllers").exists();
    let mount = ["", "unified/"].into_iter().find(is_version_2);
    let mount = mount.context("the machine has no cgroups of version 2")?;
    let driver = docker::connect(docker_socket).await?.info().await?.cgroup_driver;
    let filter = if driver == Some(SystemInfoCgroupDriverEnum::SYSTEMD) {
        let slice = format!("berth-{uid}.slice");
        run("systemctl", &["start", &slice], "").await?;
        LoopbackFilter { cgroup: format!("berth.slice/{slice}"), cgroup_parent: slice }
    } else {
        let cgroup = format!("berth-containers/{uid}");
        std::fs::create_dir_all(root.join(mount).join(&cgroup)).context("making a cgroup")?;
        LoopbackFilter { cgroup_parent: format!("/{cgroup}"), cgroup }
    };
    run("nft", &["--file", "-"], &rules(uid, &format!("{mount}{}", filter.cgroup))).await?;
    Ok(filter)
}

impl LoopbackFilter {
    /// False only if the process is known to be outside the filter's cgroup.
    pub fn covers(&self, pid: u32) -> bool {
        let Ok(cgroups) = std::fs::read_to_string(format!("/proc/{pid}/cgroup")) else {
            return true;
        };
        let is_exiting = |line: &str| line.ends_with(" (deleted)");
        cgroups
            .lines()
            .any(|line| line.starts_with(&format!("0::/{}/", self.cgroup)) || is_exiting(line))
    }
}
