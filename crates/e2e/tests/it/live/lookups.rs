//! The look-ups that the services answer on the bus.

use std::collections::BTreeMap;

use berth_bus::{Code, pb};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::simulated::rules::{cluster_rule, namespace_rule};
use crate::support::cluster::Cluster;
use crate::support::objects::*;

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| ((*key).to_owned(), (*value).to_owned())).collect()
}

fn pod_ref(namespace: &str, labels: &[(&str, &str)]) -> Option<pb::PodRef> {
    Some(pb::PodRef { namespace: namespace.into(), name: "p".into(), labels: map(labels) })
}

#[test]
fn a_pods_binding_is_looked_up_in_its_own_namespace() {
    let cluster = Cluster::start();
    cluster.apply(&[binding("team-a/qb1", "minMember: 2")]);
    let look_up = |namespace, labels: &[_]| {
        cluster
            .call(pb::GetQueueBinding { pod: pod_ref(namespace, labels) })
            .map_err(|error| error.code())
    };
    for label in ["berth.dev/queue-binding", "moirai.io/queue-binding"] {
        assert_eq!(
            look_up("team-a", &[(label, "qb1")]).map(|found| (found.name, found.min_member)),
            Ok(("qb1".into(), 2))
        );
        assert_eq!(look_up("team-b", &[(label, "qb1")]), Err(Code::NotFound));
        assert_eq!(look_up("team-a", &[(label, "")]), Err(Code::NoLabel));
    }
    assert_eq!(look_up("team-a", &[]), Err(Code::NoLabel));
    assert_eq!(look_up("team-a", &[("moirai.io/queue", "qb1")]), Err(Code::NoLabel));

    // With the supervisor paused, Postgres stays down.
    cluster.signal("supervisor", Signal::STOP);
    cluster.signal("postgres", Signal::QUIT);
    let by_name = || {
        cluster.call(pb::GetQueueBindingByName { namespace: "team-a".into(), name: "qb1".into() })
    };
    let error = crate::support::eventually("the store is away", || by_name().err());
    assert_eq!(error.code(), Code::Unavailable, "{error}");
}

#[test]
fn a_queues_bindings_are_listed_oldest_first() {
    let cluster = Cluster::start();
    cluster.apply(&[
        queue("gpu", ""),
        queue("cpu", ""),
        binding("b/y", "queue: gpu"),
        binding("a/z", "queue: cpu"),
        binding("a/x", "queue: gpu"),
    ]);
    cluster.apply(&[binding("a/a", "queue: gpu")]);
    let page = |queue: &str, offset| {
        cluster.call(pb::GetQueueBindingListFromQueue { queue: queue.into(), offset }).unwrap()
    };
    let names = |queue| {
        page(queue, 0)
            .bindings
            .iter()
            .map(|found| format!("{}/{}", found.namespace, found.name))
            .collect::<Vec<_>>()
    };
    assert_eq!(names("gpu"), ["a/x", "b/y", "a/a"]);
    assert!(names("none").is_empty());

    cluster.apply(&pods("many", 3000, |name| binding(name, "")));
    let pages = std::iter::successors(Some(page("default", 0)), |last| {
        Some(page("default", last.next_offset?))
    });
    assert_eq!(pages.map(|page| page.bindings.len()).sum::<usize>(), 3000);
}

#[test]
fn free_resources_are_counted_with_and_without_a_binding() {
    let cluster = Cluster::start();
    let on_n1 = |name, limits| pod(name, limits).spec("nodeName: n1");
    cluster.apply(&[
        node("n1", "gpu: 8, cpu: 1"),
        node("n2", "gpu: 2"),
        binding("x", ""),
        on_n1("own", "gpu: 2").in_gang("x"),
        on_n1("other", "gpu: 3, cpu: 2"),
    ]);

    let free = cluster.call(pb::GetNodeAvailableResource { node: "n1".into() }).unwrap();
    assert_eq!(free.resources, map(&[("cpu", "0"), ("nvidia.com/gpu", "3")]));
    let for_x = cluster.call(pb::GetAvailableNodeResources {
        node: "n1".into(),
        namespace: "default".into(),
        binding: "x".into(),
    });
    assert_eq!(for_x.unwrap().resources["nvidia.com/gpu"], "5");
    assert_eq!(
        cluster.call(pb::GetNodeAvailableResource { node: "n3".into() }).unwrap_err().code(),
        Code::NotFound
    );

    let shortfall = |asked: &[_]| {
        cluster
            .call(pb::CheckResources {
                nodes: ["n1", "n2", "n2", ""].map(Into::into).into(),
                resources: map(asked),
            })
            .unwrap()
            .shortfall
    };
    assert_eq!(shortfall(&[("nvidia.com/gpu", "5")]), map(&[]));
    assert_eq!(shortfall(&[("nvidia.com/gpu", "6")]), map(&[("nvidia.com/gpu", "1")]));
    assert_eq!(shortfall(&[]), map(&[]));
}

