//! Conversions between the model's values and SQL's parameters and columns.

use std::time::Duration;

use berth_model::time::Timestamp;

/// Rows written by one statement. Bounds the memory of both client and server.
pub const ROWS_AT_ONCE: usize = 5000;

/// Pods read by UID in one statement.
pub const UIDS_AT_ONCE: usize = 20_000;

/// One column of `rows`, as an array parameter.
pub fn column<'a, R, T>(rows: &'a [R], field: impl FnMut(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

/// Converts the result of `epoch_millis`.
pub fn timestamp(epoch_millis: i64) -> Timestamp {
    Timestamp::from_millis(epoch_millis as u64)
}

pub fn duration(millis: i64) -> Duration {
    Duration::from_millis(millis as u64)
}

/// The settings for a transaction that reads and writes a few rows by their keys. Planning such a
/// query takes far longer than running it, so its plan is kept. That plan must go by indexes, even
/// if it is made while the tables are empty.
macro_rules! use_generic_plans {
    () => {
        "SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off; \
         SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_material = off"
    };
}
pub(crate) use use_generic_plans;
