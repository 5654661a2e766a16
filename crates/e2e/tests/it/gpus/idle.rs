//! How busy pods keep their cards, as an agent measures it.

use crate::support::gpus::with_nvml;
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, eventually};

const CARD: &str = "${NVIDIA_VISIBLE_DEVICES#GPU-}";

fn is_idle(pods: &Pods, name: &str) -> bool {
    pods.get(name).to_string().contains("GpusIdle")
}

#[test]
fn a_pod_is_idle_only_while_every_one_of_its_cards_is_known_to_be() {
    let Some((mut agent, cluster, shared)) = with_nvml(&[("BERTH_NODE_SILENT_AFTER", "6s")], "")
    else {
        return;
    };
    let working = format!("card={CARD}; echo $$ 100 >use-${{card%%,*}}; sleep 600");
    let later = format!("{}; {working}", crate::support::agent::until_file("go"));
    cluster.apply(&[
        queue("default", "").spec("idle: {below: 5, for: 2s}"),
        shared.pod("one-of-two", "gpu: 2", &working),
        shared.pod("late", "gpu: 1", &later),
        shared.pod("idle", "gpu: 1", "sleep 600"),
        shared.pod("no-gpu", "", "sleep 600"),
    ]);
    let pods = cluster.until("two are idle", |pods| is_idle(pods, "idle") && is_idle(pods, "late"));
    assert!(!is_idle(&pods, "one-of-two") && !is_idle(&pods, "no-gpu"));

    let usage = cluster.run("usage --by user -o json").json();
    let hours = |field| usage["items"][0][field].as_f64().unwrap();
    assert!((0.1..0.25).contains(&(hours("usedGpuHours") / hours("measuredGpuHours"))), "{usage}");
    assert_mentions(&cluster.run("usage").ok().stdout, &["The largest waste", "default/idle"]);

    shared.write("go", "");
    cluster.until("one works again", |pods| !is_idle(pods, "late"));
    agent.kill();
    eventually("an unknown pod is not idle", || (!is_idle(&cluster.pods(), "idle")).then_some(()));
}
