//! What the agent says of its node: the machine, its GPUs and its plugins' devices, as one.

use std::collections::BTreeMap;

use berth_devices::{Device, Manager};
use berth_model::node_info::{DeviceInfo, Health, NodeInfo};
use berth_model::names;

use crate::gpus::Survey;

/// For the manager to hand out where no plugin does.
pub fn own_devices(survey: &Survey) -> BTreeMap<String, BTreeMap<String, Device>> {
    let device = |own: &DeviceInfo| {
        (
            own.id.clone(),
            Device {
                health: own.health.clone(),
                numa: own.numa.map(i64::from).into_iter().collect(),
            },
        )
    };
    survey
        .devices
        .iter()
        .map(|(resource, all)| (resource.clone(), all.iter().map(device).collect()))
        .collect()
}

/// A plugin says which devices there are. The driver adds what it knows of those with the same id.
pub fn with_devices(machine: NodeInfo, manager: &Manager, survey: &Survey) -> NodeInfo {
    let mut offered = manager.devices();
    let holders = manager.holders();
    let mut held = berth_model::HashSet::default();
    for allocation in holders
        .values()
        .flat_map(|holder| &holder.allocations)
        .filter(|own| own.resource != names::GPU)
    {
        let all = offered.entry(allocation.resource.clone()).or_default();
        for id in &allocation.ids {
            all.entry(id.clone())
                .or_insert_with(|| Device { health: Health::Unreachable, ..Device::default() });
            held.insert((&allocation.resource, id));
        }
    }

    let mut devices = BTreeMap::new();
    for (resource, all) in &offered {
        let surveyed = survey.devices.get(resource).map_or(&[][..], Vec::as_slice);
        let place = |id: &str| surveyed.iter().position(|own| own.id == id);
        let facts = |(id, device): (&String, &Device)| {
            let mut facts = place(id).map_or_else(
                || DeviceInfo { id: id.clone(), ..DeviceInfo::default() },
                |at| surveyed[at].clone(),
            );
            if facts.is_healthy() {
                facts.health = device.health.clone();
            }
            facts.numa =
                facts.numa.or(device.numa.first().and_then(|numa| (*numa).try_into().ok()));
            facts.is_stranded = !facts.is_healthy() && held.contains(&(resource, id));
            facts
        };
        let mut all: Vec<DeviceInfo> = all.iter().map(facts).collect();
        all.sort_by_cached_key(|own| place(&own.id));
        devices.insert(resource.clone(), all);
    }
    NodeInfo { devices, ..machine }
}
