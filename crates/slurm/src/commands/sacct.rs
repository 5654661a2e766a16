//! `sacct`.

use std::rc::Rc;

use anyhow::anyhow;
use berth_client::Client;
use berth_model::job_record::JobStep;
use berth_slurm_syntax::dates::{self, Day};
use berth_slurm_syntax::flags::{Flags, Parsed};
use berth_slurm_syntax::ids::{JobId, StepId};
use berth_slurm_syntax::{sizes, times};
use serde_json::{Value, json};

use crate::job::{Job, State};
use crate::output::{self, CLUSTER, COMMON_FLAGS, Context, Operands, date, unix_now};
use crate::selection::{self, Filter};
use crate::status::Status;
use crate::table::{self, RuledField};

const FLAGS: &str = "accounts/A= allclusters/L allocations/X allusers/a brief/b clusters/M= delimiter= \
    endtime/E= fields= format/o= helpformat/e jobs/j= json local long/l name= noconvert nodelist/N= noheader/n \
    parsable/p parsable2/P partition/r= qos/q= starttime/S= state/s= uid/u= user= verbose/v";
const REFUSED: &str = "associations/x= batch-script/B completion/c constraints/C= duplicates/D env-vars \
    federation file/f= flags/F= gid/g= group= ncpus/I= nnodes/i= reason/R= timelimit-max/K= timelimit-min/k= \
    truncate/T units= use-local-uid wckeys/W= whole-hetjob? yaml";

const DEFAULT_FIELDS: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF_FIELDS: &str = "JobID,State,ExitCode";
const LONG_FIELDS: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,ReqTRES,AllocTRES";

/// A job, or one of its steps.
struct Row {
    job: Rc<Job>,
    step: Option<JobStep>,
}

/// Berth measures a pod, so the script has what its steps have not used.
fn batch_step(job: &Job) -> Option<JobStep> {
    let pod = job.record.pods.first().filter(|_| job.has_script())?;
    let reported = job.record.steps.iter().find(|step| step.number.is_none());
    let all: u64 = job.record.pods.iter().map(|pod| pod.cpu_millis).sum();
    Some(JobStep {
        number: None,
        name: "batch".to_owned(),
        nodes: pod.node.clone()?,
        node_count: 1,
        tasks: 1,
        cpus: job.cpus_by_node()[0],
        started_at: job.record.started_at?,
        ended_at: job.record.ended_at,
        exit_code: if reported.is_some() { 0 } else { job.record.exit_code.unwrap_or(0) as u8 },
        signal: reported.map_or(0, |step| step.signal),
        cpu_millis: all.saturating_sub(job.record.steps.iter().map(|step| step.cpu_millis).sum()),
        peak_memory_kib: Some(pod.peak_memory_mib << 10).filter(|kib| *kib > 0),
    })
}

impl Row {
    /// Empty for a step.
    fn of_job(&self, value: impl FnOnce(&Job) -> String) -> String {
        if self.step.is_some() { String::new() } else { value(&self.job) }
    }

    fn either<T>(&self, of_step: impl FnOnce(&JobStep) -> T, of_job: impl FnOnce(&Job) -> T) -> T {
        self.step.as_ref().map_or_else(|| of_job(&self.job), of_step)
    }

    fn with_step(&self, job: String) -> String {
        match self.step.as_ref().map(|step| step.number) {
            Some(Some(number)) => format!("{job}.{number}"),
            Some(None) => format!("{job}.batch"),
            None => job,
        }
    }

    fn state(&self) -> State {
        let of_step = |step: &JobStep| match (self.end(), step.signal, step.exit_code) {
            (None, ..) => State::Running,
            _ if step.signal == Status::OUT_OF_MEMORY.signal => State::OutOfMemory,
            _ if self.job.state() == State::OutOfMemory
                && (step.signal, step.exit_code) != (0, 0) =>
            {
                State::OutOfMemory
            }
            (_, 0, 0) if step.ended_at.is_some() => State::Completed,
            (_, 0, 1..) => State::Failed,
            _ => State::Cancelled,
        };
        // Slurm records how a job ends as soon as it begins to stop it, but then its output is not yet whole.
        self.either(of_step, |job| {
            if job.state() == State::Completing { State::Running } else { job.state() }
        })
    }

