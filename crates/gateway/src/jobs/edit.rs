//! Changes jobs that have been submitted, by applying their manifests again.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use berth_api::{self as api, ArrayThrottle, JobEdit};
use berth_bus::Topic;
use berth_ledger::Filter;
use berth_manifest::check_name;
use berth_model::access::TokenRole;
use berth_model::names;
use berth_model::object::Kind;
use berth_model::workload::WorkloadKind;
use futures_util::TryStreamExt;
use serde_json::Value;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::lines::Lines;
use crate::{Gateway, GatewayState, writes};

fn set_or_remove(object: &mut Value, key: &str, value: Option<Value>) {
    match (value, object.as_object_mut()) {
        (Some(value), _) => object[key] = value,
        (None, Some(fields)) => drop(fields.remove(key)),
        (None, None) => {}
    }
}

fn edit_pod(pod: &mut Value, edit: &JobEdit) {
    if let Some(details) = &edit.details {
        pod["metadata"]["annotations"][names::DETAILS] = details.as_str().into();
    }
    if let Some(queue) = &edit.queue {
        pod["metadata"]["labels"][names::QUEUE_LABEL] = queue.as_str().into();
    }
    if let Some(seconds) = edit.time_limit_seconds {
        let limit = Some(seconds).filter(|seconds| *seconds > 0);
        set_or_remove(&mut pod["spec"], "activeDeadlineSeconds", limit.map(Into::into));
        let duration = limit.map(|seconds| format!("{seconds}s").into());
        set_or_remove(&mut pod["metadata"]["annotations"], names::DURATION, duration);
    }
}

impl Gateway {
    /// The job's objects, as `edit` leaves them.
    async fn edited_objects(
        &self,
        auth: &Authenticated,
        name: &str,
        edit: &JobEdit,
    ) -> Result<Vec<Value>, ApiError> {
        let parse =
            |json: &str| serde_json::from_str::<Value>(json).map_err(berth_ledger::Error::from);
        let job = self.find_workload(auth, &edit.namespace, name).await?;
        let caller = auth.as_controller();
        if !(caller.is_administrator() || job.is_wholly_of(&caller.name)) {
            return Err(ApiError::forbidden(format!(
                "only its submitter or an administrator may change {name:?}"
            )));
        }
        if job.kind == WorkloadKind::Job {
            return Err(ApiError::bad_request(format!(
                "{name:?} is a Job; apply its manifest again"
            )));
        }
        let uids = job.parts.iter().map(|pod| pod.uid()).collect();
        let pods = self.ledger.pods(&Filter { uids: Some(uids), ..Filter::default() });
        let mut objects = Vec::new();
        for (_, pod) in pods.try_collect::<Vec<_>>().await? {
            if edit.queue.is_some() && pod.node.is_some() {
                return Err(ApiError::bad_request(format!(
                    "{name:?} has started, so it keeps its queue"
                )));
            }
            let mut manifest = parse(&pod.stored.manifest)?;
            edit_pod(&mut manifest, edit);
            objects.push(manifest);
        }
        if let Some(queue) = edit.queue.as_ref().filter(|_| job.kind == WorkloadKind::Gang) {
            let namespaces = Some(vec![edit.namespace.clone()]);
            let filter = Filter { namespaces, name: Some(job.name), ..Filter::default() };
            let found = self.ledger.stored_objects(Kind::QueueBinding, &filter).try_next().await?;
            if let Some((_, binding)) = found {
                let mut binding = parse(&binding.manifest)?;
                binding["spec"]["queue"] = queue.as_str().into();
                objects.push(binding);
            }
        }
        Ok(objects)
    }
}

/// Changes the details, the queue or the time limit of jobs, or an array's throttle.
#[utoipa::path(
    post,
    path = api::JOB_EDITS,
    operation_id = "edit_jobs",
    params(("idempotency-key" = Option<String>, Header, format = "uuid")),
    responses((status = NO_CONTENT, description = "They are changed."))
)]
pub async fn edit(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    headers: HeaderMap,
    Json(edit): Json<JobEdit>,
) -> Result<StatusCode, ApiError> {
    let caller = auth.require(&[TokenRole::Administrator, TokenRole::User], "change jobs")?;
    let request_id = writes::request_id(caller, &headers, " edit")?;
    super::check_namespace(&auth, &edit.namespace)?;
    if let Some(ArrayThrottle { array, .. }) = &edit.throttle {
        check_name("throttle.array", array).map_err(ApiError::bad_request)?;
    }
    let permit = gateway.short_read(caller).await?;
    let mut lines = String::new();
    for name in &edit.names {
        for object in gateway.edited_objects(&auth, name, &edit).await? {
            lines += &format!("{object}\n");
        }
        if lines.len() > berth_model::limits::INPUT_BYTES {
            return Err(ApiError::bad_request(berth_model::limits::too_many_bytes()));
        }
    }
    drop(permit);
    if !lines.is_empty() {
        let lines = Lines::new(&HeaderMap::new(), lines.into())?;
        let _ = writes::apply_objects(&gateway, &auth, request_id, lines, false).await?;
    }
    if let Some(ArrayThrottle { array, tasks }) = &edit.throttle {
        let throttle = Some(i32::from(*tasks)).filter(|tasks| *tasks > 0);
        let array = (edit.namespace.as_str(), array.as_str());
        berth_submission::throttle_array(&gateway.ledger, &auth.as_controller(), array, throttle)
            .await
            .map_err(super::control_error)?;
        gateway.bus.notify(Topic::Objects).await;
    }
    Ok(StatusCode::NO_CONTENT)
}
