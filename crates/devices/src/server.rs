//! The plugin's side of the protocol. A running plugin's devices and answers can be changed.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use crate::pb::plugin::device_plugin_server::{DevicePlugin, DevicePluginServer};
use crate::pb::plugin::registration_client::RegistrationClient;
use crate::pb::plugin::*;
use crate::transport::{call_within, connect_within};
use crate::{VERSION, transport};

const REGISTER_TIMEOUT: Duration = Duration::from_secs(15);

type AllocateHandler = Box<
    dyn FnMut(&[String]) -> BoxFuture<'static, Result<ContainerAllocateResponse, String>> + Send,
>;
type PreferenceHandler = Box<dyn FnMut(&ContainerPreferredAllocationRequest) -> Vec<String> + Send>;

struct Handlers {
    devices: watch::Sender<Vec<Device>>,
    allocate: Mutex<AllocateHandler>,
    prefer: Mutex<Option<PreferenceHandler>>,
}

pub struct PluginServer {
    socket: PathBuf,
    handlers: Arc<Handlers>,
    server: Option<JoinSet<()>>,
}

impl PluginServer {
    /// By default the plugin answers each container with nothing, and has no preferences.
    pub fn new(devices: Vec<Device>, socket: PathBuf) -> Self {
        let allocate: AllocateHandler =
            Box::new(|_| Box::pin(async { Ok(ContainerAllocateResponse::default()) }));
        let handlers = Handlers {
            devices: watch::Sender::new(devices),
            allocate: allocate.into(),
            prefer: Mutex::default(),
        };
        Self { socket, handlers: Arc::new(handlers), server: None }
    }

    pub fn on_allocate(
        &self,
        mut answer: impl FnMut(&[String]) -> Result<ContainerAllocateResponse, String> + Send + 'static,
    ) {
        self.on_allocate_async(move |ids| std::future::ready(answer(ids)));
    }

    pub fn on_allocate_async<F>(&self, mut answer: impl FnMut(&[String]) -> F + Send + 'static)
    where
        F: Future<Output = Result<ContainerAllocateResponse, String>> + Send + 'static,
    {
        *self.handlers.allocate.lock() = Box::new(move |ids| Box::pin(answer(ids)));
    }

    /// Call this before [`Self::register`], since a manager reads a plugin's options only once.
    pub fn on_preference(
        &self,
        answer: impl FnMut(&ContainerPreferredAllocationRequest) -> Vec<String> + Send + 'static,
    ) {
        *self.handlers.prefer.lock() = Some(Box::new(answer));
    }

    /// Sends the list on every open stream, and on each that opens later.
    pub fn update(&self, devices: Vec<Device>) {
        self.handlers.devices.send_replace(devices);
    }

    /// The socket accepts connections once this returns.
    pub fn start(&mut self) -> anyhow::Result<()> {
        let routes = Routes::new(DevicePluginServer::from_arc(self.handlers.clone()));
        self.server =
            Some(JoinSet::from_iter([transport::serve(transport::listen(&self.socket)?, routes)]));
        Ok(())
    }

    pub fn stop(&mut self) {
        if self.server.take().is_some() {
            let _ = std::fs::remove_file(&self.socket);
        }
    }

    /// A manager that restarts removes the socket. The plugin should then start and register again.
    pub fn has_socket(&self) -> bool {
        self.server.is_some() && self.socket.exists()
    }

    pub async fn register(&self, manager: &Path, resource: &str) -> Result<(), String> {
        let request = RegisterRequest {
            version: VERSION.to_owned(),
            endpoint: self.socket.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            resource_name: resource.to_owned(),
            options: None,
        };
        let mut client = RegistrationClient::new(connect_within(manager, REGISTER_TIMEOUT).await?);
        call_within(REGISTER_TIMEOUT, "Register", client.register(request)).await.map(drop)
    }
}

impl Drop for PluginServer {
    fn drop(&mut self) {
        self.stop();
    }
}

#[tonic::async_trait]
impl DevicePlugin for Handlers {
    type ListAndWatchStream = BoxStream<'static, Result<ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<DevicePluginOptions>, Status> {
        let get_preferred_allocation_available = self.prefer.lock().is_some();
        Ok(Response::new(DevicePluginOptions {
            pre_start_required: false,
            get_preferred_allocation_available,
        }))
    }

    async fn list_and_watch(
        &self,
        _: Request<Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let mut lists = self.devices.subscribe();
        lists.mark_changed();
        let next = |mut lists: watch::Receiver<Vec<Device>>| async move {
            lists.changed().await.ok()?;
            let devices = lists.borrow_and_update().clone();
            Some((Ok(ListAndWatchResponse { devices }), lists))
        };
        Ok(Response::new(stream::unfold(lists, next).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<PreferredAllocationRequest>,
    ) -> Result<Response<PreferredAllocationResponse>, Status> {
        let mut prefer = self.prefer.lock();
        let answer = |request| ContainerPreferredAllocationResponse {
            device_i_ds: prefer.as_mut().map(|prefer| prefer(request)).unwrap_or_default(),
        };
        let container_responses = request.get_ref().container_requests.iter().map(answer).collect();
        Ok(Response::new(PreferredAllocationResponse { container_responses }))
    }

    async fn allocate(
        &self,
        request: Request<AllocateRequest>,
    ) -> Result<Response<AllocateResponse>, Status> {
        let mut container_responses = Vec::new();
        for request in &request.get_ref().container_requests {
            let answer = self.allocate.lock()(&request.devices_ids);
            container_responses.push(answer.await.map_err(Status::internal)?);
        }
        Ok(Response::new(AllocateResponse { container_responses }))
    }

    async fn pre_start_container(
        &self,
        _: Request<PreStartContainerRequest>,
    ) -> Result<Response<PreStartContainerResponse>, Status> {
        Ok(Response::new(PreStartContainerResponse {}))
    }
}
