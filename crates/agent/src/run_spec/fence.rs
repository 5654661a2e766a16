//! Which cards a plain process is kept from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use berth_fence::DeviceNumber;
use berth_model::names;
use serde::{Deserialize, Serialize};

use super::{ContainerContext, Resolver};
use crate::gpus::files::{self, DeviceFile};
use crate::gpus::{amd, driver};
use crate::host::is_root;

#[derive(Clone, Serialize, Deserialize)]
pub struct Fence {
    /// The devices to deny, or why they are not known.
    pub denied: Result<Vec<DeviceNumber>, String>,
    /// The device file of a denied card. The process first tries to open the file, to prove the fence.
    pub probe: Option<PathBuf>,
    /// Whether the pod fails if the fence cannot be set. Otherwise the pod runs, and gets a condition.
    pub is_required: bool,
    /// How many cards the driver shows inside the fence, numbered from 0. `None` for MIG instances,
    /// which keep their ids, and beside AMD's cards.
    #[serde(rename = "cards")]
    pub visible_card_count: Option<usize>,
    /// `ROCR_VISIBLE_DEVICES` inside the fence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rocr_devices: Option<String>,
}

impl Resolver<'_> {
    /// `None` if the machine has no card to keep the process from.
    pub(super) fn fence(&self, context: ContainerContext) -> Option<Fence> {
        let known = &self.gpus.files;
        let has_driver = driver::is_loaded(&self.settings.host_root);
        if !self.settings.device_fence || (known.is_empty() && !has_driver) {
            return None;
        }
        let devices = self.nvidia_ids(context);
        let amd_cards = self.amd_cards(context);
        let ids = devices.iter().map(String::as_str).chain(amd_cards.iter().map(|(_, id)| *id));
        let given: BTreeSet<&DeviceFile> = ids.flat_map(|id| known.get(id)).flatten().collect();
        let has_real_cards = has_driver || !self.gpus.amd_cards().is_empty();
        let mut foreign = known.values().flatten().filter(|file| !given.contains(file));
        let mut denied = if has_driver { files::all_nvidia_cards() } else { BTreeSet::new() };
        denied.extend(foreign.clone().map(|file| file.number));
        denied.retain(|number| given.iter().all(|file| file.number != *number));
        let has_instances = self.gpus.devices.iter().any(|(resource, all)| {
            resource != names::GPU && all.iter().any(|instance| devices.contains(&instance.id))
        });
        Some(Fence {
            denied: match devices.iter().find(|id| !known.contains_key(*id)) {
                Some(id) => Err(format!("the driver does not say which device file {id} has")),
                None => Ok(Vec::from_iter(denied)),
            },
            probe: foreign.find(|file| file.path.exists()).map(|file| file.path.clone()),
            is_required: has_real_cards && is_root() && !context.desired.is_trusted(),
            visible_card_count: (!has_instances && amd_cards.is_empty()).then_some(devices.len()),
            rocr_devices: (!amd_cards.is_empty()).then(|| amd::visible_devices(&amd_cards, true)),
        })
    }
}
