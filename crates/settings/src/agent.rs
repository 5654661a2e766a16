//! The settings of a node's agent.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use berth_model::limits;
use berth_model::quantity::Quantity;

use crate::{Secret, SettingsError, Sources, Trust};

#[derive(Clone, Debug)]
pub struct AgentSettings {
    pub server: Option<String>,
    pub token: Option<Secret>,
    /// Set only if the token came from this file, and so may be rotated.
    pub token_file: Option<PathBuf>,
    pub trust: Trust,
    pub node_name: Option<String>,
    pub node_address: Option<String>,
    pub node_cpu: Option<Quantity>,
    pub node_memory: Option<Quantity>,
    pub node_pods: u32,
    pub state_dir: Option<PathBuf>,
    pub device_plugins: bool,
    pub plugin_dir: Option<PathBuf>,
    pub plugin_registry_dir: Option<PathBuf>,
    pub pod_resources_dir: Option<PathBuf>,
    pub plugin_timeout: Duration,
    pub fake_gpus: Option<FakeGpus>,
    pub nvml_library: PathBuf,
    /// The setting `gpu_fault_hold`.
    pub gpu_fault_cooldown: Duration,
    pub xid_actions: XidActions,
    pub stop_overruns: bool,
    pub gpu_cap: bool,
    pub gpu_cap_dir: Option<PathBuf>,
    pub gpu_context_memory: Quantity,
    pub gpu_overrun_margin: Quantity,
    /// `None` to choose by what the machine has.
    pub gpu_injection: Option<GpuInjection>,
    pub host_root: PathBuf,
    pub pod_user: Option<String>,
    /// The setting `pod_memory`.
    pub default_container_memory: Option<Quantity>,
    /// The setting `pod_pids`.
    pub default_container_pids: Option<NonZeroU32>,
    pub device_fence: bool,
    pub allow: Permissions,
    pub kubelet_dir: Option<PathBuf>,
    pub kubelet_url: String,
    pub kubelet_token_file: PathBuf,
    pub docker_socket: PathBuf,
    pub container_network: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Permissions {
    pub processes: bool,
    pub containers: bool,
    pub host_paths: bool,
    pub privileged: bool,
}

#[derive(Clone, Debug)]
pub struct FakeGpus {
    pub count: u32,
    pub model: String,
    pub memory_mib: u32,
}

impl FromStr for FakeGpus {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const KNOWN_MIB: [(&str, u32); 9] = [
            ("A10", 24_576),
            ("A100", 81_920),
            ("H100", 81_559),
            ("H200", 143_771),
            ("L4", 23_034),
            ("L40", 46_068),
            ("L40S", 46_068),
            ("T4", 15_360),
            ("V100", 32_768),
        ];
        const OTHER_MIB: u32 = 16_384;
        let parsed = || {
            let (count, rest) = text.split_once('x')?;
            let count =
                count.parse().ok().filter(|count| (1..=limits::CARDS_PER_NODE).contains(count))?;
            let (model, memory_mib) = match rest.split_once(':') {
                Some((model, mib)) => {
                    (model, mib.parse().ok().filter(|mib| (1..1 << 24).contains(mib))?)
                }
                None => (
                    rest,
                    KNOWN_MIB
                        .iter()
                        .find(|(model, _)| *model == rest)
                        .map_or(OTHER_MIB, |(_, mib)| *mib),
                ),
            };
            let is_name =
                !model.is_empty() && model.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
            is_name.then(|| Self { count, model: model.to_owned(), memory_mib })
        };
        parsed().ok_or_else(|| {
            format!(
                "write COUNTxMODEL or COUNTxMODEL:MIB, such as 8xA100, with 1 to {} cards",
                limits::CARDS_PER_NODE
            )
        })
    }
}

/// How NVIDIA's cards and driver get into a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuInjection {
    /// The runtime looks the cards up in a spec of the Container Device Interface.
    Cdi,
    /// NVIDIA's container toolkit acts on `NVIDIA_VISIBLE_DEVICES`.
    Toolkit,
    /// The agent mounts the driver's files itself.
    Mounts,
}

impl FromStr for GpuInjection {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "cdi" => Ok(Self::Cdi),
            "toolkit" => Ok(Self::Toolkit),
            "mounts" => Ok(Self::Mounts),
            _ => Err("write cdi, toolkit or mounts"),
        }
    }
}

