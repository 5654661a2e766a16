//! What `sacct --parsable2` prints, as a trace of jobs.

use std::time::{Duration, UNIX_EPOCH};

use berth_model::time::{Timestamp, format_span};
use berth_model::{HashMap, limits};
use berth_slurm_syntax::names::object_name;
use berth_slurm_syntax::{sizes, times};

use super::job_trace::{SlurmJob, TraceJob};
use super::table::{Header, Row};
use super::{Input, Origin, ReadError, ReadOptions, check_totals};
use crate::syntax::check_name;

const ID: &[&str] = &["jobid", "jobidraw"];
const RESOURCES: &[&str] = &["alloctres", "reqtres"];
const NEEDED: [(&[&str], &str); 4] = [
    (&["submit"], "Submit"),
    (&["elapsed", "elapsedraw", "end"], "Elapsed"),
    (RESOURCES, "AllocTRES"),
    (&["account", "partition"], "Account"),
];
const FORMAT: &str =
    "JobID,Account,Partition,QOS,Submit,Eligible,Start,Elapsed,Timelimit,AllocTRES";

pub fn is_header(columns: &[String]) -> bool {
    columns.len() > 1 && columns.iter().any(|column| ID.contains(&column.as_str()))
}

/// The first of `columns` that has a value.
fn text<'r>(row: &'r Row, columns: &[&str]) -> &'r str {
    let mut values = columns.iter().map(|column| row.text_beside("jobname", column));
    values.find(|value| !value.is_empty()).unwrap_or_default()
}

/// `None` if it has not come. Local times are taken as UTC, since only their differences count.
fn moment(row: &Row, column: &str) -> Result<Option<Timestamp>, String> {
    let text = text(row, &[column]);
    if ["", "Unknown", "None"].contains(&text) {
        return Ok(None);
    }
    let date = humantime::parse_rfc3339_weak(text)
        .ok()
        .and_then(|date| date.duration_since(UNIX_EPOCH).ok());
    let unix = text.parse::<u32>().ok().filter(|seconds| *seconds > 100_000_000);
    let since_1970 = date.or(unix.map(|seconds| Duration::from_secs(seconds.into())));
    let since_1970 = since_1970.ok_or_else(|| {
        format!("{column}: {text:.40?} is not a time such as 2026-12-01T09:30:00")
    })?;
    Ok(Some(Timestamp::ZERO + since_1970))
}

fn run_time(row: &Row, start: Option<Timestamp>) -> Result<Option<Duration>, String> {
    let seconds = match (text(row, &["elapsedraw"]), text(row, &["elapsed"])) {
        ("", "") => return Ok(start.zip(moment(row, "end")?).map(|(start, end)| end.since(start))),
        ("", span) => {
            times::parse_span(span).map_err(|cause| format!("elapsed: {span:.40?}: {cause}"))?
        }
        (raw, _) => raw
            .parse::<u32>()
            .map_err(|_| format!("elapsedraw: {raw:.40?} is not a number of seconds"))?
            .into(),
    };
    Ok(Some(Duration::from_secs(seconds)))
}

/// `sacct` writes `1.50G` where a flag would need `1536M`.
fn mib(text: &str) -> Option<u64> {
    let unit = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let count: f64 = text[..text.len() - unit.len()].parse().ok()?;
    Some((count * sizes::parse_mib(&format!("1024{unit}")).ok()? as f64 / 1024.0).ceil() as u64)
}

