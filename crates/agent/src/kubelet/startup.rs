//! Whether the agent is to serve this node's cards. A kubelet keeps only the last plugin to register
//! for a resource, so the agent waits for as long as a vendor's plugin is there. Beside a DRA driver,
//! it would give out the same cards a second time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use berth_manifest::{items, text};
use serde_json::Value;

use super::plugins::PLUGIN_DIR;
use super::{KubeletAgent, Stage, api};
use crate::gpus::driver;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A vendor's plugin that is only restarting is back within this time.
const VENDOR_GONE_AFTER: Duration = Duration::from_secs(15);
const VENDOR_IDLE_MAX: Duration = Duration::from_secs(30);
/// A container is given the driver's files only when it starts, so an agent that lacks them restarts.
const DRIVER_WAIT_MAX: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum VendorsPod {
    /// NVIDIA's or GKE's, perhaps still waiting for its driver.
    DevicePlugin,
    /// NVIDIA's, unless it serves only ComputeDomains.
    DraDriver,
}

/// The pod that gives out the node's cards. A tenant's pod cannot mount the kubelet's
/// folders.
fn find_vendors_pod(pods: &Value) -> Option<(VendorsPod, &Value)> {
    let kind_of = |pod: &Value| {
        let name = text(&pod["metadata"]["name"]);
        let mounts = |dir: &str| {
            let mut paths = items(&pod["spec"]["volumes"]).iter().map(|it| &it["hostPath"]["path"]);
            paths.any(|path| text(path).trim_end_matches('/').ends_with(dir))
        };
        let runs = |program: &str| {
            let containers = items(&pod["spec"]["containers"]).iter();
            let mut words =
                containers.flat_map(|it| [items(&it["command"]), items(&it["args"])]).flatten();
            words.any(|word| text(word).contains(program))
        };
        if ["Succeeded", "Failed"].contains(&text(&pod["status"]["phase"])) {
            None
        } else if name.contains("nvidia") && name.contains("device-plugin") && mounts(PLUGIN_DIR) {
            Some(VendorsPod::DevicePlugin)
        } else if runs("gpu-kubelet-plugin") && mounts("plugins_registry") {
            Some(VendorsPod::DraDriver)
        } else {
            None
        }
    };
    let found = items(&pods["items"]).iter().filter_map(|pod| Some((kind_of(pod)?, pod)));
    found.min_by_key(|(kind, _)| *kind)
}

enum VendorsPlugin {
    Serving,
    DraDriver,
    /// Its pod is here, by this name, but the kubelet has no healthy card.
    Idle {
        pod: String,
        is_running: bool,
    },
}

impl KubeletAgent {
    /// Call this only while the agent's own plugins are not registered.
    async fn vendors_plugin(self: &Arc<Self>) -> Result<Option<VendorsPlugin>, String> {
        if api::has_healthy_cards(&self.kubelet_dir).await? {
            return Ok(Some(VendorsPlugin::Serving));
        }
        let pods = self.kubelets_pods().await?;
        Ok(find_vendors_pod(&pods).map(|(kind, pod)| match kind {
            VendorsPod::DevicePlugin => VendorsPlugin::Idle {
                pod: text(&pod["metadata"]["name"]).to_owned(),
                is_running: pod["status"]["phase"] == "Running",
            },
            VendorsPod::DraDriver => VendorsPlugin::DraDriver,
        }))
    }

    /// Returns once the node has cards that no other plugin serves.
    pub(super) async fn wait_for_cards(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut last_reason = String::new();
        let mut vendor_seen_at: Option<Instant> = None;
        let mut idle_since: Option<Instant> = None;
        let mut driver_missing_since = None;
        loop {
            let cards_on_bus = driver::cards_on_bus(&self.settings.host_root);
            let has_work =
                self.has_cards() || (cards_on_bus > 0 && self.gpus.latest().devices.is_empty());
            let vendor = if has_work { self.vendors_plugin().await } else { Ok(None) };
            if matches!(vendor, Ok(Some(_))) {
                vendor_seen_at = Some(Instant::now());
            }
            let is_idle = matches!(vendor, Ok(Some(VendorsPlugin::Idle { is_running: true, .. })));
            idle_since = is_idle.then(|| idle_since.unwrap_or_else(Instant::now));
            let (reason, missing) = match vendor {
                Err(why) => (format!("waiting for the kubelet: {why}"), Some("Kubelet")),
                Ok(Some(VendorsPlugin::Serving)) => {
                    ("another device plugin serves this node's cards, so the agent leaves them alone".into(), None)
                }
                Ok(Some(VendorsPlugin::DraDriver)) => {
                    ("NVIDIA's DRA driver serves this node's cards, so the agent leaves them alone".into(), None)
                }
                // A plugin that was once displaced does not register again by itself.
                Ok(Some(VendorsPlugin::Idle { pod, .. })) if idle_since.is_some_and(|at| at.elapsed() > VENDOR_IDLE_MAX) => {
                    let reason = format!("the pod {pod} runs, but offers no card; restart it, or remove it to have the agent serve the cards");
                    (reason, Some("The vendor's device plugin"))
                }
                Ok(Some(VendorsPlugin::Idle { pod, .. })) => {
                    (format!("the pod {pod} is to serve this node's cards, so the agent leaves them alone"), None)
                }
                Ok(None) if vendor_seen_at.is_some_and(|at| at.elapsed() < VENDOR_GONE_AFTER) => {
                    ("waiting to see whether the other device plugin returns".into(), None)
                }
                // The kubelet would keep an answer that lacks the driver for the pod's whole life.
                Ok(None) if self.has_cards() && driver::is_operator_preparing(&self.settings.host_root) => {
                    ("waiting for the GPU Operator to set up its container toolkit".into(), Some("NVIDIA's container toolkit"))
                }
                Ok(None) if self.has_cards() => return Ok(()),
                Ok(None) if has_work => {
                    let reason = format!(
                        "this node has {cards_on_bus} NVIDIA PCI devices, but NVML cannot be loaded; install the driver, or set the agent's runtimeClassName"
                    );
                    if driver_missing_since.get_or_insert_with(Instant::now).elapsed()
                        > DRIVER_WAIT_MAX
                    {
                        bail!(reason);
                    }
                    (reason, Some("NVIDIA's driver"))
                }
                Ok(None) => ("this node shows no NVIDIA GPU, so it is left as it is".into(), None),
            };
            *self.stage.lock() = Stage::Waiting { missing };
            if reason != last_reason {
                match missing {
                    Some(_) => tracing::warn!("{reason}"),
                    None => tracing::info!("{reason}"),
                }
                last_reason = reason;
            }
            tokio::time::sleep(if missing.is_some() { POLL_INTERVAL } else { IDLE_POLL_INTERVAL })
                .await;
        }
    }

    /// Returns once the node has a vendor's pod, or once it has none.
    pub(super) async fn wait_for_vendors_pod(
        self: &Arc<Self>,
        is_present: bool,
    ) -> Option<VendorsPod> {
        loop {
            tokio::time::sleep(IDLE_POLL_INTERVAL).await;
            let Ok(pods) = self.kubelets_pods().await else { continue };
            let found = find_vendors_pod(&pods).map(|(kind, _)| kind);
            if found.is_some() == is_present {
                return found;
            }
        }
    }
}
