//! Every command, by tables, on a ledger in memory.

mod agents;
mod batch;
mod commit;
mod exits;
mod fixture;
mod jobs;
mod mirror;
mod resize;
