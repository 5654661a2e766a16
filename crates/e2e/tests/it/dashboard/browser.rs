//! What a reader does. Any error in the console fails the test.

use rustix::process::Signal;
use serde_json::Value;

use super::{MARKUP, login_link};
use crate::support::agent::{Agent, SharedDir, until_file};
use crate::support::browser::{Browser, ENTER};
use crate::support::cluster::{Cluster, send};
use crate::support::collector::{Collector, trace_id_in};
use crate::support::gpus::with_nvml;
use crate::support::objects::*;
use crate::support::{berth, eventually, run, tools};

const SHORT_LEASE: [(&str, &str); 1] = [("BERTH_NODE_SILENT_AFTER", "6s")];
const NO_WARNINGS: [Value; 0] = [];

#[test]
fn a_reader_submits_a_gang_sees_it_start_and_reads_why_another_pod_waits() {
    let Some(browser) = Browser::start() else { return };
    let cluster = Cluster::start();
    let server = cluster.variable("BERTH_SERVER");
    browser.open(&login_link(&cluster, &cluster.admin()));
    browser.until_it_reads(&["berth join", "Sign out"]);
    assert_eq!(browser.evaluate("document.cookie"), "");
    cluster.apply(&[node("a", "gpu: 2")]);

    browser.click("Submit");
    browser.fill("manifest", &lines(&gang("train", 2, "", |name| pod(name, "gpu: 2").grace(0))));
    browser.click("Dry run");
    browser.until_it_reads(&["What would happen", "train-1", "Nobody would be evicted"]);
    assert!(cluster.pods().0.is_empty());
    browser.click("Submit");
    browser.until_it_reads(&["train-0", "train-1", "Waiting"]);

    browser.fill("q", "half typed");
    browser.evaluate("window.isSamePage = true");
    cluster.apply(&[node("b", "gpu: 2")]);
    eventually("both rows say running", || {
        let rows = "[...document.querySelectorAll('#pods tbody tr')].map(row => row.innerText.includes('Running')).join()";
        (browser.evaluate(rows) == "true,true").then_some(())
    });
    assert_eq!(browser.evaluate("window.isSamePage && document.activeElement.value"), "half typed");

    cluster.apply(&[pod("late", "gpu: 1").annotate("note", MARKUP)]);
    browser.open(&format!("{server}/pods"));
    browser.click("default/late");
    let reason = cluster.settled().get("late")["status"]["conditions"][0]["message"]
        .as_str()
        .unwrap()
        .to_owned();
    browser.until_it_reads(&["Why it waits", &reason, "is held by", "default/train-", MARKUP]);

    browser.click("Delete…");
    browser.until_it_reads(&["Delete pod default/late?"]);
    assert_eq!(cluster.pods().0.len(), 3);
    browser.click("Delete");
    cluster.until("the pod has gone", |pods| pods.0.len() == 2);

    browser.open(&format!("{server}/nodes/a"));
    browser.click("Drain…");
    browser.click("Drain");
    cluster.until_running(&[]);
    browser.click("Uncordon");
    cluster.until_running(&["train-0", "train-1"]);
    browser.open(&format!("{server}/queues/default"));
    browser.click("Pause");
    browser.until_it_reads(&["Resume"]);
    assert_eq!(cluster.get("queues")[0]["spec"]["mode"], "Paused");
    assert_eq!(browser.console_warnings(), NO_WARNINGS);

    let gateway = cluster.signal("gateway", Signal::STOP);
    browser.until_it_reads(&["The connection has dropped"]);
    send(gateway, Signal::CONT);
    eventually("the notice goes", || {
        (browser.evaluate("document.getElementById('connection').textContent") == "").then_some(())
    });
    browser.click("Sign out");
    browser.fill("token", &cluster.token("vera --role viewer"));
    browser.click("Sign in");
    browser.until_it_reads(&["vera"]);
}

