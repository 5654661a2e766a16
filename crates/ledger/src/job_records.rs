//! Jobs as flat records. Unlike `berth jobs`, this reads only the pods that are asked for.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use berth_model::gates::Gates;
use berth_model::job_record::{ArrayTask, JobRecord, RecordedPod};
use berth_model::run::RunStatus;
use berth_model::shape::Shape;
use berth_model::workload::WorkloadState;
use berth_model::{HashMap, names};
use sqlx::PgExecutor;
use uuid::Uuid;

use crate::error::Step;
use crate::json::{from_json, or_default};
use crate::sql::{column, use_generic_plans};
use crate::{Ledger, Result, Transaction};

const BEGIN_LOOKUP: &str = concat!("BEGIN READ ONLY; ", use_generic_plans!());

#[derive(Clone, Default)]
pub struct JobSelection {
    pub namespaces: Option<Vec<String>>,
    /// The name of a token.
    pub owner: Option<String>,
    /// Of jobs, arrays and Jobs, whether or not they have ended.
    pub numbers: Vec<i64>,
    /// The jobs that these pods are in.
    pub pods: Vec<Uuid>,
    /// Every job that has not ended.
    pub is_unfinished: bool,
    /// Every job that has ended since this time, in Unix seconds.
    pub ended_since: Option<i64>,
    pub with_steps: bool,
}

struct PodRow {
    uid: Uuid,
    number: i64,
    namespace: String,
    name: String,
    gang: Option<String>,
    owner: Option<String>,
    lane: Uuid,
    shape: String,
    queue: String,
    priority: i32,
    duration_ms: Option<i64>,
    attempt: i32,
    outcome: Option<String>,
    failure: Option<String>,
    eviction: Option<String>,
    is_stopping: Option<bool>,
    /// The cause and the message of an eviction that is under way.
    evicting: Option<Vec<String>>,
    gates: Option<String>,
    cause: Option<String>,
    message: Option<String>,
    status: Option<String>,
    node: Option<String>,
    details: Option<String>,
    array_number: Option<i64>,
    array_name: Option<String>,
    array_index: Option<i32>,
    throttle: Option<i32>,
    submitted_at: i64,
    started_at: Option<i64>,
    ended_at: Option<i64>,
}

/// A namespace and a name.
type Gang = (String, String);

impl Ledger {
    /// Oldest first. `None` if they have more than `pods_max` pods.
    pub async fn job_records(
        &self,
        selection: &JobSelection,
        pods_max: usize,
    ) -> Result<Option<Vec<JobRecord>>> {
        let mut pods = self.select_pods(selection, &[], pods_max + 1).await?;
        if pods.len() > pods_max {
            return Ok(None);
        }
        // Only some members of a gang may have been selected, so gangs are read again, whole.
        let members = pods.extract_if(.., |pod| pod.gang.is_some());
        let gangs: BTreeSet<Gang> =
            members.filter_map(|pod| Some((pod.namespace, pod.gang?))).collect();
        let mut of_gangs: BTreeMap<Gang, Vec<PodRow>> = BTreeMap::new();
        if !gangs.is_empty() {
            let gangs = Vec::from_iter(gangs);
            for pod in self.select_pods(&JobSelection::default(), &gangs, usize::MAX >> 1).await? {
                let gang = (pod.namespace.clone(), pod.gang.clone().unwrap_or_default());
                of_gangs.entry(gang).or_default().push(pod);
            }
        }

        let mut shapes = HashMap::default();
        let mut records = Vec::with_capacity(pods.len() + of_gangs.len());
        for pod in &mut pods {
            records.push((pod.uid, record_of(std::slice::from_mut(pod), &mut shapes)?));
        }
        for members in of_gangs.values_mut() {
            members.sort_by_key(|pod| pod.number);
            records.push((members[0].uid, record_of(members, &mut shapes)?));
        }
        if selection.with_steps {
            let mut steps = self.steps_of(&column(&records, |(uid, _)| *uid), pods_max).await?;
            for (uid, record) in &mut records {
                record.steps = steps.remove(uid).unwrap_or_default();
            }
        }
        let mut records = Vec::from_iter(records.into_iter().map(|(_, record)| record));
        records.sort_by_cached_key(|record| record.number);
        Ok(Some(records))
    }

    /// The number of the job whose first pod this is.
    pub async fn number_of_pod(&self, namespace: &str, name: &str) -> Result<Option<i64>> {
        number_of_pod(&self.pool, namespace, name).await
    }

