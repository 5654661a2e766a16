//! Explanations and forecasts, on clusters as kube-bridge records them.

use std::sync::Arc;

use berth_manifest::RelatedObjects;
use berth_model::inter_pod::DisruptionBudget;
use berth_model::object::Object;
use berth_model::snapshot::{Snapshot, SnapshotPod};
use serde_json::{Value, json};

use crate::{ForecastOptions, Options, Scenario, World, explain, forecast};

fn decode(manifests: &[Value], is_on_kubernetes: bool) -> Vec<Object> {
    let mut related = RelatedObjects::default();
    related.is_on_kubernetes = is_on_kubernetes;
    let decode = |(index, manifest): (usize, &Value)| {
        let budget = DisruptionBudget { budget: "web/keep".to_owned(), allowed: 1 };
        let budget = Some(budget).filter(|_| manifest["metadata"]["namespace"] == "web");
        let decoded = berth_manifest::decode(index, manifest.clone(), &related, |context| {
            context.disruption_budget = budget
        });
        decoded.unwrap().object
    };
    manifests.iter().enumerate().map(decode).collect()
}

fn pod(namespace: &str, name: &str, queue: &str, gpus: u32) -> Value {
    let container =
        json!({"name": "main", "image": "x", "resources": {"limits": {"nvidia.com/gpu": gpus}}});
    let metadata =
        json!({"namespace": namespace, "name": name, "labels": {"berth.dev/queue": queue}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}})
}

/// Pods of `namespace` borrow both GPUs. Then pods of the queue "owner" arrive, with `waiting` GPUs.
fn cluster(namespace: &str, owner_spec: Value, waiting: &[u32]) -> Snapshot {
    let mut manifests = vec![
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n"}, "status": {"allocatable": {"nvidia.com/gpu": 2, "pods": 9}}}),
        json!({"apiVersion": "berth.dev/v1alpha1", "kind": "Queue", "metadata": {"name": "owner"}, "spec": owner_spec}),
        pod(namespace, "a", "default", 1),
        pod(namespace, "b", "default", 1),
    ];
    for (at, gpus) in waiting.iter().enumerate() {
        let mut later = pod("ml", &format!("p{at}"), "owner", *gpus);
        later["metadata"]["annotations"] = json!({"berth.dev/submit-at": "1s"});
        manifests.push(later);
    }
    let scenario = Scenario::new(decode(&manifests, true)).unwrap();
    let mut world = World::new(&scenario, Options::default());
    world.run_first_instant();
    let mut snapshot = scenario.start.clone();
    for (at, arrival) in scenario.arrivals.iter().enumerate() {
        snapshot.lanes.push(Arc::clone(&arrival.lane));
        snapshot.pods.push(SnapshotPod {
            name: arrival.object.key.name.clone(),
            lane: at,
            priority: 0,
            queued_at: snapshot.now,
            duration: None,
            evictions: 0,
            job: None,
            allocation: world.pods.get(at).and_then(|pod| pod.allocation.clone()),
            has_succeeded: false,
        });
    }
    snapshot
}

fn options() -> ForecastOptions<'static> {
    ForecastOptions { options: Options::default(), may_see: &|_| true, has_time: &|| true }
}

fn remedies(snapshot: Snapshot, pod: &str) -> String {
    explain(snapshot, ("ml", pod), options()).unwrap().remedies.join("; ")
}

#[test]
fn an_explanation_names_the_disruption_budget_and_no_guarantee_that_the_queue_has() {
    let snapshot = cluster("web", json!({"guaranteed": {"nvidia.com/gpu": 8}}), &[2]);
    let told = remedies(snapshot.clone(), "p0");
    assert!(told.contains("PodDisruptionBudget web/keep to allow 2 evictions, not 1"), "{told}");
    assert!(!told.contains("guarantee"), "{told}");

    let of_one_namespace = ForecastOptions { may_see: &|namespace| namespace == "ml", ..options() };
    let told = explain(snapshot, ("ml", "p0"), of_one_namespace).unwrap().remedies.join("; ");
    assert!(told.contains("PodDisruptionBudget <hidden>"), "{told}");

    let told = remedies(cluster("web", json!({"weight": 0}), &[2]), "p0");
    assert!(told.contains("a guarantee of 2") && !told.contains("Budget"), "{told}");
}

#[test]
fn an_explanation_has_a_remedy_for_a_policy_a_strict_order_and_a_deleted_queue() {
    let spec = json!({"guaranteed": {"nvidia.com/gpu": 2}, "order": "Strict", "preemption": {"forGuarantee": "Never"}});
    let mut snapshot = cluster("lab", spec, &[2, 1]);
    assert!(remedies(snapshot.clone(), "p0").contains("preemption.forGuarantee: Any"));
    assert!(remedies(snapshot.clone(), "p1").contains("order: BestEffort"));
    snapshot.catalog.queues.get_mut("owner").unwrap().is_terminating = true;
    assert!(remedies(snapshot, "p0").contains("create queue \"owner\" again"));
}

#[test]
fn a_dry_run_puts_a_pod_that_names_a_scheduler_on_kubernetes() {
    let outcome = |scheduler: &str| {
        let mut pod = pod("ml", "new", "owner", 2);
        pod["spec"]["schedulerName"] = scheduler.into();
        let snapshot = cluster("lab", json!({"guaranteed": {"nvidia.com/gpu": 2}}), &[]);
        let mut forecast = forecast(snapshot, decode(&[pod], false), options()).unwrap();
        (forecast.pods.remove(0).node, forecast.victims.len())
    };
    assert_eq!([outcome("berth"), outcome("")], [(Some("n".to_owned()), 2), (None, 0)]);
}
