//! Cards that fail, and their return to service.

use super::{GPU, card};
use crate::support::agent::SharedDir;
use crate::support::cluster::Cluster;
use crate::support::gpus::with_nvml;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

const MIG: &str = "nvidia.com/mig-3g.20gb";

/// Returns once the agent has read the Xid.
fn raise(shared: &SharedDir, card: u32, xid: &str) {
    let name = format!("xid-{card}");
    shared.write(&name, xid);
    eventually("the Xid is read", || (!shared.path(&name).exists()).then_some(()));
}

fn until_nvml_is_open(shared: &SharedDir, is_open: bool) {
    eventually(&format!("NVML is open: {is_open}"), || {
        (shared.path("open").exists() == is_open).then_some(())
    });
}

fn failures(cluster: &Cluster) -> String {
    cluster.run("get devices -o wide").ok().stdout
}

#[test]
fn a_failed_card_requeues_its_gang_once_and_returns_by_itself() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "--gpu-fault-hold 4s") else { return };
    let member = |name: &str| shared.pod(name, "gpu: 1", "echo $POD_NAME >>starts; sleep 600");
    cluster.apply(&[gang("g", 2, "", member), vec![member("bystander")]].concat());
    shared.lines("starts", 3);
    let failed = card(&cluster.pods(), "g-0");
    let used = card(&cluster.pods(), "bystander");

    // Xid 31 is a program's error, not a card's.
    shared.write(&format!("xid-{used}"), "31");
    shared.write(&format!("ecc-{failed}"), "");
    cluster.until_offered("n1", GPU, (8, 7));
    shared.lines("starts", 5);
    let pods = cluster.pods();
    assert_eq!(pods.evicted(), ["g-0", "g-1"]);
    assert!(card(&pods, "g-0") != failed && card(&pods, "g-1") != failed);
    assert_mentions(
        &cluster.run("get events g-1").ok().stdout,
        &["DeviceFailed", &format!("GPU-{failed}"), "ECC"],
    );
    assert_mentions(&cluster.run("get devices -o wide").ok().stdout, &["Unhealthy", "ECC"]);

    cluster.run("delete pods --all").ok();
    cluster.apply(&[shared.pod("eight", "gpu: 8", "true")]);
    cluster.until("the pod is one card short", |pods| {
        pods.get("eight").to_string().contains("most free 7")
    });
    assert_mentions(&cluster.run("get nodes -o wide").ok().stdout, &["(1 failed)", "ECC"]);
    assert_mentions(
        &cluster.run("explain pod eight").ok().stdout,
        &["1 failed card", &format!("GPU-{failed}")],
    );
    std::fs::remove_file(shared.path(&format!("ecc-{failed}"))).unwrap();
    cluster.until_phase("eight", "Succeeded");

    shared.write("xid-3", "74");
    shared.write("lost-4", "");
    cluster.until_offered("n1", GPU, (8, 6));
    cluster.until_offered("n1", GPU, (8, 7));
    std::fs::remove_file(shared.path("lost-4")).unwrap();
    cluster.until_offered("n1", GPU, (8, 8));

    // The pod crashes before the agent has sampled the card and seen the fault.
    let crashing =
        "[ -e crashed ] && exit; touch crashed ecc-${NVIDIA_VISIBLE_DEVICES#GPU-}; exit 1";
    cluster.apply(&[shared.pod("crashing", "gpu: 1", crashing)]);
    assert_eq!(
        cluster.until_phase("crashing", "Succeeded")["metadata"]["annotations"]["berth.dev/preemptions"],
        "1"
    );
    cluster.assert_audit_is_clean();
}

#[test]
fn while_the_driver_hangs_its_cards_take_no_new_pods_and_lose_none() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    cluster.apply(&[shared.pod("running", "gpu: 1", "echo >>starts; sleep 600")]);
    shared.lines("starts", 1);
    shared.write("hang", "");
    cluster.until_offered("n1", GPU, (8, 0));
    cluster.apply(&[shared.pod("new", "gpu: 1", "true")]);
    let pods = cluster.settled();
    assert_eq!((pods.running(), pods.evicted()), (vec!["running"], vec![]));
    std::fs::remove_file(shared.path("hang")).unwrap();
    cluster.until_phase("new", "Succeeded");
}

