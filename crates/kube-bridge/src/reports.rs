//! Why each pod waits, and the status of Berth's own kinds.

use std::time::{Duration, Instant, SystemTime};

use berth_kube::Call;
use berth_ledger::{Filter, Key, Records, Result};
use berth_manifest::render;
use berth_model::object::{Kind, ObjectKey};
use berth_model::reason::{Cause, Reason};
use berth_model::HashMap;
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::scribe::timestamp;
use crate::term::{Every, Term};
use crate::view::Pod;
use berth_kube::sources::SOURCES;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A reason whose numbers keep changing is rewritten ever less often, between these.
const REFRESH: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(300)];
/// Kubernetes drops an Event after an hour.
const RETELL_AFTER: Duration = Duration::from_secs(1800);
/// Reading statuses takes at most one part in this many of the time.
const STATUS_THRIFT: u32 = 20;

struct Told {
    cause: Cause,
    at: Instant,
    pause: Duration,
}

pub struct Reports {
    told: HashMap<Uuid, Told>,
    reasons: Every,
    statuses: Every,
    /// The ledger has changed since statuses were last found to be right.
    pub is_stirred: bool,
}

impl Default for Reports {
    fn default() -> Self {
        Self {
            told: HashMap::default(),
            reasons: Every::new(LOOK_EVERY),
            statuses: Every::new(2 * LOOK_EVERY),
            is_stirred: true,
        }
    }
}

/// It fails if the pod has changed since it was seen, so it never touches one that has been bound.
pub fn unscheduled(uid: Uuid, pod: &Pod, reason: &str, message: &str) -> Call {
    let mut condition =
        json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": message});
    if pod.condition.is_none() {
        condition["lastTransitionTime"] = timestamp(SystemTime::now()).into();
    }
    let metadata = json!({"uid": uid, "resourceVersion": pod.version});
    Call::merge_by_key(
        pod.path("status"),
        json!({"metadata": metadata, "status": {"conditions": [condition]}}),
    )
}

/// Autoscalers add nodes for pods that are `Unschedulable`, which would not help the others.
fn word_for(cause: Cause) -> String {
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

impl Term<'_> {
    pub async fn report(&mut self) -> Result<()> {
        self.report_faults();
        let is_stirred = self.reports.is_stirred || self.view.catalog.has_new_status;
        if is_stirred && self.scribe.has_room() && self.reports.statuses.is_due() {
            let started = Instant::now();
            self.reports.is_stirred = !self.report_statuses().await?;
            self.view.catalog.has_new_status = false;
            self.reports.statuses.next += started.elapsed() * STATUS_THRIFT;
        }
        // Each reason brings an Event, and those must not pile up behind the conditions.
        self.scribe.send_warnings();
        if self.scribe.has_room() && self.reports.reasons.is_due() {
            self.report_reasons().await?;
        }
        Ok(())
    }

    async fn report_reasons(&mut self) -> Result<()> {
        let is_waiting = |uid: &Uuid, pod: &Pod| {
            pod.node.is_none() && pod.outcome.is_none() && !self.booked.claims.contains_key(uid)
        };
        self.reports
            .told
            .retain(|uid, _| self.view.pods.get(uid).is_some_and(|pod| is_waiting(uid, pod)));
        if !self.view.pods.iter().any(|(uid, pod)| is_waiting(uid, pod)) {
            return Ok(());
        }
        let waits = self.mirror.waits().await?;
        for (&uid, pod) in self.view.pods.iter().filter(|(uid, pod)| is_waiting(uid, pod)) {
            if !self.scribe.has_room() {
                break;
            }
            let of_lane =
                pod.understood.as_ref().and_then(|own| waits.by_lane.get(&own.lane)).cloned();
            let reason = match waits.held.get(&uid) {
                Some((is_preemption, note)) => Some(Reason::of_reserved(of_lane, *is_preemption, note)),
                None => of_lane,
            };
            // The API server writes the condition of a gated pod itself.
            let Some(Reason { cause, message }) =
                reason.filter(|own| own.cause != Cause::SchedulingGated)
            else {
                continue;
            };
            let is_written =
                pod.condition.as_ref().is_some_and(|own| own["message"] == message.as_str());
            let pause = match self.reports.told.get(&uid).filter(|told| told.cause == cause) {
                Some(told)
                    if told.at.elapsed() < if is_written { RETELL_AFTER } else { told.pause } =>
                {
                    continue;
                }
                Some(told) => (told.pause * 2).min(REFRESH[1]),
                None if is_written => {
                    self.reports
                        .told
                        .insert(uid, Told { cause, at: Instant::now(), pause: REFRESH[0] });
                    continue;
                }
                None => REFRESH[0],
            };
            if is_written || self.scribe.offer(unscheduled(uid, pod, &word_for(cause), &message)) {
                self.scribe.warn(pod.reference(uid), "FailedScheduling", message);
                self.reports.told.insert(uid, Told { cause, at: Instant::now(), pause });
            }
        }
        Ok(())
    }

    fn report_faults(&mut self) {
        for key in std::mem::take(&mut self.view.catalog.faulty) {
            let Some((declared, fault)) =
                self.view.catalog.declared(&key).and_then(|own| Some((own, own.fault.as_ref()?)))
            else {
                continue;
            };
            let (resource, ObjectKey { namespace, name, .. }) =
                (SOURCES[declared.source].resource, &key);
            let about = json!({"apiVersion": resource.api_version, "kind": resource.kind, "namespace": namespace, "name": name, "uid": declared.uid});
            tracing::warn!("{key}: {fault}");
            self.scribe.warn(about, "Refused", fault.to_string());
        }
    }

    /// Whether all were right already.
    async fn report_statuses(&mut self) -> Result<bool> {
        let (ledger, all, mut are_right) = (&self.bridge.ledger, Filter::default(), true);
        for kind in [
            Kind::Queue,
            Kind::QueueBinding,
            Kind::PodAssignmentRule,
            Kind::ClusterPodAssignmentRule,
        ] {
            let own = self
                .view
                .catalog
                .all_declared()
                .filter(|(key, own)| key.kind == kind && SOURCES[own.source].is_berths());
            let own: Vec<_> = own.collect();
            let mut statuses = match kind {
                _ if own.is_empty() => continue,
                Kind::Queue => statuses_of(ledger.queues(&all).await?, render::queue).await?,
                Kind::QueueBinding => {
                    statuses_of(ledger.bindings(&all, None), render::binding).await?
                }
                _ => statuses_of(ledger.rule_records(&all), render::rule).await?,
            };
            for (key, declared) in own {
                let mut status = statuses
                    .remove(&(key.namespace.clone(), key.name.clone()))
                    .unwrap_or_else(|| json!({}));
                if let Some(fault) = &declared.fault {
                    status["refused"] = fault.to_string().into();
                }
                if status != declared.status {
                    are_right = false;
                    self.scribe.offer(Call::set_status(
                        SOURCES[declared.source].resource.path(&key.namespace, &key.name),
                        status,
                    ));
                }
            }
        }
        Ok(are_right)
    }
}
