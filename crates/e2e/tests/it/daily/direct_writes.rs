//! A job of one pod, which the gateway publishes itself unless something stands in the way.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::cluster::{Cluster, send};
use crate::support::http::Reply;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

/// `key` is the last digit of the request's idempotency key.
fn submit(cluster: &Cluster, token: &str, key: u8, fields: Value) -> Reply {
    let headers = [
        ("authorization", &*format!("Bearer {token}")),
        ("content-type", "application/json"),
        ("idempotency-key", &*format!("0198c5a2-0000-7000-8000-00000000000{key}")),
    ];
    let request = json!({"command": ["true"], "privateEnv": {"KEY": "value"}}).with(fields);
    cluster.request("POST /v1/workloads", &headers, &request.to_string())
}

#[test]
fn a_lone_pod_needs_no_other_service_and_a_repeat_is_not_run_again() {
    let cluster = Cluster::start();
    let admin = cluster.admin();
    let frozen = cluster.signal("pod-assignment", Signal::STOP);
    let first = submit(&cluster, &admin, 1, json!({})).json();
    let second = submit(&cluster, &admin, 2, json!({})).json();
    send(frozen, Signal::CONT);
    let number = first["number"].as_i64().unwrap();
    assert_eq!(second["number"], number + 1);
    assert_eq!(cluster.count("SELECT count(*) FROM attachments"), 1);
    assert_eq!(cluster.count("SELECT count(*) FROM attachment_uses"), 2);

    assert_eq!(submit(&cluster, &admin, 1, json!({})).json(), first);
    let name = first["name"].as_str().unwrap();
    assert_mentions(&cluster.run("get changes").ok().stdout, &[name]);
    cluster.run(&format!("delete pod {name}")).ok();
    assert_eq!(submit(&cluster, &admin, 1, json!({})).json()["name"], name);
    assert_eq!(cluster.pods().0.len(), 1);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_lone_pod_gets_round_no_queue_and_no_rule() {
    let cluster = Cluster::start();
    cluster.apply(&[queue("ours", "gpu: 1"), queue("theirs", "gpu: 1")]);
    let user = cluster.token("ada --role user -n ml --queue ours");
    assert_eq!(submit(&cluster, &user, 1, json!({"queue": "theirs"})).status, 403);
    assert_eq!(cluster.pods().0.len(), 0);

    for (key, name, noun) in [(2, "ml/zone", "par zone -n ml"), (3, "zone", "cpar zone")] {
        cluster.apply(&[rule(name, "scheduling: {nodeSelector: {zone: a}}")]);
        let job = submit(&cluster, &user, key, json!({})).json();
        let pod = cluster.pods().get(job["name"].as_str().unwrap()).clone();
        assert_eq!(pod["spec"]["nodeSelector"]["zone"], "a", "{name}");
        cluster.run(&format!("delete {noun}")).ok();
    }
}

#[test]
fn a_lone_pod_that_meets_a_lock_is_staged_and_waits_there() {
    let cluster = Cluster::start();
    let admin = cluster.admin();
    let lock = cluster.open_transaction("LOCK TABLE changes");
    std::thread::scope(|scope| {
        let submitting = scope.spawn(|| submit(&cluster, &admin, 1, json!({})));
        eventually("it is staged", || {
            (cluster.count("SELECT count(*) FROM staged") == 1).then_some(())
        });
        drop(lock);
        assert_eq!(submitting.join().unwrap().status, 200);
    });
    assert_eq!(cluster.pods().0.len(), 1);
}
