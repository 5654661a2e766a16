//! How calls to the gateway and to Docker are retried.

use std::time::Duration;

use backon::ExponentialBuilder;

/// Never gives up, since pods go on running through an outage of any length.
pub fn backoff_policy() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(500))
        .with_jitter()
        .without_max_times()
}