    fn state_text(&self) -> String {
        let record = &self.job.record;
        let canceller =
            self.job.message().and_then(|message| message.strip_prefix("it was cancelled by "));
        match canceller.filter(|_| self.step.is_none() && self.state() == State::Cancelled) {
            Some(token) => format!(
                "CANCELLED by {}",
                if token == record.owner { self.job.details.uid } else { 0 }
            ),
            None => self.state().name().to_owned(),
        }
    }

    fn exit_status(&self) -> (u8, u8) {
        if self.state() == State::OutOfMemory {
            return (0, Status::OUT_OF_MEMORY.signal);
        }
        self.either(|step| (step.exit_code, step.signal), Job::exit_status)
    }

    fn start(&self) -> Option<i64> {
        self.either(|step| Some(step.started_at), |job| job.record.started_at)
    }

    fn end(&self) -> Option<i64> {
        self.step.as_ref().and_then(|step| step.ended_at).or(self.job.record.ended_at)
    }

    fn elapsed(&self) -> u64 {
        self.start().map_or(0, |start| (self.end().unwrap_or_else(unix_now) - start).max(0) as u64)
    }

    fn cpus(&self) -> u32 {
        self.either(|step| step.cpus, Job::cpus)
    }

    fn node_count(&self) -> String {
        self.either(|step| step.node_count as usize, |job| job.record.pods.len()).to_string()
    }

    fn node_list(&self) -> String {
        let nodes = self.either(|step| step.nodes.clone(), Job::node_list);
        if nodes.is_empty() { "None assigned".to_owned() } else { nodes }
    }

    fn cpu_millis(&self) -> u64 {
        self.either(
            |step| step.cpu_millis,
            |job| job.record.pods.iter().map(|pod| pod.cpu_millis).sum(),
        )
    }

    fn submitted(&self) -> String {
        date(self.either(|step| step.started_at, |job| job.record.submitted_at))
    }

    fn limit(&self, format: fn(u64) -> String) -> String {
        self.of_job(|job| job.record.duration_seconds.map_or("UNLIMITED".to_owned(), format))
    }
}

fn or_unknown(moment: Option<i64>) -> String {
    moment.map_or("Unknown".to_owned(), date)
}

fn derived_exit_code(job: &Job) -> String {
    let steps = job.record.steps.iter().filter(|step| step.number.is_some());
    let (code, signal) = steps.map(|step| (step.exit_code, step.signal)).max().unwrap_or_default();
    format!("{code}:{signal}")
}

