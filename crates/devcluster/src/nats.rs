//! The private NATS server.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::dir::{DataDir, write_private};
use crate::state::State;

/// Debian installs nats-server in /usr/sbin, which is not on a plain user's PATH.
pub fn find() -> Option<PathBuf> {
    match std::env::var_os("BERTH_NATS_SERVER") {
        Some(given) => which::which(given).ok(),
        None => which::which("nats-server").or_else(|_| which::which("/usr/sbin/nats-server")).ok(),
    }
}

/// The password goes in a file, since arguments are visible to every user.
pub fn command(program: &Path, dir: &DataDir, state: &State) -> anyhow::Result<Command> {
    let path = dir.path().join("nats.conf");
    let port = state.nats_port;
    let password = &state.nats_password;
    write_private(
        &path,
        &format!(
            "listen: \"127.0.0.1:{port}\"\nauthorization {{ user: berth, password: \"{password}\" }}\n"
        ),
    )?;
    let mut command = Command::new(program);
    command.arg("--config").arg(path);
    Ok(command)
}
