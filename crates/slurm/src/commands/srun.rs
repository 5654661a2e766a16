//! `srun`: a step of the job that it is in or that it names, or else a job of its own with one step.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use berth_slurm_syntax::patterns::Values;
use berth_slurm_syntax::requests::{Gpus, Gres};
use tokio::io::AsyncRead;

use crate::attended::{self, Allocation};
use crate::details::Kind;
use crate::job::{Job, State};
use crate::output::{self, Context, Operands, UsageError, variable};
use crate::status::Status;
use crate::steps::connect::RunningJob;
use crate::steps::interrupts::Interrupts;
use crate::steps::launch::Step;
use crate::steps::protocol::{StepCards, StepRequest};
use crate::submit::Submission;
use crate::submit::options::{self, Options};
use crate::submit::variables::{self, Exported};
use crate::{node, selection};

/// A step has these of its job, whatever it says.
const OF_A_JOB_ONLY: &str = "account begin comment constraint cpus-per-gpu dependency hold immediate mail-type \
    mail-user mem mem-per-cpu mem-per-gpu partition qos signal";
/// Outside a job, `SLURM_PARTITION` and its like set these flags.
const FROM_SLURM_VARIABLES: [&str; 7] =
    ["account", "partition", "qos", "time", "constraint", "gres", "reservation"];

fn step_request(options: &Options, name: &str) -> StepRequest {
    let whole = |gpus: &Gpus| gpus.milli.div_ceil(1000) as u32;
    let cards = match (&options.gpus_per_task, &options.gres, &options.gpus) {
        (Some(each), ..) if each.milli % 1000 == 0 && !options.has("gpu-bind") => {
            Some(StepCards::PerTask(whole(each)))
        }
        (_, Some(Gres::None), _) => Some(StepCards::PerNode(0)),
        (_, Some(Gres::Cards(each)), _) => Some(StepCards::PerNode(whole(each))),
        (.., Some(all)) => Some(StepCards::Total(whole(all))),
        _ => None,
    };
    let cards = options.tasks_per_gpu.map(StepCards::SharedBy).or(cards);
    let says_what_it_takes = options.has("exact")
        || options.has("exclusive")
        || options.tasks.is_some()
        || cards.is_some();
    let overlaps =
        options.has("overlap") || options.has("jobid") || variable("SLURM_OVERLAP").is_some();
    StepRequest {
        name: options.get("job-name").unwrap_or(name).to_owned(),
        nodes: options.nodes,
        tasks: options.tasks,
        tasks_per_node: options.tasks_per_node,
        cpus_per_task: options.cpus_per_task,
        cards,
        node_list: options.node_list.clone(),
        exclude: options.exclude.clone(),
        first_rank: options.get("relative").and_then(|rank| rank.parse().ok()),
        is_exact: says_what_it_takes && !overlaps,
        overlaps,
        preserves_variables: options.has("preserve-env"),
        binds_no_cards: options.has("gpu-bind"),
    }
}

fn input(options: &Options) -> anyhow::Result<Option<Box<dyn AsyncRead + Unpin>>> {
    // Reading a terminal from the background would stop this process.
    let stdin = std::io::stdin();
    let is_in_background =
        rustix::termios::tcgetpgrp(&stdin).is_ok_and(|group| group != rustix::process::getpgrp());
    Ok(match options.get("input").unwrap_or("all") {
        "none" => None,
        "all" if is_in_background => None,
        "all" => Some(Box::new(tokio::io::stdin())),
        path if path.contains('%') || path.parse::<u32>().is_ok() => {
            bail!("Berth supports only all, none and one file for --input")
        }
        path => Some(Box::new(tokio::fs::File::from_std(
            std::fs::File::open(path).with_context(|| format!("--input: {path}"))?,
        ))),
    })
}

fn file<'o>(options: &'o Options, flag: &str) -> anyhow::Result<Option<&'o str>> {
    match options.get(flag) {
        Some("none") => Ok(Some("/dev/null")),
        Some(task) if task.parse::<u32>().is_ok() => {
            bail!("Berth does not support a task's number for --{flag}")
        }
        other => Ok(other.filter(|name| *name != "all")),
    }
}

/// `is_of_callers_job` says that this process has the job's `SLURM_*`.
fn step<'a>(
    context: Context,
    options: &'a Options,
    command: &'a [String],
    is_of_callers_job: bool,
) -> anyhow::Result<Step<'a>> {
    let of_job = variable("SLURM_EXPORT_ENV").filter(|_| is_of_callers_job);
    let Exported { mut inherited, named } =
        Exported::new(options.get("export").or(of_job.as_deref()));
    inherited.retain(|name, _| {
        is_of_callers_job || !name.starts_with("SLURM_") || variables::is_setting(name)
    });
    let mut variables = node::variables::for_step(
        inherited,
        is_of_callers_job && variable("POD_SLURM_JOB").is_some(),
    );
    variables.extend(named.into_iter().filter(|(name, _)| !node::variables::is_of_pod(name)));

    let has_terminal = options.has("pty") && std::io::stdin().is_terminal();
    if options.has("pty") && !has_terminal {
        context.warn("standard input is no terminal, so --pty has no effect");
    }
    let wait = options.get("wait").map(str::parse::<u32>).transpose();
    let wait = wait.map_err(|_| UsageError("--wait: write a number of seconds".into()))?;
    let here = std::env::current_dir().context("finding the working folder")?;
    Ok(Step {
        request: step_request(options, name_of(command)),
        command,
        folder: options
            .get("chdir")
            .map_or(here.clone(), |folder| here.join(folder))
            .display()
            .to_string(),
        variables,
        pattern_values: Values::default(),
        output: file(options, "output")?,
        error: file(options, "error")?,
        appends: options.appends().unwrap_or(variable("SLURM_OPEN_MODE").as_deref() == Some("a")),
        input: input(options)?,
        has_terminal,
        is_labelled: options.has("label"),
        is_unbuffered: options.has("unbuffered"),
        kills_on_bad_exit: options
            .given
            .get("kill-on-bad-exit")
            .map(str::to_owned)
            .or(variable("SLURM_KILL_BAD_EXIT"))
            .is_some_and(|value| value != "0"),
        wait: wait
            .filter(|seconds| *seconds > 0)
            .map(|seconds| Duration::from_secs(seconds.into())),
        time_limit: options.time_limit.map(Duration::from_secs),
    })
}

