//! A command in a pod, whose input and output are written and read as a file's are.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};

use anyhow::bail;
use berth_api::streams::{Channel, Control};
use berth_client::pod_stream::{Chunk, Output, PodStream, Receiver};
use berth_model::text::sanitize;
use bytes::{Buf, Bytes};
use tokio::runtime::Runtime;

use crate::job::Job;

const STDERR_BYTES_MAX: usize = 4 << 10;

pub struct RemoteCommand {
    stream: PodStream,
    progress: Progress,
    runtime: Runtime,
}

#[derive(Default)]
struct Progress {
    unread: Bytes,
    stderr: Vec<u8>,
    has_succeeded: bool,
}

impl Progress {
    /// Waits for more output, or for the end. An exit code other than 0 is an error.
    async fn receive(&mut self, receiver: &mut Receiver) -> anyhow::Result<()> {
        match receiver.output().await? {
            Output::Data(Channel::Stderr, bytes) => {
                self.stderr.extend(bytes);
                self.stderr.truncate(STDERR_BYTES_MAX);
            }
            Output::Data(_, bytes) => self.unread = bytes,
            Output::Exit(0) => self.has_succeeded = true,
            Output::Exit(code) if self.stderr.is_empty() => bail!("in the pod: exit code {code}"),
            Output::Exit(_) => {
                bail!("in the pod: {}", sanitize(String::from_utf8_lossy(&self.stderr).trim()))
            }
        }
        Ok(())
    }
}

impl RemoteCommand {
    pub fn start(
        pod: &Job,
        container: Option<String>,
        command: Vec<String>,
    ) -> anyhow::Result<Self> {
        let runtime = crate::current_thread_runtime()?;
        let stream = runtime
            .block_on(super::open(pod, &Control::Exec { container, command, terminal: None }))?;
        Ok(Self { stream, progress: Progress::default(), runtime })
    }

    /// The output is dropped meanwhile, but a failure is noticed.
    fn send(&mut self, chunk: Chunk) -> io::Result<()> {
        let Self { stream, progress, runtime } = self;
        let ending = async {
            while !progress.has_succeeded {
                progress.receive(&mut stream.receiver).await?;
            }
            anyhow::Ok(())
        };
        let sent = runtime.block_on(async {
            tokio::select! {
                biased;
                ended = ending => ended,
                Ok(()) = stream.sender.chunk(chunk) => Ok(()),
            }
        });
        sent.map_err(io::Error::other)
    }

    /// Sends the first `size` bytes of `file`, which may be growing.
    pub fn send_file(&mut self, file: &File, size: usize) -> io::Result<()> {
        let mut left = size;
        while left > 0 {
            let chunk = Chunk::read(Channel::Stdin, file, left)?;
            if chunk.data().is_empty() {
                return Err(io::Error::other("the file ended before its stated size"));
            }
            left -= chunk.data().len();
            self.send(chunk)?;
        }
        Ok(())
    }

    /// Ends the command's input, and waits for it to succeed.
    pub fn finish(mut self) -> io::Result<()> {
        let _ = self.runtime.block_on(self.stream.sender.control(&Control::CloseInput));
        io::copy(&mut self, &mut io::sink()).map(drop)
    }
}

impl BufRead for RemoteCommand {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.progress.unread.is_empty() && !self.progress.has_succeeded {
            self.runtime
                .block_on(self.progress.receive(&mut self.stream.receiver))
                .map_err(io::Error::other)?;
        }
        Ok(&self.progress.unread)
    }

    fn consume(&mut self, count: usize) {
        self.progress.unread.advance(count);
    }
}

impl Read for RemoteCommand {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl Write for RemoteCommand {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Chunk::copies_of(Channel::Stdin, bytes).try_for_each(|chunk| self.send(chunk))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
