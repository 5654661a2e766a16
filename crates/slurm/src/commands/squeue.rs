//! `squeue`.

use std::cmp::Reverse;

use anyhow::ensure;
use berth_slurm_syntax::flags::Flags;
use berth_slurm_syntax::{host_list, ids, times};
use serde_json::{Value, json};

use crate::job::{Job, State};
use crate::output::{self, CLUSTER, COMMON_FLAGS, Context, Operands, UsageError, date, unix_now};
use crate::selection::{self, Filter, MIN_JOB_AGE};
use crate::table::{self, Field, Table, or_null};

const FLAGS: &str = "account/A= all/a array/r clusters/M= format/o= Format/O= iterate/i= jobs/j? json local \
    long/l me name/n= noconvert nodelist/w= noheader/h only-job-state partition/p= qos/q= sort/S= start \
    states/t= user/u= verbose/v";
const REFUSED: &str =
    "array-unique federation hide licenses/L= priority/P reservation/R= sibling steps/s? yaml";

const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

fn or_na(value: Option<impl ToString>) -> String {
    value.map_or("N/A".to_owned(), |value| value.to_string())
}

fn limit(seconds: Option<u64>) -> String {
    seconds.map_or("UNLIMITED".to_owned(), times::short)
}

fn nodes_or_reason(job: &Job) -> String {
    match job.state() {
        State::Running | State::Completing | State::Completed | State::Cancelled => job.node_list(),
        _ => format!("({})", job.reason()),
    }
}

fn expected_nodes(job: &Job) -> String {
    or_null(job.record.expected_start.map(|_| host_list::compress(&job.nodes())))
}

static FIELDS: [Field<Job>; 48] = [
    ("i", "jobarrayid", "JOBID", Job::id),
    ("A", "jobid", "JOBID", |job| job.number().to_string()),
    ("F", "arrayjobid", "ARRAY_JOB_ID", |job| job.array_number().to_string()),
    ("K", "arraytaskid", "ARRAY_TASK_ID", |job| or_na(job.task_ids())),
    ("j", "name", "NAME", |job| job.details.name.clone()),
    ("u", "username", "USER", |job| job.user().to_owned()),
    ("U", "userid", "UID", |job| or_na(job.is_slurms().then_some(job.details.uid))),
    ("P", "partition", "PARTITION", |job| job.partition().to_owned()),
    ("a", "account", "ACCOUNT", |job| job.account().to_owned()),
    ("q", "qos", "QOS", |job| job.qos().to_owned()),
    ("T", "state", "STATE", |job| job.state().name().to_owned()),
    ("t", "statecompact", "ST", |job| job.state().code().to_owned()),
    ("r", "reason", "REASON", |job| job.reason().to_owned()),
    ("R", "reasonlist", "NODELIST(REASON)", nodes_or_reason),
    ("M", "timeused", "TIME", |job| times::short(job.elapsed(unix_now()))),
    ("l", "timelimit", "TIME_LIMIT", |job| limit(job.record.duration_seconds)),
    ("L", "timeleft", "TIME_LEFT", |job| {
        limit(job.record.duration_seconds.map(|all| all.saturating_sub(job.elapsed(unix_now()))))
    }),
    ("D", "numnodes", "NODES", |job| job.record.pods.len().to_string()),
    ("N", "nodelist", "NODELIST", Job::node_list),
    ("B", "batchhost", "EXEC_HOST", |job| {
        job.nodes().first().filter(|_| job.state() != State::Pending).unwrap_or(&"n/a").to_string()
    }),
    ("Y", "schednodes", "SCHEDNODES", expected_nodes),
    ("n", "reqnodes", "REQ_NODES", |job| job.details.node_list.clone().unwrap_or_default()),
    ("x", "", "EXC_NODES", |job| job.details.exclude.clone().unwrap_or_default()),
    ("C", "numcpus", "CPUS", |job| job.cpus().to_string()),
    ("c", "mincpus", "MIN_CPUS", |job| job.details.cpus_per_task.unwrap_or(1).to_string()),
    ("m", "minmemory", "MIN_MEMORY", Job::least_memory),
    ("b", "tres-per-node gres", "TRES_PER_NODE", |job| or_na(job.gres())),
    ("f", "feature", "FEATURES", |job| or_null(job.details.constraint.as_ref())),
    ("V", "submittime", "SUBMIT_TIME", |job| date(job.record.submitted_at)),
    ("S", "starttime", "START_TIME", |job| or_na(job.start().map(date))),
    ("e", "endtime", "END_TIME", |job| or_na(job.end().map(date))),
    ("k", "comment", "COMMENT", |job| or_null(job.details.comment.as_ref())),
    ("Z", "workdir", "WORK_DIR", |job| job.details.folder.clone()),
    ("o", "command", "COMMAND", |job| or_null(job.details.command.as_ref())),
    ("E", "dependency", "DEPENDENCY", |job| or_null(job.open_dependency())),
    ("Q", "prioritylong", "PRIORITY", |job| job.record.priority.to_string()),
    ("p", "priority", "PRIORITY", |job| job.record.priority.to_string()),
    ("v", "reservation", "RESERVATION", |job| job.reservation().unwrap_or("(null)").to_owned()),
    ("", "numtasks", "TASKS", |job| job.task_count().to_string()),
    ("", "cpus-per-task", "CPUS_PER_TASK", |job| {
        job.details.cpus_per_task.unwrap_or(1).to_string()
    }),
    ("", "tres-alloc tres", "TRES_ALLOC", Job::resources),
    ("", "restartcnt", "RESTART_COUNT", |job| job.record.restarts.to_string()),
    ("", "requeue", "REQUEUE", |job| u8::from(!job.details.is_never_requeued).to_string()),
    ("", "stdin", "STDIN", Job::input_file),
    ("", "stdout", "STDOUT", Job::output_file),
    ("", "stderr", "STDERR", Job::error_file),
    ("", "cluster", "CLUSTER", |_| CLUSTER.to_owned()),
    ("", "system_comment", "SYSTEM_COMMENT", |job| or_null(job.message())),
];

