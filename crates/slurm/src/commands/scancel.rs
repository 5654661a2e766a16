//! `scancel`.

use anyhow::{anyhow, bail, ensure};
use berth_client::Client;
use berth_slurm_syntax::flags::Flags;
use berth_slurm_syntax::ids::{self, JobId, StepId};
use berth_slurm_syntax::names::parse_signal;
use rustix::process::Signal;

use crate::cluster;
use crate::job::{Job, State};
use crate::output::{COMMON_FLAGS, Context, Operands};
use crate::selection::{self, Filter};
use crate::steps::connect::RunningJob;
use crate::steps::protocol::Target;

const FLAGS: &str = "account/A= batch/b clusters/M= ctld full/f jobname= me name/n= nodelist/w= partition/p= \
    qos/q= quiet/Q signal/s= state/t= user/u= verbose/v";
const REFUSED: &str = "hurry/H interactive/i reservation/R= sibling= wckey=";

fn send_signal(
    context: Context,
    client: &Client,
    job: &Job,
    signal: i32,
    target: Target,
) -> anyhow::Result<()> {
    ensure!(
        job.is_slurms(),
        "job {} was not submitted by these commands, so it can only be cancelled",
        job.id()
    );
    let nodes = if target == Target::Shell { 1 } else { job.record.pods.len() };
    let pods = Vec::from_iter((0..nodes).map(|rank| job.record.pod_name(rank)));
    crate::steps::block_on(RunningJob::of(context, client, job).signal(&pods, signal, target))
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[REFUSED]);
    let Some(parsed) = context.parse(&flags, words, Operands::Any("[JOB[_TASK][.STEP]...]"))?
    else {
        return Ok(0);
    };
    let ids: Vec<JobId> =
        ids::parse_list(&parsed.operands.join(" ")).map_err(anyhow::Error::msg)?;
    let signal = parsed
        .get("signal")
        .map(parse_signal)
        .transpose()
        .map_err(|cause| anyhow!("Unknown job signal: {cause}"))?;
    let filter = Filter::new(&parsed)?;
    ensure!(
        !ids.is_empty() || !filter.is_empty() || parsed.has("me"),
        "No job identification provided"
    );

    let client = context.client()?;
    let mut jobs = if ids.is_empty() {
        // A filter means the caller's own jobs, unless the caller may cancel anyone's.
        let may_cancel_any = crate::output::variable("POD_RUN_ID").is_none()
            && cluster::caller(&client)?.is_administrator();
        selection::list(&client, &[("mine", &(parsed.has("me") || !may_cancel_any).to_string())])?
    } else {
        selection::find(&client, &ids, &[("mine", &parsed.has("me").to_string())])?
    };
    jobs.retain(|job| !job.state().has_ended() && filter.matches(job));

    let of_whole_job = match (parsed.has("full"), parsed.has("batch")) {
        (true, _) => Target::All,
        (_, true) => Target::Shell,
        _ => Target::Steps,
    };
    let kill = Signal::KILL.as_raw();
    let cancels = signal.is_none_or(|signal| signal == kill);
    let is_whole = |job: &Job| {
        ids.is_empty() || ids.iter().any(|id| id.step.is_none() && selection::is_named(job, id))
    };
    let (cancelled, signalled): (Vec<_>, Vec<_>) =
        jobs.into_iter().partition(|job| cancels && is_whole(job));
    super::control(&client, "cancel", &cancelled)?;

    let running = Vec::from_iter(signalled.iter().filter(|job| job.state() != State::Pending));
    for job in &running {
        let named = ids.iter().filter(|id| selection::is_named(job, id)).map(|id| match id.step {
            Some(StepId::Number(step)) => Target::Step(step),
            Some(StepId::Batch) => Target::Shell,
            None => of_whole_job,
        });
        for target in named.chain(ids.is_empty().then_some(of_whole_job)) {
            send_signal(context, &client, job, signal.unwrap_or(kill), target)?;
        }
    }
    let reached = |id: &&JobId| running.iter().any(|job| selection::is_named(job, id));
    if let Some(id) =
        ids.iter().find(|id| !cancels && !reached(id)).filter(|_| !parsed.has("quiet"))
    {
        bail!("Invalid job id specified: job {id} does not run, so it cannot be signalled");
    }
    Ok(0)
}
