//! Writes pods, Jobs and gangs' losses.

use berth_lifecycle::pod::{FinishedPod, NewPod, PodRow, PodTemplate};
use berth_lifecycle::{Delta, State};
use berth_model::pod::{Outcome, PodUid};
use berth_model::time::Timestamp;
use berth_model::{HashMap, HashSet};
use sqlx::PgConnection;

use super::{epoch_millis, millis};
use crate::Result;
use crate::error::Step;
use crate::json::{to_json, unless_default};
use crate::sql::{ROWS_AT_ONCE, column};
use crate::transaction::load::Loaded;

/// Rules and Jobs make pods larger than what was sent, so statements are bounded by bytes too.
const BYTES_AT_ONCE: usize = 8 << 20;
/// A larger template is stored once, with its Job, and not with each pod.
const COPIED_TEMPLATE_BYTES_MAX: usize = 2048;

fn patch_of(template: &PodTemplate) -> Option<&str> {
    template.source.assignment.patch.as_ref().map(|patch| patch.get())
}

/// Gives each pod that may be renamed a name that no other has, stored or among `pods`.
pub async fn choose_names(connection: &mut PgConnection, pods: &mut [NewPod]) -> Result<()> {
    let (mut unnamed, named): (Vec<&mut NewPod>, Vec<_>) =
        pods.iter_mut().partition(|pod| pod.can_be_renamed());
    if unnamed.is_empty() {
        return Ok(());
    }
    let key = |pod: &NewPod| (pod.row.namespace.clone(), pod.row.name.clone());
    let mut taken: HashSet<(String, String)> = named.into_iter().map(|pod| key(pod)).collect();
    while !unnamed.is_empty() {
        let stored = sqlx::query!(
            "SELECT p.namespace, p.name FROM unnest($1::text[], $2::text[]) AS wanted (namespace, name)
             JOIN pods p ON p.namespace = wanted.namespace AND p.name = wanted.name",
            &column(&unnamed, |pod| pod.row.namespace.as_str()) as &[&str],
            &column(&unnamed, |pod| pod.row.name.as_str()) as &[&str],
        );
        let stored = stored.fetch_all(&mut *connection).await.step("naming pods")?;
        taken.extend(stored.into_iter().map(|row| (row.namespace, row.name)));
        unnamed.retain_mut(|pod| {
            if taken.insert(key(pod)) {
                return false;
            }
            pod.rename();
            pod.can_be_renamed()
        });
    }
    Ok(())
}

