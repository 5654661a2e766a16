//! The gateway's settings.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use crate::{Identity, LoginSettings, Secret, SettingsError, Sources};

const NODE_SILENT_AFTER_MIN: Duration = Duration::from_secs(1);
const TOKEN_LENGTH_MIN: usize = 16;
const KEY_LENGTH_MIN: usize = 32;

#[derive(Clone, Debug)]
pub struct GatewaySettings {
    pub listen: SocketAddr,
    pub tls: Option<Identity>,
    pub tls_listen: Option<SocketAddr>,
    /// The setting `gateway_dir`.
    pub dir: Option<PathBuf>,
    pub peer_listen: Option<SocketAddr>,
    pub secrets_key: Option<Secret>,
    pub allow_plain_http: bool,
    pub admin_token: Option<Secret>,
    pub agents_token: Option<Secret>,
    pub agents_service_account: Option<String>,
    pub local_node: Option<LocalNode>,
    pub login: LoginSettings,
    pub trace_url: Option<url::Url>,
    pub calls_per_second: NonZeroU32,
    pub enforce_rules: bool,
    pub node_silent_after: Duration,
    pub node_lost_after: Duration,
    pub output: OutputSettings,
}

/// A node whose token comes from the settings, not from `berth join`.
#[derive(Clone, Debug)]
pub struct LocalNode {
    pub name: String,
    pub token: Secret,
}

/// The `output_*` settings: limits on stored pod output. None is zero.
#[derive(Clone, Copy, Debug)]
pub struct OutputSettings {
    pub kept_mib: u32,
    pub total_mib: u32,
    pub overflow_mib: u32,
    pub kib_per_second: u32,
}

impl GatewaySettings {
    /// Checks that the gateway may serve plain HTTP at `address`.
    pub fn check_plain_listen(&self, address: SocketAddr) -> Result<(), SettingsError> {
        if self.allow_plain_http || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let cause = "would serve plain HTTP to a network, where anyone could read a token; leave it on loopback and use tls_listen or `berth join`, or set allow_plain_http";
        Err(SettingsError::Bad { key: "listen", origin: address.to_string(), cause: cause.into() })
    }
}

impl Sources {
    pub(crate) fn gateway_settings(&self) -> Result<GatewaySettings, SettingsError> {
        let positive = |key| self.get(key).map(NonZeroU32::get);
        let settings = GatewaySettings {
            listen: self.get("listen")?,
            tls: self.identity("tls_cert_file", "tls_key_file")?,
            tls_listen: self.optional("tls_listen")?,
            dir: self.optional("gateway_dir")?,
            peer_listen: self.optional("peer_listen")?,
            secrets_key: self.secret_or_file("secrets_key", "secrets_key_file")?,
            allow_plain_http: self.get("allow_plain_http")?,
            admin_token: self.secret_or_file("admin_token", "admin_token_file")?,
            agents_token: self.optional("agents_token")?,
            agents_service_account: self.optional("agents_service_account")?,
            local_node: match self.optional("local_node")? {
                Some(name) => Some(LocalNode { name, token: self.get("local_node_token")? }),
                None => None,
            },
            login: self.login_settings()?,
            trace_url: self.optional("trace_url")?,
            calls_per_second: self.get("calls_per_second")?,
            enforce_rules: self.get("enforce_rules")?,
            node_silent_after: self.duration("node_silent_after")?,
            node_lost_after: self.duration("node_lost_after")?,
            output: OutputSettings {
                kept_mib: positive("output_kept_mib")?,
                total_mib: positive("output_total_mib")?,
                overflow_mib: positive("output_overflow_mib")?,
                kib_per_second: positive("output_kib_per_second")?,
            },
        };
        self.check_gateway(&settings)?;
        Ok(settings)
    }

    fn check_gateway(&self, settings: &GatewaySettings) -> Result<(), SettingsError> {
        for (key, token) in [
            ("admin_token", settings.admin_token.as_ref()),
            ("agents_token", settings.agents_token.as_ref()),
            ("local_node_token", settings.local_node.as_ref().map(|node| &node.token)),
        ] {
            if token.is_some_and(|token| token.expose().len() < TOKEN_LENGTH_MIN) {
                let cause = format!("needs at least {TOKEN_LENGTH_MIN} characters");
                return Err(self.invalid(key, cause));
            }
        }
        if settings.secrets_key.as_ref().is_some_and(|key| key.expose().len() < KEY_LENGTH_MIN) {
            return Err(self.invalid(
                "secrets_key",
                format!("needs at least {KEY_LENGTH_MIN} random characters"),
            ));
        }
        if settings.node_silent_after < NODE_SILENT_AFTER_MIN {
            return Err(self.invalid("node_silent_after", "is under a second"));
        }
        if settings.node_lost_after < settings.node_silent_after {
            return Err(self.invalid("node_lost_after", "is shorter than node_silent_after"));
        }
        Ok(())
    }
}
