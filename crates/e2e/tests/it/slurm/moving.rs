//! `berth import` and `berth simulate --replay` on Slurm's files, and `berth slurm link`.

use serde_json::{Value, json};

use crate::support::agent::SharedDir;
use crate::support::tools::project_file;
use crate::support::{CommandOutput, Pods, assert_mentions, berth, run};

const FILES: [&str; 4] = ["slurm.conf", "gres.conf", "accounts.cfg", "qos.txt"];

fn example(name: &str) -> String {
    std::fs::read_to_string(project_file("examples/slurm").join(name)).unwrap()
}

fn berth_in(dir: &SharedDir, arguments: &str) -> CommandOutput {
    run(berth().args(arguments.split(' ')).current_dir(dir.path("")), "")
}

/// `save` makes of each example what an editor would.
fn import(dir: &SharedDir, save: fn(String) -> String) -> CommandOutput {
    for name in FILES {
        dir.write(name, &save(example(name)));
    }
    berth_in(dir, &format!("import --nodes -f {}", FILES.join(" -f "))).ok()
}

#[test]
fn partitions_accounts_and_qos_are_imported_and_the_rest_is_named() {
    let dir = SharedDir::new();
    let imported = import(&dir, |text| text);
    let objects: Vec<Value> = serde_saphyr::from_multiple(&imported.stdout).unwrap();
    let named =
        |name: &str| objects.iter().find(|object| object["metadata"]["name"] == name).unwrap();
    assert_eq!(
        named("gpu-long")["spec"],
        json!({"maxTime": "168h", "defaultTime": "1h", "defaultPerGpu": {"cpu": 8}})
    );
    assert_eq!(
        named("gpu-long")["metadata"]["annotations"],
        json!({"berth.dev/partition-nodes": "gpu[01-02]", "berth.dev/shards-per-gpu": "4", "berth.dev/slurm-name": "gpu_long"})
    );
    assert_eq!(
        named("vision")["spec"],
        json!({"parent": "science", "weight": 20, "limit": {"nvidia.com/gpu": 8}, "maxTime": "48h", "groups": ["vision"]})
    );
    assert_eq!(
        (&named("high")["value"], &named("high")["preemptionPolicy"]),
        (&json!(100), &json!("Never"))
    );
    assert_eq!(
        named("gpu02")["status"]["capacity"],
        json!({"cpu": "64", "memory": "512000Mi", "nvidia.com/gpu": "4"})
    );
    assert_eq!(named("gpu02")["metadata"]["labels"]["nvidia.com/gpu.product"], "a100");
    assert_mentions(
        &imported.stderr,
        &[
            "slurm.conf:7: PriorityWeightAge",
            "MaxNodes",
            "Default=YES",
            "gres/gpu:a100=4",
            "MaxJobs",
            "users are not imported",
            "maxjobspu",
        ],
    );
    assert!(!imported.stderr.contains("SlurmctldHost"), "{}", imported.stderr);

    let from_windows = import(&dir, |text| format!("\u{feff}{}", text.replace('\n', " \r\n")));
    assert_eq!((from_windows.stdout, from_windows.stderr), (imported.stdout, imported.stderr));
    dir.write("slurm.conf", "ClusterName=lab\nPartitionName=a MaxTime=2h\n");
    berth_in(&dir, "import -f slurm.conf").refused(&[
        "slurm.conf:2",
        "PartitionName \"a\"",
        "MaxTime",
        "\"2h\"",
    ]);
    berth_in(&dir, "simulate -f slurm.conf").refused(&["berth import"]);
}

#[test]
fn a_sites_accounting_is_replayed_on_its_own_nodes() {
    let dir = SharedDir::new();
    dir.write("site.yaml", &import(&dir, |text| text).stdout);
    dir.write("month.txt", &example("month.txt"));
    let replay = "simulate -f site.yaml -f month.txt --replay -o json";
    let output = berth_in(&dir, replay);
    assert_mentions(&output.stderr, &["1 never started", "under Slurm, its jobs waited"]);
    let pods = Pods(output.items());
    assert_eq!(
        pods.in_phase("Succeeded"),
        ["job-101-0", "job-101-1", "job-102.1", "job-102.2", "job-103"]
    );
    // The array waits for the gang, which has every card, and the job for CPUs does not.
    assert_eq!(
        ["job-101-1", "job-102.2", "job-103"].map(|pod| pods.placed_at(pod)),
        [Some("0"), Some("7200"), Some("1200")]
    );
    assert_eq!(pods.node("job-103"), Some("cpu1"));

    dir.write("month.txt", &example("month.txt").replace("2026-11-02T09:20:00", "2/11/26 9:20"));
    berth_in(&dir, replay).refused(&["month.txt:7", "submit", "2/11/26 9:20"]);
    dir.write(
        "month.txt",
        "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|b|c|1|COMPLETED|0:0\n",
    );
    berth_in(&dir, replay).refused(&["Submit is missing", "--format="]);
}

#[test]
fn linking_replaces_no_other_program() {
    let dir = SharedDir::new();
    berth_in(&dir, "slurm link bin").ok();
    berth_in(&dir, "slurm link bin").ok();
    dir.write("squeue", "Slurm's own");
    berth_in(&dir, "slurm link .").refused(&["squeue", "no link to Berth"]);
    assert!(!dir.path("sbatch").exists() && dir.read("squeue") == "Slurm's own");
}
