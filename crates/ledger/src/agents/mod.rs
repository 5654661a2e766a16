//! What the gateway reads and writes for node agents, apart from their reports.

mod desired_state;
mod gang_ranks;
mod output;
mod placed_runs;

pub use output::{OutputPiece, OutputTable};
pub use placed_runs::PlacedRun;
