//! Which cards a plain process is kept from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use berth_fence::DeviceNumber;
use berth_model::names;
use serde::{Deserialize, Serialize};

use super::{ContainerContext, Resolver};
use crate::gpus::files::{self, DeviceFile};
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
    /// which keep their ids.
    #[serde(rename = "cards")]
    pub visible_card_count: Option<usize>,
}

impl Resolver<'_> {
    /// The container's cards and MIG instances.
    fn devices_of(&self, context: ContainerContext) -> BTreeSet<String> {
        let of_container = self.allocations.iter().filter(|allocation| {
            allocation.container == context.container.name
                && allocation.resource.starts_with("nvidia.com/")
        });
        let allocated = of_container.flat_map(|allocation| allocation.ids.iter().cloned());
        let all = context.cards().map(|card| card.id).chain(allocated);
        // A plugin that slices a card in time calls each slice `UUID::N`.
        all.map(|id| id.split("::").next().unwrap_or_default().to_owned()).collect()
    }

    /// `None` if the machine has no card to keep the process from.
    pub(super) fn fence(&self, context: ContainerContext) -> Option<Fence> {
        let known = &self.gpus.files;
        let has_driver = files::has_nvidia_driver();
        if !self.settings.device_fence || (known.is_empty() && !has_driver) {
            return None;
        }
        let devices = self.devices_of(context);
        let given: BTreeSet<&DeviceFile> =
            devices.iter().flat_map(|id| known.get(id)).flatten().collect();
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
            is_required: has_driver && is_root() && !context.desired.is_trusted(),
            visible_card_count: (!has_instances).then_some(devices.len()),
        })
    }
}

/// `CUDA_VISIBLE_DEVICES` where the driver shows only these cards. Some programs take only numbers.
pub fn visible_ordinals(cards: usize) -> String {
    Vec::from_iter((0..cards).map(|ordinal| ordinal.to_string())).join(",")
}
