//! Dynamic Resource Allocation: the devices that ResourceSlices publish, what ResourceClaims ask of
//! them, and the search that matches the two on one node.

mod allocation;
pub(crate) mod availability;
mod bookings;
pub(crate) mod candidates;
mod device;
mod device_id;
mod request;
pub(crate) mod search;
mod selector;

pub use self::allocation::{ClaimAllocation, DeviceResult};
pub use self::bookings::Bookings;
pub use self::candidates::estimate;
pub use self::device::{
    Attribute, Counter, Device, DeviceCapacity, DeviceKind, NodeDevices, RequestPolicy, Unusable,
    ValidRange, format_quantity,
};
pub use self::device_id::DeviceId;
pub use self::request::{
    Alternative, ClaimSpec, ConstraintKind, DeviceConstraint, DeviceCount, DeviceRequest, Estimate,
    ExtendedRequest, PodClaim, PodClaims,
};
pub use self::selector::DeviceSelector;