/// What an Xid error means for its card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XidAction {
    /// The card stays in service. The driver may end the program that met the error.
    Ignore,
    /// The card is out of service for `gpu_fault_hold`.
    Pause,
    /// The card is out of service until it is reset.
    Reset,
    /// The card is out of service until the machine restarts.
    Reboot,
}

/// By Xid, the actions that override NVIDIA's.
#[derive(Clone, Debug, Default)]
pub struct XidActions(pub BTreeMap<u64, XidAction>);

impl FromStr for XidActions {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |entry: &str| {
            let (xid, action) = entry.split_once('=')?;
            let action = match action.trim() {
                "ignore" => XidAction::Ignore,
                "hold" => XidAction::Pause,
                "reset" => XidAction::Reset,
                "reboot" => XidAction::Reboot,
                _ => return None,
            };
            Some((xid.trim().parse().ok()?, action))
        };
        let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let entries = entries.map(|entry| {
            parse(entry)
                .ok_or(format!("{entry:?} is not XID=ignore, XID=hold, XID=reset or XID=reboot"))
        });
        entries.collect::<Result<_, _>>().map(Self)
    }
}

impl Sources {
    pub(crate) fn agent_settings(&self) -> Result<AgentSettings, SettingsError> {
        Ok(AgentSettings {
            server: self.optional("server")?,
            token: self.secret_or_file("token", "token_file")?,
            token_file: self.optional("token_file")?.filter(|_| !self.is_given("token")),
            trust: Trust {
                ca: self.optional("ca")?,
                ca_file: self.optional("ca_file")?,
                allow_plain_http: self.get("allow_plain_http")?,
            },
            node_name: self.optional("node_name")?,
            node_address: self.optional("node_address")?,
            node_cpu: self.optional("node_cpu")?,
            node_memory: self.optional("node_memory")?,
            node_pods: self.get("node_pods")?,
            state_dir: self.optional("state_dir")?,
            device_plugins: self.get("device_plugins")?,
            plugin_dir: self.optional("plugin_dir")?,
            plugin_registry_dir: self.optional("plugin_registry_dir")?,
            pod_resources_dir: self.optional("pod_resources_dir")?,
            plugin_timeout: self.duration("plugin_timeout")?,
            fake_gpus: self.optional("fake_gpus")?,
            nvml_library: self.get("nvml_library")?,
            gpu_fault_cooldown: self.duration("gpu_fault_hold")?,
            stop_overruns: self.get("stop_overruns")?,
            xid_actions: self.optional("xid_actions")?.unwrap_or_default(),
            gpu_cap: self.get("gpu_cap")?,
            gpu_cap_dir: self.optional("gpu_cap_dir")?,
            gpu_context_memory: self.get("gpu_context_memory")?,
            gpu_overrun_margin: self.get("gpu_overrun_margin")?,
            gpu_injection: self.optional("gpu_injection")?,
            host_root: self.get("host_root")?,
            pod_user: self.optional("pod_user")?,
            default_container_memory: self.optional("pod_memory")?,
            default_container_pids: self.optional("pod_pids")?,
            device_fence: self.get("device_fence")?,
            allow: Permissions {
                processes: self.get("allow_processes")?,
                containers: self.get("allow_containers")?,
                host_paths: self.get("allow_host_paths")?,
                privileged: self.get("allow_privileged")?,
            },
            kubelet_dir: self.optional("kubelet_dir")?,
            kubelet_url: with_brackets(self.get("kubelet_url")?),
            kubelet_token_file: self.get("kubelet_token_file")?,
            docker_socket: self.get("docker_socket")?,
            container_network: self.optional("container_network")?,
        })
    }
}

/// A pod's spec pastes its node's address into the URL, and cannot tell whether that is IPv6.
fn with_brackets(url: String) -> String {
    let bracketed = || {
        let (scheme, authority) = url.split_once("://")?;
        let (host, port) = authority.rsplit_once(':')?;
        Some(format!("{scheme}://[{}]:{port}", host.parse::<std::net::Ipv6Addr>().ok()?))
    };
    bracketed().unwrap_or(url)
}

impl AgentSettings {
    /// For a process that has neither the agent's working folder nor its variables.
    pub fn trust_for_others(&self) -> Trust {
        let named = self.trust.ca_file.clone();
        let ca_file = named.or_else(|| std::env::var_os("SSL_CERT_FILE").map(Into::into));
        Trust {
            ca_file: ca_file.and_then(|file| std::path::absolute(file).ok()),
            ..self.trust.clone()
        }
    }
}
