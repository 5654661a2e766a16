//! AMD's cards, as the `amdgpu` driver shows them in sysfs. Each part of a partitioned card counts
//! as a card.

use std::path::{Path, PathBuf};

use berth_fence::DeviceNumber;
use berth_model::names;
use berth_model::node_info::{CardMetrics, DeviceInfo};
use berth_model::text::sanitize;

use super::GpuSample;
use super::files::DeviceFile;

const TOPOLOGY: &str = "sys/class/kfd/kfd/topology/nodes";
const DRM_MAJOR: u32 = 226;
/// Begins an id that ROCm knows the card by.
const UUID_PREFIX: &str = "GPU-";

/// The file that every user of any card needs.
pub fn common_file(host_root: &Path) -> PathBuf {
    host_root.join("dev/kfd")
}

/// `ROCR_VISIBLE_DEVICES` for these cards, each with its position among the machine's. ROCm numbers
/// only the cards that it can open.
pub fn visible_devices(cards: &[(usize, &str)], are_others_hidden: bool) -> String {
    let name = |(ordinal, (position, id)): (usize, &(usize, &str))| match id {
        _ if id.starts_with(UUID_PREFIX) => (*id).to_owned(),
        _ if are_others_hidden => ordinal.to_string(),
        _ => position.to_string(),
    };
    Vec::from_iter(cards.iter().enumerate().map(name)).join(",")
}

/// From a file with a line `NAME NUMBER` for each property.
fn property(file: &Path, name: &str) -> Option<u64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.trim().parse().ok())
}

struct Card {
    render_minor: u32,
    unique_id: u64,
    memory_mib: u32,
}

/// In the order in which ROCm numbers them.
fn find_cards(host_root: &Path) -> Vec<Card> {
    let nodes = (0..).map(|number| host_root.join(TOPOLOGY).join(format!("{number}")));
    let card = |node: PathBuf| {
        let properties = node.join("properties");
        // The processors are nodes too, and have no render device.
        let render_minor = property(&properties, "drm_render_minor").filter(|minor| *minor > 0)?;
        let bytes = property(&node.join("mem_banks/0/properties"), "size_in_bytes").unwrap_or(0);
        Some(Card {
            render_minor: render_minor.try_into().ok()?,
            unique_id: property(&properties, "unique_id").unwrap_or(0),
            memory_mib: (bytes >> 20) as u32,
        })
    };
    nodes.take_while(|node| node.exists()).filter_map(card).collect()
}

/// The card's render device, and its primary device, which reaches the same card.
fn device_files(host_root: &Path, drm_device: &Path, render_minor: u32) -> Vec<DeviceFile> {
    let file = |name: String, minor| DeviceFile {
        number: DeviceNumber { major: DRM_MAJOR, minor },
        path: host_root.join("dev/dri").join(name),
    };
    let primaries =
        drm_device.join("drm").read_dir().into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let minor = name.strip_prefix("card")?.parse().ok()?;
            Some(file(name, minor))
        });
    [file(format!("renderD{render_minor}"), render_minor)].into_iter().chain(primaries).collect()
}

pub fn add_to(sample: &mut GpuSample, host_root: &Path) {
    let cards = find_cards(host_root);
    for card in &cards {
        let render_name = format!("renderD{}", card.render_minor);
        let drm_device = host_root.join("sys/class/drm").join(&render_name).join("device");
        let read =
            |name| Some(std::fs::read_to_string(drm_device.join(name)).ok()?.trim().to_owned());
        // The parts of one card may share an id, and some cards have none.
        let is_unique = cards.iter().filter(|other| other.unique_id == card.unique_id).count() == 1;
        let id = match card.unique_id {
            unique_id @ 1.. if is_unique => format!("{UUID_PREFIX}{unique_id:016x}"),
            _ => render_name,
        };
        sample.files.insert(id.clone(), device_files(host_root, &drm_device, card.render_minor));
        let used_bytes = read("mem_info_vram_used").and_then(|text| text.parse::<u64>().ok());
        sample.metrics.push(CardMetrics {
            id: id.clone(),
            busy_percent: read("gpu_busy_percent").and_then(|text| text.parse().ok()),
            used_memory_mib: used_bytes.map(|bytes| bytes >> 20),
            memory_mib: card.memory_mib,
        });
        sample.devices.entry(names::AMD_GPU.to_owned()).or_default().push(DeviceInfo {
            id,
            model: sanitize(&read("product_name").unwrap_or_default()),
            memory_mib: card.memory_mib,
            numa: read("numa_node").and_then(|text| text.parse().ok()),
            ..DeviceInfo::default()
        });
    }
}
