//! Applies and deletes, each of which takes effect whole or not at all.

use std::io::Read;

use anyhow::anyhow;
use berth_api::{self as api, Problem, WriteResponse};
use berth_model::error::Refusal;
use ureq::SendBody;

use crate::client::Client;
use crate::failure::{Failure, body_of};
use crate::retry::retry_write;

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    /// The gateway refused one object, whose index is in the refusal, and so changed nothing.
    #[error(transparent)]
    Refused(Refusal),
    #[error(transparent)]
    Other(#[from] anyhow::Error),
}

impl Client {
    /// Sends `objects`, each one line of JSON, to the route at `path`. Every retry has the same
    /// request id, so the gateway makes the change once.
    ///
    /// `on_progress` gets the bytes sent in the current attempt.
    pub fn write(
        &self,
        path: &str,
        objects: &[&str],
        on_progress: &dyn Fn(u64),
    ) -> Result<WriteResponse, WriteError> {
        let mut lines = Vec::with_capacity(objects.iter().map(|json| json.len() + 1).sum());
        for json in objects {
            lines.extend_from_slice(json.as_bytes());
            lines.push(b'\n');
        }
        let request_id = uuid::Uuid::now_v7().to_string();
        let mut may_have_committed = false;
        let result = retry_write(|| {
            on_progress(0);
            let request = self
                .post_request(path)
                .header(api::IDEMPOTENCY_KEY_HEADER, &request_id)
                .header("content-length", lines.len())
                .content_type("application/x-ndjson")
                .header("expect", "100-continue");
            let mut upload = Upload { unsent: &lines, sent: 0, on_progress };
            let result = body_of(request.send(SendBody::from_reader(&mut upload)));
            may_have_committed |= result.as_ref().is_err_and(Failure::may_have_committed);
            result
        });
        match result {
            Ok(body) => Ok(self.parse(&body)?),
            Err(Failure::Response(_, Problem { refusal: Some(refusal), .. })) => {
                Err(WriteError::Refused(refusal))
            }
            Err(failure) if may_have_committed => Err(WriteError::Other(anyhow!(
                "{}; the call took effect either whole or not at all, and is safe to repeat",
                self.explain(failure)
            ))),
            Err(failure) => Err(WriteError::Other(self.explain(failure))),
        }
    }
}

struct Upload<'a> {
    unsent: &'a [u8],
    sent: u64,
    on_progress: &'a dyn Fn(u64),
}

impl Read for Upload<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let count = self.unsent.read(buffer)?;
        self.sent += count as u64;
        (self.on_progress)(self.sent);
        Ok(count)
    }
}
