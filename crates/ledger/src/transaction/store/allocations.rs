//! Writes allocations and reservations.
//!
//! A time that is "now" is left to SQL, whose microseconds keep a pod's events in order.

use berth_lifecycle::allocation::{AllocationRow, AllocationState, Executor};
use berth_lifecycle::{Delta, State};
use sqlx::PgConnection;

use super::{epoch_millis, millis};
use crate::error::Step;
use crate::json::{to_json, unless_empty};
use crate::sql::{ROWS_AT_ONCE, column};
use crate::{Error, Result};

fn state_name(allocation: &AllocationRow) -> &'static str {
    match allocation.state {
        AllocationState::Placed => "placed",
        AllocationState::Stopping { .. } => "releasing",
        AllocationState::Deleted { .. } => "deleted",
    }
}

/// The namespace and name of the allocation's pod, if that has been deleted.
fn deleted_pod(allocation: &AllocationRow) -> (Option<&str>, Option<&str>) {
    match &allocation.state {
        AllocationState::Deleted { namespace, name, .. } => (Some(namespace), name.as_deref()),
        AllocationState::Placed | AllocationState::Stopping { .. } => (None, None),
    }
}

fn resource_claims(allocation: &AllocationRow) -> Option<String> {
    let claims = &allocation.placement.claims;
    (!claims.is_empty()).then(|| to_json(claims))
}

/// Every allocation is inserted as placed. [`update`] follows for the few that are not.
pub async fn insert(connection: &mut PgConnection, before: &State, delta: &Delta) -> Result<()> {
    let new = delta.allocations.values().filter(|row| before.allocation(row.id).is_none());
    let new = Vec::from_iter(new.map(Box::as_ref));
    for rows in new.chunks(ROWS_AT_ONCE) {
        sqlx::query!(
            "INSERT INTO claims (id, pod, attempt, node, queue, resources, cards, gpu_micros, grants, model, terms, has_agent, cores, plugins, ends_at,
                                 resource_claims)
             SELECT id, pod, attempt, node, queue, resources::jsonb, cards::jsonb, gpu_micros, grants, model, terms, has_agent, cores, plugins,
                    from_epoch_millis(ends_at), resource_claims
             FROM unnest($1::uuid[], $2::uuid[], $3::int[], $4::bigint[], $5::text[], $6::text[], $7::text[], $8::bigint[],
                         $9::text[], $10::text[], $11::text[], $12::bool[], $13::text[], $14::text[], $15::bigint[], $16::text[])
               AS new (id, pod, attempt, node, queue, resources, cards, gpu_micros, grants, model, terms, has_agent, cores, plugins, ends_at,
                       resource_claims)",
            &column(rows, |row| row.id.0),
            &column(rows, |row| row.owner.pod.0),
            &column(rows, |row| row.owner.attempt),
            &column(rows, |row| row.placement.node.0),
            &column(rows, |row| &*row.queue) as &[&str],
            &column(rows, |row| to_json(&row.placement.resources)),
            &column(rows, |row| to_json(&row.placement.cards)),
            &column(rows, |row| row.placement.gpu_micros as i64),
            &column(rows, |row| to_json(&row.placement.grants)),
            &column(rows, |row| &*row.placement.model) as &[&str],
            &column(rows, |row| to_json(&row.meta)),
            &column(rows, |row| row.executor != Executor::None),
            &column(rows, |row| unless_empty(&row.placement.cores)) as &[Option<String>],
            &column(rows, |row| row.plugin_allocations.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| row.ends_at.map(epoch_millis)) as &[Option<i64>],
            &column(rows, |row| resource_claims(row)) as &[Option<String>],
        )
        .execute(&mut *connection)
        .await
        .step("recording allocations")?;
    }
    book_rendezvous_ports(connection, &new).await
}

