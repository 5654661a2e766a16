//! The network of a pod's containers.

use std::path::Path;

use anyhow::Context;
use berth_model::cards::ContainerRole;
use berth_model::error::FieldError;
use berth_model::run::DesiredRun;
use berth_settings::AgentSettings;
use bollard::models::NetworkCreateRequest;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::host::docker;
use crate::host::loopback::{self, LoopbackFilter};

const HOST: &str = "host";
const BRIDGE: &str = "berth-pods";
/// For a pod that no token submitted.
const NO_UID: u32 = 65_534;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    /// The name of a Docker network.
    pub name: String,
    #[serde(rename = "guard")]
    pub loopback_filter: Option<LoopbackFilter>,
    /// Why the pod is on the host network with no loopback filter.
    #[serde(rename = "unguarded")]
    pub unfiltered_reason: Option<String>,
}

/// A gang's members call each other on ports that nobody declares, and a pod's containers share
/// `localhost`. Neither works on a bridge network.
fn needs_host_network(desired: &DesiredRun, spec: &PodSpec) -> bool {
    let containers = || berth_manifest::containers(spec);
    let concurrent_containers =
        containers().filter(|(.., role)| *role != ContainerRole::Init).count();
    let mut ports = containers().flat_map(|(_, container, _)| container.ports.iter().flatten());
    desired.gang.is_some()
        || concurrent_containers > 1
        || spec.host_network == Some(true)
        || ports.any(|port| port.host_port.is_some_and(|number| number > 0))
}

/// Berth has a bridge apart, since on Docker's default bridge any container could call any other.
async fn ensure_bridge(docker_socket: &Path) -> anyhow::Result<()> {
    let docker = docker::connect(docker_socket).await?;
    static MAKING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _making = MAKING.lock().await;
    let exists = async || docker.inspect_network(BRIDGE, None).await.is_ok();
    if exists().await {
        return Ok(());
    }
    // The interface has a fixed name, so of two agents that create the bridge at once, one fails.
    let options = [("enable_icc", "false"), ("name", BRIDGE)]
        .map(|(name, value)| (format!("com.docker.network.bridge.{name}"), value.to_owned()));
    let request = NetworkCreateRequest {
        name: BRIDGE.into(),
        options: Some(options.into()),
        ..Default::default()
    };
    match docker.create_network(request).await {
        Err(error) if !exists().await => Err(error.into()),
        _ => Ok(()),
    }
}

impl Network {
    pub fn is_host(&self) -> bool {
        self.name == HOST
    }

    /// Chooses the network of a pod with images, and sets up its bridge or its loopback filter.
    pub async fn prepare(
        settings: &AgentSettings,
        desired: &DesiredRun,
        spec: &PodSpec,
    ) -> Result<Self, FieldError> {
        let named = |name: &str| Self { name: name.to_owned(), ..Self::default() };
        match &settings.container_network {
            Some(name) => return Ok(named(name)),
            None if !needs_host_network(desired, spec) => {
                ensure_bridge(&settings.docker_socket).await.map_err(|error| {
                    let cause = format!("making Docker's network {BRIDGE}: {error:#}; the agent's setting container_network names another");
                    FieldError::new("spec", cause)
                })?;
                return Ok(named(BRIDGE));
            }
            None => {}
        }
        let uid = desired.submitter.as_ref().map_or(NO_UID, |submitter| submitter.uid);
        let loopback_filter = loopback::install(uid, &settings.docker_socket).await;
        match loopback_filter.context("it cannot be kept from the node's loopback services") {
            Ok(loopback_filter) => {
                Ok(Self { loopback_filter: Some(loopback_filter), ..named(HOST) })
            }
            Err(error) if desired.is_trusted() => {
                Ok(Self { unfiltered_reason: Some(format!("{error:#}")), ..named(HOST) })
            }
            Err(error) => Err(FieldError::new(
                "spec.hostNetwork",
                format!(
                    "the pod needs the node's network, and {error:#}; the agent's setting container_network = \"host\" allows that"
                ),
            )),
        }
    }
}
