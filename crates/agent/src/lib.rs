//! One node: its GPUs, its device plugins, and the pods that run on it.
//!
//! The agent talks only to the gateway. Each pod has a supervisor, a process of its own that
//! outlives the agent, and the two share only the files of a [`store::RunDir`]. On a node of
//! Kubernetes it is a [`KubeletAgent`] instead, which runs nothing.

mod accounts;
mod admit;
mod facts;
mod gpus;
mod host;
mod kubelet;
mod link;
mod loopback;
mod node;
mod orders;
mod output;
mod overbooking;
mod plan;
mod processes;
mod readiness;
mod reporter;
mod store;
mod supervisor;
mod tend;
mod usage;

pub use host::{default_plugin_dir, default_state_dir, node_name};
pub use kubelet::KubeletAgent;
pub use link::Link;
pub use node::Agent;
pub use orders::JOINED_FILE;
pub use store::running_pods;
pub use supervisor::{ENTER_COMMAND, SUPERVISE_COMMAND, enter, supervise};