/// A prefix means the first that it fits.
static FIELDS: [RuledField<Row>; 42] = [
    ("Account", 10, |row| row.job.account().to_owned()),
    ("AllocCPUS", 10, |row| row.cpus().to_string()),
    ("AllocNodes", 10, Row::node_count),
    ("AllocTRES", 10, |row| {
        row.either(
            |step| format!("cpu={},node={}", step.cpus, step.node_count),
            |job| job.record.started_at.map(|_| job.resources()).unwrap_or_default(),
        )
    }),
    ("Cluster", 10, |_| CLUSTER.to_owned()),
    ("Comment", 14, |row| row.of_job(|job| job.details.comment.clone().unwrap_or_default())),
    ("Constraints", 19, |row| row.of_job(|job| job.details.constraint.clone().unwrap_or_default())),
    ("CPUTime", 10, |row| times::long(row.elapsed() * u64::from(row.cpus()))),
    ("CPUTimeRAW", 10, |row| (row.elapsed() * u64::from(row.cpus())).to_string()),
    ("DerivedExitCode", 15, |row| row.of_job(derived_exit_code)),
    ("Elapsed", 10, |row| times::long(row.elapsed())),
    ("ElapsedRaw", 10, |row| row.elapsed().to_string()),
    ("End", 19, |row| or_unknown(row.end())),
    ("ExitCode", 8, |row| format!("{}:{}", row.exit_status().0, row.exit_status().1)),
    ("JobID", -12, |row| row.with_step(row.job.id())),
    ("JobIDRaw", -12, |row| row.with_step(row.job.number().to_string())),
    ("JobName", 10, |row| row.either(|step| step.name.clone(), |job| job.details.name.clone())),
    ("MaxRSS", 10, |row| {
        row.step
            .as_ref()
            .and_then(|step| step.peak_memory_kib)
            .map_or(String::new(), |kib| format!("{kib}K"))
    }),
    ("NCPUS", 10, |row| row.cpus().to_string()),
    ("NNodes", 8, Row::node_count),
    ("NodeList", 15, Row::node_list),
    ("NTasks", 8, |row| row.either(|step| step.tasks.to_string(), |_| String::new())),
    ("Partition", 10, |row| row.of_job(|job| job.partition().to_owned())),
    ("Priority", 10, |row| row.of_job(|job| job.record.priority.to_string())),
    ("QOS", 10, |row| row.of_job(|job| job.qos().to_owned())),
    ("Reason", 22, |row| {
        row.of_job(|job| {
            if job.record.reason() == "Error" { "None" } else { job.reason() }.to_owned()
        })
    }),
    ("ReqCPUS", 8, |row| row.cpus().to_string()),
    ("ReqMem", 10, |row| row.of_job(|job| sizes::show_mib(job.memory_mib()))),
    ("ReqNodes", 8, Row::node_count),
    ("ReqTRES", 10, |row| row.of_job(Job::resources)),
    ("Restarts", 8, |row| row.of_job(|job| job.record.restarts.to_string())),
    ("Start", 19, |row| or_unknown(row.start())),
    ("State", 10, Row::state_text),
    ("Submit", 19, Row::submitted),
    ("SystemComment", 15, |row| row.of_job(|job| job.message().unwrap_or_default().to_owned())),
    ("Timelimit", 10, |row| row.limit(times::long)),
    ("TimelimitRaw", 10, |row| row.limit(|seconds| seconds.div_ceil(60).to_string())),
    ("TotalCPU", 10, |row| times::of_cpu(row.cpu_millis())),
    ("UID", 6, |row| row.of_job(|job| job.details.uid.to_string())),
    ("User", 9, |row| row.of_job(|job| job.user().to_owned())),
    ("WorkDir", 20, |row| row.of_job(|job| job.details.folder.clone())),
    ("Reservation", 20, |row| row.of_job(|job| job.reservation().unwrap_or_default().to_owned())),
];

fn to_json(row: &Row) -> Value {
    let job = &row.job;
    let array = job.record.array.as_ref();
    let (code, signal) = row.exit_status();
    json!({
        "job_id": job.number(),
        "array": {"job_id": array.map_or(0, |array| array.number), "task_id": array.map(|array| array.index)},
        "name": job.details.name,
        "user": job.user(),
        "account": job.account(),
        "partition": job.partition(),
        "qos": job.qos(),
        "cluster": CLUSTER,
        "nodes": row.node_list(),
        "allocation_nodes": job.record.pods.len(),
        "state": {"current": row.state().name(), "reason": job.reason()},
        "exit_code": {"return_code": code, "signal": {"signal_id": signal}},
        "required": {"CPUs": job.cpus(), "memory": job.memory_mib()},
        "time": {
            "submission": job.record.submitted_at,
            "start": row.start().unwrap_or(0),
            "end": row.end().unwrap_or(0),
            "elapsed": row.elapsed(),
            "limit": job.record.duration_seconds.map(|seconds| seconds.div_ceil(60)),
        },
        "working_directory": job.details.folder,
    })
}

