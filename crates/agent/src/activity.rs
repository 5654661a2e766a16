//! Follows how busy each run keeps its cards, for `berth usage` and for finding idle pods.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_model::cards::WHOLE_MILLI;
use berth_model::idle::QuietTimes;
use berth_model::node_info::RunActivity;
use berth_model::run::{DesiredRun, RunId};
use berth_model::time::millis;
use berth_model::{HashMap, names};
use berth_settings::AgentSettings;
use serde::{Deserialize, Serialize};

use crate::gpus::{GpuProcess, GpuSample, card_of, is_nvidia};
use crate::shares::GpuUse;
use crate::store::{self, Stored};

/// A longer gap between two samples is unknown time.
const GAP_MAX: Duration = Duration::from_secs(30);
/// A run that stirs after this much quiet is reported at once, since it may be about to give way.
const NOTABLE_QUIET: Duration = Duration::from_secs(15);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    measured_millis: u64,
    /// The sum of each sample's percentage times its milliseconds.
    busy: u64,
    /// The next agent does not know what the cards did meanwhile.
    #[serde(skip)]
    quiet_times: QuietTimes,
}

#[derive(Default, Serialize, Deserialize)]
struct StoredRecords(Vec<(RunId, Record)>);

impl Stored for StoredRecords {
    const FILE: &str = "activity";
    const IS_DURABLE: bool = false;
}

pub struct Activity {
    state_dir: PathBuf,
    has_fake_cards: bool,
    sampled_at: Instant,
    records: BTreeMap<RunId, Record>,
}

impl Activity {
    pub fn load(settings: &AgentSettings, state_dir: &Path) -> Self {
        let StoredRecords(records) = store::read(state_dir).unwrap_or_default();
        Self {
            state_dir: state_dir.to_owned(),
            has_fake_cards: settings.fake_gpus.is_some(),
            sampled_at: Instant::now(),
            records: records.into_iter().collect(),
        }
    }

    /// Adds a sample. Gives whether some run has gone back to work.
    pub fn update(
        &mut self,
        sample: &GpuSample,
        runs: &[&DesiredRun],
        gpu_use: &HashMap<RunId, GpuUse>,
    ) -> bool {
        let elapsed = std::mem::replace(&mut self.sampled_at, Instant::now()).elapsed();
        let mut has_stirred = false;
        for run in
            runs.iter().filter(|run| !run.cards.is_empty() || !run.recorded_devices.is_empty())
        {
            let record = self.records.entry(run.id).or_default();
            let percents = if self.has_fake_cards {
                fake_percents(run, Duration::from_millis(record.measured_millis))
            } else {
                percents(run, sample, gpu_use)
            };
            let percents = percents.filter(|percents| !percents.is_empty() && elapsed <= GAP_MAX);
            if let Some(percents) = &percents {
                record.measured_millis += millis(elapsed);
                record.busy += millis(elapsed)
                    * percents.iter().map(|it| u64::from(*it)).sum::<u64>()
                    / percents.len() as u64;
            }
            let peak = |times: &QuietTimes| times.peak_in(NOTABLE_QUIET).unwrap_or(u8::MAX);
            let peak_before = peak(&record.quiet_times);
            record
                .quiet_times
                .add(percents.and_then(|percents| percents.into_iter().max()), elapsed);
            has_stirred |= peak(&record.quiet_times) > peak_before;
        }
        has_stirred
    }

    /// Also forgets the other runs, and stores the rest for the next agent.
    pub fn report(&mut self, runs: &[&DesiredRun]) -> Vec<RunActivity> {
        // A new agent has no runs until it has heard from the gateway, and must not forget them meanwhile.
        if !runs.is_empty() {
            self.records.retain(|id, record| {
                record.measured_millis > 0 && runs.iter().any(|run| run.id == *id)
            });
            let stored = StoredRecords(self.records.clone().into_iter().collect());
            if !stored.0.is_empty() {
                let _ = store::write(&self.state_dir, &stored);
            }
        }
        let activity = |run: &&DesiredRun| {
            let record = self.records.get(&run.id)?;
            Some(RunActivity {
                pod: run.id.pod,
                attempt: run.id.attempt,
                mean_busy_percent: (record.busy as f64 / record.measured_millis as f64).round()
                    as u8,
                quiet_times: record.quiet_times.clone(),
            })
        };
        runs.iter().filter_map(activity).collect()
    }
}

