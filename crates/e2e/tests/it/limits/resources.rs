//! Resource plugins' answers, and the operations on resources.

use serde_json::json;

use super::{CAP, cluster, padded};
use crate::support::capped::Capped;
use crate::support::objects::*;
use crate::support::plugins::Plugins;

#[test]
fn copies_and_adjustments_have_their_limits() {
    let cluster = cluster();
    cluster.apply(&[node("n", "cpu: 100, pods: 600")]);
    let copies = |count| json!({"name": "a", "node": "n", "count": count, "pod": pod("p", "")});
    cluster.assert_refuses("allocate", copies(501), &["1 to 500"]);
    let allocated = cluster.operation("allocate", copies(500));
    assert_eq!(allocated["pods"].as_array().unwrap().len(), 500);

    let adjustment = |at: u32| json!({"node": "n", "name": format!("a{at}"), "resources": {"cpu": format!("{}", at + 1)}});
    for at in 0..64 {
        cluster.operation("set-usage", adjustment(at));
    }
    cluster.assert_refuses("set-usage", adjustment(64), &["more than 64"]);
}

#[test]
fn copies_of_a_pinned_pod_are_counted_only_so_far() {
    let cluster = cluster();
    let nodes = [9_999, 10_000, 10_001]
        .map(|mib| node(&format!("n{mib}"), &format!("cpu: 200, memory: {mib}Mi, pods: 20000")));
    cluster.apply(&nodes);
    let counted = cluster.capacity(&pod("p", "cpu: 10m, memory: 1Mi").pinned());
    assert_eq!(counted["nodes"], json!({"n9999": 9_999, "n10000": 10_000, "n10001": 10_000}));
}

#[test]
fn a_plugins_workload_parameters_and_whole_answer_have_their_limits() {
    let plugins = Plugins::new(&["seats"], 9);
    let cluster = Capped::start(CAP, &[("BERTH_RESOURCE_PLUGIN_DIR", &plugins.dir())]);
    cluster.apply(&[node("n", "cpu: 8")]);
    let answer_with = |(workload, parameters, whole): (usize, usize, usize)| {
        let value = |bytes| padded(bytes, |text| json!({"seats": 1, "note": text}));
        let answer =
            json!({"workloads_resource": [value(workload)], "engines_params": [value(parameters)]})
                .to_string();
        plugins.write("seats", "answer", &(" ".repeat(whole - answer.len()) + &answer));
        plugins.write("seats", "before-calculate-deploy", "exec cat answer");
    };
    const VALUE: usize = 16 << 10;
    const WHOLE: usize = 16 << 20;
    for (round, (sizes, words)) in [
        ((VALUE + 1, VALUE, WHOLE), "workloads_resource: is over 16 KiB"),
        ((VALUE, VALUE + 1, WHOLE), "engines_params: is over 16 KiB"),
        ((VALUE, VALUE, WHOLE + 1), "more than 16 MiB"),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("p{round}");
        answer_with(sizes);
        cluster.apply(&[pod(&name, "").seats("seats", 1)]);
        cluster.until(words, |pods| pods.get(&name)["status"].to_string().contains(words));
        answer_with((VALUE, VALUE, WHOLE));
        cluster.until_phase(&name, "Running");
    }
}
