//! The pages that need only one machine.

use crate::support::collector::Collector;
use crate::support::objects::*;
use crate::support::reader::{Reader, blocks, filled};
use crate::support::trace::{self, Mix};
use crate::support::{assert_mentions, eventually, http, tools};

#[test]
fn getting_started_and_then_a_backup_and_a_restore() {
    let reader = Reader::new();
    let [run, why, share, stop] = blocks("docs/getting-started.md");
    assert_mentions(&reader.follow(&run), &["0\n", "rank 1 of 2"]);
    assert_mentions(&reader.follow(&why), &["InsufficientGpu", "default/hog"]);
    assert_mentions(&reader.follow(&share), &["vision"]);

    let [backup, restore] = blocks("docs/operations.md");
    reader.follow(&backup);
    reader.follow("berth token create later --role viewer");
    reader.follow(&restore);
    assert!(!reader.follow("berth token list").contains("later"));
    reader.follow("berth run -- true");
    reader.follow(&stop);
}

#[test]
fn the_readme() {
    let reader = Reader::new();
    let [_, tour, _] = blocks("README.md");
    reader.write("train.py", "print('trained')");
    reader.write("pod.yaml", &lines(&[pod("p", "cpu: 100m")]));
    reader.follow("berth up --detach --fake-gpus 2xA100");
    let output = reader.follow(&filled(&tour, &[("python ", "python3 ")]));
    assert_mentions(&output, &["trained", "serve agent", "finetune-0", "Total: ", "/login?"]);
}

#[test]
fn monitoring_the_api_the_dashboard_and_access() {
    let Some(_) = tools::find("curl") else { return };
    let collector = Collector::start(None);
    let reader = Reader::new();
    let [traced] = blocks("docs/monitoring.md");
    let [list] = blocks("docs/api.md");
    reader.follow(&filled(&traced, &[("http://127.0.0.1:4318", &collector.endpoint)]));
    reader.follow("berth apply -f examples/lab.yaml");
    eventually("spans arrive", || collector.spans().pop());
    assert_mentions(&reader.follow(&list), &["finetune-0"]);

    let [link, report] = blocks("docs/dashboard.md");
    assert_mentions(
        http::get(reader.follow(&link).trim()).unwrap().header("set-cookie"),
        &["HttpOnly"],
    );
    assert_mentions(&reader.follow(&(report + "cat report.html")), &["<html", "spread"]);

    let [tokens] = blocks("docs/access.md");
    let login = format!("http://{} <own-token", reader.address);
    reader.follow("berth token create own --role viewer >own-token");
    let output = reader.follow(&filled(&tokens, &[("https://berth.example.com:7443", &login)]));
    assert_mentions(&output, &["vision-1"]);
    reader.shell("berth token list").refused(&["may not"]);
}

#[test]
fn nodes() {
    let reader = Reader::new();
    let [work, four] = blocks("docs/nodes.md");
    reader.follow(&filled(&four, &[("/tmp/berth-", "$HOME/berth-")]));
    eventually("the four nodes have joined", || {
        (reader.follow("berth get nodes").matches(" Ready ").count() == 4).then_some(())
    });
    let output = reader.follow(&filled(&work, &[("gpu-2", "n2")]));
    assert_mentions(&output, &["BERTH_CA=", "n4"]);
    assert_mentions(&reader.follow("berth get node n2"), &["Cordoned"]);
}

#[test]
fn plugins_of_both_kinds() {
    let reader = Reader::new();
    let [licence] = blocks("docs/resource-plugins.md");
    let [fpga] = blocks("docs/device-plugins.md");
    // The example keeps its state beside its program.
    reader.follow("cp -rL examples own && rm examples && mv own examples");
    assert_mentions(&reader.follow(&licence), &["27000@", "licence-seats"]);
    assert_mentions(&reader.follow(&fpga), &["dev-0,dev-1"]);
    eventually("it is unhealthy", || reader.follow("berth get devices").find("Unhealthy"));
}

#[test]
fn resources() {
    let reader = Reader::new();
    let [capacity, resize, by_hand] = blocks("docs/resources.md");
    let cluster = [
        node("gpu-1", "gpu: 4, cpu: 64, memory: 256Gi"),
        pod("train-0", "gpu: 1, cpu: 4, memory: 16Gi"),
        pod("notebook", "milli: 500"),
    ];
    reader.write("cluster.yaml", &lines(&cluster));
    reader.write("pod.yaml", &lines(&[pod("p", "gpu: 1")]));
    reader
        .follow("berth up --detach --no-agent; berth apply -f cluster.yaml; berth wait pods --all");
    assert_mentions(&reader.follow(&capacity), &["Total: 2", r#""gpu-1": 2"#]);
    reader.follow(&resize);
    reader.follow(&by_hand);
    let info = reader.follow("berth node info gpu-1");
    assert_mentions(&info, &["60 (by hand)", "240Gi (by hand)", " 12\n", "32Gi", " 1.5\n"]);
}

#[test]
fn evictions_and_packing() {
    let reader = Reader::new();
    let [_, evictions, estimates, packing, moves] = blocks("docs/benchmarks.md");
    reader.write("nodes.yaml", &lines(&[node("n", "gpu: 8")]));
    reader.write("queues.yaml", &lines(&[guaranteed_queue("owner", "gpu: 8", "")]));
    reader
        .write("philly.csv", "submit_time,duration,gpus,queue\n0,7200,8,other\n3600,60,8,owner\n");
    assert_mentions(&reader.follow(&evictions), &["1 eviction cost 8 GPU-hours"]);
    assert_mentions(&reader.follow(&estimates), &["Median error"]);

    reader.write("NODES", &trace::nodes(10));
    reader.write("PODS", &trace::pods(100, Mix::Lab));
    assert_mentions(&reader.follow(&packing), &["room", "fgd", "%"]);
    assert_mentions(&reader.follow(&moves), &["MOVES-PER-POD"]);
}
