//! Compares what each pod really has of each card with its share.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_manifest::{containers_of, is_gpu_resource, items};
use berth_model::cards::WHOLE_MILLI;
use berth_model::run::{DesiredRun, RunId};
use berth_model::{HashMap, HashSet, names};
use berth_settings::AgentSettings;

use super::Caps;
use crate::gpus::{GpuProcess, GpuSample, card_of, is_nvidia};

/// What one run has of the cards.
#[derive(Default)]
pub struct GpuUse {
    pub processes: Vec<GpuProcess>,
    /// A card, and a message, once two samples in a row have shown the run over its share.
    pub overrun: Option<(String, String)>,
}

impl GpuUse {
    pub fn memory_mib(&self) -> u64 {
        self.processes.iter().map(|process| process.memory_mib).sum()
    }
}

#[derive(Default)]
pub struct Backstop {
    /// What a process may have beyond the cap's count, as in kernels and graphs. A program that
    /// fills its cap to the brim has done no wrong.
    margin_mib: u64,
    last_sample: Option<Arc<GpuSample>>,
    pub by_run: HashMap<RunId, GpuUse>,
    over_in_last_sample: HashSet<RunId>,
    unowned_pids: HashSet<u32>,
}

/// The run's share of each card, in MiB. An init container reuses the other containers' memory.
pub fn shares_of(desired: &DesiredRun) -> BTreeMap<&str, u64> {
    let inits = items(&desired.pod["spec"]["initContainers"]).iter();
    let inits: Vec<_> =
        inits.filter(|init| init["restartPolicy"] != "Always").map(|init| &init["name"]).collect();
    let (of_inits, of_others): (Vec<_>, Vec<_>) =
        desired.cards.iter().partition(|card| inits.iter().any(|name| **name == card.container));
    let mut shares = BTreeMap::<&str, u64>::new();
    for card in of_others {
        *shares.entry(card_of(&card.id)).or_default() += u64::from(card.memory_mib);
    }
    for card in of_inits {
        let share = shares.entry(card_of(&card.id)).or_default();
        *share = u64::from(card.memory_mib).max(*share);
    }
    shares
}

/// False if a plugin gave the run cards under names of its own.
fn are_cards_known(run: &DesiredRun, sample: &GpuSample) -> bool {
    let is_known = |id: &str| sample.cards().iter().any(|card| card.id == card_of(id));
    let lists = containers_of(&run.pod).flat_map(|container| container["resources"].as_object());
    let mut resources =
        lists.flat_map(|lists| lists.values()).flat_map(|list| list.as_object()).flatten();
    run.cards.iter().all(|card| is_known(&card.id))
        && !resources.any(|(name, _)| {
            is_nvidia(name) && !is_gpu_resource(name) && !name.starts_with(names::MIG_PREFIX)
        })
}

fn overrun(
    run: &DesiredRun,
    processes: &[GpuProcess],
    sample: &GpuSample,
    caps: &Caps,
    margin_mib: u64,
) -> Option<(String, String)> {
    let shares = shares_of(run);
    // A partitioned card is not among these: its instances are limits in themselves.
    sample.cards().iter().find_map(|card| {
        let id = card.id.as_str();
        let on_card = processes.iter().filter(|process| process.card == id);
        let used: u64 = on_card.clone().map(|process| process.memory_mib).sum();
        let is_whole =
            run.cards.iter().any(|card| card_of(&card.id) == id && card.milli == WHOLE_MILLI);
        let message = match shares.get(id) {
            None if used > 0 && are_cards_known(run, sample) => {
                format!("it used {used} MiB of card {id}, which it was not given")
            }
            Some(share @ 1..) if used > *share && !is_whole => {
                let is_counted = caps.of(run).iter().any(|cap| cap.has_charges_on(id));
                if is_counted && used <= share + margin_mib * on_card.count() as u64 {
                    return None;
                }
                format!("it used {used} MiB of card {id}, and its share is {share} MiB")
            }
            _ => return None,
        };
        Some((id.to_owned(), message))
    })
}

impl Backstop {
    pub fn new(settings: &AgentSettings) -> Self {
        let margin_mib = (settings.gpu_overrun_margin.units() >> 20).try_into().unwrap_or(0);
        Self { margin_mib, ..Self::default() }
    }

    /// Does nothing for a sample that it has seen.
    pub fn update(
        &mut self,
        sample: &Arc<GpuSample>,
        runs: &[&DesiredRun],
        caps: &Caps,
        owner_of: impl Fn(u32) -> Option<RunId>,
    ) {
        if self.last_sample.replace(sample.clone()).is_some_and(|last| Arc::ptr_eq(&last, sample)) {
            return;
        }
        self.by_run.clear();
        let unowned_before = std::mem::take(&mut self.unowned_pids);
        for process @ GpuProcess { card, pid, memory_mib, .. } in sample.processes.iter().flatten()
        {
            if let Some(owner) = owner_of(*pid) {
                self.by_run.entry(owner).or_default().processes.push(process.clone());
            } else if self.unowned_pids.insert(*pid) && !unowned_before.contains(pid) {
                tracing::warn!(
                    "process {pid} has {memory_mib} MiB of card {card}, and is none of Berth's pods"
                );
            }
        }
        // One sample may count memory that a process was just giving back.
        let over_before = std::mem::take(&mut self.over_in_last_sample);
        for run in runs {
            let Some(gpu_use) = self.by_run.get_mut(&run.id) else { continue };
            if let Some(overrun) = overrun(run, &gpu_use.processes, sample, caps, self.margin_mib) {
                self.over_in_last_sample.insert(run.id);
                gpu_use.overrun = over_before.contains(&run.id).then_some(overrun);
            }
        }
    }
}
