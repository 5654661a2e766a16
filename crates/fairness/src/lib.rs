//! Who goes next, how much each queue may use, and who may take room back from whom. Pure.
//!
//! `docs/sharing.md` gives the rules.

mod ceilings;
mod guarantee;
mod line;
mod order;
mod reclaim;
mod shares;
mod tree;

pub use ceilings::{Ceiling, Unusable};
pub use guarantee::Shortage;
pub use line::{Line, Rank};
pub use reclaim::{Right, Siblings, Wealth};
pub use shares::QueueShare;
pub use tree::{Seat, Tree};
