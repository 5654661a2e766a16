//! The calls that stop a running pod: the Eviction API, or the suspension of the pod's workload.

use std::collections::BTreeMap;

use berth_kube::{Api, ApiError, Call};
use berth_model::HashSet;
use k8s_openapi::api::policy::v1::Eviction;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions};
use serde_json::json;
use uuid::Uuid;

use crate::annotations::JOB_TRACKING_FINALIZER;
use crate::metrics::METRICS;
use crate::pod_actions::ActionResult;

pub struct Victim {
    pub uid: Uuid,
    pub name: String,
    pub path: String,
    /// The workload that is suspended to stop the pod.
    pub workload: Option<Uuid>,
    /// The pod's Job would count the eviction as a failure, unless the pod loses its finalizer.
    pub is_tracked_by_job: bool,
}

/// Pods that are stopped together, or not at all.
#[derive(Default)]
pub struct Victims {
    pub pods: Vec<Victim>,
    /// The call that suspends each of the pods' workloads.
    pub suspensions: BTreeMap<Uuid, Call>,
    /// A refusal calls a preemption off. Any other eviction is tried again.
    pub is_preemption: bool,
}

impl Victim {
    async fn send_eviction(&self, api: &Api, is_dry_run: bool) -> Result<(), ApiError> {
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
        match api.send_once(&Call::create(format!("{}/eviction", self.path), eviction)).await {
            Ok(_) | Err(ApiError { code: 404, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The Job controller removes the finalizer in the same way before it deletes a pod.
    async fn evict(&self, api: &Api) -> Result<(), ApiError> {
        let finalizers = |directive: &str| {
            let metadata = json!({"uid": self.uid, directive: [JOB_TRACKING_FINALIZER]});
            Call::strategic_merge(self.path.clone(), json!({"metadata": metadata}))
        };
        let is_untracked = self.is_tracked_by_job
            && match api.send(&finalizers("$deleteFromPrimitiveList/finalizers")).await {
                Ok(_) => true,
                Err(ApiError { code: 403 | 404, .. }) => false,
                Err(error) => return Err(error),
            };
        let result = self.send_eviction(api, false).await;
        if is_untracked && result.is_err() {
            api.send(&finalizers("finalizers")).await.ok();
        }
        result
    }
}

impl Victims {
    /// No pod is stopped until a dry run of each one's eviction has passed, so a suspension respects
    /// disruption budgets too. An error stops the rest.
    pub async fn stop(mut self, api: Api) -> Vec<(Uuid, ActionResult)> {
        for victim in &self.pods {
            if let Err(error) = victim.send_eviction(&api, true).await {
                return self.results_of_error(&self.pods, victim, &error);
            }
        }
        let mut patched = Vec::new();
        let mut suspended = HashSet::default();
        let mut results = Vec::new();
        for (position, victim) in self.pods.iter().enumerate() {
            if let Some((workload, call)) =
                victim.workload.and_then(|uid| self.suspensions.remove_entry(&uid))
            {
                match api.send(&call).await {
                    Ok(object) => {
                        patched.push((workload, ActionResult::Patched(object)));
                        suspended.insert(workload);
                    }
                    Err(error) if error.is_transient() || error.code == 409 => {
                        results.extend(self.results_of_error(
                            &self.pods[position..],
                            victim,
                            &error,
                        ));
                        break;
                    }
                    Err(error) => {
                        METRICS.count_failed_call("workload");
                        tracing::warn!(
                            pod = victim.name,
                            "its workload cannot be suspended, so it is evicted: {error}"
                        );
                    }
                }
            }
            let is_suspended =
                victim.workload.is_some_and(|workload| suspended.contains(&workload));
            if !is_suspended && let Err(error) = victim.evict(&api).await {
                results.extend(self.results_of_error(&self.pods[position..], victim, &error));
                break;
            }
            results.push((victim.uid, ActionResult::Evicted));
        }
        results.extend(patched);
        results
    }

    fn results_of_error(
        &self,
        remaining: &[Victim],
        failed: &Victim,
        error: &ApiError,
    ) -> Vec<(Uuid, ActionResult)> {
        let is_called_off = self.is_preemption && !error.is_transient() && error.code != 409;
        if is_called_off {
            tracing::info!(pod = failed.name, "a preemption is called off: {error}");
        }
        let result = |victim: &Victim| match (is_called_off, victim.uid == failed.uid) {
            (true, was_refused) => ActionResult::EvictionCancelled { was_refused },
            (false, true) => ActionResult::Failed(error.clone()),
            (false, false) => ActionResult::RetryLater,
        };
        remaining.iter().map(|victim| (victim.uid, result(victim))).collect()
    }
}
