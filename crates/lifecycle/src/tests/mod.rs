//! Every command, by tables, on a ledger in memory.
