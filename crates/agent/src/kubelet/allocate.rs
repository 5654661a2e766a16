//! Which container an Allocate is for, which the kubelet does not say.
//!
//! It admits one pod at a time, container by container. That pod is already in its pod-resources
//! list, and those behind it are not. So it is the one listed pod that has not started and has had
//! fewer calls than it has containers that ask. No API promises this, so any doubt is a refusal.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use backon::{ConstantBuilder, Retryable};
use berth_devices::pb::plugin::ContainerAllocateResponse;
use berth_devices::pb::resources::PodResources;
use berth_manifest::{items, text};
use berth_model::node_info::DeviceInfo;
use berth_model::run::DesiredState;
use berth_model::placement::Grant;
use berth_model::names;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::KubeletAgent;
use crate::overbooking::overbooked_card;
use crate::plan::variables::{CUDA, NVIDIA, share_variables};
use crate::store;

const LIST_WITHIN: Duration = Duration::from_secs(5);
/// The kubelet admits no other pod meanwhile.
const ORDER_WITHIN: Duration = Duration::from_secs(15);
const POD_LIST_BYTES: u64 = 256 << 20;

/// By UID, each pod's `NAMESPACE/NAME`, and how many calls it has had for each resource.
#[derive(Default, Serialize, Deserialize)]
pub struct Served(BTreeMap<String, (String, BTreeMap<String, usize>)>);

impl store::Stored for Served {
    const FILE: &str = "served";
    const IS_DURABLE: bool = true;
}

impl Served {
    pub fn has(&self, namespace: &str, name: &str) -> bool {
        self.0.values().any(|(own, _)| own.split_once('/') == Some((namespace, name)))
    }

    fn next_container<'p>(&self, pod: &'p Value, resource: &str) -> Option<&'p str> {
        let calls =
            self.0.get(text(&pod["metadata"]["uid"])).and_then(|(_, calls)| calls.get(resource));
        let containers =
            ["initContainers", "containers"].into_iter().flat_map(|list| items(&pod["spec"][list]));
        let mut asking = containers.filter(|own| {
            own["resources"]["limits"][resource].as_str().is_some_and(|amount| amount != "0")
        });
        asking.nth(calls.copied().unwrap_or(0)).map(|own| text(&own["name"]))
    }
}

/// The ledger's last orders, without their pods, for an agent that starts while the gateway is away.
#[derive(Serialize, Deserialize)]
pub struct Booked(pub DesiredState);

impl store::Stored for Booked {
    const FILE: &str = "booked";
    const IS_DURABLE: bool = true;
}

/// Only the ledger says which cards a pod has, since anyone can write an annotation. It records a pod
/// that arrives with its node even if that does not fit, but the pod must not then start.
fn booked_cards(
    orders: &DesiredState,
    uid: &str,
    cards: &[DeviceInfo],
) -> Option<Result<Vec<Grant>, String>> {
    let at = orders.runs.iter().position(|run| run.id.pod.0.to_string() == uid)?;
    let earlier = &orders.runs[..at];
    let order = &orders.runs[at];
    Some(match overbooked_card(order, earlier.iter(), cards) {
        Some(_) => {
            Err("too few cards are free: other pods have the rest, or shares of them".into())
        }
        None => Ok(order.cards.clone()),
    })
}

impl KubeletAgent {
    pub(super) async fn listed(&self) -> Result<Vec<PodResources>, String> {
        berth_devices::list_pod_resources(
            &self.kubelet_dir.join("pod-resources").join(berth_devices::SOCKET),
        )
        .await
    }

    /// A kubelet's certificate is usually signed by nobody, so it is not checked.
    fn pods(&self) -> anyhow::Result<Value> {
        let file = &self.settings.kubelet_token_file;
        let token = std::fs::read_to_string(file)
            .with_context(|| format!("kubelet_token_file: reading {}", file.display()))?;
        let tls = ureq::tls::TlsConfig::builder()
            .unversioned_rustls_crypto_provider(berth_runtime::tls::provider());
        let config =
            ureq::Agent::config_builder().tls_config(tls.disable_verification(true).build());
        let client: ureq::Agent =
            config.proxy(None).max_redirects(0).timeout_global(Some(LIST_WITHIN)).build().into();
        let url = format!("{}/pods", self.settings.kubelet_url.trim_end_matches('/'));
        let answer =
            client.get(&url).header("authorization", berth_runtime::http::bearer(&token)?).call();
        let body = answer.with_context(|| format!("reading {url}"))?.into_body();
        Ok(serde_json::from_slice(&body.into_with_config().limit(POD_LIST_BYTES).read_to_vec()?)?)
    }

