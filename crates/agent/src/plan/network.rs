//! The network of a pod's containers.

use anyhow::Context;
use berth_model::{Fault, RunOrder};
use berth_runtime::settings::AgentSettings;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};

use crate::loopback::{self, Guard};

const HOST: &str = "host";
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
fn needs_the_nodes(order: &RunOrder, spec: &PodSpec) -> bool {
    let containers = || berth_manifest::containers(spec);
    let together = containers().filter(|(.., role)| *role != berth_model::Role::Init).count();
    let mut ports = containers().flat_map(|(_, container, _)| container.ports.iter().flatten());
    order.gang.is_some()
        || together > 1
        || spec.host_network == Some(true)
        || ports.any(|port| port.host_port.is_some_and(|number| number > 0))
}

impl Network {
    pub fn is_the_nodes(&self) -> bool {
        self.name == HOST
    }

    /// For a pod with images. It sets the guard, if the pod needs one.
    pub async fn prepare(
        settings: &AgentSettings,
        order: &RunOrder,
        spec: &PodSpec,
    ) -> Result<Self, Fault> {
        let named = |name: &str| Self { name: name.to_owned(), ..Self::default() };
        match &settings.container_network {
            Some(name) => return Ok(named(name)),
            None if !needs_the_nodes(order, spec) => return Ok(named("bridge")),
            None => {}
        }
        let uid = order.submitter.as_ref().map_or(NO_UID, |submitter| submitter.uid);
        let guard = loopback::guard(uid, &settings.docker_socket).await;
        match guard.context("it cannot be kept from the node's loopback services") {
            Ok(guard) => Ok(Self { guard: Some(guard), ..named(HOST) }),
            Err(error) if order.is_administrators() => {
                Ok(Self { unguarded: Some(format!("{error:#}")), ..named(HOST) })
            }
            Err(error) => Err(Fault::new(
                "spec.hostNetwork",
                format!(
                    "the pod needs the node's network, and {error:#}; the agent's setting container_network = \"host\" allows that"
                ),
            )),
        }
    }
}