/// `None` for a job that never started. Also gives how long it waited under Slurm, if that is known.
fn job(
    origin: &Origin,
    row: &Row,
    has_starts: bool,
) -> Result<Option<(TraceJob, Option<Duration>)>, String> {
    let submitted = moment(row, "submit")?.ok_or("submit: is empty")?;
    let arrives = moment(row, "eligible")?.unwrap_or(submitted).max(submitted);
    let start = moment(row, "start")?;
    let runs_for = run_time(row, start)?;
    let has_run = start.is_some() || (!has_starts && runs_for > Some(Duration::ZERO));
    let resources = text(row, RESOURCES);
    let Some(runs_for) = runs_for.filter(|_| has_run && !resources.is_empty()) else {
        return Ok(None);
    };

    let mut slurm = SlurmJob { nodes: 1, ..SlurmJob::default() };
    let mut gpus = None;
    let mut typed_gpus = 0;
    for (name, amount) in
        resources.split(',').map(|part| part.split_once('=').unwrap_or((part, "")))
    {
        let invalid = || format!("alloctres: {resources:.80?} has no amount for {name:.40}");
        let count = || amount.parse::<u32>().map(u64::from).map_err(|_| invalid());
        match name {
            "cpu" => slurm.cpus = count()?,
            "node" => slurm.nodes = count()?.max(1),
            "mem" => slurm.memory_mib = mib(amount).ok_or_else(invalid)?,
            "gres/gpu" => gpus = Some(count()?),
            _ if name.starts_with("gres/gpu:") => typed_gpus += count()?,
            _ => {}
        }
    }
    if slurm.nodes > limits::GANG_MEMBERS.into() {
        return Err(format!(
            "it has {} nodes, and the limit is {}",
            slurm.nodes,
            limits::GANG_MEMBERS
        ));
    }
    // A word such as `Partition_Limit` is no limit that the user gave.
    slurm.time_limit = times::parse_limit(text(row, &["timelimit", "timelimitraw"]))
        .ok()
        .flatten()
        .map(Duration::from_secs);
    slurm.partition = object_name(text(row, &["partition"]));
    slurm.qos = object_name(text(row, &["qos"]));
    let queue = object_name(text(row, &["account", "partition"]));
    let queue = if queue.is_empty() { berth_model::names::DEFAULT_QUEUE.to_owned() } else { queue };
    check_name("account", &queue).map_err(|error| error.to_string())?;
    let job = TraceJob {
        origin: origin.clone(),
        name: Some(format!("job-{}", object_name(&text(row, ID).replace('_', ".")))),
        arrives,
        runs_for: runs_for.max(Duration::from_secs(1)),
        gpus: gpus.unwrap_or(typed_gpus),
        queue,
        slurm: Some(Box::new(slurm)),
    };
    Ok(Some((job, start.map(|start| start.since(arrives)))))
}

pub fn read(
    origin: &Origin,
    header: Header,
    options: ReadOptions,
    input: &mut Input,
) -> Result<(), ReadError> {
    if !options.replay {
        return Err(header.refuse(
            origin,
            "is a list of Slurm's jobs, which only `berth simulate --replay` reads".to_owned(),
        ));
    }
    let has_end_alone = !header.has("elapsed") && !header.has("elapsedraw") && !header.has("start");
    let missing =
        NEEDED.iter().find(|(columns, _)| !columns.iter().any(|column| header.has(column)));
    if let Some(column) = missing.map(|(_, name)| *name).or(has_end_alone.then_some("Elapsed")) {
        return Err(header.refuse(
            origin,
            format!("the column {column} is missing; run sacct with --format={FORMAT}"),
        ));
    }
    let header = header.without_quotes();
    let mut runs: HashMap<String, u32> = HashMap::default();
    let mut waits = Vec::new();
    let mut unstarted = 0;
    header.each_row(origin, |origin, row| {
        let is_step = text(&row, ID).contains('.');
        let read = check_totals(input.trace.len() + 1, 0).and_then(|()| {
            if is_step { Ok(None) } else { job(&origin, &row, header.has("start")) }
        });
        let Some((mut job, wait)) = read.map_err(|cause| ReadError { origin, cause })? else {
            unstarted += usize::from(!is_step);
            return Ok(());
        };
        // A job that was requeued has a row for each run.
        let name = job.name.get_or_insert_default();
        let earlier = runs.entry(name.clone()).or_default();
        if *earlier > 0 {
            *name += &format!("-r{earlier}");
        }
        *earlier += 1;
        let nodes = job.slurm.as_ref().map_or(1, |slurm| slurm.nodes as usize);
        waits.extend(wait.map(|wait| (wait, nodes)));
        input.trace.push(job);
        Ok(())
    })?;

    if unstarted > 0 {
        input
            .warnings
            .push(format!("{origin}: of its jobs, {unstarted} never started, and are left out"));
    }
    if !waits.is_empty() {
        waits.sort();
        // The report counts pods, of which a job has one for each node.
        let pods: usize = waits.iter().map(|(_, nodes)| nodes).sum();
        let total: f64 = waits.iter().map(|(wait, nodes)| wait.as_secs_f64() * *nodes as f64).sum();
        let [mean, longest] =
            [total / pods as f64, waits[waits.len() - 1].0.as_secs_f64()].map(format_span);
        input.notes.push(format!("{origin}: under Slurm, its jobs waited {mean} on average, counting each once for each of its nodes, and {longest} at most"));
    }
    Ok(())
}
