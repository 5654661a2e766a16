//! Marks the queues that have spent their budgets, and clears the marks when a new period begins.

use std::time::Duration;

use berth_bus::{Bus, Topic};
use berth_ledger::Ledger;
use berth_model::HashMap;
use berth_model::queue::Budget;
use berth_model::time::Timestamp;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Catches what the estimate cannot foresee: nodes that are added, and queues that are moved.
const RECOUNT_WITHIN: Duration = Duration::from_secs(60);

/// A queue's last count of its GPU time.
#[derive(Clone, Copy)]
struct Count {
    budget: Budget,
    recount_at: Timestamp,
}

pub async fn watch(ledger: &Ledger, bus: &Bus) {
    let mut counts = HashMap::default();
    loop {
        match reconcile(ledger, &mut counts).await {
            Ok(true) => bus.notify(Topic::Objects).await,
            Ok(false) => {}
            Err(error) => tracing::warn!("{}", berth_runtime::describe(&error)),
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

/// Returns whether any mark changed.
///
/// Counting reads a period's history, so a queue is left alone for as long as even every GPU in the
/// cluster could not spend the rest of the queue's budget.
async fn reconcile(
    ledger: &Ledger,
    counts: &mut HashMap<String, Count>,
) -> berth_ledger::Result<bool> {
    let earlier_counts = std::mem::take(counts);
    let mut has_changed = false;
    for queue in ledger.budgeted_queues().await? {
        if let Some(count) = earlier_counts.get(&queue.name)
            && Some(count.budget) == queue.budget
            && queue.now < count.recount_at
        {
            counts.insert(queue.name, *count);
            continue;
        }
        let mut is_over = false;
        if let Some(budget) = queue.budget {
            let start = budget.period_start(Budget::CALENDAR_ORIGIN, queue.now);
            let hours_left = budget.gpu_hours - ledger.gpu_hours_since(&queue.name, start).await?;
            is_over = hours_left <= 0.0;
            let valid_for = if is_over {
                RECOUNT_WITHIN
            } else {
                Duration::from_millis((hours_left * 3.6e6 / queue.gpus.max(1) as f64) as u64)
            };
            let recount_at = (queue.now + valid_for.min(RECOUNT_WITHIN)).min(start + budget.period);
            counts.insert(queue.name.clone(), Count { budget, recount_at });
        }
        if is_over != queue.is_over_budget {
            ledger.set_over_budget(&queue.name, is_over).await?;
            has_changed = true;
        }
    }
    Ok(has_changed)
}
