//! Pausing a queue and cordoning a node, beside other writes.

use crate::support::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::objects::*;

const ROUNDS: usize = 25;

/// Sends a pause at the same moment as another write.
fn pause_beside(cluster: &Cluster, route: &str, body: &str) {
    let admin = cluster.admin();
    std::thread::scope(|scope| {
        scope.spawn(|| cluster.request_as(&admin, "POST /v1/queues/q/pause", ""));
        assert_eq!(cluster.request_as(&admin, route, body).status, 200);
    });
}

#[test]
fn a_pause_undoes_no_write_that_it_races_with() {
    let cluster = Cluster::start();
    for round in 1..=ROUNDS {
        cluster.apply(&[queue("q", "gpu: 100")]);
        pause_beside(&cluster, "POST /v1/apply", &lines(&[queue("q", &format!("gpu: {round}"))]));
        let spec = &cluster.get("queue q")[0]["spec"];
        assert_eq!(
            (&spec["limit"]["nvidia.com/gpu"], &spec["mode"]),
            (&round.into(), &"Paused".into())
        );

        cluster.run("queue resume q").ok();
        pause_beside(&cluster, "POST /v1/delete", &lines(&[queue("q", "")]));
        assert_eq!(cluster.get("queues").len(), 1, "the queue came back");
    }
    assert_eq!(cluster.count("SELECT count(*) FROM queue_books WHERE name = 'q'"), 0);
}

#[test]
fn applying_a_manifest_again_neither_resumes_nor_uncordons_unless_it_says_so() {
    let cluster = Cluster::start();
    let in_queue = pod("queued", "").in_queue("q");
    let elsewhere = pod("elsewhere", "");
    cluster.apply(&[queue("q", ""), node("n", "cpu: 1")]);
    cluster.run("queue pause q").ok();
    cluster.run("cordon n").ok();
    let again = cluster.apply(&[queue("q", "gpu: 1"), node("n", "cpu: 2"), in_queue, elsewhere]);
    assert_mentions(&again.stderr, &["stays paused", "stays cordoned"]);
    let pods = cluster.settled();
    pods.assert_waits("queued", &["paused"]);
    pods.assert_waits("elsewhere", &["cordoned"]);

    cluster.apply(&[
        queue("q", "").spec("mode: Active"),
        node("n", "cpu: 2").spec("unschedulable: false"),
    ]);
    cluster.until_running(&["elsewhere", "queued"]);
}

#[test]
fn a_pause_that_is_sent_again_under_its_key_does_not_undo_a_later_resume() {
    let cluster = Cluster::start();
    cluster.apply(&[queue("q", "")]);
    let bearer = format!("Bearer {}", cluster.admin());
    let key = uuid::Uuid::now_v7().to_string();
    let headers = [("authorization", bearer.as_str()), ("idempotency-key", &key)];
    assert_eq!(cluster.request("POST /v1/queues/q/pause", &headers, "").status, 200);
    cluster.run("queue resume q").ok();
    assert_eq!(cluster.request("POST /v1/queues/q/pause", &headers, "").status, 200);
    assert!(cluster.get("queue q")[0]["spec"]["mode"].is_null());
}
