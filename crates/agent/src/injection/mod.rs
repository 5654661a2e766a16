//! How NVIDIA's cards and driver get into a container, under Docker or a kubelet.
//!
//! Whatever the method, the cards' device files are listed too. A runtime forgets the files that
//! NVIDIA's hook adds whenever the container's cgroup is updated, as by a resize or by systemd.

pub mod cdi;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use berth_model::run::{HostDevice, HostMount};
use berth_settings::{AgentSettings, GpuInjection};
use rustix::fs::{major, minor};

use crate::gpus::{GpuSample, driver, files};
use crate::host::docker;

/// Where CUDA's images look for a driver that is mounted.
const DRIVER_DIR: &str = "/usr/local/nvidia";
pub const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
/// The programs by which Docker serves a request for the `nvidia` driver.
const TOOLKIT_HOOKS: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-cdi-hook"];

/// The files that exist among `paths`, by their paths in a container.
pub fn devices(paths: impl Iterator<Item = PathBuf>) -> BTreeMap<String, HostDevice> {
    let device = |path: PathBuf| {
        let device = HostDevice { host_path: path.display().to_string(), permissions: "rw".into() };
        (files::path_in_container(&path), device)
    };
    paths.filter(|path| path.exists()).map(device).collect()
}

/// The device files of these cards or MIG instances, and the files that all cards have in common.
/// Also makes their links in /dev/char.
pub fn nvidia_devices(
    host_root: &Path,
    gpus: &GpuSample,
    ids: &[String],
) -> BTreeMap<String, HostDevice> {
    let of_cards =
        ids.iter().flat_map(|id| gpus.files.get(id)).flatten().map(|file| file.path.clone());
    let device_dir = driver::device_dir(host_root);
    let devices = devices(of_cards.chain(files::common_to_nvidia(&device_dir)));
    for device in devices.values() {
        // Only root can make the link, and a newer runc does not need it.
        let _ = link_by_number(host_root, Path::new(&device.host_path));
    }
    devices
}

/// runc 1.1 tells systemd only of the devices that have a link in /dev/char, and systemd takes the
/// others away at its next reload. NVIDIA's driver makes no such links.
fn link_by_number(host_root: &Path, device: &Path) -> anyhow::Result<()> {
    let number = device.metadata()?.rdev();
    let dir = host_root.join("dev/char");
    let target = Path::new("/").join(device.strip_prefix(host_root)?);
    let link = dir.join(format!("{}:{}", major(number), minor(number)));
    Ok(std::os::unix::fs::symlink(target, link)?)
}

/// Not the toolkit's libraries, nor those of the driver's settings program.
fn is_driver_library(name: &str) -> bool {
    let begins_with = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    name.contains(".so")
        && begins_with(&[
            "libcuda.so",
            "libcudadebugger.",
            "libnvcuvid.",
            "libnvoptix.",
            "libnvidia-",
        ])
        && !begins_with(&["libnvidia-container", "libnvidia-gtk", "libnvidia-wayland"])
}

/// The driver's libraries and `nvidia-smi`, by their paths in a container.
pub fn driver_mounts(host_root: &Path) -> anyhow::Result<BTreeMap<String, HostMount>> {
    let mount =
        |path: &Path| HostMount { host_path: path.display().to_string(), is_read_only: true };
    if let Some(dir) = driver::gke_dir(host_root) {
        return Ok([(DRIVER_DIR.to_owned(), mount(&dir))].into());
    }
    let dir = driver::library_dir(host_root)
        .context("the libraries of NVIDIA's driver were not found")?;
    let mut mounts = BTreeMap::new();
    for entry in dir.read_dir().with_context(|| format!("reading {}", dir.display()))? {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if is_driver_library(&name) && path.is_file() {
            mounts.insert(format!("{LIBRARY_DIR}/{name}"), mount(&path));
        }
    }
    if let Some(program) = driver::program(host_root, "nvidia-smi") {
        mounts.insert("/usr/bin/nvidia-smi".to_owned(), mount(&program));
    }
    Ok(mounts)
}

/// What this machine's Docker can do for NVIDIA's cards.
#[derive(Default)]
pub struct DockerSupport {
    /// The CDI specs that Docker reads. There are none unless it has CDI on.
    pub specs: cdi::Specs,
    pub has_toolkit: bool,
}

impl DockerSupport {
    pub async fn find(settings: &AgentSettings) -> Result<Self, bollard::errors::Error> {
        let info = docker::connect(&settings.docker_socket).await?.info().await?;
        let dirs = info.cdi_spec_dirs.into_iter().flatten().map(PathBuf::from);
        Ok(Self {
            specs: cdi::Specs::read(dirs),
            has_toolkit: TOOLKIT_HOOKS.iter().any(|name| which::which(name).is_ok()),
        })
    }

    pub fn method(&self, settings: &AgentSettings, ids: &[String]) -> GpuInjection {
        settings.gpu_injection.unwrap_or(
            if self.specs.has_nvidia_devices(&settings.host_root, ids) {
                GpuInjection::Cdi
            } else if self.has_toolkit {
                GpuInjection::Toolkit
            } else {
                GpuInjection::Mounts
            },
        )
    }
}
