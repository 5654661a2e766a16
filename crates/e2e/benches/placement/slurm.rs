//! `sbatch` and `squeue`, beside Slurm's own, with 10,000 jobs waiting.

use std::time::Instant;

use crate::support::agent::{Agent, SharedDir};
use crate::support::cluster::Cluster;
use crate::support::slurm::{NODE_CPUS, RealSlurm, Shell, host_name};
use crate::support::{eventually, run};
use crate::{Measurement, median};

const WAITING: usize = 10_000;
const TRIES: usize = 101;
/// Positions in the list of shells.
const BERTH: usize = 0;
const SLURM: usize = 1;

fn milliseconds(shell: &Shell, dir: &SharedDir, words: &[&str]) -> f64 {
    let mut command = shell.program(words[0], &dir.path(""));
    let started = Instant::now();
    let output = command.args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    started.elapsed().as_secs_f64() * 1000.0
}

pub fn measure() -> Vec<Measurement> {
    let slurm = RealSlurm::start(false).expect("Slurm is installed; see scripts/slurm-check");
    let cluster = Cluster::start_with(1, &[("BERTH_CALLS_PER_SECOND", "10000")]);
    let dir = SharedDir::new();
    let mut agent = Agent::new(&cluster, &host_name(), "");
    agent.command().env("BERTH_NODE_CPU", NODE_CPUS);
    agent.start();
    let shells = [Shell::of_berth(&cluster, &cluster.admin(), &dir), slurm.shell.clone()];

    dir.write("job.sh", "#!/bin/sh\n#SBATCH --time=10 --output=/dev/null\ntrue\n");
    let mut last_ids = Vec::new();
    for shell in &shells {
        let in_shell =
            |script: &str| run(&mut shell.command(&dir.path(""), script), "").ok().stdout;
        in_shell(&format!("sbatch -c {NODE_CPUS} -o /dev/null --wrap 'sleep 3600'"));
        eventually("the node is full", || in_shell("squeue -h -t running").find("wrap"));
        in_shell(&format!("seq {WAITING} | xargs -P 2 -I N sbatch --quiet -J job-N job.sh"));
        assert_eq!(in_shell("squeue -h -t pending").lines().count(), WAITING);
        last_ids.push(in_shell("sbatch --parsable job.sh").trim().to_owned());
    }

    // The two take turns, so that neither has the quieter minute.
    let compare = |what, words: &dyn Fn(usize) -> Vec<String>| {
        let once = |side: usize| {
            milliseconds(
                &shells[side],
                &dir,
                &Vec::from_iter(words(side).iter().map(String::as_str)),
            )
        };
        let mut berth_times = Vec::new();
        let mut slurm_times = Vec::new();
        for _ in 0..TRIES {
            berth_times.push(once(BERTH));
            slurm_times.push(once(SLURM));
        }
        Measurement::against(
            what,
            (median(berth_times), median(slurm_times)),
            " ms",
            "at most 1x",
            |ratio| ratio <= 1.0,
        )
    };
    let line = |text: &str| text.split(' ').map(str::to_owned).collect();
    vec![
        compare("`sbatch`, against Slurm's", &|_| line("sbatch job.sh")),
        compare("`squeue` of every job, against Slurm's", &|_| line("squeue")),
        compare("`squeue` of one job, against Slurm's", &|side| {
            line(&format!("squeue -j {}", last_ids[side]))
        }),
    ]
}
