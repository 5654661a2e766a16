//! How large one request may be, and how many the gateway takes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_bus::pb;
use rustix::process::Signal;
use serde_json::json;

use super::client::Client;
use super::{cluster, padded};
use crate::support::cluster::send;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

#[test]
fn bodies_pages_and_watches_have_their_limits() {
    let cluster = cluster();
    let admin = cluster.admin();
    let status = |route: &str, body: &str| cluster.request_as(&admin, route, body).status;
    let token = r#"{"name": "x", "role": "viewer"}"#;
    let spaced = |bytes: usize| " ".repeat(bytes - token.len()) + token;
    assert_eq!(status("POST /v1/tokens", &spaced((64 << 10) + 1)), 413);
    assert!(status("POST /v1/tokens", &spaced(64 << 10)) < 300);
    for (route, bytes, if_read) in
        [("POST /v1/resources/nodes", 512 << 10, 200), ("POST /v1/agents/n/report", 1_000_000, 410)]
    {
        let answers =
            [bytes, bytes + 1].map(|bytes| status(route, &(" ".repeat(bytes - 2) + "{}")));
        assert_eq!(answers, [if_read, 413], "{route}");
    }
    let output = format!("POST /v1/agents/n/output?run={}-0&start=0", uuid::Uuid::nil());
    let piece =
        |bytes: usize| lines(&[padded(bytes - 1, |data| json!({"container": "", "data": data}))]);
    assert_eq!([1_000_000, 1_000_001].map(|bytes| status(&output, &piece(bytes))), [200, 413]);
    let form = |bytes: usize| {
        let kind = ("content-type", "application/x-www-form-urlencoded");
        let given = format!("token={admin}&rest=");
        cluster.request("POST /login", &[kind], &("&".repeat(bytes - given.len()) + &given)).status
    };
    assert_eq!([2 << 20, (2 << 20) + 1].map(form), [303, 413]);
    let too_long = format!("content-length: {}\r\n", (512 << 20) + 1);
    assert_eq!(
        Client::connect(&cluster).request(&admin, "POST /v1/apply", &too_long).status(),
        Some(413)
    );
    assert_eq!(
        [5000, 5001].map(|size| status(&format!("GET /v1/pods?limit={size}"), "")),
        [200, 400]
    );

    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let url = cluster.variable("BERTH_SERVER") + "/v1/watch/pods";
    let watch = || agent.get(&url).header("authorization", format!("Bearer {admin}")).call();
    let mut open: Vec<_> = (0..64).map(|_| watch().unwrap()).collect();
    assert!(matches!(watch(), Err(ureq::Error::StatusCode(429))));
    open.pop();
    eventually("its place is free again", || watch().ok());
}

#[test]
fn a_dry_run_has_its_limit() {
    let cluster = cluster();
    let dry_run = |count| {
        cluster.run_as(
            &cluster.admin(),
            "apply --dry-run -f -",
            &pods("p", count, |name| pod(name, "")),
        )
    };
    dry_run(20_001).refused(&["at most 20000 objects"]);
    assert_mentions(&dry_run(20_000).ok().stdout, &["Of 20000 new pods"]);
}

#[test]
fn namespaces_past_their_limit_are_refused_with_the_pod_before_them() {
    let cluster = cluster();
    let apply = |count| {
        let namespaces = pods("n", count, |name| object("v1", "Namespace", name));
        cluster.apply_text(&(lines(&[pod("p", "")]) + &lines(&namespaces)))
    };
    apply(20_001).refused(&["at most 20000 namespaces"]);
    assert_eq!(cluster.count("SELECT count(*) FROM pods"), 0);
    apply(20_000).ok();
    assert_eq!(cluster.count("SELECT count(*) FROM pods"), 1);
}

#[test]
fn writes_that_pile_up_are_turned_away_and_none_is_half_done() {
    let cluster = cluster();
    let admin = cluster.admin();
    let frozen = cluster.signal("queue-binding", Signal::STOP);
    let apply = |at: usize| {
        let objects = lines(&[pod(&format!("p-{at}"), "")]);
        cluster.request_as(&admin, "POST /v1/apply", &objects)
    };
    let replies = Mutex::new(Vec::new());
    let is_full = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let mut numbers = 0..1000;
        eventually("one is turned away", || {
            let at = numbers.next().unwrap();
            let apply = &apply;
            let replies = &replies;
            let is_full = &is_full;
            scope.spawn(move || {
                let reply = apply(at);
                is_full.fetch_or(reply.status == 429, Ordering::Relaxed);
                replies.lock().unwrap().push((format!("p-{at}"), reply));
            });
            is_full.load(Ordering::Relaxed).then_some(())
        });
        send(frozen, Signal::CONT);
    });
    let pods = cluster.pods();
    let replies = replies.into_inner().unwrap();
    assert!(replies.iter().filter(|(_, reply)| reply.status != 429).count() >= 128);
    for (name, reply) in replies {
        let is_stored = pods.in_phase("Pending").contains(&name.as_str());
        if reply.status == 429 {
            assert_mentions(&reply.body, &["128 writes", "try again"]);
            assert_eq!((reply.header("retry-after"), is_stored), ("1", false));
        }
        assert!(reply.status != 200 || is_stored, "{name}");
    }
}

#[test]
fn annotations_over_the_bus_have_a_limit_for_one_call_and_one_for_all() {
    let cluster = cluster();
    cluster.apply(&[pod("p", "")]);
    let annotate = |key: &str, bytes: usize| {
        let set = [(key.to_owned(), "x".repeat(bytes))].into_iter().collect();
        let request = pb::AnnotatePod { name: "p".into(), set, ..Default::default() };
        cluster.call(request).err().map(|error| error.to_string()).unwrap_or_default()
    };
    assert_mentions(&annotate("a", (256 << 10) + 1), &["at most 262144 bytes"]);
    for (key, bytes) in [("a", 256 << 10), ("b", 256 << 10), ("c", 256 << 10), ("d", 0)] {
        assert_eq!(annotate(key, bytes), "");
    }
    let left = (1 << 20) - cluster.count("SELECT octet_length(annotations)::bigint FROM pods");
    assert_mentions(&annotate("d", left as usize + 1), &["1048576 bytes in all"]);
    assert_eq!(cluster.pods().annotation("p", "d"), Some(""));
    assert_eq!(annotate("d", left as usize), "");
}
