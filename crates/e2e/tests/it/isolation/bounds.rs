//! The default limits of a pod that sets none.

use serde_json::json;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::objects::Edit;
use crate::support::{assert_mentions, tools};

/// A script that prints a file of its cgroup, given the file's names in cgroups v1 and v2.
fn cat_cgroup_file(controller: &str, in_version_1: &str, in_version_2: &str) -> String {
    format!(
        "cd /sys/fs/cgroup
         if [ -e cgroup.controllers ]; then cat .$(sed -n 's/^0:://p' /proc/self/cgroup)/{in_version_2}
         else cat {controller}$(sed -n 's/^[0-9]*:{controller}://p' /proc/self/cgroup)/{in_version_1}; fi"
    )
}

#[test]
fn by_default_the_node_keeps_a_reserve_and_pods_go_first_when_memory_runs_out() {
    if !tools::is_root("make cgroups") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "");
    let number = |flags: &str, script: &str| -> u64 {
        cluster.run_script(flags, script).ok().stdout.trim().parse().unwrap()
    };
    let system = rustix::system::sysinfo();
    let total = system.totalram * u64::from(system.mem_unit);
    let bound = number("", &cat_cgroup_file("memory", "memory.limit_in_bytes", "memory.max"));
    assert!(bound >= total / 2 && bound <= total - (1 << 30).min(total / 4), "{bound} of {total}");
    let offered = cluster.get("node n1")[0]["status"]["allocatable"]["memory"].take();
    let offered: berth_model::quantity::Quantity = offered.as_str().unwrap().parse().unwrap();
    assert_eq!(offered.units(), i128::from(bound));

    assert!(number("", &cat_cgroup_file("pids", "pids.max", "pids.max")) <= 32_768);
    let score = "cat /proc/self/oom_score_adj";
    assert_eq!([number("", score), number("--memory 1Gi", score)], [1000, 100]);
}

#[test]
fn a_pod_that_names_no_limit_is_stopped_at_the_nodes_bounds() {
    if !tools::is_root("make cgroups") {
        return;
    }
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--pod-memory 50Mi --pod-pids 20");
    let greedy = "exec dd if=/dev/zero of=/dev/null bs=100M count=1";
    assert_eq!(cluster.run_script("", greedy).code, Some(137));
    cluster.run_script("--memory 200Mi", greedy).ok();
    let shared = SharedDir::new();
    let requests = json!({"resources": {"requests": {"memory": "200Mi"}}});
    let main =
        shared.container("main", "", &format!("cat /proc/self/oom_score_adj >score; {greedy}"));
    cluster.apply(&[shared.pod("requested", "", "").containers(&[main.with(requests)])]);
    cluster.until_phase("requested", "Succeeded");
    assert_eq!(shared.read("score"), "100\n");

    let forking = |count: u32| format!("for _ in $(seq {count}); do sleep 600 & done");
    cluster.run_script("", &forking(10)).ok();
    assert_mentions(&cluster.run_script("", &forking(30)).stderr, &["fork"]);
}
