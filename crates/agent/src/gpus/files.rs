//! The device files of cards, which are what a fence keeps a process from.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fence::DeviceNumber;
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use serde::{Deserialize, Serialize};

const NVIDIA_MAJOR: u32 = 195;
/// Minors 254 and 255 are common to all cards, and stay open.
const NVIDIA_MINORS: std::ops::Range<u32> = 0..254;
/// The files that a user of any card may need.
pub const COMMON_TO_NVIDIA: [&str; 4] =
    ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"];
/// Linux keeps this major for local use, so no driver has it.
const FAKE_MAJOR: u32 = 120;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceFile {
    pub number: DeviceNumber,
    pub path: PathBuf,
}

/// For each card and MIG instance, the files that a process must open to use the device.
pub type DeviceFiles = BTreeMap<String, Vec<DeviceFile>>;

pub fn common_to_nvidia(device_dir: &Path) -> impl Iterator<Item = PathBuf> {
    COMMON_TO_NVIDIA.into_iter().map(|name| device_dir.join(name))
}

/// Where a container sees a device file of the machine.
pub fn path_in_container(path: &Path) -> String {
    let path = path.to_string_lossy();
    format!("/dev/{}", path.rsplit("/dev/").next().unwrap_or_default())
}

/// Every number that a card can have, so that a card which NVML does not list is fenced too.
pub fn all_nvidia_cards() -> BTreeSet<DeviceNumber> {
    NVIDIA_MINORS.map(|minor| DeviceNumber { major: NVIDIA_MAJOR, minor }).collect()
}

pub fn of_card(device_dir: &Path, minor: u32) -> DeviceFile {
    let number = DeviceNumber { major: NVIDIA_MAJOR, minor };
    DeviceFile { number, path: device_dir.join(format!("nvidia{minor}")) }
}

/// The files that a MIG instance needs beside its card's.
pub fn of_instance(host_root: &Path, card_minor: u32, ids: (u32, u32)) -> Option<Vec<DeviceFile>> {
    let read = |path| std::fs::read_to_string(host_root.join(path)).ok();
    let minors = read("proc/driver/nvidia-caps/mig-minors")?;
    capabilities(
        &super::driver::device_dir(host_root),
        &read("proc/devices")?,
        &minors,
        card_minor,
        ids,
    )
}

fn capabilities(
    device_dir: &Path,
    majors: &str,
    minors: &str,
    card_minor: u32,
    (gpu_instance, compute_instance): (u32, u32),
) -> Option<Vec<DeviceFile>> {
    let major = majors.lines().find_map(|line| line.strip_suffix(" nvidia-caps"))?;
    let major = major.trim().parse().ok()?;
    let gpu_instance = format!("gpu{card_minor}/gi{gpu_instance}");
    let names =
        [format!("{gpu_instance}/access "), format!("{gpu_instance}/ci{compute_instance}/access ")];
    let file = |name: &String| {
        let minor = minors.lines().find_map(|line| line.strip_prefix(name))?.trim().parse().ok()?;
        let path = device_dir.join(format!("nvidia-caps/nvidia-cap{minor}"));
        Some(DeviceFile { number: DeviceNumber { major, minor }, path })
    };
    names.iter().map(file).collect()
}

/// Makes a file for each fake card, which takes root, and gives their folder. The folder is in /dev,
/// since most other file systems are mounted `nodev`. Agents with as many cards share one folder.
pub fn make_fake(ids: &[&str]) -> std::io::Result<(PathBuf, DeviceFiles)> {
    let dir = PathBuf::from(format!("/dev/berth-fake-gpus-{}", ids.len()));
    std::fs::create_dir_all(&dir)?;
    std::fs::set_permissions(&dir, PermissionsExt::from_mode(0o755))?;
    let mut files = DeviceFiles::new();
    for (id, minor) in ids.iter().zip(0..) {
        let path = dir.join(id);
        let device = makedev(FAKE_MAJOR, minor);
        match mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), device) {
            Ok(()) | Err(rustix::io::Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666))?;
        let number = DeviceNumber { major: FAKE_MAJOR, minor };
        files.insert((*id).to_owned(), vec![DeviceFile { number, path }]);
    }
    Ok((dir, files))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mig_instance_needs_the_capabilities_of_its_two_levels() {
        let majors =
            "Character devices:\n195 nvidia\n508 nvidia-caps-imex-channels\n509 nvidia-caps\n";
        let minors = "config 1\ngpu0/gi1/access 12\ngpu1/gi1/access 147\ngpu1/gi1/ci0/access 148\ngpu1/gi11/access 237\n";
        let files = capabilities(Path::new("/dev"), majors, minors, 1, (1, 0)).unwrap();
        let numbers = files.iter().map(|file| (file.number.major, file.number.minor));
        assert_eq!(Vec::from_iter(numbers), [(509, 147), (509, 148)]);
        assert_eq!(files[1].path, Path::new("/dev/nvidia-caps/nvidia-cap148"));
        assert_eq!(capabilities(Path::new("/dev"), majors, minors, 0, (1, 0)), None);
    }
}
