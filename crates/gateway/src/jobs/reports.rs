//! The list of jobs, and the report on one.

use std::collections::BTreeSet;

use axum::extract::{Path, Query, State};
use axum::{Extension, Json};
use berth_api::{
    self as api, JobList, JobPodCounts, JobReport, JobSummary, PodReport, Requested, Used,
};
use berth_ledger::{Filter, WorkloadFilter};
use berth_manifest::{command_of, render};
use berth_model::access::TokenRole;
use berth_model::cards::WHOLE_MILLI;
use berth_model::labels::LabelFilter;
use berth_model::run_usage::RunUsage;
use berth_model::time::Timestamp;
use berth_model::workload::{WorkloadKind, WorkloadRecord, WorkloadState};
use berth_model::{HashMap, names};
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::Value;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, lists};

/// The most jobs in a list, and the most pods in a report. The newest are kept.
const ITEMS_MAX: usize = 100_000;

fn rfc3339(moment: Timestamp) -> String {
    let time = std::time::UNIX_EPOCH + moment.since(Timestamp::ZERO);
    humantime::format_rfc3339_seconds(time).to_string()
}

fn summary(record: &WorkloadRecord) -> JobSummary {
    let state = record.state();
    let (reason, message) = record.cause().unzip();
    let counts = record.counts;
    let ended_at = record.ended_at();
    let pods = counts.waiting + counts.running + counts.succeeded + counts.failed;
    // A Job counts the pods that have been pruned too.
    let progress = record.job.as_ref().map(|(_, progress)| progress);
    JobSummary {
        number: record.number,
        namespace: record.namespace.clone(),
        name: record.name.clone(),
        kind: record.kind,
        owner: record.owner.clone(),
        queue: record.queue.clone(),
        labels: record.labels.clone(),
        state,
        reason,
        message,
        exit_code: record.exit_code(),
        gpus: record.shape.gpu_milli() as f64 / f64::from(WHOLE_MILLI),
        pod_counts: JobPodCounts {
            total: record.job.as_ref().map_or(pods, |(spec, _)| spec.completions),
            waiting: counts.waiting,
            running: counts.running,
            succeeded: progress.map_or(counts.succeeded, |progress| progress.succeeded),
            failed: counts.failed,
        },
        node: record
            .pod
            .as_ref()
            .and_then(|pod| pod.node.clone())
            .filter(|_| record.kind == WorkloadKind::Pod),
        submitted_at: rfc3339(record.submitted_at),
        started_at: record.started_at.map(rfc3339),
        ended_at: ended_at.map(rfc3339),
        run_seconds: record
            .started_at
            .map(|start| ended_at.unwrap_or(record.now).since(start).as_secs_f64()),
    }
}

#[derive(Default, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct JobQuery {
    /// Default: every namespace that the token may see.
    pub namespace: Option<String>,
    /// The name of a token. Default: anyone.
    pub owner: Option<String>,
    /// Only this token's own jobs.
    #[serde(default)]
    pub mine: bool,
    /// One job's name or number. It needs a `namespace`.
    pub name: Option<String>,
    /// With commas: pending, held, running, succeeded, failed or cancelled.
    pub state: Option<String>,
    /// With commas: `KEY=VALUE`, `KEY!=VALUE`, `KEY` or `!KEY`.
    pub selector: Option<String>,
    /// Only the newest this many. Default, and the most: 100000.
    pub limit: Option<u32>,
}

