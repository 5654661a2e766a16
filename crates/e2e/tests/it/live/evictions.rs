//! Evictions, reservations and broken gangs on a real ledger, through faults.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{Pods, assert_mentions, eventually};

fn reason<'a>(pods: &'a Pods, name: &str) -> &'a Value {
    &pods.get(name)["status"]["conditions"][0]["reason"]
}

fn without_grace(pods: Vec<Value>) -> Vec<Value> {
    pods.into_iter().map(|pod| if pod["kind"] == "Pod" { pod.grace(0) } else { pod }).collect()
}

#[test]
fn killing_any_service_after_an_eviction_neither_evicts_again_nor_loses_the_reservation() {
    let cluster = Cluster::start_with(2, &[]);
    let victims = pods("low", 6, |name| pod(name, "gpu: 1").grace(3600));
    cluster.apply(&[pods("n", 2, |name| node(name, "gpu: 4")), victims].concat());
    cluster.settled();
    cluster.apply(&[pod("urgent", "gpu: 4").priority(5)]);
    let before = cluster.until("it has evicted", |pods| reason(pods, "urgent") == "Preempting");
    assert_eq!(before.evicted().len(), 2);

    let everything = cluster.processes();
    for (round, killed) in everything.chunks(1).chain([&everything[..]]).enumerate() {
        for name in killed {
            cluster.signal(name, Signal::KILL);
        }
        // Each probe is of a new shape, so its reason shows that the services have decided afresh.
        let probe = format!("probe-{round}");
        let rival = pod(&probe, &format!("milli: {}", 900 + round)).priority(9).never_preempting();
        eventually("the gateway is back", || {
            (cluster.try_apply(std::slice::from_ref(&rival)).code == Some(0)).then_some(())
        });
        let pods = cluster.until("the probe is decided", |pods| reason(pods, &probe) != "Queued");
        assert_eq!(
            (reason(&pods, &probe), reason(&pods, "urgent")),
            (&"RoomHeld".into(), &"Preempting".into()),
            "{killed:?}"
        );
        assert_eq!(pods.evicted(), before.evicted(), "{killed:?}");
    }

    cluster.sql("UPDATE claims SET leaves_at = now() WHERE leaves_at IS NOT NULL");
    let after = cluster.until("it has started", |pods| pods.node("urgent").is_some());
    assert_eq!((after.evicted(), after.running().len()), (before.evicted(), 5));
    assert_eq!(cluster.count("SELECT count(*) FROM holds"), 0);
    cluster.assert_audit_is_clean();
}

