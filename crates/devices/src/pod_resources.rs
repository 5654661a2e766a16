//! The pod-resources API, by which monitoring tools learn which pod has which device.

use std::path::Path;
use std::time::Duration;

use berth_model::node_info::Health;
use tonic::transport::Channel;
use tonic::{Request, Response, Status};

use crate::manager::{Device, Manager, PodDevices, State};
use crate::pb::resources::pod_resources_lister_client::PodResourcesListerClient;
use crate::pb::resources::pod_resources_lister_server::PodResourcesLister;
use crate::pb::resources::*;
use crate::transport::{call_within, connect_within};

const KUBELET_TIMEOUT: Duration = Duration::from_secs(5);

async fn kubelet_at(socket: &Path) -> Result<PodResourcesListerClient<Channel>, String> {
    Ok(PodResourcesListerClient::new(connect_within(socket, KUBELET_TIMEOUT).await?))
}

/// Asks a kubelet, at `socket`.
pub async fn list_pod_resources(socket: &Path) -> Result<Vec<PodResources>, String> {
    let mut client = kubelet_at(socket).await?;
    let call = client.list(ListPodResourcesRequest {});
    Ok(call_within(KUBELET_TIMEOUT, "List", call).await?.pod_resources)
}

/// Asks a kubelet, at `socket`, for the healthy devices of the plugins that it is connected to.
pub async fn list_allocatable_devices(socket: &Path) -> Result<Vec<ContainerDevices>, String> {
    let mut client = kubelet_at(socket).await?;
    let call = client.get_allocatable_resources(AllocatableResourcesRequest {});
    Ok(call_within(KUBELET_TIMEOUT, "GetAllocatableResources", call).await?.devices)
}

/// One entry for each device, as the kubelet gives them.
fn entry(resource: &str, id: &str, device: Option<&Device>) -> ContainerDevices {
    let nodes: Vec<NumaNode> =
        device.into_iter().flat_map(|device| &device.numa).map(|id| NumaNode { id: *id }).collect();
    let topology = (!nodes.is_empty()).then_some(TopologyInfo { nodes });
    ContainerDevices {
        resource_name: resource.to_owned(),
        device_ids: vec![id.to_owned()],
        topology,
    }
}

fn resources_of(state: &State, pod: &PodDevices) -> PodResources {
    let container = |name: &String| {
        let allocations = pod.allocations.iter().filter(|allocation| allocation.container == *name);
        let devices = allocations.flat_map(|allocation| {
            let known = state.devices_of(&allocation.resource);
            allocation.ids.iter().map(move |id| {
                entry(&allocation.resource, id, known.and_then(|known| known.get(id)))
            })
        });
        ContainerResources { name: name.clone(), devices: devices.collect(), cpu_ids: Vec::new() }
    };
    PodResources {
        name: pod.name.clone(),
        namespace: pod.namespace.clone(),
        containers: pod.containers.iter().map(container).collect(),
        cpu_ids: Vec::new(),
    }
}

#[tonic::async_trait]
impl PodResourcesLister for Manager {
    async fn list(
        &self,
        _: Request<ListPodResourcesRequest>,
    ) -> Result<Response<ListPodResourcesResponse>, Status> {
        let state = self.state();
        let pod_resources = state.pods.values().map(|pod| resources_of(&state, pod)).collect();
        Ok(Response::new(ListPodResourcesResponse { pod_resources }))
    }

    async fn get_allocatable_resources(
        &self,
        _: Request<AllocatableResourcesRequest>,
    ) -> Result<Response<AllocatableResourcesResponse>, Status> {
        let mut answer = AllocatableResourcesResponse::default();
        for (resource, devices) in self.devices() {
            let healthy = devices.iter().filter(|(_, device)| device.health == Health::Healthy);
            answer.devices.extend(healthy.map(|(id, device)| entry(&resource, id, Some(device))));
        }
        Ok(Response::new(answer))
    }

    async fn get(
        &self,
        request: Request<GetPodResourcesRequest>,
    ) -> Result<Response<GetPodResourcesResponse>, Status> {
        let GetPodResourcesRequest { pod_name, pod_namespace } = request.into_inner();
        let state = self.state();
        let pod =
            state.pods.values().rfind(|pod| pod.name == pod_name && pod.namespace == pod_namespace);
        let pod = pod.ok_or_else(|| Status::not_found("no such pod runs on this node"))?;
        Ok(Response::new(GetPodResourcesResponse {
            pod_resources: Some(resources_of(&state, pod)),
        }))
    }
}
