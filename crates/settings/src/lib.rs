//! A service's settings, typed and checked.

mod agent;
mod kubernetes;
mod login;
mod operator;
mod sources;
mod table;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

pub use agent::{AgentSettings, FakeGpus, Permissions};
use berth_planner::Policy;
pub use kubernetes::{KubernetesSettings, Routes};
pub use login::{DEFAULT_LOGIN_SOCKET, LoginSettings, OidcSettings, SSO_PREFIX};
pub use operator::OperatorSettings;
pub use sources::Sources;
pub use table::{SETTINGS, Setting};

/// A batch and its answer must each fit in one NATS message.
const BATCH_SIZE_MAX: usize = 2048;
const SILENCE_MIN: Duration = Duration::from_secs(1);
const TOKEN_LENGTH_MIN: usize = 16;
const HISTORY_MAX: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// Text that must never reach a log.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl FromStr for Secret {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.to_owned()))
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}

#[derive(Clone, Copy, Debug)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("choose text or json"),
        }
    }
}

/// PEM files.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Where Postgres or NATS is.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub url: Secret,
    /// Wins over the URL's.
    pub password: Option<Secret>,
}

impl From<&str> for Endpoint {
    fn from(url: &str) -> Self {
        Self { url: Secret(url.to_owned()), password: None }
    }
}

#[derive(Clone, Debug, Default)]
pub struct NatsSecurity {
    pub credentials: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub identity: Option<Identity>,
}

impl NatsSecurity {
    pub fn is_empty(&self) -> bool {
        self.credentials.is_none() && self.ca_file.is_none() && self.identity.is_none()
    }
}

/// [`SETTINGS`] describes each.
#[derive(Clone, Debug)]
pub struct Settings {
    pub database: Endpoint,
    pub nats: Endpoint,
    pub nats_security: NatsSecurity,
    pub instance: String,
    pub log: String,
    pub log_format: LogFormat,
    pub monitor_listen: Option<SocketAddr>,
    pub listen: SocketAddr,
    pub tls: Option<Identity>,
    pub tls_listen: Option<SocketAddr>,
    pub gateway_dir: Option<PathBuf>,
    pub allow_plain_http: bool,
    pub admin_token: Option<Secret>,
    pub agents_token: Option<Secret>,
    pub agents_service_account: Option<String>,
    /// With its token.
    pub local_node: Option<(String, Secret)>,
    pub login: LoginSettings,
    pub trace_url: Option<url::Url>,
    pub calls_per_second: std::num::NonZeroU32,
    pub enforce_rules: bool,
    pub policy: Policy,
    pub batch_size: usize,
    pub hold_percent: f64,
    pub resource_plugin_dir: Option<PathBuf>,
    pub resource_plugin_timeout: Duration,
    pub usage_history: Duration,
    pub history: Duration,
    pub change_history: Duration,
    pub node_silent_after: Duration,
    pub node_lost_after: Duration,
    pub output_kept_mib: u32,
    pub output_total_mib: u32,
    pub output_overflow_mib: u32,
    pub output_kib_per_second: u32,
    pub kubernetes: KubernetesSettings,
    pub operator: OperatorSettings,
    pub agent: AgentSettings,
}

impl Settings {
    /// For an address at which the gateway is to serve plain HTTP.
    pub fn check_plain_listen(&self, address: SocketAddr) -> Result<(), SettingsError> {
        if self.allow_plain_http || address.ip().to_canonical().is_loopback() {
            return Ok(());
        }
        let cause = "would serve plain HTTP to a network, where anyone could read a token; leave it on loopback and use tls_listen or `berth join`, or set allow_plain_http";
        Err(SettingsError::Bad { key: "listen", origin: address.to_string(), cause: cause.into() })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("reading {origin}: {cause}")]
    Read { origin: String, cause: String },
    #[error("{name} is not a setting; did you mean {closest}?")]
    Unknown { name: String, closest: String },
    #[error("the setting {key} ({origin}): {cause}")]
    Bad { key: &'static str, origin: String, cause: String },
}

impl Sources {
    pub fn settings(&self, default_instance: &str) -> Result<Settings, SettingsError> {
        let settings = Settings {
            database: Endpoint {
                url: self.get("database_url")?,
                password: self.secret_in("database_password_file")?,
            },
            nats: Endpoint {
                url: self.get("nats_url")?,
                password: self.secret_in("nats_password_file")?,
            },
            nats_security: NatsSecurity {
                credentials: self.secret_in("nats_credentials_file")?,
                ca_file: self.file("nats_ca_file")?,
                identity: self.identity("nats_cert_file", "nats_key_file")?,
            },
            instance: self.optional("instance")?.unwrap_or_else(|| default_instance.to_owned()),
            log: self.get("log")?,
            log_format: self.get("log_format")?,
            monitor_listen: self.optional("monitor_listen")?,
            listen: self.get("listen")?,
            tls: self.identity("tls_cert_file", "tls_key_file")?,
            tls_listen: self.optional("tls_listen")?,
            gateway_dir: self.optional("gateway_dir")?,
            allow_plain_http: self.get("allow_plain_http")?,
            admin_token: self
                .optional("admin_token")?
                .map_or_else(|| self.secret_in("admin_token_file"), |token| Ok(Some(token)))?,
            agents_token: self.optional("agents_token")?,
            agents_service_account: self.optional("agents_service_account")?,
            local_node: match self.optional("local_node")? {
                Some(node) => Some((node, self.get("local_node_token")?)),
                None => None,
            },
            login: self.login_settings()?,
            trace_url: self.optional("trace_url")?,
            calls_per_second: self.get("calls_per_second")?,
            enforce_rules: self.get("enforce_rules")?,
            policy: self.get("policy")?,
            batch_size: self.get("batch_size")?,
            hold_percent: self.get("hold_percent")?,
            resource_plugin_dir: self.optional("resource_plugin_dir")?,
            resource_plugin_timeout: self.period("resource_plugin_timeout")?,
            usage_history: self.period("usage_history")?,
            history: self.period("history")?,
            change_history: self.period("change_history")?,
            node_silent_after: self.period("node_silent_after")?,
            node_lost_after: self.period("node_lost_after")?,
            output_kept_mib: self.get::<std::num::NonZeroU32>("output_kept_mib")?.get(),
            output_total_mib: self.get::<std::num::NonZeroU32>("output_total_mib")?.get(),
            output_overflow_mib: self.get::<std::num::NonZeroU32>("output_overflow_mib")?.get(),
            output_kib_per_second: self.get::<std::num::NonZeroU32>("output_kib_per_second")?.get(),
            kubernetes: self.kubernetes_settings()?,
            operator: self.operator_settings()?,
            agent: self.agent_settings()?,
        };
        self.check(&settings)?;
        Ok(settings)
    }

