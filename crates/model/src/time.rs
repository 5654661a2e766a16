//! Moments and spans of time, to the millisecond. A span is a [`Duration`].

use std::ops::{Add, AddAssign, Sub};
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A moment. A live cluster counts from 1970 by its database's clock, and a simulation from its start.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Timestamp(u64);

/// The year 2001. No live cluster is that old, and no simulation lasts that long.
const SIMULATIONS_END: Timestamp = Timestamp(1_000_000_000_000);

impl Timestamp {
    pub const ZERO: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    pub const fn from_millis(millis: u64) -> Self {
        Self(millis)
    }

    pub const fn as_millis(self) -> u64 {
        self.0
    }

    /// The time from `earlier` to this moment. Zero if the clock has gone back between the two.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(millis(span)))
    }
}

impl AddAssign<Duration> for Timestamp {
    fn add_assign(&mut self, span: Duration) {
        *self = *self + span;
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(millis(span)))
    }
}

/// The whole milliseconds in `span`.
pub fn millis(span: Duration) -> u64 {
    span.as_secs().saturating_mul(1000).saturating_add(span.subsec_millis().into())
}

/// What is left of `span` after removing all whole `period`s.
pub fn remainder(span: Duration, period: Duration) -> Duration {
    Duration::from_millis(millis(span) % millis(period))
}

/// For `serde(with)`: a [`Duration`] as a number of milliseconds.
pub mod as_millis {
    use super::*;

    pub fn serialize<S: Serializer>(span: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        millis(*span).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_millis)
    }
}

/// For `serde(with)`: an optional [`Duration`] as a number of milliseconds, or null.
pub mod as_optional_millis {
    use super::*;

    pub fn serialize<S: Serializer>(
        span: &Option<Duration>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        span.map(millis).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<Duration>, D::Error> {
        Ok(Option::<u64>::deserialize(deserializer)?.map(Duration::from_millis))
    }
}

/// RFC 3339, or for a simulation's time how long after its start it is.
pub fn format_moment(time: Timestamp) -> String {
    let since_zero = time.since(Timestamp::ZERO);
    if time < SIMULATIONS_END {
        return format_span(since_zero.as_secs_f64());
    }
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + since_zero).to_string()
}

/// The two largest units, as kubectl shows an age.
pub fn format_span(seconds: f64) -> String {
    let whole = seconds as u64;
    let two = |large: u64, large_unit, small: u64, small_unit| match whole % large / small {
        0 => format!("{}{large_unit}", whole / large),
        rest => format!("{}{large_unit}{rest}{small_unit}", whole / large),
    };
    match whole {
        0..120 => format!("{}s", (seconds * 100.0).round() / 100.0),
        120..3600 => two(60, 'm', 1, 's'),
        3600..172_800 => two(3600, 'h', 60, 'm'),
        _ => two(86_400, 'd', 3600, 'h'),
    }
}
