//! Traces of GPU jobs, each with a team and a duration, and lists of machines: those of Microsoft's
//! Philly trace, and others like them.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use berth_model::object::{Object, Spec};
use berth_model::time::{Timestamp, millis};
use berth_model::{limits, names};
use serde_json::{Value, json};

use super::table::{Header, Row};
use super::{Input, Origin, ReadError, ReadOptions, check_totals};
use crate::decode::Intake;
use crate::json::{labels_in, text};
use crate::syntax::check_name;

/// The names that each column may have.
const ARRIVAL: &[&str] = &["submit_time", "timestamp"];
const DURATION: &[&str] = &["duration"];
const GPUS: &[&str] = &["gpus", "num_gpus"];
const QUEUE: &[&str] = &["queue", "team", "cluster"];
const OTHERS: &[&str] = &["name", "gpu_time"];
const MACHINE_COLUMNS: [&str; 3] = ["machineid", "number_of_gpus", "single_gpu_mem"];
/// A spreadsheet may save a date as a count of days, which must not be taken for seconds.
const EARLIEST_TIMESTAMP: Timestamp = Timestamp::from_millis(100_000_000_000);

pub struct TraceJob {
    pub origin: Origin,
    pub name: Option<String>,
    pub arrives: Timestamp,
    pub runs_for: Duration,
    pub gpus: u64,
    pub queue: String,
    pub slurm: Option<Box<SlurmJob>>,
}

/// What Slurm's records add. Amounts are those of the whole job.
#[derive(Default)]
pub struct SlurmJob {
    pub nodes: u64,
    pub cpus: u64,
    pub memory_mib: u64,
    pub time_limit: Option<Duration>,
    pub partition: String,
    pub qos: String,
}

/// What a trace's pods depend on.
#[derive(Default)]
struct Cluster {
    largest_node: u64,
    node_labels: BTreeSet<String>,
    priority_classes: BTreeSet<String>,
}

impl SlurmJob {
    /// Gives `pod` the share of the job's member of that rank.
    fn describe(&self, pod: &mut Value, rank: u64, gpus: u64, cluster: &Cluster) {
        let share = |total: u64| total / self.nodes + u64::from(rank < total % self.nodes);
        pod["spec"]["containers"][0]["resources"]["limits"] = json!({
            names::GPU: share(gpus).to_string(),
            names::CPU: share(self.cpus).to_string(),
            names::MEMORY: format!("{}Mi", self.memory_mib / self.nodes),
        });
        if let Some(limit) = self.time_limit {
            pod["metadata"]["annotations"][names::DURATION] =
                format!("{}s", limit.as_secs()).into();
        }
        let partition = format!("{}{}", names::PARTITION_LABEL_PREFIX, self.partition);
        if cluster.node_labels.contains(&partition) {
            pod["spec"]["nodeSelector"] = json!({partition: "true"});
        }
        if cluster.priority_classes.contains(&self.qos) {
            pod["spec"]["priorityClassName"] = self.qos.as_str().into();
        }
    }
}

fn lists_machines(columns: &[String]) -> bool {
    columns.iter().any(|column| column == MACHINE_COLUMNS[0])
}

pub fn is_header(columns: &[String]) -> bool {
    let is_given = |names: &&&[&str]| columns.iter().any(|column| names.contains(&column.as_str()));
    [ARRIVAL, DURATION, GPUS, QUEUE].iter().filter(is_given).count() >= 2
        || (lists_machines(columns) && columns.len() > 1)
}

pub fn read(
    origin: &Origin,
    header: &Header,
    options: ReadOptions,
    input: &mut Input,
) -> Result<(), ReadError> {
    if header.has(MACHINE_COLUMNS[0]) {
        input.warnings.extend(header.check_columns(origin, &MACHINE_COLUMNS)?);
        return header.each_row(origin, |origin, row| match machine(&row) {
            Ok(node) => input.push(origin, node.to_string()),
            Err(cause) => Err(ReadError { origin, cause }),
        });
    }
    if !options.replay {
        let cause = "is a trace of jobs, which only `berth simulate --replay` reads";
        return Err(header.refuse(origin, cause.to_owned()));
    }
    let column = |names: &[&'static str]| {
        let missing =
            || header.refuse(origin, format!("the column {} is missing", names.join(" or ")));
        names.iter().copied().find(|name| header.has(name)).ok_or_else(missing)
    };
    let columns = [column(ARRIVAL)?, column(DURATION)?, column(GPUS)?, column(QUEUE)?];
    input.warnings.extend(header.check_columns(origin, &[&columns, OTHERS].concat())?);
    header.each_row(origin, |origin, row| {
        let job = check_totals(input.trace.len() + 1, 0).and_then(|()| job(&origin, &row, columns));
        input.trace.push(job.map_err(|cause| ReadError { origin, cause })?);
        Ok(())
    })
}

fn machine(row: &Row) -> Result<Value, String> {
    let [name, gpus, memory] = MACHINE_COLUMNS;
    row.check_width()?;
    let resources = json!({names::GPU: row.number(gpus)?.to_string()});
    let mut node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": row.text(name)}});
    node["status"] = json!({"capacity": resources, "allocatable": resources});
    let size = row.text(memory);
    if !size.is_empty() {
        let gib = size.strip_suffix("GB").and_then(|digits| digits.trim().parse::<u16>().ok());
        let gib = gib.ok_or_else(|| format!("{memory}: {size:.40?} is not a size such as 24GB"))?;
        node["metadata"]["labels"][names::GPU_MEMORY_LABEL] =
            (u32::from(gib) * 1024).to_string().into();
    }
    Ok(node)
}

