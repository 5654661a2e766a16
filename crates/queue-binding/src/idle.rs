//! Marks the runs whose GPUs are idle, and clears the marks of those that work again or are no longer measured.

use std::time::Duration;

use berth_bus::{Bus, Topic};
use berth_ledger::{Ledger, Result, WatchedRun};
use berth_lifecycle::Command;
use berth_model::HashMap;
use berth_model::catalog::Catalog;
use berth_model::idle::{IdlePolicy, QuietTimes};
use berth_model::idle_gangs::{Observation, judge};
use berth_model::run::RunId;

const CHECK_EVERY: Duration = Duration::from_secs(2);

pub async fn watch(ledger: &Ledger, bus: &Bus) {
    loop {
        match reconcile(ledger).await {
            Ok(true) => bus.notify(Topic::Objects).await,
            Ok(false) => {}
            Err(error) => tracing::warn!("{}", berth_runtime::describe(&error)),
        }
        tokio::time::sleep(CHECK_EVERY).await;
    }
}

/// Returns whether any mark changed.
async fn reconcile(ledger: &Ledger) -> Result<bool> {
    let reported = ledger.quiet_runs().await?;
    if reported.is_empty() && ledger.watched_runs(&[]).await?.is_empty() {
        return Ok(false);
    }
    let catalog = ledger.catalog().await?;
    let policies = catalog.queues.values().filter_map(|queue| queue.idle);
    let widest = policies.fold(IdlePolicy::default(), |widest, policy| IdlePolicy {
        below_percent: widest.below_percent.max(policy.below_percent),
        after: widest.after.min(policy.after),
        ..widest
    });
    let mut quiet = HashMap::default();
    for (node, activity) in reported {
        if activity.quiet_times.is_idle_by(widest) {
            let run = RunId { pod: activity.pod, attempt: activity.attempt };
            quiet.insert((node, run), activity.quiet_times);
        }
    }

    let runs = ledger.watched_runs(&Vec::from_iter(quiet.keys().map(|(_, run)| run.pod))).await?;
    // Only a run's own node is believed.
    let observations =
        runs.iter().map(|it| observe(it, quiet.get(&(it.node.clone(), it.run)), &catalog));
    let verdicts = judge(&Vec::from_iter(observations)).into_iter().zip(&runs);
    let changed = verdicts
        .filter(|((_, policy), it)| *policy != it.allocation.meta.idle.map(|idle| idle.policy));
    let changed = Vec::from_iter(changed.map(|(verdict, _)| verdict));
    if changed.is_empty() {
        return Ok(false);
    }
    ledger.run(Command::MarkIdle(changed)).await?;
    Ok(true)
}

fn observe(watched: &WatchedRun, quiet: Option<&QuietTimes>, catalog: &Catalog) -> Observation {
    let meta = &watched.allocation.meta;
    let policy = catalog.idle_policy(&watched.allocation.queue);
    let has_devices = watched.allocation.has_devices();
    let is_idle = if watched.has_executor {
        quiet.is_some_and(|quiet| quiet.is_idle_by(policy))
    } else {
        meta.preemption
            .idle_after
            .is_some_and(|busy_for| watched.has_run_for >= busy_for + policy.after)
    };
    Observation {
        run: watched.run,
        gang: meta.gang.as_deref().filter(|_| watched.is_in_gang).cloned(),
        has_devices,
        idle_by: (has_devices && is_idle).then_some(policy),
    }
}
