//! The look-ups that an apply or a delete makes before it writes.

use berth_model::object::Kind;
use berth_model::queue::BindingKey;
use uuid::Uuid;

use super::Transaction;
use crate::Result;
use crate::error::Step;
use crate::objects::ByName;
use crate::sql::column;
use crate::stage::{self, Content};

pub struct StoredPod {
    pub namespace: String,
    pub name: String,
    pub uid: Uuid,
    pub manifest: String,
    pub job: Option<Uuid>,
    pub is_mirrored: bool,
}

/// An object of any kind, pods included.
pub struct StoredObject {
    pub uid: Uuid,
    pub is_mirrored: bool,
}

/// How many objects of each kind refer to a queue.
pub struct QueueUsers {
    pub pods: i64,
    pub bindings: i64,
    pub children: i64,
}

/// Each of `names` is a namespace and a name.
impl Transaction {
    /// For a transaction that computes for seconds between two statements.
    pub async fn allow_long_pauses(&mut self) -> Result<()> {
        let set = sqlx::query("SET LOCAL idle_in_transaction_session_timeout = '30s'");
        set.execute(self.connection()).await.map(drop).step("setting a timeout")
    }

    pub async fn staged_parts(&mut self, staging_id: Uuid) -> Result<StagedParts> {
        let rows = sqlx::query!(
            "SELECT part, content FROM staged WHERE stage = $1 ORDER BY part",
            staging_id
        );
        let rows = rows.fetch_all(self.connection()).await.step("listing staged parts")?;
        Ok(StagedParts(rows.into_iter().map(|row| (row.part, row.content)).collect()))
    }

    /// The part's body, and what pod-assignment or device-registry made of it, both as JSON.
    pub async fn staged_part(
        &mut self,
        staging_id: Uuid,
        part: i32,
    ) -> Result<(Vec<u8>, Option<Vec<u8>>)> {
        stage::read_unparsed(self.connection(), staging_id, part).await
    }

    /// Stores the response to a request that has been looked up, and deletes its parts.
    pub async fn complete_staged_request(
        &mut self,
        staging_id: Uuid,
        request: Uuid,
        response: &impl serde::Serialize,
    ) -> Result<()> {
        let complete = sqlx::query!(
            "WITH deleted AS (DELETE FROM staged WHERE stage = $1) UPDATE calls SET answer = $3 WHERE id = $2",
            staging_id,
            request,
            crate::json::to_json(response),
        );
        complete.execute(self.connection()).await.map(drop).step("storing a response")
    }

    pub async fn pods_named(&mut self, names: &[(&str, &str)]) -> Result<ByName<StoredPod>> {
        // The LIMIT keeps this a look-up for each name, however stale the table's statistics are.
        let rows = sqlx::query_as!(
            StoredPod,
            r#"SELECT p.namespace AS "namespace!", p.name AS "name!", uid AS "uid!", manifest AS "manifest!", job,
                      mirror_digest IS NOT NULL AS "is_mirrored!"
               FROM unnest($1::text[], $2::text[]) AS wanted (namespace, name),
                    LATERAL (SELECT * FROM pods WHERE namespace = wanted.namespace AND name = wanted.name LIMIT 1) AS p"#,
            &column(names, |(namespace, _)| *namespace) as &[&str],
            &column(names, |(_, name)| *name) as &[&str],
        );
        let rows =
            rows.fetch_all(self.connection()).await.step("looking for pods of the same name")?;
        Ok(ByName::new(rows, |row| (&row.namespace, &row.name)))
    }

    /// One item for each name, in order.
    pub async fn find(
        &mut self,
        kind: Kind,
        names: &[(&str, &str)],
    ) -> Result<Vec<Option<StoredObject>>> {
        let rows = sqlx::query!(
            r#"SELECT uid AS "uid?", is_mirrored AS "is_mirrored?"
               FROM unnest($2::text[], $3::text[]) WITH ORDINALITY AS wanted (namespace, name, position) LEFT JOIN LATERAL (
                   SELECT uid, mirror_digest IS NOT NULL AS is_mirrored FROM pods WHERE $1 = 'Pod' AND namespace = wanted.namespace AND name = wanted.name
                   UNION ALL SELECT uid, is_mirrored FROM objects WHERE kind = $1 AND namespace = wanted.namespace AND name = wanted.name LIMIT 1
               ) AS stored ON true ORDER BY position"#,
            kind.name(),
            &column(names, |(namespace, _)| *namespace) as &[&str],
            &column(names, |(_, name)| *name) as &[&str],
        );
        let rows = rows.fetch_all(self.connection()).await.step("finding objects")?;
        let found = rows
            .into_iter()
            .map(|row| Some(StoredObject { uid: row.uid?, is_mirrored: row.is_mirrored? }));
        Ok(found.collect())
    }

