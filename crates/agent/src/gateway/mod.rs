//! The agent's session with the gateway: desired state comes down, and reports go up.

mod desired_state;
mod reporter;

use std::time::Duration;

use anyhow::Context;
use berth_client::agent::AgentClient;
use berth_model::run::Report;
use berth_settings::AgentSettings;
pub use desired_state::poll_desired_state;
pub use reporter::Reporter;

use crate::host;

const SHUTDOWN_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Connection {
    pub client: AgentClient,
    pub node_name: String,
    /// The gateway's URL.
    pub server: String,
}

/// Checks the settings and builds the client. No call is made yet.
pub fn connect(settings: &AgentSettings) -> anyhow::Result<Connection> {
    let server = settings.server.clone().context(
        "the setting server (BERTH_SERVER) is required; `berth join` prints the whole command",
    )?;
    let token = settings.token.as_ref().context(
        "the setting token (BERTH_TOKEN) is required; `berth join` prints the whole command",
    )?;
    let node_name = settings.node_name.clone().unwrap_or_else(host::node_name);
    berth_manifest::check_name("node_name", &node_name)?;
    let client = AgentClient::new(&server, token.expose(), &settings.trust, &node_name)?
        .with_token_file(settings.token_file.clone());
    Ok(Connection { client, node_name, server })
}

pub async fn report_shutdown(client: &AgentClient) {
    let client = client.clone();
    let reporting = tokio::task::spawn_blocking(move || {
        client.report(&Report { is_shutting_down: true, ..Report::default() })
    });
    let _ = tokio::time::timeout(SHUTDOWN_REPORT_TIMEOUT, reporting).await;
}
