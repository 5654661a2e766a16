//! The variables that go with a job or a step, and those of `SLURM_*` that are known at submission.

use std::collections::BTreeMap;

use berth_slurm_syntax::requests::Gres;

use super::layout::NodeShare;
use super::options::Options;
use crate::details::Memory;
use crate::output::{self, CLUSTER};

pub type Variables = BTreeMap<String, String>;

/// Begin the names, after `SLURM_`, that describe the caller's own job or step.
const OF_ONE_JOB: [&str; 19] = [
    "JOB",
    "ARRAY_",
    "STEP",
    "NTASKS",
    "NPROCS",
    "NNODES",
    "NODE",
    "CPUS_",
    "MEM_",
    "GPUS",
    "TASK",
    "PROCID",
    "LOCALID",
    "GTIDS",
    "SUBMIT_",
    "RESTART_COUNT",
    "OPEN_MODE",
    "EXPORT_ENV",
    "DEPENDENCY",
];

/// Names the library that caps the pod's share, which is of no use in another pod.
pub const PRELOAD: &str = "POD_PRELOAD";

/// What `--export` lets through.
pub struct Exported {
    /// Without `ALL`, only `PATH`.
    pub inherited: Variables,
    /// Those that it names.
    pub named: Variables,
}

impl Exported {
    pub fn new(export: Option<&str>) -> Self {
        let mut callers = output::environment();
        if let Some((libraries, cap)) = callers.get_mut("LD_PRELOAD").zip(output::variable(PRELOAD))
        {
            *libraries =
                Vec::from_iter(libraries.split(':').filter(|library| *library != cap)).join(":");
        }
        let items =
            Vec::from_iter(export.unwrap_or("ALL").split(',').filter(|item| !item.is_empty()));
        let is = |item: &str, word: &str| item.eq_ignore_ascii_case(word);
        let named =
            items.iter().filter(|item| !is(item, "ALL") && !is(item, "NONE") && !is(item, "NIL"));
        let named = named.filter_map(|item| match item.split_once('=') {
            Some((name, value)) => {
                Some((name.to_owned(), value.trim_matches(['"', '\'']).to_owned()))
            }
            None => Some(((*item).to_owned(), callers.get(*item)?.clone())),
        });
        let named = named.collect();
        let exports_all = items.iter().any(|item| is(item, "ALL"));
        let is_inherited = |name: &str| exports_all || name == "PATH" || name.starts_with("SLURM_");
        Self {
            inherited: callers.into_iter().filter(|(name, _)| is_inherited(name)).collect(),
            named,
        }
    }
}

/// A variable of Slurm's that a new job keeps, such as `SLURM_CPU_BIND`.
pub fn is_setting(name: &str) -> bool {
    name.strip_prefix("SLURM_")
        .is_some_and(|rest| !OF_ONE_JOB.iter().any(|prefix| rest.starts_with(prefix)))
}

/// The names are those after `SLURM_`.
pub fn prefixed<const N: usize>(entries: [(&str, Option<String>); N]) -> Variables {
    entries
        .into_iter()
        .filter_map(|(name, value)| Some((format!("SLURM_{name}"), value?)))
        .collect()
}

pub fn of_request(options: &Options, layout: &[NodeShare], submit_dir: &str) -> Variables {
    let text = |number: Option<u32>| number.map(|number| number.to_string());
    let as_given = |flag: &str| options.get(flag).map(str::to_owned);
    let tasks: u32 = layout.iter().map(|node| node.tasks).sum();
    let asks_for_tasks =
        options.tasks.or(options.tasks_per_node).or(options.tasks_per_gpu).is_some()
            || options.gpus_per_task.is_some();
    let memory = match options.memory {
        Some(Memory::PerNode(mib)) => ("MEM_PER_NODE", Some(mib.to_string())),
        Some(Memory::PerCpu(mib)) => ("MEM_PER_CPU", Some(mib.to_string())),
        Some(Memory::PerGpu(mib)) => ("MEM_PER_GPU", Some(mib.to_string())),
        None => ("", None),
    };
    let shards = match &options.gres {
        Some(Gres::Shards(shards)) => Some((shards.milli / 1000).to_string()),
        _ => None,
    };
    let indexes = options.array.as_ref().map(|array| &array.indexes);
    let step = options
        .get("array")
        .and_then(|array| array.split('%').next()?.split_once(':')?.1.parse().ok());
    prefixed([
        ("CLUSTER_NAME", Some(CLUSTER.to_owned())),
        ("SUBMIT_DIR", Some(submit_dir.to_owned())),
        ("SUBMIT_HOST", Some(rustix::system::uname().nodename().to_string_lossy().into_owned())),
        ("NTASKS", text(asks_for_tasks.then_some(tasks))),
        ("NPROCS", text(asks_for_tasks.then_some(tasks))),
        ("NTASKS_PER_NODE", text(options.tasks_per_node)),
        ("NTASKS_PER_GPU", text(options.tasks_per_gpu)),
        ("CPUS_PER_TASK", text(options.cpus_per_task)),
        ("CPUS_PER_GPU", text(options.cpus_per_gpu)),
        memory,
        ("GPUS", as_given("gpus")),
        ("GPUS_PER_NODE", as_given("gpus-per-node")),
        ("GPUS_PER_TASK", as_given("gpus-per-task")),
        ("SHARDS_ON_NODE", shards),
        ("JOB_DEPENDENCY", as_given("dependency")),
        ("JOB_CONSTRAINTS", as_given("constraint")),
        ("OPEN_MODE", options.appends().map(|appends| if appends { "a" } else { "t" }.to_owned())),
        ("EXPORT_ENV", as_given("export").filter(|export| !export.contains('='))),
        ("ARRAY_TASK_COUNT", text(indexes.map(|indexes| indexes.count()))),
        ("ARRAY_TASK_MIN", text(indexes.and_then(|indexes| indexes.iter().next()))),
        ("ARRAY_TASK_MAX", text(indexes.and_then(|indexes| indexes.iter().last()))),
        ("ARRAY_TASK_STEP", text(indexes.map(|_| step.unwrap_or(1)))),
    ])
}
