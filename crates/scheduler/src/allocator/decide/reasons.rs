//! Says why a group must wait.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_model::constraints::Platform;
use berth_model::names;
use berth_model::node::NodeId;
use berth_model::reason::{Cause, Reason, counted};
use berth_model::time::format_span;
use berth_planner::{Placements, QuotaExcess};

use super::Decision;
use crate::allocator::lost_work::gpu_hours_at_risk;
use crate::allocator::preempt::Preemption;
use crate::allocator::reserve::describe_nodes;

const TOP_GPU_USERS: usize = 3;

impl Decision<'_> {
    pub(super) fn over_ceiling(&self, (resource, requested): QuotaExcess) -> Option<Reason> {
        let ceiling = self.ceilings.iter().find(|ceiling| ceiling.resource == resource)?;
        let who = match self.request.group.min_members {
            1 => "this pod".to_owned(),
            members => format!("this gang of {members}"),
        };
        Some(self.view.tree.explain(self.request.leaf, ceiling, &who, requested))
    }

    pub(super) fn explain(&mut self, quota_depends_on_placement: bool) -> Option<Reason> {
        let key = self.cache_key();
        let cached = key.as_ref().and_then(|key| self.view.failures.reasons.get(key)).cloned();
        let mut reason =
            cached.or_else(|| self.explain_by_actual_usage(quota_depends_on_placement))?;
        if let Some(key) = key {
            self.view.failures.reasons.insert(key, reason.clone());
        }
        if matches!(reason.cause, Cause::InsufficientGpu | Cause::GangDoesNotFit) {
            reason.message += &self.describe_top_gpu_users();
        }
        if let Some(loss) = self.describe_lost_work() {
            reason.cause = Cause::EvictionTooCostly;
            reason.message += &format!(
                "; evicting for its queue's fair share would lose {loss}, and it has not yet waited long enough to justify that"
            );
        } else if self.request.is_often_evicted() {
            reason.message += &format!(
                "; it has been evicted {} times, so it does not evict other pods that have often been evicted",
                self.request.evictions
            );
        } else if self.had_candidates {
            reason.message +=
                "; evicting the pods that it is allowed to evict would not make enough room";
        }
        Some(reason)
    }

    /// Empty except on Kubernetes, whose users may see nothing of Berth but the reason's message.
    fn describe_top_gpu_users(&mut self) -> String {
        let constraints = &self.request.group.members[0].shape.constraints;
        if constraints.platform != Platform::Kubernetes {
            return String::new();
        }
        if let Some(cached) = self.view.failures.top_gpu_users.get(constraints) {
            return cached.clone();
        }
        let mut gpus_by_queue: BTreeMap<&str, i128> = BTreeMap::new();
        let nodes = self.view.planner.nodes().iter();
        for node in nodes.filter(|node| constraints.check(&node.spec).is_ok()) {
            for running in self.view.allocations.on(node.id) {
                if running.placement.gpu_micros > 0 {
                    *gpus_by_queue.entry(&running.queue).or_default() +=
                        running.placement.gpu_micros;
                }
            }
        }
        let mut queues = Vec::from_iter(gpus_by_queue);
        queues.sort_by_key(|(_, gpus)| Reverse(*gpus));
        let named = queues.iter().take(TOP_GPU_USERS).map(|(queue, _)| format!("\"{queue}\""));
        let named = Vec::from_iter(named).join(", ");
        let text = match queues.len() {
            0 => String::new(),
            1 => format!("; the GPUs in use are held by queue {named}"),
            _ => format!("; most of the GPUs in use are held by queues {named}"),
        };
        self.view.effort += self.view.planner.nodes().len();
        self.view.failures.top_gpu_users.insert(constraints.clone(), text.clone());
        text
    }

    /// The work that the group would evict, if it had waited long enough.
    fn describe_lost_work(&mut self) -> Option<String> {
        let wait = self.too_short_wait?;
        let key = self.cache_key().map(|fit_key| (fit_key, self.request.leaf));
        if let Some(cached) = key.as_ref().and_then(|key| self.view.failures.lost_work.get(key)) {
            return cached.clone();
        }
        let preemption = self.search_victims(wait.ignoring_lost_work()).preemption;
        let text = preemption.map(|Preemption { evictions, .. }| {
            let victims =
                evictions.iter().filter_map(|eviction| self.view.allocations.get(eviction.pod));
            let hours: f64 = victims.map(|victim| gpu_hours_at_risk(victim, self.view.now)).sum();
            let pods = counted(evictions.len(), "pod");
            match hours.round() as usize {
                0 => format!("the work of {pods}"),
                hours => format!("the work of {pods}, about {}", counted(hours, "GPU-hour")),
            }
        });
        if let Some(key) = key {
            self.view.failures.lost_work.insert(key, text.clone());
        }
        text
    }

    /// Explains with reservations lifted, so that reserved capacity is not reported as in use.
    fn explain_by_actual_usage(&mut self, quota_depends_on_placement: bool) -> Option<Reason> {
        let reserved_nodes: Vec<NodeId> = self.view.reservations.nodes().collect();
        let request = self.request.for_planner(self.quota);
        let might_fit = !self.reserved_nodes_that_fit().is_empty();
        for node in &reserved_nodes {
            self.view.hide_reserved_except(*node, |_| true);
        }
        let reason = if might_fit && let Some(placements) = self.view.planner.dry_run(request) {
            Some(self.reserved_for_others(&placements))
        } else if quota_depends_on_placement
            && let Some(excess) = self.view.planner.quota_excess_if_placed(request)
        {
            self.over_ceiling(excess)
        } else {
            Some(self.view.planner.explain(request))
        };
        for node in reserved_nodes {
            self.view.hide_reserved(node);
        }
        reason
    }

    fn reserved_for_others(&self, placements: &Placements) -> Reason {
        let mut reservations =
            placements.iter().flat_map(|(_, placement)| self.view.reservations.on(placement.node));
        let Some(reservation) = reservations.next() else {
            return Reason::new(Cause::RoomHeld, "its room is held for others");
        };
        let may_backfill = !self.request.preemption.non_preemptible;
        let backfill = match reservation.starts_at {
            Some(starts_at) if may_backfill && starts_at.since(self.view.now).as_secs() > 0 => {
                format!(
                    "; a pod whose {} is under {} may use it",
                    names::DURATION,
                    format_span(starts_at.since(self.view.now).as_secs() as f64)
                )
            }
            _ => String::new(),
        };
        let nodes = describe_nodes(self.view, reservation);
        let pods = counted(reservation.members.len(), "pod");
        let message = format!(
            "it fits only in room on {nodes} that is held for {pods} of queue \"{}\"{backfill}",
            reservation.queue
        );
        Reason::new(Cause::RoomHeld, message)
    }
}
