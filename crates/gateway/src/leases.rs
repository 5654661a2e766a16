//! Sends device-registry the agents that have polled, so that their leases are renewed in a few
//! writes.

use std::time::Duration;

use berth_bus::pb;
use berth_model::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::Gateway;

const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// This many node names fit in one bus message, however long they are.
const RENEWED_AT_ONCE: usize = 3000;

/// The agents whose leases are due to be renewed, each with the id of the agent's process.
#[derive(Default)]
pub struct PendingRenewals(Mutex<HashMap<String, Uuid>>);

impl PendingRenewals {
    pub fn insert(&self, node: String, instance_id: Uuid) {
        self.0.lock().insert(node, instance_id);
    }

    /// Renews every pending lease, and keeps the failed ones for the next round. With none pending
    /// it still sends once, which shows that this gateway is reachable.
    async fn renew<E, F: Future<Output = Result<(), E>>>(
        &self,
        send: impl Fn(Vec<(String, Uuid)>) -> F,
    ) -> Result<(), E> {
        let mut left = Vec::from_iter(std::mem::take(&mut *self.0.lock()));
        loop {
            let from = left.len().saturating_sub(RENEWED_AT_ONCE);
            if let Err(error) = send(left[from..].to_vec()).await {
                let mut pending = self.0.lock();
                for (node, instance_id) in left {
                    pending.entry(node).or_insert(instance_id);
                }
                return Err(error);
            }
            left.truncate(from);
            if left.is_empty() {
                return Ok(());
            }
        }
    }
}

pub async fn renew_forever(gateway: &Gateway) {
    let agents = &gateway.agents;
    let send = |nodes: Vec<(String, Uuid)>| async move {
        let named = |(node, instance_id): (String, Uuid)| pb::renew_leases::Heard {
            node,
            process: instance_id.into(),
        };
        let request = pb::RenewLeases {
            heard: nodes.into_iter().map(named).collect(),
            silent_after_millis: agents.silent_after.as_millis() as u64,
            lost_after_millis: agents.lost_after.as_millis() as u64,
        };
        gateway.bus.call(&request, REPLY_TIMEOUT.min(agents.silent_after / 4)).await.map(drop)
    };
    let mut was_failing = false;
    loop {
        tokio::time::sleep((agents.silent_after / 16).min(Duration::from_secs(2))).await;
        agents.forget_silent();
        let renewed = agents.renewals.renew(send).await;
        match &renewed {
            Err(error) if !was_failing => {
                tracing::warn!("agents' leases are not being renewed: {error}")
            }
            Ok(()) if was_failing => tracing::info!("agents' leases are being renewed again"),
            _ => {}
        }
        was_failing = renewed.is_err();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_round_renews_every_lease_and_a_failed_one_loses_none() {
        let pending = PendingRenewals::default();
        for node in 0..30_000 {
            pending.insert(format!("n{node}"), Uuid::nil());
        }
        let renewed = Mutex::new(Vec::new());
        let send_up_to = |most: usize| {
            let renewed = &renewed;
            move |nodes: Vec<(String, Uuid)>| async move {
                assert!(nodes.len() <= RENEWED_AT_ONCE);
                let mut renewed = renewed.lock();
                if renewed.len() >= most {
                    return Err("no answer");
                }
                renewed.extend(nodes);
                Ok(())
            }
        };
        assert!(pending.renew(send_up_to(6000)).await.is_err());
        assert!(pending.renew(send_up_to(usize::MAX)).await.is_ok());
        assert_eq!(HashMap::from_iter(renewed.into_inner()).len(), 30_000);
    }
}
