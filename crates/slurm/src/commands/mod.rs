//! One module for each of Slurm's commands. Each `run` gives the exit code.

pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
pub mod srun;

use std::collections::BTreeMap;

use berth_api::JobNames;
use berth_client::Client;

use crate::job::Job;

/// Keeps a request within the gateway's limit on its size.
const NAMES_AT_ONCE: usize = 10_000;

/// Cancels, holds, releases or requeues `jobs`. Gives those that were in no state for that.
fn control<'j>(client: &Client, action: &str, jobs: &'j [Job]) -> anyhow::Result<Vec<&'j Job>> {
    let mut by_namespace: BTreeMap<&str, Vec<&Job>> = BTreeMap::new();
    for job in jobs {
        by_namespace.entry(&job.record.namespace).or_default().push(job);
    }
    let mut unchanged = Vec::new();
    for (namespace, jobs) in by_namespace {
        // The last first, or a throttled array would start the tasks that are about to be cancelled.
        for jobs in jobs.rchunks(NAMES_AT_ONCE) {
            let names = jobs.iter().map(|job| job.record.name.clone()).collect();
            let done = client
                .control_jobs(action, &JobNames { namespace: namespace.to_owned(), names })?;
            unchanged.extend(
                jobs.iter().zip(done).filter(|(_, was_done)| !was_done).map(|(job, _)| *job),
            );
        }
    }
    Ok(unchanged)
}
