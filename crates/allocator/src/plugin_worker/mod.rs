//! Takes the groups that ask for plugins out of a batch, so that no plugin can delay other pods.
//!
//! A task places such groups beside the batches. A batch waits a little for the task, which keeps the
//! order of the queues while plugins are quick. Past that wait the group is parked, and soon offered
//! again.

mod placing;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_ledger::Epoch;
use berth_model::HashMap;
use berth_model::batch::{Group, GroupResult, WaitFor};
use berth_model::pod::LaneId;
use berth_model::reason::{Cause, Reason};
use berth_model::time::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::service::Service;

/// The longest that one batch waits, which is well within queue-binding's timeout.
const WAIT_MAX: Duration = Duration::from_millis(750);
/// In the long run, batches wait for one part in this many of the time.
const WAIT_SHARE: u32 = 10;
const GROUPS_PER_TASK: usize = 32;
/// A task begins no group after this long.
const TASK_TIME_MAX: Duration = Duration::from_secs(2);
const RETRY_WHILE_BUSY: Duration = Duration::from_millis(200);
/// A plugin's capacity can change, or the plugin be repaired, with no notification.
const RETRY_UNSCHEDULABLE_AFTER: Duration = Duration::from_secs(3);
const UNSCHEDULABLE_LANES_MAX: usize = 10_000;

pub struct PluginWorker {
    service: Arc<Service>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The plugins that a task is calling.
    busy: BTreeSet<String>,
    /// The plugins whose last task took long, and placed nothing.
    slow: BTreeSet<String>,
    /// The time that a batch may wait for plugins is a token bucket, which refills at 1 /
    /// [`WAIT_SHARE`] of real time. This is when the bucket was, or will be, empty.
    wait_budget_empty_at: Option<Instant>,
    unschedulable: HashMap<LaneId, UnschedulableLane>,
}

/// Why the last task for a lane could not place the lane's pods.
struct UnschedulableLane {
    /// Set until this result has been passed on to queue-binding.
    unsent: Option<WaitFor>,
    reason: Option<Reason>,
}

/// The result for a group that was taken out of its batch.
pub struct PluginResult {
    result: GroupResult,
    /// When to offer the group again, if it was refused.
    retry_after: Duration,
}

impl PluginResult {
    const DEFERRED: Self = Self { result: GroupResult::Deferred, retry_after: Duration::ZERO };

    fn of_task(result: GroupResult) -> Self {
        Self { result, retry_after: RETRY_UNSCHEDULABLE_AFTER }
    }

    pub fn with_retry_time(mut self, now: Timestamp) -> GroupResult {
        if let GroupResult::Unschedulable { wait_for, .. } = &mut self.result {
            wait_for.time = wait_for.time.into_iter().chain([now + self.retry_after]).min();
        }
        self.result
    }
}

fn plugins_of(group: &Group) -> BTreeSet<String> {
    group.members.iter().flat_map(|member| member.shape.plugins.keys().cloned()).collect()
}

impl State {
    /// How long a batch may wait now for a task that calls `plugins`.
    fn wait_budget(&self, plugins: &BTreeSet<String>) -> Duration {
        if !self.slow.is_disjoint(plugins) {
            return Duration::ZERO;
        }
        self.wait_budget_empty_at.map_or(WAIT_MAX, |at| (at.elapsed() / WAIT_SHARE).min(WAIT_MAX))
    }

    fn record_wait(&mut self, began: Instant) {
        let earliest = began.checked_sub(WAIT_MAX * WAIT_SHARE).unwrap_or(began);
        let from = self.wait_budget_empty_at.unwrap_or(earliest).max(earliest);
        self.wait_budget_empty_at = Some(from + began.elapsed() * WAIT_SHARE);
    }

    fn unschedulable_while_busy(&self, group: &Group) -> PluginResult {
        let last_result = self.unschedulable.get(&group.members[0].lane);
        let reason = last_result.and_then(|result| result.reason.clone()).unwrap_or_else(|| {
            let plugins = Vec::from_iter(plugins_of(group)).join(" and ");
            let message = format!("resource plugin {plugins} has not answered yet");
            Reason::new(Cause::PluginUnavailable, message)
        });
        let result =
            GroupResult::Unschedulable { wait_for: WaitFor::default(), reason: Some(reason) };
        PluginResult { result, retry_after: RETRY_WHILE_BUSY }
    }

    /// `None` if the group needs a new task.
    fn immediate_result(
        &mut self,
        group: &Group,
        plugins: &BTreeSet<String>,
    ) -> Option<PluginResult> {
        if let Some(UnschedulableLane { unsent, reason }) =
            self.unschedulable.get_mut(&group.members[0].lane)
            && let Some(wait_for) = unsent.take()
        {
            return Some(PluginResult::of_task(GroupResult::Unschedulable {
                wait_for,
                reason: reason.clone(),
            }));
        }
        (!self.busy.is_disjoint(plugins)).then(|| self.unschedulable_while_busy(group))
    }
}