/// A member that joins a running gang gets the others' port. A gang that starts afresh gets a new one.
async fn book_rendezvous_ports(
    connection: &mut PgConnection,
    new: &[&AllocationRow],
) -> Result<()> {
    let with_agent = new.iter().filter(|row| row.executor == Executor::Agent);
    let members: Vec<_> =
        with_agent.filter_map(|row| Some((row.owner.pod.0, row.meta.gang.as_deref()?))).collect();
    if members.is_empty() {
        return Ok(());
    }
    sqlx::query!(
        "WITH new AS (SELECT * FROM unnest($1::uuid[], $2::text[], $3::text[]) AS new (pod, namespace, name)),
         ports AS MATERIALIZED (
             SELECT namespace, name, CASE WHEN running.pod IS NULL THEN next_rendezvous_port() ELSE running.port END AS port
             FROM (SELECT DISTINCT namespace, name FROM new) AS gang JOIN objects b USING (namespace, name)
             LEFT JOIN LATERAL (
                 SELECT pod, rendezvous_port AS port FROM pods m JOIN claims ON pod = m.uid
                 WHERE m.namespace = gang.namespace AND m.binding = gang.name AND state = 'placed' AND pod <> ALL ($1)
                 LIMIT 1
             ) AS running ON true
             WHERE b.kind = 'QueueBinding' AND (b.spec::jsonb->>'min_member')::int > 1
         )
         UPDATE claims c SET rendezvous_port = port FROM new JOIN ports USING (namespace, name)
         WHERE c.pod = ANY ($1) AND c.pod = new.pod",
        &column(&members, |(pod, _)| *pod),
        &column(&members, |(_, gang)| gang.namespace.as_str()) as &[&str],
        &column(&members, |(_, gang)| gang.name.as_str()) as &[&str],
    )
    .execute(connection)
    .await
    .step("booking gangs' ports")?;
    Ok(())
}

/// An allocation is charged its last size for its whole run, so a resize adds a correction for
/// the time before.
pub async fn update(connection: &mut PgConnection, before: &State, delta: &Delta) -> Result<()> {
    let changed = delta.allocations.values();
    let changed = changed.filter(|row| before.allocation(row.id).is_some() || !row.is_placed());
    for rows in Vec::from_iter(changed).chunks(ROWS_AT_ONCE) {
        sqlx::query!(
            "WITH new AS (
                 SELECT * FROM unnest($1::uuid[], $2::uuid[], $3::text[], $4::bool[], $5::bigint[], $6::bigint[], $7::text[], $8::text[], $9::text[],
                                      $10::text[], $11::text[], $12::bigint[], $13::text[], $14::text[], $15::text[], $16::text[], $17::text[],
                                      $18::text[], $19::text[], $20::text[], $21::text[])
                   AS new (id, pod, state, has_agent, ends_at, leaves_at, eviction, deleted_in, deleted_name,
                           resources, cards, gpu_micros, grants, cores, terms, plugins, checkpoint, status, resize, resource_claims, model)
             ), corrected AS (
                 INSERT INTO size_corrections (queue, namespace, model, gpu_micros, cpu_millis, placed_at, submitted_by, labels)
                 SELECT c.queue, namespace, coalesce(nullif(c.model, ''), new.model), c.gpu_micros - new.gpu_micros,
                        coalesce((c.resources->>'cpu')::numeric, 0) - coalesce((new.resources::jsonb->>'cpu')::numeric, 0),
                        placed_at, p.submitted_by, p.labels
                 FROM claims c JOIN new USING (id), LATERAL (SELECT * FROM pods WHERE uid = c.pod LIMIT 1) AS p
                 WHERE c.pod = ANY ($2)
                   AND (c.gpu_micros <> new.gpu_micros OR c.resources->'cpu' IS DISTINCT FROM new.resources::jsonb->'cpu')
             )
             UPDATE claims c SET
                 state = new.state, has_agent = new.has_agent, deleted_in = new.deleted_in, deleted_name = new.deleted_name,
                 ends_at = from_epoch_millis(new.ends_at), leaves_at = from_epoch_millis(new.leaves_at),
                 eviction = new.eviction::jsonb || jsonb_build_object('at', coalesce(c.eviction->'at', to_jsonb(now()))),
                 resources = new.resources::jsonb, cards = new.cards::jsonb, gpu_micros = new.gpu_micros, grants = new.grants,
                 cores = new.cores, terms = new.terms, plugins = new.plugins, checkpoint = new.checkpoint, status = new.status, resize = new.resize,
                 resource_claims = new.resource_claims, model = new.model
             FROM new WHERE c.pod = ANY ($2) AND c.id = new.id",
            &column(rows, |row| row.id.0),
            &column(rows, |row| row.owner.pod.0),
            &column(rows, |row| state_name(row)) as &[&str],
            &column(rows, |row| row.executor != Executor::None),
            &column(rows, |row| row.ends_at.map(epoch_millis)) as &[Option<i64>],
            &column(rows, |row| row.grace_ends_at().map(epoch_millis)) as &[Option<i64>],
            &column(rows, |row| row.eviction.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| deleted_pod(row).0) as &[Option<&str>],
            &column(rows, |row| deleted_pod(row).1) as &[Option<&str>],
            &column(rows, |row| to_json(&row.placement.resources)),
            &column(rows, |row| to_json(&row.placement.cards)),
            &column(rows, |row| row.placement.gpu_micros as i64),
            &column(rows, |row| to_json(&row.placement.grants)),
            &column(rows, |row| unless_empty(&row.placement.cores)) as &[Option<String>],
            &column(rows, |row| to_json(&row.meta)),
            &column(rows, |row| row.plugin_allocations.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| row.devices.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| row.status.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| row.resize.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |row| resource_claims(row)) as &[Option<String>],
            &column(rows, |row| &*row.placement.model) as &[&str],
        )
        .execute(&mut *connection)
        .await
        .step("updating allocations")?;
    }
    Ok(())
}

