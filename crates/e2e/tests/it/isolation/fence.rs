//! The device fence. Each version of cgroups is mounted for the test's agent, whichever the machine uses.

use super::{TRY_CARDS, agent_with_cgroups, only_open};
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::{assert_mentions, tools};

const FOUR_CARDS: &str = "--fake-gpus 4xA100";

fn assert_each_opens_only_its_cards(mount: &str, cgroup_line: &str) {
    if !tools::is_root("mount cgroups") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = agent_with_cgroups(&cluster, mount, FOUR_CARDS);
    let token = cluster.token("u --role user -n default");
    let run = |flags: &str, script: &str| cluster.run_script_as(&token, flags, script).ok().stdout;
    run("--detach --name first --gpus 1", "exec sleep 600");
    cluster.until_running(&["first"]);

    for (name, flags, ordinals) in
        [("pair", "--gpus 2", "0,1"), ("share", "--gpus 0.5", "0"), ("none", "", "")]
    {
        let script = format!("echo \"$CUDA_VISIBLE_DEVICES\"; setsid -w sh -c '{}'", quoted());
        let output = run(&format!("--name {name} {flags}"), &script);
        let cards = cluster.pods().devices(name);
        let ids = Vec::from_iter(cards.iter().map(|card| card["id"].as_str().unwrap()));
        assert_eq!(output, format!("{ordinals}\n{}\n", only_open(&ids)), "{name}");
    }
    run("", &format!("grep -q '{cgroup_line}' /proc/self/cgroup"));
    let hosts = run("--nodes 2 --gpus 1", "printenv NCCL_HOSTID");
    assert_eq!(std::collections::BTreeSet::from_iter(hosts.lines()).len(), 2);
    run("", "head -c 1 /dev/urandom /dev/zero >/dev/null");
    run(
        "",
        "! echo 0 2>/dev/null >$(find /sys/fs/cgroup/ -maxdepth 2 -name cgroup.procs | head -n 1)",
    );
}

/// [`TRY_CARDS`], to stand between single quotes.
fn quoted() -> String {
    TRY_CARDS.replace('\'', "\"")
}

#[test]
fn on_version_1_a_pod_opens_only_its_own_cards_which_are_numbered_from_0() {
    let mount =
        "mkdir /sys/fs/cgroup/devices && mount -t cgroup -o devices none /sys/fs/cgroup/devices";
    assert_each_opens_only_its_cards(mount, ":devices:.*/berth-");
}

#[test]
fn on_version_2_a_pod_opens_only_its_own_cards_which_are_numbered_from_0() {
    assert_each_opens_only_its_cards("mount -t cgroup2 none /sys/fs/cgroup", "^0::.*/berth-");
}

#[test]
fn with_the_fence_off_a_pod_opens_any_card_and_is_told_its_own_by_id() {
    if !tools::is_root("make device files") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", &format!("{FOUR_CARDS} --device-fence false"));
    let script = format!("echo $CUDA_VISIBLE_DEVICES; {TRY_CARDS}");
    assert_eq!(
        cluster.run_script("--gpus 1", &script).ok().stdout,
        "fake-gpu-0\nopen open open open\n"
    );
}

#[test]
fn a_fence_or_a_limit_that_cannot_be_set_is_reported() {
    if !tools::is_root("hide cgroups") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = agent_with_cgroups(&cluster, "true", FOUR_CARDS);
    let output = cluster.run_script("--name p --gpus 1 --memory 1Gi", "true").ok();
    assert_mentions(&output.stderr, &["its memory limit is not enforced"]);
    assert_mentions(
        &cluster.pods().get("p")["status"]["conditions"].to_string(),
        &["LimitsNotEnforced", "the fence round its cards", "its limit on processes"],
    );
}
