//! The services' own decision cores, in virtual time and with no servers. Deterministic.

mod explain;
mod forecast;
mod obstacles;
mod protocol;
mod queueing;
mod report;
mod scenario;
mod scene;
#[cfg(test)]
mod tests;
mod world;

pub use berth_allocator::Options;
pub use explain::{Explanation, Holder, explain};
pub use forecast::{Forecast, Outlook, Start, Victim, forecast};
pub use protocol::{Figure, Protocol, ProtocolError, Trial, Workload};
pub use queueing::{Durations, QueueFigures, QueueTrial};
pub use report::{ReasonCount, Report, Waits};
pub use scenario::Scenario;
pub use scene::{InLine, Scene, lines};
pub use world::World;
