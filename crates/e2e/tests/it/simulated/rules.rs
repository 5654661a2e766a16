//! Assignment rules, judged by the final pod.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::simulate;

const PROTECTED: &str = "pod.initializer.kube-valet.io/protected";
const AFFINITY: &str = "{nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference: {}}]}}";

pub fn cluster_rule() -> Value {
    rule(
        "c",
        "targetLabels: {tier: gpu}, scheduling: {nodeSelector: {pool: gpu}, tolerations: [{key: gpu, operator: Exists}]}",
    )
}

pub fn namespace_rule() -> Value {
    rule("ml/n", "scheduling: {nodeSelector: {zone: a}}")
}

fn gpu_pod(name: &str) -> Value {
    pod(name, "").label("tier", "gpu").label("app", "x")
}

/// The pod's scheduling fields after `rules`, and the rules that its annotation lists as applied.
fn after(rules: &[Value], pod: Value) -> (Value, String) {
    let pods = simulate(&[rules, &[pod]].concat());
    let fields = ["nodeSelector", "affinity", "tolerations"].into_iter();
    let fields = fields
        .filter_map(|field| Some((field, pods.get("p")["spec"].get(field)?.clone())))
        .collect();
    (fields, pods.annotation("p", "berth.dev/applied-rules").unwrap_or("").to_owned())
}

#[track_caller]
fn check(pod: Value, fields: &str, applied: &str) {
    assert_eq!(
        after(&[namespace_rule(), cluster_rule()], pod),
        (yaml(&format!("{{{fields}}}")), applied.to_owned())
    );
}

#[test]
fn a_cluster_rule_sets_its_fields() {
    check(
        gpu_pod("web/p"),
        "nodeSelector: {pool: gpu}, tolerations: [{key: gpu, operator: Exists}]",
        "c",
    );
}

#[test]
fn a_namespaces_rule_comes_after_the_clusters() {
    check(
        gpu_pod("ml/p"),
        "nodeSelector: {zone: a}, tolerations: [{key: gpu, operator: Exists}]",
        "c,ml/n",
    );
}

#[test]
fn fields_are_overwritten_whole_and_others_left_alone() {
    let constrained = gpu_pod("web/p").spec(&format!(
        "nodeSelector: {{disk: ssd}}, tolerations: [{{key: u}}], affinity: {AFFINITY}"
    ));
    check(
        constrained,
        &format!(
            "nodeSelector: {{pool: gpu}}, tolerations: [{{key: gpu, operator: Exists}}], affinity: {AFFINITY}"
        ),
        "c",
    );
}

#[test]
fn a_pod_that_matches_nothing_is_unchanged() {
    check(pod("web/p", "").label("tier", "GPU"), "", "");
    check(pod("web/p", ""), "", "");
    check(pod("ml/p", ""), "nodeSelector: {zone: a}", "ml/n");
}

#[test]
fn only_the_exact_label_protects_a_pod() {
    let changed = "nodeSelector: {zone: a}, tolerations: [{key: gpu, operator: Exists}]";
    check(gpu_pod("ml/p").label(PROTECTED, "true"), "", "");
    check(gpu_pod("ml/p").label(PROTECTED, "True"), changed, "c,ml/n");
    check(gpu_pod("ml/p").annotate(PROTECTED, "true"), changed, "c,ml/n");
    check(gpu_pod("ml/p").spec("nodeName: n"), "", "");
}

#[test]
fn of_empty_pieces_only_affinity_counts() {
    let constrained = || {
        pod("p", "").spec(&format!(
            "nodeSelector: {{a: b}}, tolerations: [{{key: u}}], affinity: {AFFINITY}"
        ))
    };
    let empty = rule("r", "scheduling: {nodeSelector: {}, tolerations: [], affinity: {}}");
    assert_eq!(
        after(std::slice::from_ref(&empty), constrained()).0,
        yaml("{nodeSelector: {a: b}, tolerations: [{key: u}], affinity: {}}")
    );
    assert_eq!(
        after(&[empty.spec("scheduling: {mergeStrategy: Merge}")], constrained()),
        after(&[], constrained())
    );
}

#[test]
fn merge_unites_selectors_and_tolerations_and_replaces_each_kind_of_affinity() {
    let soft = "{preferredDuringSchedulingIgnoredDuringExecution: [{weight: 5, podAffinityTerm: {topologyKey: zone}}]}";
    let pod_fields = format!(
        "nodeSelector: {{a: pod, b: pod}}, tolerations: [{{key: u}}, {{key: t}}], affinity: {{nodeAffinity: {{}}, podAffinity: {soft}}}"
    );
    let merging = format!(
        "scheduling: {{mergeStrategy: Merge, nodeSelector: {{b: rule, c: rule}}, tolerations: [{{key: t}}, {{key: v}}], affinity: {AFFINITY}}}"
    );
    let expected = yaml(
        "{nodeSelector: {a: pod, b: rule, c: rule}, tolerations: [{key: u}, {key: t}, {key: v}]}",
    )
    .with(json!({"affinity": yaml(AFFINITY)}))
    .with(json!({"affinity": {"podAffinity": yaml(soft)}}));
    assert_eq!(after(&[rule("r", &merging)], pod("p", "").spec(&pod_fields)).0, expected);
}

#[test]
fn an_empty_target_value_still_needs_its_key() {
    let rules = [rule("r", "targetLabels: {a: '1', b: ''}, scheduling: {nodeSelector: {hit: it}}")];
    assert_eq!(after(&rules, pod("p", "").label("a", "1").label("b", "").label("c", "x")).1, "r");
    assert_eq!(after(&rules, pod("p", "").label("a", "1")).1, "");
}

#[test]
fn rules_go_by_order_then_scope_then_name() {
    let named = |name: &str, order: i32| {
        rule(
            name,
            &format!(
                "order: {order}, scheduling: {{nodeSelector: {{by: {}}}}}",
                name.replace('/', "-")
            ),
        )
    };
    let rules =
        [named("last", 5), named("ml/a", 0), named("z", 0), named("b", 0), named("ml/first", -1)];
    assert_eq!(
        after(&rules, pod("ml/p", "")),
        (yaml("{nodeSelector: {by: last}}"), "ml/first,b,z,ml/a,last".into())
    );
}

#[test]
fn rules_decide_where_pods_and_jobs_go() {
    let valet = cluster_rule().with(json!({"apiVersion": "assignments.kube-valet.io/v1alpha1"}));
    let pool = node("pool", "cpu: 1")
        .label("pool", "gpu")
        .spec("taints: [{key: gpu, effect: NoSchedule}]");
    let sweep = job("j", "", pod("t", "")).spec("template: {metadata: {labels: {tier: gpu}}}");
    let pods =
        simulate(&[node("plain", "cpu: 1"), pool, gpu_pod("p"), pod("other", ""), sweep, valet]);
    assert_eq!(
        ["p", "other", "j-0"].map(|name| pods.node(name).unwrap()),
        ["pool", "plain", "pool"]
    );
}
