//! How well the policies pack, and what `simulate` reports.

use serde_json::Value;

use crate::support::recount::recount;
use crate::support::trace::{self, Mix};
use crate::support::{CommandOutput, assert_mentions, berth, run};

fn simulate_trace(nodes: &str, pods: &str, flags: &str) -> CommandOutput {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, nodes).unwrap();
    run(
        berth()
            .args(["simulate", "-f"])
            .arg(file.path())
            .args(["-f", "-"])
            .args(flags.split_whitespace()),
        pods,
    )
    .ok()
}

#[test]
fn no_policy_overcommits_and_every_run_is_the_same() {
    let nodes = trace::nodes(60);
    let pods = trace::pods(600, Mix::Lab);
    let allocated = ["room", "best-fit", "spread", "fgd"].map(|policy| {
        let place = || simulate_trace(&nodes, &pods, &format!("--policy {policy} -o json")).items();
        let placed = place();
        assert_eq!(placed, place(), "{policy}");
        recount(&nodes, &pods, &placed)
    });
    assert!(allocated[0] > 0.92 && allocated[0] > allocated[2], "{allocated:?}");
}

#[test]
fn a_mix_in_which_every_pod_differs_is_placed_without_overcommitting() {
    let nodes = trace::nodes(150);
    let pods = trace::pods(2000, Mix::Varied);
    assert!(recount(&nodes, &pods, &simulate_trace(&nodes, &pods, "-o json").items()) > 0.95);
}

#[test]
fn the_default_leaves_at_most_three_percent_more_idle_than_fgd() {
    let cases =
        [(Mix::Lab, 8, 40), (Mix::Lab, 100, 4), (Mix::Training, 20, 40), (Mix::Varied, 30, 10)];
    for (mix, nodes, seeds) in cases {
        for protocol in ["fill", "drop"] {
            let flags = format!("--protocol {protocol} --policy room,fgd --seeds {seeds} -o json");
            let figures =
                simulate_trace(&trace::nodes(nodes), &trace::pods(2000, mix), &flags).json();
            let idle = |result: &Value| result["idleGpus"].as_f64().unwrap();
            for pair in figures["results"].as_array().unwrap().chunks(2) {
                // A tenth of a card is what the seeds alone move a small cluster's mean by.
                assert!(
                    idle(&pair[0]) <= 1.03 * idle(&pair[1]) + 0.1,
                    "{mix:?} on {nodes} nodes, {protocol}: {pair:?}"
                );
            }
        }
    }
}

#[test]
fn moving_shares_leaves_fewer_gpus_idle_within_the_bound_on_moves() {
    let drop = |flags: &str| {
        let flags = format!("--protocol drop --policy room --seeds 4 -o json {flags}");
        let figures =
            simulate_trace(&trace::nodes(40), &trace::pods(2000, Mix::Lab), &flags).json();
        figures["results"][0].clone()
    };
    let without = drop("");
    let with = drop("--moves");
    let figure = |result: &Value, name: &str| result[name].as_f64().unwrap();
    assert!(figure(&with, "idleGpus") < figure(&without, "idleGpus"), "{with} {without}");
    assert!((0.001..=0.1).contains(&figure(&with, "movesPerPod")), "{with}");
}

#[test]
fn the_report_gives_allocation_stranding_waits_and_reasons() {
    let nodes = "sn,cpu_milli,memory_mib,gpu,model\nn,4000,4096,4,T4\n";
    let pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\na,4000,1,1,1000,0,60\nb,4000,1,1,500,20,60\n";
    let report = simulate_trace(nodes, pods, "--replay").stdout;
    let report = report
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
        .collect::<String>();
    let expected = [
        "T4 4 1 25.0% 3 3\n",
        "20.0% on average",
        "default 2 0 20s 0s 40s 40s 0 0\n",
        "GPU share 1 0 40s 40s 40s 40s 0 0\n",
        "InsufficientResources 1 0 0/1 nodes fit: 1 with insufficient cpu (needs 4, most free 0)\n",
    ];
    assert_mentions(&report, &expected);
}

#[test]
fn the_sharing_example_reclaims_and_finishes() {
    let input = include_str!("../../../../../examples/sharing.yaml");
    let output = run(berth().args(["simulate", "-f", "-"]), input).ok();
    assert_mentions(&output.stdout, &["18 finished", "8 evictions cost 1.33 GPU-hours"]);
}

#[test]
fn the_example_runs_with_no_warning() {
    let output = run(
        berth().args(["simulate", "-f", "-"]),
        include_str!("../../../../../examples/lab.yaml"),
    )
    .ok();
    assert_eq!(output.stderr, "");
    assert_mentions(&output.stdout, &["of 21 pods: 4 running, 0 waiting, 17 finished"]);
}
