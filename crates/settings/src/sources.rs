//! Gathers settings from a TOML file, then `BERTH_*` variables, then flags. The last wins.
//!
//! Everything is kept as text until its type is known: a password such as `007` is not a number.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use crate::table::{SETTINGS, Setting};
use crate::{Secret, SettingsError};

/// The `BERTH_*` variables that are not settings of a service.
const OTHER_VARIABLES: [&str; 8] = [
    "config",
    "dir",
    "fake_gpu_dir",
    "gpu_memory_mib",
    "gpu_milli",
    "image",
    "nats_server",
    "postgres_bin",
];
/// A variable this close to a setting's name is a typo. Others may belong to another program.
const TYPO_EDITS_MAX: usize = 2;
const DURATION_MAX: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

#[derive(Clone)]
struct RawValue {
    text: String,
    /// The file, variable or flag that gave the value.
    origin: String,
}

#[derive(Clone, Default)]
pub struct Sources {
    given: BTreeMap<&'static str, RawValue>,
    /// `BERTH_*` variables that mean nothing to Berth.
    pub ignored: Vec<String>,
}

fn read(
    source: impl config::Source + Send + Sync + 'static,
) -> Result<BTreeMap<String, String>, config::ConfigError> {
    config::Config::builder().add_source(source).build()?.try_deserialize()
}

/// The setting whose key is nearest to `key`, and the edit distance.
fn closest(key: &str) -> (usize, &'static Setting) {
    // Every read of a setting comes here, and the distances are slow to compute.
    if let Some(exact) = SETTINGS.iter().find(|setting| setting.key == key) {
        return (0, exact);
    }
    let distances =
        SETTINGS.iter().map(|setting| (strsim::osa_distance(key, setting.key), setting));
    distances.min_by_key(|(edits, _)| *edits).expect("there are settings")
}

/// The parser's message quotes the line, which may hold a secret, so only the place is kept.
fn unreadable(file: &Path, error: &config::ConfigError) -> SettingsError {
    let message = error.to_string();
    let lines = message.lines().filter(|line| {
        !line.trim_start_matches(|c: char| c.is_ascii_digit() || c == ' ').starts_with('|')
    });
    SettingsError::Read {
        origin: file.display().to_string(),
        cause: lines.take(2).collect::<Vec<_>>().join(": "),
    }
}

