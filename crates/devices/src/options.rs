//! A plugin's answer to `Allocate`, checked, and several answers merged into one.

use std::collections::BTreeMap;

use berth_model::run::{DeviceAllocation, HostDevice, HostMount, RunOptions};

use crate::pb::plugin::ContainerAllocateResponse;

fn add<T: PartialEq>(
    all: &mut BTreeMap<String, T>,
    kind: &str,
    (key, value): (String, T),
) -> Result<(), String> {
    if all.get(&key).is_some_and(|known| *known != value) {
        return Err(format!("two different values are given for the {kind} {key:?}"));
    }
    all.insert(key, value);
    Ok(())
}

fn absolute(path: String) -> Result<String, String> {
    if !path.starts_with('/') || path.contains('\0') {
        return Err(format!("the path {path:?} is not absolute"));
    }
    Ok(path)
}

pub fn parse(answer: ContainerAllocateResponse) -> Result<RunOptions, String> {
    let is_bad = |(name, value): &(&String, &String)| {
        name.is_empty() || name.contains(['=', '\0']) || value.contains('\0')
    };
    if let Some((name, _)) = answer.envs.iter().find(is_bad) {
        return Err(format!("the variable {name:?} cannot be set"));
    }
    let mut options =
        RunOptions { envs: answer.envs, annotations: answer.annotations, ..RunOptions::default() };
    for mount in answer.mounts {
        let from =
            HostMount { host_path: absolute(mount.host_path)?, is_read_only: mount.read_only };
        add(&mut options.mounts, "mount", (absolute(mount.container_path)?, from))?;
    }
    for device in answer.devices {
        if !device.permissions.chars().all(|letter| "rwm".contains(letter)) {
            return Err(format!(
                "the permissions {:?} are not letters from rwm",
                device.permissions
            ));
        }
        let from =
            HostDevice { host_path: absolute(device.host_path)?, permissions: device.permissions };
        add(&mut options.devices, "device", (absolute(device.container_path)?, from))?;
    }
    for device in answer.cdi_devices {
        if !device
            .name
            .split_once('=')
            .is_some_and(|(kind, name)| kind.contains('/') && !name.is_empty())
        {
            return Err(format!("the CDI device {:?} is not vendor/class=device", device.name));
        }
        options.cdi_devices.insert(device.name);
    }
    Ok(options)
}

fn add_all<T: Clone + PartialEq>(
    all: &mut BTreeMap<String, T>,
    kind: &str,
    entries: &BTreeMap<String, T>,
) -> Result<(), String> {
    for (key, value) in entries {
        add(all, kind, (key.clone(), value.clone()))?;
    }
    Ok(())
}

/// The options of all of `container`'s allocations. `None` if the container has no allocation.
pub fn merge(
    allocations: &[DeviceAllocation],
    container: &str,
) -> Result<Option<RunOptions>, String> {
    let mut merged: Option<RunOptions> = None;
    for allocation in allocations.iter().filter(|allocation| allocation.container == container) {
        let options = &allocation.options;
        let merged = merged.get_or_insert_default();
        add_all(&mut merged.envs, "variable", &options.envs)?;
        add_all(&mut merged.mounts, "mount", &options.mounts)?;
        add_all(&mut merged.devices, "device", &options.devices)?;
        add_all(&mut merged.annotations, "annotation", &options.annotations)?;
        merged.cdi_devices.extend(options.cdi_devices.iter().cloned());
    }
    Ok(merged)
}
