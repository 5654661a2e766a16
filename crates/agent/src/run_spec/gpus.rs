//! What a container needs to use its cards: their files, the driver, and the cap on its share.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use berth_model::names;
use berth_model::run::DeviceAllocation;
use berth_settings::GpuInjection;

use super::{ContainerContext, ContainerSpec, Image, Resolver};
use crate::gpus::{amd, card_of, is_nvidia};
use crate::injection::{self, cdi};

const LD_PRELOAD: &str = "LD_PRELOAD";

pub fn is_gpu(resource: &str) -> bool {
    is_nvidia(resource) || resource == names::AMD_GPU
}

/// The list of devices where the driver shows only these cards. Some programs take only numbers.
pub fn visible_ordinals(cards: usize) -> String {
    Vec::from_iter((0..cards).map(|ordinal| ordinal.to_string())).join(",")
}

impl Resolver<'_> {
    /// The container's cards and MIG instances, of either vendor.
    pub(super) fn gpus_of(
        &self,
        context: ContainerContext,
    ) -> impl Iterator<Item = &DeviceAllocation> {
        let of_container = self
            .allocations
            .iter()
            .filter(move |devices| devices.container == context.container.name);
        of_container.filter(|devices| is_gpu(&devices.resource))
    }

    pub(super) fn nvidia_ids(&self, context: ContainerContext) -> BTreeSet<String> {
        let of_nvidia = self.gpus_of(context).filter(|devices| is_nvidia(&devices.resource));
        of_nvidia.flat_map(|devices| &devices.ids).map(|id| card_of(id).to_owned()).collect()
    }

    /// The container's AMD cards, each with its position among the machine's. AMD's plugin has ids
    /// of its own, and names the cards' files.
    pub(super) fn amd_cards(&self, context: ContainerContext) -> Vec<(usize, &str)> {
        let is_given = |id: &str| {
            let mut allocations =
                self.gpus_of(context).filter(|devices| devices.resource == names::AMD_GPU);
            allocations.any(|devices| {
                let mut named =
                    devices.options.devices.values().map(|device| PathBuf::from(&device.host_path));
                let files = self.gpus.files.get(id).map_or(&[][..], Vec::as_slice);
                devices.ids.iter().any(|given| given == id)
                    || named.any(|path| files.iter().any(|file| file.path == path))
            })
        };
        let all = self.gpus.amd_cards().iter().map(|card| card.id.as_str()).enumerate();
        all.filter(|(_, id)| is_given(id)).collect()
    }

    fn amd_files(&self, context: ContainerContext) -> Vec<PathBuf> {
        let cards = self.amd_cards(context);
        let common = (!cards.is_empty()).then(|| amd::common_file(&self.settings.host_root));
        let of_cards = cards.iter().flat_map(|(_, id)| self.gpus.files.get(*id)).flatten();
        of_cards.map(|file| file.path.clone()).chain(common).collect()
    }

    /// AMD's files belong to a group, usually `render`, that a pod's account may lack.
    pub(super) fn device_groups(&self, context: ContainerContext) -> Vec<u32> {
        // The primary device is only for displays, and its group has other devices too.
        let needed = self.amd_files(context).into_iter().filter(|path| {
            path.file_name().is_some_and(|name| !name.to_string_lossy().starts_with("card"))
        });
        let groups: BTreeSet<u32> =
            needed.filter_map(|path| Some(path.metadata().ok()?.gid())).collect();
        groups.into_iter().filter(|gid| *gid != 0).collect()
    }

    pub(super) fn add_gpus(
        &self,
        context: ContainerContext,
        resolved: &mut ContainerSpec,
    ) -> anyhow::Result<()> {
        let account = self.account.as_ref().filter(|_| resolved.image.is_none());
        let cap = self.caps.install(context.desired, &resolved.name, account)?;
        let Some(image) = &mut resolved.image else {
            if let Some(cap) = cap {
                let libraries = [cap.library().display().to_string()]
                    .into_iter()
                    .chain(resolved.env.remove(LD_PRELOAD));
                resolved.env.insert(LD_PRELOAD.into(), Vec::from_iter(libraries).join(":"));
            }
            return Ok(());
        };
        image.options.mounts.extend(cap.iter().flat_map(|cap| cap.mounts()));
        image.options.devices.extend(injection::devices(self.amd_files(context).into_iter()));
        self.inject_nvidia_devices(image)
    }

    /// Leaves in `nvidia_devices` only what Docker is to ask of the toolkit.
    fn inject_nvidia_devices(&self, image: &mut Image) -> anyhow::Result<()> {
        let ids = std::mem::take(&mut image.nvidia_devices);
        let has_cards_from_plugin =
            image.options.cdi_devices.iter().any(|name| name.contains("nvidia.com/"));
        if ids.is_empty() || has_cards_from_plugin {
            return Ok(());
        }
        let host_root = &self.settings.host_root;
        image.options.devices.extend(injection::nvidia_devices(host_root, self.gpus, &ids));
        match self.docker.method(self.settings, &ids) {
            GpuInjection::Cdi => {
                image.options.cdi_devices.extend(cdi::device_names(cdi::NVIDIA_KIND, &ids))
            }
            GpuInjection::Toolkit => image.nvidia_devices = ids,
            GpuInjection::Mounts => {
                image.options.mounts.extend(injection::driver_mounts(host_root)?);
                image.library_dir = Some(injection::LIBRARY_DIR.to_owned());
            }
        }
        Ok(())
    }
}
