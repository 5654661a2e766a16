//! Charges queues for what they borrow, as time passes.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_bus::{Bus, Topic};
use berth_fairness::past_usage::update_interval;
use berth_ledger::{Ledger, Result};
use berth_model::catalog::Catalog;

/// How soon a first half-life takes effect.
const CHECK_EVERY: Duration = Duration::from_secs(5);

pub async fn count(ledger: &Ledger, bus: &Bus, top_level_half_life: Option<Duration>) {
    loop {
        let pause = count_once(ledger, bus, top_level_half_life).await.unwrap_or_else(|error| {
            tracing::warn!("{}", berth_runtime::describe(&error));
            CHECK_EVERY
        });
        tokio::time::sleep(pause).await;
    }
}

/// Gives the time until the next count.
async fn count_once(
    ledger: &Ledger,
    bus: &Bus,
    top_level_half_life: Option<Duration>,
) -> Result<Duration> {
    let is_in_use = top_level_half_life.is_some() || ledger.has_queue_with_half_life().await?;
    let catalog = if is_in_use { ledger.catalog().await? } else { Catalog::default() };
    let mut half_lives = BTreeMap::new();
    for queue in catalog.queues.keys() {
        if let Some(half_life) = catalog.usage_half_life(queue, top_level_half_life) {
            half_lives.insert(queue.as_str(), half_life);
        }
    }
    if ledger.count_past_usage(&half_lives).await? {
        bus.notify(Topic::Objects).await;
    }
    Ok(half_lives.into_values().min().map_or(CHECK_EVERY, update_interval))
}
