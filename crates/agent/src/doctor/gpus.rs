//! The driver, the cards, the cap, and the way into containers.

use std::path::Path;

use berth_model::reason::counted;
use berth_settings::{AgentSettings, GpuInjection};
use nvml_wrapper::Nvml;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::error::NvmlError;

use super::Findings;
use crate::gpus::nvml::{NvidiaCards, watch_xids};
use crate::gpus::{Faults, GpuSample, amd, driver};
use crate::injection::{self, DockerSupport};
use crate::shares::Caps;
use crate::{host, supervisor};

pub fn check_cards(
    settings: &AgentSettings,
    state_dir: &Path,
    findings: &mut Findings,
) -> GpuSample {
    let mut sample = GpuSample::default();
    if let Some(fake) = &settings.fake_gpus {
        findings.ok("driver", format!("none is used, for {}", counted(fake.count, "pretend card")));
        return sample;
    }
    let on_bus = driver::cards_on_bus(&settings.host_root);
    match driver::load_nvml(settings) {
        Ok(nvml) => {
            sample =
                NvidiaCards::new(&nvml, settings).sample(&mut Faults::load(settings, state_dir));
            check_driver(settings, &nvml, on_bus, findings);
        }
        Err(NvmlError::LibloadingError(_)) if on_bus == 0 => {}
        Err(error) => {
            let remedy = match error {
                NvmlError::LibloadingError(_) => {
                    "install NVIDIA's driver, or name its library by nvml_library"
                }
                NvmlError::LibRmVersionMismatch => {
                    "restart the machine, to load the driver that is installed"
                }
                _ => "see what nvidia-smi and the kernel's log say",
            };
            findings.fail("driver", format!("NVML does not start: {error}"), remedy);
        }
    }
    amd::add_to(&mut sample, &settings.host_root);
    for (resource, devices) in &sample.devices {
        let healthy = devices.iter().filter(|device| device.is_healthy()).count();
        findings.ok(
            "cards",
            format!("{healthy} healthy {resource}, of the model {}", devices[0].model),
        );
        for device in devices {
            if let Some(why) = device.health.fault() {
                let remedy = "berth drain the node, run nvidia-smi --gpu-reset or restart it, and berth uncordon it";
                findings.fail("cards", format!("{} has failed: {why}", device.id), remedy);
            }
        }
    }
    if sample.devices.is_empty() && on_bus == 0 {
        findings.ok("cards", "this machine has no NVIDIA or AMD card");
    }
    sample
}

fn check_driver(settings: &AgentSettings, nvml: &Nvml, on_bus: usize, findings: &mut Findings) {
    let count = nvml.device_count().unwrap_or(0);
    let version = nvml.sys_driver_version().unwrap_or_else(|_| "of an unknown version".into());
    findings.ok("driver", format!("NVIDIA's driver {version} has {}", counted(count, "card")));
    if (count as usize) < on_bus {
        let message = format!("the PCI bus has {on_bus} cards, and the driver only {count}");
        findings.warn(
            "driver",
            message,
            "look for NVRM in the kernel's log, unless this is a container",
        );
    }
    if driver::lacks_uvm(&settings.host_root) {
        match which::which("nvidia-modprobe") {
            Ok(_) => {
                findings.ok("driver", "/dev/nvidia-uvm is missing, and the agent will make it")
            }
            Err(_) => findings.fail(
                "driver",
                "CUDA needs /dev/nvidia-uvm, which is missing",
                "install nvidia-modprobe",
            ),
        }
    }
    let slowdowns = ThrottleReasons::HW_SLOWDOWN
        | ThrottleReasons::HW_THERMAL_SLOWDOWN
        | ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN
        | ThrottleReasons::SW_THERMAL_SLOWDOWN;
    let devices: Vec<_> = (0..count).filter_map(|index| nvml.device_by_index(index).ok()).collect();
    for device in &devices {
        let id = device.uuid().unwrap_or_default();
        if let Err(error) = watch_xids(nvml, device) {
            let message = format!("the Xid errors of {id} cannot be watched: {error:#}");
            findings.warn(
                "driver",
                message,
                "watch the kernel's log for them, or use a newer driver",
            );
        }
        if device.current_throttle_reasons().is_ok_and(|reasons| reasons.intersects(slowdowns)) {
            findings.warn(
                "clocks",
                format!("{id} is slowed by heat or by its power supply"),
                "check its cooling and its power",
            );
        }
    }
    if devices.iter().any(|device| device.is_in_persistent_mode().is_ok_and(|is_on| !is_on)) {
        findings.warn(
            "driver",
            "persistence mode is off, so cards are slow to start",
            "enable nvidia-persistenced",
        );
    }
}

pub fn check_cap(
    settings: &AgentSettings,
    state_dir: &Path,
    sample: &GpuSample,
    findings: &mut Findings,
) {
    if sample.cards().is_empty() && settings.fake_gpus.is_none() {
        return;
    }
    if !settings.gpu_cap {
        return findings.warn("cap", "shares are not capped", "turn the setting gpu_cap on");
    }
    let nobody =
        host::accounts::Account { name: "nobody".into(), uid: 65_534, gid: 65_534, home: None };
    let checked = Caps::new(settings, state_dir)
        .map_err(anyhow::Error::new)
        .and_then(|caps| caps.check(Some(&nobody)));
    match checked {
        Err(error) => findings.fail("cap", format!("pods with shares would fail: {error:#}"), "set gpu_cap_dir to another folder"),
        Ok(()) if sample.has_memory_limits && supervisor::has_cgroups_v2() && host::is_root() => {
            findings.ok("cap", "shares are capped by the driver and by Berth's library");
        }
        Ok(()) => findings.ok("cap", "shares are capped by Berth's library; the driver's own limit needs R615, cgroups v2 and root"),
    }
}

pub async fn check_containers(
    settings: &AgentSettings,
    sample: &GpuSample,
    findings: &mut Findings,
) {
    if !settings.allow.containers {
        return findings.ok("containers", "this node does not allow them");
    }
    let docker = match DockerSupport::find(settings).await {
        Ok(docker) => docker,
        Err(error) => {
            let message =
                format!("Docker does not answer at {}: {error}", settings.docker_socket.display());
            return findings.warn(
                "containers",
                message,
                "to run pods with images, start Docker and let this user reach it",
            );
        }
    };
    let ids: Vec<String> = sample.cards().iter().map(|card| card.id.clone()).collect();
    if ids.is_empty() {
        return findings.ok("containers", "Docker answers");
    }
    match docker.method(settings, &ids) {
        GpuInjection::Cdi if docker.specs.has_nvidia_devices(&settings.host_root, &ids) => {
            findings.ok("containers", "cards reach them by CDI")
        }
        GpuInjection::Cdi => findings.fail(
            "containers",
            "Docker has no current CDI spec for the cards",
            "run nvidia-ctk cdi generate, or unset gpu_injection",
        ),
        GpuInjection::Toolkit if docker.has_toolkit => {
            findings.ok("containers", "cards reach them by NVIDIA's container toolkit")
        }
        GpuInjection::Toolkit => findings.fail(
            "containers",
            "NVIDIA's container toolkit was not found",
            "install it, or unset gpu_injection",
        ),
        GpuInjection::Mounts => match injection::driver_mounts(&settings.host_root) {
            Ok(_) => findings.ok(
                "containers",
                "the agent mounts the driver in them, without NVIDIA's container toolkit",
            ),
            Err(error) => findings.fail(
                "containers",
                format!("they can get no card: {error:#}"),
                "install NVIDIA's container toolkit",
            ),
        },
    }
}
