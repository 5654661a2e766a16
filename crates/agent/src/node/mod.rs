//! The node, as all of the agent's tasks share it.

pub mod info;
pub mod metrics;
mod readiness;
pub mod state;

use std::path::PathBuf;
use std::sync::OnceLock;

use berth_client::agent::AgentClient;
use berth_devices::Manager;
use berth_model::names;
use berth_model::node_info::NodeInfo;
use berth_model::run::RunId;
use berth_settings::AgentSettings;
use inotify::Watches;
use tokio::sync::{Mutex, watch};

use self::readiness::Readiness;
use self::state::{NodeState, Run};
use crate::gateway::{self, Connection, Reporter};
use crate::gpus::Gpus;
use crate::host::accounts::Accounts;
use crate::shares::Caps;
use crate::{host, supervisor};

pub struct Node {
    pub settings: AgentSettings,
    pub name: String,
    pub state_dir: PathBuf,
    pub accounts: Accounts,
    /// Whether systemd gives each pod a scope, which is a cgroup that the pod's supervisor controls.
    pub has_scopes: bool,
    /// The part of [`Self::info`] that cannot change while the agent runs.
    pub static_info: NodeInfo,
    pub client: AgentClient,
    /// The gateway's URL.
    pub server: String,
    pub devices: Manager,
    pub gpus: Gpus,
    pub caps: Caps,
    pub readiness: Readiness,
    pub reporter: Reporter,
    /// Locked between a pod's uploads of output, to keep the node within the gateway's rate limit.
    pub upload_throttle: Mutex<()>,
    pub state: watch::Sender<NodeState>,
    /// Unset without inotify. A worker then polls its run's files once a second.
    pub watches: OnceLock<Watches>,
}

impl Node {
    pub async fn new(settings: AgentSettings) -> anyhow::Result<Self> {
        let Connection { client, node_name, server } = gateway::connect(&settings)?;
        let state_dir = settings.state_dir.clone().map_or_else(host::default_state_dir, Ok)?;
        let state_dir = std::path::absolute(state_dir)?;
        let mut folders = vec![state_dir.clone()];
        if settings.allow.processes {
            folders.push(std::env::temp_dir());
        }
        Ok(Self {
            client,
            readiness: Readiness::new(folders, settings.docker_socket.clone()),
            upload_throttle: Mutex::default(),
            accounts: Accounts::new(settings.pod_user.as_deref())?,
            has_scopes: supervisor::can_create_scopes().await,
            static_info: NodeInfo {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                address: settings.node_address.clone().unwrap_or_else(|| host::address(&server)),
                architecture: host::architecture(),
                capacity: host::capacity(&settings),
                cores: host::cores(),
                runs_processes: settings.allow.processes,
                has_fake_cards: settings.fake_gpus.is_some(),
                ..NodeInfo::default()
            },
            devices: Manager::new(settings.plugin_timeout),
            gpus: Gpus::start(&settings, &state_dir).await,
            caps: Caps::new(&settings, &state_dir)?,
            state_dir,
            reporter: Reporter::default(),
            state: watch::Sender::default(),
            watches: OnceLock::new(),
            name: node_name,
            server,
            settings,
        })
    }

    pub fn info(&self) -> NodeInfo {
        let may_use_docker =
            rustix::fs::access(&self.settings.docker_socket, rustix::fs::Access::WRITE_OK).is_ok();
        let gpus = self.gpus.latest();
        let mut capacity = self.static_info.capacity.clone();
        // Memory that a card shares with the machine is offered once. `node_memory` already leaves it out.
        if self.settings.node_memory.is_none() {
            capacity.add(names::MEMORY, -(i128::from(gpus.unified_memory_mib) << 20));
        }
        NodeInfo {
            capacity,
            runs_containers: self.settings.allow.containers && may_use_docker,
            problem: self.readiness.problem(),
            accounts: self.accounts.info(),
            devices: info::device_info(&self.devices, &gpus),
            ..self.static_info.clone()
        }
    }

    pub fn update_run(&self, id: RunId, update: impl FnOnce(&mut Run)) {
        self.state.send_modify(|state| {
            if let Some(run) = state.runs.get_mut(&id) {
                update(run);
            }
        });
    }
}
