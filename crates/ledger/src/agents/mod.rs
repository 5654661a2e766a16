//! What the gateway reads and writes for node agents, apart from their reports.

mod desired_state;
mod gang_ranks;
mod output;

pub use output::{OutputPiece, OutputTable};