#[test]
fn a_harmless_xid_evicts_nobody_and_a_grave_one_lasts_until_a_reset() {
    let flags = "--gpu-fault-hold 1s --xid-actions 13=reset,120=ignore";
    let Some((mut agent, cluster, shared)) = with_nvml(&[], flags) else { return };
    cluster.apply(&[shared.pod("running", "gpu: 1", "echo >>starts; sleep 600")]);
    shared.lines("starts", 1);
    for (card, xid) in [(1, "119"), (2, "79"), (3, "13"), (4, "120"), (5, "92")] {
        shared.write(&format!("xid-{card}"), xid);
    }
    raise(&shared, 0, "63");
    raise(&shared, 0, "8");
    cluster.until_offered("n1", GPU, (8, 5));

    agent.kill();
    agent.start();
    // A card that has been held and let go shows that the hold is over.
    raise(&shared, 6, "74");
    shared.write("lost-7", "");
    eventually("only the lost card is added", || {
        let failures = failures(&cluster);
        (failures.contains("does not answer") && !failures.contains("Xid 74")).then_some(())
    });
    std::fs::remove_file(shared.path("lost-7")).unwrap();
    cluster.until_offered("n1", GPU, (8, 5));
    assert_mentions(
        &failures(&cluster),
        &["Xid 119, and needs a reset", "Xid 79, and needs a restart of the machine"],
    );
    assert_eq!((cluster.pods().evicted(), shared.lines("starts", 1).len()), (vec![], 1));

    // A cordon alone leaves the running pod watched.
    cluster.run("cordon n1").ok();
    raise(&shared, 0, "63");
    cluster.run("drain n1").ok();
    until_nvml_is_open(&shared, false);
    // A pod that is bound to the cordoned node is watched, and is no sign of a reset.
    cluster.apply(&[shared.pod("bound", "gpu: 1", "sleep 600").on("n1")]);
    until_nvml_is_open(&shared, true);
    raise(&shared, 0, "63");
    cluster.run("delete pod bound").ok();
    until_nvml_is_open(&shared, false);
    assert_mentions(&failures(&cluster), &["Xid 119"]);
    cluster.run("uncordon n1").ok();
    until_nvml_is_open(&shared, true);
    cluster.until_offered("n1", GPU, (8, 7));
    assert_mentions(&failures(&cluster), &["Xid 79"]);

    // As after a restart of the machine.
    agent.kill();
    let file = agent.state().join("gpu-faults");
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    std::fs::write(
        &file,
        std::fs::read_to_string(&file).unwrap().replace(boot_id.trim(), "earlier"),
    )
    .unwrap();
    agent.start();
    cluster.until_offered("n1", GPU, (8, 8));
}

#[test]
fn a_driver_that_says_what_a_card_needs_is_believed() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    shared.write("recovery", "");
    shared.write("recovery-1", "1");
    raise(&shared, 1, "95");
    raise(&shared, 2, "145");
    shared.write("recovery-3", "2");
    cluster.until_offered("n1", GPU, (8, 6));
    assert_mentions(
        &failures(&cluster),
        &["Xid 95", "its driver asks for a restart of the machine"],
    );
    shared.write("recovery-1", "0");
    cluster.until_offered("n1", GPU, (8, 7));

    // A contained ECC error ends the program, and leaves the card sound.
    let script = "[ -e ended ] && exit; touch ended ecc-0; echo 94 >draft; mv draft xid-0; exit 1";
    cluster.apply(&[shared.pod("unlucky", "gpu: 1", script)]);
    cluster.until_phase("unlucky", "Succeeded");
    assert_mentions(&cluster.run("get events unlucky").ok().stdout, &["contained ECC error"]);
    cluster.apply(&[shared.pod("buggy", "gpu: 1", "echo 31 >draft; mv draft xid-0; exit 1")]);
    assert_eq!(
        card(&cluster.until("it fails", |pods| pods.in_phase("Failed") == ["buggy"]), "buggy"),
        "0"
    );
    cluster.until_offered("n1", GPU, (8, 7));

    cluster.apply(&[shared.pod("finishing", "gpu: 1", "echo >>starts; sleep 600")]);
    shared.lines("starts", 1);
    shared.write(&format!("recovery-{}", card(&cluster.pods(), "finishing")), "4");
    cluster.until_offered("n1", GPU, (8, 6));
    assert_mentions(&failures(&cluster), &["Degraded", "once its work has ended"]);
    assert_eq!(
        (cluster.pods().running(), cluster.pods().evicted()),
        (vec!["finishing"], vec!["unlucky"])
    );
}

#[test]
fn an_xid_of_one_mig_instance_requeues_only_that_instances_pod() {
    let Some((_agent, cluster, shared)) = with_nvml(&[], "") else { return };
    let pod = |name: &str| {
        shared.pod(
            name,
            &format!("{MIG}: 1"),
            "echo $NVIDIA_VISIBLE_DEVICES $POD_NAME >>starts; sleep 600",
        )
    };
    cluster.apply(&[pod("a"), pod("b")]);
    let starts = shared.lines("starts", 2);
    let on_second = starts.iter().find_map(|line| line.strip_prefix("MIG-1 ")).unwrap();

    raise(&shared, 8, "48 2");
    cluster.until_offered("n1", MIG, (2, 1));
    let pods = cluster.until("one pod waits again", |pods| pods.node(on_second).is_none());
    assert_eq!((pods.evicted(), pods.running().len()), (vec![on_second], 1));
    assert_mentions(
        &cluster.run(&format!("get events {on_second}")).ok().stdout,
        &["DeviceFailed", "MIG instance MIG-1", "Xid 48"],
    );

    raise(&shared, 8, "95");
    cluster.until("both pods are evicted", |pods| pods.evicted() == ["a", "b"]);
    cluster.assert_audit_is_clean();
}
