//! One module for each command, and what they share.

pub mod apply;
pub mod audit;
pub mod bundled;
mod columns;
pub mod config;
pub mod delete;
pub mod describe;
pub mod device_stub;
pub mod explain;
pub mod get;
pub mod health;
pub mod join;
mod kinds;
pub mod login;
pub mod logs;
pub mod nodes;
mod protocols;
pub mod queue;
mod report;
mod results;
pub mod run;
pub mod serve;
pub mod simulate;
pub mod status;
pub mod token;
pub mod top;
pub mod usage;
pub mod wait;
mod what_if;

/// For the commands whose only other output is for people.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum JsonOutput {
    Json,
}
