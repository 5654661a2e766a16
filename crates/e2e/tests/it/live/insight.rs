//! `explain`, dry runs, what-ifs and usage.

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::objects::*;
use crate::support::{assert_mentions, run};

#[test]
fn explain_gives_the_reason_the_position_the_blocking_pods_the_remedy_and_the_start() {
    let cluster = Cluster::start();
    let tainted =
        node("tainted", "gpu: 8").label("pool", "x").spec("taints: [{key: k, effect: NoSchedule}]");
    cluster.apply(&[
        node("n", "gpu: 4"),
        tainted,
        queue("lab", "gpu: 2"),
        guaranteed_queue("x", "", "parent: lab"),
        pod("secret/soon", "gpu: 2").lasting("1h").in_queue("x"),
        pod("later", "gpu: 2").lasting("3h"),
    ]);
    cluster.settled();
    cluster.apply(&[
        pod("first", "gpu: 4").lasting("2h"),
        pod("second", "gpu: 4"),
        pod("capped", "gpu: 1").in_queue("x").lasting("10m"),
        pod("huge", "gpu: 5"),
        pod("picky", "").spec("nodeSelector: {pool: x}"),
    ]);
    let explain = |name: &str| cluster.run(&format!("explain pod {name} -o json")).json();
    let hours = |seconds: &Value| (seconds.as_f64().unwrap() / 3600.0).round();

    let first = explain("first");
    assert_eq!(
        [&first["reason"], &first["position"], &first["waitingInQueue"], &first["holderCount"]],
        [&json!("InsufficientGpu"), &json!(1), &json!(4), &json!(2)]
    );
    assert_eq!(
        (&first["holders"][0]["pod"], hours(&first["holders"][0]["endsInSeconds"])),
        (&json!("secret/soon"), 1.0)
    );
    assert_eq!((hours(&first["startsInSeconds"]), &first["startsOn"]), (3.0, &json!("n")));
    assert_eq!(explain("second")["position"], 2);
    assert!(explain("huge")["startsInSeconds"].is_null());

    let text = |name: &str| cluster.run(&format!("explain pod {name}")).ok().stdout;
    assert_mentions(
        &text("capped"),
        &[
            "\"lab\", above queue \"x\", is limited to 2",
            "a limit of 3 nvidia.com/gpu on queue \"lab\"",
            "secret/soon",
        ],
    );
    assert_mentions(&text("huge"), &["needs 5 whole GPUs", "would not fit even if"]);
    assert_mentions(&text("picky"), &["untolerated taint k", "toleration"]);
    assert_mentions(&text("later"), &["running on node n"]);
    cluster.run("explain pod nobody").refused(&["\"nobody\" was not found"]);

    let user = cluster.token("u --role user -n default");
    let seen = cluster.run_as(&user, "explain pod first", &[]).ok().stdout;
    assert!(seen.contains("<hidden>") && !seen.contains("secret"), "{seen}");
    cluster.run_as(&user, "explain pod soon -n secret", &[]).refused(&["no access"]);
}

#[test]
fn a_dry_run_names_the_place_and_the_victims_and_changes_nothing() {
    let cluster = Cluster::start();
    let running = [pod("keep", "gpu: 2").priority(3), pod("ml/lose", "gpu: 2").grace(7)];
    cluster.apply(&[&[node("n", "gpu: 4")], &running[..]].concat());
    let before = (cluster.settled(), cluster.get("changes"));
    let new = [
        job("j", "parallelism: 2", pod("t", "gpu: 1").priority(5)).in_queue("default"),
        pod("huge", "gpu: 9"),
        running[0].clone(),
    ];
    let dry = |token: &str| cluster.run_as(token, "apply --dry-run -f -", &new).ok().stdout;
    let words = [
        "job/j created (dry run)",
        "pod/keep unchanged",
        "default/j-1",
        "in 7s",
        "ml/lose",
        "priority 5",
        "needs 9 whole GPUs",
        "1 pod would be evicted",
    ];
    assert_mentions(&dry(&cluster.admin()), &words);
    assert!(!dry(&cluster.token("u --role user -n default")).contains("lose"));
    cluster
        .run_as(&cluster.admin(), "apply --dry-run -f -", &[binding("b", "queue: nowhere")])
        .refused(&["nowhere"]);
    let template = json!({"spec": pod("", "gpu: 1").priority(5)["spec"]});
    let service =
        [object("apps/v1", "Deployment", "web").with(json!({"spec": {"template": template}}))];
    let tried = cluster.run_as(&cluster.admin(), "apply --dry-run -f -", &service).ok().stdout;
    assert_mentions(&tried, &["default/web-0", "ml/lose"]);
    cluster.try_apply(&service).refused(&["needs its controller", "--dry-run"]);
    assert_eq!(cluster.run_as(&cluster.admin(), "capacity -f -", &service).code, Some(0));
    assert_eq!(cluster.pods(), before.0);
    assert_eq!(cluster.get("changes").len(), before.1.len() + 1, "only the token was made");

    cluster.apply(&new);
    assert_eq!(
        cluster.until("it has evicted", |pods| !pods.evicted().is_empty()).evicted(),
        ["lose"]
    );
    let user = cluster.token("ml --role user -n ml");
    let events = cluster.run_as(&user, "get events -n ml", &[]).ok().stdout;
    assert!(events.contains("Preempted") && !events.contains("j-0"), "{events}");
}

