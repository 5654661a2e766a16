//! The requests that device-registry answers on the bus.

use std::time::Duration;

use berth_bus::pb::maintain_node::Action;
use berth_bus::{Bus, Failure, Topic, pb, uuid_from};
use berth_ledger::Ledger;
use berth_lifecycle::agent::LeaseTimeouts;
use berth_manifest::check_name;
use berth_model::object::Spec;
use berth_model::run::Report;

use crate::nodes::{self, NodeAction};
use crate::validation::check_report;

pub async fn take_inventory(
    ledger: Ledger,
    request: pb::TakeInventory,
) -> Result<pb::Prepared, Failure> {
    let pb::StagedPart { stage, part } = request.part.unwrap_or_default();
    let staging_id = uuid_from("stage", &stage)?;
    let mut inventories = Vec::new();
    for object in ledger.staged_objects(staging_id, part).await? {
        let Spec::Node(node) = object.spec else {
            return Err(Failure::invalid(format!("{} is not a node", object.key)));
        };
        inventories.push(node.inventory());
    }
    ledger.set_prepared(staging_id, part, &inventories).await?;
    Ok(pb::Prepared::default())
}

pub async fn publish(
    (ledger, bus): (Ledger, Bus),
    request: pb::PublishNodes,
) -> Result<pb::Published, Failure> {
    let publication = request.publication.unwrap_or_default().try_into()?;
    let response = berth_submission::publish(&ledger, publication).await?;
    bus.notify(Topic::Objects).await;
    Ok(response.into())
}

pub async fn report(
    (ledger, bus): (Ledger, Bus),
    request: pb::ReportNode,
) -> Result<pb::ReportTaken, Failure> {
    let report: Report = serde_json::from_slice(&request.report_json).map_err(Failure::invalid)?;
    check_name("node", &request.node).map_err(Failure::invalid)?;
    check_report(&report).map_err(Failure::invalid)?;
    let response = nodes::report(&ledger, &request.node, &request.actor, &report).await?;
    if report.info.is_some() || report.is_shutting_down || !report.runs.is_empty() {
        bus.notify(Topic::Objects).await;
    }
    Ok(pb::ReportTaken { stands: response.should_continue })
}

pub async fn renew_leases(
    (ledger, bus): (Ledger, Bus),
    request: pb::RenewLeases,
) -> Result<pb::LeasesRenewed, Failure> {
    let mut heartbeats = Vec::new();
    for heartbeat in request.heard {
        heartbeats.push((heartbeat.node, uuid_from("process", &heartbeat.process)?));
    }
    let timeouts = LeaseTimeouts {
        silent_after: Duration::from_millis(request.silent_after_millis),
        lost_after: Duration::from_millis(request.lost_after_millis),
    };
    if timeouts.silent_after.is_zero() || timeouts.lost_after < timeouts.silent_after {
        return Err(Failure::invalid("a node must be silent for some time before it is lost"));
    }
    if nodes::renew_leases(&ledger, &heartbeats, timeouts).await? {
        bus.notify(Topic::Objects).await;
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
    let reason = berth_model::text::sanitize(&request.reason);
    let pods = nodes::maintain(&ledger, &request.node, action, &reason, &request.actor).await?;
    bus.notify(Topic::Objects).await;
    Ok(pb::NodeMaintained { pods: pods as u64 })
}
