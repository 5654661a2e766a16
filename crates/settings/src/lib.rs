//! Each service's settings, typed and checked. [`SETTINGS`] describes every key.

mod agent;
mod allocator;
mod endpoint;
mod error;
mod gateway;
mod kubernetes;
mod logging;
mod login;
mod operator;
mod queue_binding;
mod secret;
mod sources;
mod table;
mod tls;

use std::net::SocketAddr;

pub use agent::{AgentSettings, FakeGpus, GpuInjection, Permissions, XidAction, XidActions};
pub use allocator::AllocatorSettings;
pub use endpoint::{Endpoint, NatsSecurity};
pub use error::SettingsError;
pub use gateway::{GatewaySettings, LocalNode, OutputSettings};
pub use kubernetes::{KubernetesSettings, PodRouting, WebhookSettings};
pub use logging::LogFormat;
pub use login::{LoginSettings, OidcSettings, SSO_PREFIX};
pub use operator::OperatorSettings;
pub use queue_binding::{QueueBindingSettings, Retention};
pub use secret::Secret;
pub use sources::Sources;
pub use table::{DEFAULT_LOGIN_SOCKET, SETTINGS, Setting};
pub use tls::{Identity, PinnedCa, Trust};

#[derive(Clone, Debug)]
pub struct Settings {
    pub database: Endpoint,
    pub nats: Endpoint,
    pub nats_security: NatsSecurity,
    pub instance: String,
    pub log: String,
    pub log_format: LogFormat,
    pub monitor_listen: Option<SocketAddr>,
    pub gateway: GatewaySettings,
    pub allocator: AllocatorSettings,
    pub queue_binding: QueueBindingSettings,
    pub kubernetes: KubernetesSettings,
    pub operator: OperatorSettings,
    pub agent: AgentSettings,
}

impl Sources {
    pub fn settings(&self, default_instance: &str) -> Result<Settings, SettingsError> {
        let settings = Settings {
            database: Endpoint {
                url: self.get("database_url")?,
                password: self.secret_from_file("database_password_file")?,
            },
            nats: Endpoint {
                url: self.get("nats_url")?,
                password: self.secret_from_file("nats_password_file")?,
            },
            nats_security: NatsSecurity {
                credentials: self.secret_from_file("nats_credentials_file")?,
                ca_file: self.readable_file("nats_ca_file")?,
                identity: self.identity("nats_cert_file", "nats_key_file")?,
            },
            instance: self.optional("instance")?.unwrap_or_else(|| default_instance.to_owned()),
            log: self.get("log")?,
            log_format: self.get("log_format")?,
            monitor_listen: self.optional("monitor_listen")?,
            gateway: self.gateway_settings()?,
            allocator: self.allocator_settings()?,
            queue_binding: self.queue_binding_settings()?,
            kubernetes: self.kubernetes_settings()?,
            operator: self.operator_settings()?,
            agent: self.agent_settings()?,
        };
        self.check_log_filter(&settings.log)?;
        Ok(settings)
    }

    /// Like [`Self::settings`], but the URLs of Postgres and NATS are not required.
    pub fn settings_without_servers(&self) -> Result<Settings, SettingsError> {
        let mut sources = self.clone();
        for key in ["database_url", "nats_url"] {
            sources.set(key, String::new(), "");
        }
        sources.settings("")
    }
}
