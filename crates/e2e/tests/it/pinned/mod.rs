//! Snapshots of what must stay the same from one release to the next.
//!
//! These tests use only the binary, HTTP, SQL and files, so `BERTH_TEST_BINARY` can point them at
//! another release. To accept a change, run them with `INSTA_UPDATE=always` and review the diff.

mod agent;
mod ledger;
mod openapi;
mod redact;
mod simulation;

/// Compares `text` with `snapshots/NAME.snap`.
fn assert_pinned(name: &str, text: &str) {
    insta::with_settings!({prepend_module_to_snapshot => false, omit_expression => true}, {
        insta::assert_snapshot!(name, text);
    });
}
