//! The gateway's token and limits.

use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::run;

/// The status and the body.
fn request(cluster: &Cluster, route: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
    let (method, path) = route.split_once(' ').unwrap();
    let agent: ureq::Agent =
        ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let request =
        ureq::http::Request::builder().method(method).uri(cluster.variable("BERTH_SERVER") + path);
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let response = if method == "GET" {
        agent.run(request.body(()).unwrap())
    } else {
        agent.run(request.body(body).unwrap())
    };
    let mut response = response.unwrap();
    (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
}

fn bearer(cluster: &Cluster) -> String {
    format!("Bearer {}", cluster.variable("BERTH_TOKEN"))
}

#[test]
fn every_route_needs_the_token_which_is_kept_secret() {
    let cluster = Cluster::start();
    for route in [
        "GET /v1/pods",
        "GET /v1/status",
        "GET /v1/audit",
        "POST /v1/audit",
        "POST /v1/apply",
        "POST /v1/delete",
    ] {
        assert_eq!(request(&cluster, route, &[], "").0, 401, "{route}");
        assert_eq!(
            request(&cluster, route, &[("authorization", "Bearer wrong")], "").0,
            401,
            "{route}"
        );
        assert_eq!(
            request(&cluster, route, &[("authorization", &bearer(&cluster))], "").0,
            200,
            "{route}"
        );
    }
    assert_eq!(request(&cluster, "GET /healthz", &[], "").0, 200);
    run(cluster.command("get pods").env("BERTH_TOKEN", "wrong"), "")
        .refused(&["token is not valid"]);

    let password = |name| cluster.variable(name).split([':', '@']).nth(2).unwrap().to_owned();
    let secrets = [
        cluster.variable("BERTH_TOKEN"),
        password("BERTH_DATABASE_URL"),
        password("BERTH_NATS_URL"),
    ];
    for name in cluster.processes() {
        for path in [
            cluster.dir().join(format!("log/{name}.log")),
            format!("/proc/{}/cmdline", cluster.pid(&name)).into(),
        ] {
            let text = std::fs::read_to_string(&path).unwrap();
            assert!(!secrets.iter().any(|secret| text.contains(secret)), "{}", path.display());
        }
    }
    cluster.sql(&format!(
        "DO $$ BEGIN ASSERT (SELECT sha256 FROM tokens) = sha256('{}'); END $$",
        secrets[0]
    ));
    for (name, secret) in [("BERTH_DATABASE_URL", &secrets[1]), ("BERTH_NATS_URL", &secrets[2])] {
        let ran = run(
            cluster
                .command("serve allocator")
                .env(name, cluster.variable(name).replace(secret, "not-the-password")),
            "",
        );
        assert!(!ran.stderr.contains("not-the-password"));
        ran.refused(&["connecting to"]);
    }
}

#[test]
fn a_repeated_call_is_answered_and_not_run_again() {
    let cluster = Cluster::start();
    let headers = [
        ("authorization", &*bearer(&cluster)),
        ("idempotency-key", "0198c5a2-0000-7000-8000-000000000001"),
    ];
    let apply = || {
        serde_json::from_str::<Value>(
            &request(&cluster, "POST /v1/apply", &headers, &lines(&[pod("p", "")])).1,
        )
        .unwrap()
    };
    assert_eq!(apply()["results"][0], "created");
    cluster.run("delete pod p").ok();
    assert_eq!(apply()["results"][0], "created");
    assert!(cluster.pods().0.is_empty());
}

#[test]
fn bad_requests_are_turned_away() {
    let cluster = Cluster::start();
    let headers = [("authorization", &*bearer(&cluster))];
    let answer = |route, body: &str| request(&cluster, route, &headers, body).0;
    assert_eq!(answer("POST /v1/apply", "not json"), 422);
    assert_eq!(answer("POST /v1/apply", &"[".repeat(100_000)), 422);
    assert_eq!(answer("POST /v1/apply", &"x".repeat(4 << 20)), 413);
    assert_eq!(answer("GET /v1/pods?name=%00", ""), 400);
    assert_eq!(answer("GET /v1/bananas", ""), 404);
}

#[test]
fn too_many_calls_are_turned_away_and_the_command_line_waits() {
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "3")]);
    let headers = [("authorization", &*bearer(&cluster))];
    assert!((0..200).any(|_| request(&cluster, "GET /v1/status", &headers, "").0 == 429));
    cluster.run("status").ok();
}
