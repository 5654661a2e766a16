//! Tokens, and what each role may do.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::collector::Collector;
use crate::support::objects::*;
use crate::support::{assert_mentions, berth, eventually, run};

const PROTECTED: &str = "pod.initializer.kube-valet.io/protected";

/// The roles that may: Administrator, User, Viewer and Node; `-` for anyone at all.
const ROUTES: [(&str, &str); 62] = [
    ("GET /v1/job-records", "AUV"),
    ("POST /v1/job-edits", "AU"),
    ("POST /v1/job-steps", ""),
    ("POST /v1/workloads", "AU"),
    ("GET /v1/workloads", "AUV"),
    ("GET /v1/workloads/{namespace}/{name}", "AUV"),
    ("POST /v1/workloads/{action}", "AU"),
    ("POST /v1/attachments", "AU"),
    ("GET /v1/results/{namespace}/{name}", "AU"),
    ("DELETE /v1/results/{namespace}/{name}", "AU"),
    ("GET /v1/streams/{namespace}/{name}", "A"),
    ("GET /v1/join-stream", "-"),
    ("GET /v1/agents/{node}/inputs", "AN"),
    ("GET /v1/agents/{node}/attachment", "AN"),
    ("POST /v1/agents/{node}/result", "AN"),
    ("POST /v1/apply", "AU"),
    ("POST /v1/delete", "AU"),
    ("GET /v1/{resource}", "AUV"),
    ("GET /v1/watch/{resource}", "AUV"),
    ("GET /v1/status", "AUVN"),
    ("GET /v1/whoami", "AUVN"),
    ("POST /v1/sign-in-links", "AUV"),
    ("GET /v1/audit", "AV"),
    ("POST /v1/audit", "A"),
    ("GET /v1/explain", "AUV"),
    ("GET /v1/defrag", "AUV"),
    ("GET /v1/usage", "AUV"),
    ("GET /v1/snapshot", "AV"),
    ("GET /v1/targets", "AV"),
    ("GET /metrics", "AV"),
    ("GET /v1/tokens", "A"),
    ("POST /v1/tokens", "A"),
    ("DELETE /v1/tokens/{name}", "A"),
    ("POST /v1/resumed-tokens", "A"),
    ("GET /v1/address", "AUVN"),
    ("POST /v1/address", "A"),
    ("POST /v1/device-logins", "-"),
    ("POST /v1/device-logins/polls", "-"),
    ("GET /v1/logs/{namespace}/{name}", "AUV"),
    ("POST /v1/interrupt/{namespace}/{name}", "AU"),
    ("GET /v1/top", "AUV"),
    ("POST /v1/nodes/{name}/{action}", "A"),
    ("POST /v1/queues/{name}/{action}", "A"),
    ("POST /v1/agents/{node}/report", "AN"),
    ("GET /v1/agents/{node}/orders", "AN"),
    ("POST /v1/agents/{node}/output", "AN"),
    ("POST /v1/resources/add-node", "A"),
    ("POST /v1/resources/remove-node", "A"),
    ("POST /v1/resources/deploy-capacity", "AUV"),
    ("POST /v1/resources/allocate", "A"),
    ("POST /v1/resources/roll-back-allocation", "A"),
    ("POST /v1/resources/resize", "AU"),
    ("POST /v1/resources/roll-back-resize", "AU"),
    ("POST /v1/resources/remap", "AV"),
    ("POST /v1/resources/set-capacity", "A"),
    ("POST /v1/resources/set-usage", "A"),
    ("POST /v1/resources/nodes", "AV"),
    ("POST /v1/resources/most-idle-node", "AUV"),
    ("POST /v1/resources/metrics-description", "AV"),
    ("POST /v1/resources/metrics", "AV"),
    ("GET /healthz", "-"),
    ("GET /readyz", "-"),
];

fn names(objects: &[Value]) -> Vec<&str> {
    objects.iter().map(|object| object["metadata"]["name"].as_str().unwrap()).collect()
}

