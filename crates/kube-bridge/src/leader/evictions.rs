//! Decides how each evicted pod is stopped.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_kube::resources::POD;
use berth_manifest::items;
use berth_model::{HashMap, HashSet};
use serde_json::Value;
use uuid::Uuid;

use super::Leader;
use crate::claim_calls::release_all;
use crate::pod_actions::ActionResult;
use crate::victims::{Victim, Victims};
use crate::view::{Pod, State};

/// A pod that Kubernetes would not evict is not chosen as a victim for this long.
const REFUSAL_TTL: Duration = Duration::from_secs(60);

/// What victims that are stopped together have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Batch {
    Preemptor(String),
    Workload(Uuid),
    Pod(Uuid),
}

/// Whether a Job's author has asked that an eviction count against the Job, or fail it.
fn counts_evictions(job: &Value) -> bool {
    items(&job["spec"]["podFailurePolicy"]["rules"]).iter().any(|rule| {
        let mut conditions = items(&rule["onPodConditions"]).iter();
        rule["action"] != "Ignore"
            && conditions.any(|condition| condition["type"] == "DisruptionTarget")
    })
}

impl Leader<'_> {
    pub(super) fn evict(&mut self, pods: Vec<Uuid>) {
        let mut batches = BTreeMap::<Batch, Victims>::new();
        let mut evicted_whole = HashMap::default();
        let mut looked_at = HashSet::default();
        for uid in pods {
            let pod = &self.view.pods[&uid];
            let allocation = &self.cache.allocations[&uid];
            let workload = pod.member_of().map(|member_of| member_of.workload);
            let to_suspend = workload.filter(|uid| {
                *evicted_whole.entry(*uid).or_insert_with(|| self.is_evicted_whole(*uid))
            });
            if !pod.is_ours {
                self.actions.ledger_writes.cancelled_evictions.push(uid);
            } else if pod.node.is_none() {
                let message = self.eviction_message(uid);
                self.take_back_placement(uid);
                if let Some(workload) = to_suspend.filter(|workload| {
                    looked_at.insert(*workload) && !self.view.has_bound_members(*workload)
                }) {
                    self.suspend(workload, "Evicted", message);
                }
            } else if !workload.is_some_and(|workload| self.awaits_controller(workload, uid)) {
                let batch = match (&allocation.preemptor, to_suspend) {
                    (Some(preemptor), _) => Batch::Preemptor(preemptor.clone()),
                    (None, Some(workload)) => Batch::Workload(workload),
                    (None, None) => Batch::Pod(uid),
                };
                let victims = batches.entry(batch).or_default();
                victims.is_preemption = allocation.preemptor.is_some();
                victims.pods.push(self.victim(uid, pod, to_suspend));
                if let Some(workload) =
                    to_suspend.filter(|workload| !victims.suspensions.contains_key(workload))
                {
                    victims
                        .suspensions
                        .extend(self.view.suspension(workload).map(|call| (workload, call)));
                }
            }
        }
        for victims in batches.into_values() {
            let uids: Vec<Uuid> = victims.pods.iter().map(|victim| victim.uid).collect();
            self.actions.start(&uids, victims.stop(self.bridge.api.clone()));
        }
    }

    /// Whether the workload runs, and none of its pods keeps its room.
    fn is_evicted_whole(&self, workload: Uuid) -> bool {
        self.view.state_of(workload) == State::Running
            && self.view.live_members(workload).all(|pod| self.cache.placed(&pod).is_none())
    }

    /// A suspended workload's controller gets some time to delete the pod itself.
    fn awaits_controller(&self, workload: Uuid, pod: Uuid) -> bool {
        self.view
            .workloads
            .by_uid
            .get(&workload)
            .is_some_and(|workload| workload.description.is_suspended)
            && self.actions.by_pod[&pod].started_at.elapsed() < self.bridge.settings.bind_deadline
    }

    fn victim(&self, uid: Uuid, pod: &Pod, workload: Option<Uuid>) -> Victim {
        let job = pod.owner.as_ref().and_then(|owner| self.view.owners.object(owner.uid));
        Victim {
            uid,
            name: pod.name.clone(),
            path: POD.path(&pod.namespace, &pod.name),
            workload,
            is_tracked_by_job: pod.has_job_finalizer && !job.is_some_and(counts_evictions),
        }
    }

    fn take_back_placement(&mut self, uid: Uuid) {
        let pod = &self.view.pods[&uid];
        let allocation = &self.cache.allocations[&uid];
        let attempt = allocation.attempt;
        if pod.is_placeholder {
            self.actions.ledger_writes.voided_binds.push((uid, attempt));
            return;
        }
        let message = format!(
            "its placement {} on node {} was taken back: {}",
            attempt + 1,
            allocation.node,
            allocation.message.as_deref().unwrap_or_default()
        );
        let void_bind = pod.void_bind(uid, &message);
        let claims = self.claims_to_undo(uid);
        self.writer.record_warning(pod.reference(uid), "FailedScheduling", message);
        let api = self.bridge.api.clone();
        self.actions.start_one(uid, async move {
            release_all(&api, uid, claims, Some(void_bind)).await?;
            Ok(ActionResult::BindVoided { attempt })
        });
    }

    fn eviction_message(&self, uid: Uuid) -> String {
        let allocation = &self.cache.allocations[&uid];
        let preemptor = allocation
            .preemptor
            .as_ref()
            .map(|name| format!(" for pod {name}"))
            .unwrap_or_default();
        format!("evicted{preemptor}: {}", allocation.message.as_deref().unwrap_or_default())
    }

    /// A workload outlives its pods, so it gets the Event of its first pod too.
    pub(super) fn record_eviction(&mut self, uid: Uuid) {
        let Some((pod, allocation)) =
            self.view.pods.get(&uid).zip(self.cache.allocations.get(&uid))
        else {
            return;
        };
        let message = self.eviction_message(uid);
        let reason = allocation.cause.as_deref().unwrap_or("Evicted");
        let workload = pod.member_of().map(|member_of| member_of.workload);
        let is_evicted = |pod: &Uuid| {
            self.cache.allocations.get(pod).is_some_and(|allocation| allocation.cause.is_some())
        };
        if let Some(workload) = workload
            .filter(|workload| self.view.live_members(*workload).find(is_evicted) == Some(uid))
            && let Some(found) = self.view.workloads.by_uid.get(&workload)
        {
            self.writer.record_warning(found.reference(workload), reason, message.clone());
        }
        self.writer.record_warning(pod.reference(uid), reason, message);
    }

    pub(super) fn expire_eviction_refusals(&mut self) {
        for (uid, pod) in &mut self.view.pods {
            if pod.eviction_refused_at.take_if(|at| at.elapsed() > REFUSAL_TTL).is_some() {
                self.view.changed.pods.insert(*uid);
            }
        }
    }
}
