//! One name for a job: listing, reporting, cancelling and deleting it.

use super::{report, until_state};
use crate::support::agent::Agent;
use crate::support::browser::Browser;
use crate::support::cluster::Cluster;
use crate::support::gpus::with_nvml;
use crate::support::objects::*;
use crate::support::{assert_mentions, eventually};

#[test]
fn a_gangs_name_and_number_serve_every_command() {
    let cluster = Cluster::start();
    let _agents = ["n1", "n2"].map(|name| Agent::joined(&cluster, name, "--fake-gpus 4xA100"));
    let script = "echo first; echo $RANK; exec sleep 600";
    assert_eq!(
        cluster.run_script("-d --name g --nodes 2 --gpus 1", script).ok().stdout,
        "g-0\ng-1\n"
    );
    cluster.run("wait pod g").ok();
    assert_ne!(cluster.pods().node("g-0"), cluster.pods().node("g-1"));
    eventually("both have printed", || {
        (cluster.run("logs g --prefix --tail 1").stdout == "[0] 0\n[1] 1\n").then_some(())
    });
    assert_eq!(cluster.run("exec g -- printenv RANK").ok().stdout, "0\n");
    assert_mentions(&cluster.run("describe g").ok().stdout, &["2 running of 2", "g-1"]);
    cluster.run_script("--name g", "true").refused(&["already exists"]);

    let number = report(&cluster, "g")["number"].as_i64().unwrap();
    cluster.run(&format!("cancel {number}")).ok();
    cluster.run("wait g").refused(&["cancelled"]);
    assert_eq!(cluster.run("logs g").ok().stdout, "first\n0\nfirst\n1\n");
    assert_mentions(&cluster.run("cancel g").ok().stdout, &["has already ended"]);
    cluster.run("delete pod g").ok();
    assert!(cluster.pods().0.is_empty());

    let failed = cluster.run_script(
        "--name g --nodes 3 --gpus 1",
        "echo $RANK; [ $RANK = 2 ] || exec sleep 600; sleep 1; exit 3",
    );
    assert_eq!(failed.code, Some(3));
    let again = report(&cluster, "g");
    assert!(again["number"].as_i64().unwrap() > number);
    assert_eq!((&again["exitCode"], &again["podCounts"]["failed"]), (&3.into(), &3.into()));
    assert_mentions(&cluster.run("logs g").ok().stdout, &["2\n"]);

    cluster.run_script("--name array --array 0-1", "true").ok();
    let numbers = format!("{} {}", again["number"], report(&cluster, "array")["number"]);
    cluster.run(&format!("delete pod {}", again["number"])).refused(&["not found"]);
    cluster.run(&format!("delete job {numbers}")).ok();
    assert!(cluster.pods().0.is_empty());
}

