//! `berth health`.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, ensure};

use crate::output;

/// Ask one service whether it is ready, as a container's health check does
#[derive(clap::Args)]
#[command(after_help = "Examples:
  berth health 127.0.0.1:7421")]
pub struct Health {
    /// The service's monitor_listen
    #[arg(env = "BERTH_MONITOR_LISTEN", value_name = "ADDR")]
    address: SocketAddr,
}

impl Health {
    pub fn run(mut self) -> anyhow::Result<()> {
        if self.address.ip().is_unspecified() {
            self.address.set_ip([127, 0, 0, 1].into());
        }
        let request = ureq::get(format!("http://{}/readyz", self.address))
            .config()
            .proxy(None)
            .http_status_as_error(false);
        let response = request.timeout_global(Some(Duration::from_secs(5))).build().call();
        let mut response = response.with_context(|| format!("asking {}", self.address))?;
        let text = response.body_mut().read_to_string()?;
        ensure!(response.status().is_success(), "not ready: {}", text.trim());
        output::print("ready")
    }
}
