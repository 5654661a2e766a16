//! What every service needs: logs, traces, metrics, health and shutdown.

pub mod failure;
pub mod files;
pub mod http;
mod logging;
pub mod metrics;
mod monitor;
pub mod network;
mod process;
pub mod tls;
pub mod trace;
mod unix_transport;

pub use berth_settings::Settings;
pub use logging::start_logging;
pub use monitor::{Monitor, Readiness, readiness};
pub use process::Process;
use tokio::signal::unix::{SignalKind, signal};
pub use tokio_util::sync::CancellationToken as Shutdown;

/// Cancelled by SIGTERM or SIGINT.
pub fn shutdown_on_signal() -> std::io::Result<Shutdown> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let shutdown = Shutdown::new();
    let trigger = shutdown.clone().drop_guard();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        drop(trigger);
    });
    Ok(shutdown)
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// An error with its causes, on one line.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.ends_with(&cause) { text } else { format!("{text}: {cause}") }
    })
}
