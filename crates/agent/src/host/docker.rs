//! The connection to the machine's Docker daemon.

use std::path::Path;

use bollard::Docker;
use bollard::errors::Error;

const TIMEOUT_SECONDS: u64 = 120;

pub async fn connect(socket: &Path) -> Result<Docker, Error> {
    let socket = socket.to_string_lossy();
    Docker::connect_with_unix(&socket, TIMEOUT_SECONDS, bollard::API_DEFAULT_VERSION)?
        .negotiate_version()
        .await
}
