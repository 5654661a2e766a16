//! Watches on lists: when to read a list again, and for pods, which ones.

use berth_model::HashMap;
use uuid::Uuid;

use crate::error::Step;
use crate::journal::{self, PodsWanted, Position};
use crate::{Ledger, Result};

/// Which items of a watched list may have changed.
pub enum Stale {
    Nothing,
    Pods(Vec<Uuid>),
    Everything,
}

pub struct Watch {
    ledger: Ledger,
    of_pods: bool,
    position: Option<Position>,
    /// A digest of each lane's reason. Reasons are not in the journal.
    reasons: HashMap<Uuid, i64>,
}

impl Ledger {
    pub fn watch(&self, of_pods: bool) -> Watch {
        Watch { ledger: self.clone(), of_pods, position: None, reasons: HashMap::default() }
    }
}

impl Watch {
    /// What changed since the last call. The first call returns [`Stale::Everything`].
    pub async fn next(&mut self) -> Result<Stale> {
        let wanted = if self.of_pods { PodsWanted::All } else { PodsWanted::None };
        let unseen =
            journal::unseen(&self.ledger.pool, self.position.as_ref(), &[], wanted).await?;
        self.position = Some(unseen.position);
        if !self.of_pods {
            return Ok(if unseen.is_empty { Stale::Nothing } else { Stale::Everything });
        }
        let lanes = self.lanes_with_new_reasons().await?;
        if unseen.touched.everything {
            return Ok(Stale::Everything);
        }
        let mut pods = unseen.pods;
        if !lanes.is_empty() {
            let waiting = sqlx::query_scalar!(
                "SELECT uid FROM pods
                 WHERE lane = ANY ($1) AND finished_at IS NULL AND NOT EXISTS (SELECT FROM claims WHERE pod = uid)",
                &lanes,
            )
            .fetch_all(&self.ledger.pool)
            .await
            .step("finding waiting pods")?;
            pods.extend(waiting);
        }
        Ok(if pods.is_empty() { Stale::Nothing } else { Stale::Pods(pods) })
    }

    async fn lanes_with_new_reasons(&mut self) -> Result<Vec<Uuid>> {
        let rows = sqlx::query!(
            r#"SELECT lane, hashtextextended(cause || message, 0) AS "digest!" FROM waits"#
        )
        .fetch_all(&self.ledger.pool)
        .await
        .step("reading why pods wait")?;
        let reasons = rows.into_iter().map(|row| (row.lane, row.digest)).collect();
        let mut before = std::mem::replace(&mut self.reasons, reasons);
        let mut lanes = Vec::new();
        for (lane, digest) in &self.reasons {
            if before.remove(lane) != Some(*digest) {
                lanes.push(*lane);
            }
        }
        lanes.extend(before.into_keys());
        Ok(lanes)
    }
}
