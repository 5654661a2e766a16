//! Writes why each pod is pending, and the status of Berth's custom resources.

use std::time::{Duration, Instant};

use berth_kube::Call;
use berth_kube::sources::SOURCES;
use berth_ledger::{Filter, Key, Records, Result};
use berth_manifest::render;
use berth_model::HashMap;
use berth_model::object::Kind;
use berth_model::reason::{Cause, Reason};
use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::PodCondition;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Leader;
use crate::interval::Interval;
use crate::view::{Pod, object_reference};

const REASON_INTERVAL: Duration = Duration::from_millis(500);
const STATUS_INTERVAL: Duration = Duration::from_secs(1);
/// A reason whose numbers keep changing is rewritten with a back-off between these two bounds.
const REWRITE_BACKOFF_MIN: Duration = Duration::from_secs(2);
const REWRITE_BACKOFF_MAX: Duration = Duration::from_secs(300);
/// Kubernetes drops an Event after an hour.
const RESEND_EVENT_AFTER: Duration = Duration::from_secs(1800);
/// After reading statuses, the leader waits this many times as long as the read took.
const STATUS_PAUSE_FACTOR: u32 = 20;

/// The last reason that was sent for a pending pod.
struct SentReason {
    cause: Cause,
    at: Instant,
    backoff: Duration,
}

pub struct Reports {
    last_sent: HashMap<Uuid, SentReason>,
    reason_interval: Interval,
    status_interval: Interval,
    /// The ledger has changed since the statuses were last found to be current.
    pub are_statuses_stale: bool,
}

impl Default for Reports {
    fn default() -> Self {
        Self {
            last_sent: HashMap::default(),
            reason_interval: Interval::new(REASON_INTERVAL),
            status_interval: Interval::new(STATUS_INTERVAL),
            are_statuses_stale: true,
        }
    }
}

/// Sets `PodScheduled` to false. The call fails if the pod has changed since the watch showed it, so
/// a bound pod is never touched.
pub fn mark_unscheduled(uid: Uuid, pod: &Pod, reason: &str, message: &str) -> Call {
    let condition = PodCondition {
        type_: "PodScheduled".into(),
        status: "False".into(),
        reason: Some(reason.into()),
        message: Some(message.into()),
        last_transition_time: pod.unscheduled_message.is_none().then(|| Time(Timestamp::now())),
        ..PodCondition::default()
    };
    let metadata = json!({"uid": uid, "resourceVersion": pod.version});
    let patch = json!({"metadata": metadata, "status": {"conditions": [condition]}});
    Call::strategic_merge(pod.path("status"), patch)
}

/// Autoscalers add nodes for `Unschedulable` pods, so only the causes that a node could fix get
/// that reason.
fn condition_reason(cause: Cause) -> String {
    use Cause::*;
    match cause {
        NoNodes
        | NodeMismatch
        | UntoleratedTaint
        | NodesUnavailable
        | InsufficientResources
        | InsufficientGpu
        | NeighbourConflict
        | GangDoesNotFit
        | TopologyUnmet
        | StrategyUnmet
        | EvictionTooCostly
        | RoomHeld => "Unschedulable".to_owned(),
        other => other.to_string(),
    }
}

async fn statuses_of<T>(
    records: Records<T>,
    render: fn(&T) -> Value,
) -> Result<HashMap<(String, String), Value>> {
    records
        .map_ok(|(Key(namespace, name), record)| {
            ((namespace, name), render(&record)["status"].take())
        })
        .try_collect()
        .await
}

