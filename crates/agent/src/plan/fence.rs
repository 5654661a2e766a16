//! Which cards a plain process is kept from.

use std::collections::BTreeSet;
use std::path::PathBuf;

use berth_fence::DeviceNumber;
use berth_model::names;
use serde::{Deserialize, Serialize};

use super::{Planner, Subject};
use crate::gpus::files::{self, DeviceFile};
use crate::host::is_root;

#[derive(Clone, Serialize, Deserialize)]
pub struct Fence {
    /// Or why that is not known.
    pub denied: Result<Vec<DeviceNumber>, String>,
    /// The file of another's card. The process opens it first, to prove the fence.
    pub probe: Option<PathBuf>,
    /// Without the fence the pod fails. Otherwise it runs, and that is reported.
    pub is_required: bool,
    /// How many cards the driver then shows, numbered from 0. `None` for MIG instances, which keep their ids.
    pub cards: Option<usize>,
}

impl Planner<'_> {
    /// Its cards, and its MIG instances.
    fn devices_of(&self, subject: Subject) -> BTreeSet<String> {
        let of_container = self.allocations.iter().filter(|allocation| {
            allocation.container == subject.container.name
                && allocation.resource.starts_with("nvidia.com/")
        });
        let allocated = of_container.flat_map(|allocation| allocation.ids.iter().cloned());
        let all = subject.cards().map(|card| card.id).chain(allocated);
        // A plugin that slices a card in time calls each slice `UUID::N`.
        all.map(|id| id.split("::").next().unwrap_or_default().to_owned()).collect()
    }

    /// `None` if the machine has no card to keep it from.
    pub(super) fn fence(&self, subject: Subject) -> Option<Fence> {
        let known = &self.survey.files;
        let has_driver = files::has_nvidia_driver();
        if !self.settings.device_fence || (known.is_empty() && !has_driver) {
            return None;
        }
        let devices = self.devices_of(subject);
        let given: BTreeSet<&DeviceFile> =
            devices.iter().flat_map(|id| known.get(id)).flatten().collect();
        let mut foreign = known.values().flatten().filter(|file| !given.contains(file));
        let mut denied = if has_driver { files::all_nvidia_cards() } else { BTreeSet::new() };
        denied.extend(foreign.clone().map(|file| file.number));
        denied.retain(|number| given.iter().all(|file| file.number != *number));
        let has_instances = self.survey.devices.iter().any(|(resource, all)| {
            resource != names::GPU && all.iter().any(|instance| devices.contains(&instance.id))
        });
        Some(Fence {
            denied: match devices.iter().find(|id| !known.contains_key(*id)) {
                Some(id) => Err(format!("the driver does not say which device file {id} has")),
                None => Ok(Vec::from_iter(denied)),
            },
            probe: foreign.find(|file| file.path.exists()).map(|file| file.path.clone()),
            is_required: has_driver && is_root() && !subject.order.is_administrators(),
            cards: (!has_instances).then_some(devices.len()),
        })
    }
}

/// `CUDA_VISIBLE_DEVICES` where the driver shows only these cards. Some programs take only numbers.
pub fn ordinals(cards: usize) -> String {
    Vec::from_iter((0..cards).map(|ordinal| ordinal.to_string())).join(",")
}