    /// The name and manifest of each of these cluster-scoped objects whose manifest contains `text`.
    pub async fn manifests_containing(
        &mut self,
        kind: Kind,
        names: &[&str],
        text: &str,
    ) -> Result<Vec<(String, String)>> {
        let rows = sqlx::query!(
            "SELECT name, manifest FROM objects WHERE kind = $1 AND namespace = '' AND name = ANY ($2) AND strpos(manifest, $3) > 0",
            kind.name(),
            names as &[&str],
            text,
        );
        let rows = rows.fetch_all(self.connection()).await.step("reading manifests")?;
        Ok(rows.into_iter().map(|row| (row.name, row.manifest)).collect())
    }

    /// The name of a token.
    pub async fn submitter_of_job(&mut self, job: Uuid) -> Result<Option<String>> {
        let submitter = sqlx::query_scalar!("SELECT submitted_by FROM jobs WHERE uid = $1", job);
        Ok(submitter
            .fetch_optional(self.connection())
            .await
            .step("finding a job's submitter")?
            .flatten())
    }

    pub async fn count_objects(&mut self, uids: &[Uuid]) -> Result<usize> {
        let count = sqlx::query_scalar!(
            r#"SELECT count(*) AS "count!" FROM objects WHERE uid = ANY ($1)"#,
            uids
        );
        Ok(count.fetch_one(self.connection()).await.step("counting objects")? as usize)
    }

    /// For each binding in order, how many unfinished pods it has.
    pub async fn count_members(&mut self, bindings: &[BindingKey]) -> Result<Vec<i64>> {
        let counts = sqlx::query_scalar!(
            r#"SELECT (SELECT count(*) FROM pods WHERE namespace = gang.namespace AND binding = gang.name AND outcome IS NULL) AS "count!"
               FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS gang (namespace, name, position) ORDER BY position"#,
            &column(bindings, |key| key.namespace.as_str()) as &[&str],
            &column(bindings, |key| key.name.as_str()) as &[&str],
        );
        counts.fetch_all(self.connection()).await.step("looking for bindings' pods")
    }

    /// One item for each queue, in order.
    pub async fn count_queue_users(&mut self, queues: &[&str]) -> Result<Vec<QueueUsers>> {
        let users = sqlx::query_as!(
            QueueUsers,
            r#"WITH members AS (
                   SELECT coalesce(c.queue, p.queue) AS name, count(*) AS pods FROM pods p LEFT JOIN claims c ON c.pod = p.uid
                   WHERE p.outcome IS NULL AND (c.pod IS NOT NULL OR p.binding IS NULL) GROUP BY 1
               )
               SELECT coalesce(pods, 0) AS "pods!",
                      (SELECT count(*) FROM objects WHERE queue = wanted.name AND kind = 'QueueBinding') AS "bindings!",
                      (SELECT count(*) FROM objects WHERE queue = wanted.name AND kind = 'Queue') AS "children!"
               FROM unnest($1::text[]) WITH ORDINALITY AS wanted (name, position) LEFT JOIN members ON members.name = wanted.name
               ORDER BY position"#,
            queues as &[&str],
        );
        users.fetch_all(self.connection()).await.step("looking for queues' users")
    }
}

/// The number and content of each part of a staged request.
pub struct StagedParts(Vec<(i32, String)>);

impl StagedParts {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// In order.
    pub fn with(&self, content: Content) -> Vec<i32> {
        let parts = self.0.iter().filter(|(_, name)| name == content.name());
        parts.map(|(part, _)| *part).collect()
    }
}
