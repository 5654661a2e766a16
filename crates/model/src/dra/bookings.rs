//! What claims have booked of one node's devices.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::allocation::{ClaimAllocation, DeviceResult};
use super::device_id::DeviceId;
use crate::amounts::Amounts;
use crate::is_default;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bookings {
    /// A device that has vanished stays here until its claims end.
    pub(super) devices: BTreeMap<DeviceId, DeviceUsage>,
    /// Sorted, so that a recount compares equal.
    #[serde(skip_serializing_if = "is_default")]
    shared: Vec<SharedBooking>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DeviceUsage {
    /// Allocations of the whole device.
    #[serde(skip_serializing_if = "is_default")]
    pub whole: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub shares: i64,
    #[serde(skip_serializing_if = "is_default")]
    pub consumed: Amounts,
}

impl DeviceUsage {
    pub fn is_idle(&self) -> bool {
        self.whole == 0 && self.shares == 0
    }

    pub fn add(&mut self, share: Option<&Amounts>, sign: i64) {
        match share {
            Some(share) => {
                self.shares += sign;
                self.consumed.add_all(share, sign.into());
            }
            None => self.whole += sign,
        }
    }
}

/// A claim that pods may share. Its devices are booked once, while anything uses it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SharedBooking {
    uid: Uuid,
    pub results: Vec<DeviceResult>,
    pub users: i64,
    /// How many of the users are charged for it.
    pub charged: i64,
    /// Its pods are to leave for a reservation, so no more may join them. Set only in a view.
    #[serde(skip)]
    pub is_closed: bool,
}

impl Bookings {
    pub fn is_empty(&self) -> bool {
        self.devices.is_empty() && self.shared.is_empty()
    }

    pub fn has_device(&self, id: &str) -> bool {
        self.devices.keys().any(|device| *device.0 == *id)
    }

    pub(crate) fn shared(&self, uid: Uuid) -> Option<&SharedBooking> {
        self.shared.iter().find(|booking| booking.uid == uid)
    }

    /// Another scheduler may have given a claim other devices than Berth did. Each counts by itself.
    fn position(&self, uid: Uuid, results: &[DeviceResult]) -> Result<usize, usize> {
        self.shared.binary_search_by(|each| (each.uid, &each.results[..]).cmp(&(uid, results)))
    }

    pub(crate) fn booking_of(&self, claim: &ClaimAllocation) -> Option<&SharedBooking> {
        Some(&self.shared[self.position(claim.shared?, &claim.results).ok()?])
    }

    /// Whether the claim is booked, and no pod is charged for it.
    pub fn is_uncharged(&self, claim: &ClaimAllocation) -> bool {
        self.booking_of(claim).is_some_and(|booking| booking.charged == 0)
    }

    /// Adds one user of the claim, or takes one away if `sign` is -1.
    pub fn add(&mut self, claim: &ClaimAllocation, sign: i64) {
        let Some(uid) = claim.shared else { return self.add_devices(&claim.results, sign) };
        let position = self.position(uid, &claim.results).unwrap_or_else(|position| {
            let results = claim.results.clone();
            let booking = SharedBooking { uid, results, users: 0, charged: 0, is_closed: false };
            self.shared.insert(position, booking);
            self.add_devices(&claim.results, 1);
            position
        });
        let booking = &mut self.shared[position];
        booking.users += sign;
        booking.charged += sign * i64::from(claim.is_charged);
        if booking.users == 0 {
            self.shared.remove(position);
            self.add_devices(&claim.results, -1);
        }
    }

    fn add_devices(&mut self, results: &[DeviceResult], sign: i64) {
        for result in results.iter().filter(|result| !result.has_admin_access) {
            let usage = self.devices.entry(result.device.clone()).or_default();
            usage.add(result.share.as_ref(), sign);
            if usage.is_idle() {
                self.devices.remove(&result.device);
            }
        }
    }

    /// Leaves free only what is also free in `other`.
    pub fn narrow_to(&mut self, other: &Self) {
        for booking in &mut self.shared {
            booking.is_closed |= other.position(booking.uid, &booking.results).is_err();
        }
        for (id, other) in &other.devices {
            let usage = self.devices.entry(id.clone()).or_default();
            usage.whole = usage.whole.max(other.whole);
            usage.shares = usage.shares.max(other.shares);
            usage.consumed.raise_to(&other.consumed);
        }
    }
}
