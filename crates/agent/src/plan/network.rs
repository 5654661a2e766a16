//! The network of a pod's containers.

use std::path::Path;

use anyhow::Context;
use berth_model::error::FieldError;
use berth_model::run::DesiredRun;
use berth_settings::AgentSettings;
use bollard::models::NetworkCreateRequest;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::loopback::{self, Guard};
use crate::supervisor::connect_to_docker;

const HOST: &str = "host";
const BRIDGE: &str = "berth-pods";
/// For a pod that no token submitted.
const NO_UID: u32 = 65_534;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    /// Docker's.
    pub name: String,
    pub guard: Option<Guard>,
    /// Why it is on the node's network with no guard.
    pub unguarded: Option<String>,
}

/// A gang's members call each other on ports that nobody declares, and a pod's containers share
/// `localhost`. On a network of Docker's, neither could.
fn needs_the_nodes(order: &DesiredRun, spec: &PodSpec) -> bool {
    let containers = || berth_manifest::containers(spec);
    let together = containers().filter(|(.., role)| *role != berth_model::cards::ContainerRole::Init).count();
    let mut ports = containers().flat_map(|(_, container, _)| container.ports.iter().flatten());
    order.gang.is_some()
        || together > 1
        || spec.host_network == Some(true)
        || ports.any(|port| port.host_port.is_some_and(|number| number > 0))
}

/// On Docker's own bridge, any container could call any other.
async fn make_bridge(docker_socket: &Path) -> anyhow::Result<()> {
    let docker = connect_to_docker(docker_socket).await?;
    static MAKING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _making = MAKING.lock().await;
    let exists = async || docker.inspect_network(BRIDGE, None).await.is_ok();
    if exists().await {
        return Ok(());
    }
    // Its interface has a fixed name, so of two agents that make it at once, one fails.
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
    pub fn is_the_nodes(&self) -> bool {
        self.name == HOST
    }

    /// For a pod with images. It sets the guard, if the pod needs one.
    pub async fn prepare(
        settings: &AgentSettings,
        order: &DesiredRun,
        spec: &PodSpec,
    ) -> Result<Self, FieldError> {
        let named = |name: &str| Self { name: name.to_owned(), ..Self::default() };
        match &settings.container_network {
            Some(name) => return Ok(named(name)),
            None if !needs_the_nodes(order, spec) => {
                make_bridge(&settings.docker_socket).await.map_err(|error| {
                    let cause = format!("making Docker's network {BRIDGE}: {error:#}; the agent's setting container_network names another");
                    FieldError::new("spec", cause)
                })?;
                return Ok(named(BRIDGE));
            }
            None => {}
        }
        let uid = order.submitter.as_ref().map_or(NO_UID, |submitter| submitter.uid);
        let guard = loopback::guard(uid, &settings.docker_socket).await;
        match guard.context("it cannot be kept from the node's loopback services") {
            Ok(guard) => Ok(Self { guard: Some(guard), ..named(HOST) }),
            Err(error) if order.is_administrators() => {
                Ok(Self { unguarded: Some(format!("{error:#}")), ..named(HOST) })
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