#[test]
fn each_person_lists_cancels_and_is_charged_for_their_own_jobs() {
    let cluster = Cluster::start();
    let _agent = Agent::joined(&cluster, "n1", "--fake-gpus 2xA100");
    let [first, second] =
        ["first", "second"].map(|name| cluster.token(&format!("{name} --role user -n team")));
    let submit =
        |token, flags: &str| cluster.run_script_as(token, &format!("-d {flags}"), "exec sleep 600");
    submit(&first, "--name running --gpus 1 --label project=lr").ok();
    submit(&second, "--name others --gpus 1").ok();
    cluster.run("wait running others -n team --for running").ok();
    submit(&first, "--name array --gpus 1 --array 0-9 --label project=lr").ok();
    assert_mentions(
        &submit(&first, "--name huge --gpus 8").ok().stderr,
        &["no node could hold it", "8 GPUs"],
    );
    assert_mentions(
        &submit(&second, "--name model --gpus 1 --model H100").ok().stderr,
        &["no node could hold it"],
    );
    assert_mentions(&cluster.run("explain pod huge -n team").ok().stdout, &["never, as asked"]);
    submit(&first, "--memory 16000").refused(&["16000 bytes", "unit"]);

    let listed = |flags: &str| {
        cluster.run_as(&first, &format!("jobs -o name{flags}"), &[]).ok().stdout.replace('\n', " ")
    };
    assert_eq!(listed(""), "running array huge ");
    assert_eq!(listed(" --state pending -l project=lr"), "array ");
    assert_eq!(listed(" --owner second"), "others model ");
    assert_eq!(listed(" --everyone --limit 2"), "huge model ");
    assert_eq!(
        cluster
            .run_as(&first, "get pods -l project,batch.kubernetes.io/job-name!=array -o name", &[])
            .ok()
            .stdout,
        "pod/running\n"
    );

    cluster.run_as(&first, "cancel huge others", &[]).refused(&["others"]);
    assert_eq!(listed(" --state cancelled"), "");
    cluster.run_as(&first, "cancel --state pending", &[]).ok();
    assert_eq!(listed(" --state running"), "running ");
    cluster.run_as(&first, "cancel --all", &[]).ok();
    eventually("its jobs have stopped", || {
        (listed(" --everyone --state cancelled") == "running array huge ").then_some(())
    });
    assert_eq!(listed(" --everyone --state running,pending"), "others model ");

    cluster.run_as(&first, "delete pods -l project=lr", &[]).ok();
    let usage = cluster.run("usage --by user,label:project -o json").items();
    let keys = Vec::from_iter(
        usage.iter().map(|item| (item["user"].as_str().unwrap(), item["label"].as_str().unwrap())),
    );
    assert_eq!(keys, [("first", "lr"), ("second", "")]);
    assert!(usage.iter().all(|item| item["gpuHours"].as_f64() > Some(0.0)));
}

#[test]
fn a_report_and_its_page_give_what_was_used_and_the_cause_of_death() {
    let Some((_agent, cluster, nvml)) = with_nvml(&[], "") else { return };
    for card in 0..9 {
        nvml.write(&format!("use-{card}"), "");
    }
    let markup = "<script>alert(1)</script>";
    let script = format!("exec perl -e '$big = \"x\" x 64e6; sleep 600' '{markup}'");
    cluster.run_script("-d --name train --gpus 1 --memory 1Gi", &script).ok();
    eventually("its use is measured", || {
        let used = report(&cluster, "train")["used"].take();
        (used["peakMemoryMib"].as_u64() > Some(60) && used["gpuBusyPercent"].as_f64() > Some(0.0))
            .then_some(())
    });
    cluster.run("exec train -- pkill -SEGV -f big").ok();
    let train = until_state(&cluster, "train", "Failed");
    assert!(
        train["used"]["peakMemoryMib"].as_u64() > Some(60)
            && train["used"]["gpuBusyPercent"].as_f64() > Some(0.0),
        "{train:#}"
    );
    assert_mentions(&cluster.run("report train").ok().stdout, &["SIGSEGV", "1024Mi", "% busy"]);
    assert_mentions(&cluster.run("explain pod train").ok().stdout, &["SIGSEGV"]);

    let Some(browser) = Browser::start() else { return };
    browser.open(cluster.run("dashboard").ok().stdout.trim());
    browser.click("Jobs");
    browser.until_it_reads(&["train", "admin", "Failed"]);
    browser.click("default/train");
    browser.until_it_reads(&["SIGSEGV", markup]);
    assert_eq!(browser.evaluate("document.querySelectorAll('main svg').length > 0"), true);
    assert_eq!(browser.console_warnings(), [(); 0].map(|()| serde_json::Value::Null));
}

#[test]
fn apply_takes_an_array_or_a_list_into_the_tokens_namespace() {
    let cluster = Cluster::start();
    let token = cluster.token("user --role user -n team");
    let list =
        serde_json::json!({"apiVersion": "v1", "kind": "List", "items": [pod("listed", "")]});
    for body in [serde_json::json!([pod("first", ""), pod("second", "")]), list] {
        assert_eq!(cluster.request_as(&token, "POST /v1/apply", &body.to_string()).status, 200);
    }
    assert_eq!(cluster.run("get pods -n team -o json").items().len(), 3);
}
