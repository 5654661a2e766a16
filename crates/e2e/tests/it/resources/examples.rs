//! Each operation on small numbers that can be checked by hand.

use berth_model::copies::Fit;
use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::plugins::Plugins;

fn small_machine() -> Value {
    json!({"name": "n", "cpus": 4, "memoryBytes": 10_u64 << 30})
}

fn with_small_machine() -> Cluster {
    let cluster = Cluster::start();
    cluster.operation("add-node", small_machine());
    cluster
}

fn allocation(name: &str, count: u32, pod: &Value) -> Value {
    json!({"name": name, "node": "n", "count": count, "pod": pod})
}

#[test]
fn a_machine_offers_its_cores_and_most_of_its_memory_and_a_second_add_is_harmless() {
    let cluster = with_small_machine();
    let added = cluster.node_info("n");
    assert_eq!(added["capacity"], json!({"cpu": "4", "memory": "8Gi"}));
    assert_eq!(cluster.operation("add-node", small_machine()), added);
    assert_eq!(cluster.operation("add-node", json!({"name": "n", "cpus": 1})), added);

    cluster.apply(&[pod("p", "cpu: 1")]);
    cluster.until_running(&["p"]);
    cluster.assert_refuses("remove-node", json!({"name": "n"}), &["force"]);
    for existed in [true, false] {
        assert_eq!(
            cluster.operation("remove-node", json!({"name": "n", "force": true}))["existed"],
            existed
        );
    }
    assert_eq!(cluster.try_operation("nodes", json!({"nodes": ["n"]})).status, 404);
}

#[test]
fn an_allocation_is_whole_and_it_and_its_rollback_can_be_repeated() {
    let cluster = with_small_machine();
    let ask = pod("p", "cpu: 1, memory: 3Gi");
    let capacity = cluster.operation("deploy-capacity", json!({"pod": ask}));
    assert_eq!(
        capacity["nodes"],
        json!([{"name": "n", "copies": 2, "limit": "memory", "usage": 0.0, "rate": 0.375, "weight": 1.0}])
    );
    cluster.assert_refuses(
        "allocate",
        allocation("a", 3, &ask),
        &["insufficient capacity", "memory"],
    );
    assert_eq!(cluster.node_info("n")["usage"], json!({}));

    let allocated = cluster.operation("allocate", allocation("a", 2, &ask));
    assert_eq!(allocated["pods"].as_array().unwrap().len(), 2);
    assert_eq!(cluster.operation("allocate", allocation("a", 2, &ask)), allocated);
    assert_eq!(cluster.node_info("n")["usage"], json!({"cpu": "2", "memory": "6Gi", "pods": "2"}));
    cluster.assert_refuses("allocate", allocation("a", 1, &ask), &["taken"]);

    for existed in [true, false] {
        assert_eq!(
            cluster.operation("roll-back-allocation", json!({"name": "a"}))["existed"],
            existed
        );
        assert_eq!(cluster.node_info("n")["usage"], json!({}));
    }
    assert_eq!(cluster.capacity(&pod("p", "cpu: 5")), json!({"nodes": {}, "total": 0}));
    assert_eq!(cluster.capacity(&pod("p", "cpu: 1"))["total"], 4, "CPU is never overcommitted");
}

#[test]
fn pinned_copies_take_whole_cores_and_share_the_split_ones() {
    let cluster = with_small_machine();
    let plans = |cpu: &str, count: usize| {
        let ask = pod("p", &format!("cpu: {cpu}")).pinned();
        assert_eq!(cluster.capacity(&ask)["total"], count, "{cpu}");
        cluster.operation("allocate", allocation("a", count as u32, &ask));
        let pods = cluster.pods();
        cluster.operation("roll-back-allocation", json!({"name": "a"}));
        (0..count).map(|nth| pods.cores(&format!("a-{nth}"))).collect::<Vec<_>>()
    };
    assert_eq!(plans("2", 2), [json!({"0": 1000, "1": 1000}), json!({"2": 1000, "3": 1000})]);
    assert_eq!(plans("1.5", 2), [json!({"0": 500, "1": 1000}), json!({"0": 500, "2": 1000})]);
    assert_eq!(plans("0.3", 12)[..3], vec![json!({"0": 300}); 3]);
    assert_eq!(plans("0.29", 12)[0], json!({"0": 290}), "nothing is lost to rounding");
}