    pub(super) async fn allocate(
        self: Arc<Self>,
        resource: &'static str,
    ) -> Result<ContainerAllocateResponse, String> {
        let envs = self
            .variables_of_next(resource)
            .await
            .inspect_err(|why| tracing::warn!("a container was refused {resource}: {why}"))?;
        Ok(ContainerAllocateResponse { envs, ..Default::default() })
    }

    async fn variables_of_next(
        self: &Arc<Self>,
        resource: &str,
    ) -> Result<BTreeMap<String, String>, String> {
        let mut served = self.served.lock().await;
        let look = || async {
            let agent = self.clone();
            let pods = tokio::task::spawn_blocking(move || agent.pods())
                .await
                .map_err(|error| error.to_string())?;
            Ok::<_, String>((
                pods.map_err(|error| berth_runtime::describe(&*error))?,
                self.listed().await?,
            ))
        };
        // A refusal fails the pod for good, and a kubelet that is starting may not answer yet.
        let (pods, listed) = look
            .retry(ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(20))
            .await?;
        let pods = items(&pods["items"]);
        let is_being_admitted = |pod: &&Value| {
            let (metadata, status) = (&pod["metadata"], &pod["status"]);
            ["", "Pending"].contains(&text(&status["phase"]))
                && items(&status["containerStatuses"]).is_empty()
                && listed.iter().any(|own| {
                    metadata["namespace"] == own.namespace.as_str()
                        && metadata["name"] == own.name.as_str()
                })
        };
        let candidates: Vec<_> = pods
            .iter()
            .filter(is_being_admitted)
            .filter_map(|pod| Some((pod, served.next_container(pod, resource)?)))
            .collect();
        let [(pod, container)] = candidates[..] else {
            return Err(format!(
                "Berth cannot tell whose call this is: {} pods could be making it",
                candidates.len()
            ));
        };

        let metadata = &pod["metadata"];
        let name = format!("{}/{}", text(&metadata["namespace"]), text(&metadata["name"]));
        served.0.retain(|uid, _| pods.iter().any(|pod| pod["metadata"]["uid"] == uid.as_str()));
        let (_, calls) =
            served.0.entry(text(&metadata["uid"]).to_owned()).or_insert((name, BTreeMap::new()));
        *calls.entry(resource.to_owned()).or_default() += 1;
        store::write(&self.state_dir, &*served).map_err(|error| format!("{error:#}"))?;

        let mut cards = self.cards_of(pod).await?;
        cards.retain(|card| card.container == container && card.resource == names::GPU);
        let survey = self.gpus.latest();
        let inherited = self.inherited.lock().clone();
        let is_usable =
            |id: &str| !inherited.contains(id) && survey.cards().iter().any(|own| own.id == id);
        if let Some(card) = cards.iter().find(|card| !is_usable(&card.id)) {
            return Err(format!("this node has no card {:?} to give", card.id));
        }
        let least = cards
            .iter()
            .min_by_key(|card| card.memory_mib)
            .ok_or("Berth has given this container no card")?;
        let ids = cards.iter().map(|card| card.id.as_str()).collect::<Vec<_>>().join(",");
        let variables =
            [(NVIDIA, ids.clone()), (CUDA, ids)].into_iter().chain(share_variables(least));
        Ok(variables.map(|(name, value)| (name.to_owned(), value)).collect())
    }

    async fn cards_of(&self, pod: &Value) -> Result<Vec<Grant>, String> {
        let (mut orders, mut found) = (self.orders.subscribe(), None);
        let recorded = orders.wait_for(|orders| {
            found = booked_cards(orders, text(&pod["metadata"]["uid"]), self.gpus.latest().cards());
            found.is_some()
        });
        drop(tokio::time::timeout(ORDER_WITHIN, recorded).await);
        found.unwrap_or(Err(
            "Berth has not heard of this pod, so it cannot tell which cards are free".into(),
        ))
    }
}
