//! `sbatch`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context as _, anyhow, ensure};
use berth_client::Client;
use berth_model::limits;
use berth_slurm_syntax::directives;
use berth_slurm_syntax::flags::{Flags, Parsed};
use berth_slurm_syntax::ids::JobId;

use crate::details::Kind;
use crate::job::State;
use crate::output::{self, Context, Operands, UsageError};
use crate::selection;
use crate::submit::Submission;
use crate::submit::options::{self, Options};

fn read_script(path: Option<&String>) -> std::io::Result<Vec<u8>> {
    let source: Box<dyn Read> = match path {
        Some(path) => Box::new(std::fs::File::open(path)?),
        None => Box::new(std::io::stdin()),
    };
    let mut script = Vec::new();
    source.take(limits::DATA_BYTES as u64 + 1).read_to_end(&mut script)?;
    Ok(script)
}

fn add_directives(
    context: Context,
    flags: &Flags,
    file: &str,
    script: &[u8],
    options: &mut Options,
) -> anyhow::Result<()> {
    let directives = directives::read(script)
        .map_err(|(line, cause)| anyhow!("{file}: line {line}: {cause}"))?;
    if let Some(line) = directives.ignored.first() {
        context.warn(format_args!(
            "{file}: line {line}: an #SBATCH that is indented, or follows a command, has no effect"
        ));
    }
    for directive in directives.read {
        let mut add = || {
            let parsed = flags.parse(&directive.words, false).map_err(UsageError)?;
            match parsed.operands.first().map(String::as_str) {
                None => options.add(parsed),
                Some("hetjob" | "packjob" | ":") => {
                    Err(UsageError("Berth does not support heterogeneous jobs".into()).into())
                }
                Some(word) => {
                    Err(UsageError(format!("Invalid directive: {word:?} is no flag")).into())
                }
            }
        };
        add().with_context(|| format!("{file}: line {}", directive.line))?;
    }
    options::check_one_memory_flag(options.given.flags.iter())
}

/// Gives the highest exit code of the job's tasks, or 1 for one that was stopped.
fn wait(client: &Client, number: i64) -> anyhow::Result<u8> {
    let id = [JobId { number, tasks: None, step: None }];
    for pause in selection::pauses() {
        std::thread::sleep(pause);
        let jobs = selection::find(client, &id, &[])?;
        ensure!(!jobs.is_empty(), "job {number} has been deleted");
        if jobs.iter().all(|job| job.state().has_ended()) {
            let jobs = selection::find(client, &id, &[("steps", "true")])?;
            let code = |job: &crate::job::Job| {
                job.exit_status().0.max(u8::from(job.state() != State::Completed))
            };
            return Ok(jobs.iter().map(code).max().unwrap_or(1));
        }
    }
    unreachable!("the pauses never end")
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = options::flags_of("sbatch");
    let Some(mut parsed) =
        context.parse(&flags, words, Operands::Command("[SCRIPT [ARGUMENT...]]"))?
    else {
        return Ok(0);
    };
    let operands = std::mem::take(&mut parsed.operands);
    let (path, arguments) = operands.split_first().unzip();
    ensure!(
        path.is_none_or(|path| path != ":"),
        UsageError("Berth does not support heterogeneous jobs".into())
    );
    // The command line is checked first, since a script on standard input may be long in coming.
    Options::default().add(Parsed { flags: parsed.flags.clone(), operands: Vec::new() })?;
    options::check_one_memory_flag(parsed.flags.iter())?;

    let mut options = Options::default();
    let (script, name) = if let Some(command) = parsed.get("wrap") {
        ensure!(path.is_none(), "Script arguments not permitted with --wrap option");
        (format!("#!/bin/sh\n{command}\n").into_bytes(), "wrap")
    } else {
        let file = path.map_or("standard input", String::as_str);
        let script = read_script(path).with_context(|| format!("Unable to open file {file}"))?;
        ensure!(
            script.len() <= limits::DATA_BYTES,
            "{file}: it is larger than the limit of {} MiB",
            limits::DATA_BYTES >> 20
        );
        directives::check_script(&script)
            .map_err(|cause| anyhow!("{file} is no batch script: {cause}"))?;
        add_directives(context, &flags, file, &script, &mut options)?;
        (script, path.and_then(|path| Path::new(path).file_name()?.to_str()).unwrap_or("sbatch"))
    };
    options.add(options::of_variables(&flags, "SBATCH_", None)?)?;
    options.add(parsed)?;

    let command = path
        .map(|path| std::path::absolute(path).map(|path| path.display().to_string()))
        .transpose()?;
    let script = Some((&script[..], arguments.unwrap_or_default()));
    let submission = Submission { options: &options, kind: Kind::Batch, name, command, script };
    let client = context.client()?;
    let number = submission.submit(context, &client).context("Batch job submission failed")?.number;
    if options.has("parsable") {
        output::print(number)?;
    } else if !options.has("quiet") {
        output::print(format_args!("Submitted batch job {number}"))?;
    }
    if options.has("wait") { wait(&client.waiting_for_ever(), number) } else { Ok(0) }
}
