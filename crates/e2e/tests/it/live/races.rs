//! Allocators that plan on the same view and commit at the same time. The test plays the leader,
//! with the real one paused.

use std::sync::Arc;
use std::time::Duration;

use berth_ledger::{Epoch, Error, LeaderRole, Ledger};
use berth_lifecycle::feed::Interest;
use berth_model::batch::{Batch, Group, Member, Plan};
use berth_model::pod::QueuedPod;
use berth_scheduler::allocator::{Core, Effect, Event};
use rustix::process::Signal;
use serde_json::Value;

use crate::support::cluster::{Cluster, send};
use crate::support::eventually;
use crate::support::objects::*;

struct Race {
    cluster: Cluster,
    ledger: Ledger,
    epoch: Epoch,
    /// In the order in which they were applied.
    pods: Vec<QueuedPod>,
}

impl Race {
    /// The allocator is paused, so everything that is applied waits.
    fn new(objects: &[Value]) -> Self {
        let cluster = Cluster::start();
        cluster.signal("allocator-0", Signal::STOP);
        cluster.apply(objects);
        let ledger = cluster.ledger();
        let mut pods = cluster
            .runtime
            .block_on(ledger.feed().next(Interest::Queueing { nodes: false }))
            .unwrap()
            .pods;
        pods.sort_by_key(|pod| pod.arrival);
        let mut race = Self { cluster, ledger, epoch: Epoch(0), pods };
        race.epoch = race.new_epoch();
        race
    }

    fn new_epoch(&self) -> Epoch {
        self.cluster.acquire_leadership(&self.ledger)
    }

    /// What an allocator that looked at the ledger now would commit for these groups of pods.
    fn plan(&self, groups: &[&[usize]]) -> Plan {
        let mut core = Core::new(Default::default());
        core.step(Event::Changed(
            self.cluster.runtime.block_on(self.ledger.feed().next(Interest::Allocating)).unwrap(),
        ));
        let group = |members: &&[usize]| {
            let member = |pod: &QueuedPod| Member {
                uid: pod.uid,
                lane: pod.lane.id,
                shape: pod.lane.shape.clone(),
                duration: None,
                evictions: 0,
                first_try: true,
            };
            let queue = Arc::from(self.pods[members[0]].lane.queue.as_str());
            Group {
                queue,
                min_members: members.len(),
                members: members.iter().map(|at| member(&self.pods[*at])).collect(),
                priority: self.pods[members[0]].priority,
                ..Group::default()
            }
        };
        match core
            .step(Event::Offered(Batch {
                groups: groups.iter().map(group).collect(),
                ..Batch::default()
            }))
            .pop()
        {
            Some(Effect::Commit(planned)) if planned.groups.len() == groups.len() => planned,
            _ => panic!("every group should fit"),
        }
    }

    fn commit(&self, plan: &Plan) -> Vec<bool> {
        self.cluster.runtime.block_on(self.ledger.commit(self.epoch, plan)).unwrap().accepted
    }

    /// Plans each pod alone on the same view, commits all at once, and counts the winners.
    fn winners(&self) -> usize {
        let plans: Vec<_> = (0..self.pods.len()).map(|pod| self.plan(&[&[pod]])).collect();
        let won = std::thread::scope(|scope| {
            let racers: Vec<_> =
                plans.iter().map(|plan| scope.spawn(|| self.commit(plan)[0])).collect();
            racers.into_iter().map(|racer| racer.join().unwrap()).filter(|won| *won).count()
        });
        assert_eq!(self.cluster.pods().running().len(), won);
        self.cluster.assert_audit_is_clean();
        won
    }

    /// Lets the real services take over again.
    fn resume(&self) {
        self.cluster
            .runtime
            .block_on(self.ledger.renew_leadership(
                LeaderRole::QueueBinding,
                self.epoch,
                Duration::ZERO,
                &[],
            ))
            .unwrap();
        send(self.cluster.pid("allocator-0"), Signal::CONT);
    }
}

