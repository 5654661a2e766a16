//! Where `srun` puts what tasks print: its own output, or files.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Context;
use berth_model::HashMap;

/// A longer line is passed on in parts, as a progress bar must be.
const LINE_BYTES_MAX: usize = 4096;

/// Makes missing folders. It always appends, since several processes may share the file.
pub fn open_output(path: &Path, appends: bool) -> anyhow::Result<File> {
    let open = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let file = File::options().append(true).create(true).open(path)?;
        if !appends && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        io::Result::Ok(file)
    };
    open().with_context(|| format!("cannot write the output to {}", path.display()))
}

/// One of a task's two outputs.
struct Stream {
    file: Arc<File>,
    label: String,
    unfinished_line: Vec<u8>,
}

pub struct TaskOutput {
    /// By task, and whether it is the standard error.
    streams: HashMap<(u32, bool), Stream>,
    files: HashMap<PathBuf, Arc<File>>,
    /// The standard output and error of this process.
    standard: [Arc<File>; 2],
    /// So that tasks' lines do not run into each other.
    is_by_line: bool,
    appends: bool,
}

impl TaskOutput {
    pub fn new(is_by_line: bool, appends: bool) -> io::Result<Self> {
        let copy = |file: std::os::fd::BorrowedFd| {
            file.try_clone_to_owned().map(|file| Arc::new(file.into()))
        };
        let standard = [copy(io::stdout().as_fd())?, copy(io::stderr().as_fd())?];
        Ok(Self {
            streams: HashMap::default(),
            files: HashMap::default(),
            standard,
            is_by_line,
            appends,
        })
    }

    /// With no `path`, it goes where this process's own does.
    pub fn add(
        &mut self,
        task: u32,
        is_stderr: bool,
        path: Option<PathBuf>,
        label: &str,
    ) -> anyhow::Result<()> {
        let file = match path {
            Some(path) if self.files.contains_key(&path) => self.files[&path].clone(),
            Some(path) => {
                let file = Arc::new(open_output(&path, self.appends)?);
                self.files.insert(path, file.clone());
                file
            }
            None => self.standard[usize::from(is_stderr)].clone(),
        };
        self.streams.insert(
            (task, is_stderr),
            Stream { file, label: label.to_owned(), unfinished_line: Vec::new() },
        );
        Ok(())
    }

    pub async fn write(&mut self, task: u32, is_stderr: bool, data: Vec<u8>) -> io::Result<()> {
        let Some(stream) = self.streams.get_mut(&(task, is_stderr)) else { return Ok(()) };
        if !self.is_by_line {
            return write(&stream.file, data).await;
        }
        stream.unfinished_line.extend(data);
        let pending = &stream.unfinished_line;
        let lines = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        stream
            .flush(if pending.len() - lines > LINE_BYTES_MAX { pending.len() } else { lines })
            .await
    }

    pub async fn finish(&mut self) -> io::Result<()> {
        let mut streams = Vec::from_iter(self.streams.iter_mut());
        streams.sort_by_key(|(key, _)| **key);
        for (_, stream) in streams {
            stream.flush(stream.unfinished_line.len()).await?;
        }
        Ok(())
    }
}

impl Stream {
    async fn flush(&mut self, count: usize) -> io::Result<()> {
        if count == 0 {
            return Ok(());
        }
        let mut text = Vec::with_capacity(count);
        for line in self.unfinished_line[..count].split_inclusive(|byte| *byte == b'\n') {
            text.extend([self.label.as_bytes(), line].concat());
        }
        if !self.label.is_empty() && !text.ends_with(b"\n") {
            text.push(b'\n');
        }
        self.unfinished_line.drain(..count);
        write(&self.file, text).await
    }
}

/// On another thread, so that links are kept up while a reader is slow.
async fn write(file: &Arc<File>, data: Vec<u8>) -> io::Result<()> {
    let file = file.clone();
    tokio::task::spawn_blocking(move || (&*file).write_all(&data)).await?
}
