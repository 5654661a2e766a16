//! Packs the working folder for `--upload`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use berth_model::limits;
use flate2::Compression;
use flate2::write::GzEncoder;

/// Refuses to grow past the size of an attachment.
#[derive(Default)]
struct BoundedBuffer {
    bytes: Vec<u8>,
    has_overflowed: bool,
}

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.has_overflowed |= self.bytes.len() + bytes.len() > limits::ATTACHMENT_BYTES;
        if self.has_overflowed {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.bytes.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Entry {
    /// From the folder.
    path: PathBuf,
    size: u64,
}

fn too_large(entries: &[Entry], limit: String) -> anyhow::Error {
    let largest = entries.iter().max_by_key(|entry| entry.size);
    let largest =
        largest.map(|entry| format!("{} has {} MiB; ", entry.path.display(), entry.size >> 20));
    anyhow::anyhow!(
        "this folder holds more than {limit}; {}name what the job does not need in .gitignore",
        largest.unwrap_or_default()
    )
}

/// The files, folders and links that git would not ignore, in a fixed order.
fn entries_in(folder: &Path) -> anyhow::Result<Vec<Entry>> {
    let is_in_repository = folder.ancestors().any(|folder| folder.join(".git").exists());
    let walk = ignore::WalkBuilder::new(folder)
        .hidden(false)
        .ignore(false)
        .require_git(is_in_repository)
        .parents(is_in_repository)
        .filter_entry(|entry| entry.file_name() != ".git")
        .sort_by_file_name(Ord::cmp)
        .build();
    let mut entries = Vec::new();
    let mut total = 0;
    for entry in walk.skip(1) {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if !(metadata.is_file() || metadata.is_dir() || metadata.is_symlink()) {
            continue;
        }
        let size = if metadata.is_file() { metadata.len() } else { 0 };
        entries.push(Entry { path: entry.path().strip_prefix(folder)?.to_owned(), size });
        total += size;
        if total > limits::UNPACKED_UPLOAD_BYTES {
            bail!(too_large(&entries, format!("{} GiB", limits::UNPACKED_UPLOAD_BYTES >> 30)));
        }
        ensure!(
            entries.len() <= limits::UPLOAD_FILES,
            "this folder holds more than {} files; name what the job does not need in .gitignore",
            limits::UPLOAD_FILES
        );
    }
    Ok(entries)
}

fn pack(folder: &Path, entries: &[Entry], buffer: &mut BoundedBuffer) -> anyhow::Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(buffer, Compression::fast()));
    archive.follow_symlinks(false);
    archive.sparse(false);
    for Entry { path, .. } in entries {
        archive
            .append_path_with_name(folder.join(path), path)
            .with_context(|| format!("reading {}", path.display()))?;
    }
    archive.into_inner()?.finish()?;
    Ok(())
}

/// A gzipped tar archive. An unchanged folder gives the same bytes, which are stored once.
pub fn archive(folder: &Path) -> anyhow::Result<Vec<u8>> {
    let entries = entries_in(folder)?;
    let mut buffer = BoundedBuffer::default();
    let packed = pack(folder, &entries, &mut buffer);
    if buffer.has_overflowed {
        bail!(too_large(
            &entries,
            format!("{} MiB when compressed", limits::ATTACHMENT_BYTES >> 20)
        ));
    }
    packed.map(|()| buffer.bytes)
}
