//! Constraints between pods. `kubernetes::differential` checks the hard ones against kube-scheduler.

use serde_json::{Value, json};

use crate::support::objects::*;
use crate::support::{simulate, simulate_until};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn zones(gpus: &str) -> Vec<Value> {
    ["a", "b", "c"]
        .map(|zone| node(zone, &format!("cpu: 8, gpu: {gpus}")).label("zone", zone))
        .into()
}

fn with_port(pod: Value) -> Value {
    let ports = json!({"ports": [{"containerPort": 80, "hostPort": 80}]});
    let container = pod["spec"]["containers"][0].clone().with(ports);
    pod.containers(&[container])
}

fn near(app: &str) -> String {
    format!("{{topologyKey: zone, labelSelector: {{matchLabels: {{app: {app}}}}}}}")
}

#[test]
fn a_pod_that_waits_on_other_pods_says_so_and_starts_when_they_change() {
    let port = |name: &str| with_port(pod(name, ""));
    let objects = [
        node("n", "cpu: 8").label("zone", "a"),
        port("first").lasting("10s"),
        port("second"),
        pod("follower", "")
            .spec(&format!("affinity: {{podAffinity: {{{REQUIRED}: [{}]}}}}", near("db"))),
        pod("db", "").label("app", "db").at("20s"),
    ];
    let early = simulate_until("5s", &objects);
    early.assert_waits("second", &["host port is taken (80/TCP)"]);
    early.assert_waits("follower", &["podAffinity"]);
    let late = simulate(&objects);
    assert_eq!((late.placed_at("second"), late.placed_at("follower")), (Some("10"), Some("20")));
}

#[test]
fn a_gangs_members_obey_anti_affinity_to_each_other() {
    let apart = |name: &str| {
        pod(name, "gpu: 1")
            .label("app", "w")
            .spec(&format!("affinity: {{podAntiAffinity: {{{REQUIRED}: [{}]}}}}", near("w")))
    };
    let placed = simulate(&[zones("8"), gang("g", 3, "", apart)].concat());
    let nodes: std::collections::BTreeSet<_> =
        ["g-0", "g-1", "g-2"].map(|name| placed.node(name).unwrap()).into();
    assert_eq!(nodes.len(), 3);
    assert_eq!(simulate(&[zones("8"), gang("g", 4, "", apart)].concat()).running(), [""; 0]);
}

#[test]
fn soft_constraints_rank_ahead_of_packing_and_stop_nobody() {
    let preferring = |kind: &str| {
        format!(
            "affinity: {{{kind}: {{{PREFERRED}: [{{weight: 5, podAffinityTerm: {}}}]}}}}",
            near("db")
        )
    };
    let base = [
        zones("4"),
        vec![pod("db", "gpu: 1").label("app", "db").on("b"), pod("other", "gpu: 3").on("a")],
    ]
    .concat();
    let where_is = |spec: &str| {
        simulate(&[base.clone(), vec![pod("p", "gpu: 1").spec(spec)]].concat())
            .node("p")
            .unwrap()
            .to_owned()
    };
    assert_eq!([where_is(""), where_is(&preferring("podAffinity"))], ["a", "b"]);
    assert_eq!(
        where_is(&format!("nodeSelector: {{zone: b}}, {}", preferring("podAntiAffinity"))),
        "b"
    );

    let spread = "topologySpreadConstraints: [{maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {app: w}}}]";
    let placed = simulate(
        &[zones("8"), pods("w", 6, |name| pod(name, "gpu: 1").label("app", "w").spec(spread))]
            .concat(),
    );
    for zone in ["a", "b", "c"] {
        assert_eq!(placed.0.iter().filter(|pod| pod["spec"]["nodeName"] == zone).count(), 2);
    }
}

#[test]
fn a_preemptor_takes_a_port_from_its_holder_and_from_nobody_else() {
    let port = |name: &str| {
        pod(name, "").containers(&[container("main", "cpu: 1")
            .with(json!({"ports": [{"containerPort": 80, "hostPort": 80}]}))])
    };
    let ended = simulate(&[
        node("n", "cpu: 8"),
        port("holder"),
        pod("bystander", "cpu: 1"),
        port("urgent").priority(9).at("5s"),
    ]);
    assert_eq!((ended.running(), ended.evicted()), (vec!["bystander", "urgent"], vec!["holder"]));
}

