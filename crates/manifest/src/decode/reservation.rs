//! Advance reservations.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use berth_model::advance::AdvanceReservation;
use berth_model::error::FieldError;
use berth_model::labels::Labels;
use berth_model::limits;
use berth_model::time::Timestamp;
use k8s_openapi::jiff;
use serde::Deserialize;
use serde_json::Value;

use super::queue::duration;
use super::strict_spec;
use crate::constraints::each;
use crate::resources::{ResourceList, parse_list};
use crate::syntax::{check_label_value, check_labels, check_name, parse_duration, quoted};
use crate::typed::entry;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReservationFields {
    queue: Option<String>,
    maintenance: Option<bool>,
    start: Option<String>,
    duration: Option<String>,
    count: Option<u32>,
    resources: Option<ResourceList>,
    node_selector: Option<Labels>,
    nodes: Option<Vec<String>>,
}

/// The start, and whether it counts from the start of a simulation.
fn start(text: Option<&str>) -> Result<(Timestamp, bool), FieldError> {
    let text = text.ok_or_else(|| FieldError::new("spec.start", "is required"))?;
    let absolute = text.parse::<jiff::Timestamp>().ok().and_then(|time| {
        std::time::SystemTime::from(time)
            .duration_since(UNIX_EPOCH)
            .ok()
            .filter(|it| *it < limits::DURATION * 2)
    });
    match (absolute, parse_duration(text)) {
        (Some(since_1970), _) => Ok((Timestamp::ZERO + since_1970, false)),
        (None, Ok(delay)) => Ok((Timestamp::ZERO + delay, true)),
        (None, Err(_)) => {
            let cause = format!(
                "{} is not a time with its zone, such as 2027-01-11T09:00:00Z",
                quoted(text)
            );
            Err(FieldError::new("spec.start", cause))
        }
    }
}

pub fn decode(name: &str, manifest: &Value) -> Result<AdvanceReservation, FieldError> {
    // Pods name their reservation in a label.
    check_label_value(|| "metadata.name".to_owned(), name)?;
    let fields: ReservationFields = strict_spec(manifest)?;
    let (start, is_start_relative) = start(fields.start.as_deref())?;
    let duration = duration("spec.duration", fields.duration.as_deref())?
        .filter(|duration| *duration >= Duration::from_secs(1))
        .ok_or_else(|| FieldError::new("spec.duration", "is required, and at least 1s"))?;
    let nodes = each("spec.nodes", fields.nodes.as_ref(), |node| {
        check_name("", node).map(|()| node.clone())
    })?;
    let mut reservation = AdvanceReservation {
        name: name.into(),
        start,
        is_start_relative,
        duration,
        nodes: BTreeSet::from_iter(nodes),
        ..AdvanceReservation::default()
    };
    reservation.count = fields.count.unwrap_or(reservation.nodes.len().max(1) as u32);
    if fields.maintenance == Some(true) {
        check_maintenance(&fields, &reservation)?;
        return Ok(reservation);
    }

    let queue = fields.queue.unwrap_or_default();
    check_name("spec.queue", &queue)?;
    reservation.queue = Some(queue);
    if !(1..=limits::GANG_MEMBERS).contains(&reservation.count) {
        let cause = format!("is {}, not 1 to {}", reservation.count, limits::GANG_MEMBERS);
        return Err(FieldError::new("spec.count", cause));
    }
    reservation.resources = parse_list("spec.resources", &fields.resources)?;
    if reservation.resources.is_empty() {
        return Err(FieldError::new("spec.resources", "is required"));
    }
    if let Some((resource, _)) = reservation.resources.iter().find(|(_, amount)| *amount == 0) {
        return Err(FieldError::new(entry("spec.resources", resource), "is zero"));
    }
    reservation.node_selector = fields.node_selector.unwrap_or_default();
    check_labels("spec.nodeSelector", &reservation.node_selector)?;
    Ok(reservation)
}

fn check_maintenance(
    fields: &ReservationFields,
    reservation: &AdvanceReservation,
) -> Result<(), FieldError> {
    let given = [
        ("spec.queue", fields.queue.is_some()),
        ("spec.count", fields.count.is_some()),
        ("spec.resources", fields.resources.is_some()),
        ("spec.nodeSelector", fields.node_selector.is_some()),
    ];
    if let Some((field, _)) = given.into_iter().find(|(_, is_given)| *is_given) {
        return Err(FieldError::new(
            field,
            "has no meaning for maintenance, which takes all of spec.nodes",
        ));
    }
    if reservation.nodes.is_empty() {
        return Err(FieldError::new("spec.nodes", "is required for maintenance"));
    }
    Ok(())
}