    async fn select_pods(
        &self,
        selection: &JobSelection,
        gangs: &[Gang],
        limit: usize,
    ) -> Result<Vec<PodRow>> {
        let rows = sqlx::query_as!(
            PodRow,
            r#"SELECT p.uid AS "uid!", arrival AS "number!", p.namespace AS "namespace!", p.name AS "name!",
                      CASE WHEN binding IS NOT NULL THEN gang_of(job, p.namespace, binding) END AS gang,
                      p.submitted_by AS owner, p.lane AS "lane!", shape AS "shape!", p.priority AS "priority!",
                      coalesce(c.queue, last_queue, CASE WHEN binding IS NOT NULL THEN (
                          SELECT queue FROM objects WHERE kind = 'QueueBinding' AND namespace = p.namespace AND name = binding
                      ) END, p.queue) AS "queue!",
                      coalesce(duration_ms, substring(patch FROM '/spec/activeDeadlineSeconds","value":(\d{1,12})')::bigint * 1000) AS duration_ms,
                      p.attempt AS "attempt!", outcome, failure, gates, cause AS "cause?", message AS "message?",
                      CASE WHEN failure LIKE '["Evicted"%' THEN (
                          SELECT eviction->>'cause' FROM claim_history WHERE pod = p.uid AND attempt = p.attempt LIMIT 1
                      ) END AS eviction,
                      CASE WHEN c.eviction IS NOT NULL THEN ARRAY[c.eviction->>'cause', c.eviction->>'message'] END AS evicting,
                      c.state <> 'placed' AS is_stopping, last_status AS status, details,
                      CASE WHEN c.node IS NOT NULL THEN (SELECT name FROM node_books WHERE id = c.node)
                           WHEN outcome IS NOT NULL THEN last_node END AS node,
                      CASE WHEN job IS NULL THEN a.number ELSE (SELECT number FROM jobs WHERE uid = job) END AS array_number,
                      CASE WHEN job IS NULL THEN a.name ELSE (SELECT name FROM objects WHERE uid = job) END AS array_name,
                      coalesce(task_index, job_index) AS array_index, throttle AS "throttle?",
                      epoch_millis(p.created_at) / 1000 AS "submitted_at!",
                      epoch_millis(coalesce(placed_at, started_at)) / 1000 AS started_at, epoch_millis(finished_at) / 1000 AS ended_at
               FROM (
                   SELECT * FROM pods WHERE $3 AND finished_at IS NULL
                   UNION ALL SELECT * FROM pods WHERE $4::bigint IS NOT NULL AND finished_at >= from_epoch_millis($4 * 1000)
                   UNION ALL SELECT * FROM pods WHERE NOT $3 AND uid = ANY (ARRAY(
                       SELECT uid FROM pods WHERE arrival = ANY ($5)
                       UNION ALL SELECT pod FROM arrays JOIN array_pods ON array_uid = uid WHERE number = ANY ($5)
                       UNION ALL SELECT pods.uid FROM jobs JOIN pods ON job = jobs.uid WHERE number = ANY ($5)
                       UNION ALL SELECT uid FROM unnest($7::text[], $8::text[]) AS gang (space, gang_name)
                                 JOIN pods ON namespace = space AND binding = gang_name AND job IS NULL
                   ) || $6::uuid[])
               ) AS p
               LEFT JOIN claims c ON c.pod = p.uid LEFT JOIN waits w ON w.lane = p.lane
               LEFT JOIN array_pods t ON t.pod = p.uid LEFT JOIN arrays a ON a.uid = array_uid
               WHERE ($1::text[] IS NULL OR p.namespace = ANY ($1)) AND ($2::text IS NULL OR p.submitted_by = $2)
               LIMIT $9"#,
            selection.namespaces.as_deref(),
            selection.owner,
            selection.is_unfinished,
            selection.ended_since,
            &selection.numbers,
            &selection.pods,
            &column(gangs, |(namespace, _)| namespace.as_str()) as &[&str],
            &column(gangs, |(_, name)| name.as_str()) as &[&str],
            limit as i64,
        );
        let is_lookup =
            !selection.is_unfinished && selection.ended_since.is_none() && gangs.is_empty();
        if !is_lookup {
            return rows.fetch_all(&self.pool).await.step("listing jobs");
        }
        let mut tx = self.pool.begin_with(BEGIN_LOOKUP).await.step("beginning a read")?;
        rows.fetch_all(&mut *tx).await.step("finding jobs")
    }
}

impl Transaction {
    pub async fn number_of_pod(&mut self, namespace: &str, name: &str) -> Result<Option<i64>> {
        number_of_pod(self.connection(), namespace, name).await
    }
}

async fn number_of_pod(
    database: impl PgExecutor<'_>,
    namespace: &str,
    name: &str,
) -> Result<Option<i64>> {
    let number = sqlx::query_scalar!(
        r#"SELECT arrival AS "number!" FROM pods WHERE namespace = $1 AND name = $2"#,
        namespace,
        name
    );
    number.fetch_optional(database).await.step("finding a job's number")
}

