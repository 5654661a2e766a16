//! Agents' reports and leases, and cordoning and draining.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_bus::pb::maintain_node::Action;
use berth_bus::{Bus, Code, Failure, Topic, pb, uuid_from};
use berth_ledger::{Leases, Ledger, NodeAction};
use berth_manifest::{check_key, check_name, check_short_name};
use berth_model::error::FieldError;
use berth_model::node_info::NodeInfo;
use berth_model::run::{Report, RunEvent};
use berth_model::{limits, names};

pub async fn take_report(
    (ledger, bus): (Ledger, Bus),
    request: pb::ReportNode,
) -> Result<pb::ReportTaken, Failure> {
    let report: Report = serde_json::from_slice(&request.report_json).map_err(Failure::invalid)?;
    check_name("node", &request.node)
        .and_then(|()| check_report(&report))
        .map_err(Failure::invalid)?;
    let is_news = report.facts.is_some() || report.is_leaving || !report.runs.is_empty();
    let answer = ledger.take_report(&request.node, &request.actor, report).await?;
    if is_news {
        bus.announce(Topic::Objects).await;
    }
    Ok(pb::ReportTaken { stands: answer.stands })
}

pub async fn renew_leases(
    (ledger, bus): (Ledger, Bus),
    request: pb::RenewLeases,
) -> Result<pb::LeasesRenewed, Failure> {
    let heard =
        request.heard.into_iter().map(|own| Ok((own.node, uuid_from("process", &own.process)?)));
    let heard = heard.collect::<Result<Vec<_>, Failure>>()?;
    let [silent_after, lost_after] =
        [request.silent_after_millis, request.lost_after_millis].map(Duration::from_millis);
    if silent_after.is_zero() || lost_after < silent_after {
        return Err(Failure::invalid("a node must be silent for some time before it is lost"));
    }
    if ledger.renew_leases(&heard, Leases { silent_after, lost_after }).await? {
        bus.announce(Topic::Objects).await;
    }
    Ok(pb::LeasesRenewed {})
}

pub async fn maintain(
    (ledger, bus): (Ledger, Bus),
    request: pb::MaintainNode,
) -> Result<pb::NodeMaintained, Failure> {
    check_name("node", &request.node).map_err(Failure::invalid)?;
    let action = match request.action() {
        Action::Cordon => NodeAction::Cordon,
        Action::Uncordon => NodeAction::Uncordon,
        Action::Drain => NodeAction::Drain { force: request.force },
    };
    let pods = ledger.maintain(&request.node, action, &request.actor).await?;
    let pods = pods.ok_or_else(|| {
        Failure::new(Code::NotFound, format!("node {:?} was not found", request.node))
    })?;
    bus.announce(Topic::Objects).await;
    Ok(pb::NodeMaintained { pods: pods as u64 })
}

fn check_report(report: &Report) -> Result<(), FieldError> {
    report.machine.iter().try_for_each(|machine| check_word("machine", machine))?;
    report.facts.iter().try_for_each(check_facts)?;
    let booked = report.runs.iter().flat_map(|(_, news)| match news {
        RunEvent::Booked(allocations) => &allocations[..],
        _ => &[],
    });
    for allocation in booked {
        check_short_name("container", &allocation.container)?;
        check_key("resource", &allocation.resource)?;
        allocation.ids.iter().try_for_each(|id| check_word("ids", id))?;
    }
    Ok(())
}

fn check_facts(facts: &NodeInfo) -> Result<(), FieldError> {
    check_short_name("facts.architecture", &facts.architecture)?;
    for (resource, amount) in facts.capacity.iter() {
        check_key("facts.capacity", resource)?;
        if resource.contains('/') || !(0..=i64::MAX.into()).contains(&amount) {
            return Err(FieldError::new(
                "facts.capacity",
                format!("cannot hold {amount} of {resource}"),
            ));
        }
    }
    if facts.cores.keys().any(|core| *core >= berth_model::cpu_pinning::CORES_MAX) {
        return Err(FieldError::new(
            "facts.cores",
            format!("are numbered below {}", berth_model::cpu_pinning::CORES_MAX),
        ));
    }
    let devices: usize = facts.devices.values().map(Vec::len).sum();
    if devices > limits::DEVICES_PER_NODE || facts.cards().len() > limits::CARDS_PER_NODE as usize {
        return Err(FieldError::new(
            "facts.devices",
            format!("{devices} are more than a node may have"),
        ));
    }
    for (resource, devices) in &facts.devices {
        check_key("facts.devices", resource)?;
        devices.iter().try_for_each(|device| check_word("facts.devices", &device.id))?;
        let ids: BTreeSet<&String> = devices.iter().map(|device| &device.id).collect();
        if ids.len() < devices.len() || !resource.contains('/') || names::is_model(resource) {
            return Err(FieldError::new(
                "facts.devices",
                format!("{resource} is no device, or lists one twice"),
            ));
        }
    }
    Ok(())
}

fn check_word(field: &str, word: &str) -> Result<(), FieldError> {
    match berth_model::node_info::is_device_id(word) {
        true => Ok(()),
        false => Err(FieldError::new(
            field,
            format!("needs 1 to {} visible ASCII characters", limits::DEVICE_ID_BYTES),
        )),
    }
}
