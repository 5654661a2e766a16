//! The agent as the device plugin of a real kubelet.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::kube::{Kube, berth_pod};
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions};

/// A container that prints its cards and share, and then runs `rest`.
fn printing_container(name: &str, limits: &str, rest: &str) -> Value {
    let script =
        format!("echo $NVIDIA_VISIBLE_DEVICES $BERTH_GPU_MILLI $BERTH_GPU_MEMORY_MIB; {rest}");
    container(name, limits).with(json!({"image": "localhost/busybox:1", "imagePullPolicy": "Never", "command": ["sh", "-c", script]}))
}

fn sleeping_container(name: &str, limits: &str) -> Value {
    printing_container(name, limits, "exec sleep 3600")
}

pub fn sleeping_pod(name: &str, limits: &str) -> Value {
    berth_pod(name, "").containers(&[sleeping_container("main", limits)]).grace(0)
}

/// The flags that make an agent serve the lab's kubelet.
pub fn kubelet_flags(kube: &Kube) -> String {
    let token = std::fs::read_to_string(kube.path("lab/tokens.csv")).unwrap();
    std::fs::write(kube.path("token"), token.split(',').next().unwrap()).unwrap();
    let folder = kube.variable("KUBE_LAB_KUBELET_DIR");
    let url = kube.variable("KUBE_LAB_KUBELET_URL");
    format!(
        "--kubelet-dir {folder} --kubelet-url {url} --kubelet-token-file {}",
        kube.path("token").display()
    )
}

fn agent(kube: &Kube, cluster: &Cluster, cards: &str) -> Agent {
    Agent::joined(cluster, "lab", &format!("--fake-gpus {cards} {}", kubelet_flags(kube)))
}

pub fn until_running(kube: &Kube, count: usize) -> Pods {
    kube.until_pods(&format!("{count} pods run"), |pods| {
        assert_eq!(pods.in_phase("Failed"), [""; 0]);
        pods.running().len() == count
    })
}

/// Returns how many containers have cards.
fn assert_each_prints_its_cards(kube: &Kube, cluster: &Cluster, pods: &Pods) -> usize {
    let in_ledger = cluster.pods();
    let mut count = 0;
    for name in pods.running() {
        let mut by_container = BTreeMap::<String, Vec<Value>>::new();
        for card in in_ledger.devices(name) {
            by_container.entry(card["container"].as_str().unwrap().into()).or_default().push(card);
        }
        for (container, cards) in by_container {
            let ids: Vec<&str> = cards.iter().map(|card| card["id"].as_str().unwrap()).collect();
            let mut output = String::new();
            kube.until(&format!("{name} has printed"), || {
                output = kube.kubectl(&format!("logs {name} -c {container}")).stdout;
                !output.is_empty()
            });
            assert_eq!(
                output.trim(),
                format!("{} {} {}", ids.join(","), cards[0]["milli"], cards[0]["memoryMiB"]),
                "{name} {container}"
            );
            count += 1;
        }
    }
    count
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn thirty_mixed_pods_started_at_once_each_print_their_own_card_and_share() {
    let Some(kube) = Kube::with_crds("--node") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let _agent = agent(&kube, &cluster, "24xA100:40000");
    let mixed = |number: usize| {
        let name = format!("p-{number}");
        let milli = format!("milli: {}", 100 + 10 * number);
        match number % 6 {
            0 => sleeping_pod(&name, "gpu: 1"),
            1 => sleeping_pod(&name, &milli),
            2 => sleeping_pod(&name, &format!("mib: {}", 1000 + number)),
            3 => sleeping_pod(&name, "").containers(&[
                sleeping_container("half", "milli: 500"),
                sleeping_container("none", ""),
                sleeping_container("eighth", "milli: 125"),
            ]),
            4 => sleeping_pod(&name, &milli).inits(&[
                printing_container("prepare", "milli: 50", ""),
                sleeping_container("side", "milli: 20").with(json!({"restartPolicy": "Always"})),
            ]),
            _ => sleeping_pod(&name, &format!("gpu: 2, {milli}")),
        }
    };
    let objects: Vec<Value> = (0..30).map(|number| mixed(number).in_gang("all")).collect();
    kube.create_quickly(&objects);
    kube.create(&[binding("all", "minMember: 30")]);
    let pods = until_running(&kube, 30);
    assert_eq!(assert_each_prints_its_cards(&kube, &cluster, &pods), 45);
    assert_eq!(
        pods.devices("p-3").iter().map(|card| &card["milli"]).collect::<Vec<_>>(),
        [500, 125]
    );
    assert_eq!(kube.kubectl("logs p-3 -c none").ok().stdout.trim(), "void");
    kube.until("the node has its cards' labels", || {
        kube.get("node lab")["metadata"]["labels"]["nvidia.com/gpu.product"] == "A100"
    });
    cluster.assert_audit_is_clean();
}

#[test]
fn pods_outlive_the_kubelet_and_the_agent_and_another_schedulers_pod_keeps_its_card() {
    let Some(kube) = Kube::start("--node --scheduler") else { return };
    let (cluster, _) = kube.berth_with_webhook(&[]);
    let mut agent = agent(&kube, &cluster, "3xA100");
    kube.create(&[sleeping_pod("theirs", "gpu: 1").spec("schedulerName: default-scheduler")]);
    until_running(&kube, 1);
    kube.create(&[
        sleeping_pod("both", "gpu: 1").inits(&[printing_container("prepare", "gpu: 1", "")]),
        sleeping_pod("share", "milli: 600"),
    ]);
    let pods = until_running(&kube, 3);
    assert_eq!(assert_each_prints_its_cards(&kube, &cluster, &pods), 4);
    let card = |name: &str| cluster.pods().devices(name)[0]["id"].clone();
    assert!(card("theirs") != card("share") && card("theirs") != card("both"));

    // The kubelet counts one card as free, but a share is on it.
    kube.create(&[sleeping_pod("intruder", "gpu: 1").spec("schedulerName: default-scheduler")]);
    let refused =
        kube.until_pods("the intruder is refused", |pods| pods.in_phase("Failed") == ["intruder"]);
    assert_mentions(
        refused.get("intruder")["status"]["message"].as_str().unwrap(),
        &["too few cards are free"],
    );
    kube.remove("intruder");

    let taken = json!([{"container": "main", "id": card("both"), "milli": 900}]);
    let copy = sleeping_pod("copy", "milli: 900").annotate("berth.dev/devices", &taken.to_string());
    kube.create(&[copy.on("lab")]);
    kube.until_pods("the copy is refused", |pods| pods.in_phase("Failed") == ["copy"]);
    kube.remove("copy");

    kube.lab("restart", &["kubelet"]);
    kube.until("the agent has registered again", || {
        agent.log().matches("registered with the kubelet").count() == 2
    });
    kube.create(&[sleeping_pod("after", "milli: 100")]);
    until_running(&kube, 4);

    agent.kill();
    kube.create(&[sleeping_pod("meanwhile", "milli: 100")]);
    kube.until("the kubelet has lost the agent", || {
        kube.get("node lab")["status"]["allocatable"]["berth.dev/gpu-slot"] == "0"
    });
    assert_eq!(kube.pods().node("meanwhile"), None);
    agent.start();
    let pods = until_running(&kube, 5);
    assert_eq!(assert_each_prints_its_cards(&kube, &cluster, &pods), 6);
    assert!(pods.0.iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));
}
