//! What is left of each device and counter of a node, as a search takes devices and gives them back.

use super::allocation::{ClaimAllocation, DeviceResult};
use super::bookings::{Bookings, DeviceUsage};
use super::device::NodeDevices;
use crate::amounts::Amounts;
use crate::cards::{CardUsage, WHOLE_MILLI};

fn div_ceil(dividend: i128, divisor: i128) -> i128 {
    (dividend + divisor - 1) / divisor
}

/// Devices go by their position in the node's list.
pub(crate) struct Availability<'a> {
    pub node: &'a NodeDevices,
    pub usage: Vec<DeviceUsage>,
    counters_left: Vec<i128>,
}

impl<'a> Availability<'a> {
    pub fn new(node: &'a NodeDevices, bookings: Option<&Bookings>) -> Self {
        let mut counters_left: Vec<i128> =
            node.counters.iter().map(|counter| counter.size).collect();
        let mut usage = Vec::with_capacity(node.devices.len());
        for device in &node.devices {
            let booked = bookings.and_then(|bookings| bookings.devices.get(&device.id));
            for (counter, amount) in device.draws.iter().filter(|_| booked.is_some()) {
                counters_left[*counter] -= amount;
            }
            usage.push(booked.cloned().unwrap_or_default());
        }
        Self { node, usage, counters_left }
    }

    fn has_counters_for(&self, device: usize) -> bool {
        let mut draws = self.node.devices[device].draws.iter();
        draws.all(|(counter, amount)| *amount <= self.counters_left[*counter])
    }

    /// Whether the whole device, or `share` of it, is free.
    pub fn is_free(&self, device: usize, share: Option<&Amounts>) -> bool {
        let usage = &self.usage[device];
        if usage.is_idle() {
            return self.has_counters_for(device);
        }
        let mut capacities = self.node.devices[device].capacity.iter();
        usage.whole == 0
            && share.is_some_and(|share| {
                capacities
                    .all(|(name, all)| usage.consumed.get(name) + share.get(name) <= all.value)
            })
    }

    /// Takes the device or `share` of it, or gives that back if `sign` is -1.
    pub fn take(&mut self, device: usize, share: Option<&Amounts>, sign: i64) {
        let usage = &mut self.usage[device];
        let was_idle = usage.is_idle();
        usage.add(share, sign);
        if was_idle != usage.is_idle() {
            for (counter, amount) in &self.node.devices[device].draws {
                self.counters_left[*counter] -= i128::from(sign) * amount;
            }
        }
    }

    /// What taking the device costs later requests. A share of a device in use costs least, the
    /// tighter the less. A partition also costs every other that it would rule out, by its size.
    pub fn loss(&self, device: usize, share: Option<&Amounts>) -> i128 {
        let taken = &self.node.devices[device];
        let usage = &self.usage[device];
        if let Some(share) = share.filter(|_| !usage.is_idle()) {
            let mut consumed = usage.consumed.clone();
            consumed.add_all(share, 1);
            return i128::from(WHOLE_MILLI) - taken.fraction(&consumed) / 1000 - 1;
        }
        let Some(set) = self.node.counter_set_of(taken) else { return WHOLE_MILLI.into() };
        let drawn = |counter: usize| {
            let draw = taken.draws.iter().find(|(drawn, _)| *drawn == counter);
            draw.map_or(0, |(_, amount)| *amount)
        };
        let others = self.node.devices.iter().enumerate();
        let ruled_out = others.filter(|(position, other)| {
            let mut draws = other.draws.iter();
            self.node.counter_set_of(other) == Some(set)
                && self.is_free(*position, None)
                && draws.any(|(at, amount)| amount + drawn(*at) > self.counters_left[*at])
        });
        let draws = ruled_out.flat_map(|(_, other)| &other.draws);
        let sizes = draws.map(|(at, amount)| amount * 1000 / self.node.counters[*at].size.max(1));
        i128::from(WHOLE_MILLI) + sizes.sum::<i128>()
    }

    /// How a GPU shows as a card: idle only if all of it could be given out. Parts round up, so that
    /// evicting all of a card's pods is seen to free all of it.
    pub fn card_usage(&self, device: usize) -> CardUsage {
        let gpu = &self.node.devices[device];
        let usage = &self.usage[device];
        let milli = if usage.whole > 0 {
            WHOLE_MILLI.into()
        } else if usage.shares > 0 {
            div_ceil(gpu.fraction(&usage.consumed), 1000)
        } else if self.has_counters_for(device) {
            0
        } else {
            let lacking = gpu.draws.iter().map(|(counter, amount)| {
                let lacking = (amount - self.counters_left[*counter]).clamp(0, *amount);
                div_ceil(lacking * i128::from(WHOLE_MILLI), *amount.max(&1))
            });
            div_ceil(lacking.sum(), gpu.draws.len() as i128).max(1)
        };
        let milli = milli as i64;
        let memory_mib = i64::from(gpu.memory_mib()) * milli / i64::from(WHOLE_MILLI);
        CardUsage { milli, memory_mib, whole: usage.whole.min(1) }
    }

    /// Takes the results, if each is a device of the node and is free.
    fn try_take(&mut self, results: &[DeviceResult]) -> bool {
        results.iter().all(|result| {
            let Some(device) = self.node.position(&result.device) else { return false };
            if result.has_admin_access {
                return true;
            }
            let is_free = self.is_free(device, result.share.as_ref());
            self.take(device, result.share.as_ref(), 1);
            is_free
        })
    }
}

impl NodeDevices {
    /// Whether the devices of all `claims` are free at once, beside `bookings`.
    pub fn have_room_for<'c>(
        &self,
        claims: impl IntoIterator<Item = &'c ClaimAllocation>,
        bookings: Option<&Bookings>,
    ) -> bool {
        let mut availability = Availability::new(self, bookings);
        claims.into_iter().all(|claim| availability.try_take(&claim.results))
    }

    /// The claim without its devices of no one node, and those that have vanished.
    pub(crate) fn local_part(&self, claim: &ClaimAllocation) -> ClaimAllocation {
        let mut local = claim.clone();
        local.results.retain(|result| self.position(&result.device).is_some());
        local
    }

    /// How many of the devices that count as `resource` are free. `None` if none counts as that.
    pub(crate) fn count_free(&self, resource: &str, bookings: Option<&Bookings>) -> Option<i128> {
        let positions = self.by_resource.get(resource)?;
        let availability = Availability::new(self, bookings);
        Some(positions.iter().filter(|at| availability.is_free(**at, None)).count() as i128)
    }

    /// Whether a device is in two claims, or a capacity or a counter is overdrawn.
    pub(crate) fn are_overbooked(&self, bookings: &Bookings) -> bool {
        let availability = Availability::new(self, Some(bookings));
        let is_over = |(device, usage): (&super::Device, &DeviceUsage)| {
            usage.whole + usage.shares.min(1) > 1
                || device.capacity.iter().any(|(name, all)| usage.consumed.get(name) > all.value)
        };
        self.devices.iter().zip(&availability.usage).any(is_over)
            || availability.counters_left.iter().any(|left| *left < 0)
    }

    /// Each GPU's id, and how it shows as a card.
    pub(crate) fn card_usages(&self, bookings: &Bookings) -> Vec<(&str, CardUsage)> {
        let availability = Availability::new(self, Some(bookings));
        let cards = self.devices.iter().enumerate().filter(|(_, device)| device.is_card());
        cards.map(|(position, gpu)| (&*gpu.id.0, availability.card_usage(position))).collect()
    }
}
