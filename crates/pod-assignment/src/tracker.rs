//! Follows changes to pods and rules, and keeps each pod's list of matching rules up to date.

use std::time::Duration;

use berth_bus::NotificationListener;
use berth_ledger::{Ledger, Result, RuleWatch};
use berth_model::pod::PodUid;
use berth_rules::RuleSet;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// No request waits for the tracker, so it pauses to let notifications accumulate.
const DEBOUNCE: Duration = Duration::from_millis(200);
const PAGE_SIZE: usize = 2000;

struct Tracker {
    ledger: Ledger,
    watch: RuleWatch,
    rules: RuleSet,
}

pub async fn run(ledger: Ledger, mut notifications: NotificationListener) {
    let mut tracker =
        Tracker { watch: ledger.watch_rule_matches(), ledger, rules: RuleSet::default() };
    loop {
        if let Err(error) = tracker.handle_events().await {
            tracing::warn!("{}", berth_runtime::describe(&error));
        }
        tokio::time::sleep(DEBOUNCE).await;
        notifications.wait(POLL_INTERVAL).await;
    }
}

impl Tracker {
    async fn handle_events(&mut self) -> Result<()> {
        let events = self.watch.events().await?;
        if events.all {
            self.rules = RuleSet::new(self.ledger.rules(None, None).await?);
            self.rematch(None).await?;
        } else if !self.rules.is_empty() {
            for pods in events.added_or_updated.chunks(PAGE_SIZE) {
                self.rematch(Some(pods)).await?;
            }
        }
        self.watch.handled(events);
        Ok(())
    }

    async fn rematch(&self, among: Option<&[PodUid]>) -> Result<()> {
        let mut after = PodUid(Default::default());
        loop {
            let mut pods = self.ledger.labelled_pods(among, after, PAGE_SIZE).await?;
            let next = pods.get(PAGE_SIZE - 1).map(|last| last.uid);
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