    /// Checks all but that Postgres and NATS are named.
    pub fn settings_without_servers(&self) -> Result<Settings, SettingsError> {
        let mut complete = self.clone();
        ["database_url", "nats_url"]
            .into_iter()
            .for_each(|key| complete.set(key, String::new(), ""));
        complete.settings("")
    }

    fn period(&self, key: &'static str) -> Result<Duration, SettingsError> {
        let period: Duration = self.get::<humantime::Duration>(key)?.into();
        if period > HISTORY_MAX {
            Err(self.bad(key, "is longer than 100 years"))
        } else {
            Ok(period)
        }
    }

    fn file(&self, key: &'static str) -> Result<Option<PathBuf>, SettingsError> {
        self.secret_in(key)?;
        self.optional(key)
    }

    fn identity(
        &self,
        certificate: &'static str,
        key: &'static str,
    ) -> Result<Option<Identity>, SettingsError> {
        match (self.file(certificate)?, self.file(key)?) {
            (Some(certificate), Some(key)) => Ok(Some(Identity { certificate, key })),
            (Some(_), None) => Err(self.bad(key, format!("is required with {certificate}"))),
            (None, Some(_)) => Err(self.bad(certificate, format!("is required with {key}"))),
            (None, None) => Ok(None),
        }
    }

    fn check(&self, settings: &Settings) -> Result<(), SettingsError> {
        if !(1..=BATCH_SIZE_MAX).contains(&settings.batch_size) {
            return Err(self.bad(
                "batch_size",
                format!("is {}, not 1 to {BATCH_SIZE_MAX}", settings.batch_size),
            ));
        }
        if !(0.0..=100.0).contains(&settings.hold_percent) {
            return Err(
                self.bad("hold_percent", format!("is {}, not 0 to 100", settings.hold_percent))
            );
        }
        for (key, token) in [
            ("admin_token", settings.admin_token.as_ref()),
            ("agents_token", settings.agents_token.as_ref()),
            ("local_node_token", settings.local_node.as_ref().map(|(_, token)| token)),
        ] {
            if token.is_some_and(|token| token.0.len() < TOKEN_LENGTH_MIN) {
                return Err(self.bad(key, format!("needs at least {TOKEN_LENGTH_MIN} characters")));
            }
        }
        if settings.resource_plugin_timeout.is_zero() {
            return Err(self.bad("resource_plugin_timeout", "is zero"));
        }
        if settings.node_silent_after < SILENCE_MIN {
            return Err(self.bad("node_silent_after", "is under a second"));
        }
        if settings.node_lost_after < settings.node_silent_after {
            return Err(self.bad("node_lost_after", "is shorter than node_silent_after"));
        }
        // The filter would take a misspelt level for the name of a module, and log nothing.
        let mut bare_words = settings.log.split(',').filter(|directive| !directive.contains('='));
        if let Some(word) =
            bare_words.find(|word| word.parse::<tracing::level_filters::LevelFilter>().is_err())
        {
            return Err(self.bad(
                "log",
                format!("{word:?} is not a level; choose error, warn, info, debug or trace"),
            ));
        }
        tracing_subscriber::EnvFilter::try_new(&settings.log)
            .map(drop)
            .map_err(|error| self.bad("log", error))
    }
}