/// Moves allocations into the history, and has resource plugins' usage of their nodes repaired.
pub async fn end(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    for rows in Vec::from_iter(delta.ended_allocations.values()).chunks(ROWS_AT_ONCE) {
        // Look-ups, since with stale statistics a join reads every node to end a few allocations.
        let count = sqlx::query_scalar!(
            r#"WITH gone AS (DELETE FROM claims WHERE pod = ANY ($2) RETURNING *), kept AS (
                   INSERT INTO claim_history (id, pod, attempt, namespace, queue, node, resources, gpu_micros, placed_at, model, eviction, lost_ms, submitted_by, labels, gpu_busy, ends_at, pod_name)
                   SELECT id, pod, attempt, ended.namespace, queue, n.name, resources, gpu_micros, placed_at, model,
                          coalesce(gone.eviction, ended.eviction::jsonb || jsonb_build_object('at', now())), lost_ms,
                          coalesce(gone.submitted_by, p.submitted_by), coalesce(gone.labels, p.labels), gpu_busy, ends_at,
                          CASE WHEN ended.eviction IS NOT NULL OR gone.eviction IS NOT NULL
                               THEN coalesce((SELECT name FROM pods WHERE uid = gone.pod), deleted_name) END
                   FROM gone JOIN unnest($1::uuid[], $3::text[], $4::text[], $5::bigint[]) AS ended (id, namespace, eviction, lost_ms) USING (id),
                        LATERAL (SELECT name FROM node_books WHERE id = gone.node LIMIT 1) AS n
                        LEFT JOIN LATERAL (
                            SELECT submitted_by, CASE WHEN gone.gpu_micros <> 0 THEN labels END AS labels FROM pods
                            WHERE uid = gone.pod AND (gone.gpu_micros <> 0 OR gone.resources ? 'cpu') LIMIT 1
                        ) AS p ON true
               ), devices AS (
                   DELETE FROM device_bookings WHERE pod = ANY (ARRAY(SELECT pod FROM gone WHERE has_agent))
               ), invalidated AS (
                   INSERT INTO plugin_doubts (plugin, node) SELECT DISTINCT json_object_keys(plugins::json), node FROM gone WHERE plugins IS NOT NULL
               )
               SELECT count(*) AS "count!" FROM gone"#,
            &column(rows, |ended| ended.row.id.0),
            &column(rows, |ended| ended.row.owner.pod.0),
            &column(rows, |ended| ended.namespace.as_str()) as &[&str],
            &column(rows, |ended| ended.row.eviction.as_ref().map(to_json)) as &[Option<String>],
            &column(rows, |ended| ended.lost_work.map(millis)) as &[Option<i64>],
        );
        // A deleted pod has no row to lock. Its capacity must still not be freed twice.
        if count.fetch_one(&mut *connection).await.step("ending allocations")? != rows.len() as i64
        {
            return Err(Error::Raced);
        }
    }
    Ok(())
}

