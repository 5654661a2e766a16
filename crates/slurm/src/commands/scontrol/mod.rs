//! `scontrol`.

mod show;
mod update;

use anyhow::{Context as _, bail, ensure};
use berth_client::Client;
use berth_slurm_syntax::flags::Flags;
use berth_slurm_syntax::ids;

use crate::job::{Job, State};
use crate::output::{self, COMMON_FLAGS, Context, Operands};
use crate::selection;

const FLAGS: &str = "all/a clusters/M= details/d local oneliner/o quiet/Q verbose/v";
const REFUSED: &str = "federation future/F hide sibling uid/u=";
const USAGE: &str = "COMMAND

Commands:
  show job [ID] | node [NAMES] | partition [NAME] | config | hostnames [LIST] | hostlist NAMES
  hold | release | requeue IDS
  update JobId=ID | NodeName=NAMES | PartitionName=NAME, and then KEY=VALUE...
  ping";

/// Whether `word` is `whole`, or at least `least` letters of it, in any case.
fn is_short_for(word: &str, whole: &str, least: usize) -> bool {
    word.len() >= least && whole.starts_with(&word.to_lowercase())
}

/// Fails unless each id names a job.
fn jobs_named(
    client: &Client,
    words: &[String],
    query: &[(&str, &str)],
) -> anyhow::Result<Vec<Job>> {
    let list = Vec::from_iter(words.iter().map(|word| word.rsplit('=').next().unwrap_or_default()))
        .join(" ");
    let ids = ids::parse_list(&list).map_err(anyhow::Error::msg)?;
    ensure!(!ids.is_empty(), "a job's id is needed");
    let jobs = selection::find(client, &ids, query)?;
    match ids.iter().find(|id| !jobs.iter().any(|job| selection::is_named(job, id))) {
        Some(unknown) => bail!("Invalid job id specified for job {unknown}"),
        None => Ok(jobs),
    }
}

fn unfinished(mut jobs: Vec<Job>) -> anyhow::Result<Vec<Job>> {
    let first = jobs.first().map(Job::id).unwrap_or_default();
    jobs.retain(|job| !job.state().has_ended());
    ensure!(!jobs.is_empty(), "Job has already finished for job {first}");
    Ok(jobs)
}

fn requeue(client: &Client, mut jobs: Vec<Job>) -> anyhow::Result<()> {
    let first = jobs[0].id();
    jobs.retain(|job| job.state() != State::Pending);
    ensure!(!jobs.is_empty(), "Job is pending execution for job {first}");
    if let Some(job) = super::control(client, "requeue", &jobs)?.first() {
        let why = if job.details.is_never_requeued {
            "it has --no-requeue, or no script"
        } else {
            "it is ending"
        };
        bail!("job {} cannot be requeued: {why}", job.id());
    }
    Ok(())
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[REFUSED]);
    let Some(parsed) = context.parse(&flags, words, Operands::Any(USAGE))? else { return Ok(0) };
    let (verb, rest) = parsed.operands.split_first().context("a command is needed; see --help")?;
    let is = |whole: &str, least: usize| is_short_for(verb, whole, least);
    if is("show", 2) {
        show::run(context, rest, parsed.has("oneliner"))?;
    } else if is("update", 1) {
        update::run(&context.client()?, rest)?;
    } else if is("hold", 4) || is("uhold", 5) || is("release", 3) {
        let client = context.client()?;
        let action = if is("release", 3) { "release" } else { "hold" };
        super::control(&client, action, &unfinished(jobs_named(&client, rest, &[])?)?)?;
    } else if is("requeue", 3) {
        let client = context.client()?;
        requeue(&client, unfinished(jobs_named(&client, rest, &[])?)?)?;
    } else if is("ping", 3) {
        let client = context.client()?;
        crate::cluster::caller(&client)?;
        output::print(format_args!("Slurmctld(primary) at {} is UP", client.server()))?;
    } else if is("version", 4) {
        output::print(format_args!("slurm {}", output::SLURM_VERSION))?;
    } else {
        bail!("Berth does not support the command {verb:?}; see --help");
    }
    Ok(0)
}