#[test]
fn annotations_are_merged_whatever_their_keys_and_whether_or_not_any_exist() {
    let cluster = Cluster::start();
    let objects = [pod("bare", ""), pod("noted", "").annotate("keep", "1").annotate("drop", "2")];
    cluster.apply(&objects);
    let request = |name: &str| pb::AnnotatePod {
        name: name.into(),
        set: map(&[("nvidia.com/gpu", "~/")]),
        remove: vec!["drop".into()],
        ..Default::default()
    };
    for name in ["bare", "noted", "noted"] {
        cluster.call(request(name)).unwrap();
    }
    cluster.apply(&objects);

    let pods = cluster.pods();
    assert_eq!(pods.annotation("bare", "nvidia.com/gpu"), Some("~/"));
    assert_eq!(
        ["nvidia.com/gpu", "keep", "drop"].map(|key| pods.annotation("noted", key)),
        [Some("~/"), Some("1"), None]
    );
    assert_eq!(cluster.call(request("nobody")).unwrap_err().code(), Code::NotFound);
    assert_eq!(
        cluster.call(pb::AnnotatePod { uid: vec![7; 16], ..request("bare") }).unwrap_err().code(),
        Code::NotFound
    );
    assert_eq!(
        cluster
            .call(pb::AnnotatePod { set: map(&[("no spaces", "")]), ..request("bare") })
            .unwrap_err()
            .code(),
        Code::Invalid
    );
}

#[test]
fn rule_patches_apply_cleanly_and_only_once() {
    let cluster = Cluster::start();
    let slashed = rule(
        "s",
        "targetLabels: {model: a}, scheduling: {mergeStrategy: Merge, nodeSelector: {nvidia.com/gpu.product: A100}}",
    );
    cluster.apply(&[namespace_rule(), cluster_rule(), slashed]);
    let patch = |pod: &Value| {
        yaml(
            &cluster
                .call(pb::GetPodSchedulingPatches { pod_json: pod.to_string() })
                .unwrap()
                .patch_json,
        )
    };
    let patched = |mut pod: Value| {
        let operations: json_patch::Patch = serde_json::from_value(patch(&pod)).unwrap();
        json_patch::patch(&mut pod, &operations).unwrap();
        assert_eq!(patch(&pod), json!([]));
        pod["spec"]["nodeSelector"].clone()
    };

    let expected = "[{op: add, path: /spec/nodeSelector, value: {zone: a}}, {op: add, path: /spec/tolerations, value: [{key: gpu, operator: Exists}]}]";
    assert_eq!(patch(&pod("ml/p", "").label("tier", "gpu")), yaml(expected));
    assert_eq!(
        patched(pod("p", "").label("model", "a")),
        json!({"nvidia.com/gpu.product": "A100"})
    );
    assert_eq!(
        patched(pod("p", "").label("model", "a").spec("nodeSelector: {a~b/c: d}")),
        json!({"a~b/c": "d", "nvidia.com/gpu.product": "A100"})
    );

    let protected = [("tier", "gpu"), ("pod.initializer.kube-valet.io/protected", "true")];
    assert_eq!(
        patch(&pod("ml/p", "").with(json!({"metadata": {"labels": map(&protected)}}))),
        json!([])
    );
    assert!(cluster.call(pb::PodIsProtected { pod: pod_ref("ml", &protected) }).unwrap().protected);
    assert!(!cluster.call(pb::PodIsProtected { pod: pod_ref("ml", &[]) }).unwrap().protected);
    let blocks = cluster
        .call(pb::GetPodAssignmentsScheduling { pod: pod_ref("ml", &protected) })
        .unwrap()
        .blocks;
    assert_eq!(blocks.iter().map(|block| block.rule.as_str()).collect::<Vec<_>>(), ["c", "ml/n"]);
    assert_eq!(yaml(&blocks[1].scheduling_json)["nodeSelector"], json!({"zone": "a"}));
    assert_eq!(
        cluster.call(pb::GetPodSchedulingPatches { pod_json: "[]".into() }).unwrap_err().code(),
        Code::Invalid
    );
}

#[test]
fn rules_run_once_but_matches_follow_every_event() {
    let cluster = Cluster::start();
    let until_matching = |name: &str, rules: Option<&str>| {
        cluster.until(&format!("{name} matches {rules:?}"), |pods| {
            pods.annotation(name, "berth.dev/matching-rules") == rules
        })
    };
    cluster.apply(&[pod("ml/early", "")]);
    cluster.apply(&[pod("ml/p", "").label("tier", "gpu"), cluster_rule(), namespace_rule()]);
    assert!(
        until_matching("early", Some("ml/n")).get("early")["spec"].get("nodeSelector").is_none()
    );

    cluster.apply(&[pod("ml/p", "")]);
    let pods = until_matching("p", Some("ml/n"));
    assert_eq!(
        (
            pods.annotation("p", "berth.dev/applied-rules"),
            &pods.get("p")["spec"]["tolerations"][0]["key"]
        ),
        (Some("c,ml/n"), &json!("gpu"))
    );
    cluster.run("delete pod early -n ml").ok();
    assert_eq!(
        cluster
            .get("rules")
            .iter()
            .map(|rule| rule["status"]["matchingPods"].clone())
            .collect::<Vec<_>>(),
        [0, 1]
    );
    cluster.run("delete rule n -n ml").ok();
    until_matching("p", None);
}
