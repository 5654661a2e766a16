//! Responses that go on, a line at a time.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use crate::client::{Client, RESPONSE_TIMEOUT};
use crate::failure::check_status;
use crate::retry::retry;

/// Every stream has an end, so that a connection which was silently cut is not waited on for ever.
pub(crate) const STREAM_LIFETIME: Duration = Duration::from_secs(600);
/// How long a watch or a log that has begun waits for its gateway to come back.
pub(crate) const RECONNECT_TIMEOUT: Duration = Duration::from_secs(120);
pub(crate) const RECONNECT_DELAY: Duration = Duration::from_millis(250);

impl Client {
    /// The lines end when the stream breaks, or soon after [`STREAM_LIFETIME`].
    pub(crate) fn stream_lines(
        &self,
        path: &str,
        query: &[(&str, &str)],
        retry_timeout: Duration,
    ) -> anyhow::Result<impl Iterator<Item = String> + use<>> {
        let open = || {
            let config = self.get_request(path, query).config();
            check_status(
                config.timeout_global(Some(STREAM_LIFETIME + RESPONSE_TIMEOUT)).build().call(),
            )
        };
        let body = retry(retry_timeout, open).map_err(|failure| self.explain(failure))?;
        Ok(BufReader::new(body.into_reader()).lines().map_while(Result::ok))
    }
}
