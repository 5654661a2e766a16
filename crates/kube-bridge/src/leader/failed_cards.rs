//! Cards that fail under a vendor's device plugin.
//!
//! Such a plugin reports only to the kubelet. Every kubelet then lowers its node's count of cards,
//! and a recent one also names the card in its pod's status. A pod is evicted only if it surely
//! has the card.

use std::collections::BTreeMap;

use berth_bus::Topic;
use berth_ledger::{CardHolder, Result};
use berth_manifest::text;
use berth_model::{HashMap, names};
use uuid::Uuid;

use super::Leader;

/// By node, the last count of healthy cards that was acted on.
pub type CardCounts = HashMap<String, i64>;

/// The pods that have a failed card, each alone or with its gang: they have more of the node's cards
/// than are healthy.
fn surely_affected(holders: &[CardHolder], healthy: i64) -> Vec<Uuid> {
    let group_of = |holder: &CardHolder| holder.gang.unwrap_or(holder.pod);
    let mut cards = HashMap::<Uuid, i64>::default();
    for holder in holders {
        *cards.entry(group_of(holder)).or_default() += holder.cards;
    }
    let affected = holders.iter().filter(|holder| cards[&group_of(holder)] > healthy);
    affected.map(|holder| holder.pod).collect()
}

impl Leader<'_> {
    pub(super) async fn evict_from_failed_cards(&mut self) -> Result<()> {
        while let Some((uid, card)) = self.view.changed.unhealthy_cards.first_key_value() {
            let allocation = self.cache.allocations.get(uid);
            // With an agent, the kubelet's ids are not those of the pod's cards.
            if let Some(allocation) = allocation.filter(|allocation| !allocation.node_has_agent) {
                let node = &allocation.node;
                let message = format!("card {card} of node {node} has failed: its plugin says so");
                self.evict_for_failure(&[*uid], &message).await?;
            }
            self.view.changed.unhealthy_cards.pop_first();
        }

        let counts = self.current_card_counts();
        let has_fallen = |(node, count): &(&String, &i64)| {
            self.card_counts.get(*node).is_none_or(|last| *count < last)
        };
        let fallen: Vec<String> =
            counts.iter().filter(has_fallen).map(|(node, _)| node.clone()).collect();
        let mut by_node = BTreeMap::<String, Vec<CardHolder>>::new();
        if !fallen.is_empty() {
            for holder in self.bridge.ledger.card_holders(&fallen).await? {
                by_node.entry(holder.node.clone()).or_default().push(holder);
            }
        }
        for (node, holders) in by_node {
            self.handle_fallen_count(&node, &holders, counts[&node]).await?;
        }
        self.card_counts = counts;
        Ok(())
    }

    /// A count of 0 is also what a plugin or a kubelet that restarts gives, so the last one stands.
    fn current_card_counts(&self) -> CardCounts {
        let counts = self.view.nodes.iter().filter_map(|(name, node)| {
            let count = text(&node.manifest["status"]["allocatable"][names::GPU]).parse().ok();
            let count = count.filter(|count| *count > 0).or(self.card_counts.get(name).copied())?;
            Some((name.clone(), count))
        });
        counts.collect()
    }

    async fn handle_fallen_count(
        &mut self,
        node: &str,
        holders: &[CardHolder],
        healthy: i64,
    ) -> Result<()> {
        let in_use: i64 = holders.iter().map(|holder| holder.cards).sum();
        let is_first_count = !self.card_counts.contains_key(node);
        if is_first_count && in_use <= healthy {
            return Ok(());
        }
        let cause = format!(
            "a card of node {node} has failed, which leaves {healthy} for the {in_use} in use"
        );
        let affected = surely_affected(holders, healthy);
        self.evict_for_failure(&affected, &cause).await?;
        for holder in holders.iter().filter(|holder| !affected.contains(&holder.pod)) {
            if let Some(pod) = self.view.pods.get(&holder.pod) {
                let message = format!("{cause}; Kubernetes does not say whether it is this pod's");
                self.writer.record_warning(
                    pod.reference(holder.pod),
                    "DeviceMayHaveFailed",
                    message,
                );
            }
        }
        Ok(())
    }

    /// Other schedulers' pods are left to them.
    async fn evict_for_failure(&self, pods: &[Uuid], message: &str) -> Result<()> {
        let is_ours = |uid: &Uuid| self.view.pods.get(uid).is_some_and(|pod| pod.is_ours);
        let pods: Vec<Uuid> = pods.iter().copied().filter(is_ours).collect();
        if !pods.is_empty() {
            self.mirror.evict_from_failed_card(&pods, message).await?;
            self.bridge.bus.notify(Topic::Objects).await;
        }
        Ok(())
    }
}
