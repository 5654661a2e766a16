//! Every transition of pods, gangs, Jobs, leases and resizes, as one pure function.
//!
//! A ledger locks and loads the rows that a [`Command`] needs into a [`State`], calls
//! [`transition`], and applies the [`Delta`]. It then does the same for each of the delta's
//! [`FollowUps`], in the same transaction. Postgres and [`MemoryLedger`] differ only in how they
//! load and apply.
//!
//! What a pod's exit leads to is decided in `transitions/exit.rs`.

pub mod agent;
pub mod allocation;
pub mod command;
mod delta;
pub mod feed;
mod follow_ups;
pub mod job;
pub mod journal;
pub mod memory;
pub mod pod;
mod rejection;
pub mod resize;
mod state;
#[cfg(test)]
mod tests;
mod transitions;

pub use command::Command;
pub use delta::Delta;
pub use follow_ups::FollowUps;
pub use memory::MemoryLedger;
pub use rejection::{Rejection, mirrored_from_kubernetes};
pub use state::{IdSource, MemberCounts, State};
pub use transitions::transition;
