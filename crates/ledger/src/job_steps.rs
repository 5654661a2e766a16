//! The steps that jobs report of themselves.

use berth_model::HashMap;
use berth_model::job_record::JobStep;
use berth_model::run::RunId;
use uuid::Uuid;

use crate::error::Step;
use crate::json::{from_json, to_json};
use crate::sql::column;
use crate::{Ledger, Result};

impl Ledger {
    /// Each replaces the step of its number. No two may have the same.
    pub async fn store_steps(&self, run: RunId, steps: &[JobStep]) -> Result<()> {
        let stored = sqlx::query!(
            "INSERT INTO job_steps SELECT $1, $2, * FROM unnest($3::int[], $4::text[])
             ON CONFLICT (pod, attempt, number) DO UPDATE SET step = excluded.step",
            run.pod.0,
            run.attempt,
            &column(steps, |step| step.number.map_or(-1, |number| number as i32)),
            &column(steps, to_json),
        );
        stored.execute(&self.pool).await.map(drop).step("storing a job's steps")
    }

    /// By pod, those of its latest run, in order. `limit` counts them all.
    pub(crate) async fn steps_of(
        &self,
        pods: &[Uuid],
        limit: usize,
    ) -> Result<HashMap<Uuid, Vec<JobStep>>> {
        let rows = sqlx::query!(
            "SELECT pod, step FROM job_steps s JOIN pods p ON uid = pod AND p.attempt = s.attempt
             WHERE pod = ANY ($1) ORDER BY arrival DESC, number LIMIT $2",
            pods,
            limit as i64,
        );
        let mut steps: HashMap<Uuid, Vec<JobStep>> = HashMap::default();
        for row in rows.fetch_all(&self.pool).await.step("reading jobs' steps")? {
            steps.entry(row.pod).or_default().push(from_json(&row.step)?);
        }
        Ok(steps)
    }
}
