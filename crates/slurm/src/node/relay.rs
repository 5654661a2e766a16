//! Joins a stream from the gateway, which is this process's input and output, to the node's socket.

use std::time::Duration;

use anyhow::Context;
use tokio::io::{self, BufReader};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};

use crate::steps::protocol::socket_path;

const BUFFER_BYTES: usize = 256 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub async fn relay() -> anyhow::Result<u8> {
    // Tasks that are being stopped still print, and their exits must get through.
    let mut terminations = signal(SignalKind::terminate())?;
    let path = socket_path().context("POD_SCRATCH_DIR is not set")?;
    // The pod may have only just started.
    let socket = loop {
        match UnixStream::connect(&path).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            socket => break socket?,
        }
        if tokio::time::timeout(POLL_INTERVAL, terminations.recv()).await.is_ok() {
            return Ok(1);
        }
    };
    let (from_node, mut to_node) = socket.into_split();
    let mut from_node = BufReader::with_capacity(BUFFER_BYTES, from_node);
    let mut input = BufReader::with_capacity(BUFFER_BYTES, io::stdin());
    tokio::task::spawn_local(async move { io::copy_buf(&mut input, &mut to_node).await });
    io::copy_buf(&mut from_node, &mut io::stdout()).await?;
    Ok(0)
}
