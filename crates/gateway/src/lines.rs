//! The body of an apply or a delete: JSON, one object a line. A body is read as it arrives, so a
//! large one is never in memory whole.

use std::io;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use berth_model::limits;
use futures_util::TryStreamExt;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;
use tower_http::timeout::TimeoutError;

use crate::error::ApiError;
use crate::listen::SILENCE_MAX;

pub struct Lines {
    reader: tokio::io::Take<Box<dyn AsyncBufRead + Send + Unpin>>,
    line: Vec<u8>,
    /// The body is one JSON value, which may take several lines.
    is_single: bool,
    /// What is left of a body that is an array or a `List`.
    items: std::vec::IntoIter<Box<RawValue>>,
}

fn too_large() -> ApiError {
    ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("a body holds at most {} MiB; split it", limits::EXPANDED_BYTES >> 20),
    )
}

/// `None` unless `json` is an array or a `List`.
fn items_of(json: &[u8]) -> Option<Vec<Box<RawValue>>> {
    #[derive(serde::Deserialize)]
    struct List {
        kind: String,
        items: Vec<Box<RawValue>>,
    }

    let of_list =
        || serde_json::from_slice::<List>(json).ok().filter(|list| list.kind.ends_with("List"));
    serde_json::from_slice(json).ok().or_else(|| Some(of_list()?.items))
}

fn as_io(error: axum::Error) -> io::Error {
    match error.into_inner() {
        error if error.is::<TimeoutError>() => io::ErrorKind::TimedOut.into(),
        error => io::Error::other(error),
    }
}

impl Lines {
    pub fn new(headers: &HeaderMap, body: Body) -> Result<Self, ApiError> {
        let length = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|value| value.to_str().ok()?.parse::<usize>().ok());
        if length.is_some_and(|length| length > limits::EXPANDED_BYTES) {
            return Err(too_large());
        }
        let reader: Box<dyn AsyncBufRead + Send + Unpin> =
            Box::new(StreamReader::new(body.into_data_stream().map_err(as_io)));
        let is_single = headers
            .get(header::CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        Ok(Self {
            is_single,
            reader: reader.take(limits::EXPANDED_BYTES as u64 + 1),
            line: Vec::new(),
            items: Vec::new().into_iter(),
        })
    }

    /// The next line that is not blank.
    pub async fn next(&mut self) -> Result<Option<&[u8]>, ApiError> {
        loop {
            self.line.clear();
            if let Some(item) = self.items.next() {
                self.line.extend(item.get().bytes());
                return Ok(Some(&self.line));
            }
            let mut bounded = (&mut self.reader).take(limits::OBJECT_BYTES as u64 + 3);
            // An object that only trickles in is cut off too, since its request takes up a write
            // permit.
            let read = if self.is_single {
                timeout(SILENCE_MAX, bounded.read_to_end(&mut self.line)).await
            } else {
                timeout(SILENCE_MAX, bounded.read_until(b'\n', &mut self.line)).await
            };
            let length =
                read.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
                    match error.kind() {
                        io::ErrorKind::TimedOut => {
                            ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body stopped coming")
                        }
                        _ => ApiError::bad_request(format!("reading the body: {error}")),
                    }
                })?;
            if self.reader.limit() == 0 {
                return Err(too_large());
            }
            if self.line.trim_ascii_end().len() > limits::OBJECT_BYTES {
                return Err(ApiError::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    limits::object_too_large(),
                ));
            }
            if let Some(items) = self.is_single.then(|| items_of(&self.line)).flatten() {
                self.items = items.into_iter();
                continue;
            }
            if length == 0 || !self.line.trim_ascii().is_empty() {
                return Ok((length > 0).then(|| self.line.trim_ascii()));
            }
        }
    }

    /// Discards the rest of the body. A client that is cut off while sending never reads why it was
    /// refused.
    pub async fn drain(&mut self) {
        let _ = timeout(SILENCE_MAX, tokio::io::copy_buf(&mut self.reader, &mut tokio::io::sink()))
            .await;
    }
}
