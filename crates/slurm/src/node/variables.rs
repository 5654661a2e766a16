//! The variables of a job's script and tasks.

use std::net::ToSocketAddrs;
use std::path::Path;

use berth_model::inputs::without_job_links;
use berth_slurm_syntax::host_list;

use crate::details::RENDEZVOUS_VARIABLES;
use crate::job::Job;
use crate::output::{self, variable};
use crate::submit::variables::{PRELOAD, Variables, prefixed};

/// Each lists the cards that a process may use.
pub const CARD_LISTS: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"];

/// Whether the variable describes a pod, so that a task has its own pod's and not that of `srun`.
pub fn is_of_pod(name: &str) -> bool {
    let others = [
        "NODE_NAME",
        "NCCL_HOSTID",
        "NVIDIA_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
    ];
    name.starts_with("BERTH_")
        || name.starts_with("POD_")
        || others.contains(&name)
        || CARD_LISTS.contains(&name)
}

/// What a step's tasks get of the variables of `srun`.
pub fn for_step(mut variables: Variables, is_in_job: bool) -> Variables {
    if let Some(path) = variables.get_mut("PATH") {
        *path = without_job_links(path);
    }
    if variable("POD_RUN_ID").is_some() && variable("POD_SLURM_JOB").is_none() {
        variables.remove("LD_PRELOAD");
    }
    let scratch = variable("POD_SCRATCH_DIR");
    variables.retain(|name, value| {
        let is_of_login =
            ["HOME", "USER", "LOGNAME", "TMPDIR", "XDG_RUNTIME_DIR"].contains(&name.as_str());
        !is_of_pod(name)
            && name != "PWD"
            && Some(&*value) != scratch.as_ref()
            && (is_in_job || !is_of_login)
    });
    variables
}

/// `links` is the folder with Slurm's commands.
pub fn of_pod(job: &Job, links: &Path) -> Variables {
    let mut variables = output::environment();
    // Programs meet at the first node's name. Where that names nothing, they need its address.
    let needs_address = job.nodes().len() > 1 && (job.nodes()[0], 0).to_socket_addrs().is_err();
    variables.retain(|name, _| {
        let is_misleading = RENDEZVOUS_VARIABLES.contains(&name.as_str())
            && !job.details.own_variables.contains(name)
            && !(needs_address && name == "MASTER_ADDR");
        !is_misleading && name != "POD_INPUT_FILE" && name != "POD_RESULT_FILE"
    });
    let path = variables.remove("PATH").unwrap_or_default();
    variables.insert("PATH".to_owned(), format!("{}:{path}", links.display()));
    variables.insert(
        "POD_SLURM_JOB".to_owned(),
        format!("{} {}", job.record.number, job.record.pod_name(0)),
    );
    if let Some(cap) =
        variables.get("LD_PRELOAD").and_then(|all| all.split(':').next()).map(str::to_owned)
    {
        variables.insert(PRELOAD.to_owned(), cap);
    }
    if job.record.pods[0].gpu_milli.is_multiple_of(1000) {
        variables.remove(PRELOAD);
    }
    // The submitter's folder may be missing here.
    if variables.get("TMPDIR").is_none_or(|folder| std::fs::create_dir_all(folder).is_err()) {
        variables.insert("TMPDIR".to_owned(), "/tmp".to_owned());
    }
    variables
}

/// A task's variables, before those of Slurm's are added. `given` are from [`for_step`].
pub fn of_task(of_pod: &Variables, given: &Variables) -> Variables {
    let is_kept = |name: &str| {
        is_of_pod(name)
            || name.starts_with("SLURM_")
            || ["HOME", "USER", "LOGNAME", "TMPDIR", "PATH", "MASTER_ADDR"].contains(&name)
    };
    let mut variables = of_pod.clone();
    variables.retain(|name, _| is_kept(name));
    variables.extend(given.clone());
    if let Some((path, links)) = given.get("PATH").zip(of_pod["PATH"].split(':').next()) {
        variables.insert("PATH".to_owned(), format!("{links}:{path}"));
    }
    if let Some(cap) = of_pod.get(PRELOAD) {
        let others = given.get("LD_PRELOAD").filter(|others| !others.is_empty());
        variables.insert(
            "LD_PRELOAD".to_owned(),
            others.map_or(cap.clone(), |others| format!("{cap}:{others}")),
        );
    }
    variables
}

/// Those that are known once the job runs, and are the same on each node.
pub fn of_job(job: &Job) -> Variables {
    let text = |value: &dyn ToString| Some(value.to_string());
    let record = &job.record;
    prefixed([
        ("JOB_ID", text(&record.number)),
        ("JOBID", text(&record.number)),
        ("JOB_NAME", text(&job.details.name)),
        ("JOB_PARTITION", text(&job.partition())),
        ("JOB_ACCOUNT", text(&job.account())),
        ("JOB_QOS", text(&job.qos())),
        ("JOB_NODELIST", Some(job.node_list())),
        ("NODELIST", Some(job.node_list())),
        ("JOB_NUM_NODES", text(&record.pods.len())),
        ("NNODES", text(&record.pods.len())),
        ("JOB_CPUS_PER_NODE", Some(host_list::counts(&job.cpus_by_node()))),
        ("TASKS_PER_NODE", Some(host_list::counts(&job.details.tasks))),
        ("ARRAY_JOB_ID", record.array.as_ref().map(|array| array.number.to_string())),
        ("ARRAY_TASK_ID", record.array.as_ref().map(|array| array.index.to_string())),
        ("RESTART_COUNT", (record.restarts > 0).then(|| record.restarts.to_string())),
    ])
}

pub fn of_node(job: &Job, rank: usize) -> Variables {
    let cards = job.record.pods[rank].gpu_milli.div_ceil(1000);
    let positions = Vec::from_iter((0..cards).map(|position| position.to_string()));
    let mut variables = of_job(job);
    variables.extend(prefixed([
        ("JOB_USER", Some(job.user().to_owned())),
        ("JOB_UID", Some(nix::unistd::getuid().to_string())),
        ("JOB_GID", Some(nix::unistd::getgid().to_string())),
        ("CPUS_ON_NODE", Some(job.cpus_by_node()[rank].to_string())),
        ("GPUS_ON_NODE", (cards > 0).then(|| cards.to_string())),
        ("JOB_GPUS", (cards > 0).then(|| positions.join(","))),
    ]));
    variables.extend(
        ["SLURMD_NODENAME", "HOSTNAME"].map(|name| (name.to_owned(), job.nodes()[rank].to_owned())),
    );
    variables
}