impl Leader<'_> {
    pub(super) async fn report(&mut self) -> Result<()> {
        self.report_errors();
        let are_stale = self.reports.are_statuses_stale || self.view.catalog.has_new_status;
        if are_stale && self.writer.can_send() && self.reports.status_interval.tick() {
            let started = Instant::now();
            self.reports.are_statuses_stale = !self.report_statuses().await?;
            self.view.catalog.has_new_status = false;
            self.reports.status_interval.postpone(started.elapsed() * STATUS_PAUSE_FACTOR);
        }
        // Each reason brings an Event, and Events must not pile up behind the conditions.
        self.writer.send_warnings();
        if self.writer.can_send() && self.reports.reason_interval.tick() {
            self.report_reasons().await?;
        }
        Ok(())
    }

    async fn report_reasons(&mut self) -> Result<()> {
        let is_pending = |uid: &Uuid, pod: &Pod| {
            pod.node.is_none() && pod.outcome.is_none() && !self.cache.allocations.contains_key(uid)
        };
        let last_sent = &mut self.reports.last_sent;
        last_sent.retain(|uid, _| self.view.pods.get(uid).is_some_and(|pod| is_pending(uid, pod)));
        if !self.view.pods.iter().any(|(uid, pod)| is_pending(uid, pod)) {
            return Ok(());
        }
        let reasons = self.bridge.ledger.wait_reasons().await?;
        for (&uid, pod) in self.view.pods.iter().filter(|(uid, pod)| is_pending(uid, pod)) {
            if !self.writer.can_send() {
                break;
            }
            let lane_reason =
                pod.parsed.as_ref().and_then(|parsed| reasons.by_lane.get(&parsed.lane)).cloned();
            let reason = match reasons.reserved.get(&uid) {
                Some(reservation) => Some(Reason::of_reserved(
                    lane_reason,
                    reservation.is_preemption,
                    &reservation.note,
                )),
                None => lane_reason,
            };
            // The API server writes the condition of a gated pod itself.
            let Some(Reason { cause, message }) =
                reason.filter(|reason| reason.cause != Cause::SchedulingGated)
            else {
                continue;
            };
            let is_written = pod.unscheduled_message.as_ref() == Some(&message);
            let backoff = match last_sent.get(&uid).filter(|sent| sent.cause == cause) {
                Some(sent) => {
                    let pause = if is_written { RESEND_EVENT_AFTER } else { sent.backoff };
                    if sent.at.elapsed() < pause {
                        continue;
                    }
                    (sent.backoff * 2).min(REWRITE_BACKOFF_MAX)
                }
                None if is_written => {
                    last_sent.insert(
                        uid,
                        SentReason { cause, at: Instant::now(), backoff: REWRITE_BACKOFF_MIN },
                    );
                    continue;
                }
                None => REWRITE_BACKOFF_MIN,
            };
            if is_written
                || self.writer.try_send(mark_unscheduled(
                    uid,
                    pod,
                    &condition_reason(cause),
                    &message,
                ))
            {
                self.writer.record_warning(pod.reference(uid), "FailedScheduling", message);
                last_sent.insert(uid, SentReason { cause, at: Instant::now(), backoff });
            }
        }
        Ok(())
    }

    fn report_errors(&mut self) {
        for key in std::mem::take(&mut self.view.catalog.unreported_errors) {
            let Some(declared) = self.view.catalog.declared(&key) else { continue };
            let Some(error) = &declared.error else { continue };
            let resource = SOURCES[declared.source].resource;
            let object = object_reference(resource, &key.namespace, &key.name, &declared.uid);
            tracing::warn!("{key}: {error}");
            self.writer.record_warning(object, "Refused", error.to_string());
        }
    }

    /// Returns whether every status was already current.
    async fn report_statuses(&mut self) -> Result<bool> {
        let ledger = &self.bridge.ledger;
        let all = Filter::default();
        let mut are_current = true;
        for kind in [
            Kind::Queue,
            Kind::QueueBinding,
            Kind::PodAssignmentRule,
            Kind::ClusterPodAssignmentRule,
        ] {
            let objects: Vec<_> = self
                .view
                .catalog
                .all_declared()
                .filter(|(key, declared)| {
                    key.kind == kind && SOURCES[declared.source].is_berth_crd()
                })
                .collect();
            if objects.is_empty() {
                continue;
            }
            let mut statuses = match kind {
                Kind::Queue => statuses_of(ledger.queues(&all).await?, render::queue).await?,
                Kind::QueueBinding => {
                    statuses_of(ledger.bindings(&all, None), render::binding).await?
                }
                _ => statuses_of(ledger.rule_records(&all), render::rule).await?,
            };
            for (key, declared) in objects {
                let mut status = statuses
                    .remove(&(key.namespace.clone(), key.name.clone()))
                    .unwrap_or_else(|| json!({}));
                if let Some(error) = &declared.error {
                    status["refused"] = error.to_string().into();
                }
                if status != declared.status {
                    are_current = false;
                    let path = SOURCES[declared.source].resource.path(&key.namespace, &key.name);
                    self.writer.try_send(Call::set_status(path, status));
                }
            }
        }
        Ok(are_current)
    }
}