fn resource_request(operation: &str) -> Value {
    match operation {
        "add-node" | "remove-node" => json!({"name": "added"}),
        "deploy-capacity" => json!({"pod": pod("ml/p", "")}),
        "allocate" => json!({"name": "a", "node": "plain", "count": 1, "pod": pod("p", "")}),
        "roll-back-allocation" => json!({"name": "a"}),
        "resize" => json!({"namespace": "ml", "name": "runs", "resources": {"cpu": "1"}}),
        "roll-back-resize" => json!({"namespace": "ml", "name": "runs"}),
        "remap" => json!({"node": "plain"}),
        "set-capacity" | "set-usage" => json!({"node": "plain", "resources": {"cpu": "4"}}),
        _ => json!({}),
    }
}

#[test]
fn every_route_admits_just_its_roles() {
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "10000")]);
    let document = cluster.request("GET /openapi.json", &[], "").json();
    let documented = document["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
        methods
            .as_object()
            .unwrap()
            .keys()
            .map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    assert_eq!(
        documented.collect::<BTreeSet<_>>(),
        ROUTES.map(|(route, _)| route.to_owned()).into()
    );

    let revoked = cluster.token("revoked --role administrator");
    cluster.run("token revoke revoked").ok();
    let expired = cluster.token("expired --role administrator --expires 1s");
    eventually("it expires", || {
        (cluster.request_as(&expired, "GET /v1/status", "").status == 401).then_some(())
    });
    let callers = [
        ('A', cluster.token("a --role administrator")),
        ('U', cluster.token("u --role user -n ml")),
        ('V', cluster.token("v --role viewer")),
        ('N', cluster.token("n --role node --node n1")),
    ];

    cluster.apply(&[pod("ml/kept", "gpu: 1"), node("n1", "cpu: 1")]);
    cluster.apply(&[node("plain", "cpu: 4"), pod("ml/runs", "cpu: 2").on("plain")]);
    let process = uuid::Uuid::now_v7();
    for (pattern, roles) in ROUTES {
        if pattern.contains("device-logins") {
            let headers = [("content-type", "application/json")];
            assert_eq!(cluster.request(pattern, &headers, r#"{"grant": ""}"#).status, 404);
            continue;
        }
        if pattern.contains("join-stream") {
            let upgrade = [
                ("connection", "upgrade"),
                ("upgrade", "websocket"),
                ("sec-websocket-version", "13"),
                ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
                ("authorization", "Bearer guess"),
            ];
            assert_eq!(cluster.request(pattern, &upgrade, "").status, 404);
            continue;
        }
        // Most of these get past the check of their role, and find no result, no agent or no run.
        let admitted = match pattern {
            "GET /v1/results/{namespace}/{name}" => 404,
            "GET /v1/streams/{namespace}/{name}" => 409,
            "GET /v1/agents/{node}/inputs"
            | "GET /v1/agents/{node}/attachment"
            | "POST /v1/agents/{node}/result" => 422,
            "POST /v1/job-edits" => 204,
            _ => 200,
        };
        let kinds = document["components"]["schemas"]["Resource"]["enum"].as_array().unwrap();
        let kinds = kinds
            .iter()
            .map(|kind| kind.as_str().unwrap())
            .take(if pattern.contains("{resource}") { 99 } else { 1 });
        for kind in kinds.filter(|kind| !(pattern.contains("watch") && *kind == "changes")) {
            let route = pattern.replace("watch/{resource}", "watch/{resource}?timeoutSeconds=1");
            let route = route
                .replace("{namespace}/{name}", "ml/kept")
                .replace("queues/{name}/{action}", "queues/default/resume")
                .replace("{name}/{action}", "n1/uncordon");
            let route = route
                .replace("{node}", "n1")
                .replace("orders", &format!("orders?process={process}"));
            let route = route.replace("output", &format!("output?run={process}-0&start=0"));
            let route = match route.rsplit('/').next() {
                Some("inputs" | "result") => format!("{route}?run={process}-0"),
                Some("attachment") => format!("{route}?run={process}-0&kind=input"),
                _ => route.replace("workloads/{action}", "workloads/release"),
            };
            let route = route.replace("{resource}", kind).replace("{name}", "revoked");
            let route = route.replace("explain", "explain?namespace=ml&name=kept");
            let body = match pattern {
                "POST /v1/tokens" => json!({"name": "made", "role": "viewer"}),
                "POST /v1/address" => json!({}),
                "POST /v1/workloads" => {
                    json!({"namespace": "ml", "command": ["true"], "hold": true})
                }
                "POST /v1/workloads/{action}" | "POST /v1/job-edits" => {
                    json!({"namespace": "ml", "names": []})
                }
                "POST /v1/job-steps" => json!({"steps": []}),
                "POST /v1/agents/{node}/report" => {
                    json!({"process": process, "machine": "m", "facts": {"architecture": "amd64"}})
                }
                "POST /v1/agents/{node}/output" => json!({"container": "main", "data": ""}),
                _ => pattern
                    .strip_prefix("POST /v1/resources/")
                    .map_or(pod("ml/p", "gpu: 1"), resource_request),
            };
            let is_for_nodes =
                pattern.contains("{resource}") && ["nodes", "devices", "pods"].contains(&kind);
            std::thread::scope(|scope| {
                let cluster = &cluster;
                let route = &route;
                let body = &body;
                for (role, token) in &callers {
                    let may =
                        roles == "-" || roles.contains(*role) || (*role == 'N' && is_for_nodes);
                    scope.spawn(move || {
                        let reply = cluster.request_as(token, route, &format!("{body}\n"));
                        assert_eq!(
                            reply.status,
                            if may { admitted } else { 403 },
                            "{role}: {route}: {reply:?}"
                        );
                    });
                }
            });
            let strangers =
                [&revoked, &expired, "wrong"].map(|token| cluster.request_as(token, &route, ""));
            for reply in strangers.into_iter().chain([cluster.request(&route, &[], "")]) {
                assert_eq!(
                    reply.status,
                    if roles == "-" { 200 } else { 401 },
                    "{route}: {reply:?}"
                );
            }
        }
    }
}

#[test]
fn a_token_sees_only_its_own_namespaces_or_node() {
    let cluster = Cluster::start();
    let on = |name, node: &str| pod(name, "milli: 100").spec(&format!("nodeName: {node}"));
    cluster.apply(&[
        node("n1", "gpu: 1"),
        node("n2", "gpu: 1"),
        on("ml/mine", "n1"),
        on("hr/private", "n1"),
        on("hr/private-2", "n2"),
        binding("hr/private", ""),
        job("hr/private-job", "suspend: true", pod("t", "")),
        rule("hr/private", ""),
    ]);
    for token in
        ["u --role user -n ml", "v --role viewer -n ml"].map(|arguments| cluster.token(arguments))
    {
        assert_eq!(names(&cluster.run_as(&token, "get pods -A -o json", &[]).items()), ["mine"]);
        for kind in [
            "pods",
            "jobs",
            "queuebindings",
            "rules",
            "devices",
            "nodes",
            "queues",
            "changes",
            "watch/pods?timeoutSeconds=1",
        ] {
            let reply = cluster.request_as(&token, &format!("GET /v1/{kind}"), "");
            assert!(reply.status == 200 && !reply.body.contains("private"), "{kind}: {reply:?}");
        }
        cluster
            .run_as(&token, "get pod private -n hr", &[])
            .refused(&["no access to namespace \"hr\""]);
        cluster.run_as(&token, "audit", &[]).refused(&["may not audit"]);
    }

    let agent = cluster.token("agent --role node --node n1");
    assert_eq!(
        names(&cluster.run_as(&agent, "get pods -A -o json", &[]).items()),
        ["private", "mine"]
    );
    assert_eq!(names(&cluster.run_as(&agent, "get nodes -o json", &[]).items()), ["n1"]);
    assert_eq!(names(&cluster.run_as(&agent, "get devices -o json", &[]).items()), ["n1.gpu-0"]);
    cluster.run_as(&agent, "get node n2", &[]).refused(&["only node \"n1\""]);
}

#[test]
fn a_user_cannot_get_round_namespaces_queues_rules_or_limits() {
    let cluster = Cluster::start();
    cluster.apply(&[
        node("n", "gpu: 8"),
        queue("default", "").spec("closed: true"),
        queue("ml", "gpu: 1").spec("namespaces: [ml]"),
        queue("hr", "").spec("namespaces: [hr]"),
        queue("open", ""),
        binding("ml/borrowed", "queue: open"),
        pod("hr/theirs", "").in_queue("hr"),
    ]);
    let user = cluster.token("u --role user -n ml");
    let narrow = cluster.token("narrow --role user -n ml --queue ml");
    let ml_pod = |name| pod(name, "gpu: 1").in_queue("ml");
    let refusals = [
        (&user, ml_pod("hr/p"), "no access to namespace \"hr\""),
        (&user, pod("ml/p", ""), "queue \"default\" is closed"),
        (&user, ml_pod("ml/p").in_queue("hr"), "is not open to namespace \"ml\""),
        (&user, ml_pod("ml/p").in_queue("later"), "does not exist"),
        (&user, binding("ml/b", "queue: hr"), "spec.queue"),
        (&user, job("ml/j", "", ml_pod("t")).in_queue("hr"), "is not open"),
        (&user, ml_pod("ml/p").spec("nodeName: n"), "spec.nodeName"),
        (
            &user,
            job("ml/j", "", ml_pod("t").spec("nodeName: n")).in_queue("ml"),
            "spec.template.spec.nodeName",
        ),
        (&user, ml_pod("ml/p").label(PROTECTED, "true"), PROTECTED),
        (&user, rule("ml/undo", ""), "only an administrator"),
        (&user, rule("everywhere", ""), "only an administrator"),
        (&user, queue("ml", "gpu: 8"), "only an administrator"),
        (&user, node("n", "gpu: 80"), "only an administrator"),
        (&user, priority_class("mine", 9), "only an administrator"),
        (&narrow, ml_pod("ml/p").in_queue("open"), "may not use queue \"open\""),
        (&narrow, ml_pod("ml/p").in_gang("borrowed"), "may not use queue \"open\""),
    ];
    for (token, object, words) in refusals {
        cluster
            .run_as(token, "apply -f -", &[ml_pod("ml/innocent"), object.clone()])
            .refused(&["standard input", words]);
        assert_eq!(
            cluster.request_as(token, "POST /v1/apply", &object.to_string()).status,
            403,
            "{object}"
        );
    }
    for doomed in ["pod theirs -n hr", "queue open", "node n --force"] {
        assert_eq!(
            cluster.run_as(&user, &format!("delete {doomed}"), &[]).code,
            Some(1),
            "{doomed}"
        );
    }
    assert_eq!(names(&cluster.pods().0), ["theirs"]);

    cluster.run_as(&narrow, "apply -f -", &[ml_pod("ml/a"), ml_pod("ml/b")]).ok();
    cluster.settled().assert_waits("b", &["queue \"ml\""]);
    cluster
        .run_as(&narrow, "apply -f -", &[ml_pod("ml/b").in_queue("open")])
        .refused(&["may not use"]);
}

#[test]
fn every_change_records_who_made_it() {
    let cluster = Cluster::start_with(1, &[("BERTH_ENFORCE_RULES", "false")]);
    let user = cluster.token("team --role user -n ml");
    let objects = [
        pod("ml/p", "").label(PROTECTED, "true"),
        rule("ml/r", ""),
        job("ml/j", "completions: 2", pod("t", "").lasting("1ms")),
    ];
    cluster.run_as(&user, "apply -f -", &objects).ok();
    cluster.run_as(&user, "apply -f -", &objects).ok();
    cluster.apply(&[
        node("n", "cpu: 1"),
        pod("ml/p", "").annotate("berth.dev/submitted-by", "someone-else"),
    ]);
    let pods = cluster.until("the Job is done", |pods| pods.in_phase("Succeeded").len() == 2);
    assert_eq!(
        ["p", "j-1"].map(|name| pods.annotation(name, "berth.dev/submitted-by")),
        [Some("team"); 2]
    );
    cluster.run_as(&user, "delete pod p -n ml", &[]).ok();
    cluster.run("token revoke team").ok();

    let summarize = |change: &Value| {
        [&change["actor"], &change["action"], &change["object"]["kind"], &change["object"]["name"]]
            .map(|word| word.as_str().unwrap())
            .join(" ")
    };
    let expected = [
        "(settings) created Token admin",
        "admin created Token team",
        "team created PodAssignmentRule r",
        "team created Pod p",
        "team created Job j",
        "admin created Node n",
        "admin configured Pod p",
        "team deleted Pod p",
        "admin revoked Token team",
    ];
    assert_eq!(cluster.get("changes").iter().map(summarize).collect::<Vec<_>>(), expected);
}

#[test]
fn tokens_are_made_listed_revoked_and_saved_by_login() {
    let cluster = Cluster::start();
    let server = cluster.variable("BERTH_SERVER");
    let token = cluster.token("team --role user -n ml,ops");
    cluster.run("token create team --role viewer").refused(&["is active"]);
    cluster.run("token create lost --role user").refused(&["namespaces"]);
    cluster.run("token revoke admin").refused(&["admin_token"]);
    cluster.run("token revoke nobody").refused(&["no token is named"]);

    let with_saved_login = |arguments: &str, input: &str| {
        run(berth().args(arguments.split(' ')).env("XDG_CONFIG_HOME", cluster.scratch()), input)
    };
    let saved = cluster.scratch().join("berth/login.json");
    with_saved_login(&format!("login {server}"), "wrong\n").refused(&["not valid"]);
    assert!(!saved.exists());
    assert_mentions(
        &with_saved_login(&format!("login {server}"), &token).ok().stdout,
        &["as team (user), in namespace ml"],
    );
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    with_saved_login("apply -f -", &lines(&[pod("p", ""), pod("ops/q", "")])).ok();
    assert_eq!(names(&with_saved_login("get pods -o json", "").items()), ["p"]);
    with_saved_login("get pods --server http://127.0.0.1:9", "").refused(&["needs a token"]);

    cluster.run("token revoke team").ok();
    with_saved_login("get pods", "").refused(&["revoked", "berth login"]);
    assert_eq!(cluster.run("token list -o json").json()[1]["state"], "revoked");
    assert_ne!(cluster.token("team --role viewer"), token);
    with_saved_login("get pods", "").refused(&["not valid"]);
    with_saved_login("logout", "").ok();
    assert!(!saved.exists());
}

#[test]
fn no_secret_shows_in_logs_traces_arguments_or_the_database() {
    let collector = Collector::start(None);
    let settings = [
        collector.setting(),
        ("BERTH_LOG", "trace"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "key=collector-secret"),
    ];
    let cluster = Cluster::start_with(1, &settings);
    let user = cluster.token("team --role user -n ml");
    cluster.apply(&[node("n", "cpu: 1")]);
    cluster.run_as(&user, "apply -f -", &[pod("ml/p", "")]).ok();
    cluster.run_as("a-mistyped-secret", "apply -f -", &[pod("ml/p", "")]).refused(&["not valid"]);
    eventually("the pod's trace arrives", || collector.named("commit").pop());

    let password = |name| cluster.variable(name).split([':', '@']).nth(2).unwrap().to_owned();
    let passwords = ["BERTH_DATABASE_URL", "BERTH_NATS_URL"].map(|name| (name, password(name)));
    let mut texts = vec![json!(collector.spans()).to_string()];
    texts.extend(
        ["config", "token list -o json", "get changes -o json", "status -o json"]
            .map(|command| cluster.run(command).ok().stdout),
    );
    for name in cluster.processes().into_iter().chain(["supervisor".to_owned()]) {
        texts.extend([
            cluster.log(&name),
            std::fs::read_to_string(format!("/proc/{}/cmdline", cluster.pid(&name))).unwrap(),
        ]);
    }
    for secret in [
        &cluster.admin(),
        &user,
        &passwords[0].1,
        &passwords[1].1,
        "collector-secret",
        "a-mistyped-secret",
    ] {
        assert_eq!(
            texts.iter().flat_map(|text| text.lines()).find(|line| line.contains(secret)),
            None
        );
        cluster.sql(&format!("DO $$ BEGIN ASSERT NOT EXISTS (SELECT FROM tokens t WHERE t::text LIKE '%{secret}%'); END $$"));
    }
    for (name, password) in passwords {
        let wrong = cluster.variable(name).replace(&password, "not-the-password");
        let output = run(cluster.command("serve allocator --log trace").env(name, wrong), "");
        assert!(!output.stderr.contains("not-the-password"));
        output.refused(&["connecting to"]);
    }
}