#[test]
fn kais_example_ends_live_as_it_does_in_a_simulation() {
    let cluster = Cluster::start_with(2, &[]);
    let tree = vec![
        guaranteed_queue("lab", "", ""),
        guaranteed_queue("a", "gpu: 4", "parent: lab"),
        guaranteed_queue("b", "gpu: 4", "parent: lab, weight: 3"),
    ];
    cluster.apply(
        &[
            tree,
            pods("n", 2, |name| node(name, "gpu: 8")),
            without_grace(one_gpu_pods("a", 16, "0s")),
        ]
        .concat(),
    );
    cluster.settled();
    cluster.apply(&one_gpu_pods("b", 16, "0s"));
    let pods = cluster.until("b has its share", |pods| pods.running_of("b") == 10);
    assert_eq!((pods.running_of("a"), pods.evicted().len()), (6, 10));

    let table = cluster.run("get queues").ok().stdout;
    let rows: Vec<String> = table
        .lines()
        .map(|line| line.split_whitespace().take(7).collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(
        rows,
        [
            "NAME STATE WEIGHT GUARANTEE SHARE USED DEMAND",
            "default Ready 1 - 0 0 0",
            "lab Ready 1 8 16 16 32",
            "├─a Ready 1 4 6 6 16",
            "└─b Ready 3 4 10 10 16"
        ]
    );
    let events = cluster.run(&format!("describe pod {}", pods.evicted()[0])).ok().stdout;
    assert_mentions(
        &events,
        &[
            "Submitted",
            "placed on node n-",
            "Reclaimed",
            "evicted for pod default/b-",
            "queue \"b\"",
            "Requeued",
        ],
    );

    cluster.try_apply(&[guaranteed_queue("lab", "", "parent: a")]).refused(&["lab -> a -> lab"]);
    cluster
        .try_apply(&[guaranteed_queue("lab", "gpu: 7", "")])
        .refused(&["8 nvidia.com/gpu", "guarantee of 7"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_lost_members_replacement_goes_first_and_a_gang_that_stays_broken_is_released() {
    let cluster = Cluster::start();
    let job = |within| {
        job("g", "parallelism: 4", pod("t", "gpu: 8").grace(0))
            .in_queue("default")
            .annotate("berth.dev/replace-within", within)
    };
    cluster.apply(&[pods("n", 4, |name| node(name, "gpu: 8")), vec![job("1h")]].concat());
    cluster.settled();
    // The newcomer is older than the replacement will be, and of a queue that is further below its share.
    cluster.apply(&[
        queue("other", ""),
        pod("newcomer", "gpu: 8").in_queue("other").never_preempting(),
    ]);
    cluster.run("delete node n-2 --force").ok();
    cluster.settled();
    cluster.apply(&[node("n-2", "gpu: 8")]);
    let mended = cluster.until("the node is taken", |pods| pods.running().len() == 4);
    assert_eq!((mended.running_of("g"), mended.evicted().len()), (4, 0));

    cluster.run("delete node n-1 --force").ok();
    cluster.signal("queue-binding", Signal::KILL);
    cluster.apply(&[job("1s")]);
    let released = cluster.until_running(&["newcomer"]);
    assert_eq!(released.evicted().len(), 3);
    assert_mentions(&cluster.run("get events").ok().stdout, &["GangReleased", "within 1s"]);
    cluster.assert_audit_is_clean();
}

#[test]
fn a_member_that_has_succeeded_still_counts_after_a_restart() {
    let cluster = Cluster::start();
    let mut members = without_grace(gang("g", 4, "replaceWithin: 0s", |name| pod(name, "gpu: 1")));
    members[1] = members[1].clone().lasting("1ms");
    cluster.apply(&[vec![node("n", "gpu: 4")], members].concat());
    cluster.until("one has succeeded", |pods| pods.in_phase("Succeeded") == ["g-0"]);
    cluster.signal("queue-binding", Signal::KILL);
    cluster.apply(&[pod("next", "gpu: 1")]);
    assert!(cluster.until_running(&["g-1", "g-2", "g-3", "next"]).evicted().is_empty());
}

#[test]
fn a_reservation_comes_with_time_and_goes_with_its_pod() {
    let cluster = Cluster::start();
    let setting = [
        node("n", "gpu: 2"),
        queue("default", "").spec("reserveAfter: 300ms"),
        pod("busy", "gpu: 1").lasting("1h"),
    ];
    cluster.apply(&[&setting[..], &[pod("large", "gpu: 2")]].concat());
    eventually("capacity is reserved", || {
        (cluster.count("SELECT count(*) FROM holds") == 1).then_some(())
    });
    cluster.apply(&[pod("long", "gpu: 1").lasting("2h"), pod("short", "gpu: 1").lasting("100ms")]);
    let pods =
        cluster.until("the short one has run", |pods| pods.in_phase("Succeeded") == ["short"]);
    assert_eq!(pods.running(), ["busy"]);
    cluster.run("delete pod large").ok();
    cluster.until_running(&["busy", "long"]);
}

#[test]
fn a_queue_is_paused_drained_and_resumed() {
    let cluster = Cluster::start();
    cluster.apply(
        &[
            vec![node("n", "gpu: 4"), guaranteed_queue("q", "gpu: 2", "")],
            without_grace(one_gpu_pods("q", 1, "0s")),
        ]
        .concat(),
    );
    cluster.settled();
    cluster.run("queue pause other").refused(&["queue \"other\" was not found"]);
    cluster.run("queue pause q/drain?").refused(&["the queue's name"]);
    cluster.run("queue pause q").ok();
    cluster.apply(&without_grace(one_gpu_pods("q", 2, "0s")));
    cluster.settled().assert_waits("q-1", &["\"q\" is paused"]);
    cluster.run("queue drain q").ok();
    cluster.until_running(&[]);
    cluster.run("queue resume q").ok();
    assert_eq!(cluster.until_running(&["q-0", "q-1"]).evicted(), ["q-0"]);
    assert_mentions(&cluster.apply(&[guaranteed_queue("q", "gpu: 2", "")]).stdout, &["unchanged"]);
}

#[test]
fn a_spent_budget_ends_a_guarantee_and_a_larger_one_restores_it() {
    let cluster = Cluster::start();
    let budgeted = |hours: f64| {
        guaranteed_queue(
            "a",
            "gpu: 1",
            &format!("weight: 0, budget: {{gpuHours: {hours}, period: 90d}}"),
        )
    };
    cluster.apply(
        &[
            vec![node("n", "gpu: 1"), budgeted(0.0002), queue("b", "")],
            without_grace([one_gpu_pods("a", 1, "0s"), one_gpu_pods("b", 1, "0s")].concat()),
        ]
        .concat(),
    );
    assert_eq!(cluster.until_running(&["b-0"]).evicted(), ["a-0"]);
    assert_mentions(&cluster.run("get queue a").ok().stdout, &["OverBudget"]);
    cluster.apply(&[budgeted(100.0)]);
    cluster.until_running(&["a-0"]);
}

#[test]
fn explain_shows_old_work_that_is_spared_and_when_that_ends() {
    let cluster = Cluster::start();
    cluster.apply(
        &[
            vec![node("n", "gpu: 2"), queue("a", ""), queue("b", "")],
            without_grace(one_gpu_pods("a", 2, "0s")),
        ]
        .concat(),
    );
    cluster.until_running(&["a-0", "a-1"]);
    cluster.sql("UPDATE claims SET placed_at = now() - interval '5 hours'");
    cluster.down().ok();
    cluster.up().ok();
    cluster.apply(&one_gpu_pods("b", 1, "0s"));
    let pods = cluster.until("it is told why", |pods| reason(pods, "b-0") == "EvictionTooCostly");
    assert!(pods.evicted().is_empty());
    let explained = cluster.run("explain pod b-0").ok().stdout;
    assert_mentions(&explained, &["EvictionTooCostly", "5 GPU-hours", "checkpoint-every", "3d8h"]);
}
