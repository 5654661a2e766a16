//! The answer to an Allocate: what a container needs to use its cards, on this node's runtime.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::bail;
use berth_devices::pb::plugin::{CdiDevice, ContainerAllocateResponse, DeviceSpec, Mount};
use berth_model::run::RunOptions;
use berth_settings::GpuInjection;

use super::KubeletAgent;
use crate::gpus::driver;
use crate::injection::{self, cdi};

impl KubeletAgent {
    /// Writes Berth's CDI spec if the node needs one. Gives the kind of the spec that names these
    /// cards, if any does.
    pub(super) fn prepare_cdi(&self, ids: &[String]) -> anyhow::Result<Option<&'static str>> {
        let host_root = &self.settings.host_root;
        let specs = cdi::Specs::of_machine(host_root);
        // The Operator's spec comes first, since one of the node's own may be of an older driver.
        if let Some(spec) = specs.split_by_card(&self.gpus.latest()) {
            specs.write(host_root, &spec)?;
            return Ok(Some(cdi::BERTH_KIND));
        }
        Ok(specs.has_nvidia_devices(host_root, ids).then_some(cdi::NVIDIA_KIND))
    }

    /// Adds the cards and their driver. `NVIDIA_VISIBLE_DEVICES` is set whatever the method, so the
    /// toolkit serves a runtime that has CDI off.
    pub(super) fn inject(&self, ids: &[String], options: &mut RunOptions) -> anyhow::Result<()> {
        if self.settings.fake_gpus.is_some() {
            return Ok(());
        }
        let host_root = &self.settings.host_root;
        let on_gke = driver::gke_dir(host_root).map(|_| GpuInjection::Mounts);
        let mut devices = injection::nvidia_devices(host_root, &self.gpus.latest(), ids);
        let mut mounts = BTreeMap::new();
        match self.settings.gpu_injection.or(on_gke) {
            Some(GpuInjection::Toolkit) => {}
            Some(GpuInjection::Mounts) => mounts = injection::driver_mounts(host_root)?,
            method @ (Some(GpuInjection::Cdi) | None) => match self.prepare_cdi(ids)? {
                Some(kind) => options.cdi_devices.extend(cdi::device_names(kind, ids)),
                None if method.is_none() => {}
                None => bail!("gpu_injection is cdi, and no CDI spec names the cards"),
            },
        }
        let of_devices = devices.values_mut().map(|device| &mut device.host_path);
        for path in of_devices.chain(mounts.values_mut().map(|mount| &mut mount.host_path)) {
            *path =
                Path::new("/").join(Path::new(path).strip_prefix(host_root)?).display().to_string();
        }
        options.devices.extend(devices);
        options.mounts.extend(mounts);
        Ok(())
    }
}

pub fn response(options: RunOptions) -> ContainerAllocateResponse {
    let mounts = options.mounts.into_iter().map(|(container_path, mount)| Mount {
        container_path,
        host_path: mount.host_path,
        read_only: mount.is_read_only,
    });
    let devices = options.devices.into_iter().map(|(container_path, device)| DeviceSpec {
        container_path,
        host_path: device.host_path,
        permissions: device.permissions,
    });
    ContainerAllocateResponse {
        envs: options.envs,
        mounts: mounts.collect(),
        devices: devices.collect(),
        annotations: options.annotations,
        cdi_devices: options.cdi_devices.into_iter().map(|name| CdiDevice { name }).collect(),
    }
}
