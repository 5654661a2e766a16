//! Refuses an advance reservation that cannot be kept.

use super::Calendar;
use crate::advance::AdvanceReservation;
use crate::amounts::format_amount;
use crate::catalog::Catalog;
use crate::error::FieldError;
use crate::limits;
use crate::time::format_moment;

const NO_ROOM: &str = "cannot be kept, since other reservations or pods that cannot be evicted have the room; the earliest start that could is ";

/// The start that a refusal offers in place of the one that was asked for.
pub fn offered_start(cause: &str) -> Option<&str> {
    cause.strip_prefix(NO_ROOM)
}

impl Calendar<'_> {
    /// `others` are oldest first, and do not include an earlier version of `new`.
    pub fn admit(
        &self,
        catalog: &Catalog,
        others: &[AdvanceReservation],
        new: &AdvanceReservation,
    ) -> Result<(), FieldError> {
        if new.end() <= self.now {
            return Err(FieldError::new(
                "spec.start",
                format!("is past: it would have ended at {}", format_moment(new.end())),
            ));
        }
        if others.iter().filter(|other| other.end() > self.now).count()
            >= limits::ADVANCE_RESERVATIONS
        {
            let cause = format!(
                "is past the limit of {} reservations that have yet to end",
                limits::ADVANCE_RESERVATIONS
            );
            return Err(FieldError::new("", cause));
        }
        if let Some(unknown) = new.nodes.iter().find(|name| !self.has_node(name)) {
            return Err(FieldError::new(
                "spec.nodes",
                format!("node \"{unknown}\" does not exist"),
            ));
        }
        check_queue(catalog, new)?;
        match self.earliest_start(others, new) {
            Some(start) if start == new.start => Ok(()),
            Some(start) => {
                let cause = format!("{NO_ROOM}{}", format_moment(start));
                Err(FieldError::new("spec.start", cause))
            }
            None => {
                let cause = "cannot be kept at any start: too few nodes in service have the room, beside the pods that cannot be evicted and state no duration";
                Err(FieldError::new("spec", cause))
            }
        }
    }
}

fn check_queue(catalog: &Catalog, new: &AdvanceReservation) -> Result<(), FieldError> {
    for queue in new.queue.iter().flat_map(|queue| catalog.ancestry(queue)) {
        let missing = || FieldError::new("spec.queue", format!("queue \"{queue}\" does not exist"));
        let limit = &catalog.queues.get(queue).ok_or_else(missing)?.limit;
        for (resource, each) in new.resources.iter() {
            let total = each * i128::from(new.count);
            if let Some(limit) = limit.named(resource).filter(|limit| *limit < total) {
                let [total, limit] = [total, limit].map(|amount| format_amount(resource, amount));
                let cause = format!(
                    "come to {total} {resource}, and queue \"{queue}\" is limited to {limit}"
                );
                return Err(FieldError::new("spec.resources", cause));
            }
        }
    }
    Ok(())
}
