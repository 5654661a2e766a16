//! A pod's output on its way to the ledger: files that the supervisor writes, and the agent sends and removes.
//!
//! Each file, a segment, is named for the offset of its first line in all that the run has printed.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use base64::Engine;
use berth_model::run::LogLine;

const PREFIX: &str = "output-";
const SEGMENT_BYTES: u64 = 4 << 20;
const SEGMENTS_MAX: usize = 16;
const CHUNK_BYTES: u64 = 512 << 10;
/// A pod that prints faster than its output can be sent is slowed. If nothing is sent for this long,
/// as while the node is cut off, the oldest segment is dropped instead.
const STALL_MAX: Duration = Duration::from_secs(2);
/// The most output that one line carries.
pub const PRINT_BYTES: usize = 48 << 10;

fn segment(dir: &Path, start: u64) -> PathBuf {
    dir.join(format!("{PREFIX}{start}"))
}

fn segment_offsets(dir: &Path) -> Vec<u64> {
    let names = dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
    let mut segment_offsets: Vec<u64> =
        names.filter_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse().ok()).collect();
    segment_offsets.sort_unstable();
    segment_offsets
}

pub struct Writer {
    dir: PathBuf,
    /// The segment being written, with its first offset.
    open: Option<(File, u64)>,
    offset: u64,
    is_dropping: bool,
}

impl Writer {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), open: None, offset: 0, is_dropping: false }
    }

    /// What cannot be written, as on a full disk, leaves a gap that is reported to readers.
    pub async fn print(&mut self, container: &str, is_stderr: bool, bytes: &[u8]) {
        for bytes in bytes.chunks(PRINT_BYTES) {
            let data = base64::engine::general_purpose::STANDARD.encode(bytes);
            let line =
                serde_json::json!(LogLine { container: container.to_owned(), is_stderr, data })
                    .to_string()
                    + "\n";
            self.open.take_if(|(_, start)| self.offset - *start >= SEGMENT_BYTES);
            if self.open.is_none() {
                self.wait_for_space().await;
                self.open = File::create(segment(&self.dir, self.offset))
                    .ok()
                    .map(|file| (file, self.offset));
            }
            if let Some((file, _)) = &mut self.open
                && file.write_all(line.as_bytes()).is_err()
            {
                self.open = None;
            }
            self.offset += line.len() as u64;
        }
    }

    /// Returns once another segment may be created.
    async fn wait_for_space(&mut self) {
        let began = Instant::now();
        loop {
            let segment_offsets = segment_offsets(&self.dir);
            if segment_offsets.len() < SEGMENTS_MAX {
                self.is_dropping = false;
                return;
            }
            self.is_dropping |= began.elapsed() > STALL_MAX;
            if self.is_dropping {
                let _ = std::fs::remove_file(segment(&self.dir, segment_offsets[0]));
                return;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// The first whole lines from `offset` on, with their offset. Removes the segments before the lines.
pub fn next_chunk(dir: &Path, offset: u64) -> Option<(u64, Vec<u8>)> {
    let segment_offsets = segment_offsets(dir);
    for start in &segment_offsets {
        let from = offset.max(*start);
        let mut lines = Vec::new();
        let read = File::open(segment(dir, *start)).and_then(|mut file| {
            file.seek(SeekFrom::Start(from - start))?;
            file.take(CHUNK_BYTES).read_to_end(&mut lines)
        });
        if let Some(last) = read.ok().and(lines.iter().rposition(|byte| *byte == b'\n')) {
            lines.truncate(last + 1);
            return Some((from, lines));
        }
        if Some(start) != segment_offsets.last() {
            let _ = std::fs::remove_file(segment(dir, *start));
        }
    }
    None
}