pub async fn insert(connection: &mut PgConnection, loaded: &Loaded, pods: &[NewPod]) -> Result<()> {
    fn manifest<'a>(loaded: &Loaded, pod: &'a NewPod) -> &'a str {
        let job_has_it =
            pod.row.job.is_some_and(|job| loaded.jobs_with_template.contains(&job.job));
        if job_has_it { "" } else { &pod.template.source.manifest }
    }
    let sizes =
        pods.iter().map(|pod| manifest(loaded, pod).len() + pod.template.source.assignment.bytes());
    let largest = sizes.max().unwrap_or(0).max(1);
    for pods in pods.chunks((BYTES_AT_ONCE / largest).clamp(1, ROWS_AT_ONCE)) {
        let templates = column(pods, |pod| &*pod.template);
        // Most pods share a lane with many others, and so a shape.
        let mut shapes = HashMap::default();
        for PodTemplate { lane, .. } in &templates {
            shapes.entry(lane.id).or_insert_with(|| to_json(&lane.shape));
        }
        sqlx::query!(
            "INSERT INTO pods (uid, namespace, name, manifest, labels, patch, applied_rules, matching_rules, lane, queue,
                               binding, shape, priority, duration_ms, job, job_index, outcome, last_node,
                               submitted_by, trace, mirror_digest, attempt, is_recovered, gates, retry_policy, finished_at, retry_at)
             SELECT *, CASE WHEN outcome IS NOT NULL THEN now() END,
                    CASE WHEN outcome IS NULL THEN from_epoch_millis((gates::jsonb->>'begin_at')::bigint) END
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[], $8::text[],
                         $9::uuid[], $10::text[], $11::text[], $12::text[], $13::int[], $14::bigint[], $15::uuid[],
                         $16::int[], $17::text[], $18::text[], $19::text[], $20::text[], $21::uuid[], $22::int[], $23::bool[], $24::text[], $25::text[])
               AS new (uid, namespace, name, manifest, labels, patch, applied_rules, matching_rules, lane, queue,
                       binding, shape, priority, duration_ms, job, job_index, outcome, last_node,
                       submitted_by, trace, mirror_digest, attempt, is_recovered, gates, retry_policy)",
            &column(pods, |pod| pod.row.uid.0),
            &column(pods, |pod| pod.row.namespace.as_str()) as &[&str],
            &column(pods, |pod| pod.row.name.as_str()) as &[&str],
            &column(pods, |pod| manifest(loaded, pod)) as &[&str],
            &column(&templates, |template| to_json(&template.source.labels)),
            &column(&templates, |template| patch_of(template)) as &[Option<&str>],
            &column(&templates, |template| template.source.assignment.applied.join(",")),
            &column(&templates, |template| template.source.assignment.matching.join(",")),
            &column(&templates, |template| template.lane.id.0),
            &column(&templates, |template| template.lane.queue.as_str()) as &[&str],
            &column(&templates, |template| template.lane.binding.as_deref()) as &[Option<&str>],
            &column(&templates, |template| shapes[&template.lane.id].as_str()) as &[&str],
            &column(&templates, |template| template.priority),
            &column(&templates, |template| template.duration.map(millis)) as &[Option<i64>],
            &column(pods, |pod| pod.row.job.map(|job| job.job.0)) as &[Option<uuid::Uuid>],
            &column(pods, |pod| pod.row.job.map(|job| job.index as i32)) as &[Option<i32>],
            &column(pods, |pod| pod.row.outcome.map(Outcome::phase)) as &[Option<&str>],
            &column(&templates, |template| template.outcome.and(template.node.as_deref())) as &[Option<&str>],
            &column(&templates, |template| template.source.submitted_by.as_deref()) as &[Option<&str>],
            &column(pods, |pod| pod.trace.as_deref()) as &[Option<&str>],
            &column(&templates, |template| template.source.mirror_digest) as &[Option<uuid::Uuid>],
            &column(pods, |pod| pod.row.attempt),
            &column(pods, |pod| pod.row.is_recovered),
            &column(pods, |pod| unless_default(&pod.row.gates)) as &[Option<String>],
            &column(pods, |pod| unless_default(&pod.row.retry_policy)) as &[Option<String>],
        )
        .execute(&mut *connection)
        .await
        .step("storing pods")?;
    }
    Ok(())
}

/// What a new pod gets from its predecessor.
pub struct Inherited {
    uid: uuid::Uuid,
    arrival: i64,
    evictions: i32,
}

pub async fn read_inherited(
    connection: &mut PgConnection,
    pods: &[NewPod],
) -> Result<Vec<Inherited>> {
    let successors =
        Vec::from_iter(pods.iter().filter_map(|pod| Some((&pod.row, pod.predecessor?))));
    if successors.is_empty() {
        return Ok(Vec::new());
    }
    sqlx::query_as!(
        Inherited,
        r#"SELECT new.uid AS "uid!", arrival, evictions AS "evictions!"
           FROM unnest($1::uuid[], $2::uuid[], $3::int[]) AS new (uid, predecessor, evictions)
           JOIN pods p ON p.uid = predecessor WHERE p.uid = ANY ($2)"#,
        &column(&successors, |(row, _)| row.uid.0),
        &column(&successors, |(_, predecessor)| predecessor.0),
        &column(&successors, |(row, _)| row.evictions as i32),
    )
    .fetch_all(connection)
    .await
    .step("reading replaced pods")
}

pub async fn store_inherited(connection: &mut PgConnection, pods: &[Inherited]) -> Result<()> {
    if pods.is_empty() {
        return Ok(());
    }
    sqlx::query!(
        "UPDATE pods p SET arrival = new.arrival, preemptions = evictions
         FROM unnest($1::uuid[], $2::bigint[], $3::int[]) AS new (uid, arrival, evictions)
         WHERE p.uid = ANY ($1) AND p.uid = new.uid",
        &column(pods, |pod| pod.uid),
        &column(pods, |pod| pod.arrival),
        &column(pods, |pod| pod.evictions),
    )
    .execute(connection)
    .await
    .map(drop)
    .step("replacing pods")
}

struct ChangedPod<'d> {
    row: &'d PodRow,
    is_requeued: bool,
    finished: Option<&'d FinishedPod>,
}