fn race_of_eight(limits: &str, setting: &[Value]) -> Race {
    Race::new(&[setting.to_vec(), pods("p", 8, |name| pod(name, limits))].concat())
}

#[test]
fn racing_for_the_last_card_never_overcommits() {
    assert_eq!(race_of_eight("gpu: 1", &[node("n", "gpu: 1")]).winners(), 1);
    assert_eq!(race_of_eight("milli: 300", &[node("n", "gpu: 1")]).winners(), 3);
    assert_eq!(race_of_eight("mib: 400", &[node("n", "gpu: 1").card_mib(1000)]).winners(), 2);
}

#[test]
fn racing_for_the_last_of_a_node_or_of_a_limit_never_overcommits() {
    assert_eq!(race_of_eight("cpu: 2", &[node("n", "cpu: 7")]).winners(), 3);
    assert_eq!(
        race_of_eight("milli: 100", &[node("n", "gpu: 8"), queue("default", "gpu: 0.55")])
            .winners(),
        5
    );
}

#[test]
fn racing_for_the_last_of_a_parents_limit_never_overcommits() {
    let children = pods("q", 8, |name| queue(name, "").spec("parent: mid"));
    let setting =
        vec![node("n", "gpu: 8"), queue("top", "gpu: 0.3"), queue("mid", "").spec("parent: top")];
    let work = (0..8).map(|at| pod(&format!("p-{at}"), "milli: 100").in_queue(&format!("q-{at}")));
    assert_eq!(Race::new(&[setting, children, work.collect()].concat()).winners(), 3);
}

#[test]
fn a_batch_waits_for_a_commit_with_plugins_and_is_then_void() {
    let race = Race::new(&[node("n", "gpu: 2"), pod("seated", "gpu: 1"), pod("other", "cpu: 0")]);
    let mut seated = race.plan(&[&[0]]);
    seated.plugin_allocations.insert(race.pods[0].uid, Default::default());
    let batch = race.plan(&[&[1]]);
    let runtime = &race.cluster.runtime;

    let exclusive = runtime.block_on(race.ledger.begin_exclusive_commit(race.epoch, None)).unwrap();
    std::thread::scope(|scope| {
        let late = scope.spawn(|| race.commit(&batch));
        eventually("the batch waits for the lock", || {
            let waiting = "SELECT count(*) FROM pg_stat_activity
                           WHERE wait_event_type = 'Lock' AND query LIKE '%FOR KEY SHARE'";
            (race.cluster.value::<i64>(waiting) > 0).then_some(())
        });
        assert_eq!(runtime.block_on(exclusive.commit(&seated)).unwrap().accepted, [true]);
        assert_eq!(late.join().unwrap(), [false]);
    });
    assert_eq!(race.commit(&race.plan(&[&[1]])), [true]);
}

#[test]
fn an_allocator_that_has_lost_a_plugins_lease_cannot_commit() {
    let race = Race::new(&[node("n", "gpu: 1")]);
    race.cluster.runtime.block_on(async {
        let acquire = || race.ledger.acquire_plugin_lease(vec!["licence".to_owned()]);
        let lost = acquire().await.unwrap().unwrap();
        lost.release().await.unwrap();
        let current = acquire().await.unwrap().unwrap();

        let refused = race.ledger.begin_exclusive_commit(race.epoch, Some(&lost)).await;
        assert!(matches!(refused, Err(Error::PluginLeaseLost)));
        race.ledger.begin_exclusive_commit(race.epoch, Some(&current)).await.unwrap();
    });
}

#[test]
fn nobody_is_evicted_for_capacity_that_another_commit_has_since_taken() {
    let race = Race::new(&[
        node("n", "gpu: 2"),
        pod("low", "gpu: 1").on("n"),
        pod("urgent", "gpu: 2").priority(5),
        pod("small", "gpu: 1"),
    ]);
    let evicts = race.plan(&[&[0]]);
    let takes_the_free_card = race.plan(&[&[1]]);
    assert_eq!([&takes_the_free_card, &evicts].map(|plan| race.commit(plan)[0]), [true, false]);
    assert!(race.cluster.pods().evicted().is_empty());
}

