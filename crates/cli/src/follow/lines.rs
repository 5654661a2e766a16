//! Writes what a pod printed to the same stream of this process.

use std::collections::VecDeque;
use std::io::Write;

use crate::output;

/// A longer line is written in pieces.
const LINE_BYTES_MAX: usize = 64 << 10;

fn ends_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

/// One of a pod's two streams.
pub struct LineWriter {
    is_stderr: bool,
    /// With a prefix, even an empty one, only whole lines are written, so that those of several pods do not mix.
    prefix: Option<String>,
    unwritten: Vec<u8>,
}

impl LineWriter {
    pub fn new(is_stderr: bool, prefix: Option<String>) -> Self {
        Self { is_stderr, prefix, unwritten: Vec::new() }
    }

    /// Returns false once stdout has no reader.
    pub fn write(&mut self, bytes: &[u8]) -> anyhow::Result<bool> {
        self.unwritten.extend(bytes);
        let whole_lines = self.unwritten.iter().rposition(ends_line).map_or(0, |at| at + 1);
        let keeps_rest =
            self.prefix.is_some() && self.unwritten.len() - whole_lines <= LINE_BYTES_MAX;
        self.write_first(if keeps_rest { whole_lines } else { self.unwritten.len() })
    }

    /// Writes the last line, which may have no newline.
    pub fn flush(&mut self) -> anyhow::Result<bool> {
        self.write_first(self.unwritten.len())
    }

    fn write_first(&mut self, count: usize) -> anyhow::Result<bool> {
        let mut bytes: Vec<u8> = self.unwritten.drain(..count).collect();
        if let Some(prefix) = self.prefix.as_ref().filter(|prefix| !prefix.is_empty()) {
            let mut prefixed = Vec::new();
            for line in bytes.split_inclusive(ends_line) {
                let follows_return = line == b"\n" && prefixed.last() == Some(&b'\r');
                prefixed.extend(if follows_return { "" } else { prefix }.as_bytes());
                prefixed.extend(line);
            }
            prefixed.extend(bytes.last().filter(|last| !ends_line(last)).map(|_| b'\n'));
            bytes = prefixed;
        }
        if self.is_stderr {
            let _ = std::io::stderr().write_all(&bytes);
            return Ok(true);
        }
        output::print_now(bytes)
    }
}

/// The last lines of both streams, each with whether it is of stderr.
pub struct Tail {
    count: usize,
    pub lines: VecDeque<(bool, Vec<u8>)>,
}

impl Tail {
    pub fn new(count: usize) -> Self {
        Self { count, lines: VecDeque::new() }
    }

    pub fn add(&mut self, is_stderr: bool, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            match self.lines.back_mut() {
                Some((of_stderr, line)) if *of_stderr == is_stderr && !line.ends_with(b"\n") => {
                    line.extend(piece)
                }
                _ => self.lines.push_back((is_stderr, piece.to_vec())),
            }
            if self.lines.len() > self.count {
                self.lines.pop_front();
            }
        }
    }
}
