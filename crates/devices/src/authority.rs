//! Rewrites the `:authority` of HTTP/2 requests to `localhost`.
//!
//! On a unix socket, many gRPC clients send the socket's path there, raw or percent-encoded, and
//! the HTTP/2 server would reset every such stream.

use std::io::{Error, ErrorKind, Result};

use loona_hpack::{Decoder, Encoder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const PREFACE_BYTES: usize = 24;
/// HTTP/2's default, which the server does not raise. The same limit applies to a whole header block.
const FRAME_BYTES_MAX: usize = 16_384;
const TABLE_BYTES_MAX: usize = 4096;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

fn malformed() -> Error {
    Error::new(ErrorKind::InvalidData, "the client does not speak HTTP/2")
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        let [high, middle, low, kind] = from.read_u32().await?.to_be_bytes();
        let flags = from.read_u8().await?;
        let stream = from.read_u32().await?;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > FRAME_BYTES_MAX {
            return Err(malformed());
        }
        let mut payload = vec![0; length];
        from.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream, payload })
    }

    fn bytes(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    /// The payload of a HEADERS frame, without padding and priority.
    fn header_block(&self) -> Option<&[u8]> {
        let (padding, rest) = match self.flags & PADDED {
            0 => (&0, &self.payload[..]),
            _ => self.payload.split_first()?,
        };
        let start = if self.flags & PRIORITY == 0 { 0 } else { 5 };
        rest.get(start..rest.len().checked_sub(usize::from(*padding))?)
    }
}

/// Copies all that a client sends, until either side closes.
pub async fn rewrite(
    client: impl AsyncRead + Unpin,
    mut server: impl AsyncWrite + Unpin,
) -> Result<()> {
    let mut client = tokio::io::BufReader::new(client);
    let mut preface = [0; PREFACE_BYTES];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let mut decoder = Decoder::new();
    let mut encoder = Encoder::new();
    decoder.set_max_allowed_table_size(TABLE_BYTES_MAX);
    loop {
        let mut frame = Frame::read(&mut client).await?;
        if frame.kind == HEADERS {
            let mut block = frame.header_block().ok_or_else(malformed)?.to_vec();
            let mut flags = frame.flags;
            while flags & END_HEADERS == 0 {
                let next = Frame::read(&mut client).await?;
                if next.kind != CONTINUATION || block.len() + next.payload.len() > FRAME_BYTES_MAX {
                    return Err(malformed());
                }
                block.extend(next.payload);
                flags = next.flags;
            }
            let headers = decoder.decode(&block).map_err(|_| malformed())?;
            let rewritten = headers.iter().map(|(name, value)| match &name[..] {
                b":authority" => (&name[..], &b"localhost"[..]),
                _ => (&name[..], &value[..]),
            });
            frame.payload = encoder.encode(rewritten);
            if frame.payload.len() > FRAME_BYTES_MAX {
                return Err(malformed());
            }
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        }
        server.write_all(&frame.bytes()).await?;
    }
}
