//! The disruption budgets that keep a waiting pod from evicting others.

use std::collections::BTreeMap;
use std::sync::Arc;

use berth_model::inter_pod::DisruptionBudget;
use berth_model::reason::counted;
use berth_model::snapshot::{Snapshot, SnapshotPod};

use crate::forecast::ForecastOptions;
use crate::scenario::Scenario;
use crate::world::World;

fn budget_of(pod: &SnapshotPod) -> Option<&DisruptionBudget> {
    pod.allocation.as_ref()?.meta.attributes.disruption_budget.as_ref()
}

/// Finds whom the waiting pod `number` would evict if there were no budgets. Returns a remedy that
/// names each budget which those evictions would break.
pub fn remedy(snapshot: &Snapshot, number: usize, options: ForecastOptions) -> Option<String> {
    snapshot.pods.iter().find_map(budget_of)?;
    let mut unprotected = snapshot.clone();
    for pod in unprotected.pods.iter_mut().filter(|pod| budget_of(pod).is_some()) {
        let allocation = Arc::make_mut(pod.allocation.as_mut()?);
        Arc::make_mut(&mut allocation.meta.attributes).disruption_budget = None;
    }
    let scenario = Scenario::on(unprotected, Vec::new()).ok()?;
    let mut world = World::new(&scenario, options.options);
    world.run_first_instant();

    // The pods of one lane are alike, so what holds up the first of them holds up the rest.
    let lane = &world.pods[number].lane;
    let is_like = |other: usize| {
        let other = &world.pods[other].lane;
        other.id == lane.id || (lane.gang().is_some() && other.gang() == lane.gang())
    };
    let mut needed: BTreeMap<(&str, u32), usize> = BTreeMap::new();
    for evicted in world.evicted.iter().filter(|evicted| evicted.preemptor.is_some_and(is_like)) {
        let victim = snapshot.pods.get(evicted.allocation.pod.number());
        if let Some(DisruptionBudget { budget, allowed }) = victim.and_then(budget_of) {
            *needed.entry((budget, *allowed)).or_default() += 1;
        }
    }
    needed.retain(|(_, allowed), pods| *pods > *allowed as usize);
    let describe = |((budget, allowed), pods): (&(&str, u32), &usize)| {
        let is_visible =
            budget.split_once('/').is_some_and(|(namespace, _)| (options.may_see)(namespace));
        let name = if is_visible { budget } else { "<hidden>" };
        format!("PodDisruptionBudget {name} to allow {}, not {allowed}", counted(*pods, "eviction"))
    };
    let budgets = Vec::from_iter(needed.iter().map(describe));
    (!budgets.is_empty()).then(|| format!("getting {}", budgets.join(", and ")))
}
