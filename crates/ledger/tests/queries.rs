//! Empty on purpose. `scripts/prepare-sql --check` selects this target, which is the only way to
//! make cargo check just the ledger while resolving features for the whole workspace.