fn job(
    origin: &Origin,
    row: &Row,
    [arrival, duration, gpus, queue]: [&str; 4],
) -> Result<TraceJob, String> {
    row.check_width()?;
    check_name(queue, row.text(queue)).map_err(|error| error.to_string())?;
    let date = humantime::parse_rfc3339_weak(row.text(arrival)).ok();
    let arrives = Timestamp::ZERO
        + match date.and_then(|date| date.duration_since(UNIX_EPOCH).ok()) {
            Some(since_1970) => since_1970,
            None => row
                .seconds(arrival)
                .map_err(|cause| format!("{cause}, nor a time such as 2017-10-09 07:01:55"))?,
        };
    if arrival == "timestamp" && arrives < EARLIEST_TIMESTAMP {
        return Err(format!(
            "{arrival}: {:.40?} is neither a time such as 2017-10-09 07:01:55 nor a Unix time; for seconds from the start, name the column submit_time",
            row.text(arrival)
        ));
    }
    Ok(TraceJob {
        origin: origin.clone(),
        name: Some(row.text("name").to_owned()).filter(|name| !name.is_empty()),
        arrives,
        runs_for: row.seconds(duration)?,
        gpus: row.number(gpus)?,
        queue: row.text(queue).to_owned(),
        slurm: None,
    })
}

fn object(kind: &str, name: &str, spec: Value) -> String {
    json!({"apiVersion": names::API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}).to_string()
}

impl Input {
    /// Turns the traces' jobs into pods, and creates each queue that a job names and no manifest
    /// defines. Call after every file has been read. A job with more GPUs than any node has becomes
    /// a gang. `largest_node` and `queues` describe the cluster that the input is added to.
    pub fn expand_trace(
        &mut self,
        largest_node: u64,
        mut queues: BTreeSet<String>,
    ) -> Result<(), ReadError> {
        let jobs = std::mem::take(&mut self.trace);
        let Some(start) = jobs.iter().map(|job| job.arrives).min() else { return Ok(()) };
        let mut cluster = Cluster { largest_node, ..Cluster::default() };
        for document in &self.documents {
            let object: Value = serde_json::from_str(&document.json).unwrap_or_default();
            if object["kind"] == "Queue" {
                queues.insert(text(&object["metadata"]["name"]).to_owned());
            } else if object["kind"] == "PriorityClass" {
                cluster.priority_classes.insert(text(&object["metadata"]["name"]).to_owned());
            } else if object["kind"] == "Node" {
                cluster.node_labels.extend(labels_in(&object["metadata"]["labels"]).into_keys());
                let node = Intake::default().admit(document.json.as_bytes());
                if let Ok(Some(Object { spec: Spec::Node(node), .. })) = node {
                    cluster.largest_node = cluster.largest_node.max(node.card_count.into());
                }
            }
        }
        for (number, job) in jobs.iter().enumerate() {
            if queues.insert(job.queue.clone()) {
                self.push(job.origin.clone(), object("Queue", &job.queue, json!({})))?;
            }
            let name = job.name.clone().unwrap_or_else(|| format!("job-{}", number + 1));
            self.push_job(job, &name, job.arrives.since(start), &cluster)?;
        }
        Ok(())
    }

    fn push_job(
        &mut self,
        job: &TraceJob,
        name: &str,
        submit_after: Duration,
        cluster: &Cluster,
    ) -> Result<(), ReadError> {
        let largest_node = cluster.largest_node;
        let members = match &job.slurm {
            Some(slurm) => slurm.nodes,
            None if largest_node == 0 => 1,
            None => job.gpus.div_ceil(largest_node).max(1),
        };
        if members > limits::GANG_MEMBERS.into() {
            let cause = format!(
                "its {} GPUs make a gang of {members}, and the limit is {}",
                job.gpus,
                limits::GANG_MEMBERS
            );
            return Err(ReadError { origin: job.origin.clone(), cause });
        }
        let mut metadata = json!({
            "name": name,
            "labels": {names::QUEUE_LABEL: job.queue},
            // The run time is not a declared duration: nobody knew it when the job was submitted.
            "annotations": {names::SUBMIT_AT: format!("{}ms", millis(submit_after)), names::RUNS_FOR: format!("{}ms", millis(job.runs_for))},
        });
        if members > 1 {
            self.push(
                job.origin.clone(),
                object("QueueBinding", name, json!({"queue": job.queue, "minMember": members})),
            )?;
            metadata["labels"][names::BINDING_LABEL] = name.into();
        }
        for member in 0..members {
            let mut gpus = job.gpus;
            if members > 1 {
                gpus = job.gpus.saturating_sub(member * largest_node).min(largest_node);
                metadata["name"] = format!("{name}-{member}").into();
            }
            let container =
                json!({"name": "main", "resources": {"limits": {names::GPU: gpus.to_string()}}});
            let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}});
            if let Some(slurm) = &job.slurm {
                slurm.describe(&mut pod, member, job.gpus, cluster);
            }
            self.push(job.origin.clone(), pod.to_string())?;
        }
        Ok(())
    }
}
