//! What only a container with an image has: mounts and devices.

use std::collections::BTreeMap;

use berth_model::error::FieldError;
use berth_model::quantity::Quantity;
use berth_model::run::{HostMount, RunOptions};
use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, VolumeMount};
use serde::{Deserialize, Serialize};

use super::security::Security;
use super::{ContainerContext, RegistryLogin, Resolver, VolumeFile, not_allowed};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    pub pull_policy: Option<String>,
    /// What the container's device plugins answered, plus the pod's hostPath mounts.
    pub options: RunOptions,
    /// By their path in the container, each with whether the mount is read-only.
    pub volumes: BTreeMap<String, (Volume, bool)>,
    /// The devices for NVIDIA's container toolkit to expose.
    pub nvidia_devices: Vec<String>,
    /// A folder to add to the container's `LD_LIBRARY_PATH`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub library_dir: Option<String>,
    #[serde(default)]
    pub security: Security,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub login: Option<RegistryLogin>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Volume {
    /// An emptyDir on disk, by name, which the pod's containers share.
    Empty(String),
    Memory,
    /// An emptyDir in memory, with its size limit in bytes.
    BoundedMemory(i64),
    /// A Secret or a ConfigMap: the volume's name, and its files by path.
    Files(String, BTreeMap<String, VolumeFile>),
}

impl Resolver<'_> {
    pub(super) fn image(
        &self,
        context: ContainerContext,
        name: &str,
        options: RunOptions,
    ) -> Result<Image, FieldError> {
        if !self.settings.allow.containers {
            return Err(not_allowed("image", "containers", "allow_containers"));
        }
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c))
            || name.contains("..")
        {
            return Err(FieldError::new("image", "is not the name of an image"));
        }
        let listed = options
            .envs
            .get("NVIDIA_VISIBLE_DEVICES")
            .map(|ids| ids.split(',').map(str::to_owned).collect());
        let mut nvidia_devices: Vec<String> =
            listed.unwrap_or_else(|| context.cards().map(|card| card.id).collect());
        nvidia_devices.retain(|id| id.starts_with("GPU-") || id.starts_with("MIG-"));
        let mut image = Image {
            name: name.to_owned(),
            pull_policy: context.container.image_pull_policy.clone(),
            options,
            volumes: BTreeMap::new(),
            nvidia_devices,
            library_dir: None,
            security: self.security(context)?,
            login: self.registry_login(context.spec, name),
        };
        for (index, mount) in context.container.volume_mounts.iter().flatten().enumerate() {
            self.mount(context, mount, &mut image)
                .map_err(|error| error.under(&format!("volumeMounts[{index}]")))?;
        }
        Ok(image)
    }

    fn mount(
        &self,
        context: ContainerContext,
        mount: &VolumeMount,
        image: &mut Image,
    ) -> Result<(), FieldError> {
        berth_manifest::check_short_name("name", &mount.name)?;
        if [&mount.sub_path, &mount.sub_path_expr]
            .into_iter()
            .flatten()
            .any(|path| !path.is_empty())
        {
            return Err(FieldError::new("subPath", "is not supported off Kubernetes"));
        }
        let volume = context.spec.volumes.iter().flatten().find(|volume| volume.name == mount.name);
        let volume = volume.ok_or_else(|| FieldError::new("name", "is not among spec.volumes"))?;
        let path = mount.mount_path.clone();
        let is_read_only = mount.read_only == Some(true);
        if let Some(files) = self.files_of(volume) {
            let files = files.map_err(|cause| FieldError::new("name", cause))?;
            image.volumes.insert(path, (Volume::Files(mount.name.clone(), files), true));
            return Ok(());
        }
        match (&volume.host_path, &volume.empty_dir) {
            (Some(_), _) if !self.settings.allow.host_paths => {
                return Err(not_allowed("name", "host paths", "allow_host_paths"));
            }
            (Some(host), _) => {
                let mount = HostMount { host_path: host.path.clone(), is_read_only };
                image.options.mounts.insert(path, mount);
            }
            (_, Some(empty)) => {
                image.volumes.insert(path, (empty_dir(context, &mount.name, empty)?, is_read_only));
            }
            _ => {
                return Err(FieldError::new(
                    "name",
                    "off Kubernetes, only emptyDir, hostPath, secret and configMap volumes can be mounted",
                ));
            }
        }
        Ok(())
    }
}

fn empty_dir(
    context: ContainerContext,
    name: &str,
    empty: &EmptyDirVolumeSource,
) -> Result<Volume, FieldError> {
    let refuse = |cause: &str| Err(FieldError::new("name", format!("the volume {name} {cause}")));
    if empty.medium.as_deref() != Some("Memory") {
        return match empty.size_limit {
            Some(_) => refuse("has a sizeLimit, which off Kubernetes only one in memory can have"),
            None => Ok(Volume::Empty(name.to_owned())),
        };
    }
    let containers = berth_manifest::containers(context.spec);
    let mounts = containers.flat_map(|(_, container, _)| container.volume_mounts.iter().flatten());
    if mounts.filter(|mount| mount.name == name).count() > 1 {
        return refuse("has the medium Memory, so off Kubernetes it can be mounted only once");
    }
    let Some(limit) = &empty.size_limit else { return Ok(Volume::Memory) };
    match limit.0.parse::<Quantity>().ok().and_then(|size| size.units().try_into().ok()) {
        Some(bytes) => Ok(Volume::BoundedMemory(bytes)),
        None => refuse("has a sizeLimit that is not a size"),
    }
}
