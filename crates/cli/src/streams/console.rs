//! Joins this process's input, output and terminal to those of a command in a pod.

use std::future::pending;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::Context;
use berth_api::streams::{Channel, Control, Terminal};
use berth_client::pod_stream::{Output, PodStream, Receiver, Sender};
use berth_client::terminal::{self, RawMode};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};

use crate::exit_codes;

const READ_BYTES: usize = 256 << 10;
/// A terminal has no end of input but Ctrl-D, which ends only the read that it meets.
const CTRL_D_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Args, Clone, Copy, Default)]
pub struct Console {
    /// Pass standard input on
    #[arg(short = 'i', long)]
    pub stdin: bool,
    /// Give the command a terminal
    #[arg(short = 't', long)]
    pub tty: bool,
}

async fn write_now(mut writer: impl AsyncWrite + Unpin, bytes: &[u8]) -> std::io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}

/// Gives the command's exit code.
async fn show_output(receiver: &mut Receiver) -> anyhow::Result<u8> {
    let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
    loop {
        let written = match receiver.output().await? {
            Output::Data(Channel::Stderr, bytes) => write_now(&mut stderr, &bytes).await,
            Output::Data(_, bytes) => write_now(&mut stdout, &bytes).await,
            Output::Exit(code) => return Ok(u8::try_from(code).unwrap_or(1)),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                return Ok(exit_codes::BROKEN_PIPE);
            }
            written => written.context("writing the output")?,
        }
    }
}

impl Console {
    pub fn is_interactive(self) -> bool {
        self.stdin || self.tty
    }

    pub fn terminal(self) -> Option<Terminal> {
        self.tty.then(terminal::describe)
    }

    /// Gives the command's exit code. The caller sees to SIGINT and SIGTERM.
    pub async fn join(self, stream: PodStream) -> anyhow::Result<u8> {
        self.pump(stream, false).await
    }

    /// As [`Self::join`], but the first SIGINT is passed on, and a second one or SIGTERM ends the stream.
    pub async fn join_with_signals(self, stream: PodStream) -> anyhow::Result<u8> {
        let mut interrupts = signal(SignalKind::interrupt())?;
        let mut terminations = signal(SignalKind::terminate())?;
        tokio::select! {
            exit_code = self.pump(stream, true) => exit_code,
            _ = async { interrupts.recv().await; interrupts.recv().await } => Ok(exit_codes::INTERRUPTED),
            _ = terminations.recv() => Ok(exit_codes::TERMINATED),
        }
    }

    async fn pump(self, mut stream: PodStream, passes_interrupts: bool) -> anyhow::Result<u8> {
        let _raw_mode = if self.stdin && self.tty { RawMode::enter()? } else { None };
        tokio::select! {
            exit_code = show_output(&mut stream.receiver) => exit_code,
            failure = self.send_input(&mut stream.sender, passes_interrupts) => failure,
        }
    }

    /// Returns only if this process cannot read. The receiver reports a broken stream, with its cause.
    async fn send_input(self, sender: &mut Sender, passes_interrupts: bool) -> anyhow::Result<u8> {
        let mut resizes = signal(SignalKind::window_change())?;
        let mut interrupts = signal(SignalKind::interrupt())?;
        let mut stdin = tokio::io::stdin();
        let mut buffer = vec![0; READ_BYTES];
        let mut is_reading = self.stdin;
        let mut sent =
            if self.is_interactive() { Ok(()) } else { sender.control(&Control::CloseInput).await };
        while sent.is_ok() {
            let control = tokio::select! {
                count = stdin.read(&mut buffer), if is_reading => {
                    if let count @ 1.. = count.context("reading standard input")? {
                        sent = sender.data(Channel::Stdin, &buffer[..count]).await;
                        continue;
                    }
                    is_reading = false;
                    Control::CloseInput
                }
                () = tokio::time::sleep(CTRL_D_EVERY), if self.tty && self.stdin && !is_reading => Control::CloseInput,
                _ = resizes.recv() => Control::Resize { size: terminal::size() },
                _ = interrupts.recv(), if passes_interrupts => Control::Signal { number: Signal::INT.as_raw() },
            };
            sent = sender.control(&control).await;
        }
        pending().await
    }
}
