//! The names of the processes, in their pid files and logs. A service's name is also the argument
//! to `berth serve`.

pub const SUPERVISOR: &str = "supervisor";
pub const POSTGRES: &str = "postgres";
pub const NATS: &str = "nats";

pub const GATEWAY: &str = "gateway";
pub const POD_ASSIGNMENT: &str = "pod-assignment";
pub const QUEUE_BINDING: &str = "queue-binding";
pub const ALLOCATOR: &str = "allocator";
pub const DEVICE_REGISTRY: &str = "device-registry";
pub const KUBE_BRIDGE: &str = "kube-bridge";
pub const AGENT: &str = "agent";