#[test]
fn a_gang_that_loses_a_race_leaves_nothing_and_spares_its_batch() {
    let race = Race::new(&[
        node("n", "gpu: 3, cpu: 1"),
        pod("rival", "gpu: 1"),
        pod("g-0", "gpu: 1"),
        pod("g-1", "gpu: 2"),
        pod("bystander", "cpu: 1"),
    ]);
    let slow = race.plan(&[&[1, 2], &[3]]);
    let quick = race.plan(&[&[0]]);
    assert_eq!(race.commit(&quick), [true]);
    assert_eq!(race.commit(&slow), [false, true]);
    assert_eq!(race.cluster.pods().running(), ["bystander", "rival"]);
    assert_eq!(race.commit(&slow), [false, false]);
    race.cluster.assert_audit_is_clean();
}

#[test]
fn work_from_an_earlier_epoch_is_discarded() {
    let mut race =
        Race::new(&[node("n", "gpu: 2"), pod("stalled", "gpu: 1"), pod("later", "gpu: 1")]);
    let first_epoch = race.epoch;
    let stalled = race.plan(&[&[0]]);
    race.new_epoch();
    race.epoch = race.new_epoch();

    // The card is still free, so only the epoch can stop this.
    let late = race.cluster.runtime.block_on(race.ledger.commit(first_epoch, &stalled));
    assert!(matches!(late, Err(Error::Deposed)));
    assert!(race.cluster.pods().running().is_empty());
    assert_eq!(race.commit(&race.plan(&[&[1]])), [true]);

    race.resume();
    let pods = race.cluster.until_running(&["later", "stalled"]);
    assert_ne!(pods.devices("later"), pods.devices("stalled"));
}

#[test]
fn a_pod_recreated_under_its_name_is_a_new_pod() {
    let race = Race::new(&[node("n", "gpu: 1"), pod("web-0", "gpu: 1")]);
    let for_old_pod = race.plan(&[&[0]]);
    race.cluster.run("delete pod web-0").ok();
    race.cluster.apply(&[pod("web-0", "gpu: 1")]);
    assert_eq!(race.commit(&for_old_pod), [false]);

    race.resume();
    let pods = race.cluster.until_running(&["web-0"]);
    assert_ne!(pods.get("web-0")["metadata"]["uid"], race.pods[0].uid.0.to_string());
    race.cluster.assert_audit_is_clean();
}

#[test]
fn the_same_apply_from_several_clients_creates_each_object_once() {
    let cluster = Cluster::start();
    let objects = [
        vec![node("n", "cpu: 1"), job("j", "parallelism: 3", pod("t", "")).in_queue("default")],
        pods("p", 50, |name| pod(name, "")),
    ]
    .concat();
    let outputs: String = std::thread::scope(|scope| {
        let clients: Vec<_> =
            (0..4).map(|_| scope.spawn(|| cluster.apply(&objects).stdout)).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    });
    assert_eq!(outputs.matches("pods created").count(), 1, "{outputs}");
    assert_eq!((cluster.settled().running().len(), &cluster.status()["nodes"]), (53, &1.into()));
    cluster.assert_audit_is_clean();
}

#[test]
fn a_batch_that_was_given_up_on_cannot_commit_beside_its_repeat() {
    let cluster = Cluster::start();
    let epoch = || Epoch(cluster.value("SELECT epoch FROM leadership"));
    cluster.apply(&[node("n", "gpu: 2"), pod("first", "gpu: 1")]);
    cluster.until_running(&["first"]);
    let before = epoch();
    let frozen = cluster.signal("allocator-0", Signal::STOP);
    cluster.apply(&[pod("second", "gpu: 1")]);
    eventually("the leader has given up on its batch", || (epoch() != before).then_some(()));

    let ledger = cluster.ledger();
    let plan = Plan::default();
    assert!(matches!(cluster.runtime.block_on(ledger.commit(before, &plan)), Err(Error::Deposed)));
    send(frozen, Signal::CONT);
    cluster.until_running(&["first", "second"]);
}
