//! Forwards the connections to a local port to a port of a pod.

use std::future::pending;
use std::net::Ipv4Addr;

use anyhow::Context;
use berth_api::streams::Control;
use berth_client::pod_stream::Output;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::job::Job;
use crate::output;

/// Port 0 takes a free one.
pub async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .with_context(|| format!("listening on local port {port}"))
}

/// Each connection has a stream of its own, so that a slow one holds up no other.
pub async fn forward(listener: TcpListener, pod: Job, port: u16) -> anyhow::Result<()> {
    loop {
        let (connection, _) = listener.accept().await.context("accepting a connection")?;
        let pod = pod.clone();
        tokio::spawn(async move {
            if let Err(error) = forward_connection(connection, &pod, port).await {
                output::note(format_args!(
                    "berth: a connection to port {port} has ended: {error:#}"
                ));
            }
        });
    }
}

async fn forward_connection(mut connection: TcpStream, pod: &Job, port: u16) -> anyhow::Result<()> {
    connection.set_nodelay(true)?;
    let mut stream = super::open(pod, &Control::Connect { port }).await?;
    let (reader, mut writer) = connection.split();
    let sending = async {
        if stream.sender.input_from(reader.as_ref()).await.is_ok() {
            pending().await
        }
    };
    let receiving = async {
        while let Output::Data(_, bytes) = stream.receiver.output().await? {
            if writer.write_all(&bytes).await.is_err() {
                break;
            }
        }
        Ok(())
    };
    tokio::select! {
        () = sending => Ok(()),
        received = receiving => received,
    }
}
