//! The connection to one registered plugin. Every call but the stream has a deadline.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use berth_model::run::RunOptions;
use berth_model::text::sanitize;
use prost::Message;
use tonic::transport::Channel;
use tonic::{Response, Status, Streaming};

use crate::pb::plugin::device_plugin_client::DevicePluginClient;
use crate::pb::plugin::*;
use crate::transport::{call_within, connect_within};

/// Kubernetes' own limit, which plugins count on.
const PRE_START_TIMEOUT: Duration = Duration::from_secs(30);
/// An answer is kept in the pod's checkpoint.
const ANSWER_BYTES_MAX: usize = 64 << 10;

#[derive(Clone)]
pub struct Plugin {
    client: DevicePluginClient<Channel>,
    options: DevicePluginOptions,
    timeout: Duration,
}

impl Plugin {
    pub async fn connect(socket: &Path, timeout: Duration) -> Result<Self, String> {
        let mut client = DevicePluginClient::new(connect_within(socket, timeout).await?);
        let options = call_within(
            timeout,
            "GetDevicePluginOptions",
            client.get_device_plugin_options(Empty {}),
        )
        .await?;
        Ok(Self { client, options, timeout })
    }

    pub async fn watch(mut self) -> Result<Streaming<ListAndWatchResponse>, Status> {
        self.client.list_and_watch(Empty {}).await.map(Response::into_inner)
    }

    /// Empty if the plugin has no preferences.
    pub async fn preferred(
        &mut self,
        available: BTreeSet<String>,
        must_include: &BTreeSet<String>,
        size: usize,
    ) -> Result<Vec<String>, String> {
        if !self.options.get_preferred_allocation_available {
            return Ok(Vec::new());
        }
        let container_requests = vec![ContainerPreferredAllocationRequest {
            available_device_i_ds: available.union(must_include).cloned().collect(),
            must_include_device_i_ds: must_include.iter().cloned().collect(),
            allocation_size: size as i32,
        }];
        let call =
            self.client.get_preferred_allocation(PreferredAllocationRequest { container_requests });
        let answer = call_within(self.timeout, "GetPreferredAllocation", call).await?;
        Ok(answer
            .container_responses
            .into_iter()
            .next()
            .map(|first| first.device_i_ds)
            .unwrap_or_default())
    }

    pub async fn allocate(&mut self, ids: &[String]) -> Result<RunOptions, String> {
        let container_requests = vec![ContainerAllocateRequest { devices_ids: ids.to_vec() }];
        let answer = call_within(
            self.timeout,
            "Allocate",
            self.client.allocate(AllocateRequest { container_requests }),
        )
        .await?;
        let answer = answer
            .container_responses
            .into_iter()
            .next()
            .ok_or("Allocate answered for no container")?;
        if answer.encoded_len() > ANSWER_BYTES_MAX {
            return Err(format!("Allocate answered with more than {} KiB", ANSWER_BYTES_MAX >> 10));
        }
        crate::options::parse(answer)
            .map_err(|cause| sanitize(&format!("in its answer to Allocate, {cause}")))
    }

    pub fn needs_pre_start(&self) -> bool {
        self.options.pre_start_required
    }

    pub async fn pre_start(&mut self, ids: &[String]) -> Result<(), String> {
        if !self.needs_pre_start() {
            return Ok(());
        }
        let call =
            self.client.pre_start_container(PreStartContainerRequest { devices_ids: ids.to_vec() });
        call_within(PRE_START_TIMEOUT, "PreStartContainer", call).await.map(drop)
    }
}
