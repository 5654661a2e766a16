//! Logs, to stderr. A line that is written for a traced request carries its trace id.

use std::io::IsTerminal;

use berth_settings::{LogFormat, Settings};
use tracing_subscriber::EnvFilter;

/// At their lower levels these libraries log what they send, passwords and tokens included.
const QUIET_LIBRARIES: &str = "sqlx=error,async_nats=warn,h2=warn,hyper=warn,rustls=warn,tonic=warn,\
                               tower=warn,ureq=warn,opentelemetry=warn,tls_listener=off,kube=off";

pub fn start_logging(settings: &Settings) {
    let filter = EnvFilter::new(format!("{QUIET_LIBRARIES},{}", settings.log));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match settings.log_format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