#[test]
fn a_what_if_starts_from_the_live_cluster() {
    let cluster = Cluster::start();
    let sweep = job("sweep", "parallelism: 2, completions: 4", pod("t", "gpu: 1").lasting("1h"))
        .in_queue("a")
        .annotate("berth.dev/min-member", "1");
    cluster.apply(&[
        node("n", "gpu: 2"),
        queue("a", ""),
        guaranteed_queue("b", "", "weight: 0"),
        sweep,
    ]);
    cluster.settled();
    cluster.apply(&[pod("waits", "gpu: 2").in_queue("b").lasting("10m")]);
    let what_if = |changes: &[Value]| {
        run(&mut cluster.command("simulate --live -o json -f -"), lines(changes)).json()
    };
    let minutes = |side: &Value| (side["queues"]["b"]["mean"].as_f64().unwrap() / 60.0).round();

    let larger = what_if(&[node("more", "gpu: 2")]);
    assert_eq!(
        (minutes(&larger["before"]), minutes(&larger["after"]), &larger["after"]["evictions"]),
        (120.0, 0.0, &json!(0))
    );
    let guaranteed = what_if(&[guaranteed_queue("b", "gpu: 2", "")]);
    assert_eq!(
        [&guaranteed["before"]["evictions"], &guaranteed["after"]["queues"]["a"]["evictions"]],
        [0, 2]
    );
    assert_mentions(
        &run(&mut cluster.command("simulate --live -f -"), lines(&[node("more", "gpu: 2")]))
            .ok()
            .stdout,
        &["1 -> 2", "-> 0s"],
    );
    assert_eq!((&cluster.status()["nodes"], cluster.pods().running().len()), (&json!(1), 2));
}

#[test]
fn usage_sums_gpu_hours_within_the_period() {
    let cluster = Cluster::start();
    let on = |name, limits, model| {
        pod(name, limits).spec(&format!("nodeSelector: {{nvidia.com/gpu.product: {model}}}"))
    };
    let of_model =
        |name, model| node(name, "gpu: 4, cpu: 1").label("nvidia.com/gpu.product", model);
    cluster.apply(&[
        of_model("x", "T4"),
        of_model("y", "H100"),
        queue("q", ""),
        on("ml/gone", "gpu: 2", "T4").in_queue("q"),
        on("web/half", "milli: 500", "H100"),
        pod("plain", "cpu: 1"),
    ]);
    cluster.settled();
    cluster.run("delete pod gone -n ml").ok();
    cluster.sql("UPDATE claims SET placed_at = now() - interval '10 h'; UPDATE claim_history SET placed_at = now() - interval '5 h', ended_at = now() - interval '2 h'");
    let rows = |token: &str, flags: &str| {
        let csv = cluster.run_as(token, &format!("usage -o csv {flags}"), &[]).ok().stdout;
        let round = |line: &str| {
            line.strip_suffix(&",0.000000".repeat(3))
                .unwrap()
                .rsplit_once(',')
                .map(|(keys, hours)| format!("{keys},{:.0}", hours.parse::<f64>().unwrap()))
                .unwrap()
        };
        csv.lines().skip(1).map(round).collect::<Vec<_>>()
    };
    let admin = cluster.admin();
    assert_eq!(rows(&admin, "--since 1d"), ["default,web,H100,5", "q,ml,T4,6"]);
    assert_eq!(rows(&admin, "--since 8h --until 4h --by model"), ["H100,2", "T4,2"]);
    assert!(rows(&admin, "--since 30d --until 20d").is_empty());
    let cpu_hours = || {
        let items = cluster.run("usage --cpu --since 1d --by namespace -o json").items();
        Vec::from_iter(items.iter().map(|item| item["cpuHours"].as_f64().unwrap().round()))
    };
    assert_eq!(cpu_hours(), [10.0, 0.0, 0.0]);
    cluster.run("resize plain --cpu 500m").ok();
    assert_eq!(cpu_hours(), [10.0, 0.0, 0.0]);
    cluster.run("usage --cpu --by label:project").refused(&["only for pods with GPUs"]);
    cluster.run("usage --since 2001-01-01 --until 2002-01-01").refused(&["kept only from"]);
    let kept = cluster.run("usage --since 2001-01-01 -o json").json();
    assert!(kept["since"].as_str() > Some("2002"), "{kept}");
    assert_eq!(rows(&cluster.token("u --role user -n ml"), "--by namespace"), ["ml,6"]);
    assert_eq!(cluster.run("usage -o json --by queue").json()["items"][1]["queue"], "q");
    cluster.run("usage --since yesterday").refused(&["since", "24h"]);
}
