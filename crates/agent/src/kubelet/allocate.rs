//! Which container an Allocate is for, which the kubelet does not say.
//!
//! The kubelet admits one pod at a time, container by container. That pod is already in the kubelet's
//! pod-resources list, and the pods behind it are not. So the caller is the one listed pod that has
//! not started and has had fewer calls than it has containers that ask. No API promises this, so an
//! ambiguous call is refused.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use berth_devices::pb::plugin::ContainerAllocateResponse;
use berth_manifest::{containers_of, items, text};
use berth_model::names;
use berth_model::node_info::DeviceInfo;
use berth_model::run::{DesiredRun, DesiredState, RunOptions};
use serde_json::Value;

use super::{KubeletAgent, api, injection};
use crate::overcommit::overcommitted_card;
use crate::run_spec::env::{CUDA_VISIBLE_DEVICES, NVIDIA_VISIBLE_DEVICES, share_env};
use crate::run_spec::visible_ordinals;
use crate::store;

/// How long a call waits for its pod to appear in the desired state. The kubelet admits no other pod
/// meanwhile.
const DESIRED_RUN_TIMEOUT: Duration = Duration::from_secs(15);

/// Only the ledger says which cards a pod has, since anyone can write an annotation. The ledger
/// records a prebound pod even if the pod does not fit, but such a pod must not start.
fn allocated_run(
    desired: &DesiredState,
    uid: &str,
    cards: &[DeviceInfo],
) -> Option<Result<DesiredRun, String>> {
    let index = desired.runs.iter().position(|run| run.id.pod.0.to_string() == uid)?;
    let earlier = &desired.runs[..index];
    let run = &desired.runs[index];
    Some(match overcommitted_card(run, earlier.iter(), cards) {
        Some(_) => {
            Err("too few cards are free: other pods have the rest, or shares of them".into())
        }
        None => Ok(run.clone()),
    })
}

fn is_privileged(pod: &Value, container: &str) -> bool {
    containers_of(pod)
        .any(|other| other["name"] == container && other["securityContext"]["privileged"] == true)
}

impl KubeletAgent {
    pub(super) async fn allocate(
        self: Arc<Self>,
        resource: &'static str,
    ) -> Result<ContainerAllocateResponse, String> {
        let options = self
            .options_of_next_container(resource)
            .await
            .inspect_err(|why| tracing::warn!("a container was refused {resource}: {why}"))?;
        Ok(injection::response(options))
    }

    async fn options_of_next_container(
        self: &Arc<Self>,
        resource: &str,
    ) -> Result<RunOptions, String> {
        let mut served = self.served.lock().await;
        let list_pods = || async {
            Ok::<_, String>((
                self.kubelets_pods().await?,
                api::pod_resources(&self.kubelet_dir).await?,
            ))
        };
        // A refusal fails the pod for good, and a kubelet that is starting may not answer yet.
        let (pods, listed) = list_pods
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(20))
            .await?;
        let pods = items(&pods["items"]);
        let is_being_admitted = |pod: &&Value| {
            let metadata = &pod["metadata"];
            let status = &pod["status"];
            ["", "Pending"].contains(&text(&status["phase"]))
                && items(&status["containerStatuses"]).is_empty()
                && listed.iter().any(|entry| {
                    metadata["namespace"] == entry.namespace.as_str()
                        && metadata["name"] == entry.name.as_str()
                })
        };
        let candidates: Vec<_> = pods
            .iter()
            .filter(is_being_admitted)
            .filter_map(|pod| Some((pod, served.next_container(pod, resource)?)))
            .collect();
        let [(pod, container)] = candidates[..] else {
            return Err(format!(
                "Berth cannot tell which pod the kubelet is allocating for: {} pods match",
                candidates.len()
            ));
        };

        served.retain(pods);
        served.count_call(pod, resource);
        store::write(&self.state_dir, &*served).map_err(|error| format!("{error:#}"))?;

        let run = self.run_of(pod).await?;
        self.options(&run, container, is_privileged(pod, container))
    }

    fn options(
        &self,
        run: &DesiredRun,
        container: &str,
        is_privileged: bool,
    ) -> Result<RunOptions, String> {
        let mut cards = run.cards.clone();
        cards.retain(|card| card.container == container && card.resource == names::GPU);
        let sample = self.gpus.latest();
        let preallocated_cards = self.preallocated_cards.lock().clone();
        let is_usable = |id: &str| {
            !preallocated_cards.contains(id) && sample.cards().iter().any(|card| card.id == id)
        };
        if let Some(card) = cards.iter().find(|card| !is_usable(&card.id)) {
            return Err(format!("this node has no card {:?} to give", card.id));
        }
        let smallest_share = cards
            .iter()
            .min_by_key(|card| card.memory_mib)
            .ok_or("Berth has given this container no card")?;
        let ids: Vec<String> = cards.iter().map(|card| card.id.clone()).collect();
        // Only a privileged container is shown the cards of others.
        let for_cuda = if is_privileged { ids.join(",") } else { visible_ordinals(ids.len()) };
        let variables = [(NVIDIA_VISIBLE_DEVICES, ids.join(",")), (CUDA_VISIBLE_DEVICES, for_cuda)]
            .into_iter()
            .chain(share_env(smallest_share));
        let mut options = RunOptions {
            envs: variables.map(|(name, value)| (name.to_owned(), value)).collect(),
            ..RunOptions::default()
        };
        let describe = |error| format!("{error:#}");
        self.inject(&ids, &mut options).map_err(describe)?;
        let cap = self.caps.install(run, container, None).map_err(describe)?;
        options.mounts.extend(cap.iter().flat_map(|cap| cap.mounts()));
        Ok(options)
    }

    async fn run_of(&self, pod: &Value) -> Result<DesiredRun, String> {
        let mut desired = self.desired.subscribe();
        let mut found = None;
        let recorded = desired.wait_for(|desired| {
            found =
                allocated_run(desired, text(&pod["metadata"]["uid"]), self.gpus.latest().cards());
            found.is_some()
        });
        let _ = tokio::time::timeout(DESIRED_RUN_TIMEOUT, recorded).await;
        found.unwrap_or(Err(
            "Berth has not heard of this pod, so it cannot tell which cards are free".into(),
        ))
    }
}
