//! Why pods wait. A reason is stored once for each lane.

use std::collections::BTreeMap;

use berth_model::HashMap;
use berth_model::pod::LaneId;
use berth_model::reason::Reason;
use uuid::Uuid;

use crate::error::Step;
use crate::sql::column;
use crate::{Epoch, Ledger, Result};

#[derive(Default)]
pub struct WaitReasons {
    pub by_lane: HashMap<LaneId, Reason>,
    /// The pods that have a reservation, by UID.
    pub reserved: HashMap<Uuid, ReservationNote>,
}

pub struct ReservationNote {
    /// Pods were evicted for the reservation.
    pub is_preemption: bool,
    pub note: String,
}

impl Ledger {
    pub async fn wait_reasons(&self) -> Result<WaitReasons> {
        let rows = sqlx::query!(
            r#"SELECT lane AS "lane_or_pod!", cause AS "cause!", NULL::bool AS "is_preemption?", message AS "message!" FROM waits
               UNION ALL SELECT unnest(pods), '', is_preemption, note FROM holds"#,
        )
        .fetch_all(&self.pool)
        .await
        .step("reading why pods wait")?;
        let mut reasons = WaitReasons::default();
        for row in rows {
            if let Some(is_preemption) = row.is_preemption {
                let note = ReservationNote { is_preemption, note: row.message };
                reasons.reserved.insert(row.lane_or_pod, note);
            } else if let Ok(cause) = row.cause.parse() {
                reasons
                    .by_lane
                    .insert(LaneId(row.lane_or_pod), Reason { cause, message: row.message });
            }
        }
        Ok(reasons)
    }

    /// `None` clears a lane's reason. Does nothing if `epoch` is no longer current.
    pub async fn record_wait_reasons(
        &self,
        epoch: Epoch,
        reasons: &BTreeMap<LaneId, Option<Reason>>,
    ) -> Result<()> {
        let rows: Vec<_> = reasons.iter().map(|(lane, reason)| (lane.0, reason.as_ref())).collect();
        sqlx::query!(
            "WITH new AS (
                 SELECT * FROM unnest($2::uuid[], $3::text[], $4::text[]) AS new (lane, cause, message)
                 WHERE EXISTS (SELECT FROM leadership WHERE epoch = $1)
             ), cleared AS (
                 DELETE FROM waits WHERE lane = ANY (ARRAY(SELECT lane FROM new WHERE cause IS NULL))
             )
             INSERT INTO waits SELECT * FROM new WHERE cause IS NOT NULL
             ON CONFLICT (lane) DO UPDATE SET cause = excluded.cause, message = excluded.message",
            epoch.0,
            &column(&rows, |(lane, _)| *lane),
            column(&rows, |(_, reason)| reason.map(|reason| reason.cause.to_string())) as _,
            column(&rows, |(_, reason)| reason.map(|reason| reason.message.replace('\0', " "))) as _,
        )
        .execute(&self.pool)
        .await
        .step("recording why pods wait")?;
        Ok(())
    }

    /// Deletes the reasons of all other lanes, after a leader's full reload. The remaining reasons
    /// are shown until the leader has computed them again.
    pub async fn retain_wait_reasons(&self, epoch: Epoch, lanes: Vec<LaneId>) -> Result<()> {
        sqlx::query!(
            "DELETE FROM waits WHERE EXISTS (SELECT FROM leadership WHERE epoch = $1)
             AND lane IN (SELECT lane FROM waits EXCEPT SELECT unnest($2::uuid[]))",
            epoch.0,
            &column(&lanes, |lane| lane.0),
        )
        .execute(&self.pool)
        .await
        .step("clearing old reasons")?;
        Ok(())
    }
}
