//! The kubelet's lists of the node's pods and devices.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use berth_devices::pb::resources::PodResources;
use berth_settings::AgentSettings;
use serde_json::Value;

const LIST_TIMEOUT: Duration = Duration::from_secs(5);
const POD_LIST_BYTES: u64 = 256 << 20;

/// The pods that the kubelet has admitted or is admitting, with their devices.
pub async fn pod_resources(kubelet_dir: &Path) -> Result<Vec<PodResources>, String> {
    berth_devices::list_pod_resources(&pod_resources_socket(kubelet_dir)).await
}

/// Whether some plugin offers the kubelet a healthy card.
pub async fn has_healthy_cards(kubelet_dir: &Path) -> Result<bool, String> {
    let all = berth_devices::list_allocatable_devices(&pod_resources_socket(kubelet_dir)).await?;
    Ok(all.iter().any(|devices| devices.resource_name == berth_model::names::GPU))
}

fn pod_resources_socket(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("pod-resources").join(berth_devices::SOCKET)
}

/// The manifests of all the kubelet's pods. The call blocks. A kubelet's certificate is usually
/// self-signed, so the certificate is not checked.
pub fn pods(settings: &AgentSettings) -> anyhow::Result<Value> {
    let file = &settings.kubelet_token_file;
    let token = std::fs::read_to_string(file)
        .with_context(|| format!("kubelet_token_file: reading {}", file.display()))?;
    let tls = ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(berth_runtime::tls::provider());
    let config = ureq::Agent::config_builder().tls_config(tls.disable_verification(true).build());
    let client: ureq::Agent =
        config.proxy(None).max_redirects(0).timeout_global(Some(LIST_TIMEOUT)).build().into();
    let url = format!("{}/pods", settings.kubelet_url.trim_end_matches('/'));
    let response =
        client.get(&url).header("authorization", berth_runtime::http::bearer(&token)?).call();
    let body = response.with_context(|| format!("reading {url}"))?.into_body();
    Ok(serde_json::from_slice(&body.into_with_config().limit(POD_LIST_BYTES).read_to_vec()?)?)
}
