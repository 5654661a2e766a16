//! Who goes next, how much each queue may use, and who may reclaim capacity from whom. Pure.
//!
//! `docs/sharing.md` gives the rules.

mod ceilings;
mod guarantee;
mod order;
pub mod past_usage;
mod pending;
mod reclaim;
mod shares;
mod tree;

pub use ceilings::{Ceiling, UnusableCapacity};
pub use guarantee::Shortage;
pub use pending::{PendingQueue, Rank};
pub use reclaim::{ReclaimReason, ShareRatio, SiblingGroup};
pub use shares::QueueShare;
pub use tree::{LeafId, QueueTree};