fn name_of(command: &[String]) -> &str {
    Path::new(&command[0]).file_name().and_then(|name| name.to_str()).unwrap_or("srun")
}

async fn run_in_job(
    context: Context,
    options: &Options,
    command: &[String],
    number: i64,
) -> anyhow::Result<Status> {
    for flag in OF_A_JOB_ONLY.split_whitespace().filter(|flag| options.has(flag)) {
        context.warn(format_args!("--{flag} has no effect on a step of a job that runs"));
    }
    if let Some(model) = options.gpu_model() {
        context.warn(format_args!("a step has its job's cards, whether or not they are {model}"));
    }
    let mut interrupts = Interrupts::listen()?;
    let is_of_callers_job =
        variable("SLURM_JOB_ID").or(variable("SLURM_JOBID")) == Some(number.to_string());
    let step = step(context, options, command, is_of_callers_job)?;
    if let Some(running) = RunningJob::around(context).filter(|job| job.number == number) {
        let name = variable("SLURM_JOB_NAME").unwrap_or_default();
        let user = output::login();
        let array = || {
            Some((
                variable("SLURM_ARRAY_JOB_ID")?.parse().ok()?,
                variable("SLURM_ARRAY_TASK_ID")?.parse().ok()?,
            ))
        };
        let pattern_values =
            Values { job: number, array: array(), name: &name, user: &user, ..Values::default() };
        return Step { pattern_values, ..step }.run(context, &running, &mut interrupts).await;
    }
    let client = context.client()?;
    let job: Job = selection::find_one(&client, number)?
        .with_context(|| format!("Invalid job id specified: {number}"))?;
    ensure!(
        job.state() == State::Running,
        "job {number} is {}; if it is over, unset SLURM_JOB_ID",
        job.state().name()
    );
    ensure!(job.is_slurms(), "job {number} was not submitted by these commands; use `berth exec`");
    let running = RunningJob::of(context, &client, &job);
    Step { pattern_values: job.pattern_values(), ..step }
        .run(context, &running, &mut interrupts)
        .await
}

async fn run_as_job(
    context: Context,
    options: &Options,
    command: &[String],
) -> anyhow::Result<Status> {
    let mut interrupts = Interrupts::listen()?;
    let mut step = step(context, options, command, false)?;
    // The job was laid out for this step, and keeps its time.
    let StepRequest { name, binds_no_cards, .. } = step.request;
    (step.request, step.time_limit) =
        (StepRequest { name, binds_no_cards, ..StepRequest::default() }, None);
    let submission = Submission {
        options,
        kind: Kind::Attended,
        name: name_of(command),
        command: Some(command[0].clone()),
        script: None,
    };
    let allocation = Allocation::make(context, submission, &mut interrupts).await?;
    let attending = allocation.attend().await;
    let step = Step { pattern_values: allocation.job.pattern_values(), ..step };
    let result = step.run(context, &allocation.running, &mut interrupts).await;
    attended::release(
        attending,
        result.as_ref().map_or(Status::exited(1), |status| *status),
        &mut interrupts,
    )
    .await;
    if result.as_ref().is_ok_and(|status| status.signal > 0) {
        allocation.say_if_stopped(context)?;
    }
    result
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = options::flags_of("srun");
    let Some(mut parsed) =
        context.parse(&flags, words, Operands::Command("COMMAND [ARGUMENT...]"))?
    else {
        return Ok(0);
    };
    let command = std::mem::take(&mut parsed.operands);
    ensure!(!command.is_empty(), "No command given to execute.");
    ensure!(
        !command.iter().any(|word| word == ":"),
        UsageError("Berth does not support heterogeneous jobs".into())
    );
    options::check_one_memory_flag(parsed.flags.iter())?;
    let of_job = variable("SLURM_JOB_ID").or(variable("SLURM_JOBID"));
    let job = parsed
        .get("jobid")
        .or(of_job.as_deref())
        .map(|id| id.parse().with_context(|| format!("Invalid job id {id}")));
    let job: Option<i64> = job.transpose()?;

    let mut options = Options::default();
    if job.is_none() {
        options.add(options::of_variables(&flags, "SLURM_", Some(&FROM_SLURM_VARIABLES))?)?;
    }
    options.add(options::of_variables(&flags, "SRUN_", None)?)?;
    options.add(parsed)?;
    let status = crate::steps::block_on(async {
        match job {
            Some(number) => run_in_job(context, &options, &command, number).await,
            None => run_as_job(context, &options, &command).await,
        }
    });
    status.map(Status::exit_code)
}
