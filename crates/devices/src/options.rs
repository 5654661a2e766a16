//! A plugin's answer to `Allocate`, checked, and several answers merged into one.

use std::collections::BTreeMap;

use berth_model::run::{HostDevice, HostMount, RunOptions};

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
    match path.starts_with('/') && !path.contains('\0') {
        true => Ok(path),
        false => Err(format!("the path {path:?} is not absolute")),
    }
}

pub fn checked(answer: ContainerAllocateResponse) -> Result<RunOptions, String> {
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

/// `None` if there are none.
pub fn merged<'a>(all: impl Iterator<Item = &'a RunOptions>) -> Result<Option<RunOptions>, String> {
    let mut sum: Option<RunOptions> = None;
    for own in all.cloned() {
        let sum = sum.get_or_insert_default();
        own.envs.into_iter().try_for_each(|entry| add(&mut sum.envs, "variable", entry))?;
        own.mounts.into_iter().try_for_each(|entry| add(&mut sum.mounts, "mount", entry))?;
        own.devices.into_iter().try_for_each(|entry| add(&mut sum.devices, "device", entry))?;
        own.annotations
            .into_iter()
            .try_for_each(|entry| add(&mut sum.annotations, "annotation", entry))?;
        sum.cdi_devices.extend(own.cdi_devices);
    }
    Ok(sum)
}