#[test]
fn a_reader_sees_reservations_faults_and_victims_and_needs_no_mouse() {
    let Some((browser, (mut agent, cluster, shared))) =
        Browser::start().zip(with_nvml(&SHORT_LEASE, ""))
    else {
        return;
    };
    let server = cluster.variable("BERTH_SERVER");
    let on_a = |pod: Value| pod.spec("nodeSelector: {zone: a}");
    cluster.apply(&[node("a", "gpu: 2").label("zone", "a"), on_a(pod("low", "gpu: 2")).grace(600)]);
    cluster.until_running(&["low"]);
    browser.open(&login_link(&cluster, &cluster.admin()));
    browser.until_it_reads(&["healthy"]);

    browser.press_on("Submit");
    browser.tab_to("Manifests");
    browser.press(&on_a(pod("urgent", "gpu: 2")).priority(5).to_string());
    browser.press_on("Dry run");
    browser.until_it_reads(&["1 pod would be evicted", "default/low"]);
    browser.tab_to("Skip to the content");
    browser.press(ENTER);
    browser.press_on("Submit");
    cluster.until("the low pod is evicted", |pods| pods.evicted() == ["low"]);
    browser.press_on("Cluster map");
    browser.until_it_reads(&["room held"]);
    assert_eq!(browser.evaluate("document.querySelectorAll('.card rect.hatched').length"), 2);
    shared.write("ecc-3", "");
    browser.until_it_reads(&["✕ out"]);

    browser.open(&server);
    browser.until_it_reads(&["Needs attention", "Card GPU-3 of n1 is out of service", "ECC"]);
    agent.kill();
    browser.until_it_reads(&["Node n1 is not ready"]);
    let frozen = cluster.signal("pod-assignment", Signal::STOP);
    browser.until_it_reads(&["The service pod-assignment is down"]);
    send(frozen, Signal::CONT);

    cluster
        .apply(&(100..230).map(|number| pod(&format!("p-{number}"), "gpu: 9")).collect::<Vec<_>>());
    browser.open(&format!("{server}/pods?q=p-"));
    let listed = || {
        browser.evaluate("[...document.querySelectorAll('#pods tbody tr td:first-child')].map(cell => cell.innerText)")
    };
    let mut seen = listed().as_array().unwrap().clone();
    while browser.evaluate("document.querySelector('[rel=next]') !== null") == true {
        browser.click("Next page");
        seen.extend(listed().as_array().unwrap().clone());
    }
    assert_eq!(seen, (100..230).map(|number| format!("default/p-{number}")).collect::<Vec<_>>());
    assert_eq!(browser.console_warnings(), NO_WARNINGS);
}

#[test]
fn a_pods_page_follows_its_output_as_text_and_links_to_its_trace() {
    let Some(browser) = Browser::start() else { return };
    let collector = Collector::start(None);
    let shared = SharedDir::new();
    let cluster = Cluster::start_with(
        1,
        &[collector.setting(), ("BERTH_TRACE_URL", "http://127.0.0.1:1/trace/")],
    );
    let _agent = Agent::joined(&cluster, "n1", "");
    let script = format!("echo first; {}; echo '{MARKUP}'; sleep 600", until_file("go"));
    let id = trace_id_in(&cluster.apply(&[shared.pod("p", "", &script)]).stdout);
    browser.open(&login_link(&cluster, &cluster.admin()));
    browser.open(&format!("{}/pods/default/p", cluster.variable("BERTH_SERVER")));
    let output = || {
        browser
            .evaluate("[...document.querySelectorAll('pre')].map(block => block.innerText).join()")
    };
    eventually("the page shows the output", || {
        output().as_str()?.starts_with("first").then_some(())
    });
    shared.write("go", "");
    eventually("the page follows the output", || {
        output().as_str()?.starts_with(&format!("first\n{MARKUP}")).then_some(())
    });
    let link = browser.evaluate("document.querySelector('a[href*=\"/trace/\"]').href");
    assert_eq!(link, format!("http://127.0.0.1:1/trace/{id}"));
    assert_eq!(browser.console_warnings(), NO_WARNINGS);
}

#[test]
fn a_report_compares_policies_and_needs_no_other_file() {
    let Some(browser) = Browser::start() else { return };
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("report.html");
    let mut simulate = berth();
    simulate
        .args(["simulate", "--policy", "room,spread", "-f"])
        .arg(tools::project_file("examples/sharing.yaml"));
    run(simulate.arg("--html").arg(&report), "").ok();
    browser.open(&format!("file://{}", report.display()));
    browser.until_it_reads(&["room", "spread"]);
    assert_eq!(browser.evaluate("performance.getEntriesByType('resource').length"), 0);
    assert!(browser.evaluate("document.querySelectorAll('svg').length").as_u64() > Some(4));
    assert_eq!(browser.console_warnings(), NO_WARNINGS);
}

#[test]
fn a_reader_sees_reservations_on_a_time_line_an_idle_pod_and_a_standing() {
    let Some(browser) = Browser::start() else { return };
    let cluster = Cluster::start();
    cluster.apply(&[queue("research", "").spec("usageHalfLife: 1m")]);
    let lab = queue("lab", "").spec("parent: research, idle: {for: 1s}");
    cluster.apply(&[
        node("a", "gpu: 2"),
        lab,
        pod("notebook", "gpu: 1").in_queue("lab").idle_after("0s"),
    ]);
    browser.open(&login_link(&cluster, &cluster.admin()));
    browser.click("Reservations");
    browser.until_it_reads(&["Nothing is reserved"]);
    cluster.run("reserve deadline --queue lab --gpus 2 --start 1h --duration 2h").ok();
    cluster.run("reserve driver --maintenance --node a --start 4h --duration 1h").ok();
    browser.until_it_reads(&["deadline", "Booked", "driver", "maintenance"]);
    let bars = "[...document.querySelectorAll('#reservations td rect:is(.used, .borrowed)')].map(bar => bar.getBoundingClientRect())";
    let are_to_scale =
        format!("(([a, b]) => a.right < b.left && Math.round(a.width / b.width) == 2)({bars})");
    assert_eq!(browser.evaluate(&are_to_scale), true);

    browser.click("Queues");
    browser.until_it_reads(&["standing 0.25"]);
    browser.click("Pods");
    browser.click("default/notebook");
    browser.until_it_reads(&["Its GPUs are idle", "under 1% busy"]);
    assert_eq!(browser.console_warnings(), NO_WARNINGS);
}
