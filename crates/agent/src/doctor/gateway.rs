//! The way to the gateway, the token, and this machine's clock against the gateway's.

use std::time::{Duration, SystemTime};

use berth_client::agent::{AgentError, TokenCheck};
use berth_settings::AgentSettings;

use super::Findings;

/// Leases go by the database's clock alone, but pods' times and TLS go by this one.
const SKEW_MAX: Duration = Duration::from_secs(5);
const JOIN_AGAIN: &str = "run berth join for this node, and use what it prints";

pub fn check(settings: &AgentSettings, findings: &mut Findings) {
    if settings.server.is_none() {
        return findings.warn("gateway", "no server is set, so it was not tried", JOIN_AGAIN);
    }
    let connection = match crate::gateway::connect(settings) {
        Ok(connection) => connection,
        Err(error) => return findings.fail("gateway", format!("{error:#}"), JOIN_AGAIN),
    };
    let server = &connection.server;
    let node = &connection.node_name;
    let TokenCheck { result, gateway_time } = connection.client.check_token();
    match result {
        Ok(()) => findings.ok("gateway", format!("{server} takes the token for the node {node}")),
        Err(AgentError::Unreachable(why)) => findings.fail(
            "gateway",
            format!("{server} cannot be reached: {why}"),
            "check that the gateway runs, and the firewall, the proxy's variables and the setting ca",
        ),
        Err(error) => findings.fail("gateway", format!("{server} refuses the node {node}: {error}"), JOIN_AGAIN),
    }
    let Some(gateway_time) = gateway_time else { return };
    let skew =
        SystemTime::now().duration_since(gateway_time).unwrap_or_else(|behind| behind.duration());
    if skew > SKEW_MAX {
        let message = format!("this machine's clock is {} s from the gateway's", skew.as_secs());
        findings.warn("clocks", message, "run chrony or systemd-timesyncd on both");
    } else {
        findings.ok("clocks", "this machine's clock agrees with the gateway's");
    }
}
