//! Runs the Python package's own tests, over TLS and as a user.

use std::process::Command;

use crate::support::accounts::Accounts;
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::{run, tools, without_settings};

#[test]
fn the_python_package_passes_its_tests() {
    let Some((accounts, bin)) = Accounts::new().zip(tools::researchers_programs()) else { return };
    let home = accounts.add("tester", 3301);
    let cluster = Cluster::start();
    let mut agent = Agent::new(&cluster, "n1", "--fake-gpus 2xA100");
    agent.wrap(&accounts.wrapper());
    agent.start();
    let installed = SharedDir::new();
    tools::install_python_package(&bin, &installed.path("packages"));

    let login = cluster.run("address").ok().stdout;
    let words = Vec::from_iter(login.split_whitespace());
    let mut pytest = Command::new(bin.join("python"));
    without_settings(&mut pytest)
        .args(["-m", "pytest", "-q", "-p", "no:cacheprovider"])
        .arg("--basetemp")
        .arg(home.join("tmp"));
    pytest.arg(tools::project_file("python/tests"));
    pytest.envs([("BERTH_SERVER", words[2]), ("BERTH_CA", words[4])]);
    pytest.env("BERTH_TOKEN", cluster.token("tester --role user --user tester -n team"));
    pytest
        .env("HOME", &home)
        .env("PYTHONPATH", installed.path("packages"))
        .env("PATH", "/usr/local/bin:/usr/bin:/bin");
    let output = run(accounts.run_as("tester", &pytest).current_dir(&home), "");
    assert_eq!(output.code, Some(0), "{}{}", output.stdout, output.stderr);
}
