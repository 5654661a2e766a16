//! One node: its GPUs, its device plugins, and the pods that run on it.
//!
//! The agent talks only to the gateway. Each pod has a supervisor, a process that outlives the agent,
//! and the two share only the files of a [`store::RunDir`]. A Kubernetes node has a [`KubeletAgent`]
//! instead, which runs no pods.
//!
//! A module uses only the modules below it in this list.
//!
//! - `agent`, `kubelet`: the two kinds of agent, and their background tasks.
//! - `doctor`: checks the machine, for `berth doctor`.
//! - `reconcile`: gives each desired run, and each run found on disk, a worker.
//! - `pod_worker`: one task for each run, from admission to the last report.
//! - `node`: the state that those tasks share, and what the node reports about itself.
//! - `gateway`: the long poll for desired state, and the queue of reports.
//! - `supervisor`: the process that runs one pod's containers.
//! - `store`: the agent's folder, whose format is released.
//! - `run_spec`: a pod, resolved for this node.
//! - `injection`: how cards get into a container.
//! - `shares`: the cap on a share of a card, and its backstop.
//! - `gpus`, `host`, `overcommit`, `retry`, `usage_history`: the machine, and helpers.
//!
//! A pod field that only the agent reads is resolved in `run_spec` and used in `supervisor`. The
//! modules between the two pass the manifest and the `RunSpec` along whole.

mod activity;
mod agent;
pub mod doctor;
mod gateway;
mod gpus;
mod host;
mod injection;
mod kubelet;
mod node;
mod overcommit;
mod pod_worker;
mod reconcile;
mod retry;
mod run_spec;
mod shares;
mod store;
mod supervisor;
mod usage_history;

pub use agent::Agent;
pub use host::{default_plugin_dir, default_state_dir, node_name};
pub use kubelet::KubeletAgent;
pub use store::{JOINED_FILE, running_pods};
pub use supervisor::{ENTER_COMMAND, SUPERVISE_COMMAND, enter, supervise};