impl Sources {
    pub fn read(
        file: Option<&Path>,
        flags: &[(&'static Setting, String)],
    ) -> Result<Self, SettingsError> {
        let mut sources = Self::default();
        if let Some(path) = file {
            let texts = read(config::File::from(path).format(config::FileFormat::Toml));
            for (key, text) in texts.map_err(|error| unreadable(path, &error))? {
                match closest(&key) {
                    (0, setting) => sources.set(setting.key, text, path.display()),
                    (_, setting) => {
                        let name = format!("{}: {key:?}", path.display());
                        return Err(SettingsError::Unknown {
                            name,
                            closest: format!("{:?}", setting.key),
                        });
                    }
                }
            }
        }
        let variables = read(config::Environment::with_prefix("BERTH").ignore_empty(true));
        let variables = variables.map_err(|error| SettingsError::Read {
            origin: "BERTH_* variables".into(),
            cause: error.to_string(),
        })?;
        for (key, text) in
            variables.into_iter().filter(|(key, _)| !OTHER_VARIABLES.contains(&key.as_str()))
        {
            let name = format!("BERTH_{}", key.to_uppercase());
            match closest(&key) {
                (0, setting) => sources.set(setting.key, text, name),
                (edits, setting) if edits <= TYPO_EDITS_MAX.min(key.len() / 3) => {
                    return Err(SettingsError::Unknown { name, closest: setting.variable() });
                }
                _ => sources.ignored.push(name),
            }
        }
        for (setting, text) in flags {
            sources.set(setting.key, text.clone(), format_args!("--{}", setting.flag()));
        }
        Ok(sources)
    }

    pub fn set(&mut self, key: &'static str, text: String, origin: impl Display) {
        self.given.insert(key, RawValue { text, origin: origin.to_string() });
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.given.contains_key(key)
    }

    /// A setting's text with secrets hidden, and its origin.
    pub fn display_value(&self, setting: &Setting) -> Option<(String, &str)> {
        match self.given.get(setting.key) {
            // A webhook's secret is its path.
            Some(given) if setting.key == "notice_webhook" => {
                Some(("(hidden)".into(), &given.origin))
            }
            Some(given) if setting.is_secret => Some((without_secrets(&given.text), &given.origin)),
            Some(given) => Some((given.text.clone(), &given.origin)),
            None => Some((setting.default?.to_owned(), "default")),
        }
    }

    pub(crate) fn invalid(&self, key: &'static str, cause: impl Display) -> SettingsError {
        let origin = self
            .given
            .get(key)
            .map_or_else(|| closest(key).1.variable(), |given| given.origin.clone());
        SettingsError::Bad { key, origin, cause: cause.to_string() }
    }

    pub(crate) fn optional<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
    ) -> Result<Option<T>, SettingsError> {
        let text = self.given.get(key).map(|given| given.text.as_str()).or(closest(key).1.default);
        text.map(|text| {
            text.parse().map_err(|error| self.invalid(key, format!("{text:?}: {error}")))
        })
        .transpose()
    }

    pub(crate) fn get<T: FromStr<Err: Display>>(
        &self,
        key: &'static str,
    ) -> Result<T, SettingsError> {
        self.optional(key)?.ok_or_else(|| self.invalid(key, "is required"))
    }

    /// A comma-separated list.
    pub(crate) fn list(&self, key: &'static str) -> Result<Vec<String>, SettingsError> {
        let text: String = self.optional(key)?.unwrap_or_default();
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        Ok(items.map(str::to_owned).collect())
    }

    /// The contents of the file that `key` names, without the final newline.
    pub(crate) fn secret_from_file(
        &self,
        key: &'static str,
    ) -> Result<Option<Secret>, SettingsError> {
        let read = |given: &RawValue| match std::fs::read_to_string(&given.text) {
            Ok(text) => Ok(Secret(text.trim_end_matches(['\r', '\n']).to_owned())),
            Err(error) => Err(self.invalid(key, format!("reading {}: {error}", given.text))),
        };
        self.given.get(key).map(read).transpose()
    }

    /// The secret in `key`, or else in the file that `file_key` names.
    pub(crate) fn secret_or_file(
        &self,
        key: &'static str,
        file_key: &'static str,
    ) -> Result<Option<Secret>, SettingsError> {
        match self.optional(key)? {
            Some(secret) => Ok(Some(secret)),
            None => self.secret_from_file(file_key),
        }
    }

    /// Reads the file once, so that a wrong path fails at startup.
    pub(crate) fn readable_file(
        &self,
        key: &'static str,
    ) -> Result<Option<PathBuf>, SettingsError> {
        self.secret_from_file(key)?;
        self.optional(key)
    }

    pub(crate) fn duration(&self, key: &'static str) -> Result<Duration, SettingsError> {
        let duration: Duration = self.get::<humantime::Duration>(key)?.into();
        if duration > DURATION_MAX {
            return Err(self.invalid(key, "is longer than 100 years"));
        }
        Ok(duration)
    }
}

/// Keeps the scheme, host, port and path of a list of URLs. Any other text is hidden whole.
fn without_secrets(text: &str) -> String {
    let urls: Option<Vec<String>> = text.split(',').map(redact_url).collect();
    urls.map_or_else(|| "(hidden)".to_owned(), |urls| urls.join(","))
}

fn redact_url(text: &str) -> Option<String> {
    let url = url::Url::parse(text.trim()).ok()?;
    // A password that was not escaped can pass for a host, a path or a query.
    if url[url::Position::BeforeHost..].contains('@') {
        return None;
    }
    let has_credentials = !url.username().is_empty() || url.password().is_some();
    let credentials = if has_credentials { "(hidden)@" } else { "" };
    let host = url.host_str()?;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let query = if url.query().is_some() { "?(hidden)" } else { "" };
    Some(format!("{}://{credentials}{host}{port}{}{query}", url.scheme(), url.path()))
}
