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
