//! The reasons why pods wait, kept for each lane.

use std::collections::BTreeMap;

use berth_model::pod::LaneId;
use berth_model::reason::Reason;

use crate::error::Step;
use crate::{Epoch, Ledger, Result};

impl Ledger {
    /// `None` clears a lane's reason. A deposed leader's reasons are dropped.
    pub async fn record_waits(
        &self,
        epoch: Epoch,
        reasons: &BTreeMap<LaneId, Option<Reason>>,
    ) -> Result<()> {
        let column = |field: fn(&Reason) -> String| {
            reasons.values().map(|reason| reason.as_ref().map(field)).collect::<Vec<_>>()
        };
        sqlx::query(
            "WITH new AS (
                 SELECT * FROM unnest($2::uuid[], $3::text[], $4::text[]) AS new (lane, cause, message)
                 WHERE EXISTS (SELECT FROM leadership WHERE epoch = $1)
             ), cleared AS (
                 DELETE FROM waits WHERE lane = ANY (ARRAY(SELECT lane FROM new WHERE cause IS NULL))
             )
             INSERT INTO waits SELECT * FROM new WHERE cause IS NOT NULL
             ON CONFLICT (lane) DO UPDATE SET cause = excluded.cause, message = excluded.message",
        )
        .bind(epoch.0)
        .bind(reasons.keys().map(|lane| lane.0).collect::<Vec<_>>())
        .bind(column(|reason| reason.cause.to_string()))
        .bind(column(|reason| reason.message.replace('\0', " ")))
        .execute(&self.pool)
        .await
        .map(drop)
        .step("recording why pods wait")
    }

    /// For a leader that has just read everything. The reasons that stay are shown until it has
    /// worked them out again.
    pub async fn keep_waits_of(&self, epoch: Epoch, lanes: Vec<LaneId>) -> Result<()> {
        sqlx::query(
            "DELETE FROM waits WHERE EXISTS (SELECT FROM leadership WHERE epoch = $1)
             AND lane IN (SELECT lane FROM waits EXCEPT SELECT unnest($2::uuid[]))",
        )
        .bind(epoch.0)
        .bind(lanes.iter().map(|lane| lane.0).collect::<Vec<_>>())
        .execute(&self.pool)
        .await
        .map(drop)
        .step("clearing old reasons")
    }
}
