//! gRPC on unix sockets.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use berth_model::text::sanitize;
use futures_util::stream;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Response, Status};

const CONNECTIONS_MAX: usize = 128;
const RETRY_AFTER: Duration = Duration::from_millis(20);

/// A socket's address holds only 107 bytes, so the socket is reached through its open folder.
fn short_path(socket: &Path) -> io::Result<(File, PathBuf)> {
    let (dir, name) = socket.parent().zip(socket.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let dir = File::open(dir)?;
    let path = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name);
    Ok((dir, path))
}

pub(crate) async fn dial(socket: &Path) -> io::Result<UnixStream> {
    let (_dir, path) = short_path(socket)?;
    UnixStream::connect(path).await
}

/// Waits for the socket to listen, so the caller needs a deadline. The channel never reconnects:
/// whoever listens there by then is another process, which must register for itself.
pub async fn connect(socket: &Path) -> Result<Channel, tonic::transport::Error> {
    let mut stream = loop {
        match dial(socket).await {
            Ok(stream) => break Some(TokioIo::new(stream)),
            Err(_) => tokio::time::sleep(RETRY_AFTER).await,
        }
    };
    let connector = tower::service_fn(move |_| {
        std::future::ready(
            stream.take().ok_or_else(|| io::Error::other("the connection has closed")),
        )
    });
    Endpoint::from_static("http://localhost").connect_with_connector(connector).await
}

/// Replaces a stale socket. Only the folder's owner and group may connect.
pub(crate) fn listen(socket: &Path) -> anyhow::Result<UnixListener> {
    let bind = || {
        let (_dir, path) = short_path(socket)?;
        let _ = std::fs::remove_file(&path);
        let listener = UnixListener::bind(&path)?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o660))?;
        io::Result::Ok(listener)
    };
    bind().with_context(|| format!("listening on {}", socket.display()))
}

/// Serves until the future is dropped, which closes every connection.
pub(crate) async fn serve(listener: UnixListener, routes: Routes) {
    let (accepted, mut incoming) = mpsc::channel(1);
    let accepting = async move {
        let mut proxies = JoinSet::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY_AFTER).await;
                continue;
            };
            while proxies.try_join_next().is_some() {}
            let (proxy_end, server_end) = tokio::io::duplex(1 << 16);
            if proxies.len() < CONNECTIONS_MAX
                && accepted.send(io::Result::Ok(server_end)).await.is_ok()
            {
                proxies.spawn(async move {
                    let (from_client, mut to_client) = socket.into_split();
                    let (mut from_server, to_server) = tokio::io::split(proxy_end);
                    tokio::select! {
                        _ = crate::authority::rewrite(from_client, to_server) => {}
                        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
                    }
                });
            }
        }
    };
    let incoming = stream::poll_fn(move |context| incoming.poll_recv(context));
    tokio::select! {
        () = accepting => {}
        Err(error) = Server::builder().add_routes(routes).serve_with_incoming(incoming) => tracing::error!("serving gRPC: {error}"),
    }
}

pub async fn call_within<T>(
    limit: Duration,
    call: &str,
    answer: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    match tokio::time::timeout(limit, answer).await {
        Ok(Ok(answer)) => Ok(answer.into_inner()),
        Ok(Err(status)) => Err(sanitize(&format!("{call} failed: {}", status.message()))),
        Err(_) => Err(format!("{call} was not answered within {limit:?}")),
    }
}

pub async fn connect_within(socket: &Path, timeout: Duration) -> Result<Channel, String> {
    let channel = tokio::time::timeout(timeout, connect(socket)).await;
    channel
        .ok()
        .and_then(Result::ok)
        .ok_or_else(|| format!("nothing answers on {}", socket.display()))
}

pub fn sockets_in(dir: &Path) -> Vec<PathBuf> {
    let entries = dir.read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_socket()))
        .map(|entry| entry.path())
        .collect()
}
