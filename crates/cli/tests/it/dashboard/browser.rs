//! What a reader does. Any error in the console fails the test.

use rustix::process::Signal;
use serde_json::Value;

use super::{MARKUP, sign_in_link};
use crate::support::browser::Browser;
use crate::support::cluster::{Cluster, send};
use crate::support::objects::*;
use crate::support::{berth, eventually, run, tools};

const QUIET: [Value; 0] = [];

#[test]
fn a_reader_submits_a_gang_sees_it_start_and_reads_why_another_pod_waits() {
    let Some(browser) = Browser::start() else { return };
    let cluster = Cluster::start();
    let server = cluster.variable("BERTH_SERVER");
    browser.open(&sign_in_link(&cluster, &cluster.admin()));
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
    cluster.until("it has gone", |pods| pods.0.len() == 2);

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
    assert_eq!(browser.complaints(), QUIET);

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
    assert_eq!(browser.complaints(), QUIET);
}