fn to_json(job: &Job) -> Value {
    let record = &job.record;
    let details = &job.details;
    let is_one_task = job.folded.is_none();
    json!({
        "job_id": job.number(),
        "array_job_id": record.array.as_ref().map_or(0, |array| array.number),
        "array_task_id": record.array.as_ref().filter(|_| is_one_task).map(|array| array.index),
        "array_task_string": job.task_ids().filter(|_| !is_one_task).unwrap_or_default(),
        "name": details.name,
        "user_name": job.user(),
        "user_id": details.uid,
        "account": job.account(),
        "partition": job.partition(),
        "qos": job.qos(),
        "cluster": CLUSTER,
        "job_state": job.state().name(),
        "state_reason": job.reason(),
        "state_description": job.message().unwrap_or_default(),
        "exit_code": u32::from(job.exit_status().0) << 8,
        "priority": record.priority,
        "nodes": job.node_list(),
        "node_count": record.pods.len(),
        "cpus": job.cpus(),
        "tasks": job.task_count(),
        "tres_req_str": job.resources(),
        "tres_per_node": job.gres().unwrap_or_default(),
        "features": details.constraint.as_deref().unwrap_or_default(),
        "dependency": job.open_dependency().unwrap_or_default(),
        "time_limit": record.duration_seconds.map(|seconds| seconds.div_ceil(60)),
        "submit_time": record.submitted_at,
        "start_time": job.start().unwrap_or(0),
        "end_time": job.end().unwrap_or(0),
        "restart_cnt": record.restarts,
        "requeue": !details.is_never_requeued,
        "batch_flag": job.has_script(),
        "command": details.command.as_deref().unwrap_or_default(),
        "comment": details.comment.as_deref().unwrap_or_default(),
        "current_working_directory": details.folder,
        "standard_output": job.output_file(),
        "standard_error": job.error_file(),
    })
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[REFUSED]);
    let Some(parsed) = context.parse(&flags, words, Operands::Any(""))? else { return Ok(0) };
    // The list of `--jobs` may be a word of its own.
    ensure!(
        parsed.operands.is_empty() || parsed.has("jobs"),
        "unrecognized argument {:?}",
        parsed.operands[0]
    );
    let mut ids = selection::ids_in(&parsed, "jobs")?;
    ids.extend(ids::parse_list(&parsed.operands.join(" ")).map_err(anyhow::Error::msg)?);
    let interval = parsed.get("iterate").map(str::parse::<std::num::NonZeroU32>).transpose();
    let interval =
        interval.map_err(|_| UsageError("--iterate: write a number of seconds".into()))?;

    let mut filter = Filter::new(&parsed)?;
    let (default, states) = match (parsed.has("start"), parsed.has("long")) {
        (true, _) => (START_FORMAT, vec![State::Pending]),
        (_, is_long) => (
            if is_long { LONG_FORMAT } else { DEFAULT_FORMAT },
            vec![State::Pending, State::Running, State::Completing],
        ),
    };
    let wants_ended = filter.states.get_or_insert(states).iter().any(|state| state.has_ended());
    let variable = (default == DEFAULT_FORMAT).then_some("SQUEUE_FORMAT");
    let table = Table::new(table::chosen_format(&parsed, variable, default)?, &FIELDS)?;

    let client = context.client()?;
    let mine = parsed.has("me").to_string();
    let starts = parsed.has("start").to_string();
    loop {
        let since = (unix_now() - MIN_JOB_AGE).to_string();
        let mut query = vec![("mine", &*mine), ("starts", &*starts)];
        query.extend(wants_ended.then_some(("endedSince", &*since)));
        let mut jobs = if ids.is_empty() {
            selection::list(&client, &query)?
        } else {
            selection::find(&client, &ids, &query)?
        };
        ensure!(ids.len() != 1 || !jobs.is_empty(), "Invalid job id specified");
        jobs.retain(|job| filter.matches(job));
        if !parsed.has("array") {
            jobs = selection::fold(jobs);
        }
        if parsed.has("start") {
            jobs.sort_by_cached_key(|job| job.start().unwrap_or(i64::MAX));
        } else {
            jobs.sort_by_cached_key(|job| {
                (job.partition().to_owned(), job.state(), Reverse(job.record.priority))
            });
        }
        table::sort(&mut jobs, parsed.get("sort").unwrap_or_default(), &FIELDS)?;

        if parsed.has("json") {
            table::print_json("jobs", jobs.iter().map(to_json).collect())?;
        } else {
            if (parsed.has("long") || interval.is_some()) && !parsed.has("noheader") {
                output::print_time_of_day()?;
            }
            table.print(&jobs, !parsed.has("noheader"))?;
        }
        let Some(seconds) = interval else {
            // The process is about to end, which frees a long list faster.
            std::mem::forget(jobs);
            return Ok(0);
        };
        output::print("")?;
        std::thread::sleep(std::time::Duration::from_secs(seconds.get().into()));
    }
}
