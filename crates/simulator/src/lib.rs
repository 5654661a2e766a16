//! The services' own decision cores, in virtual time and with no servers. Deterministic.

mod protocol;
mod report;
mod scenario;
mod world;

pub use protocol::{Figure, Protocol, ProtocolError, Trial, Workload};
pub use report::{ReasonCount, Report, Waits};
pub use scenario::Scenario;
pub use world::World;
