//! Retries a request while its failures are transient.

use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ExponentialBuilder};

use crate::failure::Failure;

/// How long to wait for a gateway that is restarting.
pub(crate) const RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// Once a write may have committed, learning its outcome is worth a longer wait.
const UNCONFIRMED_WRITE_TIMEOUT: Duration = Duration::from_secs(20);

/// Gives up `timeout` after the first failure.
pub(crate) fn retry<T>(
    timeout: Duration,
    attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    retry_with(|_| timeout, attempt)
}

pub(crate) fn retry_write<T>(attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let mut timeout = RETRY_TIMEOUT;
    let timeout_after = |failure: &Failure| {
        if failure.may_have_committed() {
            timeout = UNCONFIRMED_WRITE_TIMEOUT;
        }
        timeout
    };
    retry_with(timeout_after, attempt)
}

fn retry_with<T>(
    mut timeout_after: impl FnMut(&Failure) -> Duration,
    attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let mut first_failure = None;
    let should_retry = |failure: &Failure| {
        let timeout = timeout_after(failure);
        failure.is_transient() && first_failure.get_or_insert_with(Instant::now).elapsed() < timeout
    };
    let backoff = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(250))
        .with_jitter()
        .without_max_times();
    attempt.retry(backoff).when(should_retry).call()
}
