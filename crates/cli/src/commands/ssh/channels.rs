//! Joins one SSH channel to one stream to the pod.

use anyhow::{Context, ensure};
use berth_api::streams::{self as api, Control, Terminal, WindowSize};
use berth_client::pod_stream::{Output, PodStream, Sender};
use russh::server::{ChannelOpenHandle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure, ChannelReadHalf, ChannelWriteHalf};
use tokio::sync::{mpsc, watch};

use crate::job::Job;
use crate::{output, streams};

/// As ssh itself exits when the connection fails.
const EXIT_FAILED: u32 = 255;
const STDERR: u32 = 1;
const BACKLOG_BYTES: usize = 256 << 10;
const BACKLOG_BYTES_MAX: usize = 512 << 20;

const SFTP_SERVER: &str = r#"PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec
command -v sftp-server >/dev/null && exec sftp-server
echo 'the pod has no sftp-server; use rsync, scp -O or berth cp' >&2; exit 127"#;

fn window_size(rows: u32, columns: u32) -> WindowSize {
    WindowSize { rows: rows as u16, columns: columns as u16 }
}

/// `None` if the client closes the channel before it asks for a command.
async fn read_request(reader: &mut ChannelReadHalf) -> anyhow::Result<Option<Control>> {
    let mut terminal = None;
    while let Some(message) = reader.wait().await {
        let command = match message {
            ChannelMsg::RequestPty { term, col_width, row_height, .. } => {
                terminal = Some(Terminal { name: term, size: window_size(row_height, col_width) });
                continue;
            }
            ChannelMsg::RequestShell { .. } => streams::shell(&[]),
            ChannelMsg::Exec { command, .. } => streams::shell(&[
                "-c",
                str::from_utf8(&command).context("the command is not UTF-8")?,
            ]),
            ChannelMsg::RequestSubsystem { name, .. } if name == "sftp" => {
                streams::script(SFTP_SERVER, &[])
            }
            _ => continue,
        };
        return Ok(Some(Control::Exec { container: None, command, terminal }));
    }
    Ok(None)
}

pub async fn serve_session(pod: Job, channel: Channel<Msg>) {
    let (mut reader, writer) = channel.split();
    let served = async {
        let Some(request) = read_request(&mut reader).await? else { return Ok(EXIT_FAILED) };
        pump(streams::open(&pod, &request).await?, &mut reader, &writer).await
    };
    let exit_code = served.await.unwrap_or_else(|error| {
        output::note(format_args!("berth: {error:#}\r"));
        EXIT_FAILED
    });
    // Unread input would block the session, which is to carry the last words.
    drop(reader);
    let _ = writer.exit_status(exit_code).await;
    let _ = writer.eof().await;
    let _ = writer.close().await;
}

pub async fn serve_port(pod: Job, port: u16, channel: Channel<Msg>, reply: ChannelOpenHandle) {
    let Ok(stream) = streams::open(&pod, &Control::Connect { port }).await else {
        return reply.reject(ChannelOpenFailure::ConnectFailed).await;
    };
    reply.accept().await;
    let (mut reader, writer) = channel.split();
    if let Err(error) = pump(stream, &mut reader, &writer).await {
        output::note(format_args!("berth: a connection to port {port} has ended: {error:#}\r"));
    }
    drop(reader);
    let _ = writer.eof().await;
    let _ = writer.close().await;
}

/// The pod's output that the client has yet to take.
///
/// The SSH library sends nothing while a channel's input is unread. A command that must write before
/// it reads on would then wait for ever, so its output is taken and kept while input waits for it.
#[derive(Default)]
struct Backlog {
    bytes: usize,
    is_input_waiting: bool,
}

/// Returns when the client has closed the channel.
async fn send_input(
    reader: &mut ChannelReadHalf,
    sender: &mut Sender,
    backlog: &watch::Sender<Backlog>,
) {
    while let Some(message) = reader.wait().await {
        backlog.send_modify(|backlog| backlog.is_input_waiting = true);
        // The receiver reports a broken stream, with its cause.
        let _ = match message {
            ChannelMsg::Data { data } => sender.data(api::Channel::Stdin, &data).await,
            ChannelMsg::Eof => sender.control(&Control::CloseInput).await,
            ChannelMsg::WindowChange { col_width, row_height, .. } => {
                sender.control(&Control::Resize { size: window_size(row_height, col_width) }).await
            }
            ChannelMsg::Close => return,
            _ => Ok(()),
        };
        backlog.send_modify(|backlog| backlog.is_input_waiting = false);
    }
}

/// Gives the command's exit code.
async fn pump(
    mut stream: PodStream,
    reader: &mut ChannelReadHalf,
    writer: &ChannelWriteHalf<Msg>,
) -> anyhow::Result<u32> {
    let (backlog, mut backlog_changes) = watch::channel(Backlog::default());
    let (queue, mut queued) = mpsc::unbounded_channel();
    let receiving = async {
        let queue = queue;
        loop {
            backlog_changes
                .wait_for(|backlog| backlog.bytes < BACKLOG_BYTES || backlog.is_input_waiting)
                .await
                .map(drop)?;
            let (channel, bytes) = match stream.receiver.output().await? {
                Output::Data(channel, bytes) => (channel, bytes),
                Output::Exit(code) => return Ok(code as u32),
            };
            backlog.send_modify(|backlog| backlog.bytes += bytes.len());
            ensure!(
                backlog.borrow().bytes <= BACKLOG_BYTES_MAX,
                "{} MiB of output are unread while input goes on",
                BACKLOG_BYTES_MAX >> 20
            );
            queue.send((channel, bytes))?;
        }
    };
    let writing = async {
        while let Some((channel, bytes)) = queued.recv().await {
            let count = bytes.len();
            match channel {
                api::Channel::Stderr => writer.extended_data_bytes(STDERR, bytes).await?,
                _ => writer.data_bytes(bytes).await?,
            }
            backlog.send_modify(|backlog| backlog.bytes -= count);
        }
        anyhow::Ok(())
    };
    tokio::select! {
        () = send_input(reader, &mut stream.sender, &backlog) => Ok(EXIT_FAILED),
        ended = async { tokio::try_join!(receiving, writing) } => Ok(ended?.0),
    }
}
