//! `scontrol show`.

use anyhow::{Context as _, anyhow, bail, ensure};
use berth_client::Client;
use berth_model::limits;
use berth_slurm_syntax::{host_list, times};

use super::{is_short_for, jobs_named};
use crate::cluster::{self, Node, Queues};
use crate::details::Memory;
use crate::job::{Job, State};
use crate::output::{self, CLUSTER, Context, SLURM_VERSION, date, unix_now};
use crate::selection::{self, MIN_JOB_AGE};
use crate::table::{or_null, print_entity};

fn limit(seconds: Option<u64>) -> String {
    seconds.map_or("UNLIMITED".to_owned(), times::long)
}

fn describe_job(job: &Job) -> Vec<String> {
    let record = &job.record;
    let details = &job.details;
    let moment = |moment: Option<i64>| moment.map_or("Unknown".to_owned(), date);
    let mut array = String::new();
    if let Some((task, tasks)) = record.array.as_ref().zip(job.task_ids()) {
        array = format!(" ArrayJobId={} ArrayTaskId={tasks}", task.number);
        array.extend(task.throttle.map(|throttle| format!(" ArrayTaskThrottle={throttle}")));
    }
    let (code, signal) = job.exit_status();
    let memory = if let Some(Memory::PerCpu(_)) = details.memory { "CPU" } else { "Node" };
    let file = |key: &str, path: String| job.has_script().then(|| format!("{key}={path}"));
    let lines = [
        Some(format!("JobId={}{array} JobName={}", job.number(), details.name)),
        Some(format!("UserId={}({})", job.user(), details.uid)),
        Some(format!("Priority={} Account={} QOS={}", record.priority, job.account(), job.qos())),
        Some(format!(
            "JobState={} Reason={} Dependency={}",
            job.state().name(),
            job.reason(),
            or_null(job.open_dependency())
        )),
        Some(format!(
            "Requeue={} Restarts={} BatchFlag={} ExitCode={code}:{signal}",
            u8::from(!details.is_never_requeued),
            record.restarts,
            u8::from(job.has_script())
        )),
        Some(format!(
            "RunTime={} TimeLimit={}",
            times::long(job.elapsed(unix_now())),
            limit(record.duration_seconds)
        )),
        Some(format!("SubmitTime={}", date(record.submitted_at))),
        Some(format!("StartTime={} EndTime={}", moment(job.start()), moment(job.end()))),
        Some(format!("Partition={}", job.partition())),
        Some(format!(
            "ReqNodeList={} ExcNodeList={}",
            or_null(details.node_list.as_ref()),
            or_null(details.exclude.as_ref())
        )),
        Some(format!("NodeList={}", job.node_list())),
        job.nodes()
            .first()
            .filter(|_| job.state() != State::Pending)
            .map(|node| format!("BatchHost={node}")),
        Some(format!(
            "NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={}",
            record.pods.len(),
            job.cpus(),
            job.task_count(),
            details.cpus_per_task.unwrap_or(1)
        )),
        Some(format!("TRES={}", job.resources())),
        Some(format!("MinMemory{memory}={}", job.least_memory())),
        Some(format!("Features={}", or_null(details.constraint.as_ref()))),
        Some(format!("Command={}", or_null(details.command.as_ref()))),
        Some(format!("WorkDir={}", details.folder)),
        details.comment.as_ref().map(|comment| format!("Comment={comment}")),
        job.message().map(|message| format!("SystemComment={message}")),
        file("StdErr", job.error_file()),
        file("StdIn", job.input_file()),
        file("StdOut", job.output_file()),
        job.gres().map(|gres| format!("TresPerNode={gres}")),
        Some(format!("BerthJob={}/{}", record.namespace, record.name)),
    ];
    lines.into_iter().flatten().collect()
}

fn show_jobs(client: &Client, ids: &[String], is_one_line: bool) -> anyhow::Result<()> {
    let jobs = match ids {
        [] => selection::list(
            client,
            &[("steps", "true"), ("endedSince", &(unix_now() - MIN_JOB_AGE).to_string())],
        )?,
        ids => jobs_named(client, ids, &[("steps", "true")])?,
    };
    if jobs.is_empty() {
        output::print("No jobs in the system")?;
    }
    Ok(selection::fold(jobs)
        .iter()
        .try_for_each(|job| print_entity(&describe_job(job), is_one_line))?)
}

fn describe_node(node: &Node, partitions: &[&str]) -> Vec<String> {
    let resources = |amounts: cluster::Amounts| {
        let cards = (amounts.gpu_milli > 0)
            .then(|| format!(",gres/gpu={}", amounts.gpu_milli as f64 / 1000.0));
        format!("cpu={},mem={}M{}", amounts.cpus, amounts.memory_mib, cards.unwrap_or_default())
    };
    let state = match node.state().1 {
        "down*" => "DOWN".to_owned(),
        "draining" => "MIXED+DRAIN".to_owned(),
        "drained" => "IDLE+DRAIN".to_owned(),
        other => other.to_uppercase(),
    };
    let mut lines = vec![
        format!("NodeName={}", node.name),
        format!("CPUAlloc={} CPUTot={}", node.allocated.cpus, node.size.cpus),
        format!("AvailableFeatures={}", or_null(node.features())),
        format!("ActiveFeatures={}", or_null(node.features())),
        format!("Gres={}", or_null(node.gres(node.size.gpu_milli))),
        format!(
            "NodeAddr={} NodeHostName={}",
            node.address.as_ref().unwrap_or(&node.name),
            node.name
        ),
        format!("RealMemory={} AllocMem={}", node.size.memory_mib, node.allocated.memory_mib),
        format!("State={state}"),
        format!("Partitions={}", partitions.join(",")),
        format!("CfgTRES={}", resources(node.size)),
        format!(
            "AllocTRES={}",
            if node.is_busy() { resources(node.allocated) } else { String::new() }
        ),
    ];
    lines.extend(node.reason.as_ref().map(|reason| format!("Reason={reason}")));
    lines
}

