//! Slurm's commands. `clients` and `differential` are slow, and `scripts/slurm-check` runs them.

mod clients;
mod differential;
mod jobs;
mod moving;

use crate::support::CommandOutput;
use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::slurm::Shell;
use crate::support::tools::project_file;

/// Two nodes with four CPUs and two cards each, and a user's shell.
struct Lab {
    agents: Vec<Agent>,
    cluster: Cluster,
    dir: SharedDir,
    shell: Shell,
}

impl Lab {
    fn start() -> Self {
        let cluster = Cluster::start();
        let dir = SharedDir::new();
        let join = |name| {
            let mut agent = Agent::new(&cluster, name, "--fake-gpus 2xA100");
            agent.command().env("BERTH_NODE_CPU", "4");
            agent.start();
            agent
        };
        let agents = ["n1", "n2"].map(join).into();
        let is_root = rustix::process::geteuid().is_root();
        let token =
            if is_root { cluster.token("ada --role user -n team") } else { cluster.admin() };
        let shell = Shell::of_berth(&cluster, &token, &dir);
        Self { agents, cluster, dir, shell }
    }

    /// With the functions of the prelude. Jobs may write in the folders that it makes.
    fn run(&self, script: &str) -> CommandOutput {
        let prelude = project_file("crates/e2e/tests/data/slurm/prelude.sh");
        self.shell.run(
            &self.dir.path(""),
            &format!("N=job; umask 0; . '{}'; {script}", prelude.display()),
        )
    }

    #[track_caller]
    fn assert_prints(&self, script: &str, expected: &[&str]) {
        let output = self.run(script);
        assert_eq!(Vec::from_iter(output.stdout.lines()), expected, "{script}\n{output:#?}");
    }
}
