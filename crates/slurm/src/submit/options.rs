//! The flags of `sbatch`, `srun` and `salloc`, from directives, variables and the command line.

use anyhow::{bail, ensure};
use berth_slurm_syntax::dates::{self, Day};
use berth_slurm_syntax::flags::{Flags, Parsed};
use berth_slurm_syntax::requests::{self, Array, Dependencies, Gpus, Gres, Warning};
use berth_slurm_syntax::{host_list, sizes, times};

use crate::details::Memory;
use crate::output::{self, COMMON_FLAGS, UsageError};

const OF_EVERY_JOB: &str = "account/A= begin/b= chdir/D= clusters/M= comment= constraint/C= cpus-per-gpu= \
    cpus-per-task/c= dependency/d= distribution/m= exclude/x= exclusive? gpu-bind= gpus/G= gpus-per-node= \
    gpus-per-task= gres= hold/H job-name/J= mail-type= mail-user= mem= mem-per-cpu= mem-per-gpu= nodelist/w= \
    nodes/N= ntasks/n= ntasks-per-gpu= ntasks-per-node= tasks-per-node= partition/p= qos/q= quiet/Q reservation= signal= \
    time/t= verbose/v wckey=";
const OF_SBATCH: &str = "array/a= cpu-bind= error/e= export= input/i= kill-on-invalid-dep= no-requeue \
    open-mode= output/o= parsable requeue wait/W wait-all-nodes= wrap=";
const OF_SRUN: &str = "cpu-bind= cpu_bind= error/e= exact export= immediate/I? input/i= jobid= \
    kill-on-bad-exit/K? label/l mpi= open-mode= output/o= overlap preserve-env/E pty relative/r= unbuffered/u wait/W=";
const OF_SALLOC: &str = "immediate/I? no-shell wait-all-nodes=";

const REFUSED: &str = "acctg-freq= bb= bbf= cluster-constraint= container= contiguous core-spec/S= \
    cores-per-socket= cpu-freq= deadline= delay-boot= extra-node-info/B= gid= gpu-freq= gpus-per-socket= \
    gres-flags= hint= licenses/L= mcs-label= mem-bind= mincpus= network= nice? no-kill/k? nodefile/F= \
    ntasks-per-core= ntasks-per-socket= overcommit/O oversubscribe/s power= prefer= priority= profile= \
    propagate? reboot  sockets-per-node= spread-job switches= test-only thread-spec= \
    threads-per-core= time-min= tmp= uid= use-min-nodes x11?";
const REFUSED_OF_SBATCH: &str = "batch= export-file= get-user-env? ignore-pbs";
const REFUSED_OF_SRUN: &str = "accel-bind= bcast? compress? disable-status/X epilog= het-group= msg-timeout= \
    multi-prog no-allocate/Z prolog= quit-on-interrupt resv-ports? slurmd-debug= task-epilog= task-prolog= threads/T=";
const REFUSED_OF_SALLOC: &str = "bell kill-command/K? no-bell";

/// The variables that stand for a flag of another name.
const VARIABLE_NAMES: [(&str, &str); 5] = [
    ("timelimit", "time"),
    ("array-inx", "array"),
    ("mem-per-node", "mem"),
    ("burst-buffer", "bb"),
    ("req-switch", "switches"),
];

pub fn flags_of(command: &str) -> Flags {
    let (of_command, refused) = match command {
        "sbatch" => (OF_SBATCH, REFUSED_OF_SBATCH),
        "srun" => (OF_SRUN, REFUSED_OF_SRUN),
        _ => (OF_SALLOC, REFUSED_OF_SALLOC),
    };
    Flags::new(&[COMMON_FLAGS, OF_EVERY_JOB, of_command], &[REFUSED, refused])
}

/// The flags that variables such as `SBATCH_PARTITION` set: any, or those that are `wanted`.
pub fn of_variables(
    flags: &Flags,
    prefix: &str,
    wanted: Option<&[&str]>,
) -> anyhow::Result<Parsed> {
    let mut parsed = Parsed::default();
    for (variable, value) in
        output::environment().into_iter().filter(|(_, value)| !value.is_empty())
    {
        let Some(name) = variable.strip_prefix(prefix) else { continue };
        let name = name.to_lowercase().replace('_', "-");
        let renamed =
            VARIABLE_NAMES.iter().find(|(other, _)| *other == name).map(|(_, flag)| *flag);
        let name = renamed.unwrap_or(&name);
        if let Some(flag) =
            flags.named(name).filter(|_| wanted.is_none_or(|wanted| wanted.contains(&name)))
        {
            parsed
                .flags
                .push((flag.map_err(|cause| UsageError(format!("{variable}: {cause}")))?, value));
        }
    }
    Ok(parsed)
}

#[derive(Default)]
pub struct Options {
    /// Every flag, the one that wins last. Those that are plain text are read from here.
    pub given: Parsed,
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    pub memory: Option<Memory>,
    pub gpus: Option<Gpus>,
    pub gpus_per_task: Option<Gpus>,
    /// From `--gres` or `--gpus-per-node`.
    pub gres: Option<Gres>,
    pub time_limit: Option<u64>,
    pub begin: Option<u32>,
    pub warning: Option<Warning>,
    pub array: Option<Array>,
    pub dependencies: Dependencies,
    pub constraint: Vec<Vec<String>>,
    pub node_list: Vec<String>,
    pub exclude: Vec<String>,
    pub is_never_requeued: bool,
}

