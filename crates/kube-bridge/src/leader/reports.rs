//! Writes why each pending pod and each queued workload waits.

use std::collections::BTreeSet;
use std::time::SystemTime;
use std::time::{Duration, Instant};

use berth_ledger::Result;
use berth_model::HashMap;
use berth_model::object::ObjectKey;
use berth_model::reason::{Cause, Reason};
use uuid::Uuid;

use super::Leader;
use super::waits::needs_nodes;
use crate::interval::Interval;
use crate::metrics::METRICS;
use crate::view::{State, gang_key};

const REASON_INTERVAL: Duration = Duration::from_millis(500);
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// A reason whose numbers keep changing is rewritten with a back-off between these two bounds.
const REWRITE_BACKOFF_MIN: Duration = Duration::from_secs(2);
const REWRITE_BACKOFF_MAX: Duration = Duration::from_secs(300);
/// Kubernetes drops an Event after an hour.
const RESEND_EVENT_AFTER: Duration = Duration::from_secs(1800);
/// After reading statuses, the leader waits this many times as long as the read took.
const STATUS_PAUSE_FACTOR: u32 = 20;
/// However long the backlog, its workloads get no more Events than this each minute.
const WORKLOAD_EVENTS_PER_MINUTE: u32 = 30;

/// The last reason that was sent for a pending pod or a gang.
pub struct SentReason {
    pub reason: Reason,
    at: Instant,
    backoff: Duration,
}

impl SentReason {
    fn after(last: Option<&Self>, reason: &Reason) -> Self {
        let same = last.filter(|last| last.reason.cause == reason.cause);
        let backoff =
            same.map_or(REWRITE_BACKOFF_MIN, |last| (last.backoff * 2).min(REWRITE_BACKOFF_MAX));
        Self { reason: reason.clone(), at: Instant::now(), backoff }
    }
}

pub struct Reports {
    pods: HashMap<Uuid, SentReason>,
    /// For the condition of each QueueBinding with pending pods.
    pub gangs: HashMap<ObjectKey, SentReason>,
    /// The cause in each queued workload's last Event.
    workloads: HashMap<Uuid, Cause>,
    workload_events_left: u32,
    minute: Interval,
    /// The nodes on which placeholders or unbound pods had room at the last look.
    pub booked_nodes: BTreeSet<String>,
    reason_interval: Interval,
    status_interval: Interval,
    /// The ledger has changed since the statuses were last found to be current.
    pub are_statuses_stale: bool,
    pub next_reservation_change: Option<SystemTime>,
}

impl Default for Reports {
    fn default() -> Self {
        Self {
            pods: HashMap::default(),
            gangs: HashMap::default(),
            workloads: HashMap::default(),
            workload_events_left: 0,
            minute: Interval::new(Duration::from_secs(60)),
            booked_nodes: BTreeSet::new(),
            reason_interval: Interval::new(REASON_INTERVAL),
            status_interval: Interval::new(STATUS_INTERVAL),
            are_statuses_stale: true,
            next_reservation_change: None,
        }
    }
}

