//! Measures what pods really use, for `berth top` and `berth report`, and keeps them within their shares of GPU memory.

use std::time::{Duration, Instant};

use berth_model::HashMap;
use berth_model::node_info::{GpuCap, NodeMetrics, PodMetrics};
use berth_model::run::{DesiredRun, RunId};
use berth_model::run_usage::RunUsage;

use super::Node;
use super::state::{Phase, Run};
use crate::activity::Activity;
use crate::gpus::{GpuSample, card_of};
use crate::host::processes;
use crate::shares::{Backstop, DriverLimits, GpuUse, shares_of};
use crate::store::{self, SupervisorRecord};
use crate::supervisor::cgroup_name;
use crate::usage_history::{Measurement, UsageHistory};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Metrics are reported sooner when pods come or go.
const REPORT_INTERVAL: Duration = Duration::from_secs(15);

/// A young run is measured at every poll, so that a short one is measured at all.
const MEASURE_INTERVAL: Duration = Duration::from_secs(5);
const YOUNG_FOR: Duration = Duration::from_secs(30);

/// By pid, the processes from which all of a run's other processes descend.
type RootPids = HashMap<i32, RunId>;

pub async fn collect(node: &Node) {
    let mut last_sent: Option<NodeMetrics> = None;
    let mut last_ids: Option<Vec<RunId>> = None;
    let mut meter = Meter { measured_at: Instant::now(), cpu_ticks: HashMap::default() };
    let mut reported_at = Instant::now();
    let mut runs_changed_at = Instant::now();
    let mut backstop = Backstop::new(&node.settings);
    let mut driver_limits = DriverLimits::default();
    let mut activity = Activity::load(&node.settings, &node.state_dir);
    loop {
        let sample = node.gpus.latest();
        let runs: Vec<Run> = node.state.borrow().active_runs().cloned().collect();
        let ids: Vec<RunId> = runs.iter().map(|run| run.dir.id).collect();
        driver_limits.retain(&ids);
        if sample.has_memory_limits {
            for run in &runs {
                limit_in_driver(node, run, &mut driver_limits).await;
            }
        }
        let have_runs_changed = last_ids.as_ref() != Some(&ids);
        if have_runs_changed {
            runs_changed_at = Instant::now();
        }
        let is_due = reported_at.elapsed() > REPORT_INTERVAL || have_runs_changed;
        let should_measure =
            runs_changed_at.elapsed() < YOUNG_FOR || meter.measured_at.elapsed() > MEASURE_INTERVAL;
        if is_due || should_measure || sample.processes.is_some() {
            let roots = root_pids(&runs);
            let desired: Vec<&DesiredRun> =
                runs.iter().filter_map(|run| run.desired.as_deref()).collect();
            backstop.update(&sample, &desired, &node.caps, |pid| {
                let mut ancestry = processes::ancestry(pid as i32, processes::parent_of);
                ancestry.find_map(|pid| roots.get(&pid).copied())
            });
            let mut has_new_overrun = false;
            for run in &runs {
                has_new_overrun |= update_overrun(node, run, backstop.by_run.get(&run.dir.id));
            }
            let has_stirred = activity.update(&sample, &desired, &backstop.by_run);
            let should_report = is_due || has_new_overrun || has_stirred;
            if should_report || should_measure {
                let elapsed = meter.measured_at.elapsed();
                let mut pods = meter.measure(&desired, &roots);
                for (run, pod) in &mut pods {
                    let used = backstop.by_run.get(&run.id).map_or(0, GpuUse::memory_mib);
                    pod.gpu_memory_mib = sample.processes.is_some().then_some(used);
                    let cap =
                        if driver_limits.cover(run.id) { GpuCap::Driver } else { GpuCap::Library };
                    pod.gpu_cap = (!node.caps.of(run).is_empty()).then_some(cap);
                    let measurement = Measurement {
                        elapsed,
                        memory_mib: pod.memory_mib,
                        cpu_millis: meter.cpu_ticks.get(&run.id).unwrap_or(&0) * 1000
                            / procfs::ticks_per_second(),
                        gpu_memory_mib: pod.gpu_memory_mib.filter(|_| !run.cards.is_empty()),
                        gpu_busy_percent: mean_busy_percent(run, &sample),
                    };
                    pod.usage = record_usage(node, run.id, &measurement, should_report);
                }
                let pods = pods.into_iter().map(|(_, pod)| pod).collect();
                if should_report {
                    let metrics = NodeMetrics {
                        cards: sample.metrics.clone(),
                        pods,
                        activity: activity.report(&desired),
                    };
                    last_ids = Some(ids);
                    reported_at = Instant::now();
                    if last_sent.replace(metrics.clone()).as_ref() != Some(&metrics) {
                        node.reporter.send_metrics(metrics);
                    }
                }
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// `None` unless the driver says how busy the run's cards are.
fn mean_busy_percent(run: &DesiredRun, sample: &GpuSample) -> Option<f64> {
    let of_run = sample
        .metrics
        .iter()
        .filter(|card| run.cards.iter().any(|grant| card_of(&grant.id) == card.id));
    let percents = Vec::from_iter(of_run.filter_map(|card| card.busy_percent));
    (!percents.is_empty()).then(|| f64::from(percents.iter().sum::<u32>()) / percents.len() as f64)
}

/// Gives what the run has used so far. With `should_store`, the next agent goes on from there.
fn record_usage(node: &Node, id: RunId, measurement: &Measurement, should_store: bool) -> RunUsage {
    let mut usage = RunUsage::default();
    // Nothing waits on this, so no task is woken.
    node.state.send_if_modified(|state| {
        // A write would bring back the folder of a run that has just finished.
        if let Some(run) = state
            .runs
            .get_mut(&id)
            .filter(|run| run.phase == Phase::Active && measurement.memory_mib > 0)
        {
            let history = run.usage.get_or_insert_default();
            history.add(measurement);
            if should_store {
                let _ = store::write(&run.dir.path, history);
            }
        }
        usage = state
            .runs
            .get(&id)
            .and_then(|run| run.usage.as_ref())
            .map(UsageHistory::usage)
            .unwrap_or_default();
        false
    });
    usage
}

async fn limit_in_driver(node: &Node, run: &Run, limits: &mut DriverLimits) {
    let caps = run.desired.as_deref().map_or_else(Vec::new, |desired| node.caps.of(desired));
    if caps.is_empty() {
        return;
    }
    let Some(record) = store::read::<SupervisorRecord>(&run.dir.path) else { return };
    let cgroup_of = |pid| DriverLimits::cgroup_of(&node.settings.host_root, pid);
    for cap in caps {
        let process =
            record.main_processes.get(&cap.container).filter(|process| process.is_running());
        let Some(pid) = process.map(|process| process.pid()) else { continue };
        // A new process is in its parent's cgroup for a moment, or for good if it can be given none.
        let is_containers = |cgroup: &std::path::PathBuf| {
            cgroup.ends_with(cgroup_name(run.dir.id, &cap.container)) || cap.is_mounted_for(pid)
        };
        if let Some(cgroup) = cgroup_of(pid).filter(is_containers) {
            limits.set(&node.gpus, run.dir.id, &cap, pid, &cgroup).await;
        }
    }
}

fn root_pids(runs: &[Run]) -> RootPids {
    let mut roots = RootPids::default();
    for run in runs {
        let Some(record) = store::read::<SupervisorRecord>(&run.dir.path) else { continue };
        for process in
            record.main_processes.values().chain(&record.docker_execs).chain([&record.supervisor])
        {
            roots.insert(process.pid() as i32, run.dir.id);
        }
    }
    roots
}

/// Returns whether the run has just begun to overrun. The message keeps its first figure, so that
/// each overrun is reported once.
fn update_overrun(node: &Node, run: &Run, gpu_use: Option<&GpuUse>) -> bool {
    let overrun = gpu_use.and_then(|gpu_use| gpu_use.overrun.clone()).map(|(_, message)| message);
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
    /// Leaves out what is measured on the cards.
    fn measure<'r>(
        &mut self,
        runs: &[&'r DesiredRun],
        roots: &RootPids,
    ) -> Vec<(&'r DesiredRun, PodMetrics)> {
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
        let pod_metrics = |desired: &'r DesiredRun| {
            let id = &desired.id;
            let text = |field: &str| desired.pod["metadata"][field].as_str().map(str::to_owned);
            let spent = ticks_before.get(id).map_or(0, |before| {
                self.cpu_ticks.get(id).unwrap_or(before).saturating_sub(*before)
            });
            let metrics = PodMetrics {
                namespace: text("namespace")?,
                name: text("name")?,
                cpu_milli: (1000.0 * spent as f64
                    / procfs::ticks_per_second() as f64
                    / elapsed.as_secs_f64()) as u64,
                memory_mib: (pages.get(id).unwrap_or(&0) * procfs::page_size()) >> 20,
                gpu_share_mib: shares_of(desired).values().sum(),
                ..PodMetrics::default()
            };
            Some((desired, metrics))
        };
        runs.iter().copied().filter_map(pod_metrics).collect()
    }
}
