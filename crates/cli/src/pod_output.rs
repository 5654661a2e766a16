//! Writes what a pod printed to the same stream of this process.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::output;

/// A longer line is written in pieces.
const LINE_BYTES_MAX: usize = 64 << 10;

pub enum PodOutput {
    Unbuffered,
    /// Writes only whole lines, so that the lines of several pods do not mix.
    LineBuffered {
        stdout: Vec<u8>,
        stderr: Vec<u8>,
    },
}

impl PodOutput {
    pub fn line_buffered() -> Self {
        Self::LineBuffered { stdout: Vec::new(), stderr: Vec::new() }
    }

    /// `data` is base64. Returns false once stdout has no reader.
    pub fn write(&mut self, is_stderr: bool, data: &str) -> anyhow::Result<bool> {
        let mut bytes = BASE64_STANDARD.decode(data)?;
        if let Self::LineBuffered { stdout, stderr } = self {
            let buffer = if is_stderr { stderr } else { stdout };
            let is_flush = bytes.is_empty();
            buffer.append(&mut bytes);
            let end = if is_flush || buffer.len() > LINE_BYTES_MAX {
                buffer.len()
            } else {
                buffer.iter().rposition(|byte| matches!(byte, b'\n' | b'\r')).map_or(0, |at| at + 1)
            };
            bytes.extend(buffer.drain(..end));
        }
        if is_stderr {
            let _ = std::io::stderr().write_all(&bytes);
            return Ok(true);
        }
        output::print_now(bytes)
    }

    /// Writes each stream's last line, which may have no newline.
    pub fn flush(&mut self) -> anyhow::Result<()> {
        for is_stderr in [false, true] {
            self.write(is_stderr, "")?;
        }
        Ok(())
    }
}

/// A remark of Berth's about a pod, on stderr.
pub fn note(pod: &str, message: &str) {
    output::note(format_args!("berth: pod/{pod}: {}", berth_model::run::sanitize(message)));
}
