//! Clients that hurry, crowd or stall. No test here asks that anything be quick: only that nobody
//! is turned away too soon.

use std::io::{BufRead, BufReader};

use serde_json::json;

use super::client::Client;
use super::{CAP, cluster};
use crate::support::capped::Capped;
use crate::support::cluster::Cluster;
use crate::support::eventually;
use crate::support::objects::*;

/// Each one's status, and the seconds from when the first connected until it came.
fn answers(clients: &[Client]) -> Vec<(Option<u16>, u64)> {
    let answer = |client: &Client| (client.status(), clients[0].since.elapsed().as_secs());
    std::thread::scope(|scope| {
        let each: Vec<_> = clients.iter().map(|own| scope.spawn(move || answer(own))).collect();
        each.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn all_at_once(cluster: &Cluster, token: &str, count: usize, route: &str) -> Vec<Client> {
    let clients: Vec<_> = (0..count).map(|_| Client::connect(cluster)).collect();
    clients.into_iter().map(|own| own.ask(token, route, "")).collect()
}

#[track_caller]
fn assert_some_gave_up_after_twenty_seconds(answers: &[(Option<u16>, u64)]) {
    let turned_away = answers.iter().filter(|(status, _)| *status == Some(429));
    assert!(turned_away.map(|(_, seconds)| *seconds).min() >= Some(20), "{answers:?}");
}

#[test]
fn a_hundred_calls_are_taken_at_once_and_a_flood_is_not() {
    let cluster = Capped::start(CAP, &[]);
    let token = cluster.token("hasty --role viewer");
    assert_eq!(cluster.request_as(&token, "GET /v1/pods", "").status, 200);
    let clients = all_at_once(&cluster, &token, 500, "GET /v1/whoami");
    let taken = clients.iter().filter(|own| own.status().unwrap() != 429).count() as f64;
    let allowed = 100.0 + 100.0 * clients[0].since.elapsed().as_secs_f64();
    assert!((100.0..=allowed).contains(&taken), "{taken} of {allowed}");
}

#[test]
fn two_explanations_are_made_at_once_and_the_rest_wait_their_turn() {
    let cluster = cluster();
    cluster.apply(&[pod("p", "")]);
    cluster.settled();
    let route = "GET /v1/explain?namespace=default&name=p";
    let lock = cluster.hold("SET idle_in_transaction_session_timeout = 0; LOCK jobs");
    let (clients, mut most) = (all_at_once(&cluster, &cluster.admin(), 60, route), 0);
    let blocked = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
                   WHERE NOT granted AND application_name LIKE '%gateway%'";
    std::thread::scope(|scope| {
        let answered = scope.spawn(|| answers(&clients));
        eventually("all are answered", || {
            most = most.max(cluster.count(blocked));
            answered.is_finished().then_some(())
        });
        assert_some_gave_up_after_twenty_seconds(&answered.join().unwrap());
    });
    assert_eq!(most, 2);
    drop(lock);
    cluster.run("explain pod p").ok();
}

#[test]
fn clients_that_stall_are_dropped_and_others_go_on() {
    let cluster = cluster();
    let (admin, connect) = (cluster.admin(), || Client::connect(&cluster));
    let promising = |kind: &str| format!("content-type: {kind}\r\ncontent-length: 1000\r\n");
    let senders = [
        connect(),
        connect().say("GET /healthz HTTP/1.1\r\n"),
        connect()
            .ask(&admin, "POST /v1/apply", &promising("application/x-ndjson"))
            .say(&lines(&[pod("half", "")])),
        connect().ask(&admin, "POST /v1/tokens", &promising("application/json")),
        connect().ask("", "POST /login", &promising("application/x-www-form-urlencoded")),
    ];
    std::thread::scope(|scope| {
        scope.spawn(|| readers_that_stall_give_up_their_turns(&cluster));
        let (statuses, seconds): (Vec<_>, Vec<_>) = answers(&senders).into_iter().unzip();
        assert_eq!(statuses, [None, None, Some(408), Some(400), Some(400)]);
        assert!(seconds.iter().all(|own| *own >= 60), "{seconds:?}");
    });
    assert_eq!(cluster.count("SELECT count(*) FROM pods WHERE name = 'half'"), 0);
}

fn readers_that_stall_give_up_their_turns(cluster: &Cluster) {
    // More than the sockets between them hold.
    let main = container("main", "").with(json!({"args": ["x".repeat(1 << 20)]}));
    cluster.apply(&pods("big", 20, |name| pod(name, "").containers(std::slice::from_ref(&main))));
    let lists = || {
        let status = cluster.request_as(&cluster.admin(), "GET /v1/queues", "").status;
        (status == 200).then_some(())
    };

    let readers = all_at_once(cluster, &cluster.admin(), 11, "GET /v1/pods");
    let answered = answers(&readers);
    assert_eq!(answered.iter().filter(|(_, seconds)| *seconds < 15).count(), 5, "{answered:?}");
    assert_some_gave_up_after_twenty_seconds(&answered);
    drop(readers);

    let watchers = all_at_once(cluster, &cluster.admin(), 5, "GET /v1/watch/pods");
    for watcher in &watchers {
        let mut lines = BufReader::new(&watcher.socket).lines();
        assert!(lines.any(|line| line.unwrap().contains("ADDED")));
    }
    eventually("a list has its turn", lists);
    assert!(watchers[0].since.elapsed().as_secs() >= 15);
}
