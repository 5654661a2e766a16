//! Bad input names the file, the object, the field and the cause.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::try_simulate;

#[track_caller]
fn check(object: Value, words: &[&str]) {
    let kind = object["kind"].as_str().unwrap();
    let name = object["metadata"]["name"].as_str().unwrap();
    let output = try_simulate(format!("{}\n---\n{object}\n", queue("fine", "")), &[]);
    assert_eq!(output.stdout, "");
    output.refused(&[&["standard input:3", kind, name], words].concat());
}

#[test]
fn a_byte_suffix_on_gpu_memory_is_refused_with_the_unit() {
    for amount in ["16Gi", "16Mi", "17179869184", "16G", "0", "1.5"] {
        check(
            pod("p", &format!("mib: {amount}")),
            &["spec.containers[0].resources.limits[berth.dev/gpu-memory]", "MiB"],
        );
    }
    check(
        node("n", "gpu: 1").label("nvidia.com/gpu.memory", "24Gi"),
        &["nvidia.com/gpu.memory", "MiB"],
    );
}

#[test]
fn quantities_out_of_range_are_refused() {
    check(pod("p", "cpu: -1"), &["limits.cpu", "negative"]);
    check(pod("p", "memory: 2GB"), &["limits.memory", "not a quantity"]);
    check(pod("p", "cpu: 1E"), &["limits.cpu", "too large"]);
    check(
        pod("p", "").containers(&[container("a", "memory: 7Ei"), container("b", "memory: 7Ei")]),
        &["memory", "too large"],
    );
    check(pod("p", "gpu: 0.5"), &["nvidia.com/gpu", "berth.dev/gpu-milli"]);
    check(pod("p", "gpu: 4294967296"), &["nvidia.com/gpu", "too large"]);
    check(pod("p", "gpu: 0, milli: 5"), &["nvidia.com/gpu", "is 0"]);
    check(pod("p", "milli: 0"), &["gpu-milli", "1 to 1000"]);
    check(pod("p", "milli: 1001"), &["gpu-milli", "1 to 1000"]);
    check(node("n", "gpu: 1025"), &["status.allocatable[nvidia.com/gpu]", "1024"]);
    check(queue("q", "cpu: 1e40"), &["spec.limit.cpu", "too large"]);
    check(queue("q", "milli: 500"), &["counted under nvidia.com/gpu"]);
}

#[test]
fn a_misspelt_field_of_berths_own_kinds_is_an_error_with_a_suggestion() {
    check(queue("q", "").spec("limits: {cpu: 1}"), &["spec.limits", "did you mean \"limit\""]);
    check(queue("q", "").with(json!({"sepc": {}})), &["sepc", "did you mean \"spec\""]);
    check(queue("q", "cpus: 1"), &["spec.limit.cpus", "did you mean \"cpu\""]);
    check(binding("b", "minMembers: 2"), &["spec.minMembers", "did you mean \"minMember\""]);
    check(
        rule("r", "scheduling: {mergeStrategy: merge}"),
        &["spec.scheduling.mergeStrategy", "did you mean \"Merge\""],
    );
    check(
        rule("r", "scheduling: {tolerations: [{kye: a, operator: Exists}]}"),
        &["tolerations[0].kye", "did you mean \"key\""],
    );
    check(queue("q", "").with(json!({"kind": "Qeueu"})), &["kind", "did you mean \"Queue\""]);
}

#[test]
fn what_kubernetes_would_refuse_is_refused() {
    check(pod("Upper", ""), &["metadata.name", "lower-case"]);
    check(pod("p", "").containers(&[]), &["spec.containers", "at least one"]);
    check(pod("p", "").inits(&[container("main", "")]), &["spec.containers[0].name", "twice"]);
    check(
        pod("p", "").with(json!({"metadata": {"labels": {"version": 2}}})),
        &["metadata.labels.version", "quotes"],
    );
    check(pod("p", "").spec("priority: high"), &["spec.priority", "whole number"]);
    check(
        pod("p", "")
            .spec("containers: [{name: a, resources: {requests: {cpu: 2}, limits: {cpu: 1}}}]"),
        &["requests.cpu", "limit"],
    );
    check(
        pod("p", "cpu: 2").spec("resources: {requests: {cpu: 1}}"),
        &["spec.resources.requests.cpu", "containers"],
    );
    check(
        pod("p", "").spec("tolerations: [{key: a, operator: Exist}]"),
        &["tolerations[0].operator", "\"Exists\""],
    );
    check(pod("p", "").lasting("90"), &["berth.dev/duration", "unit"]);
    check(node("n", "").spec("taints: [{key: a}]"), &["spec.taints[0].effect", "NoSchedule"]);
    check(
        job("j", "", pod("t", "cpu: lots")),
        &["spec.template.spec.containers[0].resources.limits.cpu"],
    );
    check(job("j", "parallelism: -1", pod("t", "")), &["spec.parallelism"]);
}

#[test]
fn references_must_hold() {
    check(binding("b", "queue: nowhere"), &["spec.queue", "\"nowhere\" does not exist"]);
    check(binding("b", "minMember: 0"), &["spec.minMember"]);
    check(
        job("j", "", pod("t", "")).in_queue("nowhere"),
        &["berth.dev/queue", "\"nowhere\" does not exist"],
    );
    check(
        job("j", "parallelism: 2", pod("t", ""))
            .in_queue("fine")
            .annotate("berth.dev/min-member", "3"),
        &["min-member", "1 to 2"],
    );
    check(pod("p", "").spec("priorityClassName: gone"), &["spec.priorityClassName", "\"gone\""]);
    check(queue("q", "").spec("parent: q"), &["spec.parent", "cycle"]);
    check(queue("fine", "cpu: 1"), &["given twice"]);
}

#[test]
fn a_file_that_does_not_parse_is_named_with_its_line() {
    try_simulate("kind: Pod\nmetadata:\n  name: [\n", &[]).refused(&["standard input:3"]);
    try_simulate("kind: Pod\nkind: Node\n", &[]).refused(&["standard input:2", "kind"]);
    try_simulate("just some words\n", &[]).refused(&["standard input", "not a Kubernetes object"]);
    try_simulate("# only a comment\n", &[]).refused(&["no objects"]);
    try_simulate(b"kind: Pod\n\xff\xfe", &[]).refused(&["standard input:2", "UTF-8"]);
}
