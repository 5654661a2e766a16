//! The HTTP API's shape and limits.

use std::process::Command;

use serde_json::Value;

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{run, tools};

#[test]
fn pages_add_up_to_the_list() {
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "10000")]);
    let several = |make: fn(&str) -> Value| [pods("a/x", 3, make), pods("a-b/x", 2, make)].concat();
    let objects = [
        pods("n", 3, |name| node(name, "gpu: 12")),
        pods("q", 3, |name| queue(name, "")),
        pods("c", 4, |name| priority_class(name, 1)),
        vec![rule("wide", "")],
        pods("r", 3, |name| {
            reservation(
                name,
                "queue: q-0, start: '2099-01-01T00:00:00Z', duration: 1h, resources: {nvidia.com/gpu: 1}",
            )
        }),
        several(|name| pod(name, "gpu: 1")),
        several(|name| binding(name, "")),
        several(|name| object("v1", "Secret", name)),
        several(|name| object("v1", "ConfigMap", name)),
        several(|name| rule(name, "")),
        several(|name| job(name, "suspend: true", pod("t", ""))),
    ];
    cluster.apply(&objects.concat());
    cluster.settled();
    let get = |query: String| {
        cluster.request_as(&cluster.admin(), &format!("GET /v1/{query}"), "").json()
    };
    for kind in berth_api::Resource::ALL.map(|resource| resource.plural()) {
        let whole = get(kind.to_owned());
        let mut paged = Vec::new();
        let mut cursor = Some(String::new());
        while let Some(from) = cursor {
            let page = get(format!("{kind}?limit=2&continue={from}"));
            assert!((1..=2).contains(&page["items"].as_array().unwrap().len()), "{page}");
            paged.extend(page["items"].as_array().unwrap().clone());
            cursor = page["metadata"]["continue"].as_str().map(str::to_owned);
        }
        assert!(paged.len() > 2, "{kind}");
        assert_eq!(whole["items"], Value::from(paged), "{kind}");
    }
}

#[test]
fn a_repeated_call_is_answered_and_not_run_again() {
    let cluster = Cluster::start();
    let apply = |token: &str, name| {
        let headers = [
            ("authorization", &*format!("Bearer {token}")),
            ("idempotency-key", "0198c5a2-0000-7000-8000-000000000001"),
        ];
        cluster.request("POST /v1/apply", &headers, &lines(&[pod(name, "")])).json()["results"][0]
            .clone()
    };
    assert_eq!(apply(&cluster.admin(), "p"), "created");
    cluster.run("delete pod p").ok();
    assert_eq!(apply(&cluster.admin(), "p"), "created");
    assert!(cluster.pods().0.is_empty());

    apply(&cluster.token("other --role user -n default"), "theirs");
    assert_eq!(cluster.pods().0.len(), 1);
}

#[test]
fn every_error_has_one_shape() {
    let cluster = Cluster::start();
    let cases = [
        ("POST /v1/apply", "not json".to_owned(), 422),
        ("POST /v1/apply", "[".repeat(100_000), 422),
        ("POST /v1/apply", "x".repeat(4 << 20), 413),
        ("POST /v1/delete", "[1]".to_owned(), 422),
        ("POST /v1/delete", r#"{"kind": "Pod", "spec": {"#.to_owned(), 422),
        ("POST /v1/delete?force=perhaps", String::new(), 400),
        ("POST /v1/tokens", "{".to_owned(), 400),
        ("POST /v1/tokens", r#"{"name": "x", "role": "king"}"#.to_owned(), 422),
        ("POST /v1/tokens", " ".repeat(66_000), 413),
        ("GET /v1/pods?name=%00", String::new(), 400),
        ("GET /v1/pods?limit=0", String::new(), 400),
        ("GET /v1/pods?continue=nonsense", String::new(), 400),
        ("GET /v1/pods?labelSelector=a", String::new(), 400),
        ("GET /v1/%ff", String::new(), 400),
        ("GET /v1/bananas", String::new(), 404),
        ("GET /nowhere", String::new(), 404),
        ("DELETE /v1/status", String::new(), 405),
    ];
    for (route, body, status) in cases {
        let reply = cluster.request_as(&cluster.admin(), route, &body);
        assert!(
            reply.status == status && reply.json()["message"].is_string(),
            "{route}: {reply:?}"
        );
    }
    assert_eq!(
        cluster
            .request_as(&cluster.admin(), "POST /v1/apply", &format!("{:#}", pod("pretty", "")))
            .status,
        200
    );
}

#[test]
fn too_many_calls_are_turned_away_without_harm_to_others() {
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "3")]);
    let is_slowed = |token: &dyn Fn(u32) -> String| {
        (0..200).any(|n| cluster.request_as(&token(n), "GET /v1/status", "").status == 429)
    };
    let busy = cluster.token("busy --role viewer");
    let calm = cluster.token("calm --role viewer");
    cluster.run_as(&calm, "status", &[]).ok();
    assert!(is_slowed(&|_| busy.clone()));
    assert!(is_slowed(&|n| format!("unknown-{n}")));
    assert_eq!(cluster.request_as(&calm, "GET /v1/status", "").status, 200);
    cluster.run_as(&busy, "status", &[]).ok();
}

#[test]
#[ignore = "it takes minutes; scripts/test-long runs it"]
fn schemathesis_finds_no_server_error_and_no_answer_off_the_document() {
    let Some(schemathesis) = tools::find("schemathesis") else { return };
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "10000")]);
    cluster.apply_text(&cluster.run("example").ok().stdout).ok();
    let config = cluster.scratch().join("schemathesis.toml");
    // A watch would otherwise last for as long as it was asked to.
    let text = format!(
        "headers = {{ Authorization = 'Bearer {}' }}
         [[operations]]
         include-path = '/v1/watch/{{resource}}'
         parameters = {{ timeoutSeconds = 1 }}
         generation = {{ max-examples = 5 }}
         phases = {{ coverage = {{ enabled = false }} }}
         # It cannot write lines of JSON.
         [[operations]]
         include-path = '/v1/agents/{{node}}/output'
         enabled = false",
        cluster.admin()
    );
    std::fs::write(&config, text).unwrap();
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    let mut command = Command::new(schemathesis);
    command
        .current_dir(cluster.scratch())
        .env("NO_PROXY", "127.0.0.1")
        .arg("--config-file")
        .arg(config);
    command.args([
        "run",
        &format!("{}/openapi.json", cluster.variable("BERTH_SERVER")),
        "--checks",
        checks,
    ]);
    let output = run(
        command.args([
            "--phases",
            "examples,coverage,fuzzing",
            "--max-examples",
            "50",
            "--seed",
            "1",
            "--no-color",
        ]),
        "",
    );
    assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
    cluster.assert_audit_is_clean();
}

#[test]
fn the_docs_list_every_subject_and_its_answer() {
    let docs = std::fs::read_to_string(tools::project_file("docs/api.md")).unwrap();
    for (subject, answer) in berth_bus::SUBJECTS {
        let row = docs.lines().find(|line| line.starts_with(&format!("| `{subject}`")));
        assert!(row.is_some_and(|row| row.contains(answer)), "{subject}");
    }
}