#[test]
fn unpinned_pods_get_the_cores_that_are_left_and_a_resize_keeps_its_own() {
    let cluster = with_small_machine();
    cluster.apply(&[pod("w1", "cpu: 1.5").pinned(), pod("w2", "cpu: 1")]);
    cluster.until_running(&["w1", "w2"]);
    let remapped = || cluster.operation("remap", json!({"node": "n"}))["pods"].take();
    assert_eq!(
        remapped(),
        json!([{"pod": "default/w2", "cards": [], "cores": [2, 3], "plugins": {}}])
    );

    cluster.run("resize w1 --cpu +500m").ok();
    assert_eq!(cluster.pods().cores("w1"), json!({"0": 1000, "1": 1000}));
    cluster.run("resize w1 --cpu 1").ok();
    assert_eq!(remapped()[0]["cores"], json!([1, 2, 3]));

    let metrics = cluster.operation("metrics", json!({}))["metrics"].take();
    let pinned = json!({"plugin": "", "name": "cpu_pinned", "labels": ["n", "0"], "value": 1.0});
    assert!(metrics.as_array().unwrap().contains(&pinned), "{metrics}");
    let described = cluster.operation("metrics-description", json!({}))["metrics"].take();
    for metric in metrics.as_array().unwrap() {
        let description = described
            .as_array()
            .unwrap()
            .iter()
            .find(|entry| entry["name"] == metric["name"])
            .unwrap();
        assert_eq!(
            description["labels"].as_array().unwrap().len(),
            metric["labels"].as_array().unwrap().len()
        );
    }
}

#[test]
fn a_fix_sets_usage_to_the_allocations_and_still_reports_what_differed() {
    let cluster = with_small_machine();
    cluster.apply(&[pod("p", "cpu: 1, memory: 3Gi")]);
    cluster.until_running(&["p"]);
    cluster.sql(r#"UPDATE node_books SET used = '{"cpu": 2000, "memory": 6442450944, "pods": 1}'"#);
    let differences = |info: &Value| info["differences"].as_array().unwrap().len();
    assert_eq!(differences(&cluster.node_info("n")), 2);
    cluster.run("node info").refused(&["2 differences"]);

    let fixed = cluster.operation("nodes", json!({"fix": true}))["nodes"][0].take();
    assert_eq!(
        (differences(&fixed), &fixed["usage"]),
        (2, &json!({"cpu": "1", "memory": "3Gi", "pods": "1"}))
    );
    assert_eq!(differences(&cluster.node_info("n")), 0);
}

#[test]
fn capacities_merge_to_the_least_with_weighted_means() {
    let fit = |copies, usage, rate, weight| Fit { copies, usage, rate, weight };
    let both = fit(10, 0.4, 0.2, 3.0).and(fit(3, 0.8, 0.6, 1.0));
    assert_eq!((both.copies, both.weight), (3, 4.0));
    assert!((both.usage - 0.5).abs() + (both.rate - 0.3).abs() < 1e-9, "{both:?}");
    assert_eq!(fit(1, 0.5, 0.5, 0.0).and(fit(1, 0.5, 0.5, 0.0)).usage, 0.5);

    let plugins = Plugins::new(&["a", "b"], 100);
    let cluster = plugins.cluster(1, &[]);
    cluster.apply(&[node("n1", "cpu: 1"), node("n2", "cpu: 1")]);
    let of_a = json!({"n1": {"Capacity": 10, "Weight": 3}, "n2": {"Capacity": 4, "Weight": 3}});
    plugins.answer(
        "a",
        "get-nodes-deploy-capacity",
        &json!({"nodes_deploy_capacity_map": of_a, "total": 14}),
    );
    let of_b = json!({"n1": {"capacity": 3, "WEIGHT": 1}});
    plugins.answer("b", "get-nodes-deploy-capacity", &json!({"Nodes_Deploy_Capacity_Map": of_b}));
    let ask = pod("p", "").seats("a", 1).seats("b", 1);
    assert_eq!(cluster.capacity(&ask), json!({"nodes": {"n1": 3}, "total": 3}));
    assert_eq!(
        cluster.capacity(&pod("p", ""))["total"],
        i64::MAX,
        "an unbounded sum does not overflow"
    );
}

#[test]
fn when_one_plugin_fails_the_other_is_repaired_from_the_ledger() {
    let plugins = Plugins::new(&["a", "b"], 4);
    let cluster = plugins.cluster(1, &[]);
    cluster.operation("add-node", small_machine());
    cluster.operation("allocate", allocation("first", 1, &pod("p", "").seats("a", 1)));

    plugins.write("b", "before-set-node-resource-usage", "echo 'its store is away' >&2; exit 128");
    let ask = pod("p", "cpu: 1").seats("a", 2).seats("b", 1);
    cluster.assert_refuses(
        "allocate",
        allocation("second", 1, &ask),
        &["plugin b", "128", "its store is away"],
    );
    assert!(plugins.requests("a", "set-node-resource-usage").len() > 1);
    plugins.until_used("a", json!({"n": 1}));
    assert_eq!(
        plugins.requests("a", "fix-node-resource").pop().unwrap()["workloads_resource"],
        json!([{"seats": 1}])
    );
    assert_eq!(cluster.node_info("n")["usage"], json!({"pods": "1"}));
}
