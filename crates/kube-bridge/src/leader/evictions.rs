//! Evicts pods through the Eviction API, which respects disruption budgets.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_kube::{Api, ApiError, Call};
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions};
use uuid::Uuid;

use super::Leader;
use super::reports::mark_unscheduled;
use crate::pod_actions::ActionResult;

/// A pod that Kubernetes would not evict is not chosen as a victim for this long.
const REFUSAL_TTL: Duration = Duration::from_secs(60);

struct Victim {
    uid: Uuid,
    name: String,
    path: String,
}

impl Victim {
    async fn evict(&self, api: &Api, is_dry_run: bool) -> Result<(), ApiError> {
        let eviction = Eviction {
            metadata: ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() },
            delete_options: Some(DeleteOptions {
                preconditions: Some(Preconditions {
                    uid: Some(self.uid.to_string()),
                    resource_version: None,
                }),
                dry_run: Some(if is_dry_run { vec!["All".into()] } else { Vec::new() }),
                ..DeleteOptions::default()
            }),
        };
        match api.send_once(&Call::create(self.path.clone(), eviction)).await {
            Ok(_) | Err(ApiError { code: 404, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Evicts one preemptor's victims, but only after a dry run of each has passed. An error stops the rest.
async fn preempt(api: Api, victims: Vec<Victim>) -> Vec<(Uuid, ActionResult)> {
    let mut results = Vec::new();
    for is_dry_run in [true, false] {
        for victim in &victims {
            if let Err(error) = victim.evict(&api, is_dry_run).await {
                let is_refusal = !error.is_transient() && error.code != 409;
                if is_refusal {
                    tracing::info!(pod = victim.name, "a preemption is called off: {error}");
                }
                for remaining in &victims[results.len()..] {
                    let result = if is_refusal {
                        ActionResult::EvictionCancelled { was_refused: remaining.uid == victim.uid }
                    } else {
                        ActionResult::RetryLater
                    };
                    results.push((remaining.uid, result));
                }
                return results;
            }
            if !is_dry_run {
                results.push((victim.uid, ActionResult::Evicted));
            }
        }
    }
    results
}

impl Leader<'_> {
    pub(super) fn evict(&mut self, pods: Vec<Uuid>) {
        let mut by_preemptor = BTreeMap::<String, Vec<Victim>>::new();
        for uid in pods {
            let pod = &self.view.pods[&uid];
            let allocation = &self.cache.allocations[&uid];
            let api = self.bridge.api.clone();
            let victim = Victim { uid, name: pod.name.clone(), path: pod.path("eviction") };
            if !pod.is_ours {
                self.actions.ledger_writes.cancelled_evictions.push(uid);
            } else if pod.node.is_none() {
                let attempt = allocation.attempt;
                let message = format!(
                    "its placement {} on node {} was taken back: {}",
                    attempt + 1,
                    allocation.node,
                    allocation.message.as_deref().unwrap_or_default()
                );
                // This write changes the pod's version, so a bind still in flight will fail.
                let void_bind = mark_unscheduled(uid, pod, "Returned", &message);
                self.writer.record_warning(pod.reference(uid), "FailedScheduling", message);
                self.actions.start_one(uid, async move {
                    api.send(&void_bind).await.map(|_| ActionResult::BindVoided { attempt })
                });
            } else if let Some(preemptor) = &allocation.preemptor {
                by_preemptor.entry(preemptor.clone()).or_default().push(victim);
            } else {
                self.actions.start_one(uid, async move {
                    victim.evict(&api, false).await.map(|()| ActionResult::Evicted)
                });
            }
        }
        for victims in by_preemptor.into_values() {
            let uids: Vec<Uuid> = victims.iter().map(|victim| victim.uid).collect();
            self.actions.start(&uids, preempt(self.bridge.api.clone(), victims));
        }
    }

    pub(super) fn record_eviction(&mut self, uid: Uuid) {
        let Some((pod, allocation)) =
            self.view.pods.get(&uid).zip(self.cache.allocations.get(&uid))
        else {
            return;
        };
        let preemptor = allocation
            .preemptor
            .as_ref()
            .map(|name| format!(" for pod {name}"))
            .unwrap_or_default();
        let message =
            format!("evicted{preemptor}: {}", allocation.message.as_deref().unwrap_or_default());
        let reason = allocation.cause.as_deref().unwrap_or("Evicted");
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
