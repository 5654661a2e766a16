//! A node's usage by ResourceClaims. The GPUs of its slices are cards too, whose usage is derived
//! from the bookings: shares and partitions do not add up as thousandths do.

use std::sync::Arc;

use uuid::Uuid;

use super::NodeUsage;
use crate::amounts::Amounts;
use crate::cards::{Card, CardUsage, WHOLE_MILLI};
use crate::dra::{ClaimAllocation, NodeDevices};
use crate::names;
use crate::node::{CardSpec, Inventory};

impl NodeUsage {
    /// Whether a card is a device of a slice, now or when a claim got it.
    pub(crate) fn is_claimable(&self, card: &Card) -> bool {
        let is_published = |node: &Arc<NodeDevices>| node.cards().any(|gpu| gpu.id.0 == card.id);
        self.devices.as_ref().is_some_and(is_published)
            || self.bookings.as_ref().is_some_and(|bookings| bookings.has_device(&card.id))
    }

    /// Whether the node has cards, which only claims can get.
    #[inline]
    pub fn cards_need_claims(&self) -> bool {
        self.devices.is_some()
            && self.cards.iter().find(|card| card.present).is_some_and(|it| self.is_claimable(it))
    }

    /// Whether an agent or a device plugin gives out the node's GPUs, so that claims must not.
    pub(crate) fn gpus_are_plugins(&self) -> bool {
        let has_mig = || {
            let mut offered = self.capacity.iter();
            offered.any(|(name, amount)| name.starts_with(names::MIG_PREFIX) && amount > 0)
        };
        self.has_plugin_cards() || has_mig()
    }

    fn has_plugin_cards(&self) -> bool {
        self.present_cards() > 0 && !self.cards_need_claims()
    }

    /// Whether the node has an extended resource itself, so that no DeviceClass need serve it.
    pub fn offers(&self, resource: &str) -> bool {
        match resource {
            names::GPU => self.has_plugin_cards(),
            _ => self.capacity.get(resource) > 0,
        }
    }

    pub fn has_shared_claim(&self, uid: Uuid) -> bool {
        self.bookings.as_ref().is_some_and(|bookings| bookings.shared(uid).is_some())
    }

    /// See [`NodeDevices::extra_capacity`].
    pub fn extra_capacity(&self) -> Amounts {
        let devices = self.devices.as_ref().filter(|_| !self.gpus_are_plugins());
        devices.map(|devices| devices.extra_capacity()).unwrap_or_default()
    }

    /// How many of the devices that count as `resource` are free, if claims give out that resource.
    pub fn free_devices(&self, resource: &str) -> Option<i128> {
        self.devices.as_ref()?.count_free(resource, self.bookings.as_deref())
    }

    /// Whether a device is in two claims, or a capacity or a counter is overdrawn. Only requests for
    /// that device are held up by it.
    pub fn has_overbooked_device(&self) -> bool {
        let both = self.devices.as_ref().zip(self.bookings.as_ref());
        both.is_some_and(|(node, bookings)| node.are_overbooked(bookings))
    }

    /// A GPU that has vanished from its slice closes the node only if a plugin may have it now.
    pub(super) fn is_harmlessly_absent(&self, card: &Card) -> bool {
        !card.present && (self.has_agent() || (self.is_claimable(card) && !self.has_plugin_cards()))
    }

    /// The cards of the node's slices, unless `inventory` has the same GPUs.
    pub(super) fn cards_of_slices(&self, inventory: &Inventory) -> Vec<CardSpec> {
        let mut offered = inventory.capacity.iter();
        let has_plugin = !inventory.cards.is_empty()
            || offered.any(|(name, amount)| {
                (name.starts_with(names::MIG_PREFIX) || name == names::GPU_SLOT) && amount > 0
            });
        let gpus = self.devices.iter().filter(|_| !has_plugin).flat_map(|node| node.cards());
        gpus.map(|gpu| CardSpec { id: gpu.id.to_string(), memory_mib: gpu.memory_mib() }).collect()
    }

    /// Replaces the devices, and the allocations that are held with them.
    pub(super) fn set_devices(&mut self, devices: &Arc<NodeDevices>) {
        let old = self.devices.take();
        self.book(old.iter().flat_map(|old| &old.held), -1);
        self.book(&devices.held, 1);
        self.devices = (**devices != NodeDevices::default()).then(|| devices.clone());
    }

    pub(crate) fn book<'c>(
        &mut self,
        claims: impl IntoIterator<Item = &'c ClaimAllocation>,
        sign: i64,
    ) {
        let bookings = Arc::make_mut(self.bookings.get_or_insert_default());
        for claim in claims {
            bookings.add(claim, sign);
        }
        self.bookings.take_if(|bookings| bookings.is_empty());
    }

    /// Runs `change`, which may change the bookings or the devices, and derives the cards' usage anew.
    pub(super) fn with_derived_cards(&mut self, change: impl FnOnce(&mut Self)) {
        for slot in 0..self.cards.len() {
            if self.is_claimable(&self.cards[slot]) {
                self.cards[slot].used = CardUsage::default();
            }
        }
        change(self);
        let Some(bookings) = self.bookings.clone() else { return };
        let published = self.devices.as_ref().map(|node| node.card_usages(&bookings));
        for card in &mut self.cards {
            match published.iter().flatten().find(|(id, _)| *id == &*card.id) {
                Some((_, used)) if card.present => card.used = *used,
                _ if bookings.has_device(&card.id) => {
                    let memory_mib = card.memory_mib.into();
                    card.used = CardUsage { milli: WHOLE_MILLI.into(), memory_mib, whole: 1 };
                }
                _ => {}
            }
        }
    }
}
