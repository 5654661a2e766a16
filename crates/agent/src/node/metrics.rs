//! Measures what pods really use, for `berth top`, and to detect overruns of GPU memory.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_model::HashMap;
use berth_model::node_info::{NodeMetrics, PodMetrics};
use berth_model::run::{DesiredRun, RunId};

use super::Node;
use super::state::Run;
use crate::gpus::GpuSample;
use crate::host::processes;
use crate::store::{self, SupervisorRecord};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Metrics are reported sooner when pods come or go.
const REPORT_INTERVAL: Duration = Duration::from_secs(15);

/// For each run, MiB by card.
type GpuMemory = HashMap<RunId, BTreeMap<String, u64>>;
/// By pid, the processes from which all of a run's other processes descend.
type RootPids = HashMap<i32, RunId>;

pub async fn collect(node: &Node) {
    let mut last_sent: Option<NodeMetrics> = None;
    let mut last_ids: Option<Vec<RunId>> = None;
    let mut meter = Meter { measured_at: Instant::now(), cpu_ticks: HashMap::default() };
    loop {
        let sample = node.gpus.latest();
        let runs: Vec<Run> = node.state.borrow().active_runs().cloned().collect();
        let ids: Vec<RunId> = runs.iter().map(|run| run.dir.id).collect();
        let is_due =
            meter.measured_at.elapsed() > REPORT_INTERVAL || last_ids.as_ref() != Some(&ids);
        if is_due || sample.processes.is_some() {
            let roots = root_pids(&runs);
            let memory = gpu_memory(&sample, &roots);
            let mut has_new_overrun = false;
            for run in &runs {
                has_new_overrun |= update_overrun(node, run, &memory);
            }
            if is_due || has_new_overrun {
                let pods = meter.measure(&runs, &roots, sample.processes.as_ref().map(|_| &memory));
                let metrics = NodeMetrics { cards: sample.metrics.clone(), pods };
                last_ids = Some(ids);
                if last_sent.as_ref() != Some(&metrics) {
                    last_sent = Some(metrics.clone());
                    node.reporter.send_metrics(metrics);
                }
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn root_pids(runs: &[Run]) -> RootPids {
    let mut roots = RootPids::default();
    for run in runs {
        let Some(record) = store::read::<SupervisorRecord>(&run.dir.path) else { continue };
        for process in record.main_processes.values().chain([&record.supervisor]) {
            roots.insert(process.pid() as i32, run.dir.id);
        }
    }
    roots
}

fn gpu_memory(sample: &GpuSample, roots: &RootPids) -> GpuMemory {
    let mut memory = GpuMemory::default();
    for process in sample.processes.iter().flatten() {
        let mut ancestry = processes::ancestry(process.pid as i32, processes::parent_of);
        if let Some(id) = ancestry.find_map(|pid| roots.get(&pid)) {
            *memory.entry(*id).or_default().entry(process.card.clone()).or_default() +=
                process.memory_mib;
        }
    }
    memory
}

/// The run's share of each card, in MiB. An init container reuses the other containers' memory.
fn shares(desired: &DesiredRun) -> BTreeMap<&str, u64> {
    let inits = desired.pod["spec"]["initContainers"].as_array().into_iter().flatten();
    let inits: Vec<_> =
        inits.filter(|init| init["restartPolicy"] != "Always").map(|init| &init["name"]).collect();
    let (of_inits, of_others): (Vec<_>, Vec<_>) =
        desired.cards.iter().partition(|card| inits.iter().any(|name| **name == card.container));
    let mut shares = BTreeMap::<&str, u64>::new();
    for card in of_others {
        *shares.entry(&card.id).or_default() += u64::from(card.memory_mib);
    }
    for card in of_inits {
        let share = shares.entry(&card.id).or_default();
        *share = u64::from(card.memory_mib).max(*share);
    }
    shares
}

/// Returns whether the run has just begun to overrun. The message keeps its first figure, so that
/// each overrun is reported once.
fn update_overrun(node: &Node, run: &Run, memory: &GpuMemory) -> bool {
    let Some(shares) = run.desired.as_deref().map(shares) else { return false };
    let overrun =
        memory.get(&run.dir.id).into_iter().flatten().find_map(|(card, used)| {
            match shares.get(card.as_str()) {
                Some(share @ 1..) if used > share => {
                    Some(format!("it used {used} MiB of card {card}, and its share is {share} MiB"))
                }
                _ => None,
            }
        });
    if overrun.is_some() == run.overrun.is_some() {
        return false;
    }
    if let Some(message) = &overrun {
        tracing::warn!(run = %run.dir.id, "{message}");
    }
    node.update_run(run.dir.id, |run| run.overrun = overrun);
    run.changed.notify_one();
    run.overrun.is_none()
}

/// The last measurement, from which the next one derives a rate of CPU use.
struct Meter {
    measured_at: Instant,
    cpu_ticks: HashMap<RunId, u64>,
}

impl Meter {
    fn measure(
        &mut self,
        runs: &[Run],
        roots: &RootPids,
        gpu_memory: Option<&GpuMemory>,
    ) -> Vec<PodMetrics> {
        let elapsed = std::mem::replace(&mut self.measured_at, Instant::now()).elapsed();
        let ticks_before = std::mem::take(&mut self.cpu_ticks);
        let mut pages = HashMap::<RunId, u64>::default();
        let stats = if runs.is_empty() { HashMap::default() } else { processes::stats() };
        for stat in stats.values() {
            let mut ancestry =
                processes::ancestry(stat.pid, |pid| stats.get(&pid).map(|stat| stat.ppid));
            let Some(id) = ancestry.find_map(|pid| roots.get(&pid)) else { continue };
            *self.cpu_ticks.entry(*id).or_default() +=
                stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
            let is_supervisor = roots.contains_key(&stat.pid) && stat.comm == "exe";
            *pages.entry(*id).or_default() += if is_supervisor { 0 } else { stat.rss };
        }
        let pod_metrics = |run: &Run| {
            let id = &run.dir.id;
            let desired = run.desired.as_ref()?;
            let text = |field: &str| desired.pod["metadata"][field].as_str().map(str::to_owned);
            let spent = ticks_before.get(id).map_or(0, |before| {
                self.cpu_ticks.get(id).unwrap_or(before).saturating_sub(*before)
            });
            Some(PodMetrics {
                namespace: text("namespace")?,
                name: text("name")?,
                cpu_milli: (1000.0 * spent as f64
                    / procfs::ticks_per_second() as f64
                    / elapsed.as_secs_f64()) as u64,
                memory_mib: (pages.get(id).unwrap_or(&0) * procfs::page_size()) >> 20,
                gpu_memory_mib: gpu_memory
                    .map(|all| all.get(id).into_iter().flat_map(BTreeMap::values).sum()),
                gpu_share_mib: shares(desired).values().sum(),
            })
        };
        runs.iter().filter_map(pod_metrics).collect()
    }
}
