//! One module for each command, and what they share.

pub mod apply;
pub mod audit;
mod columns;
pub mod delete;
pub mod get;
mod kinds;
mod protocols;
mod report;
mod results;
pub mod serve;
pub mod simulate;
pub mod status;

/// For the commands whose only other output is for people.
#[derive(Clone, Copy, clap::ValueEnum)]
enum JsonOutput {
    Json,
}
