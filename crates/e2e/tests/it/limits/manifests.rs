//! What one manifest may contain.

use serde_json::{Value, json};

use super::{CAP, padded};
use crate::support::objects::*;
use crate::support::{Pods, simulate_within};

#[track_caller]
fn check(limit: usize, words: &str, objects: impl Fn(usize) -> Vec<Value>) {
    simulate_within(CAP, &[], &lines(&objects(limit))).ok();
    simulate_within(CAP, &[], &lines(&objects(limit + 1))).refused(&[words]);
}

#[test]
fn limits_on_one_object() {
    let with_argument = |text: &str| {
        pod("p", "").containers(&[container("main", "").with(json!({"args": [text]}))])
    };
    check(3 << 20, "limit of 3 MiB", |bytes| vec![padded(bytes, with_argument)]);
    check(64, "nested more than 64", |depth| {
        vec![
            pod("p", "")
                .with(json!({"deep": (1..depth).fold(json!(0), |inner, _| json!([inner]))})),
        ]
    });
    check(256 << 10, "annotations", |bytes| {
        vec![pod("p", "").annotate("a", &"x".repeat(bytes - 1))]
    });
    check(1024, "1024", |cards| vec![node("n", &format!("gpu: {cards}"))]);
    check(8, "8", |plugins| {
        vec![(0..plugins).fold(pod("p", ""), |pod, at| pod.seats(&format!("p{at}"), 1))]
    });
    check(16 << 10, "16 KiB", |bytes| {
        let request = padded(bytes, |text| json!({"a": text})).to_string();
        vec![pod("p", "").annotate("resources.berth.dev/seats", &request)]
    });
    check(100 * 366, "100 years", |days| vec![pod("p", "").lasting(&format!("{days}d"))]);
}

#[test]
fn limits_on_gangs_jobs_and_queues() {
    check(20_000, "20000", |members| vec![binding("g", &format!("minMember: {members}"))]);
    let suspended = |name: &str, spec: String| job(name, &spec, pod("t", "")).spec("suspend: true");
    check(100_000, "100000", |width| vec![suspended("j", format!("parallelism: {width}"))]);
    check(1_000_000, "1000000", |pods| vec![suspended("j", format!("completions: {pods}"))]);
    check(2_000_000, "2000000 pods", |all| {
        let sizes = [1_000_000, 500_000, all - 1_500_000];
        sizes
            .iter()
            .zip(["a", "b", "c"])
            .map(|(pods, name)| suspended(name, format!("completions: {pods}")))
            .collect()
    });
    check(8, "8", |levels| {
        let keys: Vec<String> = (0..levels).map(|at| format!("level-{at}")).collect();
        vec![binding("g", "minMember: 1").with(json!({"spec": {"topology": {"preferred": keys}}}))]
    });
    check(64, "64", |depth| {
        let nested = |at| queue(&format!("q{at}"), "").spec(&format!("parent: q{}", at - 1));
        [queue("q0", "")].into_iter().chain((1..depth).map(nested)).collect()
    });
    let budgeted = |period: String| {
        vec![queue("q", "").spec(&format!("budget: {{gpuHours: 1, period: {period}}}"))]
    };
    check(92 * 86_400, "period", |seconds| budgeted(format!("{seconds}s")));
    check(0, "period", |short| budgeted(format!("{}ms", 1000 - short)));
}

fn runs(objects: &[Value]) -> bool {
    Pods(simulate_within(CAP, &["-o", "json"], &lines(objects)).items()).running() == ["p"]
}

#[test]
fn a_quantity_has_a_largest_size_and_twenty_digits() {
    check(0, "1e24", |more| vec![queue("q", &format!("memory: '1{more:024}'"))]);
    check(i64::MAX as usize, "too large", |bytes| vec![node("n", &format!("memory: '{bytes}'"))]);
    let fits = |cores: &str| runs(&[node("n", "cpu: 1"), pod("p", &format!("cpu: '{cores}'"))]);
    assert_eq!([0, 1].map(|last| fits(&format!("1.{last:030}"))), [true, false]);
}

#[test]
fn only_so_many_cores_can_be_pinned() {
    let fits = |cores| runs(&[node("n", "cpu: 2000"), pod("p", &format!("cpu: {cores}")).pinned()]);
    assert_eq!([1024, 1025].map(fits), [true, false]);
}

#[test]
fn only_the_smallest_volumes_are_considered() {
    let class = json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"});
    let rest = [
        object("storage.k8s.io/v1", "StorageClass", "local").with(class),
        volume("near", "local", "zone", "here").spec("capacity: {storage: 2Gi}"),
        volume_claim("data", "local"),
        node("n", "cpu: 1").label("zone", "here"),
        pod("p", "").spec("volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"),
    ];
    let finds_it = |volumes: usize| {
        let smaller = pods("far", volumes - 1, |name| volume(name, "local", "zone", "there"));
        runs(&[&smaller[..], &rest].concat())
    };
    assert_eq!([500, 501].map(finds_it), [true, false]);
}
