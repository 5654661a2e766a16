//! Each limit in `docs/limits.md`, from just under and just over, with memory and time capped. The
//! largest inputs are in the benchmark `largest`.

mod client;
mod gateway;
mod manifests;
mod nodes;
mod resources;
mod waiting;

use crate::support::Cap;
use crate::support::capped::Capped;

const CAP: Cap = Cap { gib: 2, cpu_seconds: 90 };
const NO_RATE_LIMIT: (&str, &str) = ("BERTH_CALLS_PER_SECOND", "10000");

fn cluster() -> Capped {
    Capped::start(CAP, &[NO_RATE_LIMIT])
}

/// What `make` returns, padded so that its JSON has exactly `bytes` bytes.
fn padded(bytes: usize, make: impl Fn(&str) -> serde_json::Value) -> serde_json::Value {
    make(&"x".repeat(bytes - make("").to_string().len()))
}