fn select(client: &Client, parsed: &Parsed, ids: &[JobId]) -> anyhow::Result<Vec<Job>> {
    let now = output::now();
    let moment = |flag: &str| {
        let parsed = parsed.get(flag).map(|text| dates::parse(text, &now, Day::Today));
        parsed
            .transpose()
            .map_err(|cause| anyhow!("Invalid time specification for --{flag}: {cause}"))
    };
    let since = moment("starttime")?.map(i64::from);
    let until = moment("endtime")?.map(i64::from);
    let mut filter = Filter::new(parsed)?;
    if let Some(states) = filter.states.as_mut().filter(|states| states.contains(&State::Running)) {
        states.push(State::Completing);
    }
    let mut jobs = if ids.is_empty() {
        let since = since.unwrap_or(now.start_of_day()?.timestamp().as_second()).to_string();
        let mine = (!parsed.has("allusers") && !filter.names_users()).to_string();
        selection::list(client, &[("steps", "true"), ("mine", &mine), ("endedSince", &since)])?
    } else {
        selection::find(client, ids, &[("steps", "true")])?
    };
    // The clocks of this machine and of the cluster may differ, so "now" leaves nothing out.
    let until = until.filter(|until| *until < now.timestamp().as_second());
    jobs.retain(|job| {
        filter.matches(job)
            && until.is_none_or(|until| job.record.submitted_at <= until)
            && since.zip(job.record.ended_at).is_none_or(|(since, end)| end >= since)
    });
    Ok(selection::fold(jobs))
}

fn rows(context: Context, parsed: &Parsed) -> anyhow::Result<Vec<Row>> {
    let ids = selection::ids_in(parsed, "jobs")?;
    let names_steps = ids.iter().any(|id| id.step.is_some());
    let mut rows = Vec::new();
    for job in select(&context.client()?, parsed, &ids)?.into_iter().map(Rc::new) {
        let is_wanted = |step: Option<StepId>| {
            !names_steps
                || ids.iter().any(|id| {
                    selection::is_named(&job, id) && (id.step.is_none() || id.step == step)
                })
        };
        rows.extend(is_wanted(None).then(|| Row { job: job.clone(), step: None }));
        if !parsed.has("allocations") && !parsed.has("json") {
            let reported = job.record.steps.iter().filter(|step| step.number.is_some()).cloned();
            let steps = batch_step(&job).into_iter().chain(reported);
            let steps = steps
                .filter(|step| is_wanted(Some(step.number.map_or(StepId::Batch, StepId::Number))));
            rows.extend(steps.map(|step| Row { job: job.clone(), step: Some(step) }));
        }
    }
    Ok(rows)
}

pub fn run(context: Context, words: &[String]) -> anyhow::Result<u8> {
    let flags = Flags::new(&[COMMON_FLAGS, FLAGS], &[REFUSED]);
    let Some(parsed) = context.parse(&flags, words, Operands::None)? else { return Ok(0) };
    if parsed.has("helpformat") {
        output::print(Vec::from_iter(FIELDS.iter().map(|(name, ..)| *name)).join("\n"))?;
    } else if parsed.has("json") {
        table::print_json("jobs", rows(context, &parsed)?.iter().map(to_json).collect())?;
    } else {
        let preset = [("brief", BRIEF_FIELDS), ("long", LONG_FIELDS)]
            .into_iter()
            .filter(|(flag, _)| parsed.has(flag));
        let given = preset
            .map(|(_, fields)| fields)
            .chain(parsed.list("format"))
            .chain(parsed.list("fields"));
        let given = Some(Vec::from_iter(given).join(",")).filter(|fields| !fields.is_empty());
        let fields =
            given.or(output::variable("SACCT_FORMAT")).unwrap_or(DEFAULT_FIELDS.to_owned());
        table::print_ruled(&parsed, &fields, &FIELDS, || rows(context, &parsed))?;
    }
    Ok(0)
}
