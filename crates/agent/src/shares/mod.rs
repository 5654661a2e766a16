//! Keeps each container within its share of GPU memory, under either kind of agent.
//!
//! - `cap`: the preloaded library's files, which refuse memory past the share.
//! - `driver_limit`: the same limit in the driver, where the driver has one.
//! - `backstop`: finds the pods that have got round both.

mod backstop;
mod cap;
mod driver_limit;

pub use backstop::{Backstop, GpuUse, shares_of};
pub use cap::{Cap, Caps};
pub use driver_limit::DriverLimits;