impl PluginWorker {
    pub fn new(service: Arc<Service>) -> Self {
        Self { service, state: Mutex::default() }
    }

    /// Leaves in `groups` the groups for the core. Returns the results for the rest, each with its
    /// position in the batch, in order.
    pub async fn take_plugin_groups(
        self: &Arc<Self>,
        epoch: Epoch,
        groups: &mut Vec<Group>,
    ) -> Vec<(usize, PluginResult)> {
        if !groups.iter().any(Group::asks_for_plugins) {
            return Vec::new();
        }
        let offered = std::mem::take(groups);
        let mut taken = Vec::new();
        let mut unschedulable_lanes = BTreeSet::new();
        let mut position = 0;
        while let Some(group) = offered.get(position) {
            let plugins = plugins_of(group);
            if plugins.is_empty() {
                groups.push(group.clone());
                position += 1;
                continue;
            }
            // The first refusal parks the lane, and queue-binding ignores later ones.
            let immediate = if unschedulable_lanes.contains(&group.members[0].lane) {
                Some(PluginResult::DEFERRED)
            } else {
                self.state.lock().immediate_result(group, &plugins)
            };
            let budget = self.state.lock().wait_budget(&plugins);
            let results = match immediate {
                Some(result) => vec![result],
                // The groups ahead of this one go first.
                None if !groups.is_empty() && !budget.is_zero() => break,
                None => {
                    let rest = offered[position..].iter();
                    let same_plugins = rest.take_while(|next| plugins_of(next) == plugins);
                    let task_groups = same_plugins.take(GROUPS_PER_TASK).cloned().collect();
                    self.spawn_and_wait(epoch, task_groups, budget).await
                }
            };
            for result in results {
                if matches!(result.result, GroupResult::Unschedulable { .. }) {
                    unschedulable_lanes.insert(offered[position].members[0].lane);
                }
                taken.push((position, result));
                position += 1;
            }
            if !budget.is_zero() && self.state.lock().wait_budget(&plugins) < budget {
                break;
            }
        }
        taken.extend((position..offered.len()).map(|position| (position, PluginResult::DEFERRED)));
        taken
    }

    /// Starts a task for `groups`, and returns the results for the first of them, at least one.
    async fn spawn_and_wait(
        self: &Arc<Self>,
        epoch: Epoch,
        groups: Vec<Group>,
        budget: Duration,
    ) -> Vec<PluginResult> {
        let began = Instant::now();
        let (sender, mut receiver) = mpsc::unbounded_channel();
        self.state.lock().busy.extend(plugins_of(&groups[0]));
        tokio::spawn(self.clone().place_groups(epoch, groups.clone(), sender));

        let mut results = Vec::new();
        let collecting = async {
            while let Some(result) = receiver.recv().await {
                results.push(PluginResult::of_task(result));
            }
        };
        let has_finished = tokio::time::timeout(budget, collecting).await.is_ok();
        receiver.close();
        while let Ok(result) = receiver.try_recv() {
            results.push(PluginResult::of_task(result));
        }

        let mut state = self.state.lock();
        state.record_wait(began);
        if !has_finished || results.is_empty() {
            results.extend(
                groups[results.len()..].iter().map(|group| state.unschedulable_while_busy(group)),
            );
        }
        results
    }

    async fn place_groups(
        self: Arc<Self>,
        epoch: Epoch,
        groups: Vec<Group>,
        results: mpsc::UnboundedSender<GroupResult>,
    ) {
        let plugins = plugins_of(&groups[0]);
        let began = Instant::now();
        let mut has_placed = false;
        let mut unschedulable_lanes = BTreeSet::new();
        let mut lease = None;
        for group in groups.into_iter().take_while(|_| began.elapsed() < TASK_TIME_MAX) {
            let lane = group.members[0].lane;
            let result = if unschedulable_lanes.contains(&lane) {
                GroupResult::Deferred
            } else {
                self.service.place_with_plugins(epoch, group, &mut lease).await
            };
            let is_sent = results.send(result.clone()).is_ok();
            let mut state = self.state.lock();
            if state.unschedulable.len() > UNSCHEDULABLE_LANES_MAX {
                state.unschedulable.clear();
            }
            match result {
                GroupResult::Unschedulable { wait_for, reason } => {
                    unschedulable_lanes.insert(lane);
                    state.unschedulable.insert(
                        lane,
                        UnschedulableLane { unsent: (!is_sent).then_some(wait_for), reason },
                    );
                }
                GroupResult::Placed(_) => {
                    has_placed = true;
                    state.unschedulable.remove(&lane);
                }
                GroupResult::Done | GroupResult::Deferred | GroupResult::Retry => {}
            }
        }
        let mut state = self.state.lock();
        state.busy.retain(|plugin| !plugins.contains(plugin));
        state.slow.retain(|plugin| !plugins.contains(plugin));
        if !has_placed && began.elapsed() > WAIT_MAX {
            state.slow.extend(plugins);
        }
    }
}
