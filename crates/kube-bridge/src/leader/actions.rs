//! Starts the binds and evictions that are due, and applies their results.

use std::time::Instant;

use berth_bus::Topic;
use berth_ledger::{MirroredAllocation, Result};

use super::Leader;
use super::binds::PendingBind;
use crate::metrics::METRICS;
use crate::pod_actions::{ActionResult, LedgerWrites, PodAction, PodActions};
use crate::view::Pod;

fn needs_action(pod: &Pod, allocation: &MirroredAllocation) -> bool {
    pod.outcome.is_none()
        && !pod.is_terminating()
        && (allocation.cause.is_some() || (pod.node.is_none() && !pod.is_placeholder))
}

impl Leader<'_> {
    pub(super) fn apply_action_results(&mut self) {
        for (uid, result) in self.actions.take_results() {
            if let ActionResult::ClaimsFailed { unwritten, .. } = &result {
                unwritten.iter().for_each(|key| self.pending_writes.settle(key, uid));
            }
            let Some(pod) = self.view.pods.get_mut(&uid) else {
                self.apply_workload_result(uid, result);
                continue;
            };
            match result {
                ActionResult::Bound { node, devices } => {
                    let message =
                        format!("Successfully assigned {}/{} to {node}", pod.namespace, pod.name);
                    self.writer.record_normal(pod.reference(uid), "Scheduled", message);
                    self.view.mark_bound(uid, node, devices);
                    self.view.changed.pods_to_check.insert(uid);
                }
                ActionResult::ClaimsWritten => {
                    // The time for which the call waited its turn does not count toward the deadline.
                    if let Some(action) = self.actions.by_pod.get_mut(&uid) {
                        *action = PodAction::new(action.attempt, Instant::now());
                    }
                }
                ActionResult::BindVoided { attempt } => {
                    for (key, _) in self.claims_to_undo(uid) {
                        self.pending_writes.settle(&key, uid);
                    }
                    self.actions.ledger_writes.voided_binds.push((uid, attempt))
                }
                ActionResult::Evicted => self.record_eviction(uid),
                ActionResult::EvictionCancelled { was_refused } => {
                    if was_refused {
                        pod.eviction_refused_at.get_or_insert_with(Instant::now);
                    }
                    self.view.changed.pods.insert(uid);
                    self.actions.ledger_writes.cancelled_evictions.push(uid);
                }
                ActionResult::RetryLater | ActionResult::Patched(_) => {}
                ActionResult::Failed(error) | ActionResult::ClaimsFailed { error, .. } => {
                    let Some(action) = self.actions.by_pod.get_mut(&uid) else { continue };
                    // A disruption budget answers with 429.
                    if ![404, 409, 429].contains(&error.code) {
                        METRICS.count_failed_call(if pod.node.is_some() {
                            "evict"
                        } else {
                            "bind"
                        });
                    }
                    if error.is_transient() {
                        // An outage does not count toward the bind's deadline.
                        action.started_at = Instant::now();
                        action.refused_since = None;
                        action.refusal = None;
                    } else if [404, 409].contains(&error.code) {
                        // The watch will bring the pod's deletion or its new version.
                        action.refusal = None;
                    } else if action.refusal.replace(error.message.clone()).is_none() {
                        action.refused_since.get_or_insert_with(Instant::now);
                        let reason =
                            if pod.node.is_some() { "FailedEviction" } else { "FailedBinding" };
                        self.writer.record_warning(pod.reference(uid), reason, error.message);
                    }
                }
            }
        }
    }

    pub(super) async fn run_actions(&mut self) -> Result<()> {
        self.flush_ledger_writes().await?;
        let now = Instant::now();
        for uid in std::mem::take(&mut self.view.changed.pods_to_check) {
            if self.cache.digests.contains_key(&uid)
                && !self.cache.allocations.contains_key(&uid)
                && self.differs_from_allocation(uid)
            {
                self.view.changed.pods.insert(uid);
            }
            let pod = self.view.pods.get(&uid).filter(|pod| pod.is_placeholder);
            let member_of = pod.and_then(Pod::member_of);
            self.view.workloads.to_check.extend(member_of.map(|member_of| member_of.workload));
            self.actions.wake(uid, now);
        }
        let mut binds = Vec::new();
        let mut evictions = Vec::new();
        let PodActions { by_pod, to_examine, .. } = &mut self.actions;
        to_examine.retain(|&uid| {
            let found = self.view.pods.get(&uid).zip(self.cache.allocations.get(&uid));
            let Some((_, allocation)) =
                found.filter(|(pod, allocation)| needs_action(pod, allocation))
            else {
                by_pod.remove(&uid);
                return false;
            };
            if by_pod.get(&uid).is_none_or(|action| action.attempt != allocation.attempt) {
                by_pod.insert(uid, PodAction::new(allocation.attempt, now));
            }
            let is_due = by_pod[&uid].retry_at <= now;
            if !allocation.is_terminating {
                binds.push(PendingBind { uid, is_due });
            } else if is_due {
                evictions.push(uid);
            }
            true
        });
        self.evict(evictions);
        self.check_workloads();
        self.bind(binds);
        self.flush_ledger_writes().await
    }

    /// An outcome is dropped only once it is written, so that the next pass retries after an error.
    async fn flush_ledger_writes(&mut self) -> Result<()> {
        let LedgerWrites { abandoned, voided_binds, cancelled_evictions } =
            &mut self.actions.ledger_writes;
        if abandoned.is_empty() && voided_binds.is_empty() && cancelled_evictions.is_empty() {
            return Ok(());
        }
        while let Some((uid, reason)) = abandoned.last() {
            self.mirror.abandon_placements(&[*uid], reason).await?;
            abandoned.pop();
        }
        if !voided_binds.is_empty() {
            self.mirror.requeue(voided_binds).await?;
            voided_binds.clear();
        }
        if !cancelled_evictions.is_empty() {
            self.mirror.cancel_evictions(cancelled_evictions).await?;
            cancelled_evictions.clear();
        }
        self.bridge.bus.notify(Topic::Objects).await;
        self.read_ledger().await
    }
}
