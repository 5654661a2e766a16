//! What every service needs: settings, logs and shutdown.

mod settings;

use std::io::IsTerminal;

pub use settings::{Secret, Settings, SettingsError};
use tokio::signal::unix::{SignalKind, signal};
pub use tokio_util::sync::CancellationToken as Shutdown;
use tracing_subscriber::EnvFilter;

/// Logs to stderr.
pub fn start_logging(settings: &Settings) {
    let filter = EnvFilter::new(format!("sqlx=error,async_nats=warn,{}", settings.log));
    let is_terminal = std::io::stderr().is_terminal();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(is_terminal)
        .with_writer(std::io::stderr)
        .init();
}

/// Cancelled by SIGTERM or SIGINT.
pub fn shutdown_on_signal() -> std::io::Result<Shutdown> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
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

/// An error with its causes, on one line.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.ends_with(&cause) { text } else { format!("{text}: {cause}") }
    })
}
