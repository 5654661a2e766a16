//! Held room, and the edition that fences it.

use std::sync::Arc;

use berth_model::pod::PodUid;
use berth_model::reservation::Reservation;
use sqlx::PgConnection;
use uuid::Uuid;

use crate::Result;
use crate::books::column;
use crate::error::{Step, from_json, to_json};

pub async fn read(connection: &mut PgConnection, ids: Option<&[Uuid]>) -> Result<Vec<Arc<Reservation>>> {
    let rows = sqlx::query_scalar(
        "SELECT content FROM holds WHERE $1::uuid[] IS NULL OR id = ANY ($1) ORDER BY id",
    );
    let rows: Vec<String> = rows.bind(ids).fetch_all(connection).await.step("reading holds")?;
    rows.iter().map(|content| from_json(content)).collect()
}

/// Gives the holds that ended or were replaced.
pub async fn write(
    connection: &mut PgConnection,
    ended: &[PodUid],
    made: &[&Reservation],
) -> Result<Vec<Reservation>> {
    let ids = ended.iter().copied().chain(made.iter().map(|hold| hold.id())).map(|id| id.0);
    let gone = sqlx::query_scalar("DELETE FROM holds WHERE id = ANY ($1) RETURNING content");
    let gone: Vec<String> = gone
        .bind(ids.collect::<Vec<_>>())
        .fetch_all(&mut *connection)
        .await
        .step("ending holds")?;
    let pods = |hold: &&Reservation| column(&hold.members, |(uid, _)| uid.0.to_string()).join(",");
    sqlx::query(
        "INSERT INTO holds (id, pods, is_preemption, note, made_at, content)
         SELECT id, string_to_array(pods, ',')::uuid[], is_preemption, note, to_timestamp(made / 1000.0), content
         FROM unnest($1::uuid[], $2::text[], $3::bool[], $4::text[], $5::bigint[], $6::text[])
           AS new (id, pods, is_preemption, note, made, content)",
    )
    .bind(column(made, |hold| hold.id().0))
    .bind(column(made, pods))
    .bind(column(made, |hold| hold.is_preemption))
    .bind(column(made, |hold| hold.note.as_str()))
    .bind(column(made, |hold| hold.made as i64))
    .bind(column(made, to_json))
    .execute(connection)
    .await
    .step("holding room")?;
    gone.iter().map(|content| from_json(content)).collect()
}

/// With `to_raise`, it is locked. Otherwise ask only with the nodes' books locked, as every write
/// that holds room on them has them.
pub async fn edition(connection: &mut PgConnection, to_raise: bool) -> Result<i64> {
    let sql = if to_raise {
        "SELECT number FROM edition FOR NO KEY UPDATE"
    } else {
        "SELECT number FROM edition"
    };
    sqlx::query_scalar(sql).fetch_one(connection).await.step("reading the edition")
}

pub async fn raise_edition(connection: &mut PgConnection) -> Result<()> {
    let raise = sqlx::query("UPDATE edition SET number = number + 1");
    raise.execute(connection).await.map(drop).step("raising the edition")
}