pub async fn update(
    connection: &mut PgConnection,
    before: &State,
    delta: &Delta,
    now: Timestamp,
) -> Result<()> {
    let finished: HashMap<PodUid, &FinishedPod> =
        delta.finished_pods.iter().map(|pod| (pod.uid, pod)).collect();
    let mut changed = Vec::new();
    for row in delta.pods.values().filter_map(Option::as_deref) {
        let Some(old) = before.pod(row.uid).filter(|old| *old != row) else { continue };
        let is_requeued = row.attempt != old.attempt && row.queued_at == now;
        changed.push(ChangedPod { row, is_requeued, finished: finished.get(&row.uid).copied() });
    }
    for pods in changed.chunks(ROWS_AT_ONCE) {
        sqlx::query!(
            "UPDATE pods p SET
                 attempt = new.attempt, preemptions = new.evictions, failure = new.failure, is_recovered = new.is_recovered,
                 requeued_at = CASE WHEN is_requeued THEN now() ELSE requeued_at END,
                 outcome = coalesce(new.outcome, p.outcome),
                 finished_at = CASE WHEN new.outcome IS NOT NULL THEN now() ELSE finished_at END,
                 last_node = coalesce((SELECT name FROM node_books WHERE id = new.node), last_node),
                 last_queue = coalesce(new.queue, last_queue), last_grants = coalesce(new.grants, last_grants),
                 last_status = coalesce(new.status, last_status),
                 gates = new.gates, retries = new.retries, moves = new.moves, retry_at = from_epoch_millis(new.retry_at),
                 started_at = coalesce(from_epoch_millis(new.started_at), p.started_at)
             FROM unnest($1::uuid[], $2::int[], $3::int[], $4::text[], $5::bool[], $6::bool[], $7::text[], $8::bigint[], $9::text[], $10::text[], $11::text[], $12::text[], $13::int[], $14::bigint[], $15::bigint[], $16::int[])
                  AS new (uid, attempt, evictions, failure, is_recovered, is_requeued, outcome, node, queue, grants, status,
                          gates, retries, retry_at, started_at, moves)
             WHERE p.uid = ANY ($1) AND p.uid = new.uid",
            &column(pods, |pod| pod.row.uid.0),
            &column(pods, |pod| pod.row.attempt),
            &column(pods, |pod| pod.row.evictions as i32),
            &column(pods, |pod| pod.row.failure.as_ref().map(to_json)) as &[Option<String>],
            &column(pods, |pod| pod.row.is_recovered),
            &column(pods, |pod| pod.is_requeued),
            &column(pods, |pod| Some(pod.finished?.outcome.phase())) as &[Option<&str>],
            &column(pods, |pod| Some(pod.finished?.node?.0)) as &[Option<i64>],
            &column(pods, |pod| pod.finished?.queue.as_deref()) as &[Option<&str>],
            &column(pods, |pod| pod.finished?.grants.as_ref().map(to_json)) as &[Option<String>],
            &column(pods, |pod| pod.finished?.status.as_ref().map(to_json)) as &[Option<String>],
            &column(pods, |pod| unless_default(&pod.row.gates)) as &[Option<String>],
            &column(pods, |pod| pod.row.retries as i32),
            &column(pods, |pod| pod.row.gates.due_at().map(epoch_millis)) as &[Option<i64>],
            &column(pods, |pod| pod.finished?.started_at.map(epoch_millis)) as &[Option<i64>],
            &column(pods, |pod| pod.row.moves as i32),
        )
        .execute(&mut *connection)
        .await
        .step("updating pods")?;
    }
    Ok(())
}

/// A pod whose Job keeps its manifest goes on without a copy.
pub async fn update_templates(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    for pods in Vec::from_iter(&delta.templates).chunks(ROWS_AT_ONCE) {
        let templates = column(pods, |(_, template)| &***template);
        sqlx::query!(
            "UPDATE pods p SET (manifest, labels, patch, lane, queue, binding, shape, priority, duration_ms, mirror_digest) = (
                 CASE WHEN p.manifest = '' THEN '' ELSE new.manifest END,
                 new.labels, new.patch, new.lane, new.queue, new.binding, new.shape, new.priority, new.duration_ms, new.mirror_digest
             )
             FROM unnest($1::uuid[], $2::text[], $3::text[], $4::text[], $5::uuid[], $6::text[], $7::text[], $8::text[], $9::int[], $10::bigint[], $11::uuid[])
               AS new (uid, manifest, labels, patch, lane, queue, binding, shape, priority, duration_ms, mirror_digest)
             WHERE p.uid = ANY ($1) AND p.uid = new.uid",
            &column(pods, |(uid, _)| uid.0),
            &column(&templates, |template| template.source.manifest.as_str()) as &[&str],
            &column(&templates, |template| to_json(&template.source.labels)),
            &column(&templates, |template| patch_of(template)) as &[Option<&str>],
            &column(&templates, |template| template.lane.id.0),
            &column(&templates, |template| template.lane.queue.as_str()) as &[&str],
            &column(&templates, |template| template.lane.binding.as_deref()) as &[Option<&str>],
            &column(&templates, |template| to_json(&template.lane.shape)),
            &column(&templates, |template| template.priority),
            &column(&templates, |template| template.duration.map(millis)) as &[Option<i64>],
            &column(&templates, |template| template.source.mirror_digest) as &[Option<uuid::Uuid>],
        )
        .execute(&mut *connection)
        .await
        .step("editing pods")?;
    }
    Ok(())
}

