//! Where NVIDIA's driver is on the machine. Every path is below the setting `host_root`.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use berth_settings::AgentSettings;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

const NVML: &str = "libnvidia-ml.so.1";
/// The driver that GKE installs, with `bin` and `lib64` inside.
const GKE_DIR: &str = "home/kubernetes/bin/nvidia";
/// The root of the GPU Operator's driver container.
const OPERATOR_ROOT: &str = "run/nvidia/driver";

pub fn gke_dir(host_root: &Path) -> Option<PathBuf> {
    Some(host_root.join(GKE_DIR)).filter(|dir| dir.join("lib64").join(NVML).exists())
}

/// The folder of the driver's libraries.
pub fn library_dir(host_root: &Path) -> Option<PathBuf> {
    let of_debian = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let below_root = [
        &format!("{of_debian}/nvidia/current"),
        &of_debian,
        "usr/lib64",
        "usr/lib",
        "usr/local/nvidia/lib64",
    ];
    let roots = [host_root.join(OPERATOR_ROOT), host_root.to_owned()];
    let usual = roots.iter().flat_map(|root| below_root.map(|dir| root.join(dir)));
    let mut dirs = gke_dir(host_root).map(|dir| dir.join("lib64")).into_iter().chain(usual);
    dirs.find(|dir| dir.join(NVML).exists())
}

pub fn program(host_root: &Path, name: &str) -> Option<PathBuf> {
    let dirs = [&format!("{OPERATOR_ROOT}/usr/bin"), "usr/bin", "usr/local/nvidia/bin"];
    dirs.into_iter().map(|dir| host_root.join(dir).join(name)).find(|path| path.exists())
}

/// The folder of the driver's device files.
pub fn device_dir(host_root: &Path) -> PathBuf {
    let of_operator = host_root.join(OPERATOR_ROOT).join("dev");
    if of_operator.join("nvidiactl").exists() { of_operator } else { host_root.join("dev") }
}

/// Whether the GPU Operator has a driver here, and has yet to make containers able to use it.
pub fn is_operator_preparing(host_root: &Path) -> bool {
    let has_validated = |name: &str| host_root.join("run/nvidia/validations").join(name).exists();
    let has_driver = has_validated("driver-ready")
        || library_dir(host_root).is_some_and(|dir| dir.starts_with(host_root.join(OPERATOR_ROOT)));
    has_driver && !has_validated("toolkit-ready")
}

pub fn is_loaded(host_root: &Path) -> bool {
    device_dir(host_root).join("nvidiactl").exists()
}

/// An agent in a container may have no NVML of its own, or that of an earlier driver. It then loads
/// the machine's.
pub fn load_nvml(settings: &AgentSettings) -> Result<Nvml, NvmlError> {
    let load = |path: &Path| Nvml::builder().lib_path(path.as_os_str()).init();
    let is_default = settings.nvml_library == Path::new(NVML);
    match (load(&settings.nvml_library), library_dir(&settings.host_root)) {
        (Err(_), Some(dir)) if is_default => load(&dir.join(NVML)),
        (loaded, _) => loaded,
    }
}

/// How many NVIDIA cards are on the PCI bus, less those that are passed to virtual machines.
pub fn cards_on_bus(host_root: &Path) -> usize {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CONTROLLER: &str = "0x03";
    let is_card = |device: &PathBuf| {
        let read = |name| std::fs::read_to_string(device.join(name)).unwrap_or_default();
        read("vendor").trim() == NVIDIA
            && read("class").starts_with(DISPLAY_CONTROLLER)
            && !device.join("driver").read_link().is_ok_and(|driver| driver.ends_with("vfio-pci"))
    };
    let devices = host_root.join("sys/bus/pci/devices").read_dir().into_iter().flatten().flatten();
    devices.map(|entry| entry.path()).filter(is_card).count()
}

/// Whether the driver is loaded without its module for unified memory, which CUDA needs.
pub fn lacks_uvm(host_root: &Path) -> bool {
    is_loaded(host_root) && !device_dir(host_root).join("nvidia-uvm").exists()
}

/// CUDA loads this module by a setuid program at its first use, which a pod may not run.
pub fn load_uvm() -> anyhow::Result<()> {
    let status = Command::new("nvidia-modprobe").args(["-u", "-c=0"]).status();
    let status = status.context("running nvidia-modprobe")?;
    ensure!(status.success(), "nvidia-modprobe ended with {status}");
    Ok(())
}
