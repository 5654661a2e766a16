//! Every command, by tables, on a ledger in memory.

mod agents;
mod commit;
mod exits;
mod fixture;
mod jobs;
mod mirror;
mod resize;