/// An allocation that outlasts its pod keeps what its GPU time is summed by.
pub async fn delete(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    let deleted = delta.pods.iter().filter(|(_, row)| row.is_none()).map(|(uid, _)| uid.0);
    for uids in Vec::from_iter(deleted).chunks(ROWS_AT_ONCE) {
        let delete = sqlx::query!(
            "WITH deleted AS (DELETE FROM pods WHERE uid = ANY ($1) RETURNING uid, submitted_by, labels)
             UPDATE claims c SET submitted_by = deleted.submitted_by, labels = deleted.labels
             FROM deleted WHERE c.pod = ANY ($1) AND c.pod = deleted.uid",
            uids,
        );
        delete.execute(&mut *connection).await.step("deleting pods")?;
    }
    Ok(())
}

pub async fn store_gang_losses(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    let gangs = Vec::from_iter(&delta.gangs_that_lost_members);
    if gangs.is_empty() {
        return Ok(());
    }
    sqlx::query!(
        "INSERT INTO gang_losses (namespace, name) SELECT * FROM unnest($1::text[], $2::text[])
         ON CONFLICT (namespace, name) DO UPDATE SET at = now()",
        &column(&gangs, |gang| gang.namespace.as_str()) as &[&str],
        &column(&gangs, |gang| gang.name.as_str()) as &[&str],
    )
    .execute(connection)
    .await
    .map(drop)
    .step("recording gangs' losses")
}

/// A Job's spec is in `objects`, and is stored with the other kinds.
pub async fn store_jobs(
    connection: &mut PgConnection,
    loaded: &mut Loaded,
    delta: &Delta,
) -> Result<()> {
    let mut jobs = Vec::new();
    let mut deleted = Vec::new();
    for (uid, job) in &delta.jobs {
        let Some(job) = job else {
            deleted.push(uid.0);
            continue;
        };
        let manifest = job.template.source.manifest.as_str();
        let is_new = !loaded.state.jobs.contains_key(uid);
        if is_new && manifest.len() > COPIED_TEMPLATE_BYTES_MAX {
            loaded.jobs_with_template.insert(*uid);
            jobs.push((job, Some(manifest)));
        } else {
            jobs.push((job, None));
        }
    }
    if !deleted.is_empty() {
        let delete = sqlx::query!("DELETE FROM jobs WHERE uid = ANY ($1)", &deleted);
        delete.execute(&mut *connection).await.step("deleting jobs")?;
    }
    for jobs in jobs.chunks(ROWS_AT_ONCE) {
        sqlx::query!(
            "INSERT INTO jobs (uid, progress, retry_at, submitted_by, trace, template, finished_at)
             SELECT uid, progress::jsonb, from_epoch_millis(due_at), submitted_by, trace, template, CASE WHEN has_ended THEN now() END
             FROM unnest($1::uuid[], $2::text[], $3::bigint[], $4::text[], $5::text[], $6::text[], $7::bool[])
                  AS new (uid, progress, due_at, submitted_by, trace, template, has_ended)
             ON CONFLICT (uid) DO UPDATE SET progress = excluded.progress, retry_at = excluded.retry_at,
                 finished_at = CASE WHEN excluded.finished_at IS NOT NULL THEN coalesce(jobs.finished_at, now()) END",
            &column(jobs, |(job, _)| job.uid.0),
            &column(jobs, |(job, _)| to_json(&job.progress)),
            &column(jobs, |(job, _)| job.due_at().map(epoch_millis)) as &[Option<i64>],
            &column(jobs, |(job, _)| job.template.source.submitted_by.as_deref()) as &[Option<&str>],
            &column(jobs, |(job, _)| job.trace.as_deref()) as &[Option<&str>],
            &column(jobs, |(_, template)| *template) as &[Option<&str>],
            &column(jobs, |(job, _)| job.final_outcome().is_some()),
        )
        .execute(&mut *connection)
        .await
        .step("storing jobs")?;
    }
    Ok(())
}
