//! Checks an agent's report before any of it is stored.

use std::collections::BTreeSet;

use berth_manifest::{check_key, check_short_name};
use berth_model::cpu_pinning::CORES_MAX;
use berth_model::error::FieldError;
use berth_model::node_info::{NodeInfo, is_device_id};
use berth_model::run::{Report, RunEvent};
use berth_model::{limits, names};

pub fn check_report(report: &Report) -> Result<(), FieldError> {
    if let Some(machine) = &report.machine {
        check_id("machine", machine)?;
    }
    if let Some(info) = &report.info {
        check_info(info)?;
    }
    for (_, event) in &report.runs {
        let RunEvent::DevicesAllocated(allocations) = event else { continue };
        for allocation in allocations {
            check_short_name("container", &allocation.container)?;
            check_key("resource", &allocation.resource)?;
            for id in &allocation.ids {
                check_id("ids", id)?;
            }
        }
    }
    Ok(())
}

fn check_info(info: &NodeInfo) -> Result<(), FieldError> {
    check_short_name("facts.architecture", &info.architecture)?;
    for (resource, amount) in info.capacity.iter() {
        check_key("facts.capacity", resource)?;
        if resource.contains('/') || !(0..=i64::MAX.into()).contains(&amount) {
            return Err(FieldError::new(
                "facts.capacity",
                format!("cannot hold {amount} of {resource}"),
            ));
        }
    }
    if info.cores.keys().any(|core| *core >= CORES_MAX) {
        return Err(FieldError::new("facts.cores", format!("are numbered below {CORES_MAX}")));
    }
    let devices: usize = info.devices.values().map(Vec::len).sum();
    if devices > limits::DEVICES_PER_NODE || info.cards().len() > limits::CARDS_PER_NODE as usize {
        return Err(FieldError::new(
            "facts.devices",
            format!("{devices} are more than a node may have"),
        ));
    }
    for (resource, devices) in &info.devices {
        check_key("facts.devices", resource)?;
        for device in devices {
            check_id("facts.devices", &device.id)?;
        }
        let ids: BTreeSet<&String> = devices.iter().map(|device| &device.id).collect();
        if ids.len() < devices.len() || !resource.contains('/') || names::is_model(resource) {
            let cause = format!("{resource} is no device, or lists one twice");
            return Err(FieldError::new("facts.devices", cause));
        }
    }
    Ok(())
}

fn check_id(field: &str, id: &str) -> Result<(), FieldError> {
    if is_device_id(id) {
        return Ok(());
    }
    Err(FieldError::new(
        field,
        format!("needs 1 to {} visible ASCII characters", limits::DEVICE_ID_BYTES),
    ))
}
