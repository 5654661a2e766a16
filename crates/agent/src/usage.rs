//! What pods really use, for `berth top`, and to watch their shares of GPU memory.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_model::node_info::{NodeMetrics, PodMetrics};
use berth_model::run::{RunId, DesiredRun};
use berth_model::HashMap;

use crate::gpus::Survey;
use crate::node::{Agent, Phase, Run};
use crate::processes;
use crate::store::{self, Record};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Unless pods have come or gone.
const REPORT_EVERY: Duration = Duration::from_secs(15);

/// For each run, MiB by card.
type GpuMemory = HashMap<RunId, BTreeMap<String, u64>>;

pub async fn measure(agent: &Agent) {
    let (mut reported, mut ticks) = (None::<(NodeMetrics, Vec<RunId>)>, HashMap::default());
    let mut measured = Instant::now();
    loop {
        let survey = agent.gpus.latest();
        let runs: Vec<Run> = agent
            .work
            .borrow()
            .runs
            .values()
            .filter(|run| run.phase == Phase::Live)
            .cloned()
            .collect();
        let ids: Vec<RunId> = runs.iter().map(|run| run.dir.id).collect();
        let is_due = measured.elapsed() > REPORT_EVERY
            || reported.as_ref().is_none_or(|(_, known)| *known != ids);
        if is_due || survey.processes.is_some() {
            let owners = owners(&runs);
            let memory = gpu_memory(&survey, &owners);
            let has_new_overrun =
                runs.iter().filter(|run| note_overrun(agent, run, &memory)).count() > 0;
            if is_due || has_new_overrun {
                let elapsed = std::mem::replace(&mut measured, Instant::now()).elapsed();
                let pods = pod_use(
                    &runs,
                    &owners,
                    (&mut ticks, elapsed),
                    survey.processes.as_ref().map(|_| &memory),
                );
                let usage = NodeMetrics { cards: survey.loads.clone(), pods };
                if reported.replace((usage.clone(), ids)).is_none_or(|(known, _)| known != usage) {
                    agent.reporter.tell_usage(usage);
                }
            }
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// The processes that all of a run's others descend from.
fn owners(runs: &[Run]) -> HashMap<i32, RunId> {
    let of_run = |run: &Run| {
        let (record, id) = (store::read::<Record>(&run.dir.path)?, run.dir.id);
        Some(
            record
                .roots
                .into_values()
                .chain([record.supervisor])
                .map(move |process| (process.pid() as i32, id)),
        )
    };
    runs.iter().filter_map(of_run).flatten().collect()
}

fn gpu_memory(survey: &Survey, owners: &HashMap<i32, RunId>) -> GpuMemory {
    let mut memory = GpuMemory::default();
    for process in survey.processes.iter().flatten() {
        if let Some(id) = processes::lineage(process.pid as i32, processes::parent_of)
            .find_map(|pid| owners.get(&pid))
        {
            *memory.entry(*id).or_default().entry(process.card.clone()).or_default() +=
                process.memory_mib;
        }
    }
    memory
}

/// MiB by card. An init container reuses the room of the others.
fn shares(order: &DesiredRun) -> BTreeMap<&str, u64> {
    let inits = order.pod["spec"]["initContainers"].as_array().into_iter().flatten();
    let inits: Vec<_> =
        inits.filter(|own| own["restartPolicy"] != "Always").map(|own| &own["name"]).collect();
    let (brief, lasting): (Vec<_>, Vec<_>) =
        order.cards.iter().partition(|card| inits.iter().any(|name| **name == card.container));
    let mut shares = BTreeMap::<&str, u64>::new();
    lasting
        .into_iter()
        .for_each(|card| *shares.entry(&card.id).or_default() += u64::from(card.memory_mib));
    for card in brief {
        let share = shares.entry(&card.id).or_default();
        *share = u64::from(card.memory_mib).max(*share);
    }
    shares
}

/// Whether it has begun to overrun. The message keeps its first figure, so that it is said once.
fn note_overrun(agent: &Agent, run: &Run, memory: &GpuMemory) -> bool {
    let Some(shares) = run.order.as_deref().map(shares) else { return false };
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
    overrun.iter().for_each(|message| tracing::warn!(run = %run.dir.id, "{message}"));
    agent.change_run(run.dir.id, |run| run.overrun = overrun);
    run.stir.notify_one();
    run.overrun.is_none()
}

/// `ticks` is the CPU time of each run as it was `elapsed` ago.
fn pod_use(
    runs: &[Run],
    owners: &HashMap<i32, RunId>,
    (ticks, elapsed): (&mut HashMap<RunId, u64>, Duration),
    gpu_memory: Option<&GpuMemory>,
) -> Vec<PodMetrics> {
    let (before, mut pages) = (std::mem::take(ticks), HashMap::<RunId, u64>::default());
    let stats = if runs.is_empty() { HashMap::default() } else { processes::stats() };
    for stat in stats.values() {
        let mut lineage = processes::lineage(stat.pid, |pid| stats.get(&pid).map(|own| own.ppid));
        let Some(id) = lineage.find_map(|pid| owners.get(&pid)) else { continue };
        *ticks.entry(*id).or_default() +=
            stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
        let is_supervisor = owners.contains_key(&stat.pid) && stat.comm == "exe";
        *pages.entry(*id).or_default() += if is_supervisor { 0 } else { stat.rss };
    }
    let pod = |run: &Run| {
        let (id, order) = (&run.dir.id, run.order.as_ref()?);
        let text = |field: &str| order.pod["metadata"][field].as_str().map(str::to_owned);
        let spent = before
            .get(id)
            .map_or(0, |before| ticks.get(id).unwrap_or(before).saturating_sub(*before));
        Some(PodMetrics {
            namespace: text("namespace")?,
            name: text("name")?,
            cpu_milli: (1000.0 * spent as f64
                / procfs::ticks_per_second() as f64
                / elapsed.as_secs_f64()) as u64,
            memory_mib: (pages.get(id).unwrap_or(&0) * procfs::page_size()) >> 20,
            gpu_memory_mib: gpu_memory
                .map(|all| all.get(id).into_iter().flat_map(BTreeMap::values).sum()),
            gpu_share_mib: shares(order).values().sum(),
        })
    };
    runs.iter().filter_map(pod).collect()
}
