//! Passes on which agents have been heard from, so that their leases are renewed in a few writes.

use std::time::Duration;

use berth_bus::pb;
use berth_model::HashMap;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::Gateway;

const ANSWER_WITHIN: Duration = Duration::from_secs(10);
/// So many names fit in one message, however long they are.
const RENEWED_AT_ONCE: usize = 3000;

/// The agents whose leases are due to be renewed, each with its process.
#[derive(Default)]
pub struct Heard(Mutex<HashMap<String, Uuid>>);

impl Heard {
    pub fn note(&self, node: String, process: Uuid) {
        self.0.lock().insert(node, process);
    }

    /// Renews every one, and keeps for the next time those that it could not. With none it still
    /// calls once, which shows that agents could have been heard.
    async fn renew<E, F: Future<Output = Result<(), E>>>(
        &self,
        send: impl Fn(Vec<(String, Uuid)>) -> F,
    ) -> Result<(), E> {
        let mut left = Vec::from_iter(std::mem::take(&mut *self.0.lock()));
        loop {
            let from = left.len().saturating_sub(RENEWED_AT_ONCE);
            if let Err(error) = send(left[from..].to_vec()).await {
                let mut heard = self.0.lock();
                for (node, process) in left {
                    heard.entry(node).or_insert(process);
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

pub async fn keep(gateway: &Gateway) {
    let agents = &gateway.agents;
    let send = |heard: Vec<(String, Uuid)>| async move {
        let named = |(node, process): (String, Uuid)| pb::renew_leases::Heard {
            node,
            process: process.into(),
        };
        let request = pb::RenewLeases {
            heard: heard.into_iter().map(named).collect(),
            silent_after_millis: agents.silent_after.as_millis() as u64,
            lost_after_millis: agents.lost_after.as_millis() as u64,
        };
        gateway.bus.call(&request, ANSWER_WITHIN.min(agents.silent_after / 4)).await.map(drop)
    };
    let mut was_failing = false;
    loop {
        tokio::time::sleep((agents.silent_after / 16).min(Duration::from_secs(2))).await;
        agents.forget_silent();
        let renewed = agents.heard.renew(send).await;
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
        let heard = Heard::default();
        for node in 0..30_000 {
            heard.note(format!("n{node}"), Uuid::nil());
        }
        let renewed = Mutex::new(Vec::new());
        let send_up_to = |most: usize| {
            let renewed = &renewed;
            move |nodes: Vec<(String, Uuid)>| async move {
                assert!(nodes.len() <= RENEWED_AT_ONCE);
                let mut renewed = renewed.lock();
                (renewed.len() < most).then(|| renewed.extend(nodes)).ok_or("no answer")
            }
        };
        assert!(heard.renew(send_up_to(6000)).await.is_err());
        assert!(heard.renew(send_up_to(usize::MAX)).await.is_ok());
        assert_eq!(HashMap::from_iter(renewed.into_inner()).len(), 30_000);
    }
}
