//! The node's devices, from the GPU driver and from device plugins, as one list.

use std::collections::BTreeMap;

use berth_devices::{Device, Manager};
use berth_model::node_info::{DeviceInfo, Health};
use berth_model::{HashSet, names};

use crate::gpus::GpuSample;

/// By resource and id, the devices that the manager hands out where no plugin does.
pub fn builtin_devices(sample: &GpuSample) -> BTreeMap<String, BTreeMap<String, Device>> {
    let device = |info: &DeviceInfo| {
        let numa = info.numa.map(i64::from).into_iter().collect();
        (info.id.clone(), Device { health: info.health.clone(), numa })
    };
    sample
        .devices
        .iter()
        .map(|(resource, all)| (resource.clone(), all.iter().map(device).collect()))
        .collect()
}

/// By resource. A plugin says which devices there are, and the driver adds what it knows about a
/// device with the same id.
pub fn device_info(manager: &Manager, sample: &GpuSample) -> BTreeMap<String, Vec<DeviceInfo>> {
    let mut offered = manager.devices();
    let pods = manager.pods();
    let mut allocated = HashSet::default();
    let allocations = pods.values().flat_map(|pod| &pod.allocations);
    for allocation in allocations.filter(|allocation| allocation.resource != names::GPU) {
        let all = offered.entry(allocation.resource.clone()).or_default();
        for id in &allocation.ids {
            all.entry(id.clone())
                .or_insert_with(|| Device { health: Health::Unreachable, ..Device::default() });
            allocated.insert((&allocation.resource, id));
        }
    }

    let mut devices = BTreeMap::new();
    for (resource, all) in &offered {
        let sampled = sample.devices.get(resource).map_or(&[][..], Vec::as_slice);
        let driver_index = |id: &str| sampled.iter().position(|info| info.id == id);
        let describe = |(id, device): (&String, &Device)| {
            let mut info = driver_index(id).map_or_else(
                || DeviceInfo { id: id.clone(), ..DeviceInfo::default() },
                |index| sampled[index].clone(),
            );
            if info.is_healthy() {
                info.health = device.health.clone();
            }
            info.numa = info.numa.or(device.numa.first().and_then(|numa| (*numa).try_into().ok()));
            info.is_unhealthy_in_use = !info.is_healthy() && allocated.contains(&(resource, id));
            info
        };
        let mut all: Vec<DeviceInfo> = all.iter().map(describe).collect();
        all.sort_by_cached_key(|info| driver_index(&info.id));
        devices.insert(resource.clone(), all);
    }
    devices
}
