//! Arrays whose tasks are jobs of their own: their throttles, and their end.
//!
//! An array waits for each of its tasks as any dependent does, under a name that sorts by index. Its
//! rows in `dependencies` are therefore the tasks that have yet to end, and the first of them may run.

use berth_lifecycle::Command;
use berth_model::pod::{Outcome, PodUid};
use sqlx::PgConnection;
use uuid::Uuid;

use crate::error::Step;
use crate::sql::{ROWS_AT_ONCE, column};
use crate::{Ledger, Result, Transaction};

pub struct NewArray<'a> {
    pub namespace: &'a str,
    pub name: &'a str,
    /// The name of a token.
    pub submitted_by: &'a str,
    pub throttle: Option<i32>,
    /// Each pod with its task's index. All were made in this transaction.
    pub pods: Vec<(PodUid, i32)>,
}

pub struct FoundArray {
    pub uid: Uuid,
    pub submitted_by: String,
}

impl Transaction {
    /// False if the name is taken.
    pub async fn add_array(&mut self, array: &NewArray<'_>) -> Result<bool> {
        let uid = Uuid::now_v7();
        let last = array.pods.iter().map(|(_, index)| *index).max();
        let of_last_task = array.pods.iter().filter(|(_, index)| Some(*index) == last);
        let added = sqlx::query!(
            "INSERT INTO arrays (uid, namespace, name, submitted_by, throttle, number)
             SELECT $1, $2, $3, $4, $5, min(arrival) FROM pods WHERE uid = ANY ($6) ON CONFLICT DO NOTHING",
            uid,
            array.namespace,
            array.name,
            array.submitted_by,
            array.throttle,
            &Vec::from_iter(of_last_task.map(|(pod, _)| pod.0)),
        );
        if added.execute(self.connection()).await.step("adding an array")?.rows_affected() == 0 {
            return Ok(false);
        }
        for pods in array.pods.chunks(ROWS_AT_ONCE) {
            sqlx::query!(
                "WITH added AS (
                     INSERT INTO array_pods SELECT pod, $1, task_index FROM unnest($2::uuid[], $3::int[]) AS new (pod, task_index) RETURNING *
                 )
                 INSERT INTO dependencies (dependent, is_job, name, target, has_ended, outcome)
                 SELECT $1, false, lpad(task_index::text, 10, '0'), pod, outcome IS NOT NULL, outcome
                 FROM added JOIN pods ON uid = pod WHERE uid = ANY ($2)",
                uid,
                &column(pods, |(pod, _)| pod.0),
                &column(pods, |(_, index)| *index),
            )
            .execute(self.connection())
            .await
            .step("adding an array's tasks")?;
        }
        if array.throttle.is_some() {
            self.apply_throttle(uid, array.throttle).await?;
        }
        Ok(true)
    }

    pub async fn find_array(&mut self, namespace: &str, name: &str) -> Result<Option<FoundArray>> {
        let array = sqlx::query_as!(
            FoundArray,
            "SELECT uid, submitted_by FROM arrays WHERE namespace = $1 AND name = $2",
            namespace,
            name,
        );
        array.fetch_optional(self.connection()).await.step("finding an array")
    }

    /// Tasks that run go on, even if they are now too many.
    pub async fn set_throttle(&mut self, array: Uuid, throttle: Option<i32>) -> Result<()> {
        let update =
            sqlx::query!("UPDATE arrays SET throttle = $2 WHERE uid = $1", array, throttle);
        update.execute(self.connection()).await.step("changing an array's throttle")?;
        self.apply_throttle(array, throttle).await
    }

    async fn apply_throttle(&mut self, array: Uuid, throttle: Option<i32>) -> Result<()> {
        let pods = sqlx::query!(
            r#"SELECT target, (dense_rank() OVER (ORDER BY name) > $2::int) IS TRUE AS "is_throttled!"
               FROM dependencies WHERE dependent = $1"#,
            array,
            throttle,
        );
        let pods = pods.fetch_all(self.connection()).await.step("reading an array's tasks")?;
        let gates = column(&pods, |pod| (PodUid(pod.target), pod.is_throttled));
        self.run(Command::Throttle(gates)).await.map(drop)
    }

    /// Each of `tasks` is an array, and whether a task of it that has ended succeeded.
    pub(crate) async fn count_ended_tasks(&mut self, tasks: &[(Uuid, bool)]) -> Result<()> {
        if tasks.is_empty() {
            return Ok(());
        }
        let failed = tasks.iter().filter(|(_, has_succeeded)| !has_succeeded);
        let arrays = sqlx::query!(
            "UPDATE arrays SET has_failure = has_failure OR uid = ANY ($2),
                               has_ended = NOT EXISTS (SELECT FROM dependencies WHERE dependent = uid)
             WHERE uid = ANY ($1) RETURNING uid, throttle, has_failure, has_ended",
            &column(tasks, |(array, _)| *array),
            &Vec::from_iter(failed.map(|(array, _)| *array)),
        );
        for array in arrays.fetch_all(self.connection()).await.step("counting ended tasks")? {
            if array.has_ended {
                let ended = sqlx::query!(
                    "UPDATE dependencies SET has_ended = true, outcome = $2 WHERE target = $1 AND NOT has_ended",
                    array.uid,
                    outcome(array.has_failure).phase(),
                );
                ended.execute(self.connection()).await.step("ending an array")?;
            } else if let Some(throttle) = array.throttle {
                self.start_next_tasks(array.uid, throttle).await?;
            }
        }
        Ok(())
    }

    async fn start_next_tasks(&mut self, array: Uuid, throttle: i32) -> Result<()> {
        let pods = sqlx::query_scalar!(
            "SELECT target FROM dependencies JOIN pods ON uid = target
             WHERE dependent = $1 AND strpos(gates, 'is_throttled') > 0 AND dependencies.name <= (
                 SELECT max(name) FROM (SELECT DISTINCT name FROM dependencies WHERE dependent = $1 ORDER BY name LIMIT $2) AS first
             )",
            array,
            i64::from(throttle),
        );
        let pods = pods.fetch_all(self.connection()).await.step("finding an array's next tasks")?;
        self.run(Command::Throttle(column(&pods, |pod| (PodUid(*pod), false)))).await.map(drop)
    }
}

fn outcome(has_failure: bool) -> Outcome {
    if has_failure { Outcome::Failed } else { Outcome::Succeeded }
}

/// Those of `targets` that are arrays, each with its outcome if it has ended.
pub(crate) async fn lock_as_targets(
    connection: &mut PgConnection,
    targets: &[Uuid],
) -> Result<Vec<(Uuid, Option<Outcome>)>> {
    let arrays = sqlx::query!(
        "SELECT uid, has_failure, has_ended FROM arrays WHERE uid = ANY ($1) ORDER BY uid FOR SHARE",
        targets,
    );
    let arrays = arrays.fetch_all(connection).await.step("locking awaited arrays")?;
    Ok(column(&arrays, |array| (array.uid, array.has_ended.then(|| outcome(array.has_failure)))))
}

impl Ledger {
    pub(crate) async fn prune_arrays(&self) -> Result<()> {
        let deletes = [
            sqlx::query!(
                "DELETE FROM array_pods WHERE NOT EXISTS (SELECT FROM pods WHERE uid = pod)"
            ),
            sqlx::query!(
                "DELETE FROM arrays WHERE has_ended AND NOT EXISTS (SELECT FROM array_pods WHERE array_uid = uid)"
            ),
        ];
        for delete in deletes {
            delete.execute(&self.pool).await.step("pruning arrays")?;
        }
        Ok(())
    }
}
