//! Clients that hurry, crowd or stall. No test here asks that anything be quick: only that nobody
//! is turned away too soon.

use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::net::{Shutdown, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;

use super::client::Client;
use super::{CAP, cluster};
use crate::support::capped::Capped;
use crate::support::cluster::{Cluster, Spawned};
use crate::support::objects::*;
use crate::support::{eventually, http, tools, wrapped};

/// Each client's status, and the seconds from the first client's connection until that status.
fn answers(clients: &[Client]) -> Vec<(Option<u16>, u64)> {
    let answer = |client: &Client| (client.status(), clients[0].since.elapsed().as_secs());
    std::thread::scope(|scope| {
        let each: Vec<_> =
            clients.iter().map(|client| scope.spawn(move || answer(client))).collect();
        each.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn all_at_once(cluster: &Cluster, token: &str, count: usize, route: &str) -> Vec<Client> {
    let clients: Vec<_> = (0..count).map(|_| Client::connect(cluster)).collect();
    clients.into_iter().map(|client| client.request(token, route, "")).collect()
}

/// The gateway's queries that wait for a lock.
const BLOCKED: &str = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
                       WHERE NOT granted AND application_name LIKE '%gateway%'";

/// Of `count` calls at once: their [`answers`], and the most that were [`BLOCKED`] meanwhile.
fn answers_and_most_blocked(
    cluster: &Cluster,
    route: &str,
    count: usize,
) -> (Vec<(Option<u16>, u64)>, i64) {
    let clients = all_at_once(cluster, &cluster.admin(), count, route);
    let mut most = 0;
    std::thread::scope(|scope| {
        let answered = scope.spawn(|| answers(&clients));
        eventually("all are answered", || {
            most = most.max(cluster.count(BLOCKED));
            answered.is_finished().then_some(())
        });
        (answered.join().unwrap(), most)
    })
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
    let taken = clients.iter().filter(|client| client.status().unwrap() != 429).count() as f64;
    let allowed = 100.0 + 100.0 * clients[0].since.elapsed().as_secs_f64();
    assert!((100.0..=allowed).contains(&taken), "{taken} of {allowed}");
}

#[test]
fn two_explanations_are_made_at_once_and_the_rest_wait_their_turn() {
    let cluster = cluster();
    cluster.apply(&[pod("p", "")]);
    cluster.settled();
    let route = "GET /v1/explain?namespace=default&name=p";
    let lock =
        cluster.open_transaction("SET idle_in_transaction_session_timeout = 0; LOCK devices");
    let (answered, most) = answers_and_most_blocked(&cluster, route, 60);
    assert_some_gave_up_after_twenty_seconds(&answered);
    assert_eq!(most, 2);
    drop(lock);
    cluster.run("explain pod p").ok();
}

#[test]
fn clients_that_stall_are_dropped_and_others_go_on() {
    let cluster = cluster();
    let admin = cluster.admin();
    let connect = || Client::connect(&cluster);
    let promising = |kind: &str| format!("content-type: {kind}\r\ncontent-length: 1000\r\n");
    let senders = [
        connect(),
        connect().send("GET /healthz HTTP/1.1\r\n"),
        connect()
            .request(&admin, "POST /v1/apply", &promising("application/x-ndjson"))
            .send(&lines(&[pod("half", "")])),
        connect().request(&admin, "POST /v1/tokens", &promising("application/json")),
        connect().request("", "POST /login", &promising("application/x-www-form-urlencoded")),
    ];
    std::thread::scope(|scope| {
        scope.spawn(|| readers_that_stall_give_up_their_turns(&cluster));
        let (statuses, seconds): (Vec<_>, Vec<_>) = answers(&senders).into_iter().unzip();
        assert_eq!(statuses, [None, None, Some(408), Some(400), Some(400)]);
        assert!(seconds.iter().all(|waited| *waited >= 60), "{seconds:?}");
    });
    assert_eq!(cluster.count("SELECT count(*) FROM pods WHERE name = 'half'"), 0);
}

/// More than the sockets between a gateway and a reader can buffer.
fn large_pods() -> Vec<serde_json::Value> {
    let main = container("main", "").with(json!({"args": ["x".repeat(1 << 20)]}));
    pods("big", 20, |name| pod(name, "").containers(std::slice::from_ref(&main)))
}

fn readers_that_stall_give_up_their_turns(cluster: &Cluster) {
    cluster.apply(&large_pods());
    let readers = all_at_once(cluster, &cluster.admin(), 5, "GET /v1/pods");
    let answered = answers(&readers);
    assert_eq!(answered.iter().filter(|(_, seconds)| *seconds < 15).count(), 2, "{answered:?}");
    drop(readers);

    let watchers = all_at_once(cluster, &cluster.admin(), 2, "GET /v1/watch/pods");
    for watcher in &watchers {
        let mut lines = BufReader::new(&watcher.socket).lines();
        assert!(lines.any(|line| line.unwrap().contains("ADDED")));
    }
    eventually("a long list has its turn", || {
        (all_at_once(cluster, &cluster.admin(), 1, "GET /v1/pods")[0].status() == Some(200))
            .then_some(())
    });
    assert!(watchers[0].since.elapsed().as_secs() >= 15);
}

#[test]
fn slow_readers_keep_nobody_else_from_a_list() {
    let cluster = cluster();
    cluster.apply(&large_pods());
    let slow = cluster.token("slow --role viewer");
    let other = cluster.token("other --role viewer");
    let readers = all_at_once(&cluster, &slow, 8, "GET /v1/pods");
    let is_over = AtomicBool::new(false);
    let started = AtomicUsize::new(0);
    let read_slowly = |reader: &Client| {
        let mut bytes = vec![0; 64 << 10];
        started.fetch_add(usize::from(reader.status() == Some(200)), Ordering::Relaxed);
        while !is_over.load(Ordering::Relaxed)
            && (&reader.socket).read(&mut bytes).is_ok_and(|read| read > 0)
        {
            std::thread::sleep(Duration::from_millis(200));
        }
    };
    let statuses = std::thread::scope(|scope| {
        for reader in &readers {
            scope.spawn(|| read_slowly(reader));
        }
        eventually("they are reading", || (started.load(Ordering::Relaxed) >= 2).then_some(()));
        let asked = [
            (&other, "GET /v1/pods"),
            (&other, "GET /v1/nodes"),
            (&slow, "GET /v1/pods?name=big-0"),
        ];
        let statuses = asked
            .map(|(token, route)| Client::connect(&cluster).request(token, route, "").status());
        is_over.store(true, Ordering::Relaxed);
        for reader in &readers {
            reader.socket.shutdown(Shutdown::Both).ok();
        }
        statuses
    });
    assert_eq!(statuses, [Some(200); 3]);
}

/// Reading the list to its end would keep one of the gateway's few connections, outside of any turn.
#[test]
fn a_list_that_is_broken_off_is_not_read_to_its_end() {
    let cluster = cluster();
    cluster.apply(&large_pods());
    let reader = Client::connect(&cluster).request(&cluster.admin(), "GET /v1/pods", "");
    assert_eq!(reader.status(), Some(200));
    let sender = "SELECT coalesce(max(pid), 0)::bigint FROM pg_stat_activity
                  WHERE application_name LIKE '%gateway%' AND wait_event = 'ClientWrite'";
    let pid = eventually("the list waits for its reader", || {
        Some(cluster.count(sender)).filter(|pid| *pid > 0)
    });

    drop(reader);

    let session = format!("SELECT count(*) FROM pg_stat_activity WHERE pid = {pid}");
    let is_sending = || cluster.count(&format!("{session} AND state = 'active'")) > 0;
    eventually("the query ends", || (!is_sending()).then_some(()));
    assert_eq!(cluster.count(&session), 0);
}

#[test]
fn hanging_up_gains_no_further_turn() {
    let cluster = cluster();
    cluster.apply(&[pod("p", "")]);
    cluster.settled();
    let reads = [
        ("GET /v1/explain?namespace=default&name=p", "devices"),
        ("GET /v1/audit", "devices"),
        ("GET /v1/devices", "devices"),
        ("GET /v1/usage", "claims"),
    ];
    for (route, table) in reads {
        let _lock = cluster.open_transaction(&format!(
            "SET idle_in_transaction_session_timeout = 0; LOCK {table}"
        ));
        let hasty = all_at_once(&cluster, &cluster.admin(), 2, route);
        eventually("both have begun", || (cluster.count(BLOCKED) >= 2).then_some(()));
        drop(hasty);
        let (_, most) = answers_and_most_blocked(&cluster, route, 2);
        assert_eq!(most, 2, "{route}");
    }
}

#[test]
fn a_gateway_takes_more_connections_than_the_usual_soft_limit_on_files() {
    let cluster = cluster();
    let serve = cluster.command("serve gateway");
    let address = format!("127.0.0.1:{}", tools::free_port());
    let mut command = wrapped(&["prlimit", "--nofile=128:"], &serve);
    let _gateway =
        Spawned(command.env("BERTH_LISTEN", &address).stderr(Stdio::null()).spawn().unwrap());
    let is_healthy =
        || http::get(&format!("http://{address}/healthz")).filter(|reply| reply.status == 200);
    eventually("it listens", is_healthy);
    let idle = Vec::from_iter((0..200).map(|_| TcpStream::connect(&address).unwrap()));
    assert!(is_healthy().is_some());
    // No idle connection was dropped to admit the new one.
    idle[0].set_nonblocking(true).unwrap();
    assert_eq!(idle[0].peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}
