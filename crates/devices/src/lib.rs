//! A device manager, as the kubelet's: unmodified Kubernetes device plugins register with it.
//!
//! A [`Manager`] knows which devices there are, and which pod has each. [`Sockets`] let plugins and
//! monitoring tools reach it. Without sockets, a manager has only the built-in devices, which the
//! agent finds with no plugin.

mod allocate;
mod authority;
mod manager;
mod options;
mod plugin;
mod pod_resources;
mod registration;
mod server;
mod sockets;
mod transport;
mod watcher;

pub use allocate::{AllocationError, ContainerRequest, PodRequest};
pub use manager::{Capacity, Device, Manager, PodDevices};
pub use pod_resources::{list_allocatable_devices, list_pod_resources};
pub use server::PluginServer;
pub use sockets::{SocketDirs, Sockets};
pub use transport::connect;

/// The messages of `proto/kubelet`.
pub mod pb {
    pub mod plugin {
        tonic::include_proto!("v1beta1");
    }
    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
    pub mod resources {
        tonic::include_proto!("v1");
    }
}

pub const VERSION: &str = "v1beta1";
pub const SOCKET: &str = "kubelet.sock";
const HEALTHY: &str = "Healthy";
