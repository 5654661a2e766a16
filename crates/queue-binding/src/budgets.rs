//! Marks the queues that have spent their budgets, and clears the marks when a new period begins.

use std::time::Duration;

use berth_bus::{Bus, Topic};
use berth_ledger::Ledger;
use berth_model::queue::Budget;
use berth_model::time::Timestamp;
use berth_model::HashMap;

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Catches what the estimate cannot foresee: nodes that are added, and queues that are moved.
const RECOUNT_WITHIN: Millis = 60_000;

/// For each queue, the budget that it was counted against, and when to count again.
type Counted = HashMap<String, (Budget, Millis)>;

pub async fn watch(ledger: &Ledger, bus: &Bus) {
    let mut counted = Counted::default();
    loop {
        match look(ledger, &mut counted).await {
            Ok(true) => bus.announce(Topic::Objects).await,
            Ok(false) => {}
            Err(error) => tracing::warn!("{}", berth_runtime::describe(&error)),
        }
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Counting reads a period's history, so a queue is left alone for as long as even every GPU in
/// the cluster could not spend the rest. Gives whether any mark changed.
async fn look(ledger: &Ledger, counted: &mut Counted) -> berth_ledger::Result<bool> {
    let (mut has_changed, before) = (false, std::mem::take(counted));
    for queue in ledger.budgeted_queues().await? {
        let (name, now) = (queue.name, queue.now);
        let known =
            before.get(&name).filter(|(budget, due)| Some(*budget) == queue.budget && now < *due);
        if let Some(known) = known {
            counted.insert(name, *known);
            continue;
        }
        let mut is_over = false;
        if let Some(budget) = queue.budget {
            let start = budget.period_start(Budget::CALENDAR_ORIGIN, now);
            let left = budget.gpu_hours - ledger.gpu_hours_since(&name, start).await?;
            is_over = left <= 0.0;
            let lasts = if is_over {
                RECOUNT_WITHIN
            } else {
                (left * 3.6e6 / queue.gpus.max(1) as f64) as Millis
            };
            counted.insert(
                name.clone(),
                (budget, (now + lasts.min(RECOUNT_WITHIN)).min(start + budget.period)),
            );
        }
        if is_over != queue.is_over_budget {
            ledger.set_over_budget(&name, is_over).await?;
            has_changed = true;
        }
    }
    Ok(has_changed)
}
