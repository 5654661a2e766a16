//! Pods that use more of a card than they were given, whatever the cap says.

use serde_json::Value;

use crate::support::gpus::{probe, with_nvml};
use crate::support::objects::Edit;
use crate::support::{assert_mentions, eventually};

/// A script whose child process uses `mib` of the pod's card.
fn using(mib: u32) -> String {
    format!("sleep 600 & echo $! {mib} >use-${{NVIDIA_VISIBLE_DEVICES#GPU-}}; wait")
}

#[test]
fn an_overrun_of_a_share_is_only_reported_if_the_node_says_so() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "--stop-overruns=false") else { return };
    cluster.apply(&[
        shared.pod("modest", "mib: 30000", &using(29_000)),
        shared.pod("greedy", "mib: 30000", &using(31_000)),
    ]);
    let pods = cluster.until("the overrun is noticed", |pods| {
        pods.get("greedy").to_string().contains("GpuMemoryOverrun")
    });
    assert_mentions(
        &pods.get("greedy")["status"]["conditions"][1].to_string(),
        &["31000 MiB", "30000 MiB"],
    );
    assert_eq!(
        (pods.running().len(), &pods.get("modest")["status"]["conditions"][1]),
        (2, &Value::Null)
    );
    let top = eventually("the overrun is measured", || {
        Some(cluster.run("top").ok().stdout).filter(|top| top.contains("31000/30000Mi"))
    });
    assert_mentions(&top, &["90%", "31000/40960Mi"]);
}

#[test]
fn an_overrun_stops_the_pod_without_its_grace_period() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    let stubborn = format!("trap '' TERM; {}", using(10_241));
    cluster.apply(&[shared.pod("greedy", "milli: 250", &stubborn).grace(3600)]);
    assert_eq!(cluster.until_phase("greedy", "Failed")["status"]["reason"], "GpuMemoryOverrun");
}

#[test]
fn drawing_counts_once_and_so_does_anothers_card_but_a_strangers_process_is_only_logged() {
    let Some((agent, cluster, shared)) = with_nvml(&[], "") else { return };
    let card = "${NVIDIA_VISIBLE_DEVICES#GPU-}";
    let both = format!("sleep 600 & echo $! 20000 | tee use-{card} >draw-{card}; wait");
    cluster.apply(&[shared.pod("both", "mib: 30000", &both)]);
    shared.write("use-6", &format!("{} 500", std::process::id()));
    eventually("the first pod is measured", || {
        cluster.run("top").ok().stdout.contains("20000/30000Mi").then_some(())
    });
    cluster.apply(&[
        shared.pod("draws", "mib: 30000", &format!("sleep 600 & echo $! 31000 >draw-{card}; wait")),
        shared.pod("intruder", "", "sleep 600 & echo $! 10 >use-7; wait"),
    ]);
    assert_eq!(cluster.until_phase("draws", "Failed")["status"]["reason"], "GpuMemoryOverrun");
    let status = cluster.until_phase("intruder", "Failed")["status"].to_string();
    assert_mentions(&status, &["GpuMemoryOverrun", "card GPU-7, which it was not given"]);
    assert_eq!(cluster.pods().running(), ["both"]);
    assert_eq!(
        agent.log().matches("500 MiB of card GPU-6, and is none of Berth's pods").count(),
        1
    );
}

#[test]
fn a_pod_that_fills_its_cap_is_allowed_what_the_cap_cannot_count_and_no_more() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    let script = format!(
        "(echo 1048576; sleep 600) | {} >held & echo $! >pid; wait",
        probe(&shared, "hold")
    );
    cluster.apply(&[shared.pod("full", "mib: 1024", &script)]);
    assert_eq!(shared.lines("held", 1), ["1024"]);
    let pid = &shared.lines("pid", 1)[0];
    shared.write("use-0", &format!("{pid} 2000"));
    // A second pod's overrun shows that two samples have passed.
    cluster.apply(&[shared.pod("greedy", "mib: 40000", &using(40_001))]);
    cluster.until_phase("greedy", "Failed");
    assert_eq!(cluster.pods().get("full")["status"]["conditions"][1], Value::Null);

    shared.write("use-0", &format!("{pid} 2100"));
    assert_eq!(cluster.until_phase("full", "Failed")["status"]["reason"], "GpuMemoryOverrun");
}