#[test]
fn a_volume_ties_its_pods_to_where_it_can_be_reached() {
    let user = |name: &str, claim: &str| {
        pod(name, "").spec(&format!(
            "volumes: [{{name: data, persistentVolumeClaim: {{claimName: {claim}}}}}]"
        ))
    };
    let storage = vec![
        user("p", "data"),
        user("early", "unbound"),
        volume_claim("data", "").spec("volumeName: v"),
        volume_claim("unbound", ""),
        volume("v", "", "zone", "c"),
    ];
    let placed = simulate(&[zones("0"), storage].concat());
    assert_eq!(placed.node("p"), Some("c"));
    placed.assert_waits("early", &["\"unbound\" is not bound"]);
}

#[test]
fn a_gang_with_affinity_to_itself_takes_a_zone_that_holds_all_of_it() {
    let zones = ["small", "wide", "wide", "wide", "wide", "tiny"].into_iter().enumerate();
    let nodes = zones.map(|(at, zone)| node(&format!("{zone}-{at}"), "gpu: 8").label("zone", zone));
    let member = |name: &str| {
        pod(name, "gpu: 8")
            .label("app", "g")
            .spec(&format!("affinity: {{podAffinity: {{{REQUIRED}: [{}]}}}}", near("g")))
    };
    let pods = simulate(&[nodes.collect(), gang("g", 4, "", member)].concat());
    assert_eq!(pods.running_of("g"), 4);
    assert!(pods.running().iter().all(|name| pods.node(name).unwrap().starts_with("wide")));
}

#[test]
fn a_pod_whose_affinity_cannot_be_met_does_not_delay_another_queues_reclaim() {
    let on = |name: &str, queue: &str, zone: &str, at: &str| {
        pod(name, "gpu: 1")
            .in_queue(queue)
            .at(at)
            .lasting("1000s")
            .spec(&format!("nodeSelector: {{zone: {zone}}}"))
    };
    let unmet_affinity = format!("affinity: {{podAffinity: {{{REQUIRED}: [{}]}}}}", near("nobody"));
    let objects = [
        vec![node("x", "gpu: 1").label("zone", "x"), node("y", "gpu: 4").label("zone", "y")],
        ["a", "b", "c"].map(|name| queue(name, "")).into(),
        vec![
            on("first", "c", "x", "0s"),
            on("lonely", "a", "x", "1s").spec(&unmet_affinity),
            on("poor", "b", "x", "1s"),
        ],
        pods("more", 4, |name| on(name, "c", "y", "100s")),
    ];
    assert_eq!(simulate(&objects.concat()).placed_at("poor"), Some("100"));
}

#[test]
fn a_victim_does_not_return_to_a_port_a_node_or_a_disk_that_its_preemptor_needs() {
    let with_anti_affinity = |pod: Value| {
        let term = "{topologyKey: host, labelSelector: {matchLabels: {app: x}}}";
        pod.label("app", "x").spec(&format!(
            "affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{term}]}}}}"
        ))
    };
    let with_disk =
        |pod: Value| pod.spec("volumes: [{name: data, gcePersistentDisk: {pdName: data}}]");
    for rule in [with_port, with_anti_affinity, with_disk] {
        let setup = vec![
            node("n0", "gpu: 4").label("host", "n0"),
            node("n1", "gpu: 4").label("host", "n1"),
            rule(pod("quick", "gpu: 1")).grace(10),
            rule(pod("slow", "gpu: 1")).grace(25),
        ];
        let urgent = gang("urgent", 2, "", |name| rule(pod(name, "gpu: 1")).priority(9).at("1m"));
        let pods = simulate_until("1h", &[setup, urgent].concat());
        assert_eq!(pods.evicted(), ["quick", "slow"]);
        assert_eq!(pods.placed_at("urgent-0"), Some("85"));
    }
}
