//! Follows pods' and rules' events, and keeps each pod's list of matching rules true.

use std::time::Duration;

use berth_bus::NewsListener;
use berth_ledger::{Ledger, Result, RuleWatch};
use berth_model::pod::PodUid;
use berth_rules::RuleSet;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Nothing waits on this, so it lets news gather.
const REST: Duration = Duration::from_millis(200);
const PODS_AT_ONCE: usize = 2000;

struct Tracker {
    ledger: Ledger,
    watch: RuleWatch,
    rules: RuleSet,
}

pub async fn run(ledger: Ledger, mut news: NewsListener) {
    let mut tracker =
        Tracker { watch: ledger.watch_rule_matches(), ledger, rules: RuleSet::default() };
    loop {
        if let Err(error) = tracker.handle_events().await {
            tracing::warn!("{}", berth_runtime::describe(&error));
        }
        tokio::time::sleep(REST).await;
        news.wait(LOOK_EVERY).await;
    }
}

impl Tracker {
    async fn handle_events(&mut self) -> Result<()> {
        let events = self.watch.events().await?;
        if events.all {
            self.rules = RuleSet::new(self.ledger.rules(None, None).await?);
            self.rematch(None).await?;
        } else if !self.rules.is_empty() {
            for pods in events.added_or_updated.chunks(PODS_AT_ONCE) {
                self.rematch(Some(pods)).await?;
            }
        }
        self.watch.handled(events);
        Ok(())
    }

    async fn rematch(&self, among: Option<&[PodUid]>) -> Result<()> {
        let mut after = PodUid(Default::default());
        loop {
            let mut pods = self.ledger.labelled_pods(among, after, PODS_AT_ONCE).await?;
            let next = pods.get(PODS_AT_ONCE - 1).map(|last| last.uid);
            pods.retain_mut(|pod| {
                let matching = self.rules.matching_references(&pod.namespace, &pod.labels);
                std::mem::replace(&mut pod.matching, matching) != pod.matching
            });
            if !pods.is_empty() {
                self.ledger.set_matching_rules(&pods).await?;
            }
            let Some(next) = next else { return Ok(()) };
            after = next;
        }
    }
}