impl Gateway {
    /// The newest records that `keep` turns into something, newest first, and whether there are more.
    async fn read_workloads<T: Send + 'static>(
        &self,
        auth: &Authenticated,
        filter: WorkloadFilter,
        limit: usize,
        mut keep: impl FnMut(WorkloadRecord) -> Option<T> + Send + 'static,
    ) -> Result<(Vec<T>, bool), ApiError> {
        let permit = self.short_read(auth.caller()).await?;
        let kept = self
            .ledger
            .workloads(&filter)
            .try_filter_map(move |(_, record)| std::future::ready(Ok(keep(record))));
        let mut all: Vec<T> = permit.run(kept.take(limit + 1).try_collect()).await?;
        let has_more = all.len() > limit;
        all.truncate(limit);
        Ok((all, has_more))
    }

    async fn filter_for_job(
        &self,
        auth: &Authenticated,
        namespace: &str,
        name: &str,
    ) -> Result<WorkloadFilter, ApiError> {
        let found = self.find_workload(auth, namespace, name).await?;
        Ok(WorkloadFilter {
            pod_by_pod: found.kind == WorkloadKind::Pod,
            parts: Some(found.parts),
            ..WorkloadFilter::default()
        })
    }

    pub async fn list_jobs(
        &self,
        auth: &Authenticated,
        query: JobQuery,
    ) -> Result<JobList, ApiError> {
        let caller = auth.require(&TokenRole::PEOPLE, "read jobs")?;
        let owner = if query.mine { Some(caller.name.clone()) } else { query.owner };
        let (_, visible) = lists::select(auth, "pods", query.namespace.clone(), owner.clone())?;
        let filter = match (&query.namespace, &query.name) {
            (Some(namespace), Some(name)) => self.filter_for_job(auth, namespace, name).await?,
            (None, Some(_)) => return Err(ApiError::bad_request("name: needs a namespace")),
            (_, None) => {
                WorkloadFilter { namespaces: visible.namespaces, ..WorkloadFilter::default() }
            }
        };
        let states = query
            .state
            .iter()
            .flat_map(|states| states.split(','))
            .map(|state| state.trim().parse());
        let states: Vec<WorkloadState> = states
            .collect::<Result<_, &str>>()
            .map_err(|cause| ApiError::bad_request(format!("state: {cause}")))?;
        let labels: LabelFilter = query
            .selector
            .unwrap_or_default()
            .parse()
            .map_err(|cause| ApiError::bad_request(format!("selector: {cause}")))?;
        let matching = move |record: WorkloadRecord| {
            let is_wanted = labels.matches(&record.labels)
                && (states.is_empty() || states.contains(&record.state()));
            is_wanted.then(|| summary(&record))
        };
        let limit = query.limit.map_or(ITEMS_MAX, |limit| ITEMS_MAX.min(limit as usize));
        let (mut items, truncated) =
            self.read_workloads(auth, WorkloadFilter { owner, ..filter }, limit, matching).await?;
        items.reverse();
        Ok(JobList { items, truncated })
    }

    pub async fn job_report(
        &self,
        auth: &Authenticated,
        namespace: &str,
        name: &str,
    ) -> Result<JobReport, ApiError> {
        let filter = self.filter_for_job(auth, namespace, name).await?;
        // The job is read before its pods, so that one that has ended lists every pod as ended.
        let (jobs, _) = self.read_workloads(auth, filter.clone(), 1, Some).await?;
        let job = jobs
            .into_iter()
            .next()
            .ok_or_else(|| ApiError::not_found(format!("job {name:?} has just been deleted")))?;
        let (mut pods, _) = match filter.pod_by_pod {
            true => (vec![job.clone()], false),
            false => {
                self.read_workloads(
                    auth,
                    WorkloadFilter { pod_by_pod: true, ..filter },
                    ITEMS_MAX,
                    Some,
                )
                .await?
            }
        };
        pods.reverse();

        let mut measured = self.usage_of_running(namespace, &pods).await?;
        let report = |(rank, pod): (usize, &WorkloadRecord)| {
            pod_report(rank, pod, measured.remove(&pod.name))
        };
        let mut pods = Vec::from_iter(pods.iter().enumerate().map(report));
        pods.sort_by_key(|pod| pod.index);
        let manifest = self.manifest_of(&job).await?;

        let failed_indexes = job.job.as_ref().map(|(_, progress)| &progress.failed_indexes);
        Ok(JobReport {
            summary: summary(&job),
            command: command_of(&manifest),
            requested: requested(&job, &manifest),
            used: total_used(&pods),
            failed_indexes: failed_indexes
                .filter(|indexes| !indexes.is_empty())
                .map(ToString::to_string),
            pods,
        })
    }

    /// By pod's name. A pod that has ended has its usage in its status instead.
    async fn usage_of_running(
        &self,
        namespace: &str,
        pods: &[WorkloadRecord],
    ) -> Result<HashMap<String, RunUsage>, ApiError> {
        let running = pods.iter().filter(|pod| pod.counts.running > 0);
        let nodes: BTreeSet<String> =
            running.filter_map(|pod| pod.pod.as_ref()?.node.clone()).collect();
        if nodes.is_empty() {
            return Ok(HashMap::default());
        }
        let metrics = self.ledger.node_metrics(Some(&Vec::from_iter(nodes))).await?;
        let of_namespace = metrics
            .into_iter()
            .flat_map(|(_, node)| node.pods)
            .filter(|pod| pod.namespace == namespace);
        Ok(of_namespace.map(|pod| (pod.name, pod.usage)).collect())
    }

    /// One of the job's pods, as rules and its queue's defaults have left it.
    async fn manifest_of(&self, job: &WorkloadRecord) -> Result<Value, ApiError> {
        if let Some(pod) = &job.pod {
            let found = self
                .ledger
                .pods(&Filter { uids: Some(vec![pod.uid]), ..Filter::default() })
                .try_next()
                .await?;
            return Ok(found.map(|(_, pod)| render::pod(&pod)).unwrap_or_default());
        }
        let template = job
            .job
            .as_ref()
            .and_then(|(spec, _)| serde_json::from_str(spec.pod_manifest.get()).ok());
        Ok(template.unwrap_or_default())
    }
}

