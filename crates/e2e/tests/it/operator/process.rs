//! `berth serve operator`, on real API servers that run no pods.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use base64::Engine;
use serde_json::{Value, json};

use super::*;
use crate::support::cluster::Spawned;
use crate::support::kube::Kube;
use crate::support::{assert_mentions, berth, run, tools};

fn command(kube: &Kube, arguments: &str) -> Command {
    let mut command = berth();
    command
        .args(arguments.split(' '))
        .env("KUBECONFIG", kube.variable("KUBECONFIG"))
        .env("BERTH_MONITOR_LISTEN", "127.0.0.1:0");
    command
}

fn operator(kube: &Kube) -> Spawned {
    Spawned(
        command(kube, "serve operator --operator-gone-after 2s")
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

fn managed(kube: &Kube) -> Vec<Value> {
    let all = kube.kubectl(&format!("get {ALL_KINDS} -A -l {MANAGED} -o json")).items();
    all.into_iter().filter(|object| object["metadata"]["deletionTimestamp"].is_null()).collect()
}

#[track_caller]
fn until_phase(kube: &Kube, name: &str, phase: &str, words: &[&str]) {
    kube.until(&format!("{name} is {phase} with {words:?}"), || {
        let status = kube.get(&format!("gm {name}"))["status"].take();
        status["phase"] == phase
            && words.iter().all(|word| status["reason"].as_str().unwrap().contains(word))
    });
}

/// Requests for the kinds that the operator manages, as the API server's metrics count them.
fn calls(kube: &Kube, is_counted: impl Fn(&str) -> bool) -> u64 {
    let metrics = kube.kubectl("get --raw /metrics").ok().stdout;
    let is_managed_kind = |line: &str| {
        ["leases", "endpoints", "events", "flowschemas", "endpointslices"]
            .iter()
            .all(|resource| !line.contains(&format!("resource=\"{resource}\"")))
    };
    let lines = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{") && is_managed_kind(line) && is_counted(line)
    });
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

#[test]
fn it_settles_beside_the_platform_renews_its_certificate_and_holds_on_until_all_has_gone() {
    let Some(kube) = Kube::with_crds("") else { return };
    for (spec, word) in [
        ("replicas: 0", "spec.replicas"),
        ("version: 'no such'", "spec.version"),
        ("settings: {polcy: room}", "polcy"),
        ("settings: {policy: best}", "spec.settings.policy"),
        ("postgres: {secretName: db, storage: 1Gi}", "do not apply"),
    ] {
        kube.kubectl_with("create -f -", &manager("bad", spec).to_string()).refused(&[word]);
    }
    let running = operator(&kube);
    kube.create(&[manager("first", "")]);
    until_phase(&kube, "first", "Pending", &["has yet to be acted on"]);
    kube.create(&[manager("a-second", "")]);
    until_phase(&kube, "a-second", "Idle", &["\"first\" has this cluster"]);
    kube.kubectl_with(
        "patch gm first --type merge --patch-file /dev/stdin",
        r#"{"spec": {"clusterName": "x"}}"#,
    )
    .refused(&["cannot change"]);
    assert!(managed(&kube).iter().all(|object| !object["rules"].to_string().contains('*')));

    let terms = json!([{"key": "control-plane", "operator": "DoesNotExist"}, {"key": "managed-by-cloud", "operator": "NotIn", "values": ["true"]}]);
    let add = |at: usize, term| json!({"op": "add", "path": format!("/webhooks/{at}/namespaceSelector/matchExpressions/-"), "value": term});
    let patch = json!([add(0, &terms[0]), add(1, &terms[0]), add(1, &terms[1])]).to_string();
    kube.kubectl_with(
        "patch mutatingwebhookconfiguration berth --type json --patch-file /dev/stdin",
        &patch,
    )
    .ok();
    kube.runtime.block_on(report_all_ready(&kube.api));
    until_phase(&kube, "first", "Running", &[]);
    let writes = || {
        calls(&kube, |line| {
            ["APPLY", "PATCH", "POST", "PUT", "DELETE"]
                .iter()
                .any(|verb| line.contains(&format!("verb=\"{verb}\"")))
        })
    };
    let reconciles =
        || calls(&kube, |line| line.contains("\"daemonsets\"") && line.contains("\"GET\""));
    let written = writes();
    let reconciled = reconciles();
    kube.until("the operator has reconciled twice more", || reconciles() >= reconciled + 2);
    assert_eq!(writes(), written);
    run(&mut command(&kube, "operator diff first"), "").ok();
    let proposed =
        run(&mut command(&kube, "operator diff -f -"), manager("first", "replicas: 2").to_string());
    assert_mentions(&proposed.stdout, &["~ Deployment berth-gateway: spec.replicas: 1 -> 2"]);
    proposed.refused(&["differences"]);

    let webhook = || kube.get("mutatingwebhookconfiguration berth")["webhooks"][1].take();
    let old = webhook();
    let soon = base64::prelude::BASE64_STANDARD.encode("2020-01-01T00:00:00Z");
    kube.patch("secret berth-webhook -n berth-system", json!({"data": {"expires": soon}}));
    kube.until("the certificate is renewed", || webhook()["clientConfig"] != old["clientConfig"]);
    let trusted = |webhook: Value| {
        String::from_utf8(
            base64::prelude::BASE64_STANDARD
                .decode(webhook["clientConfig"]["caBundle"].as_str().unwrap())
                .unwrap(),
        )
        .unwrap()
    };
    assert_eq!(webhook()["namespaceSelector"], old["namespaceSelector"]);
    assert!(trusted(webhook()).ends_with(&trusted(old)));

    drop(running);
    kube.kubectl("delete gm first --wait=false").ok();
    assert!(!kube.get("gm first").is_null());
    let _running = operator(&kube);
    until_phase(&kube, "a-second", "Pending", &["has yet to be acted on"]);
    run(&mut command(&kube, "operator uninstall a-second"), "").ok();
    assert_eq!(
        managed(&kube).iter().map(|object| &object["kind"]).collect::<Vec<_>>(),
        ["PersistentVolumeClaim"]
    );
}

#[test]
fn killing_it_at_each_step_of_install_upgrade_and_removal_ends_in_the_same_state() {
    let Some(kube) = Kube::with_crds("") else { return };
    // Each process lives until it announces its second write, so its first has been made.
    let restart_until = |is_done: &(dyn Fn(&Value) -> bool + Sync)| {
        let mut kills = 0;
        let object =
            || kube.runtime.block_on(kube.api.get(&manager("m", ""))).unwrap().unwrap_or_default();
        while !is_done(&object()) {
            let mut process =
                Spawned(command(&kube, "serve operator").stderr(Stdio::piped()).spawn().unwrap());
            let lines =
                BufReader::new(process.0.stderr.take().unwrap()).lines().map_while(Result::ok);
            let second = std::thread::spawn(|| {
                lines.filter(|line| line.contains("applying ") || line.contains("deleting ")).nth(1)
            });
            let mut polls = 0;
            crate::support::eventually("the operator writes, or is done", || {
                polls += 1;
                if polls % 40 == 0 {
                    kube.runtime.block_on(report_all_ready(&kube.api));
                }
                (second.is_finished() || is_done(&object())).then_some(())
            });
            kills += 1;
        }
        kills
    };
    kube.create(&[manager("m", "version: v1, dataPolicy: Delete")]);
    assert!(restart_until(&|object| object["status"]["version"] == "v1") > 3);
    run(&mut command(&kube, "operator diff m"), "").ok();
    kube.patch("gm m", json!({"spec": {"version": "v2"}}));
    assert!(restart_until(&|object| object["status"]["version"] == "v2") > 1);
    run(&mut command(&kube, "operator diff m"), "").ok();
    kube.kubectl("delete gm m --wait=false").ok();
    assert!(restart_until(&Value::is_null) > 3);
    assert_eq!(managed(&kube), [Value::Null; 0]);
}

#[test]
fn each_gpu_manager_reaches_only_its_own_cluster_and_none_is_held_up_by_another() {
    let Some((home, far)) = Kube::with_crds("").zip(Kube::start("")) else { return };
    let secret = |name: &str, text: &str| {
        object("v1", "Secret", &format!("berth-system/{name}"))
            .with(json!({"stringData": {"kubeconfig": text}}))
    };
    let text = std::fs::read_to_string(far.variable("KUBECONFIG")).unwrap();
    let leading_to = |port: u16| {
        text.replace(&far.variable("KUBE_LAB_API"), &format!("https://127.0.0.1:{port}"))
    };
    // This server takes connections and never answers.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let marker = home.path("ran");
    let exec = format!(
        "user: {{exec: {{apiVersion: client.authentication.k8s.io/v1, command: touch, args: [{}]}}, token",
        marker.display()
    );
    home.create(&[
        object("v1", "Namespace", "berth-system"),
        secret("far", &text),
        secret("alias", &text),
        secret("silent", &leading_to(silent.local_addr().unwrap().port())),
        secret("gone", &leading_to(tools::free_port())),
        secret("exec", &text.replace("user: {token", &exec)),
        secret("file", &text.replace("user: {token", "user: {tokenFile: /etc/hostname, token")),
    ]);
    let _running = operator(&home);
    let naming = |name: &str| manager(name, &format!("clusterName: {name}, version: {name}"));
    home.create(
        &[
            &["silent", "gone", "exec", "file", "missing", "far"].map(naming)[..],
            &[manager("near", "version: near")],
        ]
        .concat(),
    );
    for (kube, name) in [(&far, "far"), (&home, "near")] {
        until_phase(&home, name, "Pending", &["has yet to be acted on"]);
        assert_eq!(image_of(&kube.get("ds berth-agent -n berth-system")), format!("berth:{name}"));
        assert!(
            managed(kube)
                .iter()
                .all(|object| object["metadata"]["annotations"]["berth.dev/gpu-manager"] == name)
        );
    }
    assert!(!far.get("crd queues.berth.dev").is_null());
    home.create(&[naming("alias")]);
    until_phase(&home, "alias", "Idle", &["\"far\""]);
    until_phase(&home, "exec", "Failed", &["users[0].user.exec", "run a command"]);
    until_phase(&home, "file", "Failed", &["tokenFile"]);
    until_phase(&home, "missing", "Failed", &["berth-system/missing was not found"]);
    until_phase(&home, "gone", "Failed", &["cannot be reached"]);
    assert!(!marker.exists());

    let at_home = managed(&home);
    home.kubectl("delete gm alias gone exec missing --timeout 60s").ok();
    assert_eq!(managed(&far).len(), at_home.len());
    home.kubectl("delete gm far --timeout 60s").ok();
    assert_eq!((managed(&far).len(), managed(&home)), (1, at_home));
}

#[test]
fn agents_tolerate_every_reservation_of_a_node_and_take_annotations_and_settings() {
    let spec = "agent: {podAnnotations: {example.com/nri: 'yes'}}, settings: {gpu_cap: false, xid_actions: 109=reset}";
    let rendered =
        run(berth().args(["operator", "render", "-f", "-"]), manager("m", spec).to_string())
            .ok()
            .stdout;
    let agents =
        rendered.split("\n---\n").find(|object| object.contains("kind: DaemonSet")).unwrap();
    let template = &crate::support::objects::yaml(agents)["spec"]["template"];
    assert_eq!(
        template["spec"]["tolerations"][1],
        json!({"operator": "Exists", "effect": "NoSchedule"})
    );
    assert_eq!(template["metadata"]["annotations"]["example.com/nri"], "yes");
    assert_mentions(&rendered, &["gpu_cap = ", "109=reset"]);
}

#[test]
fn render_needs_no_cluster_and_shows_no_secret() {
    let render = |spec: &str| {
        run(berth().args(["operator", "render", "-f", "-"]), manager("m", spec).to_string())
    };
    let outside = render("image: 'example.com:5000/berth', version: v3, postgres: {secretName: db}, settings: {route_namespaces: [a, b]}").ok().stdout;
    assert_mentions(
        &outside,
        &[
            "image: example.com:5000/berth:v3",
            "name: db",
            "a,b",
            "name: berth-nats",
            "tls.key: (generated)",
        ],
    );
    assert!(!outside.contains("StatefulSet"));
    let sign_on = "oidc: {secretName: sso}, settings: {oidc_issuer: 'https://login.example.com', oidc_client_id: berth, user_groups: ['sso:lab']}";
    assert_mentions(&render(sign_on).ok().stdout, &["/etc/oidc/client-secret", "sso:lab"]);
    assert_mentions(
        &render("").ok().stdout,
        &["kind: NetworkPolicy", "sslmode=verify-full", "tls://berth:", "serviceAccountToken"],
    );
    assert_eq!(render("").ok().stdout, render("").ok().stdout);
    assert_mentions(
        &render("notices: {secretName: hook}").ok().stdout,
        &["BERTH_NOTICE_WEBHOOK", "name: hook"],
    );
    render("replica: 2").refused(&["standard input", "replica"]);
    render("settings: {node_silent_after: 1h}").refused(&["node_lost_after", "shorter"]);
}
