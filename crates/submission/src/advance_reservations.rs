//! Checks that new and changed Reservations can be kept.

use berth_ledger::{Result, Transaction};
use berth_model::catalog::Catalog;
use berth_model::error::FieldError;
use berth_model::object::{Object, Spec};

/// What is wrong with each of `objects` that cannot be kept beside the stored ones and those before it.
pub async fn refusals<'a>(
    tx: &mut Transaction,
    catalog: &Catalog,
    objects: &'a [Object],
) -> Result<Vec<(&'a Object, FieldError)>> {
    if objects.is_empty() {
        return Ok(Vec::new());
    }
    let rows = tx.lock_calendar().await?;
    let calendar = rows.calendar();
    let mut kept = tx.advance_reservations().await?;
    kept.retain(|stored| objects.iter().all(|object| object.key.name != *stored.name));
    let mut refusals = Vec::new();
    for object in objects {
        let Spec::Reservation(new) = &object.spec else { continue };
        let admitted = if new.is_start_relative {
            let cause = "is a duration, which only `berth simulate` takes; give a time such as 2027-01-11T09:00:00Z";
            Err(FieldError::new("spec.start", cause))
        } else {
            calendar.admit(catalog, &kept, new)
        };
        match admitted {
            Ok(()) => kept.push(new.clone()),
            Err(error) => refusals.push((object, error)),
        }
    }
    Ok(refusals)
}
