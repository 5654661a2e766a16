//! Keeps the processes of a cgroup from opening character devices, under either version of cgroups.
//!
//! A fence acts when a device is opened. A fence lasts as long as its cgroup, even if the process
//! that set the fence ends. The agent's few unsafe calls of NVML are here too.

mod bpf;
pub mod nvml;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// A character device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

/// For a cgroup of the `devices` controller of version 1.
pub fn deny_in_v1(cgroup: &Path, devices: &[DeviceNumber]) -> io::Result<()> {
    let mut rules = File::options().write(true).open(cgroup.join("devices.deny"))?;
    // Each device is denied by itself, since one minor cannot be allowed again once its major is denied.
    for DeviceNumber { major, minor } in devices {
        rules.write_all(format!("c {major}:{minor} rwm").as_bytes())?;
    }
    Ok(())
}

/// For a cgroup of version 2, which has a BPF program in place of the `devices` controller.
pub fn deny_in_v2(cgroup: &Path, devices: &[DeviceNumber]) -> io::Result<()> {
    let program = bpf::load_device_program(&bpf::denying(devices))?;
    bpf::attach_device_program(&program, &File::open(cgroup)?)
}