fn count(text: &str) -> Result<Option<u32>, String> {
    let count = text.parse().ok().filter(|count| (1..=1_000_000).contains(count));
    count.map(Some).ok_or_else(|| "write a whole number from 1 to 1000000".to_owned())
}

fn node_count(text: &str) -> Result<Option<u32>, String> {
    match text.split_once('-') {
        Some((least, most)) if least == most => count(least),
        Some(_) => Err("Berth does not support a range of node counts".to_owned()),
        None => count(text),
    }
}

fn one_of(text: &str, allowed: &[&str]) -> Result<(), String> {
    if allowed.iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(());
    }
    let words = Vec::from_iter(allowed.iter().copied().filter(|word| !word.is_empty()));
    Err(format!("Berth supports only {}", words.join(" and ")))
}

/// As in Slurm, a bad value of these ends the command with 1, and of any other with 255.
const EXIT_WITH_1: &str = "array constraint cpus-per-gpu cpus-per-task dependency exclude gpus gpus-per-node \
    gpus-per-task gres nodelist ntasks ntasks-per-gpu ntasks-per-node";

impl Options {
    pub fn get(&self, flag: &str) -> Option<&str> {
        self.given.get(flag).filter(|value| !value.is_empty())
    }

    pub fn has(&self, flag: &str) -> bool {
        self.given.has(flag)
    }

    pub fn appends(&self) -> Option<bool> {
        self.get("open-mode").map(|mode| mode.starts_with(['a', 'A']))
    }

    /// Each flag overrides what came before it.
    pub fn add(&mut self, source: Parsed) -> anyhow::Result<()> {
        output::check_clusters(&source)?;
        for (flag, value) in source.flags {
            if let Err(cause) = self.set(flag, &value) {
                let message = format!("Invalid --{flag} specification {value:.80?}: {cause}");
                ensure!(
                    EXIT_WITH_1.split_whitespace().any(|other| other == flag),
                    UsageError(message)
                );
                bail!(message);
            }
            self.given.flags.push((flag, value));
        }
        Ok(())
    }

    fn set(&mut self, flag: &str, value: &str) -> Result<(), String> {
        match flag {
            "nodes" => self.nodes = node_count(value)?,
            "ntasks" => self.tasks = count(value)?,
            "ntasks-per-node" | "tasks-per-node" => self.tasks_per_node = count(value)?,
            "ntasks-per-gpu" => self.tasks_per_gpu = count(value)?,
            "cpus-per-task" => self.cpus_per_task = count(value)?,
            "cpus-per-gpu" => self.cpus_per_gpu = count(value)?,
            "mem" => self.memory = Some(Memory::PerNode(sizes::parse_mib(value)?)),
            "mem-per-cpu" => self.memory = Some(Memory::PerCpu(sizes::parse_mib(value)?)),
            "mem-per-gpu" => self.memory = Some(Memory::PerGpu(sizes::parse_mib(value)?)),
            "gpus" => self.gpus = Some(requests::parse_gpus(value)?),
            "gpus-per-task" => self.gpus_per_task = Some(requests::parse_gpus(value)?),
            "gpus-per-node" => self.gres = Some(Gres::Cards(requests::parse_gpus(value)?)),
            "gres" => self.gres = Some(requests::parse_gres(value)?),
            "time" => self.time_limit = times::parse_limit(value)?,
            "begin" => self.begin = Some(dates::parse(value, &output::now(), Day::Next)?),
            "signal" => self.warning = Some(requests::parse_warning(value)?),
            "array" => self.array = Some(requests::parse_array(value)?),
            "dependency" => self.dependencies = requests::parse_dependencies(value)?,
            "constraint" if value.is_empty() => self.constraint.clear(),
            "constraint" => self.constraint = requests::parse_constraint(value)?,
            "nodelist" => self.node_list = hosts(value)?,
            "exclude" => self.exclude = hosts(value)?,
            "requeue" | "no-requeue" => self.is_never_requeued = flag == "no-requeue",
            "open-mode" if !value.starts_with(['a', 'A', 't', 'T']) => {
                return Err("write append or truncate".into());
            }
            "kill-on-invalid-dep" => one_of(value, &["yes", "no"])?,
            "kill-on-bad-exit" => one_of(value, &["", "0", "1"])?,
            "wait-all-nodes" => one_of(value, &["0", "1"])?,
            "distribution" => one_of(value, &["block", "block:block"])?,
            "gpu-bind" | "mpi" => one_of(value, &["none"])?,
            "exclusive" if !value.is_empty() => {
                return Err("Berth supports it only with no value".into());
            }
            "immediate" | "relative" | "jobid"
                if !value.is_empty() && value.parse::<u32>().is_err() =>
            {
                return Err("write a whole number".into());
            }
            _ => {}
        }
        Ok(())
    }
}

/// `flags` are those of one command line, or of all of a script's directives.
pub fn check_one_memory_flag<'a>(
    flags: impl Iterator<Item = &'a (&'static str, String)>,
) -> anyhow::Result<()> {
    let mut used =
        Vec::from_iter(flags.map(|(flag, _)| *flag).filter(|flag| flag.starts_with("mem")));
    used.dedup();
    ensure!(used.len() < 2, "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive");
    Ok(())
}

/// Each once, in order.
fn hosts(text: &str) -> Result<Vec<String>, String> {
    if text.contains('/') {
        return Err("Berth does not read nodes from a file".to_owned());
    }
    let mut seen = berth_model::HashSet::default();
    let mut hosts = host_list::expand(text)?;
    hosts.retain(|host| seen.insert(host.clone()));
    Ok(hosts)
}
