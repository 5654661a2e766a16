//! What only a container with an image has: mounts, devices and privileges.

use std::collections::BTreeMap;

use berth_model::{Fault, HostMount, RunOptions};
use k8s_openapi::api::core::v1::VolumeMount;
use serde::{Deserialize, Serialize};

use super::{Planner, Subject, not_allowed};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    pub pull_policy: Option<String>,
    pub network: String,
    /// Its plugins', with the pod's own host paths.
    pub options: RunOptions,
    /// By their path in the container, each with whether it is read-only.
    pub volumes: BTreeMap<String, (Volume, bool)>,
    /// For NVIDIA's container toolkit to expose.
    pub nvidia_devices: Vec<String>,
    pub user: Option<String>,
    pub is_privileged: bool,
    pub has_read_only_root: bool,
    pub shares_host_pids: bool,
    pub shares_host_ipc: bool,
    pub added_capabilities: Vec<String>,
    pub dropped_capabilities: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Volume {
    /// By its name. The pod's containers share it.
    Empty(String),
    Memory,
}

impl Planner<'_> {
    pub(super) fn image(
        &self,
        subject: Subject,
        name: &str,
        options: RunOptions,
    ) -> Result<Image, Fault> {
        if !self.settings.allow.containers {
            return Err(not_allowed("image", "containers", "allow_containers"));
        }
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
            || name.contains("..")
        {
            return Err(Fault::new("image", "is not the name of an image"));
        }
        if subject.is_privileged() && !self.settings.allow.privileged {
            return Err(not_allowed(
                "securityContext",
                "privileged containers",
                "allow_privileged",
            ));
        }
        let security = subject.container.security_context.clone().unwrap_or_default();
        let capabilities = security.capabilities.unwrap_or_default();
        let listed = options
            .envs
            .get("NVIDIA_VISIBLE_DEVICES")
            .map(|ids| ids.split(',').map(str::to_owned).collect());
        let mut nvidia_devices: Vec<String> =
            listed.unwrap_or_else(|| subject.cards().map(|card| card.id).collect());
        nvidia_devices.retain(|id| id.starts_with("GPU-") || id.starts_with("MIG-"));
        let mut image = Image {
            name: name.to_owned(),
            pull_policy: subject.container.image_pull_policy.clone(),
            network: self.settings.container_network.clone(),
            options,
            volumes: BTreeMap::new(),
            nvidia_devices,
            user: match subject.user() {
                (Some(user), Some(group)) => Some(format!("{user}:{group}")),
                (user, _) => user.map(|user| user.to_string()),
            },
            is_privileged: security.privileged == Some(true),
            has_read_only_root: security.read_only_root_filesystem == Some(true),
            shares_host_pids: subject.spec.host_pid == Some(true),
            shares_host_ipc: subject.spec.host_ipc == Some(true),
            added_capabilities: capabilities.add.unwrap_or_default(),
            dropped_capabilities: capabilities.drop.unwrap_or_default(),
        };
        for (at, mount) in subject.container.volume_mounts.iter().flatten().enumerate() {
            self.mount(subject, mount, &mut image)
                .map_err(|fault| fault.under(&format!("volumeMounts[{at}]")))?;
        }
        Ok(image)
    }

    fn mount(&self, subject: Subject, mount: &VolumeMount, image: &mut Image) -> Result<(), Fault> {
        berth_manifest::check_short_name("name", &mount.name)?;
        if [&mount.sub_path, &mount.sub_path_expr]
            .into_iter()
            .flatten()
            .any(|path| !path.is_empty())
        {
            return Err(Fault::new("subPath", "is not supported off Kubernetes"));
        }
        let volume = subject.spec.volumes.iter().flatten().find(|volume| volume.name == mount.name);
        let volume = volume.ok_or_else(|| Fault::new("name", "is not among spec.volumes"))?;
        let (path, is_read_only) = (mount.mount_path.clone(), mount.read_only == Some(true));
        match (&volume.host_path, &volume.empty_dir) {
            (Some(_), _) if !self.settings.allow.host_paths => {
                return Err(not_allowed("name", "host paths", "allow_host_paths"));
            }
            (Some(host), _) => drop(
                image
                    .options
                    .mounts
                    .insert(path, HostMount { host_path: host.path.clone(), is_read_only }),
            ),
            (_, Some(empty)) if empty.medium.as_deref() == Some("Memory") => {
                drop(image.volumes.insert(path, (Volume::Memory, is_read_only)))
            }
            (_, Some(_)) => {
                drop(image.volumes.insert(path, (Volume::Empty(mount.name.clone()), is_read_only)))
            }
            _ => {
                return Err(Fault::new(
                    "name",
                    "off Kubernetes, only emptyDir and hostPath volumes can be mounted",
                ));
            }
        }
        Ok(())
    }
}