fn waiting_cause(pod: &mut PodRow) -> Result<Option<(String, String)>> {
    // A pod's gates are known at once, and its lane's reason only a moment later.
    let of_gates = or_default::<Gates>(pod.gates.as_deref())?.reason();
    let of_gates = of_gates.map(|reason| (reason.cause.to_string(), reason.message));
    Ok(of_gates.or(pod.cause.take().zip(pod.message.take())))
}

/// Why a pod has failed, or is being stopped so that it fails.
fn failure_of(pod: &PodRow, status: Option<&RunStatus>) -> Result<Option<(String, String)>> {
    let failure = match pod.outcome.as_deref() {
        Some("Failed") => Some(RunStatus::cause_of_failure(status)),
        Some(_) => None,
        None => or_default(pod.failure.as_deref())?,
    };
    Ok(failure.map(|(reason, message)| (pod.eviction.clone().unwrap_or(reason), message)))
}

/// `pods` are in order of rank. `shapes` are those that have been read, by lane.
fn record_of(pods: &mut [PodRow], shapes: &mut HashMap<Uuid, Shape>) -> Result<JobRecord> {
    let mut record = JobRecord::default();
    let mut failures = Vec::new();
    for (rank, pod) in pods.iter_mut().enumerate() {
        let shape = match shapes.entry(pod.lane) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(from_json(&pod.shape)?),
        };
        let status: Option<RunStatus> = or_default(pod.status.as_deref())?;
        failures.extend(failure_of(pod, status.as_ref())?);
        if rank == 0 {
            record.exit_code = status.as_ref().and_then(|status| status.exit_code);
            record.account = shape.constraints.runs_as.as_ref().and_then(|who| who.account.clone());
        }
        let usage = status.and_then(|status| status.usage).unwrap_or_default();
        record.pods.push(RecordedPod {
            name: if pod.gang.is_some() { pod.name.clone() } else { String::new() },
            node: pod.node.take(),
            has_ended: pod.outcome.is_some(),
            cpu_milli: shape.resources.get(names::CPU) as u64,
            memory_mib: (shape.resources.get(names::MEMORY) >> 20) as u64,
            gpu_milli: shape.gpu_milli() as u64,
            peak_memory_mib: usage.peak_memory_mib,
            cpu_millis: usage.cpu_millis,
        });
    }
    let is_consequence =
        |reason: &str| [names::GANG_FAILED, names::LEADER_SUCCEEDED].contains(&reason);
    record.cause = failures.into_iter().find(|(reason, _)| !is_consequence(reason));
    record.started_at = pods.iter().filter_map(|pod| pod.started_at).min();

    let is_waiting = |pod: &&mut PodRow| pod.outcome.is_none() && pod.is_stopping.is_none();
    if pods.iter().any(|pod| pod.is_stopping.is_some()) {
        record.state = WorkloadState::Running;
        record.is_stopping = pods.iter().any(|pod| pod.is_stopping == Some(true));
        if let (None, Some([cause, message])) = (&record.cause, pods[0].evicting.as_deref()) {
            record.cause = Some((cause.clone(), message.clone()));
        }
    } else if let Some(pod) = pods.iter_mut().find(is_waiting) {
        record.cause = waiting_cause(pod)?;
        if record.reason() == "Held" {
            record.state = WorkloadState::Held;
        }
    } else {
        let has_failed = pods.iter().any(|pod| pod.outcome.as_deref() == Some("Failed"));
        record.state = match record.reason() {
            names::CANCELLED => WorkloadState::Cancelled,
            _ if has_failed => WorkloadState::Failed,
            _ => WorkloadState::Succeeded,
        };
        record.ended_at = pods.iter().filter_map(|pod| pod.ended_at).max();
    }

    let first = &mut pods[0];
    let array = first.array_number.zip(first.array_name.take()).map(|(number, name)| ArrayTask {
        number,
        name,
        index: first.array_index.unwrap_or(0) as u32,
        throttle: first.throttle.map(|throttle| throttle as u32),
    });
    Ok(JobRecord {
        number: first.number,
        namespace: std::mem::take(&mut first.namespace),
        name: first.gang.take().unwrap_or(std::mem::take(&mut first.name)),
        owner: first.owner.take().unwrap_or_default(),
        queue: std::mem::take(&mut first.queue),
        priority: first.priority,
        restarts: first.attempt as u32,
        array,
        submitted_at: first.submitted_at,
        duration_seconds: first.duration_ms.map(|millis| (millis as u64).div_ceil(1000)),
        details: first.details.take().unwrap_or_default(),
        ..record
    })
}