fn requested(job: &WorkloadRecord, pod: &Value) -> Requested {
    let amount = |resource| Some(job.shape.resources.get(resource)).filter(|amount| *amount > 0);
    let share_mib =
        job.shape.cards.iter().map(|request| u64::from(request.share.on(0).memory_mib)).max();
    Requested {
        gpus: job.shape.gpu_milli() as f64 / f64::from(WHOLE_MILLI),
        gpu_memory_mib: share_mib.filter(|mib| *mib > 0),
        cpu: amount(names::CPU).map(|milli| milli as f64 / 1000.0),
        memory_mib: amount(names::MEMORY).map(|bytes| (bytes >> 20) as u64),
        time_limit_seconds: pod["spec"]["activeDeadlineSeconds"].as_u64(),
    }
}

fn pod_report(rank: usize, record: &WorkloadRecord, measured: Option<RunUsage>) -> PodReport {
    let pod = record.pod.as_ref();
    let usage = pod.and_then(|pod| pod.status.as_ref()?.usage.clone()).or(measured);
    let used = Used {
        gpu_hours: record.gpu_hours,
        gpu_busy_percent: usage.as_ref().and_then(RunUsage::mean_gpu_busy),
        peak_gpu_memory_mib: usage.as_ref().and_then(|usage| usage.peak_gpu_memory_mib),
        peak_memory_mib: usage.as_ref().map(|usage| usage.peak_memory_mib).filter(|mib| *mib > 0),
        cpu_seconds: usage.as_ref().map(|usage| usage.cpu_millis as f64 / 1000.0),
    };
    PodReport {
        summary: summary(record),
        index: pod.and_then(|pod| pod.index).unwrap_or(rank as u32),
        runs: pod.map_or(0, |pod| pod.attempt as u32 + u32::from(pod.node.is_some())),
        used,
        gpu_busy: usage.map(|usage| usage.gpu_busy).unwrap_or_default(),
    }
}

/// Each pod's cards count toward the mean for as long as the pod had them.
fn total_used(pods: &[PodReport]) -> Used {
    let all = || pods.iter().map(|pod| &pod.used);
    let (busy_hours, hours) = all()
        .filter_map(|used| Some((used.gpu_busy_percent? * used.gpu_hours, used.gpu_hours)))
        .fold((0.0, 0.0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    Used {
        gpu_hours: all().fold(0.0, |sum, used| sum + used.gpu_hours),
        gpu_busy_percent: (hours > 0.0).then(|| busy_hours / hours),
        peak_gpu_memory_mib: all().filter_map(|used| used.peak_gpu_memory_mib).max(),
        peak_memory_mib: all().filter_map(|used| used.peak_memory_mib).max(),
        cpu_seconds: all().filter_map(|used| used.cpu_seconds).reduce(|sum, seconds| sum + seconds),
    }
}

/// Lists jobs: one item for each Job, gang and lone pod.
#[utoipa::path(get, path = api::WORKLOADS, operation_id = "list_jobs", params(JobQuery), responses((status = OK, body = JobList)))]
pub async fn list(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(query): Query<JobQuery>,
) -> Result<Json<JobList>, ApiError> {
    gateway.list_jobs(&auth, query).await.map(Json)
}

/// What a job asked for, what it used, and how it ended. `name` may be its number.
#[utoipa::path(
    get,
    path = "/v1/workloads/{namespace}/{name}",
    operation_id = "job_report",
    params(("namespace" = String, Path), ("name" = String, Path)),
    responses((status = OK, body = JobReport))
)]
pub async fn report(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Path((namespace, name)): Path<(String, String)>,
) -> Result<Json<JobReport>, ApiError> {
    gateway.job_report(&auth, &namespace, &name).await.map(Json)
}
