//! Whether a pod's claims fit a node as it is now: the placement if they do, the reason if not.

mod explain;
mod place;

pub use self::explain::{DeviceObstacle, device_obstacle};
pub use self::place::{DeviceFit, DeviceRank, place_with_claims};
