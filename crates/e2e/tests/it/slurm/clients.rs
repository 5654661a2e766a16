//! Runs the tests of submitit, Hydra, Snakemake, dask-jobqueue, Lightning and torchrun, as a user.

use std::process::Command;

use crate::support::accounts::Accounts;
use crate::support::agent::Agent;
use crate::support::cluster::Cluster;
use crate::support::tools::{self, project_file};
use crate::support::{berth, run, without_settings};

#[test]
#[ignore = "it takes minutes, and needs the clients; scripts/slurm-check runs it"]
fn programs_that_call_slurm_run_unchanged() {
    let Ok(bin) = project_file("target/tools/slurm-clients/bin").canonicalize() else {
        return tools::cannot_run("the clients are not installed; see scripts/slurm-check");
    };
    let Some(accounts) = Accounts::new() else { return };
    let home = accounts.add("tester", 3302);
    let cluster = Cluster::start();
    let _agents = ["n1", "n2"].map(|name| {
        let mut agent = Agent::new(&cluster, name, "--fake-gpus 2xA100");
        agent.wrap(&accounts.wrapper());
        agent.start();
        agent
    });
    run(berth().args(["slurm", "link"]).arg(home.join("bin")), "").ok();

    let login = cluster.run("address").ok().stdout;
    let words = Vec::from_iter(login.split_whitespace());
    let tests = project_file("crates/e2e/tests/data/slurm").canonicalize().unwrap();
    let mut pytest = Command::new(bin.join("python"));
    without_settings(&mut pytest).args([
        "-m",
        "pytest",
        "-q",
        "--durations=0",
        "-p",
        "no:cacheprovider",
        "--basetemp",
    ]);
    pytest
        .arg(home.join("tmp"))
        .arg(&tests)
        .env("PYTHONPATH", &tests)
        .env("HOME", &home)
        .env("USER", "tester");
    pytest.envs([("BERTH_SERVER", words[2]), ("BERTH_CA", words[4]), ("GLOO_SOCKET_IFNAME", "lo")]);
    pytest.env("BERTH_TOKEN", cluster.token("tester --role user --user tester -n team"));
    pytest.env("PATH", format!("{}/bin:{}:/usr/bin:/bin", home.display(), bin.display()));
    let output = run(accounts.run_as("tester", &pytest).current_dir(&home), "");
    println!("{}{}", output.stdout, output.stderr);
    assert_eq!(output.code, Some(0));
}
