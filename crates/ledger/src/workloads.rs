//! Finds a job by its name or its number, whether it is a pod, a Job or a gang.

use berth_lifecycle::pod::{JobUid, WorkloadId};
use berth_model::HashMap;
use berth_model::pod::PodUid;
use berth_model::workload::WorkloadKind;
use sqlx::PgConnection;

use crate::error::Step;
use crate::sql::column;
use crate::{Ledger, Result, Transaction};

/// By the `rank` that the queries give them.
const KINDS: [WorkloadKind; 3] = [WorkloadKind::Pod, WorkloadKind::Job, WorkloadKind::Gang];

pub struct FoundWorkload {
    pub kind: WorkloadKind,
    pub name: String,
    /// The pod, the Job, or the gang's members in order of rank.
    pub parts: Vec<WorkloadId>,
    /// The names of their submitters' tokens.
    owners: Vec<Option<String>>,
    pub is_mirrored: bool,
}

impl FoundWorkload {
    pub fn is_wholly_of(&self, token: &str) -> bool {
        self.owners.iter().all(|owner| owner.as_deref() == Some(token))
    }
}

/// Each of `wanted` is a namespace and a name. With `rank`, only that kind is looked for.
async fn by_name(
    connection: &mut PgConnection,
    wanted: &[(&str, &str)],
    rank: Option<i32>,
) -> Result<Vec<Option<FoundWorkload>>> {
    let rows = sqlx::query!(
        r#"SELECT position AS "position!", rank AS "rank!", uid AS "uid!", submitted_by, is_mirrored AS "is_mirrored!"
           FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS wanted (namespace, name, position), LATERAL (
               SELECT 0 AS rank, uid, submitted_by, mirror_digest IS NOT NULL AS is_mirrored, arrival FROM pods
               WHERE namespace = wanted.namespace AND name = wanted.name
               UNION ALL
               SELECT 1, uid, submitted_by, false, number FROM objects JOIN jobs USING (uid)
               WHERE kind = 'Job' AND namespace = wanted.namespace AND name = wanted.name
               UNION ALL
               SELECT 2, uid, submitted_by, mirror_digest IS NOT NULL, arrival FROM pods
               WHERE namespace = wanted.namespace AND binding = wanted.name AND job IS NULL
               OFFSET 0
           ) AS found
           WHERE $3::int IS NULL OR rank = $3 ORDER BY position, rank, arrival"#,
        &column(wanted, |(namespace, _)| *namespace) as &[&str],
        &column(wanted, |(_, name)| *name) as &[&str],
        rank,
    );
    let mut all = Vec::from_iter(wanted.iter().map(|_| None));
    for row in rows.fetch_all(connection).await.step("finding jobs")? {
        let position = row.position as usize - 1;
        let kind = KINDS[row.rank as usize];
        let found = all[position].get_or_insert_with(|| FoundWorkload {
            kind,
            name: wanted[position].1.to_owned(),
            parts: Vec::new(),
            owners: Vec::new(),
            is_mirrored: row.is_mirrored,
        });
        if found.kind == kind {
            found.parts.push(match kind {
                WorkloadKind::Job => WorkloadId::Job(JobUid(row.uid)),
                WorkloadKind::Pod | WorkloadKind::Gang => WorkloadId::Pod(PodUid(row.uid)),
            });
            found.owners.push(row.submitted_by);
        }
    }
    Ok(all)
}

/// A gang has the number of its first member.
async fn by_number(
    connection: &mut PgConnection,
    namespace: &str,
    number: i64,
) -> Result<Option<FoundWorkload>> {
    let row = sqlx::query!(
        r#"SELECT 1 AS "rank!", name AS "name!" FROM objects JOIN jobs USING (uid) WHERE kind = 'Job' AND namespace = $1 AND number = $2
           UNION ALL
           SELECT CASE WHEN is_first THEN 2 ELSE 0 END, CASE WHEN is_first THEN binding ELSE name END FROM pods p, LATERAL (
               SELECT gang_of(job, namespace, binding) IS NOT NULL
                      AND NOT EXISTS (SELECT FROM pods WHERE namespace = $1 AND binding = p.binding AND arrival < $2) AS is_first
           ) AS member
           WHERE namespace = $1 AND arrival = $2"#,
        namespace,
        number,
    );
    let Some(row) = row.fetch_optional(&mut *connection).await.step("finding a job by number")?
    else {
        return Ok(None);
    };
    Ok(by_name(connection, &[(namespace, &row.name)], Some(row.rank)).await?.remove(0))
}

async fn find(
    connection: &mut PgConnection,
    wanted: &[(&str, &str)],
) -> Result<Vec<Option<FoundWorkload>>> {
    let mut all = by_name(connection, wanted, None).await?;
    for (found, (namespace, name)) in all.iter_mut().zip(wanted) {
        if let (None, Ok(number)) = (&found, name.parse()) {
            *found = by_number(connection, namespace, number).await?;
        }
    }
    Ok(all)
}

impl Transaction {
    /// One item for each of `wanted`, which is a namespace and a name or a number.
    pub async fn find_workloads(
        &mut self,
        wanted: &[(&str, &str)],
    ) -> Result<Vec<Option<FoundWorkload>>> {
        find(self.connection(), wanted).await
    }

    /// For each of `numbers`, every pod of the array that has it, as if they were one Job's.
    pub async fn find_arrays(
        &mut self,
        namespace: &str,
        numbers: &[i64],
    ) -> Result<HashMap<i64, FoundWorkload>> {
        let rows = sqlx::query!(
            "SELECT number, a.name, pod, a.submitted_by FROM arrays a JOIN array_pods ON array_uid = a.uid
             WHERE a.namespace = $1 AND number = ANY ($2)",
            namespace,
            numbers,
        );
        let mut arrays = HashMap::default();
        for row in rows.fetch_all(self.connection()).await.step("finding arrays")? {
            let array = arrays.entry(row.number).or_insert_with(|| FoundWorkload {
                kind: WorkloadKind::Job,
                name: row.name,
                parts: Vec::new(),
                owners: vec![Some(row.submitted_by)],
                is_mirrored: false,
            });
            array.parts.push(WorkloadId::Pod(PodUid(row.pod)));
        }
        Ok(arrays)
    }
}

impl Ledger {
    /// `name` may be a number.
    pub async fn find_workload(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<FoundWorkload>> {
        let connection = &mut *self.pool.acquire().await.step("connecting to Postgres")?;
        Ok(find(connection, &[(namespace, name)]).await?.remove(0))
    }
}