impl Leader<'_> {
    /// The writes share one rate limit, so those on which other controllers wait go first.
    pub(super) async fn report(&mut self) -> Result<()> {
        self.report_errors();
        let are_stale = self.reports.are_statuses_stale
            || self.view.catalog.has_new_status
            || self.reports.next_reservation_change.is_some_and(|at| at <= SystemTime::now());
        let are_statuses_due =
            are_stale && self.writer.can_send() && self.reports.status_interval.tick();
        let started = Instant::now();
        let mut are_current = true;
        if are_statuses_due {
            are_current &= self.report_pod_groups().await?;
            are_current &= self.report_policy_statuses().await?;
        }
        let mut took = started.elapsed();
        // Each reason brings an Event, and Events must not pile up behind the conditions.
        self.writer.send_warnings();
        if self.writer.can_send() && self.reports.reason_interval.tick() {
            self.report_waits().await?;
        }
        self.reconcile_workloads();
        if are_statuses_due {
            let started = Instant::now();
            are_current &= self.writer.can_send() && self.report_gang_statuses().await?;
            took += started.elapsed();
            self.reports.are_statuses_stale = !are_current;
            self.view.catalog.has_new_status = false;
            self.reports.status_interval.postpone(took * STATUS_PAUSE_FACTOR);
        }
        Ok(())
    }

    async fn report_waits(&mut self) -> Result<()> {
        let waits = self.read_waits().await?;
        let reserved = if waits.is_empty() {
            HashMap::default()
        } else {
            self.bridge.ledger.reserved_nodes().await?
        };
        let mut of_workloads = HashMap::default();
        for (uid, reason) in &waits {
            let pod = &self.view.pods[uid];
            let workload =
                pod.member_of().map(|member_of| member_of.workload).filter(|_| pod.is_placeholder);
            if let Some(workload) =
                workload.filter(|workload| self.view.state_of(*workload) == State::Queued)
            {
                keep_foremost(of_workloads.entry(workload).or_insert(reason), reason);
            }
        }
        let lacking = of_workloads.iter().filter(|(_, reason)| needs_nodes(reason.cause));
        self.admission.needs_nodes = lacking.map(|(uid, _)| *uid).collect();
        if self.bridge.settings.resume_for_autoscaler {
            self.view.workloads.to_check.extend(&self.admission.needs_nodes);
        }
        self.hold_nodes(reserved.values().cloned().collect());
        self.request_nodes(&of_workloads);
        self.free_unreserved_claims(&waits);
        self.report_pod_waits(&waits, &reserved);
        self.report_workload_waits(&of_workloads);
        self.update_gang_waits(&waits);

        let queued = self
            .view
            .workloads
            .by_uid
            .values()
            .filter(|workload| workload.description.state == State::Queued);
        METRICS.queued_workloads.set(queued.count() as i64);
        let unbound = self
            .actions
            .by_pod
            .keys()
            .filter_map(|uid| self.view.pods.get(uid))
            .filter(|pod| pod.node.is_none());
        METRICS.unbound_pods.set(unbound.count() as i64);
        Ok(())
    }

    /// `reserved` has the node of each pod for which room is reserved.
    fn report_pod_waits(
        &mut self,
        waits: &HashMap<Uuid, Reason>,
        reserved: &HashMap<Uuid, String>,
    ) {
        self.reports.pods.retain(|uid, _| waits.contains_key(uid));
        // An autoscaler must soon learn which pods it should add nodes for.
        let (first, rest): (Vec<_>, Vec<_>) =
            waits.iter().partition(|(_, reason)| reason.cause != Cause::QueueLimit);
        for (&uid, reason) in first.into_iter().chain(rest) {
            if !self.writer.can_send() {
                break;
            }
            let pod = &self.view.pods[&uid];
            let Reason { cause, message } = reason;
            // The API server writes the condition of a gated pod itself.
            if pod.is_placeholder || *cause == Cause::SchedulingGated {
                continue;
            }
            let nominated = reserved.get(&uid).filter(|_| *cause == Cause::Preempting);
            let is_written = pod.unscheduled_message.as_ref() == Some(message)
                && pod.nominated_node.as_ref() == nominated;
            let last = self.reports.pods.get(&uid);
            match last.filter(|last| last.reason.cause == *cause) {
                Some(last)
                    if last.at.elapsed()
                        < if is_written { RESEND_EVENT_AFTER } else { last.backoff } =>
                {
                    continue;
                }
                None if is_written => {
                    self.reports.pods.insert(uid, SentReason::after(None, reason));
                    continue;
                }
                _ => {}
            }
            // Autoscalers add nodes for the pods that are `Unschedulable`.
            let label = if needs_nodes(*cause) && !pod.has_kueue_gate {
                "Unschedulable".to_owned()
            } else {
                cause.to_string()
            };
            if is_written
                || self.writer.try_send(pod.mark_unscheduled(
                    uid,
                    &label,
                    message,
                    nominated.map(String::as_str),
                ))
            {
                self.writer.record_warning(pod.reference(uid), "FailedScheduling", message.clone());
                self.reports.pods.insert(uid, SentReason::after(last, reason));
            }
        }
    }

    fn report_workload_waits(&mut self, waits: &HashMap<Uuid, &Reason>) {
        let reports = &mut self.reports;
        reports.workloads.retain(|uid, _| self.view.state_of(*uid) == State::Queued);
        if reports.minute.tick() {
            reports.workload_events_left = WORKLOAD_EVENTS_PER_MINUTE;
        }
        // An evicted gang is incomplete only while its last pods stop.
        for (uid, reason) in
            waits.iter().filter(|(uid, _)| self.view.live_members(**uid).next().is_none())
        {
            if reports.workload_events_left == 0 {
                break;
            }
            if reports.workloads.insert(*uid, reason.cause) != Some(reason.cause) {
                reports.workload_events_left -= 1;
                let reference = self.view.workloads.by_uid[uid].reference(*uid);
                self.writer.record_warning(
                    reference,
                    &reason.cause.to_string(),
                    reason.message.clone(),
                );
            }
        }
    }

    fn update_gang_waits(&mut self, waits: &HashMap<Uuid, Reason>) {
        let mut of_gangs = HashMap::default();
        for (uid, reason) in waits {
            let pod = &self.view.pods[uid];
            if let Some(name) =
                pod.parsed.as_ref().and_then(|parsed| parsed.queue_binding.as_deref())
            {
                keep_foremost(
                    of_gangs.entry((pod.namespace.as_str(), name)).or_insert(reason),
                    reason,
                );
            }
        }
        let reports = &mut self.reports;
        reports
            .gangs
            .retain(|key, _| of_gangs.contains_key(&(key.namespace.as_str(), key.name.as_str())));
        for ((namespace, name), reason) in of_gangs {
            let key = gang_key(namespace, name);
            let last = reports.gangs.get(&key);
            let is_due = |last: &SentReason| {
                last.reason.cause != reason.cause
                    || (last.reason != *reason && last.at.elapsed() >= last.backoff)
            };
            if last.is_none_or(is_due) {
                reports.gangs.insert(key, SentReason::after(last, reason));
                reports.are_statuses_stale = true;
            }
        }
    }
}

/// Chooses one reason for several pods, whatever their order. One that nodes could end goes first.
fn keep_foremost<'r>(kept: &mut &'r Reason, other: &'r Reason) {
    *kept = std::cmp::min_by_key(*kept, other, |reason| (!needs_nodes(reason.cause), *reason));
}