fn fake_percents(run: &DesiredRun, has_run_for: Duration) -> Option<Vec<u8>> {
    let idle_after = run.pod["metadata"]["annotations"][names::IDLE_AFTER].as_str()?;
    let is_idle = has_run_for >= berth_manifest::parse_duration(idle_after).ok()?;
    Some(vec![if is_idle { 0 } else { 100 }; run.cards.len()])
}

/// How busy the run keeps each of its cards. `None` if that is unknown for any.
fn percents(
    run: &DesiredRun,
    sample: &GpuSample,
    gpu_use: &HashMap<RunId, GpuUse>,
) -> Option<Vec<u8>> {
    let of_plugins = run
        .recorded_devices
        .iter()
        .filter(|devices| devices.resource == names::AMD_GPU || is_nvidia(&devices.resource));
    let ids =
        run.cards.iter().map(|grant| &grant.id).chain(of_plugins.flat_map(|devices| &devices.ids));
    let cards: BTreeSet<&str> = ids.map(|id| card_of(id)).collect();
    let percent = |card: &str| {
        let of_card = card_percent(card, sample)?;
        let is_share =
            run.cards.iter().any(|grant| card_of(&grant.id) == card && grant.milli < WHOLE_MILLI);
        let of_share = is_share.then(|| own_percent(run.id, card, sample, gpu_use)).flatten();
        Some(of_share.unwrap_or(of_card).min(100) as u8)
    };
    cards.into_iter().map(percent).collect()
}

fn card_percent(card: &str, sample: &GpuSample) -> Option<u32> {
    sample.cards().iter().chain(sample.amd_cards()).find(|it| it.id == card && it.is_healthy())?;
    let of_kernels = sample.metrics.iter().find(|it| it.id == card)?.busy_percent?;
    Some(of_kernels.max(sample.codec_percents.get(card).copied().unwrap_or(0)))
}

/// `None` unless the card's work can be put down to pods. Otherwise each share counts as busy as its card.
fn own_percent(
    run: RunId,
    card: &str,
    sample: &GpuSample,
    gpu_use: &HashMap<RunId, GpuUse>,
) -> Option<u32> {
    let sum_of = |processes: &[GpuProcess]| {
        let on_card = processes.iter().filter(|process| process.card == card);
        on_card.map(|process| process.busy_percent).sum::<Option<u32>>()
    };
    let of_all = sum_of(sample.processes.as_deref()?)?;
    let of_pods = gpu_use.values().map(|it| sum_of(&it.processes)).sum::<Option<u32>>()?;
    if of_all == 0 || of_pods < of_all {
        return None;
    }
    gpu_use.get(&run).map_or(Some(0), |it| sum_of(&it.processes))
}

#[cfg(test)]
mod tests {
    use berth_model::pod::PodUid;

    use super::*;

    fn run(number: usize) -> RunId {
        RunId { pod: PodUid::numbered(number), attempt: 0 }
    }

    /// What the first pod is charged. Each process is a pod's number, if it has a pod, and its figure.
    fn first_pods_percent(processes: &[(Option<usize>, Option<u32>)]) -> Option<u32> {
        let mut all = Vec::new();
        let mut gpu_use = HashMap::<RunId, GpuUse>::default();
        for &(pod, busy_percent) in processes {
            let process = GpuProcess { card: "card".into(), pid: 1, memory_mib: 1, busy_percent };
            if let Some(pod) = pod {
                gpu_use.entry(run(pod)).or_default().processes.push(process.clone());
            }
            all.push(process);
        }
        own_percent(
            run(0),
            "card",
            &GpuSample { processes: Some(all), ..GpuSample::default() },
            &gpu_use,
        )
    }

    #[test]
    fn a_share_is_judged_apart_from_its_card_only_if_all_the_work_has_an_owner() {
        assert_eq!(first_pods_percent(&[(Some(0), Some(0)), (Some(1), Some(80))]), Some(0));
        assert_eq!(
            first_pods_percent(&[(Some(0), Some(5)), (Some(0), Some(7)), (Some(1), Some(80))]),
            Some(12)
        );
        assert_eq!(first_pods_percent(&[(Some(1), Some(80))]), Some(0));
        assert_eq!(first_pods_percent(&[(Some(0), Some(0)), (None, Some(80))]), None);
        assert_eq!(first_pods_percent(&[(Some(0), None), (Some(1), None)]), None);
        assert_eq!(first_pods_percent(&[(Some(0), Some(0)), (Some(1), Some(0))]), None);
    }
}