fn show_nodes(client: &Client, names: &[String], is_one_line: bool) -> anyhow::Result<()> {
    let nodes = cluster::nodes(client)?;
    let queues = Queues::read(client)?;
    if let Some(unknown) = names.iter().find(|name| nodes.iter().all(|node| node.name != **name)) {
        bail!("Node {unknown} not found");
    }
    let partitions = Vec::from_iter(
        queues.leaves().map(|name| (queues.slurm_name(name), queues.node_names(name))),
    );
    for node in nodes.iter().filter(|node| names.is_empty() || names.contains(&node.name)) {
        let of_node = partitions.iter().filter(|(_, members)| {
            members.as_ref().is_none_or(|members| members.contains(&node.name))
        });
        print_entity(
            &describe_node(node, &Vec::from_iter(of_node.map(|(name, _)| *name))),
            is_one_line,
        )?;
    }
    Ok(())
}

fn show_partitions(
    client: &Client,
    wanted: Option<&String>,
    is_one_line: bool,
) -> anyhow::Result<()> {
    let nodes = cluster::nodes(client)?;
    let queues = Queues::read(client)?;
    let default = cluster::default_queue(client)?;
    let names = match wanted {
        Some(name) => {
            vec![queues.find(name).with_context(|| format!("Partition {name} not found"))?]
        }
        None => queues.leaves().collect(),
    };
    for name in names {
        let named = queues.node_names(name);
        let members = Vec::from_iter(
            nodes
                .iter()
                .filter(|node| named.as_ref().is_none_or(|named| named.contains(&node.name))),
        );
        let lines = [
            format!("PartitionName={}", queues.slurm_name(name)),
            format!("Default={}", if name == default { "YES" } else { "NO" }),
            format!(
                "DefaultTime={}",
                queues.seconds(name, "defaultTime").map_or("NONE".to_owned(), times::long)
            ),
            format!("MaxTime={}", limit(queues.seconds(name, "maxTime"))),
            format!(
                "Nodes={}",
                host_list::compress(&Vec::from_iter(members.iter().map(|node| &node.name)))
            ),
            format!(
                "State={} TotalCPUs={} TotalNodes={}",
                queues.availability(name).replace("inact", "inactive").to_uppercase(),
                members.iter().map(|node| node.size.cpus).sum::<u64>(),
                members.len()
            ),
        ];
        print_entity(&lines, is_one_line)?;
    }
    Ok(())
}

fn show_config() -> std::io::Result<()> {
    output::print(format_args!("Configuration data as of {}", date(unix_now())))?;
    let settings = [
        ("ClusterName", CLUSTER.to_owned()),
        ("KillWait", format!("{} sec", limits::DEFAULT_GRACE_SECONDS)),
        ("MaxArraySize", (limits::ARRAY_TASKS + 1).to_string()),
        ("MaxStepCount", limits::STEPS.to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE} sec")),
        ("SLURM_VERSION", SLURM_VERSION.to_owned()),
    ];
    settings.iter().try_for_each(|(key, value)| output::print(format_args!("{key:23} = {value}")))
}

pub fn run(context: Context, words: &[String], is_one_line: bool) -> anyhow::Result<()> {
    let (entity, rest) = words.split_first().context("show what? See --help")?;
    let (entity, rest) = match entity.split_once('=') {
        Some((entity, name)) => (entity, &[name.to_owned()][..]),
        None => (entity.as_str(), rest),
    };
    let is = |whole: &str, least: usize| is_short_for(entity, whole, least);
    let hosts = |list: &str| {
        host_list::expand(list).map_err(|cause| anyhow!("Invalid hostlist {list:.80?}: {cause}"))
    };
    if is("jobs", 1) || is("jobid", 1) {
        show_jobs(&context.client()?, rest, is_one_line)
    } else if is("nodes", 1) || is("nodename", 1) {
        show_nodes(&context.client()?, &hosts(&rest.join(","))?, is_one_line)
    } else if is("partitions", 1) || is("partitionname", 1) {
        show_partitions(&context.client()?, rest.first(), is_one_line)
    } else if is("config", 1) {
        Ok(show_config()?)
    } else if is("hostnames", 5) {
        let list = rest
            .first()
            .cloned()
            .or(output::variable("SLURM_JOB_NODELIST"))
            .or(output::variable("SLURM_NODELIST"));
        let names = hosts(&list.unwrap_or_default())?;
        ensure!(!names.is_empty(), "host list is empty");
        Ok(output::print(names.join("\n"))?)
    } else if is("hostlistsorted", 5) {
        let mut names = hosts(rest.first().context("host list is empty")?)?;
        if !is("hostlist", 5) {
            names.sort_by_cached_key(|name| host_list::sort_key(name));
        }
        Ok(output::print(host_list::compress(&names))?)
    } else {
        bail!("Berth does not support showing {entity:?}; see --help")
    }
}
