//! Jobs as flat records, and the steps that jobs report.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::UNIX_EPOCH;

use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use berth_api::{self as api, JobSteps};
use berth_ledger::JobSelection;
use berth_model::access::{Caller, TokenRole};
use berth_model::job_record::{JobRecord, JobStep};
use berth_model::text::sanitize;
use berth_model::workload::WorkloadState;
use berth_model::{HashMap, limits};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, lists};

const PODS_MAX: usize = 250_000;

/// With neither `numbers` nor `current`, the jobs that have not ended.
#[derive(Deserialize, IntoParams)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RecordQuery {
    /// With commas: the numbers of jobs, arrays and Jobs, whether or not they have ended.
    numbers: Option<String>,
    /// With a job's credential: that job.
    #[serde(default)]
    current: bool,
    /// Also the jobs that have ended since this time, in Unix seconds.
    ended_since: Option<u32>,
    /// Only this token's own jobs.
    #[serde(default)]
    mine: bool,
    /// Adds each job's steps.
    #[serde(default)]
    steps: bool,
    /// Adds when and where each job that waits is expected to start.
    #[serde(default)]
    starts: bool,
}

impl Gateway {
    async fn add_expected_starts(
        &self,
        caller: &Caller,
        records: &mut [JobRecord],
    ) -> Result<(), ApiError> {
        let forecast = self.with_snapshot(caller, berth_simulator::forecast_all).await??;
        let starts: HashMap<_, _> =
            forecast.pods.iter().map(|start| (&*start.pod, start)).collect();
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
        for record in records.iter_mut().filter(|record| record.state == WorkloadState::Pending) {
            for rank in 0..record.pods.len() {
                let pod = format!("{}/{}", record.namespace, record.pod_name(rank));
                let Some(start) = starts.get(&*pod) else { continue };
                record.expected_start = start.in_seconds.map(|seconds| (now + seconds) as i64);
                record.pods[rank].node.clone_from(&start.node);
            }
        }
        Ok(())
    }
}

/// Lists jobs for a table: one flat record for each lone pod, gang, and pod of a Job. The oldest comes first.
#[utoipa::path(get, path = api::JOB_RECORDS, operation_id = "list_job_records", params(RecordQuery), responses((status = OK, body = Object, content_type = "application/x-ndjson")))]
pub async fn list(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(query): Query<RecordQuery>,
) -> Result<impl IntoResponse, ApiError> {
    let caller = auth.require(&TokenRole::PEOPLE, "read jobs")?;
    let numbers = query.numbers.iter().flat_map(|numbers| numbers.split(',')).map(str::parse);
    let is_by_name = query.numbers.is_some() || query.current;
    let selection = JobSelection {
        namespaces: lists::select(&auth, "pods", None, None)?.1.namespaces,
        owner: query.mine.then(|| caller.name.clone()),
        numbers: numbers
            .collect::<Result<_, _>>()
            .map_err(|_| ApiError::bad_request("numbers: write whole numbers, with commas"))?,
        pods: Vec::from_iter(auth.token.run.filter(|_| query.current).map(|run| run.pod.0)),
        is_unfinished: !is_by_name,
        ended_since: query.ended_since.filter(|_| !is_by_name).map(i64::from),
        with_steps: query.steps,
    };
    let permit = gateway.short_read(caller).await?;
    let ledger = gateway.ledger.clone();
    let records = permit.run(async move { ledger.job_records(&selection, PODS_MAX).await }).await?;
    drop(permit);
    let mut items = records.ok_or_else(|| {
        ApiError::bad_request(format!(
            "these jobs have more than {PODS_MAX} pods; ask for your own, for a shorter time, or by number"
        ))
    })?;
    if query.starts {
        gateway.add_expected_starts(caller, &mut items).await?;
    }
    Ok(([(CONTENT_TYPE, "application/x-ndjson")], body_of(items)))
}

/// Each chunk is written only when it can be sent, so the client reads one while the next is made.
fn body_of(records: Vec<JobRecord>) -> Body {
    let mut records = records.into_iter();
    let next_chunk = move || {
        let mut chunk = Vec::new();
        while chunk.len() < lists::CHUNK_BYTES
            && let Some(record) = records.next()
        {
            serde_json::to_writer(&mut chunk, &record).expect("a record has only string keys");
            chunk.push(b'\n');
        }
        (!chunk.is_empty()).then_some(Ok::<_, Infallible>(chunk))
    };
    Body::from_stream(futures_util::stream::iter(std::iter::from_fn(next_chunk)))
}

/// With a job's credential: records the commands that the job runs within its allocation.
#[utoipa::path(
    post,
    path = api::JOB_STEPS,
    operation_id = "report_job_steps",
    responses((status = NO_CONTENT, description = "They are stored."))
)]
pub async fn report_steps(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Json(JobSteps { steps }): Json<JobSteps>,
) -> Result<StatusCode, ApiError> {
    let run = auth.token.run.ok_or_else(|| ApiError::forbidden("only a job reports its steps"))?;
    if steps.iter().any(|step| step.number >= Some(limits::STEPS)) {
        return Err(ApiError::bad_request(format!("steps: a run has at most {}", limits::STEPS)));
    }
    let bounded = |step: JobStep| {
        (step.number, JobStep { name: sanitize(&step.name), nodes: sanitize(&step.nodes), ..step })
    };
    let by_number: BTreeMap<_, _> = steps.into_iter().map(bounded).collect();
    let _permit = gateway.short_read(auth.caller()).await?;
    gateway.ledger.store_steps(run, &Vec::from_iter(by_number.into_values())).await?;
    Ok(StatusCode::NO_CONTENT)
}
