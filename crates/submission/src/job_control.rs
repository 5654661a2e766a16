//! Cancelling, holding, releasing and requeueing jobs by name, all of them or none.

use berth_ledger::{AuditEvent, CatalogLock, Error, FoundWorkload, Ledger, Result};
use berth_lifecycle::{Command, mirrored_from_kubernetes};
use berth_model::access::Caller;
use berth_model::error::FieldError;
use berth_model::workload::WorkloadKind;
use uuid::Uuid;

#[derive(Clone, Copy)]
pub enum JobAction {
    Cancel,
    Hold,
    Release,
    Requeue,
}

impl JobAction {
    pub fn past_tense(self) -> &'static str {
        match self {
            Self::Cancel => "cancelled",
            Self::Hold => "held",
            Self::Release => "released",
            Self::Requeue => "requeued",
        }
    }
}

/// For each of `names`, whether the job was in a state for the action.
pub async fn control_jobs(
    ledger: &Ledger,
    caller: &Caller,
    request_id: Uuid,
    action: JobAction,
    (namespace, names): (&str, &[String]),
) -> Result<Vec<bool>> {
    let mut tx = ledger.begin_unlocked().await?;
    if let Some(response) = tx.earlier_response(Some(request_id)).await? {
        return Ok(response);
    }
    tx.lock_catalog(CatalogLock::Shared).await?;
    let wanted = Vec::from_iter(names.iter().map(|name| (namespace, name.as_str())));
    // An array has the number of its last task, and here stands for them all.
    let numbers = Vec::from_iter(names.iter().filter_map(|name| name.parse().ok()));
    let mut arrays = tx.find_arrays(namespace, &numbers).await?;
    let mut jobs = Vec::new();
    for (index, (found, name)) in
        tx.find_workloads(&wanted).await?.into_iter().zip(names).enumerate()
    {
        let missing =
            || Error::NotFound(format!("job {name:?} was not found in namespace {namespace:?}"));
        let is_named = found.as_ref().is_some_and(|job| job.name == *name);
        let array =
            name.parse().ok().filter(|_| !is_named).and_then(|number| arrays.remove(&number));
        let job = array.or(found).ok_or_else(missing)?;
        check_control(caller, &job)
            .map_err(|error| error.in_object(index, format!("job {namespace}/{name}")))?;
        jobs.push(job);
    }

    let workloads = &Vec::from_iter(jobs.iter().flat_map(|job| job.parts.iter().copied()));
    let message = &format!("it was {} by {}", action.past_tense(), caller.name);
    let command = match action {
        JobAction::Cancel => Command::Cancel { workloads, message },
        JobAction::Hold => Command::Hold { workloads, is_held: true },
        JobAction::Release => Command::Hold { workloads, is_held: false },
        JobAction::Requeue => Command::Requeue { workloads, message },
    };
    let mut accepted = tx.run(command).await?.accepted.into_iter();
    let mut response = Vec::new();
    let mut events = Vec::new();
    for job in &jobs {
        let was_done = Vec::from_iter(accepted.by_ref().take(job.parts.len())).contains(&true);
        response.push(was_done);
        let kind = match job.kind {
            WorkloadKind::Pod => "Pod",
            WorkloadKind::Job => "Job",
            WorkloadKind::Gang => "QueueBinding",
        };
        events.extend(
            was_done.then(|| AuditEvent::new(action.past_tense(), kind, namespace, &job.name)),
        );
    }
    tx.log_changes(&caller.name, &events).await?;
    tx.store_response(Some(request_id), &response).await?;
    tx.commit().await?;
    Ok(response)
}

/// Changes how many of an array's tasks run at once. `None` is no limit.
pub async fn throttle_array(
    ledger: &Ledger,
    caller: &Caller,
    (namespace, name): (&str, &str),
    throttle: Option<i32>,
) -> Result<()> {
    let mut tx = ledger.begin(CatalogLock::Shared).await?;
    let missing =
        || Error::NotFound(format!("array {name:?} was not found in namespace {namespace:?}"));
    let array = tx.find_array(namespace, name).await?.ok_or_else(missing)?;
    if !(caller.is_administrator() || array.submitted_by == caller.name) {
        return Err(of_another_token().in_object(0, format!("array {namespace}/{name}")).into());
    }
    tx.set_throttle(array.uid, throttle).await?;
    tx.log_changes(&caller.name, &[AuditEvent::new("throttled", "Array", namespace, name)]).await?;
    tx.commit().await
}

fn check_control(caller: &Caller, job: &FoundWorkload) -> Result<(), FieldError> {
    if job.is_mirrored {
        return Err(mirrored_from_kubernetes());
    }
    if caller.is_administrator() || job.is_wholly_of(&caller.name) {
        return Ok(());
    }
    Err(of_another_token())
}

fn of_another_token() -> FieldError {
    FieldError::forbidden(
        "",
        "was submitted by another token, and only that token or an administrator may do this",
    )
}