/// The table's key is a second guard against giving one device to two pods.
pub async fn store_plugin_devices(
    connection: &mut PgConnection,
    before: &State,
    delta: &Delta,
) -> Result<()> {
    let mut pods = Vec::new();
    let mut devices = Vec::new();
    for allocation in delta.allocations.values() {
        let old = before.allocation(allocation.id);
        if old.is_some_and(|old| old.plugin_devices().ne(allocation.plugin_devices())) {
            pods.push(allocation.owner.pod.0);
            devices.extend(allocation.plugin_devices().map(|device| (allocation, device)));
        }
    }
    if pods.is_empty() {
        return Ok(());
    }
    let clear = sqlx::query!("DELETE FROM device_bookings WHERE pod = ANY ($1)", &pods);
    clear.execute(&mut *connection).await.step("freeing devices")?;
    sqlx::query!(
        "INSERT INTO device_bookings (node, pod, resource, id)
         SELECT DISTINCT * FROM unnest($1::bigint[], $2::uuid[], $3::text[], $4::text[])",
        &column(&devices, |(allocation, _)| allocation.placement.node.0),
        &column(&devices, |(allocation, _)| allocation.owner.pod.0),
        &column(&devices, |(_, device)| device.resource.as_str()) as &[&str],
        &column(&devices, |(_, device)| device.id.as_str()) as &[&str],
    )
    .execute(connection)
    .await
    .map(drop)
    .step("allocating devices")
}

pub async fn store_reservations(connection: &mut PgConnection, delta: &Delta) -> Result<()> {
    if !delta.reservations.is_empty() {
        let ids = Vec::from_iter(delta.reservations.keys().map(|id| id.0));
        let delete = sqlx::query!("DELETE FROM holds WHERE id = ANY ($1)", &ids);
        delete.execute(&mut *connection).await.step("ending reservations")?;
    }
    let new = Vec::from_iter(delta.reservations.values().flatten());
    if !new.is_empty() {
        let pods = column(&new, |reservation| {
            column(&reservation.members, |(uid, _)| uid.0.to_string()).join(",")
        });
        sqlx::query!(
            "INSERT INTO holds (id, pods, is_preemption, note, made_at, content)
             SELECT id, string_to_array(pods, ',')::uuid[], is_preemption, note, from_epoch_millis(created_at), content
             FROM unnest($1::uuid[], $2::text[], $3::bool[], $4::text[], $5::bigint[], $6::text[])
               AS new (id, pods, is_preemption, note, created_at, content)",
            &column(&new, |reservation| reservation.id().0),
            &pods,
            &column(&new, |reservation| reservation.is_preemption),
            &column(&new, |reservation| reservation.note.as_str()) as &[&str],
            &column(&new, |reservation| epoch_millis(reservation.created_at)),
            &column(&new, to_json),
        )
        .execute(&mut *connection)
        .await
        .step("storing reservations")?;
    }
    if delta.raises_plan_version {
        let raise = sqlx::query!("UPDATE edition SET number = number + 1");
        raise.execute(connection).await.step("raising the plan version")?;
    }
    Ok(())
}
