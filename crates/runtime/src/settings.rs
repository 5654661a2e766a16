//! Settings, from a TOML file and then `BERTH_*` variables.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use berth_planner::Policy;

/// Text that must never reach a log.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(hidden)")
    }
}

/// `docs/reference.md` describes each.
#[derive(Clone, Debug)]
pub struct Settings {
    pub database_url: Secret,
    pub nats_url: Secret,
    pub instance: String,
    pub log: String,
    pub listen: SocketAddr,
    pub admin_token: Option<Secret>,
    pub calls_per_second: std::num::NonZeroU32,
    pub policy: Policy,
    pub batch_size: usize,
    pub history: Duration,
}

const KEYS: [&str; 10] = [
    "database_url",
    "nats_url",
    "instance",
    "log",
    "listen",
    "admin_token",
    "calls_per_second",
    "policy",
    "batch_size",
    "history",
];
/// A batch and its answer must each fit in one NATS message.
const BATCH_SIZE_MAX: usize = 2048;
const TOKEN_LENGTH_MIN: usize = 16;

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("reading the settings")]
    Read(#[from] config::ConfigError),
    #[error("{file}: \"{key}\" is not a setting; did you mean \"{closest}\"?")]
    Unknown { file: String, key: String, closest: &'static str },
    #[error("the setting {key} (BERTH_{}): {cause}", key.to_uppercase())]
    Bad { key: &'static str, cause: String },
}

/// Everything is kept as text until its type is known: a password such as `007` is not a number.
struct Texts(BTreeMap<String, String>);

impl Texts {
    fn optional<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
    ) -> Result<Option<T>, SettingsError> {
        let parse =
            |text: &String| text.parse().map_err(|error| bad(key, format!("{text:?}: {error}")));
        self.0.get(key).map(parse).transpose()
    }

    fn or<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
        default: &str,
    ) -> Result<T, SettingsError> {
        self.optional(key)?.map_or_else(|| default.parse().map_err(|error| bad(key, error)), Ok)
    }

    fn secret(&self, key: &'static str) -> Option<Secret> {
        self.0.get(key).cloned().map(Secret)
    }

    fn required_secret(&self, key: &'static str) -> Result<Secret, SettingsError> {
        self.secret(key).ok_or_else(|| bad(key, "is required"))
    }
}

fn bad(key: &'static str, cause: impl Display) -> SettingsError {
    SettingsError::Bad { key, cause: cause.to_string() }
}

impl Settings {
    /// `overrides` come last, and win.
    pub fn load(
        default_instance: &str,
        file: Option<&Path>,
        overrides: &[(&str, String)],
    ) -> Result<Self, SettingsError> {
        let mut texts = file.map(read_file).transpose()?.unwrap_or_default();
        // Other BERTH_ variables, such as BERTH_SERVER, are meant for the command line.
        let variables = config::Environment::with_prefix("BERTH").ignore_empty(true);
        texts.extend(read(variables)?);
        texts.extend(overrides.iter().map(|(key, value)| ((*key).to_owned(), value.clone())));
        let texts = Texts(texts);

        let settings = Self {
            database_url: texts.required_secret("database_url")?,
            nats_url: texts.required_secret("nats_url")?,
            instance: texts.or("instance", default_instance)?,
            log: texts.or("log", "info")?,
            listen: texts.or("listen", "127.0.0.1:7420")?,
            admin_token: texts.secret("admin_token"),
            calls_per_second: texts.or("calls_per_second", "100")?,
            policy: texts.or("policy", Policy::default().name())?,
            batch_size: texts.or("batch_size", "1024")?,
            history: texts.or::<humantime::Duration>("history", "7d")?.into(),
        };
        settings.check()?;
        Ok(settings)
    }

    fn check(&self) -> Result<(), SettingsError> {
        if !(1..=BATCH_SIZE_MAX).contains(&self.batch_size) {
            return Err(bad(
                "batch_size",
                format!("is {}, not 1 to {BATCH_SIZE_MAX}", self.batch_size),
            ));
        }
        if self.admin_token.as_ref().is_some_and(|token| token.0.len() < TOKEN_LENGTH_MIN) {
            return Err(bad(
                "admin_token",
                format!("needs at least {TOKEN_LENGTH_MIN} characters"),
            ));
        }
        if self.history > Duration::from_secs(100 * 366 * 24 * 3600) {
            return Err(bad("history", "is longer than 100 years"));
        }
        tracing_subscriber::EnvFilter::try_new(&self.log)
            .map(drop)
            .map_err(|error| bad("log", error))
    }
}

fn read(
    source: impl config::Source + Send + Sync + 'static,
) -> Result<BTreeMap<String, String>, SettingsError> {
    Ok(config::Config::builder().add_source(source).build()?.try_deserialize()?)
}

fn read_file(path: &Path) -> Result<BTreeMap<String, String>, SettingsError> {
    let texts = read(config::File::from(path).format(config::FileFormat::Toml))?;
    let Some(key) = texts.keys().find(|key| !KEYS.contains(&key.as_str())) else {
        return Ok(texts);
    };
    let closest =
        KEYS.into_iter().min_by_key(|known| strsim::levenshtein(key, known)).unwrap_or_default();
    Err(SettingsError::Unknown { file: path.display().to_string(), key: key.clone(), closest })
}
