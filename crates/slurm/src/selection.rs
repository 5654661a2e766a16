//! Finding jobs by their ids, narrowing a list of them, and folding arrays into rows.

use std::time::Duration;

use berth_client::Client;
use berth_model::indexes::Indexes;
use berth_model::{HashMap, HashSet};
use berth_slurm_syntax::flags::Parsed;
use berth_slurm_syntax::host_list;
use berth_slurm_syntax::ids::{self, JobId};
use berth_slurm_syntax::names::object_name;

use crate::job::{Job, State};

/// Keeps a request's line within what proxies take.
const NUMBERS_AT_ONCE: usize = 500;
const POLL_INTERVAL_MIN: Duration = Duration::from_millis(20);
const POLL_INTERVAL_MAX: Duration = Duration::from_secs(2);
/// How long `squeue` and `scontrol` go on listing a job that has ended.
pub const MIN_JOB_AGE: i64 = 300;

pub fn list(client: &Client, query: &[(&str, &str)]) -> anyhow::Result<Vec<Job>> {
    client.job_records(query)
}

/// An array's number stands for all its tasks.
pub fn is_named(job: &Job, id: &JobId) -> bool {
    match (&job.record.array, &id.tasks) {
        (Some(array), Some(tasks)) => array.number == id.number && tasks.contains(array.index),
        (None, Some(_)) => false,
        (_, None) => job.record.number == id.number || job.array_number() == id.number,
    }
}

/// The jobs that `ids` name, oldest first. An unknown id names none.
pub fn find(client: &Client, ids: &[JobId], query: &[(&str, &str)]) -> anyhow::Result<Vec<Job>> {
    let mut by_number: HashMap<i64, Vec<&JobId>> = HashMap::default();
    for id in ids {
        by_number.entry(id.number).or_default().push(id);
    }
    let mut jobs = Vec::new();
    for numbers in Vec::from_iter(by_number.keys().map(i64::to_string)).chunks(NUMBERS_AT_ONCE) {
        jobs.extend(list(client, &[query, &[("numbers", &numbers.join(","))]].concat())?);
    }
    jobs.retain(|job| {
        let numbers = [job.record.number, job.array_number()];
        numbers
            .iter()
            .filter_map(|number| by_number.get(number))
            .flatten()
            .any(|id| is_named(job, id))
    });
    jobs.sort_by_cached_key(|job| job.record.number);
    jobs.dedup_by_key(|job| job.record.number);
    Ok(jobs)
}

/// The one job with this number, even if it is an array's too.
pub fn find_one(client: &Client, number: i64) -> anyhow::Result<Option<Job>> {
    let jobs = list(client, &[("numbers", &number.to_string())])?;
    Ok(jobs.into_iter().find(|job| job.record.number == number))
}

/// Pauses that grow, for asking again until something has happened.
pub fn pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(POLL_INTERVAL_MIN), |pause| {
        Some(pause.mul_f64(1.25).min(POLL_INTERVAL_MAX))
    })
}

pub fn ids_in(parsed: &Parsed, flag: &str) -> anyhow::Result<Vec<JobId>> {
    let values = parsed.flags.iter().filter(|(name, _)| *name == flag);
    let lists = values.map(|(_, value)| ids::parse_list(value)).collect::<Result<Vec<_>, _>>();
    Ok(lists.map_err(anyhow::Error::msg)?.concat())
}

/// The flags with which `squeue`, `sacct` and `scancel` narrow a list. An empty one matches every job.
pub struct Filter {
    users: Vec<String>,
    names: Vec<String>,
    partitions: Vec<String>,
    accounts: Vec<String>,
    qos: Vec<String>,
    nodes: HashSet<String>,
    pub states: Option<Vec<State>>,
}

impl Filter {
    pub fn new(parsed: &Parsed) -> anyhow::Result<Self> {
        let listed =
            |flags: &[&str]| Vec::from_iter(flags.iter().flat_map(|flag| parsed.list(flag)));
        let as_given = |flags: &[&str]| listed(flags).into_iter().map(str::to_owned).collect();
        let as_objects = |flags: &[&str]| listed(flags).into_iter().map(object_name).collect();
        let nodes = host_list::expand(parsed.get("nodelist").unwrap_or_default());
        Ok(Self {
            users: as_given(&["user", "uid"]),
            names: as_given(&["name", "jobname"]),
            partitions: as_objects(&["partition"]),
            accounts: as_objects(&["account", "accounts"]),
            qos: as_objects(&["qos"]),
            nodes: nodes
                .map_err(|cause| anyhow::anyhow!("--nodelist: {cause}"))?
                .into_iter()
                .collect(),
            states: State::parse_list(&listed(&["state", "states"]))?,
        })
    }

    pub fn is_empty(&self) -> bool {
        let lists = [&self.users, &self.names, &self.partitions, &self.accounts, &self.qos];
        lists.iter().all(|list| list.is_empty()) && self.nodes.is_empty() && self.states.is_none()
    }

    pub fn names_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn matches(&self, job: &Job) -> bool {
        let allows = |wanted: &[String], name: &str| {
            wanted.is_empty() || wanted.contains(&object_name(name))
        };
        (self.users.is_empty() || self.users.iter().any(|user| job.is_of(user)))
            && (self.names.is_empty() || self.names.contains(&job.details.name))
            && allows(&self.partitions, job.partition())
            && allows(&self.accounts, job.account())
            && allows(&self.qos, job.qos())
            && (self.nodes.is_empty() || job.nodes().iter().any(|node| self.nodes.contains(*node)))
            && self.states.as_ref().is_none_or(|states| states.contains(&job.state()))
    }
}

/// Makes one row of each array's tasks that have yet to start, and another of those that are held.
pub fn fold(mut jobs: Vec<Job>) -> Vec<Job> {
    let mut waiting: HashMap<(i64, bool), (usize, Indexes)> = HashMap::default();
    let mut rows = 0;
    jobs.retain(|job| {
        let is_unstarted = job.state() == State::Pending && job.record.restarts == 0;
        let mut is_row = true;
        if let Some(array) = job.record.array.as_ref().filter(|_| is_unstarted) {
            let key = (array.number, job.record.reason() == "Held");
            let (row, indexes) = waiting.entry(key).or_insert((rows, Indexes::default()));
            indexes.insert(array.index);
            is_row = *row == rows;
        }
        rows += usize::from(is_row);
        is_row
    });
    for (row, indexes) in waiting.into_values().filter(|(_, indexes)| indexes.count() > 1) {
        jobs[row].folded = Some(indexes.to_string());
    }
    jobs
}
