//! Dynamic Resource Allocation: the devices that ResourceSlices publish, what ResourceClaims ask of
//! them, and the search that matches the two on one node.

mod allocation;
mod availability;
mod bookings;
mod candidates;
mod device;
mod explain;
mod place;
mod request;
mod search;
mod selector;

pub use self::allocation::{ClaimAllocation, DeviceResult};
pub use self::bookings::Bookings;
pub use self::candidates::estimate;
pub use self::device::{
    Attribute, Counter, Device, DeviceCapacity, DeviceId, DeviceKind, NodeDevices, RequestPolicy,
    Unusable, ValidRange, format_quantity,
};
pub use self::explain::{DeviceObstacle, device_obstacle};
pub use self::place::{DeviceFit, DeviceRank, place_with_claims};
pub use self::request::{
    Alternative, ClaimSpec, ConstraintKind, DeviceConstraint, DeviceCount, DeviceRequest, Estimate,
    ExtendedRequest, PodClaim, PodClaims,
};
pub use self::selector::DeviceSelector;
