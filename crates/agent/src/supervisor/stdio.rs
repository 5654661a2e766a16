//! The input, output and terminal of a running command, whether it is a plain process or in Docker.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use berth_api::streams::{Channel, Control, WindowSize};
use berth_client::pod_stream::{Broken, Chunk, Frame, PodStream};
use berth_client::terminal::set_size;
use bollard::Docker;
use bollard::container::LogOutput;
use bollard::query_parameters::{ResizeContainerTTYOptions, ResizeExecOptions};
use futures_util::stream::{self, LocalBoxStream};
use futures_util::{Stream, StreamExt};
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWrite, AsyncWriteExt, Interest};
use tokio::sync::watch;

/// More than a pipe's buffer. Any further output is from a process that has outlived the command.
const DRAINED_BYTES_MAX: usize = 2 << 20;
/// A command that reads no input would otherwise hide that its client has gone.
const PING_EVERY: Duration = Duration::from_secs(15);
const CTRL_D: u8 = 4;

pub type Output = LocalBoxStream<'static, Chunk>;

pub enum Input {
    Closed,
    /// A pipe, or a terminal's master side.
    File(Rc<AsyncFd<OwnedFd>>),
    Socket(Pin<Box<dyn AsyncWrite + Send>>),
}

pub enum Terminal {
    Master(Rc<AsyncFd<OwnedFd>>),
    OfContainer(Docker, String),
    OfExec(Docker, String),
}

pub struct Stdio {
    pub input: Input,
    /// It ends only once the command has.
    pub output: Output,
    pub terminal: Option<Terminal>,
}

/// What `file` gives until the command `has_ended`, and then what it has left.
pub fn output_of(
    channel: Channel,
    file: Rc<AsyncFd<OwnedFd>>,
    has_ended: watch::Receiver<bool>,
) -> Output {
    let read = move |file: &OwnedFd| Chunk::read(channel, file, usize::MAX);
    let next = move |(file, mut has_ended, mut drained): (
        Rc<AsyncFd<OwnedFd>>,
        watch::Receiver<bool>,
        usize,
    )| async move {
        let read = tokio::select! {
            biased;
            _ = has_ended.wait_for(|has_ended| *has_ended) => read(file.get_ref()).inspect(|chunk| drained += chunk.data().len()),
            read = file.async_io(Interest::READABLE, read) => read,
        };
        let Some(chunk) =
            read.ok().filter(|chunk| !chunk.data().is_empty() && drained <= DRAINED_BYTES_MAX)
        else {
            let _ = has_ended.wait_for(|has_ended| *has_ended).await;
            return None;
        };
        Some((chunk, (file, has_ended, drained)))
    };
    stream::unfold((file, has_ended, 0), next).fuse().boxed_local()
}

pub fn output_of_docker(
    chunks: impl Stream<Item = Result<LogOutput, bollard::errors::Error>> + 'static,
) -> Output {
    let channel = |chunk: &LogOutput| {
        if matches!(chunk, LogOutput::StdErr { .. }) { Channel::Stderr } else { Channel::Stdout }
    };
    chunks
        .scan((), |(), chunk| std::future::ready(chunk.ok()))
        .flat_map(move |chunk| {
            stream::iter(Vec::from_iter(Chunk::copies_of(channel(&chunk), chunk.as_ref())))
        })
        .fuse()
        .boxed_local()
}

impl Input {
    /// What a command no longer reads is dropped.
    async fn write(&mut self, mut bytes: &[u8]) {
        let written = async {
            match self {
                Self::Closed => {}
                Self::Socket(socket) => socket.write_all(bytes).await?,
                Self::File(file) => {
                    while !bytes.is_empty() {
                        let count = file
                            .async_io(Interest::WRITABLE, |file| {
                                Ok(rustix::io::write(file, bytes)?)
                            })
                            .await?;
                        bytes = &bytes[count..];
                    }
                }
            }
            io::Result::Ok(())
        };
        if written.await.is_err() {
            *self = Self::Closed;
        }
    }

    pub async fn close(&mut self) {
        if let Self::Socket(socket) = self {
            let _ = socket.shutdown().await;
        }
        *self = Self::Closed;
    }
}

impl Terminal {
    pub async fn resize(&self, size: WindowSize) {
        let (h, w) = (size.rows.into(), size.columns.into());
        match self {
            Self::Master(master) => set_size(master.get_ref(), size),
            Self::OfContainer(docker, name) => {
                drop(docker.resize_container_tty(name, ResizeContainerTTYOptions { h, w }).await)
            }
            Self::OfExec(docker, id) => {
                drop(docker.resize_exec(id, ResizeExecOptions { h, w }).await)
            }
        }
    }
}

impl Stdio {
    /// Joins a client to the command, until the output ends. Unless `may_close_input`, the command's
    /// input stays open for the next client.
    pub async fn pump(
        &mut self,
        stream: &mut PodStream,
        may_close_input: bool,
        signal: impl Fn(Signal),
    ) -> Result<(), Broken> {
        let sending = async {
            loop {
                match tokio::time::timeout(PING_EVERY, self.output.next()).await {
                    Ok(Some(chunk)) => stream.sender.chunk(chunk).await?,
                    Ok(None) => return Ok(()),
                    Err(_) => stream.sender.ping().await?,
                }
            }
        };
        let receiving = async {
            loop {
                match (stream.receiver.next().await?, &self.terminal) {
                    (Frame::Data(_, bytes), _) => self.input.write(&bytes).await,
                    (Frame::Control(Control::CloseInput), Some(_)) if may_close_input => {
                        self.input.write(&[CTRL_D]).await
                    }
                    (Frame::Control(Control::CloseInput), None) if may_close_input => {
                        self.input.close().await
                    }
                    (Frame::Control(Control::Resize { size }), Some(terminal)) => {
                        terminal.resize(size).await
                    }
                    (Frame::Control(Control::Signal { number }), _) => {
                        Signal::from_named_raw(number).into_iter().for_each(&signal)
                    }
                    (Frame::Control(_), _) => {}
                }
            }
        };
        tokio::select! {
            result = sending => result,
            result = receiving => result,
        }
    }
}
